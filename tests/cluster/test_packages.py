"""The deb, the rpm and a home install: made from the source archive alone, and used for jobs."""

import json
import subprocess
import time

import pytest

import pymon
from tests.cluster.cluster import COMPUTE_NODES, RELEASE
from tests.cluster.recordings import AWAIT_SAMPLER, FAST, ROOT, leftovers, summary, table
from tests.release import CHECKOUT, download_wheels, unpack_source_archive

pytestmark = pytest.mark.extended
LAST_RELEASE = "a84f993"
SHARED = "/home/.packages"  # Every node sees it.
MAKE = f"umask 077 && PIP_NO_INDEX=1 PIP_FIND_LINKS={SHARED}/wheels make -s"
NODES = ("login", *COMPUTE_NODES)
SLURM = "{}.{:02}".format(*RELEASE)
INCLUDE = "include /usr/share/pymon/plugstack.conf"


class Admin:
    def __init__(self, cluster):
        self.cluster = cluster

    def run(self, command, node="login"):
        return self.cluster.run(command, node=node, user="root", timeout=600).stdout

    def on_every_node(self, command):
        return [self.run(command, node) for node in NODES]

    def copy_in(self, path):
        target = f"{self.cluster.container('login')}:{SHARED}"
        subprocess.run(["docker", "cp", path, target], check=True)


@pytest.fixture(scope="module")
def with_source(cluster, tmp_path_factory):
    admin, folder = Admin(cluster), tmp_path_factory.mktemp("release")
    download_wheels(cluster.python_version(), folder / "wheels")
    admin.run(f"rm -rf {SHARED}; mkdir {SHARED}")
    admin.copy_in(folder / "wheels")
    admin.copy_in(unpack_source_archive(folder))
    yield admin
    admin.run(f"rm -rf {SHARED}")


@pytest.fixture
def admin(cluster, with_source):
    yield with_source
    cluster.cancel_all()
    with_source.on_every_node("dpkg --remove slurm-pymon; rm -rf /run/pymon")
    cluster.testbed("configure")


def start_job(cluster):
    work = "srun sh -c 'until [ -e end-$SLURM_JOB_ID ]; do gpu-load --util 70 --seconds 2; done'"
    job = cluster.submit(f"{AWAIT_SAMPLER}echo up; {work}", FAST, "-N2", "--gres=gpu:1")
    cluster.wait_for_output(job, "up")
    return job


def end_job(admin, job, has_epilog=True):
    """Check that the job ends well, and was recorded to its end. Return its unsealed journals."""
    cluster = admin.cluster

    def has_courier(node):
        find = "for p in $(pgrep -x pymon-courier); do cat /proc/$p/environ; done; true"
        return f"PYMON_JOB_ID={job}\0" in admin.run(find, node)

    asked_at = time.time()
    cluster.run(f"sleep 5; touch end-{job}")
    assert (cluster.state(job), cluster.output(job)) == ("COMPLETED", "up\n")
    if not has_epilog:
        admin.on_every_node(f"rm -rf /run/pymon/*.{job}")
    cluster.until(lambda: not any(map(has_courier, COMPUTE_NODES)), "its couriers to finish")
    journals = cluster.run(f"rm end-{job}; find {ROOT}/{job} -name '*.log'").stdout
    assert [round(gpu["util_max_pct"], -1) for gpu in summary(cluster, job)["gpus"]] == [70, 70]
    if not journals:
        assert table(cluster, job, "gpu").groupby("node").time.max().min().timestamp() > asked_at
    return journals


# The file that each command writes, and how that file starts
OUTPUTS = {
    "plot {job} -o plot.png": b"\x89PNG",
    "plot {job} -o plot.svg": b"<?xml",
    "plot {job} -o plot.pdf": b"%PDF",
    "plot {job} -o plot.html": b"<!",
    "export {job} -o rows.parquet": b"PAR1",
    "export {job} -o rows.csv": b"",
    "compare {job} {other} -o compare.png": b"\x89PNG",
    "usage -o usage.pdf": b"%PDF",
    "usage -o usage.parquet": b"PAR1",
}
PYTHON_JOB = "gpu-load --util 70 --seconds 2; python3 -c 'import time; time.sleep(5)'"


def check_every_output(cluster, program, job, other, folder):
    """Use each library that has been slimmed."""
    assert (cluster.state(job), cluster.state(other)) == ("COMPLETED", "COMPLETED")
    assert cluster.run(f"{program} --version").stdout == f"pymon {pymon.__version__}\n"
    assert "Verdict" in cluster.run(f"{program} summary {job}").stdout
    commands = [f"{program} {each.format(job=job, other=other)}" for each in OUTPUTS]
    cluster.run(" && ".join(["rm -rf made", "mkdir made", "cd made", *commands]))
    made = cluster.copy_out("/home/user1/made", folder)
    for command, start in OUTPUTS.items():
        content = (made / command.split()[-1]).read_bytes()
        assert content.startswith(start) and len(content) > 500, command
    assert b"plotly.js v" in (made / "plot.html").read_bytes()


