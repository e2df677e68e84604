import os
import tempfile
from pathlib import Path

import pytest

from tests.unit.staff.people import OWNER, USERS, directory


@pytest.fixture
def site(monkeypatch):
    """A directory that every user can reach, with the owner's home, and without Slurm."""
    for name in list(os.environ):
        if name.startswith(("SLURM", "PYMON", "XDG")):
            monkeypatch.delenv(name)
    with tempfile.TemporaryDirectory(prefix="pymon-test-", dir="/tmp") as name:
        top = directory(Path(name), 0o755)
        monkeypatch.setenv("HOME", str(directory(top / "home", 0o755, OWNER.uid, USERS)))
        monkeypatch.setenv("PATH", str(top / "bin"))
        monkeypatch.setenv("PYMON_CONFIG", str(top / "site.toml"))
        monkeypatch.setenv("SLURM_CONF", str(top / "slurm.conf"))
        yield top
