"""pymon works as users install it, away from this checkout.

Each install is made in a new environment by pip. Only the dependencies are borrowed from the
environment that runs the tests, so nothing is downloaded.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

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
