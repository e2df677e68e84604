"""However a job ends, the flag changes nothing about it, and the recording reaches its end."""

import json
import re

import pytest

from tests.cluster.recordings import (
    AWAIT_SAMPLER,
    FAST,
    ROOT,
    leftovers,
    longest_gap_s,
    monitor_processes,
    summary,
    summary_text,
    table,
    tables,
)

TICK_S = 0.5
# The job and the sampler compete with everything else on a small host.
SLACK_S = 1.0
FLAGGED = "[ -z $SLURM_SPANK__SLURM_SPANK_OPTION_gpu_monitor_gpu_monitor ] ||"
LOAD = "gpu-load --util 80 --seconds 200"
# `beat` notes when the job was last alive.
START = f"""
beat() {{ date +%s.%N >>beats.$SLURM_JOB_ID; }}
work() {{ for _ in $(seq $1); do beat; sleep 0.2 & wait $!; done; }}
{LOAD} &
disown
{FLAGGED} {{ {AWAIT_SAMPLER} }}
work 8
echo ready
"""
FOREVER = "work 900"

# name: (the rest of the script, what is done to the job, the state that follows)
ENDINGS = {
    "success": ("echo done", None, "COMPLETED"),
    "failure": ("echo oops >&2; exit 3", None, "FAILED"),
    "scancel": (FOREVER, "scancel {job}", "CANCELLED"),
    "sigkill": (FOREVER, "scancel --signal=KILL --full {job}", "CANCELLED"),
    "killed by itself": ("kill -KILL $$", None, "FAILED"),
    "time limit": (FOREVER, "scontrol update job={job} EndTime=now+1", "TIMEOUT"),
    "out of memory": ("exec python3 -c 'b\"x\" * (1 << 30)'", None, "OUT_OF_MEMORY"),
    "suspend then cancel": (FOREVER, "scontrol suspend {job}; sleep 1; scancel {job}", "CANCELLED"),
}


def outcome(cluster, job):
    cluster.state(job)
    (row,) = cluster.sacct(job, "State", "ExitCode")
    # Slurm's own lines hold the job's id and the time, and race with the end of the job.
    slurms = re.compile(r"slurmstepd|\[[-0-9T:.]+\] error: ")
    own_lines = [line for line in cluster.output(job).splitlines() if not slurms.match(line)]
    assert "gpu-monitor" not in cluster.output(job)
    return row["State"].split()[0], row["ExitCode"], own_lines


def assert_recorded_to_the_end(cluster, job):
    last_beat = float(cluster.run(f"cat beats.{job}").stdout.split()[-1])
    for rows in tables(cluster, job, "gpu", "host"):
        assert rows.time.max().timestamp() > last_beat - TICK_S - SLACK_S


@pytest.fixture(scope="module")
def ended(cluster):
    """Each ending twice: with the flag and without."""
    pairs = {}
    for name, (rest, _, _) in ENDINGS.items():
        options = ("--mem=200M", "--time=10")
        pairs[name] = (
            cluster.submit(START + rest, *options, FAST, "--gres=gpu:1"),
            cluster.submit(START.replace(LOAD, "sleep 200") + rest, *options),
        )
    for name, (_, action, _) in ENDINGS.items():
        for job in pairs[name] if action else ():
            cluster.wait_for_output(job, "ready")
            cluster.run(action.format(job=job), user="root")
    cluster.wait(*(job for pair in pairs.values() for job in pair))
    return pairs


@pytest.mark.parametrize("name", ENDINGS)
def test_the_flag_changes_nothing_and_the_summary_tells_the_ending(cluster, ended, name):
    monitored, plain = ended[name]
    state = ENDINGS[name][2]
    assert outcome(cluster, monitored) == outcome(cluster, plain)
    assert cluster.state(monitored) == state
    assert state in summary_text(cluster, monitored)
    assert summary(cluster, monitored)["job"]["exit_signal"] != 125
    assert_recorded_to_the_end(cluster, monitored)


def test_nothing_is_left_behind(cluster, ended):
    assert leftovers(cluster) == []
    for monitored, _ in ended.values():
        assert cluster.run(f"find {ROOT}/{monitored} -name '*.log'").stdout == ""


