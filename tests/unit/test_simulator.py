"""The simulated driver, seen through the real pynvml. Other tests take its readings as truth."""

import ast
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import pynvml as nvml
import pytest

MIB = 2**20
# pynvml loads its library once, so each client is a process. It evaluates a line at a time.
CLIENT = """
import sys, time
from pynvml import *
gpu = nvmlDeviceGetHandleByIndex

def ring(device, since=0):
    samples = nvmlDeviceGetSamples(device, NVML_GPU_UTILIZATION_SAMPLES, since)[1]
    return [(sample.timeStamp, sample.sampleValue.uiVal) for sample in samples]

def processes(device):
    return [(p.pid, p.usedGpuMemory) for p in nvmlDeviceGetComputeRunningProcesses(device)]

def gpm(take, *metrics):
    request = c_nvmlGpmMetricsGet_t(version=NVML_GPM_METRICS_GET_VERSION, numMetrics=len(metrics))
    request.sample1 = take(nvmlGpmSampleAlloc())
    time.sleep(0.15)
    request.sample2 = take(nvmlGpmSampleAlloc())
    for slot, metric in zip(request.metrics, metrics):
        slot.metricId = metric
    nvmlGpmMetricsGet(request)
    return [None if m.nvmlReturn else round(m.value) for m in request.metrics[: len(metrics)]]

for line in sys.stdin:
    try:
        print((0, eval(line)), flush=True)
    except NVMLError as error:
        print((error.value, None), flush=True)
"""
POWER = "nvmlDeviceGetPowerUsage(gpu({}))"
ENERGY = "nvmlDeviceGetTotalEnergyConsumption(gpu(0)) / 1000"


class Client:
    def __init__(self, env):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self.process = subprocess.Popen([sys.executable, "-c", CLIENT], env=env, **pipes)

    def send(self, expression):
        self.process.stdin.write(f"{expression}\n".encode())

    def receive(self):
        return ast.literal_eval(self.process.stdout.readline().decode())

    def error(self, expression):
        self.send(expression)
        return self.receive()[0]

    def __call__(self, expression):
        self.send(expression)
        error, value = self.receive()
        assert not error, f"{expression} gave NVML error {error}"
        return value


@pytest.fixture
def connect(gpu_node):
    clients = []

    def start(init=True):
        clients.append(Client(gpu_node.env))
        if init:
            clients[-1]("nvmlInit()")
        return clients[-1]

    yield start
    for client in clients:
        client.process.kill()
        client.process.communicate()


# The ring's newest sample can begin two periods ago, and a death is placed up to 25 ms late.
NEXT_WHOLE_SAMPLE_S = 0.5


def busy_seconds(ask, index=0):
    time.sleep(0.25)  # Lets the ring's current slot close.
    return sum(value for _, value in ask(f"ring(gpu({index}))")) / 100 / 5


def test_uuids_are_stable_and_differ_between_nodes(gpu_node, tmp_path):
    first = gpu_node.uuids
    gpu_node.create("--count", 4, "--model", "h100", "--count", 8)
    assert gpu_node.uuids[:4] == first
    other = type(gpu_node)(gpu_node.binaries, tmp_path)
    assert len({*gpu_node.uuids, *other.uuids}) == 12


def test_denied_gpus_are_hidden_and_the_rest_renumbered(gpu_node, connect):
    gpu_node.create("--minors", "2,3,0,1")
    gpu_node.hide(2, 0)
    load = gpu_node.load("--memory-mib", 7, gpus="1")
    ask = connect()
    assert ask("nvmlDeviceGetCount()") == 2
    assert ask("[nvmlDeviceGetUUID(gpu(i)) for i in (0, 1)]") == gpu_node.uuids[1::2]
    assert ask("[nvmlDeviceGetMinorNumber(gpu(i)) for i in (0, 1)]") == [3, 1]
    assert ask("processes(gpu(0)), processes(gpu(1))") == ([], [(load.pid, 7 * MIB)])
    hidden = f"nvmlDeviceGetHandleByUUID({gpu_node.uuids[0]!r})"
    assert ask.error(hidden) == nvml.NVML_ERROR_NOT_FOUND


