"""A known load on CUDA's first GPU, with nothing but the driver's own library.

Usage: spin.py ON_S EVERY_S SECONDS MEMORY_MIB. Prints what it did, as JSON.
"""

import ctypes
import json
import os
import sys
import time
import uuid

PTX = b"""
.version 6.0
.target sm_50
.address_size 64

.visible .entry spin(.param .u64 nanoseconds)
{
    .reg .u64 %span, %now, %deadline;
    .reg .pred %early;
    ld.param.u64 %span, [nanoseconds];
    mov.u64 %now, %globaltimer;
    add.u64 %deadline, %now, %span;
again:
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %early, %now, %deadline;
    @%early bra again;
    ret;
}
"""
MULTIPROCESSOR_COUNT = 16
THREADS_PER_BLOCK = 256
# A GPU that drives a display ends kernels that run for long.
LONGEST_KERNEL_S = 0.25


class Gpu:
    def __init__(self):
        self.cuda = ctypes.CDLL("libcuda.so.1")
        device, self.blocks = ctypes.c_int(), ctypes.c_int()
        context, module, self.kernel = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
        identity = ctypes.create_string_buffer(16)
        self.call("cuInit", 0)
        self.call("cuDeviceGet", ctypes.byref(device), 0)
        self.call("cuDeviceGetUuid", identity, device)
        self.call("cuDeviceGetAttribute", ctypes.byref(self.blocks), MULTIPROCESSOR_COUNT, device)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        self.call("cuCtxSetCurrent", context)
        self.call("cuModuleLoadData", ctypes.byref(module), PTX)
        self.call("cuModuleGetFunction", ctypes.byref(self.kernel), module, b"spin")
        self.uuid = f"GPU-{uuid.UUID(bytes=identity.raw)}"

    def call(self, name, *args):
        if error := getattr(self.cuda, name)(*args):
            sys.exit(f"{name} failed with CUDA error {error}")

    def allocate(self, mib):
        self.call("cuMemAlloc_v2", ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(mib << 20))

    def spin(self, seconds):
        nanoseconds = ctypes.c_uint64(round(seconds * 1e9))
        arguments = (ctypes.c_void_p * 1)(ctypes.addressof(nanoseconds))
        shape = (self.blocks, 1, 1, THREADS_PER_BLOCK, 1, 1)
        self.call("cuLaunchKernel", self.kernel, *shape, 0, None, arguments, None)
        self.call("cuCtxSynchronize")


def main(on_s, every_s, seconds, memory_mib):
    gpu = Gpu()
    gpu.allocate(int(memory_mib))
    gpu.spin(0.001)
    kernels = []
    start = time.time()
    for burst in range(round(seconds / every_s)):
        burst_start = start + burst * every_s
        while (left := burst_start + on_s - (began := time.time())) > 0:
            gpu.spin(min(left, LONGEST_KERNEL_S))
            kernels.append((began, time.time()))
        time.sleep(max(0, burst_start + every_s - time.time()))
    did = {"uuid": gpu.uuid, "start": start, "end": time.time(), "kernels": kernels}
    print(json.dumps(did | {"job_dir": os.environ.get("PYMON_JOB_DIR")}))


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
