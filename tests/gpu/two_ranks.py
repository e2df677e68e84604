"""One of two NCCL ranks that share a GPU. After some steps, rank 1 is late for an all_reduce.

Usage: two_ranks.py RANK LATE_S RENDEZVOUS_FILE. Prints when its steps ended.
"""

import os
import sys
import time

import torch
from torch import distributed

rank, late_s, rendezvous = int(sys.argv[1]), float(sys.argv[2]), sys.argv[3]
# NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
distributed.init_process_group("nccl", f"file://{rendezvous}", rank=rank, world_size=2)
matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
gradients = torch.zeros(1 << 20, device="cuda")
for _ in range(15):
    for _ in range(100):
        matrix @ matrix
    distributed.all_reduce(gradients)
    gradients.sum().item()
print(time.time(), flush=True)
if rank == 1:
    time.sleep(late_s)
distributed.all_reduce(gradients)
gradients.sum().item()
distributed.destroy_process_group()
