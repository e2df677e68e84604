"""Real PyTorch jobs: each figure of the summary beside the program's and Slurm's own account."""

import base64
import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.cluster.cluster import COMPUTE_NODES, TESTBED
from tests.cluster.recordings import leftovers, summary, summary_text, table

pytestmark = [
    pytest.mark.extended,
    pytest.mark.skipif(not os.environ.get("PYTORCH"), reason="needs PYTORCH=1"),
]
OPTIONS = ("--gpu-monitor=1s", "--gres=gpu:1", "--cpus-per-task=3", "--mem=3G", "--time=10")
# Debian's PyTorch lacks libuv, which torchrun's own TCP store needs. So ranks meet in a file.
# Debian 12's needs the options' underscores, and fails unless a stream is redirected.
TORCHRUN = (
    "env USE_LIBUV=0 TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 python3 -m torch.distributed.run "
    "--redirects 2 --tee 2 --nnodes 2 --rdzv_backend c10d --rdzv_conf store_type=file "
    "--rdzv_endpoint $HOME/rendezvous.$SLURM_JOB_ID train.py 70"
)


@pytest.fixture(scope="module", autouse=True)
def installed(cluster):
    """As a user would have it: pymon beside PyTorch, without its dependencies."""
    cluster.write("train.py", Path(__file__).with_name("train.py").read_text())
    site = "$(python3 -m site --user-site)"
    cluster.run(f"mkdir -p {site} && ln -sfn /opt/pymon/lib/*/site-packages/pymon {site}/")
    # A container's first load of PyTorch can stall a starting sampler, which then reports a gap.
    for node in COMPUTE_NODES:
        cluster.run("python3 -c 'import torch'", node=node)
    yield
    cluster.run(f"rm {site}/pymon")


def accounts(cluster, job):
    """The last line of each training process, in the order in which they began."""
    lines = [json.loads(it) for it in cluster.output(job).splitlines() if it.startswith('{"node')]
    return list({(line["node"], line["pid"]): line for line in lines}.values())


def check_figures(cluster, job, steps, copies=1):
    """`copies` of PyTorch are loaded on each node: torchrun's own is in no rank's account."""
    assert cluster.state(job) == "COMPLETED", cluster.output(job)
    assert leftovers(cluster) == []
    result, told = summary(cluster, job), accounts(cluster, job)
    print(cluster.run(f"pymon summary {job}").stdout, told)
    attempts = cluster.sacct(job, "ElapsedRaw", "NNodes")
    slack_s = 2.5 * len(told)  # Slurm counts whole seconds.
    elapsed_s = sum(int(it["ElapsedRaw"]) for it in attempts)
    assert result["run_time_s"] == pytest.approx(elapsed_s, abs=slack_s)
    held_s = sum(int(it["ElapsedRaw"]) * int(it["NNodes"]) for it in attempts)
    hours = result["gpu_hours"]
    assert hours["total"] * 3600 == pytest.approx(held_s, abs=slack_s)
    assert hours["working"] * 3600 == pytest.approx(sum(it["working_s"] for it in told), rel=0.05)

    rows, gpus = table(cluster, job, "gpu"), {gpu["node"]: gpu for gpu in result["gpus"]}
    assert sorted(gpus) == sorted(it["node"] for it in told)
    for process in told:
        gpu, its = gpus[process["node"]], rows[rows.node == process["node"]]
        working_s = gpu["util_mean_pct"] / 100 * gpu["observed_s"]
        assert working_s == pytest.approx(process["working_s"], rel=0.05)
        assert gpu["memory_used_max_mib"] == pytest.approx(20_000, abs=100)
        assert not gpu["shared"]
        drawn_j = (its.power_w * its.duration_s).sum()
        assert gpu["energy_wh"] * 3600 == pytest.approx(drawn_j, rel=0.1)
    processes = table(cluster, job, "processes")
    assert set(zip(processes.node, processes.pid, strict=True)) == {
        (it["node"], it["pid"]) for it in told
    }

    host = result["host"]
    cpu_s = sum(it["cpu_s"] for it in told)
    assert 0.9 * cpu_s < host["cpu_time_s"] < 1.4 * copies * cpu_s
    for node, process in zip(host["nodes"], sorted(told, key=lambda it: it["node"]), strict=True):
        assert (node["cpus_requested"], node["ram_requested_mib"]) == (3, 3072)
        assert 0.5 < node["ram_peak_mib"] / process["resident_mib"] < 1.2 * copies

    training = result["training"]
    (loss,) = training["metrics"]
    assert (training["steps"], loss["last"]) == (steps, pytest.approx(told[-1]["loss"]))
    assert result["data_quality"]["gaps"] == []
    return result, told


