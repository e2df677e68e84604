"""A real PyTorch training job on the CPU, which keeps its simulated GPU busy while it computes.

Usage: train.py STEPS. It resumes from its checkpoint, and prints what it did as JSON, by its own
clocks and counters, for the tests to compare with the summary.
"""

import ctypes
import json
import os
import resource
import signal
import socket
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

import pymon

UTIL_PCT, MEMORY_MIB, STEP_S, CHECKPOINT_EVERY, CHECKPOINT_S = 90, 20_000, 0.5, 30, 2.0
CHECKPOINT = Path(f"checkpoint.{os.environ['SLURM_JOB_ID']}.pt")


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    signal.signal(signal.SIGUSR1, lambda *_: pymon.mark("warned"))
    gpu = ctypes.CDLL("libgpu-load.so")
    assert gpu.gpu_load_open(int(os.environ.get("LOCAL_RANK", 0))) == 0
    assert gpu.gpu_load_set_memory(MEMORY_MIB) == 0

    inputs = torch.randn(512, 16)
    # Only forked workers' CPU time is in this program's own account.
    loader = DataLoader(
        TensorDataset(inputs, inputs.sum(1, True)),
        batch_size=16,
        num_workers=2,
        multiprocessing_context="fork",
    )
    model = runner = torch.nn.Linear(16, 1)
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        runner = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    step = 0
    if CHECKPOINT.exists():
        step, weights = torch.load(CHECKPOINT)
        model.load_state_dict(weights)

    busy_s, first_s = 0.0, None
    while step < int(sys.argv[1]):
        for batch, target in loader:
            began = time.time()
            gpu.gpu_load_set_util(UTIL_PCT)
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(runner(batch), target)
            loss.backward()
            optimizer.step()
            time.sleep(max(began + STEP_S - time.time(), 0))
            gpu.gpu_load_set_util(0)
            busy_s += time.time() - began
            step += 1
            first_s = first_s or time.time()
            pymon.log(step=step, loss=loss)
            own, workers = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
            account = {
                "node": socket.gethostname(),
                "pid": os.getpid(),
                "step": step,
                "loss": loss.item(),
                "working_s": busy_s * UTIL_PCT / 100,
                "stepping_s": time.time() - first_s,
                "cpu_s": sum(own[:2]) + sum(workers[:2]),
                "resident_mib": own.ru_maxrss / 1024,
            }
            os.write(1, f"{json.dumps(account)}\n".encode())
            if step == int(sys.argv[1]):
                break
            if step % CHECKPOINT_EVERY == 0:
                if os.environ.get("RANK", "0") == "0":
                    torch.save((step, model.state_dict()), CHECKPOINT)
                time.sleep(CHECKPOINT_S)


if __name__ == "__main__":
    main()
