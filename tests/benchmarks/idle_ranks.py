"""Eight Python ranks with eight forked workers each, whose simulated GPUs work and then idle.

They idle once the file that the first argument names exists. Further arguments are imported.
"""

import ctypes
import multiprocessing
import os
import random
import subprocess
import sys
import time

RANKS = WORKERS = 8
DEPTH, RAM_MIB = 20, 100
PR_SET_NAME = 15


def descend(depth, action):
    """Call `action` from a stack as deep as a training framework's."""
    return descend(depth - 1, action) if depth else action()


def work(batches):
    ctypes.CDLL(None).prctl(PR_SET_NAME, b"pt_data_worker")  # As PyTorch names them
    while True:
        descend(random.randrange(DEPTH), lambda: time.sleep(random.uniform(2, 8)))
        batches.put(None)


def train(rank):
    for module in sys.argv[2:]:
        __import__(module)
    _model = b"w" * (RAM_MIB << 20)
    forking = multiprocessing.get_context("fork")
    batches = forking.Queue()
    for _ in range(WORKERS):
        forking.Process(target=work, args=[batches]).start()
    gpu = ctypes.CDLL("libgpu-load.so")
    assert gpu.gpu_load_open(rank) == 0 and gpu.gpu_load_set_memory(40_000) == 0
    gpu.gpu_load_set_util(95)
    while not os.path.exists(sys.argv[1]):
        time.sleep(1)
    gpu.gpu_load_set_util(0)
    while True:
        descend(DEPTH, batches.get)


if "RANK" in os.environ:
    train(int(os.environ["RANK"]))
else:
    envs = (os.environ | {"RANK": str(rank)} for rank in range(RANKS))
    for process in [subprocess.Popen([sys.executable, *sys.argv], env=env) for env in envs]:
        process.wait()
