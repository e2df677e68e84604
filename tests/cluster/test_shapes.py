"""Jobs and sites of unusual shape."""

import pytest

from tests.cluster.cluster import RELEASE
from tests.cluster.recordings import (
    AWAIT_SAMPLER,
    FAST,
    ROOT,
    leftovers,
    node_uuids,
    summary,
    summary_text,
    table,
)

GPU = "--gres=gpu:1"


def load(util, seconds=3):
    return f"{AWAIT_SAMPLER} gpu-load --util {util} --seconds {seconds}"


def peaks(result):
    """Each GPU's highest utilisation, to the nearest ten."""
    return [round(gpu["util_max_pct"], -1) for gpu in result["gpus"]]


def test_a_heterogeneous_job_is_read_whole_or_by_part(cluster):
    script = f"""#SBATCH {FAST} --gres=gpu:1 -w c1
#SBATCH hetjob
#SBATCH {FAST} --gres=gpu:2 -w c2
{AWAIT_SAMPLER}
srun gpu-load --util 30 --seconds 4 : gpu-load --util 70 --seconds 4"""
    job = cluster.submit(script)
    cluster.wait(job)
    assert peaks(summary(cluster, job)) == [30, 70, 70]
    assert peaks(summary(cluster, f"{job}+0")) == [30]
    assert peaks(summary(cluster, f"{job}+1")) == [70, 70]


@pytest.mark.parametrize("steps", [20, pytest.param(200, marks=pytest.mark.harm)])
def test_many_short_steps_share_one_sampler(cluster, steps):
    script = f"{AWAIT_SAMPLER} for _ in $(seq {steps}); do srun true || echo failed; done"
    job = cluster.submit(f"{script}; sleep 2", FAST, GPU)  # The steps may take under two ticks.
    cluster.wait(job, timeout=600)
    assert cluster.output(job) == ""
    assert len(cluster.run(f"ls {ROOT}/{job}/gpu").stdout.split()) == 1
    rows = table(cluster, job, "gpu")
    assert rows.duration_s[1:-1].median() == pytest.approx(0.5, abs=0.05)
    assert rows.duration_s.sum() <= summary(cluster, job)["job"]["elapsed_s"] + 1
    assert leftovers(cluster) == []


CONCURRENT = f"""{AWAIT_SAMPLER}
for util in 30 70; do srun --exact -n1 {GPU} --mem=200M gpu-load --util $util --seconds 4 & done
wait"""


@pytest.mark.harm
def test_concurrent_steps_are_all_recorded(cluster):
    job = cluster.submit(CONCURRENT, FAST, "--gres=gpu:2", "-N1", "-n2")
    cluster.wait(job)
    assert sorted(peaks(summary(cluster, job))) == [30, 70]


@pytest.mark.extended
def test_a_nested_sbatch_has_a_recording_of_its_own_unless_it_says_off(cluster):
    cluster.write("child.sh", f"#!/bin/bash\n{load(70)}")
    submit = f"sbatch --parsable --output=/dev/null {GPU}"
    script = f"{submit} child.sh; {submit} --gpu-monitor=off --wrap=true; {load(30)}"
    parent = cluster.submit(script, FAST, GPU)
    cluster.wait(parent)
    child, declined = cluster.output(parent).split()
    cluster.wait(child, declined)
    assert peaks(summary(cluster, parent)) == [30]
    assert peaks(summary(cluster, child)) == [70]
    assert cluster.run(f"test -e {ROOT}/{declined}", check=False).returncode == 1


@pytest.mark.extended
def test_a_reused_id_moves_the_old_recording_aside(cluster):
    old = cluster.submit(load(30), FAST, GPU, "--job-name=old")
    new = cluster.submit(load(70), FAST, GPU, "--job-name=new", "--hold")
    cluster.wait(old)
    cluster.run(f"sleep 2; mv {ROOT}/{old} {ROOT}/{new}; scontrol release {new}")
    cluster.wait(new)
    assert peaks(summary(cluster, new)) == [70]
    assert summary(cluster, new)["job"]["name"] == "new"
    (aside,) = cluster.run(f"ls -d {ROOT}/{new}.*").stdout.split()
    assert peaks(summary(cluster, aside)) == [30]


