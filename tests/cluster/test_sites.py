"""Sites differ in their settings. On each, a job is recorded, and with its own GPUs."""

import re
import shlex
from contextlib import contextmanager

import pytest

from tests.cluster.cluster import COMPUTE_NODES, OUTPUTS, RELEASE
from tests.cluster.recordings import (
    AWAIT_SAMPLER,
    FAST,
    ROOT,
    folder,
    leftovers,
    node_uuids,
    summary,
    summary_text,
    table,
)

GPU = "--gres=gpu:1"
LOAD = "gpu-load --util 70 --seconds 3"
RUN = f"pymon run --interval 500ms {LOAD}"
SPOOL = 'spool_dir = "/var/tmp"'
PLUGIN = "optional /usr/local/lib/slurm/gpu_monitor.so"


def loaded_gpus(cluster, job, **options):
    gpus = summary(cluster, job, **options)["gpus"]
    return [gpu["uuid"] for gpu in gpus if gpu["util_max_pct"] == pytest.approx(70, abs=8)]


def requests(cluster):
    """The controller's count of each kind of question that an ordinary user can ask."""
    counts = re.findall(r"(REQUEST_\w+_INFO\w*) .*count:(\d+)", cluster.run("sdiag").stdout)
    return {kind: int(count) for kind, count in counts if kind != "REQUEST_STATS_INFO"}


def test_a_job_asks_the_controller_once_and_not_for_its_nodes(cluster):
    with cluster.configured():
        before = requests(cluster)
        srun = ["srun", FAST, "-N2", "-n3", GPU, "--mem-per-cpu=300", "sh", "-c"]
        job = cluster.run([*srun, "sleep 3; echo $SLURM_JOB_ID"]).stdout.split()[0]
        monitored = requests(cluster)
        cluster.run(["srun", *srun[2:], "true"])
        after = requests(cluster)
        extra = {
            kind: 2 * monitored.get(kind, 0) - before.get(kind, 0) - after[kind] for kind in after
        }
        assert {kind: count for kind, count in extra.items() if count} == {
            "REQUEST_JOB_INFO_SINGLE": 1
        }
        cluster.wait(job)
        result = summary(cluster, job)
    nodes = result["host"]["nodes"]
    assert [(it["cpus_requested"], it["ram_requested_mib"]) for it in nodes] == [(2, 600), (1, 300)]
    assert [result["job"][key] for key in ("gpus", "node_cpus", "node_ram_mib")] == [2, 8, 16384]


@pytest.mark.extended
def test_a_running_job_is_recorded_by_the_command_that_its_summary_offers(cluster):
    job = cluster.submit("gpu-load --util 70 --seconds 100", GPU)
    cluster.wait_running(job)
    refusal = cluster.run(["pymon", "summary", str(job)], check=False).stderr
    command = re.search(r"pymon attach \d+", " ".join(refusal.split()))[0]
    cluster.run(command)
    ticked = f"grep -qsP '^gpu\\t\\d+\\t0' {ROOT}/{job}/journal/*"
    cluster.until(lambda: cluster.run(ticked, check=False).returncode == 0, "a whole tick")
    cluster.run(f"scancel {job}")
    cluster.wait(job)
    assert folder(cluster, job) == f"{ROOT}/{job}"
    assert len(loaded_gpus(cluster, job)) == 1
    assert cluster.run(f"test -e {ROOT}/../local/{job}", check=False).returncode == 1
    assert leftovers(cluster) == []


@pytest.mark.extended
def test_pymon_run_in_a_job_that_was_submitted_from_inside_srun(cluster):
    inner = f"sbatch --parsable -o {OUTPUTS}/%j -wc1 {GPU} --wrap 'echo $SLURM_JOB_GPUS; {RUN}'"
    job = cluster.run(
        f"srun -wc1 --gres=gpu:2 sh -c {shlex.quote(f'{inner}; sleep 2')}"
    ).stdout.strip()
    cluster.wait(job)
    number = int(cluster.output(job).split()[0])
    assert loaded_gpus(cluster, job) == [node_uuids(cluster, "c1")[number]]


