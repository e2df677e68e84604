"""Running commands side by side, and printing what they cost."""

import os
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import NamedTuple

PYMON = (sys.executable, "-m", "pymon")
# A child's peak memory starts from its parent's, so a small process stands between.
_METER = """
import os, subprocess, sys, time
started = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
_, status, used = os.wait4(child.pid, 0)
print(time.perf_counter() - started, used.ru_maxrss / 1024, used.ru_utime + used.ru_stime)
os._exit(bool(status))
"""


class Cost(NamedTuple):
    seconds: float
    mib: float
    cpu_s: float


class Bench(NamedTuple):
    scratch: Path
    build: Path
    scale: int

    @property
    def env(self):
        own = {name: it for name, it in os.environ.items() if not name.startswith(("SLURM", "XDG"))}
        own.pop("PYTHONDONTWRITEBYTECODE", None)
        return own | {"HOME": str(self.scratch), "PYMON_CONFIG": os.devnull}

    def cost(self, *command):
        meter = [sys.executable, "-S", "-c", _METER, *map(str, command)]
        done = subprocess.run(meter, env=self.env, stdout=subprocess.PIPE, check=True)
        return Cost(*map(float, done.stdout.split()))

    def side_by_side(self, *commands, rounds=5):
        """Each command's median cost. They take turns, so that the machine's moods hit all."""
        costs = [[self.cost(*command) for command in commands] for _ in range(rounds)]
        return [Cost(*map(median, zip(*own, strict=True))) for own in zip(*costs, strict=True)]


def report(what, ours, theirs, unit, peer, target):
    ratio = ours / theirs
    verdict = "met" if ratio <= target else "MISSED"
    print(f"{what}: {ratio:.2f} x (at most {target:.2g}: {verdict})", flush=True)
    print(f"    pymon {ours:.4g} {unit}; {peer} {theirs:.4g} {unit}", flush=True)