def test_a_load_shows_on_its_own_gpu_only(gpu_node, connect):
    load = gpu_node.load("--util", 60, "--memory-mib", 20000, gpus=gpu_node.uuids[2])
    ask = connect()
    time.sleep(NEXT_WHOLE_SAMPLE_S)
    util = ask("[nvmlDeviceGetUtilizationRates(gpu(i)).gpu for i in range(4)]")
    assert util == [0, 0, pytest.approx(60, abs=2), 0]
    assert ask("nvmlDeviceGetMemoryInfo(gpu(2), nvmlMemory_v2).used") == 20000 * MIB
    assert ask("nvmlDeviceGetMemoryInfo(gpu(2)).used") == 20479 * MIB
    by_process = "[(s.pid, s.smUtil) for s in nvmlDeviceGetProcessUtilization(gpu({}), 0)]"
    assert ask(by_process.format(2)) == [(load.pid, 60)]
    assert ask.error(by_process.format(0)) == nvml.NVML_ERROR_NOT_FOUND


def test_bursts_add_up_in_the_ring_and_the_counters(gpu_node, connect):
    gpu_node.create("--model", "a100", "--no-noise")
    ask = connect()
    reading = f"time.monotonic(), {ENERGY}, time.monotonic()"
    start = ask(reading)
    bursts = ("--on", 0.1, "--every", 0.5, "--seconds", 1)
    assert gpu_node.load(*bursts, "--power", 372, "--nvlink-mib-s", 1000).wait() == 0
    end = ask(reading)
    assert busy_seconds(ask) == pytest.approx(0.2, abs=0.01)
    # Idle is 58 W, a context 72 W.
    idle_s = (end[1] - start[1] - 0.2 * (372 - 72) - 1 * (72 - 58)) / 58
    assert end[0] - start[2] - 0.05 < idle_s < end[2] - start[0] + 0.05
    sent_kib = ask("nvmlDeviceGetFieldValues(gpu(0), [(138, 0xFFFFFFFF)])[0].value.ullVal")
    assert sent_kib == pytest.approx(200 * 1024, rel=0.05)


def test_the_ring_holds_fourteen_seconds_and_gives_only_what_is_new(gpu_node, connect):
    ask = connect()
    before = time.time()
    stamps = [stamp for stamp, _ in ask("ring(gpu(0))")]
    assert len(stamps) == 71
    assert stamps[-1] - stamps[0] == pytest.approx(14e6, abs=2)
    assert before - 0.3 < stamps[-1] / 1e6 < time.time() + 0.1
    assert ask(f"ring(gpu(0), {stamps[-2]})")[0][0] == stamps[-1]


def test_loads_that_share_a_gpu_add_up_to_at_most_100(gpu_node, connect):
    gpu_node.create("--no-noise")
    for gpus in ("0,1", "0,1", "1"):
        gpu_node.load("--util", 40, gpus=gpus)
    time.sleep(NEXT_WHOLE_SAMPLE_S)
    assert connect()("[nvmlDeviceGetUtilizationRates(gpu(i)).gpu for i in (0, 1)]") == [80, 100]


def test_a_killed_load_stops_counting_though_nobody_was_looking(gpu_node, connect):
    start = time.monotonic()
    load = gpu_node.load()
    time.sleep(0.5)
    load.kill()
    load.wait()
    lifetime = time.monotonic() - start
    time.sleep(1)
    ask = connect()
    assert ask("processes(gpu(0))") == []
    assert 0 < busy_seconds(ask) < lifetime + 0.05


def test_only_the_h100_has_gpm(gpu_node, connect):
    gpu_node.create("--model", "h100,a100", "--no-noise")
    gpu_node.load("--sm-active", 70, "--occupancy", 30, "--tensor", 20, "--pcie-mib-s", 400)
    ask = connect()
    assert ask("[nvmlGpmQueryDeviceSupport(gpu(i)).isSupportedDevice for i in (0, 1)]") == [1, 0]
    metrics = "gpm(lambda sample: nvmlGpmSampleGet(gpu({}), sample), 2, 3, 5, 20, 21, 4)"
    assert ask(metrics.format(0)) == [70, 30, 20, 100, 400, None]
    assert ask.error(metrics.format(1)) == nvml.NVML_ERROR_NOT_SUPPORTED


