"""The real sampler process on the simulated driver, with the test in the keeper's place."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import pymon

TIMEOUT_S = 60


def until(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


class Sampler:
    until = staticmethod(until)

    def __init__(self, gpus, home):
        self.gpus = gpus
        self.home = home
        self.began = int(time.time())
        self.directory = self.spool_of("c1")
        self.configure("")
        self.process = None
        self._said = home / "said"

    def configure(self, text):
        (self.home / "site.toml").write_text(f'spool_dir = "{self.home}/spool"\n{text}')

    def spool_of(self, node):
        return self.home / f"spool/{os.getuid()}/tiny/7@{node}.0.{self.began}"

    def start(self, *python_options, env=None, under=(), **variables):
        """Keywords are PYMON_ variables in lower case; None removes one. `under` runs it."""
        variables = {
            "job_id": 7,
            "cluster": "tiny",
            "node": "c1",
            "began": self.began,
            "interval_ms": 200,
            "launch": "extern",
            "job_gpus": "0,1,2,3",
            "root_pid": os.getpid(),
            "config": self.home / "site.toml",
        } | variables
        own = {
            f"PYMON_{key.upper()}": str(value)
            for key, value in variables.items()
            if value is not None
        }
        self.directory = self.spool_of(variables["node"])
        self.env = self.gpus.env | {"HOME": str(self.home)} | own
        with self._said.open("w") as output:
            self.process = subprocess.Popen(
                [*under, sys.executable, "-I", *python_options, "-m", "pymon.sampler"],
                env=self.env | (env or {}),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
            )
        return self

    def said(self, word=""):
        lines = self._said.read_text().splitlines()
        return [line for line in lines if line.startswith(word) and not line.startswith("alive")]

    def count(self, table="host"):
        texts = [path.read_text() for path in self.directory.glob("journal/*.log")]
        return sum(text.count(f"\n{table}\t") for text in texts)

    def ticks(self, number=3):
        """Wait for that many more, once the driver has started or failed."""
        until(lambda: self.count("gpu") or self.count("events") or self.node.get("attribution"))
        goal = self.count() + number
        until(lambda: self.count() >= goal)
        return self

    def stop(self):
        self.process.stdin.close()
        assert self.process.wait(TIMEOUT_S) == 0, self.said()
        return self

    @property
    def node(self):
        files = sorted(self.directory.glob("nodes/[!.]*.json"))
        return json.loads(files[-1].read_text()) if files else {}

    def table(self, name):
        return getattr(pymon.load(self.directory), name).to_pandas()

    def events(self):
        return list(self.table("events").kind)


@pytest.fixture
def sampler(gpu_node, tmp_path):
    sampler = Sampler(gpu_node, tmp_path)
    yield sampler
    if sampler.process:
        with sampler.process:
            sampler.process.kill()


@pytest.fixture(scope="session")
def mishaps(tmp_path_factory):
    """The library in mishaps.c, for LD_PRELOAD."""
    library = tmp_path_factory.mktemp("mishaps") / "mishaps.so"
    source = Path(__file__).with_name("mishaps.c")
    flags = ["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, "-o", library, source, "-ldl"], check=True)
    return str(library)
