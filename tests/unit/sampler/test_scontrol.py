"""`scontrol show job`, as each release printed it on the testbed."""

import re
from pathlib import Path

import pytest

from pymon.slurm.scontrol import parse_job

DATA = Path(__file__).parents[2] / "data/scontrol"
pytestmark = pytest.mark.parametrize("release", ["22.05", "24.11", "26.05"])


def not_asked():
    raise AssertionError("that would be a second request to the controller")


def jobs(release, name, on_one_line=not_asked, edit=lambda text: text):
    text = edit((DATA / release / f"{name}.txt").read_text())
    return [
        parse_job(text, job_id, on_one_line) for job_id in re.findall(r"^JobId=(\d+)", text, re.M)
    ]


def one_line(release, name):
    return lambda: (DATA / release / f"{name}.txt").read_text().replace("\n   ", " ")


@pytest.mark.parametrize("name", ["plain", "details"])
def test_a_job_on_two_nodes(release, name):
    (job,) = jobs(release, name)
    expected = {"name": "two words", "partition": "main", "nodes": ["c1", "c2"], "cpus": 3}
    expected |= {"time_limit_s": 5400, "ram_mib": 4096, "gpus": 4, "tasks": 3, "gpus_per": "node"}
    expected |= {"ram_per": "node", "ram_per_node_mib": 2048, "error_file": "/dev/null"}
    assert {key: job[key] for key in expected} == expected
    assert 0 <= job["start_ms"] - job["submit_ms"] < 10_000


def test_details_give_each_nodes_share(release):
    (job,) = jobs(release, "details")
    shares = [tuple(share.values()) for share in job["node_shares"]]
    assert shares == [(["c1"], 2, 2048, 2), (["c2"], 1, 2048, 2)]
    assert (job["state"], job["restarts"]) == ("RUNNING", 0)


@pytest.mark.parametrize(
    ("gres", "gpus"),
    [
        ("gpu:a100:2(IDX:0,3),gpu:1g.10gb:1(IDX:4)", 3),
        ("gpu:(null):4(IDX:0-3),nvme:100", 4),
        ("shard:2(0/4,2/4)", 0),
        ("", 0),
    ],
)
def test_a_nodes_gpus_are_counted_over_types(release, gres, gpus):
    (job,) = jobs(release, "details", edit=lambda text: re.sub(r" GRES=\S*", f" GRES={gres}", text))
    assert [share["gpus"] for share in job["node_shares"]] == [gpus, gpus]


def test_a_heterogeneous_job(release):
    first, second = jobs(release, "het", one_line(release, "het"))
    leader = first["het_job_id"]
    assert [(job["id"], job["name"], job["cpus"], job["gpus"]) for job in (first, second)] == [
        (f"{leader}+0", "het", 1, 1),
        (f"{leader}+1", "het", 2, None),
    ]
    assert first["error_file"] == f"/home/user1/slurm-{leader}.out"


def test_an_array(release):
    tasks = jobs(release, "array", one_line(release, "array"))
    assert sorted((job["array_task_id"], job["name"], job["gpus_per"]) for job in tasks) == [
        (1, "sweep", "task"),
        (2, "sweep", "task"),
    ]


def test_a_name_cannot_pose_as_more_lines(release):
    (job,) = jobs(release, "name", (DATA / release / "name-one-line.txt").read_text)
    assert (job["name"], job["partition"]) == ("a\n   UserId=x\n   Partition=b", "main")


@pytest.mark.parametrize(("exclusive", "gpus"), [(False, 4), (True, None)])
def test_where_gpus_are_not_accounted_for_the_request_tells(release, exclusive, gpus):
    def edit(text):
        text = text.replace(",gres/gpu=4", "")
        if exclusive:
            text = text.replace("Exclusive=NO", "Exclusive=NODE").replace("ibe=OK", "ibe=NO")
        return text

    assert jobs(release, "plain", edit=edit)[0]["gpus"] == gpus
