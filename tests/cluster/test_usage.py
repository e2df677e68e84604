"""Usage across users, against sacct; and pruning beside a running job."""

import json

import pytest

from tests.cluster.recordings import AWAIT_SAMPLER, FAST, ROOT

LOAD = f"{AWAIT_SAMPLER} gpu-load --util 50 --seconds 3"


def test_an_admin_sees_every_user_and_what_went_unmonitored(cluster):
    cluster.wait(*cluster.queue())
    since = cluster.run("sleep 1; date +%FT%T").stdout.strip()
    jobs = [
        cluster.submit(LOAD, FAST, "--gres=gpu:1"),
        cluster.submit(LOAD.replace("user1", "user2"), FAST, "--gres=gpu:2", user="user2"),
        cluster.submit("sleep 3", "--gres=gpu:3", user="user3"),
    ]
    assert [cluster.state(job) for job in jobs] == ["COMPLETED"] * 3
    hours = [
        gpus * int(cluster.sacct(job, "ElapsedRaw")[0]["ElapsedRaw"]) / 3600
        for gpus, job in enumerate(jobs, 1)
    ]
    command = ["pymon", "usage", "--all", "--json", "--since", since]
    written = "find /home -path '*/.local/*' -printf '%p %T@\n'"
    before = cluster.run(written, user="root").stdout
    rows = {
        row["user"]: row for row in json.loads(cluster.run(command, user="root").stdout)["rows"]
    }
    assert cluster.run(written, user="root").stdout == before
    recorded = [rows[user]["gpu_hours"] for user in ("user1", "user2", "user3")]
    assert recorded == pytest.approx([*hours[:2], 0], abs=3 / 3600)
    assert [rows[user]["unmonitored_gpu_hours"] for user in sorted(rows)] == [0, 0, hours[2]]

    own = json.loads(cluster.run(command).stdout)
    assert [row["user"] for row in own["rows"] if row["jobs"]] == ["user1"]
    assert own["skipped"]["private"]


@pytest.mark.harm
def test_prune_leaves_a_job_that_is_running_or_waits_to_run_again(cluster):
    place = ("--gpu-monitor-dir=to-prune", "--gres=gpu:1")
    done, again = (cluster.submit("sleep 2", FAST, *place) for _ in range(2))
    running = cluster.submit("sleep 2; echo ready; sleep 60", FAST, *place)
    cluster.wait(done, again)
    cluster.wait_for_output(running, "ready")
    cluster.run(f"pymon summary {again}; scontrol requeuehold {again}")
    cluster.run(f"scontrol suspend {running}; sleep 3", user="root")
    cluster.run("pymon prune --older-than 1s --dir to-prune")
    assert cluster.run("ls to-prune/testbed").stdout.split() == sorted(map(str, [again, running]))
    assert cluster.run(f"test -e {ROOT}/{done}.path", check=False).returncode == 1
    cluster.cancel_all()