CATCH = "trap 'echo caught' USR1 TERM\n"


@pytest.mark.harm
@pytest.mark.parametrize("options", ["--signal=USR1", "--signal=USR1 --full"])
def test_sampling_goes_on_after_a_checkpoint_signal(cluster, options):
    cluster.write("task.sh", CATCH + START + "work 25; echo finished")
    job = cluster.submit(CATCH + "srun bash task.sh", FAST, "--gres=gpu:1")
    cluster.wait_for_output(job, "ready")
    cluster.run(f"scancel {options} {job}")
    assert cluster.state(job) == "COMPLETED"
    assert {"caught", "finished"} <= set(cluster.output(job).split())
    assert_recorded_to_the_end(cluster, job)
    rows = table(cluster, job, "gpu")
    assert longest_gap_s(rows) < 4
    assert rows.duration_s.sum() <= summary(cluster, job)["job"]["elapsed_s"] + 1
    assert leftovers(cluster) == []


@pytest.mark.harm
def test_sampling_goes_on_after_the_warning_before_the_time_limit(cluster):
    wait = "until [ -e caught.$SLURM_JOB_ID ]; do work 1; done; work 20"
    cluster.write("task.sh", "trap 'touch caught.$SLURM_JOB_ID' TERM\n" + START + wait)
    job = cluster.submit("srun bash task.sh", FAST, "--gres=gpu:1", "--time=2", "--signal=TERM@60")
    assert cluster.state(job) == "COMPLETED"
    assert_recorded_to_the_end(cluster, job)
    assert leftovers(cluster) == []


def test_sampling_goes_on_through_a_slurmd_restart(cluster):
    wait = "until [ -e go.$SLURM_JOB_ID ]; do work 1; done; srun true; work 5"
    job = cluster.submit(START + wait, FAST, "--gres=gpu:1", "-w", "c1")
    cluster.wait_for_output(job, "ready")
    cluster.restart_slurmd("c1")
    cluster.run(f"touch go.{job}")
    assert cluster.state(job) == "COMPLETED"
    assert_recorded_to_the_end(cluster, job)
    assert longest_gap_s(table(cluster, job, "gpu")) < 0.1
    assert leftovers(cluster) == []


@pytest.mark.harm
def test_suspended_time_is_not_shown_as_work(cluster):
    job = cluster.submit(START + "work 15", FAST, "--gres=gpu:1")
    cluster.wait_for_output(job, "ready")
    cluster.run(f"scontrol suspend {job}; sleep 7; scontrol resume {job}", user="root")
    assert cluster.state(job) == "COMPLETED"
    rows = table(cluster, job, "gpu")
    assert longest_gap_s(rows) > 3
    assert rows.duration_s.max() < 3
    assert_recorded_to_the_end(cluster, job)


def check_two_attempts(cluster, job):
    assert cluster.state(job) == "COMPLETED"
    assert set(table(cluster, job, "gpu").attempt) == {0, 1}
    assert summary(cluster, job)["job"]["attempts"] == 2
    assert re.search("2 attempts|requeued", summary_text(cluster, job), re.IGNORECASE)
    assert_recorded_to_the_end(cluster, job)
    assert leftovers(cluster) == []


ONLY_THE_FIRST_ATTEMPT_STAYS = START + f'[ -n "$SLURM_RESTART_COUNT" ] || {FOREVER}'


def test_a_requeued_job_is_one_history(cluster):
    job = cluster.submit(ONLY_THE_FIRST_ATTEMPT_STAYS, FAST, "--gres=gpu:1")
    cluster.wait_for_output(job, "ready")
    cluster.run(f"scontrol requeue {job}")
    cluster.until(lambda: cluster.queue()[str(job)] == "PENDING", "the requeue")
    assert summary(cluster, job)["job"]["state"] == "PENDING"
    check_two_attempts(cluster, job)