def test_mig_slices_have_their_own_memory_and_activity_but_no_utilisation(gpu_node, connect):
    gpu_node.create("--mig", "--no-noise")
    gpu_node.load("--sm-active", 70, "--memory-mib", 500, gpus=gpu_node.mig_uuids[1])
    ask = connect()
    for index, (activity, memory) in enumerate([(0, 0), (70, 500)]):
        piece = f"nvmlDeviceGetHandleByUUID({gpu_node.mig_uuids[index]!r})"
        take = f"lambda s: nvmlGpmMigSampleGet(gpu(0), nvmlDeviceGetGpuInstanceId({piece}), s)"
        assert ask(f"gpm({take}, 2)") == [activity]
        assert ask(f"nvmlDeviceGetMemoryInfo({piece}).used") == memory * MIB
        assert ask.error(f"ring({piece})") == nvml.NVML_ERROR_NOT_SUPPORTED
    assert ask.error("nvmlDeviceGetUtilizationRates(gpu(0))") == nvml.NVML_ERROR_NOT_SUPPORTED


def test_an_old_driver_has_only_the_old_names(gpu_node, connect):
    gpu_node.use_old_driver()
    ask = connect()
    assert ask("nvmlDeviceGetCurrentClocksThrottleReasons(gpu(0))") == 0x1
    for call in ("nvmlDeviceGetCurrentClocksEventReasons", "nvmlGpmQueryDeviceSupport"):
        assert ask.error(f"{call}(gpu(0))") == nvml.NVML_ERROR_FUNCTION_NOT_FOUND
    assert ask.error("nvmlDeviceGetTemperatureV(gpu(0), 0)") == nvml.NVML_ERROR_FUNCTION_NOT_FOUND


def test_an_early_535_driver_garbles_every_process_but_the_first(gpu_node, connect):
    gpu_node.use_old_driver(535)
    pids = [gpu_node.load().pid for _ in range(2)]
    assert [pid for pid, _ in connect()("processes(gpu(0))")] == [pids[0], 0]


@pytest.mark.parametrize(("fault", "error"), [("not-loaded", 9), ("mismatch", 18), ("denied", 4)])
def test_the_driver_can_fail_to_start(gpu_node, connect, fault, error):
    gpu_node.fault(fault)
    ask = connect(init=False)
    assert ask.error("nvmlInit()") == error
    gpu_node.clear()
    assert ask.error("nvmlInit()") == 0


@pytest.mark.parametrize(
    ("fault", "call", "error"),
    [
        (("unsupported", "PowerUsage"), POWER, 3),
        (("denied", "PowerUsage"), POWER, 4),
        (("failing", "PowerUsage"), POWER, 999),
        (("lost",), POWER, 15),
        (("empty-ring",), "ring(gpu({}))", 6),
    ],
)
def test_a_fault_strikes_one_gpu_in_mid_run_until_cleared(gpu_node, connect, fault, call, error):
    ask = connect()
    gpu_node.fault(*fault, "--gpu", 1)
    assert [ask.error(call.format(index)) for index in range(3)] == [0, error, 0]
    assert bool(ask.error("nvmlDeviceGetName(gpu(1))")) == (fault == ("lost",))
    gpu_node.clear()
    assert ask.error(call.format(1)) == 0


def test_a_call_hangs_until_the_fault_is_cleared(gpu_node, connect):
    ask = connect()
    gpu_node.fault("hang", "PowerUsage")
    ask.send(POWER.format(0))
    assert select.select([ask.process.stdout], [], [], 0.3)[0] == []
    gpu_node.clear()
    assert ask.receive() == (0, 70000)


def test_a_call_crashes_even_a_process_that_ignores_the_signal(gpu_node, connect):
    ask = connect()
    ask("bool(__import__('signal').signal(11, __import__('signal').SIG_IGN))")
    ask("__import__('resource').setrlimit(__import__('resource').RLIMIT_CORE, (0, 0))")
    gpu_node.fault("segfault", "PowerUsage")
    ask.send(POWER.format(0))
    assert ask.process.wait() == -signal.SIGSEGV


def test_the_energy_counter_restarts_from_zero_for_every_reader(gpu_node, connect):
    ask = connect()
    before = ask(ENERGY)
    gpu_node.fault("energy-reset")
    gpu_node.clear()
    assert 0 < ask(ENERGY) < connect()(ENERGY) < before / 100