@pytest.mark.extended
def test_two_clusters_sharing_a_home_keep_their_jobs_apart(cluster):
    there, here = cluster.submit(load(30), FAST, GPU), cluster.submit(load(70), FAST, GPU)
    cluster.wait(there, here)
    other = f"{ROOT}/../other/{here}"
    cluster.run(
        f"mkdir -p {ROOT}/../other; mv {ROOT}/{there} {other}; "
        f'sed -i \'s/testbed/other/; s/"{there}"/"{here}"/g\' {other}/*.json'
    )
    try:
        assert peaks(summary(cluster, here)) == [70]
        assert peaks(summary(cluster, here, "--cluster=other")) == [30]
    finally:
        cluster.run(f"rm -r {ROOT}/../other")


def test_default_on_records_every_gpu_job_that_does_not_decline(cluster):
    line = "optional /usr/local/lib/slurm/gpu_monitor.so default=on interval=1s min_interval=1s"
    with cluster.configured(plugstack=line):
        unasked = cluster.submit(load(70), GPU)
        others = [cluster.submit("sleep 2", GPU, "--gpu-monitor=off"), cluster.submit("sleep 2")]
        refused = cluster.run(["sbatch", FAST, "--wrap=true"], check=False)
        cluster.wait(unasked, *others)
    assert "limits of 1s" in refused.stderr
    assert summary(cluster, unasked)["data_quality"]["interval_s"] == 1
    assert peaks(summary(cluster, unasked)) == [70]
    for job in others:
        assert cluster.run(f"test -e {ROOT}/{job}", check=False).returncode == 1


@pytest.mark.extended
def test_a_shared_gpu_is_labelled_shared(cluster):
    nodes = "c[1-2] CPUs=8 RealMemory=16384 Gres=gpu:4,shard:8"
    gres = "Name=gpu File=/dev/nvidia[0-3]\nName=shard Count=8"
    with cluster.configured(slurm={"GresTypes": "gpu,shard", "NodeName": nodes}, gres=gres):
        job = cluster.submit(load(70), FAST, "--gres=shard:1", "-w", "c1")
        cluster.wait(job)
        (gpu,) = summary(cluster, job)["gpus"]
        assert gpu["uuid"] in node_uuids(cluster, "c1")
        assert "shared" in summary_text(cluster, job).lower()


@pytest.mark.extended
def test_a_mig_slice_is_recorded_without_its_neighbour(cluster):
    """Debian's Slurm cannot discover slices, so the job names its own, as Slurm would."""
    with cluster.gpus("c1", "--mig"):
        first = "$(gpu-sim list | grep -o 'MIG-[^[:space:]]*' | head -1)"
        run = f"CUDA_VISIBLE_DEVICES={first} pymon run --interval 500ms gpu-load --seconds 3"
        sliced = cluster.submit(run, "--gres=gpu:4", "-wc1")
        whole = cluster.submit(f"{AWAIT_SAMPLER} sleep 2", FAST, GPU, "-wc1")
        cluster.wait(sliced, whole)
    (gpu,) = summary(cluster, sliced)["gpus"]
    assert gpu["uuid"].startswith("MIG-")
    assert gpu["util_mean_pct"] is None
    assert "MIG" in summary_text(cluster, sliced)
    assert len({it["mig_parent_uuid"] for it in summary(cluster, whole)["gpus"]}) == 1


@pytest.mark.extended
@pytest.mark.skipif(RELEASE < (23, 11), reason="22.05 has no RunInJob")
def test_a_site_that_runs_its_prolog_in_the_job(cluster):
    with cluster.configured(slurm={"PrologFlags": "Contain,RunInJob"}):
        script = f"{AWAIT_SAMPLER} srun gpu-load --util 70 --seconds 4"
        # One node: before 25.11, Slurm itself crashes on a second that has GPUs.
        job = cluster.submit(script, FAST, GPU)
        assert cluster.state(job) == "COMPLETED"
        assert peaks(summary(cluster, job)) == [70]
        assert leftovers(cluster) == []
        assert "Remove RunInJob" in cluster.run("pymon doctor").stdout


@pytest.mark.harm
def test_a_site_with_private_tmp_for_each_job(cluster):
    setting = {"JobContainerType": "job_container/tmpfs"}
    if RELEASE >= (25, 11):
        setting = {"NamespaceType": "namespace/tmpfs"}
    with cluster.configured(slurm=setting):
        job = cluster.submit(
            f"{AWAIT_SAMPLER} srun gpu-load --util 70 --seconds 4", FAST, "-N2", GPU
        )
        assert cluster.state(job) == "COMPLETED"
        assert cluster.run(f"find {ROOT}/{job} -name '*.log'").stdout == ""
        assert peaks(summary(cluster, job)) == [70, 70]
        assert leftovers(cluster) == []
