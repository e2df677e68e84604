"""`--gpu-monitor-report`, and the verdict in Slurm's mail."""

import pytest

from tests.cluster.recordings import AWAIT_SAMPLER, FAST, ROOT, leftovers, report_of

REPORT = "--gpu-monitor-report"
PLUGIN = "optional /usr/local/lib/slurm/gpu_monitor.so"
TWO_NODES = ("--nodes=2", "--gres=gpu:1")
WORK = f"{AWAIT_SAMPLER}\nsrun gpu-load --util 90 --seconds 2\nprintf last"


def report_in(output):
    """The one report, which must be what ends the output."""
    assert output.count("\nVerdict ") == 1, output
    report = output[output.rindex("\nJob ") :]
    assert "\nData " in report and "slurmstepd" not in report and "gpu-monitor:" not in report
    return report


def test_the_output_ends_with_one_report_of_both_nodes_however_the_job_ends(cluster):
    failing = cluster.submit(f"{WORK}; exit 7", REPORT, *TWO_NODES, "--export=NONE")
    cancelled = cluster.submit(f"{WORK}; sleep 600", REPORT, FAST, *TWO_NODES)
    cluster.wait_for_output(cancelled, "last")
    cluster.run(["scancel", str(cancelled)])
    cluster.wait(failing, cancelled)
    for job, ending in {failing: "FAILED (exit code 7) after", cancelled: "CANCELLED"}.items():
        report = report_in(report_of(cluster, job))
        assert ending in report and "c1:0" in report and "c2:0" in report
    assert cluster.sacct(failing, "State", "ExitCode") == [{"State": "FAILED", "ExitCode": "7:0"}]
    assert leftovers(cluster) == []


@pytest.mark.parametrize(
    "command", ["srun", pytest.param("salloc", marks=pytest.mark.extended)], ids=str
)
def test_srun_and_salloc_print_it_as_they_exit(cluster, command):
    work = f"{'srun ' * (command == 'salloc')}sh -c 'gpu-load --seconds 2; exit 3'"
    done = cluster.run(f"{command} {REPORT} {' '.join(TWO_NODES)} {work}", check=False)
    assert (done.returncode, done.stdout) == (3, "")
    assert "c1:0" in (report := report_in(done.stderr)) and "c2:0" in report


@pytest.mark.extended
def test_after_the_time_limit_and_a_requeue(cluster):
    timed_out = cluster.submit("sleep 600", REPORT, *TWO_NODES, "--time=1")
    once_more = '[ "$SLURM_RESTART_COUNT" ] || { scontrol requeue $SLURM_JOB_ID; sleep 60; }'
    requeued = cluster.submit(f"{WORK}; {once_more}", REPORT, *TWO_NODES)
    cluster.wait(timed_out, requeued, timeout=300)
    assert "TIMEOUT" in report_in(report_of(cluster, timed_out))
    assert "#2" in report_in(report_of(cluster, requeued))


@pytest.mark.extended
def test_it_finds_any_output_file_and_each_task_reports_for_itself(cluster):
    name = "--output=rep $(x)-%4a-%N.out"
    array = cluster.submit(AWAIT_SAMPLER, REPORT, "--array=1-2", name, "-w", "c2")
    elsewhere = cluster.submit(AWAIT_SAMPLER, REPORT, "--gpu-monitor-dir=other", "--error=rep.err")
    cluster.wait(array, elsewhere)
    assert leftovers(cluster) == []
    for task in (1, 2):
        text = cluster.run(["cat", f"rep $(x)-000{task}-c2.out"]).stdout
        assert f"Job {array}_{task} " in report_in(text)
    assert cluster.output(elsewhere) == ""
    assert report_in(cluster.run("cat rep.err; rm rep.err rep\\ *.out").stdout)


@pytest.mark.extended
def test_a_step_is_told_that_the_report_is_its_jobs(cluster):
    job = cluster.submit(f"srun {REPORT} true")
    cluster.wait(job)
    assert "Give --gpu-monitor-report to sbatch" in cluster.output(job)
    assert "Verdict" not in cluster.output(job)


