"""`--idle=1m,cancel` on a real GPU."""

import shutil
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    not shutil.which("nvidia-smi"), reason="this needs a real GPU, and nvidia-smi is not on PATH"
)

LIMIT_S = 60
TRICKLE = """
import time, spin
gpu = spin.Gpu()
for _ in range(25):
    time.sleep(1)
    gpu.spin(0.00001)
print(time.time(), flush=True)
time.sleep(100)
"""


def check_cancel(directory, *command):
    """The command prints when its work ended. It must be cancelled a whole limit after that."""
    monitor = [sys.executable, "-m", "pymon", "run", "--interval=1s", "--idle=1m,cancel"]
    line = [*monitor, "--dir", directory, "--", *command]
    done = subprocess.run(line, cwd=Path(__file__).parent, capture_output=True, text=True)
    quiet_s = time.time() - max(map(float, done.stdout.split()))
    print(f"\n{done.stderr}The command ended {quiet_s:.0f} s after its last work.")
    assert done.returncode != 0 and "pymon is ending it" in done.stderr
    assert LIMIT_S <= quiet_s < LIMIT_S + 30
    return done.stderr


def test_kernels_too_few_to_show_in_utilisation_are_work(tmp_path):
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    if min(map(float, subprocess.check_output(query).split())) < 9:
        pytest.skip("only SM activity shows such work, and GPUs before Hopper do not report it")
    check_cancel(tmp_path, sys.executable, "-c", TRICKLE)


@pytest.mark.skipif(not find_spec("torch"), reason="this needs PyTorch: pip install torch")
def test_a_hang_in_nccl_is_cancelled(tmp_path):
    launch = 'for rank in 0 1; do "$0" two_ranks.py $rank 100 "$1" & done; wait'
    said = check_cancel(tmp_path, "sh", "-c", launch, sys.executable, tmp_path / "rendezvous")
    assert "two_ranks.py" in said