def test_an_xid_arrives_once_and_ecc_errors_stay_counted(gpu_node, connect):
    ask = connect()
    gpu_node.fault("xid", 13)
    ask("bool(events := nvmlEventSetCreate())")
    assert ask.error("nvmlDeviceRegisterEvents(gpu(1), 0x8 | 0x4, events)") == 3
    ask("nvmlDeviceRegisterEvents(gpu(1), 0x8, events)")
    for fault in [("xid", 31, "--gpu", 0), ("xid", 79, "--gpu", 1), ("ecc", 2), ("ecc-corrected",)]:
        gpu_node.fault(*fault)
    gpu_node.clear()
    event = "(e := nvmlEventSetWait(events, 0)).eventData, nvmlDeviceGetIndex(e.device)"
    assert ask(event) == (79, 1)
    assert ask.error(event) == nvml.NVML_ERROR_TIMEOUT
    assert ask("[nvmlDeviceGetTotalEccErrors(gpu(1), kind, 0) for kind in (0, 1)]") == [1, 2]


def test_throttling_shows_in_reasons_clocks_temperature_and_power(gpu_node, connect):
    gpu_node.create("--model", "a100")
    gpu_node.load()
    gpu_node.fault("thermal", "--gpu", 1)
    gpu_node.fault("power-cap", 200, "--gpu", 2)
    ask = connect()

    def read(call, *args):
        return ask(f"[nvmlDevice{call}(gpu(i), *{args}) for i in range(3)]")

    assert read("GetCurrentClocksEventReasons") == [0, 0x68, 0x4]
    healthy, hot, capped = read("GetClockInfo", nvml.NVML_CLOCK_SM)
    assert hot < capped < healthy == 1410
    assert [celsius > 85 for celsius in read("GetTemperatureV", 0)] == [False, True, False]
    assert read("GetPowerUsage")[2] == read("GetEnforcedPowerLimit")[2] == 200_000


def test_a_leak_ends_in_out_of_memory(gpu_node, capfd):
    assert gpu_node.load("--memory-mib", 80000, "--grow-mib-s", 10000).wait() == 1
    assert "out of memory" in capfd.readouterr().err


def test_the_host_load_is_real_and_only_on_request(gpu_node):
    def used(process):
        folder = Path(f"/proc/{process.pid}")
        fields = (folder / "stat").read_text().split()
        read = int((folder / "io").read_text().split()[1])
        return int(fields[13]) + int(fields[14]), int(fields[23]) * 4096 // MIB, read // MIB

    quiet = gpu_node.load()
    heavy = gpu_node.load("--cpu-threads", 1, "--ram-mib", 50, "--read-mib-s", 20)
    while (usage := used(heavy))[0] < 30 or usage[2] < 5:
        assert heavy.poll() is None
        time.sleep(0.05)
    assert 50 <= usage[1] < 60
    ticks, ram_mib, read_mib = used(quiet)
    assert ticks < 10 and ram_mib < 10 and read_mib == 0


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("gpu-load --util 101", "--util must be a number from 0 to 100"),
        ("gpu-load --on 1", "--on 1 --every 5"),
        ("env CUDA_VISIBLE_DEVICES=4 gpu-load", "none of the 4 visible GPUs"),
        ("env CUDA_VISIBLE_DEVICES= gpu-load", "no GPU is visible"),
        ("gpu-sim create --model v100", "h100 or a100"),
        ("gpu-sim fault melt", "no fault is called 'melt'"),
        ("gpu-sim fault hang GetPowerUsag3", "no simulated NVML function"),
        ("gpu-sim fault lost 1", "name a GPU with --gpu"),
        ("gpu-sim fault lost --gpu 4", "from 0 to 3"),
    ],
)
def test_a_mistake_is_refused_rather_than_simulating_nothing(gpu_node, command, complaint):
    done = subprocess.run(command.split(), env=gpu_node.env, capture_output=True, text=True)
    assert done.returncode != 0
    assert complaint in done.stderr