def check_that_nothing_needed_is_missing(admin, folder):
    cluster = admin.cluster
    job, other = (cluster.submit(PYTHON_JOB, FAST, "--gres=gpu:1") for _ in range(2))
    check_every_output(cluster, "/usr/bin/pymon", job, other, folder)
    report = json.loads(cluster.run("srun --gres=gpu:1 /usr/bin/pymon doctor --json").stdout)
    said = {check["name"]: check["detail"] for check in report["checks"]}
    assert "/usr/lib/pymon/bin/python" in said["sampler"]
    # Whether the kernel lets py-spy read depends on the host.
    assert "py-spy" not in said["stacks"] and "trial failed" not in said["stacks"]
    if "only with" not in said["stacks"] and "cannot" not in said["stacks"]:
        assert cluster.run(f"ls {ROOT}/{job}/stacks").stdout
    modules = "find /usr/lib/pymon/lib -name '*.cpython-*.so' -exec ldd {} +"
    assert "not found" not in admin.run(modules)


def test_the_deb_upgrades_the_last_release_and_is_removed_under_running_jobs(
    cluster, admin, tmp_path
):
    archive = ["git", "-C", CHECKOUT, "archive", "-o", tmp_path / "old.tar", LAST_RELEASE]
    if subprocess.run(archive).returncode:
        pytest.skip("needs the project's git history")
    admin.copy_in(tmp_path / "old.tar")
    old, new = f"{SHARED}/old/build/deb/*.deb", f"{SHARED}/source/build/deb/*.deb"
    admin.run(f"mkdir {SHARED}/old && cd {SHARED}/old && tar -xf ../old.tar && {MAKE} deb")
    admin.run(f"cd {SHARED}/source && {MAKE} deb REVISION=2")
    needs = admin.run(f"dpkg-deb -f {new} Depends")
    assert f"slurm-wlm-basic-plugins (>= {SLURM})" in needs and "-stdlib, python3." in needs
    listing = admin.run(f"dpkg-deb -c {new}")
    assert "./usr/share/man/man7/gpu-monitor.7.gz" in listing
    assert "./usr/share/doc/pymon/admins/install.html" in listing
    old_kib, new_kib = (int(admin.run(f"dpkg-deb -f {deb} Installed-Size")) for deb in (old, new))
    assert new_kib < 0.65 * old_kib

    of_make_install = start_job(cluster)
    admin.on_every_node(f"dpkg --force-confold --install {old}")
    cluster.testbed("configure", f"--plugstack={INCLUDE}")
    of_last_release = start_job(cluster)
    said = admin.on_every_node(f"dpkg --force-confold --install {new}")
    assert not any("plugstack" in text for text in said)  # It is there already.
    for node in COMPUTE_NODES:
        cluster.restart_slurmd(node)
    admin.run("pkill -KILL -x pymon-sampler", "c2")  # The old keepers start today's sampler.
    assert (end_job(admin, of_last_release), end_job(admin, of_make_install)) == ("", "")

    check_that_nothing_needed_is_missing(admin, tmp_path)

    outliving = start_job(cluster)
    admin.on_every_node("dpkg --remove slurm-pymon")
    assert end_job(admin, outliving, has_epilog=False) != ""  # Unsealed, and it can still be read.
    assert cluster.run("srun --gres=gpu:1 echo ran").stdout == "ran\n"
    left = "ls -d /usr/{lib,libexec,share}/pymon /etc/pymon/config.toml; true"
    assert set(admin.on_every_node(left)) == {"/etc/pymon/config.toml\n"}
    assert leftovers(cluster) == []


