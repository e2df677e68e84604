"""A job records its own GPUs: all of them, once each, and nobody else's."""

import pytest

from tests.cluster.recordings import AWAIT_SAMPLER, FAST, node_uuids, summary, table


def check_two_jobs_sharing_a_node(cluster):
    loads = {}
    for gpus, util in ((1, 30), (2, 80)):
        script = f"echo $SLURM_JOB_GPUS; {AWAIT_SAMPLER} gpu-load --util {util} --seconds 5"
        loads[cluster.submit(script, FAST, f"--gres=gpu:{gpus}", "-w", "c1")] = util
    cluster.wait_running(*loads)
    cluster.wait(*loads)
    uuids = node_uuids(cluster, "c1")
    for job, util in loads.items():
        own = {uuids[int(number)] for number in cluster.output(job).split(",")}
        by_gpu = table(cluster, job, "gpu").query("process_count > 0").groupby("gpu_uuid")
        assert {gpu["uuid"] for gpu in summary(cluster, job)["gpus"]} == own
        assert by_gpu.util_pct.median().to_dict() == pytest.approx(dict.fromkeys(own, util), abs=4)


def test_two_jobs_on_a_node_each_record_their_own_load(cluster):
    check_two_jobs_sharing_a_node(cluster)


def test_they_do_so_without_constrain_devices_too(cluster):
    with cluster.configured(cgroup={"ConstrainDevices": "no"}):
        check_two_jobs_sharing_a_node(cluster)


def all_gpus(cluster):
    return [(node, uuid) for node in ("c1", "c2") for uuid in node_uuids(cluster, node)]


def test_a_two_node_job_that_never_calls_srun_shows_all_its_gpus(cluster):
    job = cluster.submit(f"{AWAIT_SAMPLER} sleep 2", FAST, "-N2", "--gres=gpu:4")
    cluster.wait(job)
    recorded = [(gpu["node"], gpu["uuid"]) for gpu in summary(cluster, job)["gpus"]]
    assert recorded == all_gpus(cluster)


def test_a_gpu_per_task_gives_eight_gpus_and_none_twice(cluster):
    load = "gpu-load --util $((20 + 10 * SLURM_PROCID)) --seconds 4"
    script = f"{AWAIT_SAMPLER} srun bash -c '{load}'"
    job = cluster.submit(script, FAST, "-N2", "--ntasks-per-node=4", "--gpus-per-task=1")
    assert cluster.state(job) == "COMPLETED"
    rows = table(cluster, job, "gpu")
    assert sorted(set(zip(rows.node, rows.gpu_uuid, strict=True))) == sorted(all_gpus(cluster))
    assert not rows.duplicated(["gpu_uuid", "time"]).any()
    loads = rows.query("process_count > 0").groupby("gpu_uuid").util_pct.median()
    assert sorted(loads) == pytest.approx(range(20, 100, 10), abs=4)