def test_a_program_loads_a_gpu_from_its_own_process(gpu_node, connect):
    gpu_node.create("--no-noise")
    ask = connect()
    gpu_node.env["CUDA_VISIBLE_DEVICES"] = "3,2"
    program = connect(init=False)
    program("exec('import ctypes, os; load = ctypes.CDLL(\"libgpu-load.so\")')")
    assert program("load.gpu_load_set_util(50), load.gpu_load_open(2)") == (-1, -1)
    assert program("load.gpu_load_open(1), load.gpu_load_set_memory(900)") == (0, 0)
    assert program("load.gpu_load_set_memory(90000)") == -1
    # A forked child's end is not its parent's.
    program("os.waitpid(os.fork() or os._exit(0), 0)")
    spell = "load.gpu_load_set_util(50), time.time(), time.sleep(0.3), time.time()"
    spells = [program(f"{spell}, load.gpu_load_set_util(0)") for _ in range(2)]
    busy_s = sum(end - start for _, start, _, end, _ in spells)
    assert busy_seconds(ask, 2) == pytest.approx(busy_s / 2, abs=0.05)
    assert program("load.gpu_load_spin(0), load.gpu_load_spin(117)") == (-1, 0)
    time.sleep(1.1)  # Power is a mean over a second.
    assert ask("nvmlDeviceGetUtilizationRates(gpu(2)).gpu") == 100
    assert ask("nvmlDeviceGetPowerUsage(gpu(2))") == pytest.approx(117_000, rel=0.02)
    program("load.gpu_load_set_util(70)")
    pid = program.process.pid
    assert ask("processes(gpu(2)), processes(gpu(3))") == ([(pid, 900 * MIB)], [])
    assert ask("[sample.pid for sample in nvmlDeviceGetProcessUtilization(gpu(2), 0)]") == [pid]
    program.process.kill()
    program.process.wait()
    time.sleep(NEXT_WHOLE_SAMPLE_S)
    assert ask("processes(gpu(2)), nvmlDeviceGetUtilizationRates(gpu(2)).gpu") == ([], 0)


def test_queued_kernels_run_while_the_program_goes_on(gpu_node, connect):
    gpu_node.create("--no-noise")
    ask, program = connect(), connect(init=False)
    program("exec('import ctypes; load = ctypes.CDLL(\"libgpu-load.so\")')")
    assert program("load.gpu_load_open(0), load.gpu_load_launch(0)") == (0, -1)
    launch = "time.time(), [load.gpu_load_launch(300_000) for _ in range(3)], time.time()"
    began, _, launched, _, done = program(f"{launch}, load.gpu_load_synchronize(), time.time()")
    assert launched < began + 0.9 <= done + 0.001
    assert busy_seconds(ask, 0) == pytest.approx(0.9, abs=0.05)


COUNTERS = "gpm(lambda sample: nvmlGpmSampleGet(gpu(0), sample), 2, 5, 10, 21, 61)"
MEMORY_UTIL = "nvmlDeviceGetUtilizationRates(gpu(0)).memory"


def test_each_counter_can_be_set_apart_from_power(gpu_node, connect):
    gpu_node.create("--no-noise")
    ask = connect()
    counters = "--sm-active 90 --tensor 3 --dram 7 --pcie-mib-s 40 --nvlink-mib-s 900"
    load = gpu_node.load("--power", 120, "--memory-util", 33, *counters.split(), gpus=0)
    time.sleep(NEXT_WHOLE_SAMPLE_S)
    assert (ask(COUNTERS), ask(MEMORY_UTIL)) == ([90, 3, 7, 40, 900], 33)
    load.kill()
    load.wait()
    program = connect(init=False)
    program("exec('import ctypes; load = ctypes.CDLL(\"libgpu-load.so\")')")
    assert program("load.gpu_load_open(0), load.gpu_load_spin(300)") == (0, 0)
    assert ask(COUNTERS) == [18, 0, 0, 1, 0]
    assert program("[load.gpu_load_set_counter(name, 9) for name in (b'dram', b'ram')]") == [0, -1]
    assert ask(COUNTERS) == [18, 0, 9, 1, 0]


def test_a_log_is_replayed_for_each_of_its_gpus(gpu_node, connect, tmp_path):
    gpu_node.create("--no-noise")
    ask = connect()
    header = "timestamp, index, utilization.gpu [%]\n"
    ticks = {0: (0, 0), 2: (50, 100), 4: (50, 25), 6: (0, 25), 8: (100, 25)}
    rows = [f"2026/03/01 12:00:0{s}.500, {i}, {ticks[s][i]} %\n" for s in ticks for i in (0, 1)]
    (tmp_path / "smi.log").write_text(header + "".join(rows))
    log = tmp_path / "rows.csv"
    export = [sys.executable, "-m", "pymon", "export", tmp_path / "smi.log", "-o", log]
    subprocess.run(export, check=True)
    assert gpu_node.load("--replay", log, "--speed", 4, gpus="0,1").wait() == 0
    assert [busy_seconds(ask, index) for index in (0, 1)] == pytest.approx([1, 0.875], abs=0.2)
    assert gpu_node.load("--replay", log, gpus="0").wait() == 1