def test_a_user_installs_it_at_home_and_records_jobs_without_the_plugin(
    cluster, with_source, tmp_path, request
):
    request.addfinalizer(lambda: cluster.run("rm -rf pymon-env bin/pymon training-env source"))
    with_source.run(f"chmod -R a+rX {SHARED}")
    cluster.run(f"rm -rf pymon-env source; cp -r {SHARED}/source .")
    install = f"cd source && {MAKE} install-home CC=false"
    cluster.run(install, timeout=600)
    # As if an earlier release had removed a file that this one needs
    cluster.run(f"rm pymon-env/lib/*/site-packages/pynvml.py && {install}", timeout=600)
    assert int(cluster.run("find pymon-env | wc -l").stdout) < 7500

    job, other = (
        cluster.submit(f"~/bin/pymon attach --interval 500ms; {PYTHON_JOB}", "--gres=gpu:1")
        for _ in range(2)
    )
    check_every_output(cluster, "~/bin/pymon", job, other, tmp_path)
    assert [round(gpu["util_max_pct"], -1) for gpu in summary(cluster, job)["gpus"]] == [70]

    cluster.run("mkdir -p training-env/lib/tests")
    for place, refusal in [
        ("$HOME/training-env", "holds something else"),
        ("'~/env'", "whole path"),
    ]:
        assert refusal in cluster.run(f"{install} PYMON_ENV={place}", check=False).stderr
    assert cluster.run("find training-env | wc -l").stdout == "3\n"


SITE_PYTHON = f"{SHARED}/python/bin/python"
COPY_PYTHON = f"""install -D "$(realpath /usr/bin/python3)" {SITE_PYTHON}
    mkdir {SHARED}/python/lib
    cp -rL "$(python3 -c 'import os; print(os.path.dirname(os.__file__))')" {SHARED}/python/lib"""
# The nodes run Debian, so rpm's database is empty. This tells it what they have.
SYSTEM_SPEC = f"""Name: slurm
Version: {SLURM}.1
Release: 1
Summary: Stands for the node's system
License: None
Provides: /bin/sh, libstdc++, glibc = %(getconf GNU_LIBC_VERSION | cut -d' ' -f2)
%description
%files
%package -n site-python
Summary: Stands for the site's own Python
%description -n site-python
%files -n site-python
%attr(755,root,root) %ghost {SITE_PYTHON}
"""


@pytest.fixture
def with_rpm(cluster, admin):
    """Give the nodes rpm for a while. A container with the host's network downloads it."""
    download = f"""mkdir -p {SHARED}/tools/partial && apt-get update -qq &&
        apt-get install -qq -d --no-install-recommends -o Dir::Cache::Archives={SHARED}/tools rpm"""
    options = ["--rm", "--network=host", f"--volumes-from={cluster.container('login')}"]
    options += [f"--env={name}_proxy" for name in ("http", "https", "no")]
    image = cluster.testbed("image").stdout.strip()
    subprocess.run(
        ["docker", "run", *options, "--entrypoint=sh", image, "-c", download], check=True
    )
    listing = "dpkg-query -Wf '${Package}\\n'"
    before = set(admin.run(listing).split())
    admin.on_every_node(f"eatmydata dpkg --install {SHARED}/tools/*.deb")
    yield
    cluster.cancel_all()
    added = " ".join(set(admin.run(listing).split()) - before)
    forget = "rpm --erase slurm-pymon; rm -rf $(rpm --eval %_dbpath)"
    admin.on_every_node(f"{forget}; eatmydata dpkg --purge {added}")


@pytest.mark.usefixtures("with_rpm")
def test_the_rpm_runs_jobs_on_a_python_outside_usr(cluster, admin, tmp_path):
    admin.run(COPY_PYTHON)
    cluster.write(f"{SHARED}/system.spec", SYSTEM_SPEC, user="root")
    admin.run(f"rpmbuild -bb -D '_topdir {SHARED}/system' {SHARED}/system.spec")
    register = f"rpm --install --justdb {SHARED}/system/RPMS/*/*.rpm"
    admin.run(register)
    admin.run(f"cd {SHARED}/source && {MAKE} rpm PYTHON={SITE_PYTHON}")
    # From 4.20, a plugin of rpm runs scripts in new namespaces, which a container may not make.
    install = f"rpm --install --noplugins {SHARED}/source/build/rpm/*.rpm"

    refusal = cluster.run(install, node="c1", user="root", check=False).stderr
    assert f"slurm >= {SLURM} is needed" in refusal and "site-python is needed" in refusal
    for node in COMPUTE_NODES:
        admin.run(register, node)
    assert all(INCLUDE in said for said in admin.on_every_node(install))
    cluster.testbed("configure", f"--plugstack={INCLUDE}")

    job = start_job(cluster)
    sampler = "readlink /proc/$(pgrep -x pymon-sampler)/exe"
    assert admin.run(sampler, "c2") == f"{SITE_PYTHON}\n"
    assert end_job(admin, job) == ""
    check_that_nothing_needed_is_missing(admin, tmp_path)
    assert leftovers(cluster) == []

    admin.on_every_node("rpm --verify slurm-pymon --noconfig && rpm --erase slurm-pymon")
    left = "ls -d /usr/{lib,libexec,share,share/doc}/pymon /usr/bin/pymon; true"
    assert set(admin.on_every_node(left)) == {""}