@pytest.mark.harm
def test_a_preempted_job_is_one_history(cluster):
    job = cluster.submit(ONLY_THE_FIRST_ATTEMPT_STAYS, FAST, "--gres=gpu:4", "-c8", "-w", "c1")
    cluster.wait_for_output(job, "ready")
    cluster.run("srun --partition=urgent -c8 --gres=gpu:4 -w c1 true")
    check_two_attempts(cluster, job)
    assert [row["State"] for row in cluster.sacct(job, "State")] == ["PREEMPTED", "COMPLETED"]
    assert "on c1, preempted at" in summary_text(cluster, job)


# The first attempt gets to step 30. The second resumes from a checkpoint of step 20.
TRAIN = """
gpu-load --util 90 --seconds 200 &
/opt/pymon/bin/python -uc '
import os, time, pymon
again = "SLURM_RESTART_COUNT" in os.environ
for step in range(21, 51) if again else range(1, 31):
    time.sleep(0.1)
    pymon.log(step=step, loss=100 - step)
print("ready")
time.sleep(0 if again else 200)'
"""


@pytest.mark.harm
def test_a_job_that_moves_to_another_node_is_one_job_also_for_watch(cluster):
    job = cluster.submit(AWAIT_SAMPLER + TRAIN, FAST, "--gres=gpu:1", "-w", "c2")
    cluster.wait_for_output(job, "ready")
    move = f"scontrol requeuehold {job}; sleep 5; scontrol update job={job} ReqNodeList=c1"
    move += f"; scontrol release {job}"
    watched = cluster.run(f"(sleep 2; {move}) & pymon watch {job} --json | tail -1").stdout
    found = json.loads(watched)
    assert [(it["nodes"], it["state"]) for it in found["attempts"]] == [
        (["c2"], "REQUEUED"),
        (["c1"], "COMPLETED"),
    ]
    cluster.state(job)
    by_sacct = sum(int(row["ElapsedRaw"]) for row in cluster.sacct(job, "ElapsedRaw"))
    assert (found["run_time_s"], found["data_quality"]["gaps"]) == (by_sacct, [])
    training = found["training"]
    assert (training["steps"], training["steps_redone"]) == (50, 10)
    assert training["metrics"][0]["last"] == 50
    text = summary_text(cluster, job)
    assert "1 x H100" in text
    assert "preempted" not in text


WEEK = f"""
folder={ROOT}/$SLURM_JOB_ID/journal
{{ printf '#pymon-journal\\t1\\tc1\\t0\\n#gpu\\ttime\\tgpu_index\\tutil_pct\\n#host\\ttime\\n'
  python3 -c "
import sys
for tick in range(3024000):
    sys.stdout.write((f'gpu\\t{{1700000000000 + 200 * tick}}\\t%d\\t50\\n' * 8) % tuple(range(8)))"
}} >$folder/c1.0.1700000000000.log
"""


@pytest.mark.harm
def test_a_weeks_journal_that_takes_long_to_seal_holds_up_no_node(cluster):
    job = cluster.submit(AWAIT_SAMPLER + WEEK, FAST, "-wc1", "--mem=4G")
    assert cluster.state(job) == "COMPLETED"
    assert monitor_processes(cluster, "c1")
    assert leftovers(cluster, patience_s=200) == []
    count = f"import pymon; print(len(pymon.load({job}).gpu))"
    assert cluster.run(["/opt/pymon/bin/python", "-c", count]).stdout == f"{8 * 3024000}\n"
    assert "journal" not in cluster.run(f"ls -A {ROOT}/{job}; rm -r {ROOT}/{job}").stdout


@pytest.mark.harm
def test_a_node_that_dies_leaves_its_rows(cluster):
    job = cluster.submit(START + FOREVER, FAST, "--gres=gpu:1", "-w", "c2", "--no-requeue")
    cluster.wait_for_output(job, "ready")
    with cluster.node_killed("c2"):
        assert cluster.state(job) == "NODE_FAIL"
        assert "NODE_FAIL" in summary_text(cluster, job)
        assert "last rows from c2 have not arrived" in summary_text(cluster, job)
        assert len(table(cluster, job, "gpu")) > 0
    cluster.run("srun -w c2 --gpu-monitor true")
    assert leftovers(cluster) == []
    assert "have not arrived" not in summary_text(cluster, job)
    assert_recorded_to_the_end(cluster, job)
