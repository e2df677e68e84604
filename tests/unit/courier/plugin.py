"""Starts a courier as the plugin does, and ends its job as the epilog does."""

import contextlib
import fcntl
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from pymon.system import procfs
from tests.unit.sampler.conftest import TIMEOUT_S, until


def entries(variables):
    return {f"PYMON_{name.upper()}": str(value) for name, value in variables.items()}


class Courier:
    def __init__(self, home, env, file_size_limit=resource.RLIM_INFINITY, **variables):
        """Keywords are PYMON_ variables in lower case."""
        self._record = record = Path(tempfile.mkdtemp(prefix="record-", dir=home))
        (record / "environment").touch()
        os.mkfifo(record / "courier")
        self._lock = os.open(record / "courier", os.O_RDWR | os.O_NONBLOCK)
        held = os.open(record / "courier", os.O_RDWR | os.O_NONBLOCK)
        fcntl.flock(held, fcntl.LOCK_EX)
        limit = (file_size_limit, resource.RLIM_INFINITY)
        with (record / "notices").open("a") as notices:
            self.process = subprocess.Popen(
                ["sh", "-c", 'exec "$1" -I -m pymon.courier 3<"$0"', "environment", sys.executable],
                env={**env, **entries(variables)},
                cwd=record,
                stdin=held,
                stdout=notices,
                preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit),
            )
        os.close(held)
        until(lambda: procfs.link(f"/proc/{self.process.pid}/fd/3").endswith("environment"))

    def said(self, kind):
        lines = (self._record / "notices").read_text().splitlines()
        return [line[1:] for line in lines if line.startswith(kind)]

    def hurry(self):
        with contextlib.suppress(BlockingIOError):
            os.write(self._lock, b"\n")

    def end(self, **variables):
        added = "".join(f"{name}={value}\0" for name, value in entries(variables).items())
        (self._record / "environment").write_text(added)
        (self._record / "environment").unlink()
        os.write(self._lock, b"Q")
        return self

    def await_release(self):
        def is_free():
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            return True

        until(is_free)

    def wait(self):
        return self.process.wait(TIMEOUT_S)

    def kill(self):
        self.process.kill()
        self.process.wait()
