"""The deb: installed over the last release, upgraded and removed, all under running jobs."""

import base64
import subprocess

import pytest

import pymon
from tests.cluster.cluster import COMPUTE_NODES, RELEASE, TESTBED
from tests.cluster.recordings import AWAIT_SAMPLER, FAST, ROOT, leftovers, summary

pytestmark = pytest.mark.extended
LAST_RELEASE = "a84f993"
OLD, DEBS = "/usr/local/last-release", "/home/.debs"
MAKE = "PIP_NO_INDEX=1 PIP_FIND_LINKS=/opt/downloads/wheels make -s"
NODES = ("login", *COMPUTE_NODES)
SLURM = "{}.{:02}".format(*RELEASE)


@pytest.fixture
def root(cluster):
    def run(command, node="login", **options):
        return cluster.run(command, node=node, user="root", timeout=600, **options).stdout

    yield run
    cluster.cancel_all()
    cluster.testbed("configure")
    for node in NODES:
        run("dpkg --remove slurm-pymon; rm -rf /run/pymon", node)
    run(f"rm -rf {OLD} {DEBS} /tmp/old /tmp/new")


def test_the_debs_life(cluster, root):
    archive = ["git", "-C", TESTBED.parents[1], "archive", LAST_RELEASE]
    if (source := subprocess.run(archive, capture_output=True)).returncode:
        pytest.skip("needs the project's git history")
    unpack = "mkdir /tmp/old && cd /tmp/old && base64 -d | tar -x"
    root(f"{unpack} && {MAKE} install PREFIX={OLD}", input=base64.b64encode(source.stdout).decode())
    root(f"cp -r /run/install/source /tmp/new; mkdir {DEBS}")
    for revision in (1, 2):
        root(f"cd /tmp/new && umask 077 && {MAKE} deb REVISION={revision}")
        root(f"mv /tmp/new/build/deb/*.deb {DEBS}/{revision}.deb")
    assert f"slurm-wlm-basic-plugins (>= {SLURM})" in root(f"dpkg-deb -f {DEBS}/1.deb Depends")
    assert "./usr/share/man/man7/gpu-monitor.7.gz" in root(f"dpkg-deb -c {DEBS}/1.deb")

    def start_job():
        work = (
            "srun sh -c 'until [ -e end-$SLURM_JOB_ID ]; do gpu-load --util 70 --seconds 2; done'"
        )
        job = cluster.submit(f"{AWAIT_SAMPLER}echo up; {work}", FAST, "-N2", "--gres=gpu:1")
        cluster.wait_for_output(job, "up")
        return job

    def couriers_of(job):
        find = "for p in $(pgrep -x pymon-courier); do cat /proc/$p/environ; done; true"
        return [node for node in COMPUTE_NODES if f"PYMON_JOB_ID={job}\0" in root(find, node)]

    def end(job, has_epilog=True):
        cluster.run(f"sleep 3; touch end-{job}")
        assert cluster.state(job) == "COMPLETED"
        assert cluster.output(job) == "up\n"
        if not has_epilog:
            on_every_node(f"rm -rf /run/pymon/*.{job}")
        cluster.until(lambda: not couriers_of(job), "its couriers to finish")
        journals = cluster.run(f"rm end-{job}; find {ROOT}/{job} -name '*.log'").stdout
        assert [round(gpu["util_max_pct"], -1) for gpu in summary(cluster, job)["gpus"]] == [70, 70]
        return journals

    def on_every_node(command):
        return [root(command, node) for node in NODES]

    cluster.testbed("configure", f"--plugstack=include {OLD}/share/pymon/plugstack.conf")
    of_last_release = start_job()
    said = on_every_node(f"dpkg --force-confold --install {DEBS}/1.deb")
    assert "include /usr/share/pymon/plugstack.conf" in said[0]
    cluster.testbed("configure", "--plugstack=include /usr/share/pymon/plugstack.conf")
    of_first_deb = start_job()
    on_every_node(f"dpkg --force-confold --install {DEBS}/2.deb")
    root("pkill -KILL -x pymon-sampler", "c2")  # The old keepers restart theirs.
    assert (end(of_last_release), end(of_first_deb)) == ("", "")

    assert cluster.run("/usr/bin/pymon --version").stdout == f"pymon {pymon.__version__}\n"
    doctor = cluster.run("srun --gres=gpu:1 /usr/bin/pymon doctor").stdout
    assert "/usr/lib/pymon/bin/python" in doctor and doctor.endswith("No faults.\n")

    outliving = start_job()
    on_every_node("dpkg --remove slurm-pymon")
    assert end(outliving, has_epilog=False) != ""  # Unsealed, and it can still be read.
    assert cluster.run("srun --gres=gpu:1 echo ran").stdout == "ran\n"
    left = "ls -d /usr/lib/pymon /usr/libexec/pymon /usr/share/pymon /etc/pymon/config.toml; true"
    assert set(on_every_node(left)) == {"/etc/pymon/config.toml\n"}
    assert leftovers(cluster) == []
