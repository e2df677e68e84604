"""`pymon top` on real jobs: in a terminal, and through the real node_exporter and Prometheus."""

import json
import shlex
import socket
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.cluster.cluster import TESTBED
from tests.cluster.recordings import FAST

pytestmark = pytest.mark.extended
ROOT = Path(__file__).parents[2]
SHIPPED = ROOT / "packaging/prometheus"
ODD_NAME = 'a"} 1 \\ [b]'
TRAIN = r"""
srun gpu-load --util 80 --memory-mib 20480 --seconds 600 &
/opt/pymon/bin/python -c '
import pymon, time
pymon.log_params(total_steps=100_000)
for step in range(3000):
    pymon.log(step=step, loss=0.25)
    time.sleep(0.2)'
"""


def top(cluster, *options, user="root"):
    found = json.loads(cluster.run(["pymon", "top", "--json", *options], user=user).stdout)
    return {job["job"]: job for job in found["jobs"]}


@pytest.fixture(scope="module")
def jobs(cluster):
    """A busy job on two nodes, and another user's idle one."""
    cluster.cancel_all()
    busy = str(cluster.submit(TRAIN, FAST, "-N2", "--gres=gpu:2", "--time=30"))
    flags = (FAST, "--gres=gpu:1", "-wc2", "-J", ODD_NAME)
    idle = str(cluster.submit("sleep 600", *flags, user="user2"))

    def both_are_seen():
        seen = top(cluster, "--all")
        known = seen.keys() == {busy, idle} and seen[busy]["remaining_s"]
        return known and (seen[busy]["util_pct"] or 0) > 65 and seen[idle]["idle_s"]

    cluster.until(both_are_seen, "both jobs to show", timeout=90)
    yield busy, idle
    cluster.cancel_all()
    cluster.until(lambda: not top(cluster, "--all"), "the ended jobs to go")


def test_each_user_sees_their_own_jobs_and_an_admin_sees_all(cluster, jobs):
    busy, idle = jobs
    assert list(top(cluster, "--all", user="user1")) == [busy]
    seen = top(cluster, "--all")
    assert [gpu["node"] for gpu in seen[busy]["gpus"]] == ["c1", "c1", "c2", "c2"]
    assert (seen[busy]["idle_s"], seen[busy]["finishes_in_time"]) == (0, False)
    assert seen[busy]["remaining_s"] == pytest.approx(20_000, rel=0.15)
    assert (seen[idle]["user"], seen[idle]["wasted_gpus"]) == ("user2", 1)
    assert list(top(cluster, "--node", "c1")) == [busy]
    here = cluster.run("pymon top --node", node="c2", user="root").stdout
    devices = {line.split()[0] for line in here.splitlines() if line.startswith("nvidia")}
    assert "2 jobs on c2" in here and len(devices) == 3


def test_the_screen_is_live_until_q(cluster, jobs, terminal):
    command = shlex.join([str(TESTBED), "exec", "--user", "root", "pymon", "top", "--all"])
    terminal("new-session", "-d", "-x", "80", "-y", "24", f"{command}; echo exit $?; sleep 600")

    def screen():
        return terminal("capture-pane", "-p")

    first = cluster.until(lambda: "Will time out" in (text := screen()) and text, "the table")
    cluster.until(lambda: screen()[:8] != first[:8], "the clock to move on")
    terminal("send-keys", "q")
    cluster.until(lambda: "exit 0" in screen(), "top to end")


@pytest.fixture(scope="module")
def programs():
    """Debian's own builds, unpacked and not installed, so that no service starts."""
    folder = ROOT / "build/prometheus"
    if not (folder / "usr/bin/promtool").exists():
        folder.mkdir(parents=True, exist_ok=True)
        unpack = "for package in *.deb; do dpkg -x $package .; done"
        # Debian 12 has promtool inside the first package.
        fetch = "apt-get download prometheus prometheus-node-exporter; apt-get download promtool"
        subprocess.run(f"{fetch}; {unpack}", shell=True, cwd=folder, check=True)
    return folder / "usr/bin"


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return "{}:{}".format(*server.getsockname())


def test_every_query_of_the_dashboard_returns_the_jobs(cluster, jobs, programs, tmp_path):
    command = "pymon top --all --prometheus /tmp/pymon.prom && cat /tmp/pymon.prom"
    (tmp_path / "pymon.prom").write_text(text := cluster.run(command, user="root").stdout)
    subprocess.run([programs / "promtool", "check", "metrics"], input=text.encode(), check=True)
    exporter, server = free_address(), free_address()
    settings = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(SHIPPED / "alerts.yml")],
        "scrape_configs": [{"job_name": "node", "static_configs": [{"targets": [exporter]}]}],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps(settings))
    lines = [
        [programs / "prometheus-node-exporter", f"--web.listen-address={exporter}"],
        [programs / "prometheus", f"--web.listen-address={server}", "--config.file=prometheus.yml"],
    ]
    lines[0] += ["--collector.disable-defaults", "--collector.textfile"]
    lines[0] += [f"--collector.textfile.directory={tmp_path}"]
    lines[1] += [f"--storage.tsdb.path={tmp_path}/data"]

    def ask(query):
        address = f"http://{server}/api/v1/query?{urlencode({'query': query})}"
        with suppress(OSError), build_opener(ProxyHandler({})).open(address, timeout=10) as answer:
            return json.load(answer)["data"]["result"]
        return []

    with ExitStack() as stack:
        for line in lines:
            stack.callback(stack.enter_context(subprocess.Popen(line, cwd=tmp_path)).terminate)
        described = cluster.until(lambda: ask("pymon_job_info"), "the first scrape")
        assert ODD_NAME in {each["metric"]["name"] for each in described}
        assert [each["value"][1] for each in ask("node_textfile_scrape_error")] == ["0"]
        for panel in json.loads((SHIPPED / "dashboard.json").read_text())["panels"]:
            query = panel["targets"][0]["expr"].replace("$user", ".*").replace("$slurm_job", ".*")
            assert {each["metric"]["user"] for each in ask(query)} == {"user1", "user2"}, query
        [alert] = cluster.until(lambda: ask("ALERTS"), "an alert to be pending")
        assert alert["metric"]["alertname"] == "GpuJobWillTimeOut"
        assert alert["metric"]["slurm_job"] == jobs[0]


def test_a_suspended_job_is_not_idle(cluster, jobs):
    _, idle = jobs
    cluster.run(f"scontrol suspend {idle}", user="root")
    job = top(cluster, "--all")[idle]
    cluster.run(f"scontrol resume {idle}", user="root")
    assert (job["state"], job["idle_s"], job["wasted_gpus"]) == ("SUSPENDED", None, None)
