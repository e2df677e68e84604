"""The sampler against its peers, on eight simulated H100s with a process on each."""

import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pymon.config import Config, host_name
from pymon.recording import spool
from pymon.recording.launch import Launch
from pymon.system import procfs
from tests import simulator
from tests.benchmarks.measuring import report
from tests.unit.courier.plugin import Courier
from tests.unit.store.made_recordings import write_json

INTERVAL_S, SETTLING_S, MEASURING_S = 5, 15, 60
LOOP = """
import sys, time
{}
start = time.monotonic()
for tick in range(1, 10**9):
    {}
    time.sleep(max(start + tick * float(sys.argv[1]) - time.monotonic(), 0))
"""
PEERS = {
    "nvitop": LOOP.format(
        "from nvitop import ResourceMetricCollector\n"
        "collector = ResourceMetricCollector(root_pids={1}, interval=1e6).activate('bench')",
        "collector.take_snapshots()",
    ),
    "gpustat": LOOP.format("import gpustat", "gpustat.new_query()"),
}
# What `nvidia-smi --query-gpu=<its ten usual fields> --format=csv --loop=5` does
TEN_FIELDS = LOOP.format(
    """import csv, datetime, pynvml as n
n.nvmlInit()
gpus = [n.nvmlDeviceGetHandleByIndex(i) for i in range(n.nvmlDeviceGetCount())]
file = open(sys.argv[2], "w")
def row(index, gpu):
    use, memory = n.nvmlDeviceGetUtilizationRates(gpu), n.nvmlDeviceGetMemoryInfo(gpu)
    return (
        datetime.datetime.now(), index, n.nvmlDeviceGetName(gpu), use.gpu, use.memory,
        memory.total >> 20, memory.used >> 20, n.nvmlDeviceGetPowerUsage(gpu) / 1000,
        n.nvmlDeviceGetClockInfo(gpu, n.NVML_CLOCK_SM), n.nvmlDeviceGetTemperature(gpu, 0),
    )""",
    "csv.writer(file).writerows(row(*each) for each in enumerate(gpus)); file.flush()",
)
BARE = LOOP.format(
    "import pynvml as n; n.nvmlInit()\n"
    "gpus = [n.nvmlDeviceGetHandleByIndex(i) for i in range(n.nvmlDeviceGetCount())]",
    "[(n.nvmlDeviceGetUtilizationRates(g), n.nvmlDeviceGetMemoryInfo(g)) for g in gpus]",
)
LOADS = "for n in 0 1 2 3 4 5 6 7; do CUDA_VISIBLE_DEVICES=$n gpu-load --util 9$n & done; wait"
SLEEPERS = "for _ in $(seq {}); do sleep 3600 & done"
# Processes come and go on any real node.
CHURN = "while :; do sleep 0.5; done"


class Node:
    def __init__(self, bench, stack, job):
        self._bench, self._stack = bench, stack
        self.gpus = simulator.GpuNode(simulator.build(), bench.scratch)
        self.gpus.create("--count", 8)
        self.job = self.start(*job)

    def start(self, *command, env=None, **options):
        options = {"stdout": subprocess.DEVNULL, "start_new_session": True} | options
        env = self.gpus.env | {"HOME": str(self._bench.scratch)} | (env or {})
        process = subprocess.Popen(list(map(str, command)), env=env, **options)
        self._stack.callback(process.wait)
        self._stack.callback(os.killpg, process.pid, signal.SIGKILL)
        return process

    def start_ten_fields(self):
        output = self._bench.scratch / "ten-fields.csv"
        return [self.start(sys.executable, "-c", TEN_FIELDS, INTERVAL_S, output).pid]

    def start_keepers(self, interval_ms):
        """As in a batch job: a courier, a keeper that runs the sampler, and one that stands by."""
        scratch = self._bench.scratch
        (scratch / "site.toml").write_text(f'spool_dir = "{scratch}/spool"')
        variables = {"JOB_ID": interval_ms, "INTERVAL_MS": interval_ms, "ROOT_PID": self.job.pid}
        variables |= {
            "LAUNCH": "extern",
            "JOB_GPUS": "0-7",
            "IDLE": "15m",
            "BEGAN": int(time.time()),
        }
        env = {f"PYMON_{name}": str(it) for name, it in variables.items()}
        env |= {"PYMON_CONFIG": str(scratch / "site.toml"), "HOME": str(scratch)}
        line = 'exec "$0" "$1" 1<>"$HOME/lock" 2>/dev/null'
        # Otherwise the courier would keep asking a Slurm that is not there.
        made = spool.prepare(Launch.from_environ(env), Config(spool_dir=f"{scratch}/spool"))
        write_json(made / "job.0.json", nodes=[host_name()], partition="main")
        courier = Courier(scratch, self.gpus.env | env)
        self._stack.callback(courier.kill)
        os.mkfifo(self._bench.scratch / "lock")
        keeper = self._bench.build / "pymon-keeper"
        keepers = []
        for _ in range(2):
            command = ("sh", "-c", line, keeper, sys.executable)
            keepers.append(self.start(*command, env=env, stdin=subprocess.PIPE).pid)
            time.sleep(1)
        return [courier.process.pid, *keepers, *children(keepers[0])]


