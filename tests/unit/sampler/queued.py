"""Training loops on a GPU with a queue, as CUDA has. The argument names one of them."""

import ctypes
import multiprocessing
import sys
import threading
import time
from types import SimpleNamespace

from launcher import run_beside_a_sleeping_main_thread

PR_SET_NAME = 15
libc = ctypes.CDLL(None)


def prepare():
    time.sleep(0.3)


def copy():
    tensor.to()


def steps(slow_part=prepare):
    while True:
        slow_part()
        gpu.gpu_load_launch(400_000)
        copy()


def match():
    libc.usleep(tensor.cpu())


def heartbeat():
    time.sleep(600)


def main():
    """Run the loop in a thread, as Ray does."""
    threading.Thread(target=heartbeat, daemon=True).start()
    run_beside_a_sleeping_main_thread(steps)


def hook(_):
    libc.prctl(PR_SET_NAME, b"pt_autograd_0")
    while True:
        prepare()


def in_backward():
    """The device's thread is not started by Python."""
    from torch.autograd import backward

    function, thread = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(hook), ctypes.c_ulong()
    libc.pthread_create(ctypes.byref(thread), None, function, None)
    time.sleep(0.2)
    backward()


def with_a_fork_server():
    for _ in range(2):
        multiprocessing.get_context("forkserver").Process(target=heartbeat).start()
    steps()


if __name__ == "__main__":
    gpu = ctypes.CDLL("libgpu-load.so")
    assert gpu.gpu_load_open(0) == 0 and gpu.gpu_load_set_memory(1000) == 0
    tensor = SimpleNamespace(to=gpu.gpu_load_synchronize, cpu=(300_000).__int__)
    steps(match) if sys.argv[1] == "solver" else globals()[sys.argv[1]]()