@pytest.mark.extended
def test_pymon_run_in_an_interactive_step(cluster):
    with cluster.configured(slurm={"LaunchParameters": "use_interactive_step"}):
        shell = f"echo job=$SLURM_JOB_ID step=$SLURM_STEP_ID; {RUN}; exit\n"
        said = cluster.run(
            f"SHELL=/bin/bash script -qec 'salloc {GPU}' /dev/null", input=shell
        ).stdout
        job = re.search(r"job=(\d+) step=-?\d+", said)[1]
        assert len(loaded_gpus(cluster, job)) == 1


@pytest.mark.parametrize("types", ["", pytest.param("gpu", marks=pytest.mark.extended)])
@pytest.mark.extended
def test_a_site_that_does_not_schedule_gpus(cluster, types):
    settings = {"GresTypes": types, "NodeName": "c[1-2] CPUs=8 RealMemory=16384"}
    with cluster.configured(slurm=settings | {"AccountingStorageTRES": ""}, gres=""):
        flagged = cluster.submit(f"{AWAIT_SAMPLER} {LOAD}", FAST, "--exclusive", "-wc1")
        wrapped = cluster.submit(RUN, "--exclusive", "-wc2")
        cluster.wait(flagged, wrapped)
        assert loaded_gpus(cluster, flagged) == node_uuids(cluster, "c1")
        assert loaded_gpus(cluster, wrapped) == node_uuids(cluster, "c2")


@pytest.mark.extended
def test_a_step_on_the_second_node_alone_does_not_take_the_first_nodes_gpu_numbers(cluster):
    with cluster.configured(slurm={"PrologFlags": ""}, cgroup={"ConstrainDevices": "no"}):
        neighbour = cluster.submit("sleep 60", "--gres=gpu:2", "-wc2")
        cluster.wait_running(neighbour)
        job = cluster.submit(f"{AWAIT_SAMPLER} srun -N1 -n1 -w c2 {LOAD}", FAST, "-N2", GPU)
        cluster.wait(job)
        recorded = [gpu["uuid"] for gpu in summary(cluster, job)["gpus"]]
        assert recorded == [node_uuids(cluster, "c1")[0], node_uuids(cluster, "c2")[2]]


@pytest.mark.extended
def test_a_configless_site(cluster):
    with cluster.configured(slurm={"SlurmctldParameters": "enable_configless"}, plugstack=PLUGIN):
        script = f"ls /etc/slurm; {AWAIT_SAMPLER} srun {LOAD}; pymon doctor --json | grep faults"
        job = cluster.submit(script, FAST, "-N2", GPU, "--job-name=no files")
        cluster.wait(job)
        assert cluster.output(job).split() == ['"faults":', "0,"]
        assert cluster.run(f"grep -c 'no files' {ROOT}/{job}/job.0.json").stdout == "1\n"
        assert len(loaded_gpus(cluster, job)) == 2
        assert leftovers(cluster) == []


@pytest.mark.extended
def test_support_staff_see_a_running_job_as_running_where_slurm_hides_it(cluster):
    with cluster.configured(slurm={"PrivateData": "jobs"}, config='group = "research"'):
        script = f"sleep 3; echo ready; {LOAD}; sleep 60"
        job = cluster.submit(script, FAST, GPU, "--gpu-monitor-dir=/home/.outputs/shared")
        cluster.wait_for_output(job, "ready")
        assert cluster.run("squeue --noheader", user="user3").stdout == ""
        assert summary(cluster, folder(cluster, job), user="user3")["ended"] is False


