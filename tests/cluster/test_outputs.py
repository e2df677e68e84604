"""Real jobs fail in each way that the testbed can produce, and their output says why."""

import json
import os

import pytest

from tests.cluster.recordings import AWAIT_SAMPLER, FAST, leftovers, summary, summary_text
from tests.cluster.test_planted_faults import TORCHRUN

MONITOR = (FAST, "--gres=gpu:1", "--mem=300M")
TRAIN = """
import os, sys, time
for step in range(1, int(sys.argv[1]) + 1):
    time.sleep(float(sys.argv[2]))
    print(f"step {step}/1000 loss {1 / step:.3f}", flush=True)
exec(sys.argv[3]) if sys.argv[3:] else {}["label"]
"""


def python(code):
    return f'{AWAIT_SAMPLER}\npython3 printing.py 10 0 "{code}"'


@pytest.fixture(autouse=True)
def program(cluster):
    cluster.write("printing.py", TRAIN)


def test_a_dead_trainer_is_found_with_and_without_a_recording(cluster):
    script = "python3 printing.py 10 0.1; echo Done"
    jobs = [cluster.submit(f"{AWAIT_SAMPLER}\n{script}", *MONITOR), cluster.submit(script)]
    cluster.wait(*jobs)
    for job in jobs:
        result = summary(cluster, job)
        assert (result["job"]["state"], result["verdict"]) == ("COMPLETED", "problems")
        assert (result["failure"]["exception"], result["failure"]["line"]) == ("KeyError", 6)
        assert (result["progress"]["step"], result["training"]["metrics"][0]["last"]) == (10, 0.1)
    text = summary_text(cluster, jobs[1])
    assert "A recording would add" in text and "unobserved" not in text
    assert leftovers(cluster) == []


@pytest.mark.extended
def test_each_kind_of_ending(cluster):
    scripts = {
        "crashed": python("import ctypes; ctypes.string_at(0)"),
        "host_out_of_memory": python("x = b'x' * (900 << 20)"),
        "disk_full": python("open('/dev/full', 'wb', 0).write(b'x')"),
        "gpu_error": python("raise RuntimeError('CUDA error: an illegal memory access')"),
        "gpu_out_of_memory": python("raise RuntimeError('CUDA out of memory.')"),
        "cannot_start": "srun ./missing",
        None: python("pass"),
    }
    jobs = {kind: cluster.submit(script, *MONITOR) for kind, script in scripts.items()}
    jobs["time_limit"] = cluster.submit(python("time.sleep(600)"), *MONITOR, "--time=1")
    jobs["cancelled"] = cluster.submit("pymon attach\n" + "python3 printing.py 999 0.2")
    cluster.wait_for_output(jobs["cancelled"], "step 10/", timeout=120)
    cluster.run(["scancel", str(jobs["cancelled"])])
    cluster.wait(*jobs.values(), timeout=300)
    results = {kind: summary(cluster, job) for kind, job in jobs.items()}
    assert [(result["failure"] or {}).get("kind") for result in results.values()] == list(jobs)
    assert results["time_limit"]["progress"]["fits_time_limit"] is False
    assert results["cancelled"]["progress"]["step"] >= 10


@pytest.mark.extended
def test_a_preemption_and_a_failed_node(cluster):
    options = (*MONITOR, "--no-requeue", "-w", "c2", "--exclusive")
    preempted = cluster.submit(python("time.sleep(600)"), *options)
    cluster.wait_for_output(preempted, "step 10/")
    cluster.wait(cluster.submit("true", "--partition=urgent", "-w", "c2"), preempted)
    assert summary(cluster, preempted)["failure"]["kind"] == "preempted"
    lost = cluster.submit(python("time.sleep(600)"), *options)
    cluster.wait_for_output(lost, "step 10/")
    cluster.run("sleep 3")
    with cluster.node_killed("c2"):
        cluster.run("scontrol update NodeName=c2 State=DOWN Reason=test", user="root")
        cluster.wait(lost)
        assert summary(cluster, lost)["findings"][0]["code"] == "node_failure"
    cluster.run("scontrol update NodeName=c2 State=RESUME", user="root", check=False)


@pytest.mark.extended
def test_an_array_is_grouped_and_its_shared_file_is_not_read(cluster):
    script = f"{AWAIT_SAMPLER}\n[ $SLURM_ARRAY_TASK_ID = 1 ] || python3 printing.py 1 0"
    own = cluster.submit(script, *MONITOR, "--array=1-3", "--output=own-%3a-%N.out")
    shared = cluster.submit(script, *MONITOR, "--array=1-2", "--output=shared.out")
    cluster.wait(own, shared)
    assert "2 of 3 tasks failed, all at printing.py:6." in summary_text(cluster, own)
    assert summary(cluster, shared)["failure"] is None
    causes = json.loads(cluster.run("pymon usage --json").stdout)["failures"]
    assert "at printing.py:6" in [each["cause"] for each in causes]


@pytest.mark.extended
def test_a_job_that_will_time_out_is_told_once_unless_it_means_to(cluster):
    options = (*MONITOR, "--time=3", "--gpu-monitor-report")
    # With its headroom, this pace needs 18.6 minutes, which is clear of the steps of `--time`.
    script = "gpu-load --util 95 --seconds 170 &\npython3 printing.py 999 0.93"
    late = cluster.submit(script, *options)
    planned = cluster.submit(f"#SBATCH --signal=B:USR1@5\n{script}", *options)
    cluster.wait_for_output(late, "At this pace it needs about 15m", timeout=120)
    cluster.run("sleep 22")
    rows = {row["job"]: row for row in json.loads(cluster.run("pymon top --json").stdout)["jobs"]}
    assert rows[str(late)]["finding"]["code"] == "will_time_out"
    assert rows[str(planned)]["finding"] is None
    assert summary(cluster, late)["sbatch"] == ["#SBATCH --time=00:20:00"]
    assert summary(cluster, planned)["findings"] == []
    assert [cluster.output(job).count("At this pace") for job in (late, planned)] == [1, 0]
    cluster.cancel_all()


RANKS = """
import os, sys, torch, torch.distributed as dist
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=size)
def attention(step):
    if rank == 3 and step == 20:
        exec(sys.argv[2]) if sys.argv[2:] else {}["label"]
for step in range(1, 100):
    attention(step)
    dist.all_reduce(torch.ones(1))
    print(f"step {step}/100 loss 0.5", flush=True)
"""


@pytest.mark.extended
@pytest.mark.skipif(not os.environ.get("PYTORCH"), reason="needs PYTORCH=1")
@pytest.mark.parametrize(
    ("code", "expected"),
    [("", ("exception", 7)), ("'import ctypes; ctypes.string_at(0)'", ("crashed", None))],
)
def test_under_torchrun_on_two_nodes_the_first_rank_is_named(cluster, code, expected):
    cluster.write("ranks.py", RANKS)
    launch = f"srun env {TORCHRUN} --nnodes 2 ranks.py $HOME/ranks.$SLURM_JOB_ID {code}"
    job = cluster.submit(launch, FAST, "-N2", "--gres=gpu:2", "--ntasks-per-node=1")
    cluster.wait(job, timeout=300)
    failure = summary(cluster, job)["failure"]
    print(cluster.output(job)[-5000:], summary_text(cluster, job))
    assert (failure["kind"], failure["line"]) == expected
    assert failure["rank"] == 3 and failure["node"] in ("c1", "c2")