@contextmanager
def busy_node(bench, *job):
    with ExitStack() as stack:
        yield Node(bench, stack, job or ("sh", "-c", LOADS))


def children(pid):
    stats = (path.read_text() for path in Path("/proc").glob("[0-9]*/stat") if path.exists())
    return [int(it.split()[0]) for it in stats if int(it.rpartition(")")[2].split()[1]) == pid]


def cpu_ms(pids):
    """With their children that have ended, as each py-spy has."""
    clocks = (time.clock_gettime(~pid << 3 | 2) for pid in pids)  # Each process's CPU clock
    ticks = sum(procfs.read_stat(pid).children_cpu for pid in pids)
    return 1000 * (sum(clocks) + ticks / procfs.TICKS_PER_S)


def cpu_ms_per_tick(pids, interval_s=INTERVAL_S):
    """Measure several sets of processes, by name, over the same time."""
    time.sleep(SETTLING_S)
    before = {name: cpu_ms(each) for name, each in pids.items()}
    time.sleep(MEASURING_S)
    ticks = MEASURING_S / interval_s
    return {name: (cpu_ms(each) - before[name]) / ticks for name, each in pids.items()}


def pss_mib(pids):
    rollups = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return sum(int(it.split("\nPss:")[1].split()[0]) for it in rollups) / 1024


def cpu_per_tick(bench):
    with busy_node(bench) as node:
        pids = {"pymon": node.start_keepers(1000 * INTERVAL_S)}
        for name, code in PEERS.items():
            pids[name] = [node.start(bench.build / "peers/bin/python", "-c", code, INTERVAL_S).pid]
            time.sleep(1.2)  # So that no two tick at once
        pids["loop"] = node.start_ten_fields()
        pids["courier"] = pids["pymon"][:1]
        used = cpu_ms_per_tick(pids)
    report("CPU per tick", used["pymon"], used["loop"], "ms", "nvidia-smi's ten fields", 5)
    print(f"    of which the courier {used['courier']:.2f} ms")
    for name in PEERS:
        report(f"The same, against {name}", used["pymon"], used[name], "ms", name, 0.5)


def crowded_node(bench):
    with busy_node(bench) as node:
        node.start("sh", "-c", CHURN)
        pids = {"pymon": node.start_keepers(1000 * INTERVAL_S)}
        quiet = cpu_ms_per_tick(pids)["pymon"]
        node.start("sh", "-c", f"{SLEEPERS.format(2000)}; wait")
        crowded = cpu_ms_per_tick(pids)["pymon"]
    report("CPU per tick beside 2,000 other processes", crowded, quiet, "ms", "without them", 1.1)


def many_processes(bench):
    for interval_s in (5, 1):
        (scratch := bench.scratch / str(interval_s)).mkdir()
        script = f"{SLEEPERS.format(1000)}; {CHURN} & {LOADS}"
        with busy_node(bench._replace(scratch=scratch), "sh", "-c", script) as node:
            pids = {"pymon": node.start_keepers(1000 * interval_s)}
            percent = cpu_ms_per_tick(pids, interval_s)["pymon"] / interval_s / 10
        what = f"A job of 1,000 processes, every {interval_s} s"
        report(what, percent, 0.5, "% of a core", "the limit", 1)


def memory(bench):
    with busy_node(bench) as node:
        bare = [node.start(sys.executable, "-I", "-c", BARE, 0.2).pid]
        pids = node.start_keepers(interval_ms=2)
        [journal] = bench.scratch.glob(".local/share/pymon/*/*/journal/*.log")
        sizes, ticks = [], 0
        with journal.open("rb") as file:
            while ticks < 100_000:
                time.sleep(2)
                ticks += file.read().count(b"\nhost\t")
                sizes.append((ticks, pss_mib(pids[1:]), pss_mib(bare)))
        courier = pss_mib(pids[:1])
    _, ours, theirs = sizes[-1]
    report("Memory (PSS), with both keepers", ours, theirs, "MiB", "a bare loop on pynvml", 1.5)
    for ticks, ours, _ in (sizes[len(sizes) // 10], sizes[-1]):
        print(f"    {ours:.2f} MiB after {ticks:,} ticks")
    print(f"    and outside the job, the courier with the guard: {courier:.2f} MiB")