@contextmanager
def unknown_to_the_compute_nodes(cluster, user):
    try:
        for node in COMPUTE_NODES:
            cluster.run(f"sed -i.kept /^{user}:/d /etc/passwd", node=node, user="root")
        yield
    finally:
        for node in COMPUTE_NODES:
            cluster.run("mv /etc/passwd.kept /etc/passwd", node=node, user="root")


@pytest.mark.extended
@pytest.mark.parametrize("config", ["", f'{SPOOL}\ndir = "/home/%u/runs"'], ids=["home", "spool"])
def test_a_site_whose_nodes_learn_of_users_from_slurm_alone(cluster, config):
    settings = {"LaunchParameters": "enable_nss_slurm"}
    root = "/home/user2/runs" if config else "/home/user2/.local/share/pymon"
    with (
        cluster.configured(slurm=settings, config=config),
        unknown_to_the_compute_nodes(cluster, "user2"),
    ):
        job = cluster.submit(f"sleep 1; {LOAD}", FAST, "-N2", GPU, user="user2")
        cluster.wait(job)
        sealed = cluster.run(f"ls {root}/testbed/{job}/gpu", user="user2").stdout.split()
        assert [name[:2] for name in sealed] == ["c1", "c2"]
        assert summary(cluster, job, user="user2")["job"]["user"] == "user2"


@pytest.mark.extended
def test_pymon_log_in_a_container_that_sees_neither_the_settings_nor_the_recording(cluster):
    hide = "mount -t tmpfs none /etc/pymon; mount -t tmpfs none /home"
    log = "/opt/pymon/bin/python -c 'import pymon; pymon.log(step=1, loss=0.5)'"
    with cluster.configured(config='dir = "/home/%u/site"'):
        script = f"cd /; unshare -rmpf sh -c {shlex.quote(f'{hide}; {log}')}"
        job = cluster.submit(f"sleep 2; {script}", FAST)
        cluster.wait(job)
        assert cluster.output(job) == ""
        assert list(table(cluster, job, "metrics").value) == [0.5]


def test_srun_names_a_directory_that_cannot_be_made_and_its_rows_go_to_the_usual_one(cluster):
    done = cluster.run(f"srun {FAST} {GPU} -wc1 --gpu-monitor-dir=/scrach/me {LOAD}")
    assert "/scrach/me" in done.stderr and "waits on c1" in done.stderr
    cluster.wait(job := re.search(r"job (\d+)", done.stderr)[1])
    assert leftovers(cluster) == []
    assert len(loaded_gpus(cluster, job)) == 1


@pytest.mark.skipif(RELEASE < (25, 11), reason="namespace/linux came with Slurm 25.11")
@pytest.mark.parametrize("parameters", ["config_overrides", "config_overrides,contain_spank"])
def test_a_site_whose_jobs_have_their_own_process_ids(cluster, parameters):
    settings = {"NamespaceType": "namespace/linux", "SlurmdParameters": parameters}
    work = f"{AWAIT_SAMPLER} gpu-load --util 70 --seconds 2; echo worked; sleep 60"
    cluster.write("work.sh", work)
    # What the extern step holds, other than its own slurmstepd, placeholder and namespace keeper
    adopted = "grep -l step_extern /proc/[0-9]*/cgroup | sed s/cgroup/comm/ | xargs cat"
    with cluster.configured(slurm=settings):
        for script, options in ((work, [FAST]), (f"srun {FAST} bash work.sh", [])):
            job = cluster.submit(script, GPU, "-wc1", *options)
            cluster.wait_for_output(job, "worked")
            names = set(cluster.run(adopted, node="c1", user="root", check=False).stdout.split())
            cluster.run(f"scancel {job}")
            cluster.wait(job)
            ours = {"pymon-keeper", "pymon-sampler"} if options else set()
            assert names - {"slurmstepd", "sleep"} == ours
            assert len(loaded_gpus(cluster, job)) == 1
            assert "shared" not in summary_text(cluster, job)
            assert leftovers(cluster) == []
