"""Prints what the driver's calls, the sampler and monitoring cost on a real, otherwise idle GPU."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import pynvml as nvml

from tests.benchmarks.sampling import cpu_ms, pss_mib

INTERVAL_S, TICKS = 2, 10
SMI_FIELDS = (
    "timestamp,index,name,utilization.gpu,utilization.memory,memory.total,memory.used,"
    "power.draw,clocks.sm,temperature.gpu"
)
# Each call's name and its arguments after the handle
CALLS = {
    "GetTotalEnergyConsumption": (),
    "GetSamples": (nvml.NVML_GPU_UTILIZATION_SAMPLES, 0),
    "GetProcessUtilization": (0,),
    "GetPcieThroughput": (nvml.NVML_PCIE_UTIL_TX_BYTES,),
    "GetComputeRunningProcesses": (),
    "GetUtilizationRates": (),
    "GetMemoryInfo": (),
    "GetPowerUsage": (),
    "GetClockInfo": (nvml.NVML_CLOCK_SM,),
    "GetTemperature": (nvml.NVML_TEMPERATURE_GPU,),
}
# Small kernels, so that anything which holds up a launch shows in the number of steps
TRAINING = """
import time, torch
model = torch.nn.Sequential(*[torch.nn.Linear(1024, 1024) for _ in range(12)]).cuda()
optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(512, 1024, device="cuda")
def steps_in(seconds):
    steps, end = 0, time.monotonic() + seconds
    while time.monotonic() < end:
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        steps += 1
    return steps
steps_in(1)
print(steps_in(8))
"""


def monitor(directory, *options):
    return [sys.executable, "-m", "pymon", "run", "--dir", directory, *options, "--"]


def time_calls():
    nvml.nvmlInit()
    gpu = nvml.nvmlDeviceGetHandleByIndex(0)
    print(nvml.nvmlDeviceGetName(gpu), "with driver", nvml.nvmlSystemGetDriverVersion())
    for name, arguments in CALLS.items():
        call, times = getattr(nvml, f"nvmlDevice{name}"), []
        with suppress(nvml.NVMLError):
            for _ in range(10):
                time.sleep(0.02)
                began = time.perf_counter()
                call(gpu, *arguments)
                times.append(time.perf_counter() - began)
        print(f"{name}: {1000 * median(times):.2f} ms" if times else f"{name}: no answer")
    nvml.nvmlShutdown()


def time_ticks(directory):
    seconds = INTERVAL_S * TICKS
    load = [sys.executable, Path(__file__).with_name("spin.py"), "1", "1", str(seconds + 8), "1024"]
    ours = monitor(directory, f"--interval={INTERVAL_S}s", "--stacks=off")
    loop = ["nvidia-smi", f"--query-gpu={SMI_FIELDS}", "--format=csv", f"--loop={INTERVAL_S}"]
    with ExitStack() as stack:
        stack.enter_context(subprocess.Popen([*ours, *load], stdout=subprocess.DEVNULL))
        smi = stack.enter_context(subprocess.Popen(loop, stdout=subprocess.DEVNULL))
        stack.callback(smi.terminate)
        time.sleep(3)
        time_calls()
        [node] = Path(directory).glob("*/*/nodes/*.json")
        pids = {
            "The sampler": [json.loads(node.read_text())["pid"]],
            "nvidia-smi's loop": [smi.pid],
        }
        before = {name: cpu_ms(each) for name, each in pids.items()}
        time.sleep(seconds)
        for name, each in pids.items():
            tick_ms = (cpu_ms(each) - before[name]) / TICKS
            print(f"{name}: {tick_ms:.2f} ms of CPU a tick, {pss_mib(each):.1f} MiB")


def time_training(directory):
    train = [sys.executable, "-c", TRAINING]
    commands = {"alone": train, "monitored": [*monitor(directory), *train]}
    for name in ("alone", "monitored", "monitored", "alone") * 2:
        print(f"Training {name}: {int(subprocess.check_output(commands[name]))} steps", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        time_ticks(scratch)
        if find_spec("torch"):
            time_training(scratch)