@pytest.mark.extended
def test_a_sites_default_can_be_refused_and_reaches_the_mail(cluster):
    mail = '#!/bin/sh\n{ echo "$@"; cat; } >>/tmp/mails\n'
    cluster.write("/usr/local/bin/mail", mail, node="controller", user="root")
    cluster.run("chmod 755 /usr/local/bin/mail; rm -f /tmp/mails", node="controller", user="root")
    site = {
        "plugstack": f"{PLUGIN} default=on report=on",
        "config": "verdict_in_comment = true",
        "slurm": {
            "MailProg": "/usr/local/share/pymon/mail-with-verdict",
            "AccountingStoreFlags": "job_comment",
        },
    }
    mailed = ("--mail-type=END", "--mail-user=user1@example.org")
    with cluster.configured(**site):
        job = cluster.submit("srun gpu-load --seconds 3", *TWO_NODES, *mailed)
        silent = [
            cluster.submit("true", "--gres=gpu:1", f"{REPORT}=off"),
            cluster.submit("true", "--gres=gpu:1", "--gpu-monitor=off"),
            cluster.submit("true"),
        ]
        cluster.wait(job, *silent)
        assert "c2:0" in report_in(report_of(cluster, job))
        assert [cluster.output(each) for each in silent] == ["", "", ""]
        assert cluster.run("srun true").stderr == ""
        assert report_in(cluster.run("srun --gres=gpu:1 gpu-load --seconds 2").stderr)
        assert leftovers(cluster) == []
        comment = cluster.run(f"sacct -nPXj {job} -o Comment").stdout
        assert comment.lower().startswith("pymon: cannot tell: ")
        array = cluster.submit("gpu-load --seconds 2", "--gres=gpu:1", "--array=1-2")
        commented = cluster.submit("true", "--gres=gpu:1", "--comment=Mine")
        cluster.wait(array, commented)
        assert leftovers(cluster) == []
        assert cluster.run(f"sacct -nPXj {commented} -o Comment").stdout == "Mine\n"
        comments = cluster.run(f"sacct -nPXj {array} -o Comment").stdout.splitlines()
        assert [each.count("pymon: ") for each in comments] == [1, 1]

        def sent():
            text = cluster.run("cat /tmp/mails", node="controller", check=False).stdout
            return "Details" in text and text.splitlines()

        arguments, verdict, details = cluster.until(sent, "the mail")
    assert f"Job_id={job} " in arguments and arguments.endswith(" user1@example.org")
    assert verdict == f"Verdict: {comment.partition('pymon: ')[2].strip()}"
    assert details == f"Details: pymon summary {job}"


@pytest.mark.harm
def test_a_slow_report_holds_up_no_node_and_comes_however_late(cluster):
    job = cluster.submit("until [ -e go.$SLURM_JOB_ID ]; do sleep 0.2; done", REPORT, "-wc1")
    turn = "/var/spool/pymon/2001/.locks/reporting"
    hold = f"mkdir -p {turn}; setsid -f flock {turn} sleep 20 >/dev/null 2>&1; touch go.{job}"
    cluster.until(lambda: cluster.run(f"ls {ROOT}/{job}", check=False).stdout, "the recording")
    cluster.run(hold, node="c1")
    cluster.wait(job, timeout=10)
    assert cluster.output(job) == ""
    assert "COMPLETED" in report_in(report_of(cluster, job))
    assert leftovers(cluster) == []


@pytest.mark.harm
def test_every_job_of_a_busy_node_gets_its_report(cluster):
    burn = "for _ in $(seq $((10 * $(nproc)))); do timeout 200 yes >/dev/null & echo $!; done"
    pids = cluster.run(burn, node="c1").stdout.split()
    try:
        array = cluster.submit("sleep 1", REPORT, "--array=1-24", "-wc1")
        cluster.wait(array, timeout=200)
    finally:
        cluster.run(["kill", *pids], node="c1", check=False)
    assert leftovers(cluster, patience_s=120) == []
    ids = [row["JobIDRaw"] for row in cluster.sacct(array, "JobIDRaw")]
    assert [cluster.output(job).count("\nVerdict ") for job in ids] == [1] * 24


@pytest.mark.harm
def test_pymon_run_reports_only_with_ram_to_spare(cluster):
    command = "srun --gres=gpu:1 --mem={} pymon run --report -- gpu-load --seconds 1"
    assert report_in(cluster.run(command.format("1G")).stderr)
    assert "too little RAM to spare" in cluster.run(command.format("200M")).stderr


@pytest.mark.parametrize(
    ("flag", "fix"),
    [
        (f"{REPORT}=yes", f"{REPORT}=off"),
        *((f"--gpu-monitor-idle={text}", "=15m,cancel") for text in ("30s", "15", "15m,kill")),
    ],
)
def test_a_bad_value_is_refused(cluster, flag, fix):
    done = cluster.run(["sbatch", flag, "--wrap=true"], check=False)
    assert (done.returncode != 0, done.stdout) == (True, "")
    assert fix in done.stderr
