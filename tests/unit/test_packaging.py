"""pymon works as users install it, away from this checkout.

Each install is made in a new environment by pip. Only the dependencies are borrowed from the
environment that runs the tests, so nothing is downloaded.
"""

import gzip
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from pymon.cli.group import contexts
from tests.release import locked, unpack_source_archive

CHECKOUT = Path(__file__).parents[2]


def run(*line, **options):
    result = subprocess.run(line, capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The sources as they are now, committed in a repository of their own."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(CHECKOUT / "pymon", folder / "pymon")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(CHECKOUT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Sources"]):
        run(*git, *arguments, cwd=folder, env=plain_environment(folder))
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built from the source distribution, as a release is."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository, cwd=folder)
    [path] = folder.glob("*.whl")
    return path


def plain_environment(home):
    return {"HOME": str(home), "PATH": os.environ["PATH"], "PYMON_CONFIG": str(home / "none.toml")}


def test_the_wheel_is_pure_python_and_holds_only_pymon(wheel):
    assert wheel.name.startswith("slurm_pymon-") and wheel.name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if ".dist-info/" not in name]
    assert {name.partition("/")[0] for name in names} == {"pymon"}
    assert "pymon/py.typed" in names


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_pymon_records_and_summarises(source, repository, wheel, tmp_path):
    prefix = tmp_path / "an environment"
    venv.create(prefix, symlinks=True)
    python, pymon = prefix / "bin/python", prefix / "bin/pymon"
    # A folder named in a .pth file has its own .pth files ignored, so the checkout stays out.
    [packages] = prefix.glob("lib/python*/site-packages")
    borrowed = {sysconfig.get_path(kind) for kind in ("purelib", "platlib")}
    (packages / "borrowed.pth").write_text("\n".join(borrowed))
    away = {"cwd": tmp_path, "env": plain_environment(tmp_path)}

    requirement = wheel if source == "wheel" else f"git+{repository.as_uri()}"
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile"]
    run(python, "-m", "pip", "install", "--ignore-installed", *offline, requirement, **away)

    home = run(python, "-c", "import pymon; print(pymon.__file__)", **away)
    assert Path(home.strip()).is_relative_to(packages)
    output = run(pymon, "run", "--name", "installed", "--", "sh", "-c", "echo hi; sleep 1", **away)
    assert output == "hi\n"
    assert "installed" in run(pymon, "summary", **away)
    assert json.loads(run(pymon, "summary", "--json", **away))["job"]["state"] == "COMPLETED"
    assert list(Path(run(pymon, "path", **away).strip()).glob("host/*.parquet"))


def has_slurms_headers():
    probe = subprocess.run(
        ["cc", "-E", "-"], input=b"#include <slurm/spank.h>", capture_output=True
    )
    return probe.returncode == 0


@pytest.mark.skipif(not has_slurms_headers(), reason="needs Slurm's headers")
def test_the_manual_pages_have_the_text_of_help(tmp_path):
    plugin = tmp_path / "gpu_monitor.so"
    run("make", f"BUILD={tmp_path}", "CFLAGS=-O0", plugin, cwd=CHECKOUT)
    run(sys.executable, CHECKOUT / "packaging/manual_pages.py", plugin, tmp_path)

    def words(page):
        text = gzip.decompress((tmp_path / page).read_bytes()).decode()
        text = re.sub(r"^\..*|\\&|\\f[BR]", "", text, flags=re.MULTILINE)
        for escape, letter in {r"\-": "-", r"\(ga": "`", r"\(aq": "'", r"\e": "\\"}.items():
            text = text.replace(escape, letter)
        return "".join(text.split())

    for context in contexts()[1:]:
        shown = run(sys.executable, "-m", "pymon", context.info_name, "--help")
        shown = re.sub("Usage:|Options:", "", shown)
        assert "".join(shown.split()) in words(f"man1/pymon-{context.info_name}.1.gz")
        assert f"pymon-{context.info_name}(1)" in words("man1/pymon.1.gz")
    flags = words("man7/gpu-monitor.7.gz")
    assert "--gpu-monitor[=INTERVAL|off]Recordthejob's" in flags and "(default5s)" in flags
    assert "--gpu-monitor-idle=TIME[,cancel]|offMonitorthejob" in flags


