"""The real `pymon`, as a process, with a home of its own."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from pymon.recording.launch import Launch
from tests.unit.store.made_recordings import Made, write_json

PATIENCE_S = 60


class Pymon:
    line = (sys.executable, "-m", "pymon")

    def __init__(self, home):
        self.home = home
        self.root = home / ".local/share/pymon"
        foreign = ("SLURM", "PYMON", "CUDA")
        self.env = {key: value for key, value in os.environ.items() if not key.startswith(foreign)}
        self.env |= {"HOME": str(home), "PYMON_CONFIG": str(home / "site.toml"), "TZ": "UTC"}
        self.started = []

    def __call__(self, *arguments, env=None, **options):
        options = {"capture_output": True, "text": True, "cwd": self.home} | options
        env = self.env | (env or {})
        return subprocess.run([*self.line, *arguments], env=env, timeout=PATIENCE_S, **options)

    def start(self, *arguments, env=None, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        options = pipes | {"text": True, "cwd": self.home, "process_group": 0} | options
        process = subprocess.Popen([*self.line, *arguments], env=self.env | (env or {}), **options)
        self.started.append(process)
        return process

    def jobs(self, *arguments, env=None):
        return json.loads(self("list", "--json", *arguments, env=env).stdout)["jobs"]

    @staticmethod
    def until(condition):
        deadline = time.monotonic() + PATIENCE_S
        while not (value := condition()):
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.02)
        return value

    @staticmethod
    def children(pid):
        """Each child's pid, with its command line."""
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            try:
                if int((folder / "stat").read_bytes().rpartition(b")")[2].split()[1]) == pid:
                    found[int(folder.name)] = (folder / "cmdline").read_text(errors="replace")
            except OSError:
                continue
        return found

    @staticmethod
    def state(pid):
        """The kernel's letter for it. One that is gone counts as a zombie."""
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
        except OSError:
            return "Z"

    def sampler(self, wrapper):
        lines = self.children(wrapper.pid)
        return next((pid for pid, line in lines.items() if "pymon.sampler" in line), None)

    def spooled(self, attempt=0):
        """Make the spool of a running job that has no sampler just now."""
        (self.home / "site.toml").write_text(f'spool_dir = "{self.home}/spool"')
        made = Made(self.home / f"spool/{os.getuid()}").sampled(attempt=attempt)
        made.path = made.path.rename(made.path.with_name(f"100@c1.{attempt}.1"))
        launch = Launch("100", "alpha", "c1", attempt, made.start // 1000)
        write_json(made.path / "address.json", **launch.to_environ())
        return made

    def journal_rows(self, table):
        """Count what the samplers have written, whether or not it has been delivered."""
        nodes = self.root.glob("*/*/nodes/[!.]*.json")
        spools = {Path(json.loads(path.read_text())["spool"]) for path in nodes}
        texts = [path.read_text() for spool in spools for path in spool.glob("journal/*.log")]
        return sum(text.count(f"\n{table}\t") for text in texts)


@pytest.fixture
def pymon(tmp_path):
    (tmp_path / "home").mkdir()
    pymon = Pymon(tmp_path / "home")
    yield pymon
    for process in pymon.started:
        with process:
            process.kill()
