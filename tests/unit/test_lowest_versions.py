"""pymon works with the lowest version of each dependency that pyproject.toml allows."""

import hashlib
import re
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOOLS = ["pytest", "pandas", "nvidia-nvml-dev"]
EXTRAS = ["wandb"]  # Comet and TensorBoard are too heavy for `make test`.
# Between them, these seal, read, summarise, plot, export, watch, read logs and sample.
TESTS = [
    "store/test_journal_reading.py",
    "store/test_released_formats.py",
    "logs/test_forms.py",
    "traces/test_files.py",
    "analysis/test_figures.py",
    "analysis/test_findings.py",
    "cli/test_logs.py",
    "cli/test_outputs.py",
    "cli/test_watch.py",
    "sampler/test_attribution.py",
]


def lowest_pins(settings):
    project = settings["project"]
    extras = (project["optional-dependencies"][name] for name in EXTRAS)
    groups = [settings["build-system"]["requires"], project["dependencies"], *extras]
    pins = []
    for requirement in (it for group in groups for it in group):
        floor = re.fullmatch(r"([\w.-]+)>=([\d.]+)(,<[\d.]+)?", requirement)
        assert floor, f"Give {requirement} a lowest version in pyproject.toml, as in name>=1.2"
        pins.append(f"{floor[1]}=={floor[2]}")
    return pins


def run(*line):
    result = subprocess.run(line, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture
def lowest_python():
    """Return the environment's Python. It is built again only when what goes into it changes."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = [*lowest_pins(settings), *TOOLS]
    inputs = repr((packages, settings["project"]["scripts"], sys.version, ROOT))
    folder = ROOT / "build/lowest-versions"
    python, stamp = folder / "bin/python", folder / hashlib.sha256(inputs.encode()).hexdigest()
    if not stamp.exists():
        venv.create(folder, clear=True, symlinks=True)
        install = (sys.executable, "-m", "pip", "--python", python, "install", "--no-compile")
        run(*install, "--only-binary=:all:", *packages)
        run(*install, "--no-deps", "--no-build-isolation", "--editable", ROOT)
        stamp.touch()
    return python


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="the lowest versions end at Python 3.12")
def test_the_lowest_declared_versions_work(lowest_python, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # pip has compiled nothing.
    options = ("-q", "--tb=short", "-m", "not extended", "-p", "no:cacheprovider")
    tests = (f"tests/unit/{name}" for name in TESTS)
    run(lowest_python, "-m", "pytest", *options, f"--basetemp={tmp_path}", *tests)