def test_the_source_archive_has_all_that_a_package_is_built_from(tmp_path):
    source = unpack_source_archive(tmp_path)
    needed = [CHECKOUT / "Makefile", CHECKOUT / "mkdocs.yml"]
    for folder in ("docs", "packaging", "pymon", "spank"):
        needed += (CHECKOUT / folder).rglob("*")
    for path in needed:
        if path.is_file() and "__pycache__" not in path.parts:
            copy = source / path.relative_to(CHECKOUT)
            assert copy.read_bytes() == path.read_bytes()
            assert os.access(copy, os.X_OK) == os.access(path, os.X_OK)


@pytest.mark.parametrize("python", ["3.11", "3.14"])
def test_the_locks_have_what_pyproject_asks_for(python):
    settings = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    project = settings["project"]
    tools = settings["build-system"]["requires"] + project["optional-dependencies"]["docs"]
    for lock, wanted in {"runtime": project["dependencies"], "tools": tools}.items():
        pins = locked(lock, python)
        for each in map(Requirement, wanted):
            version = pins.get(canonicalize_name(each.name))
            assert version and version in each.specifier, f"Run `make lock`, for {each}"


def test_a_package_refuses_a_python_that_jobs_could_not_run(tmp_path):
    def refusal(python):
        find = [CHECKOUT / "packaging/find-python", python]
        result = subprocess.run(find, capture_output=True, text=True)
        assert (result.returncode, result.stdout) == (1, "")
        return result.stderr

    assert "needs Python 3.11 or newer" in refusal(tmp_path / "missing")
    venv.create(private := tmp_path / "private", symlinks=False)
    private.chmod(0o700)
    assert "is closed to them" in refusal(private / "bin/python")


def test_only_the_plugin_needs_slurms_headers(tmp_path):
    """`make bench` builds the keeper, also on a machine without Slurm."""
    (tmp_path / "slurm").mkdir()
    (tmp_path / "slurm/spank.h").write_text("#error not installed\n")
    make = ["make", f"BUILD={tmp_path}", f"CPPFLAGS=-I{tmp_path}", "CFLAGS=-O0"]
    run(*make, tmp_path / "pymon-keeper", cwd=CHECKOUT)
    plugin = subprocess.run(make, cwd=CHECKOUT, capture_output=True, text=True)
    assert plugin.returncode != 0 and "Slurm's headers are missing" in plugin.stderr


@pytest.mark.extended
@pytest.mark.skipif(not shutil.which("rpmbuild"), reason="needs rpmbuild")
def test_the_rpm_holds_everything_and_needs_this_slurm(tmp_path):
    source = unpack_source_archive(tmp_path)
    run("make", "rpm", cwd=source)
    [package] = source.glob("build/rpm/*.rpm")
    requires = run("rpm", "-qp", "--requires", package)
    assert re.search(r"^slurm >= \d\d\.\d\d\nslurm < \d\d\.\d\d$", requires, re.MULTILINE)
    assert run("rpm", "-qp", "--configfiles", package) == "/etc/pymon/config.toml\n"
    assert len(run("rpm", "-qp", "--provides", package).splitlines()) == 2  # Only itself
    listing = run(
        "rpm", "-qp", "--qf", "[%{FILEMODES:perms} %{FILEUSERNAME} %{FILENAMES}\n]", package
    )
    files = {line.split(" ", 2)[2]: line.split()[:2] for line in listing.splitlines()}
    assert all(mode[7] == "r" and owner == "root" for mode, owner in files.values())
    wanted = ("bin/pymon", "lib/slurm/gpu_monitor.so", "libexec/pymon/pymon-keeper")
    wanted += ("lib/pymon/bin/py-spy", "share/man/man1/pymon.1.gz", "share/pymon/plugstack.conf")
    wanted += ("share/doc/pymon/admins/install.html", "share/doc/pymon/search/search_index.js")
    assert {f"/usr/{name}" for name in wanted} <= files.keys()