def test_under_sbatch(cluster):
    job = cluster.submit("exec python3 train.py 70", *OPTIONS)
    cluster.wait_for_output(job, '"step": 5,')
    cluster.run(f"scancel --batch --signal=USR1 {job}")
    result, (told,) = check_figures(cluster, job, 70)
    assert result["training"]["time_per_step_s"] == pytest.approx(told["stepping_s"] / 69, rel=0.01)
    assert list(table(cluster, job, "marks").text) == ["warned"]


def test_under_torchrun_on_two_nodes(cluster):
    job = cluster.submit(f"srun {TORCHRUN}", "-N2", *OPTIONS)
    result, told = check_figures(cluster, job, 70, copies=2)
    step_s = told[0]["stepping_s"] / 69
    assert result["training"]["time_per_step_s"] == pytest.approx(step_s, rel=0.02)
    assert set(table(cluster, job, "metrics").groupby("rank").step.count()) == {70}
    assert "2 x H100" in summary_text(cluster, job)


def install_with_pip(cluster):
    """Install the checkout into the user's home, and return the `pymon` command."""
    source = ["tar", "-c", "--exclude=__pycache__", "README.md", "pyproject.toml", "pymon"]
    packed = subprocess.run(source, cwd=TESTBED.parents[1], capture_output=True, check=True).stdout
    unpack = "rm -rf own; mkdir -p own/source; base64 -d | tar -x -C own/source"
    cluster.run(unpack, input=base64.b64encode(packed).decode())
    offline = "--no-index --find-links /opt/downloads/wheels"
    cluster.run(f"python3 -m venv own && own/bin/pip install {offline} own/source", timeout=600)
    return "~/own/bin/pymon"


def figures(result):
    hours, host = result["gpu_hours"], result["host"]
    return {
        "working_s": hours["working"] * 3600,
        "step_s": result["training"]["time_per_step_s"],
        "gpu_memory_mib": sum(gpu["memory_used_max_mib"] for gpu in result["gpus"]),
        "energy_wh": result["energy_wh"],
        "ram_mib": host["ram_peak_mib"],
        "cpu_s": host["cpu_time_s"],
        "gpu_s": hours["total"] * 3600,
    }


def test_each_way_without_the_plugin_agrees_with_it(cluster):
    plugins = cluster.submit(f"srun {TORCHRUN}", "-N2", *OPTIONS)
    expected, _ = check_figures(cluster, plugins, 70, copies=2)
    own = install_with_pip(cluster)
    scripts = {
        "in the script": f"{own} attach --interval 1s; srun {TORCHRUN}",
        "from the login node": f"until [ -e attached ]; do sleep 0.1; done; srun {TORCHRUN}",
        "under srun": f"srun {own} run --interval 1s -- {TORCHRUN}",
        "around srun": f"{own} run --interval 1s -- srun {TORCHRUN}",
    }
    print("FIGURES the plugin", figures(expected))
    with cluster.configured(plugstack=""):
        for form, script in scripts.items():
            job = cluster.submit(script, "-N2", *OPTIONS[1:])
            if form == "from the login node":
                cluster.wait_running(job)
                cluster.run(f"{own} attach {job} --interval 1s && touch attached")
            result, _ = check_figures(cluster, job, 70, copies=2)
            cluster.run("rm -f attached")
            print("FIGURES", form, figures(result))
            assert result["job"]["id"] == str(job)
            assert set(table(cluster, job, "stacks").node) == set(COMPUTE_NODES)
            # Starting PyTorch takes more or less time from one job to the next.
            for name, value in figures(result).items():
                share = 0.25 if name in ("cpu_s", "gpu_s") else 0.05
                assert value == pytest.approx(figures(expected)[name], rel=share), (form, name)


def test_through_a_requeue_onto_the_other_node(cluster):
    job = cluster.submit("python3 train.py 70", "--requeue", "--exclude=c2", *OPTIONS)
    cluster.wait_for_output(job, '"step": 50,')
    cluster.run(f"scontrol requeuehold {job}")
    cluster.until(lambda: cluster.queue()[str(job)] == "PENDING", "the requeue")
    cluster.run(f"scontrol update job={job} ExcNodeList=c1 && scontrol release {job}")
    cluster.wait(job, timeout=240)
    result, (first, second) = check_figures(cluster, job, 70)
    assert [it["nodes"] for it in result["attempts"]] == [["c1"], ["c2"]]
    assert result["training"]["steps_redone"] == first["step"] - 30
    intervals = first["step"] - 1 + 70 - 31
    step_s = (first["stepping_s"] + second["stepping_s"]) / intervals
    assert result["training"]["time_per_step_s"] == pytest.approx(step_s, rel=0.02)
    text = summary_text(cluster, job)
    assert "1 x H100" in text and "2 attempts" in text
