"""Reads one GPU's or MIG slice's row of the `gpu` table.

A new metric needs its column in schema.py, and one line here: in `_GPM_METRICS`, or in
`GpuReader._read_levels` for a value that NVML gives through a call of its own.
"""

import math
import threading
import time
from collections.abc import Callable, Collection
from ctypes import byref, c_uint, c_ulonglong, c_void_p
from functools import partial
from typing import Any, NamedTuple

import pynvml

from pymon.classifiers.waiting import round_share
from pymon.config import Config
from pymon.recording.journal import EventLog, Row
from pymon.sampler.clock import Clock
from pymon.sampler.gpu import nvml
from pymon.sampler.gpu.attribution import Device
from pymon.sampler.gpu.processes import GpuProcesses
from pymon.sampler.gpu.utilisation import Utilisation

SHORTEST_ROW_S = 0.001

_PERCENT, _RATE = 100.0, 1e9
# Each column's GPM metric, and the largest value that makes sense
_GPM_METRICS = {
    "sm_active_pct": (pynvml.NVML_GPM_METRIC_SM_UTIL, _PERCENT),
    "sm_occupancy_pct": (pynvml.NVML_GPM_METRIC_SM_OCCUPANCY, _PERCENT),
    "tensor_active_pct": (pynvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL, _PERCENT),
    "dram_active_pct": (pynvml.NVML_GPM_METRIC_DRAM_BW_UTIL, _PERCENT),
    "pcie_tx_mib_s": (pynvml.NVML_GPM_METRIC_PCIE_TX_PER_SEC, _RATE),
    "pcie_rx_mib_s": (pynvml.NVML_GPM_METRIC_PCIE_RX_PER_SEC, _RATE),
    "nvlink_rx_mib_s": (pynvml.NVML_GPM_METRIC_NVLINK_TOTAL_RX_PER_SEC, _RATE),
    "nvlink_tx_mib_s": (pynvml.NVML_GPM_METRIC_NVLINK_TOTAL_TX_PER_SEC, _RATE),
}
_SHORTEST_GPM_SPAN_S = 0.1  # NVML wants its two samples further apart than this.

# Without GPM, link traffic comes from cumulative fields in KiB, and from a call for each direction.
_NVLINK_FIELDS = {
    "nvlink_tx_mib_s": pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX,
    "nvlink_rx_mib_s": pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX,
}
_ALL_LINKS = 0xFFFFFFFF
_PCIE_COUNTERS = {
    "pcie_tx_mib_s": pynvml.NVML_PCIE_UTIL_TX_BYTES,
    "pcie_rx_mib_s": pynvml.NVML_PCIE_UTIL_RX_BYTES,
}
_ECC_EVENTS = {
    "ecc_corrected": (pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, "were corrected"),
    "ecc_uncorrected": (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, "could not be corrected"),
}
# The power limit and the counts of memory errors seldom change, so most rows reuse them.
_SLOW_EVERY_ROWS, _SLOW_EVERY_S = 12, 60.0
_INT64_MASK = (1 << 63) - 1

# On these GPUs the energy counter covers the whole module, CPU included (ml-energy/zeus#172).
_MODULE_WIDE_ENERGY = ("GH200",)
# The counter moves in steps of up to 0.1 s, so judging it takes this much time, and several rows.
_EVIDENCE_S, _EVIDENCE_ROWS = 2.0, 3
_STEADY_UTIL_POINTS, _STEADY_POWER_SHARE = 5, 0.1
_ENERGY_TOLERANCE = 1.2


class GpuLostError(Exception):
    """Abandons the row at once, since further calls on a lost GPU tend to hang."""


class GpuReading(NamedTuple):
    row: Row
    process_rows: Callable[[], list[Row]]  # Makes no driver call, and is for the main thread


class GpuReader:
    """Reads one device. Its constructor and every method may raise GpuLostError."""

    def __init__(
        self, device: Device, processes: GpuProcesses, config: Config, log: EventLog, clock: Clock
    ) -> None:
        self._device, self._board, self._key = device, device.board, device.key
        self._processes, self._log = processes, log
        self._clock, self._steps_back = clock, clock.steps_back
        self._pcie_wanted = config.pcie_without_gpm
        self._working: set[str] = set()  # The metrics whose last call succeeded
        self._reported_lost: set[str] = set()
        self._counters: dict[str, int | None] = {}  # Cumulative values at the last whole row
        self._counted_at: dict[str, float] = {}  # When the driver gave those values
        self._row_start = 0.0
        self._slow: Row = {}
        self._slow_at, self._rows_since_slow = -math.inf, 0
        self._energy = EnergyCheck(
            device.name, lambda message: log.add("energy_unreliable", message, None, self._key)
        )
        gpm = _Gpm(device, self._check) if config.gpm else None
        self._gpm = gpm if gpm and gpm.supported else None
        now = clock.now()
        self._utilisation = None if device.parent else Utilisation(self._board, self._check, now)
        pci = nvml.optional(pynvml.nvmlDeviceGetPciInfo, self._board)
        device.details.update(
            minor=nvml.optional(pynvml.nvmlDeviceGetMinorNumber, self._board),
            pci_bus_id=pci.busId if pci else None,
            gpm=self._gpm is not None,
        )
        device.details["memory_total_mib"] = self._skip_to(now).get("memory_total_mib")
        if not self._working.issuperset(_ECC_EVENTS):
            device.lacks.append("ecc_events")

    def read(self, now: float, whole: bool, list_processes: bool) -> GpuReading | None:
        if now - self._row_start < SHORTEST_ROW_S:
            return None
        row, memory_by_pid = self._read_row(now, whole)
        if not (list_processes and (memory_by_pid or self._processes.is_unexplained(row))):
            return GpuReading(row, list)
        utilisation = self._processes.utilisation_by_pid(row, whole)
        return GpuReading(row, partial(self._processes.rows, memory_by_pid, utilisation))

    def try_calls(self) -> None:
        """Make each of a tick's calls, and let the current row go on."""
        self._read_row(self._clock.now(), whole=False)
        self._processes.discard_samples()

    def start_row(self) -> None:
        """Leave the time since the last row unobserved."""
        self._skip_to(self._clock.now())
        self._processes.discard_samples()

    def _skip_to(self, now: float) -> Row:
        """Make `now` the start of the next row. ECC errors until then are still reported."""
        self._counters = {name: self._counters.get(name) for name in _ECC_EVENTS}
        if self._gpm:
            self._gpm.earlier_at = None
        return self._read_row(now, whole=True)[0]

    def drain(self, now: float) -> None:
        self._follow_clock()
        if self._utilisation:
            self._utilisation.drain(now)

    def utilisation_now(self) -> dict[int, int | None]:
        return {self._device.index: self._utilisation.point()[0]} if self._utilisation else {}

    def utilisation_ago(self, seconds: float, indices: Collection[int]) -> list[int | None]:
        """Return the driver's sample of that moment, if this GPU is one of those."""
        wanted = self._device.index in indices
        return [self._utilisation.ago(seconds)] if wanted and self._utilisation else []

    def _follow_clock(self) -> None:
        """Samples may be stamped by the node's clock. After a step back, none would look new."""
        if self._steps_back == self._clock.steps_back:
            return
        self._steps_back = self._clock.steps_back
        if self._utilisation:
            self._utilisation.discard_samples()
        self._processes.discard_samples()

    def _read_row(self, now: float, whole: bool) -> tuple[Row, dict[int, int]]:
        """Return the row since the last whole one, and the bytes that each process holds."""
        self._follow_clock()
        duration_s = now - self._row_start
        row: Row = {**self._key, "duration_s": round(duration_s, 3)}
        total_mj = self._get("energy_j", c_ulonglong, "nvmlDeviceGetTotalEnergyConsumption")
        energy_mj = self._amount("energy_j", total_mj, duration_s, whole)
        if self._utilisation:
            self._utilisation.fill(row, now, whole)
        if self._gpm:
            self._gpm.fill(row, now, whole)
        if not self._device.parent and "GPM" not in self._working:
            self._read_links(row, duration_s, whole)
        elif whole:
            self._counters |= dict.fromkeys(_NVLINK_FIELDS)
        self._read_memory(row)
        self._read_levels(row)
        self._read_temperature(row)
        self._read_slow_values(row, now, whole)
        self._energy.apply(row, energy_mj, whole)
        code, memory_by_pid = self._processes.memory_by_pid(row, now)
        if self._check("process_count", code):
            row["process_count"] = len(memory_by_pid)
        if whole:
            self._row_start = now
        return row, memory_by_pid

    def _read_levels(self, row: Row) -> None:
        """Read the values that take one call each."""

        def read(column: str, function: str, *arguments: int, divisor: int = 0) -> None:
            value = self._get(column, c_uint, function, *arguments)
            row[column] = round(value / divisor, 1) if divisor and value is not None else value

        read("power_w", "nvmlDeviceGetPowerUsage", divisor=1000)
        read("sm_clock_mhz", "nvmlDeviceGetClockInfo", pynvml.NVML_CLOCK_SM)
        reasons = c_ulonglong()
        get_reasons = nvml.function(
            "nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons"
        )
        if self._check("throttle_reasons", get_reasons(self._board, byref(reasons))):
            row["throttle_reasons"] = reasons.value & _INT64_MASK

    def _read_slow_values(self, row: Row, now: float, whole: bool) -> None:
        """Read them now and then, as soon as the clocks' reasons change, and before a job's end."""
        self._rows_since_slow += 1
        is_due = self._rows_since_slow >= _SLOW_EVERY_ROWS or now >= self._slow_at + _SLOW_EVERY_S
        reasons = row.get("throttle_reasons")
        if is_due or not whole or reasons != self._slow.get("throttle_reasons"):
            self._slow_at, self._rows_since_slow = now, 0
            limit_mw = self._get("power_limit_w", c_uint, "nvmlDeviceGetEnforcedPowerLimit")
            limit_w = None if limit_mw is None else round(limit_mw / 1000, 1)
            self._slow = {"power_limit_w": limit_w, "throttle_reasons": reasons}
            self.report_ecc_errors()
        row["power_limit_w"] = self._slow["power_limit_w"]

    def _read_memory(self, row: Row) -> None:
        handle, memory = self._device.handle, nvml.nvmlMemory_v2_t(pynvml.nvmlMemory_v2)
        code = nvml.function("nvmlDeviceGetMemoryInfo_v2")(handle, byref(memory))
        found = memory if self._check("memory_used_mib", code) else None
        if code == pynvml.NVML_ERROR_FUNCTION_NOT_FOUND:
            # Drivers before 510 count their own reservation as used, and so does their nvidia-smi.
            found = nvml.optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
        if found:
            row["memory_used_mib"] = round(found.used / nvml.MIB)
            row["memory_total_mib"] = round(found.total / nvml.MIB)

    def _read_temperature(self, row: Row) -> None:
        sensor = pynvml.NVML_TEMPERATURE_GPU
        reading = nvml.nvmlTemperature_v1_t(nvml.nvmlTemperature_v1, sensor)
        code = nvml.function("nvmlDeviceGetTemperatureV")(self._board, byref(reading))
        if code not in (pynvml.NVML_SUCCESS, pynvml.NVML_ERROR_GPU_IS_LOST):  # An older driver
            celsius = self._get("temperature_c", c_uint, "nvmlDeviceGetTemperature", sensor)
            row["temperature_c"] = celsius
        elif self._check("temperature_c", code):
            row["temperature_c"] = reading.temperature

    def _read_links(self, row: Row, duration_s: float, whole: bool) -> None:
        """Read NVLink and PCIe traffic on a GPU whose GPM is absent or failing."""
        wanted = [nvml.nvmlFieldValue_t(field, _ALL_LINKS) for field in _NVLINK_FIELDS.values()]
        fields = (nvml.nvmlFieldValue_t * len(wanted))(*wanted)
        code = nvml.function("nvmlDeviceGetFieldValues")(self._board, len(fields), fields)
        answered = self._check("NVLink", code)
        for column, field in zip(_NVLINK_FIELDS, fields, strict=True):
            known = answered and self._check("NVLink traffic", field.nvmlReturn)
            member = nvml.VALUE_MEMBERS.get(field.valueType)
            total_kib = int(getattr(field.value, member)) if known and member else None
            if (kib := self._amount(column, total_kib, duration_s, whole)) is not None:
                row[column] = round(kib / 1024 / duration_s, 1)
        if self._pcie_wanted:  # Off by default, since each call blocks for 20 ms.
            for column, counter in _PCIE_COUNTERS.items():
                kib_s = self._get("PCIe traffic", c_uint, "nvmlDeviceGetPcieThroughput", counter)
                row[column] = None if kib_s is None else round(kib_s / 1024, 1)

    def report_ecc_errors(self) -> None:
        for kind, (error_type, outcome) in _ECC_EVENTS.items():
            arguments = (error_type, pynvml.NVML_VOLATILE_ECC)
            total = self._get(kind, c_ulonglong, "nvmlDeviceGetTotalEccErrors", *arguments)
            if total is not None and (errors := self._increase(kind, total, whole=True)):
                self._log.add(kind, f"{errors} memory errors {outcome}", errors, self._key)

    def _get(self, metric: str, c_type: Any, function: str, *arguments: int) -> int | None:
        """Call `function(board, *arguments, &value)`, and return the value if there is one."""
        value = c_type()
        code = nvml.function(function)(self._board, *arguments, byref(value))
        return value.value if self._check(metric, code) else None

    def _amount(self, metric: str, total: int | None, duration_s: float, whole: bool) -> int | None:
        """Return a counter's increase in the row's duration, however late the driver gave it."""
        now, before = self._clock.now(), self._counted_at.get(metric, -math.inf)
        if whole:
            self._counted_at[metric] = now
        increase = self._increase(metric, total, whole)
        return increase and round(increase * duration_s / max(now - before, SHORTEST_ROW_S))

    def _increase(self, metric: str, total: int | None, whole: bool) -> int | None:
        """Return how much a cumulative counter has grown since the last whole row."""
        base = self._counters.get(metric)
        if whole:
            self._counters[metric] = total
        if total is None or base is None:
            return None
        if total < base:
            message = f"The driver's counter for {metric} was reset"
            self._log.add("counter_reset", message, None, self._key)
            self._counters[metric] = total if whole else None
            return None
        return total - base

    def _check(self, metric: str, code: int) -> bool:
        """Return whether a call succeeded, and log a metric that used to work and now does not."""
        if not code:
            self._working.add(metric)
            return True
        if code == pynvml.NVML_ERROR_GPU_IS_LOST:
            raise GpuLostError
        # Retry the metric every tick, but report its loss only once.
        if metric in self._working and metric not in self._reported_lost:
            self._reported_lost.add(metric)
            message = f"The driver stopped giving {metric}: {nvml.explain(code)}"
            self._log.add("metric_unavailable", message, code, self._key)
        self._working.discard(metric)
        return False


class _GpmRequest(threading.local):
    """GPUs share this 40 KiB. Each thread has its own, since a blocked call writes to it late."""

    def __init__(self) -> None:
        count = len(_GPM_METRICS)
        self.request = nvml.nvmlGpmMetricsGet_t(pynvml.NVML_GPM_METRICS_GET_VERSION, count)
        self.results = self.request.metrics[:count]
        for result, (metric_id, _) in zip(self.results, _GPM_METRICS.values(), strict=True):
            result.metricId = metric_id


_GPM_REQUEST = _GpmRequest()


class _Gpm:
    """Reads GPU performance monitoring (Hopper and newer): means between two samples."""

    def __init__(self, device: Device, check: nvml.Check) -> None:
        self._check = check
        self._target: tuple[Any, ...] = (device.handle,)
        self._take_sample = nvml.function("nvmlGpmSampleGet")
        if device.parent:
            self._target = (device.board, device.gpu_instance)
            self._take_sample = nvml.function("nvmlGpmMigSampleGet")
        self._earlier, self._later = c_void_p(), c_void_p()
        self.earlier_at: float | None = None  # None while there is no sample to compare with
        self._taken_at = -math.inf  # A sample is taken some time after its tick began.
        support = nvml.optional(pynvml.nvmlGpmQueryDeviceSupport, device.board)
        allocate = nvml.function("nvmlGpmSampleAlloc")
        self.supported = bool(
            support
            and support.isSupportedDevice
            and None not in self._target
            and allocate(byref(self._earlier)) == pynvml.NVML_SUCCESS
            and allocate(byref(self._later)) == pynvml.NVML_SUCCESS
        )

    def fill(self, row: Row, now: float, whole: bool) -> None:
        if time.monotonic() - self._taken_at <= _SHORTEST_GPM_SPAN_S:
            return  # The next row's figures cover this one's time too.
        if not self._check("GPM", self._take_sample(*self._target, self._later)):
            if whole:
                self.earlier_at = None
            return
        if self.earlier_at is not None:
            self._compare_samples(row)
        if whole:
            self._earlier, self._later, self.earlier_at = self._later, self._earlier, now
            self._taken_at = time.monotonic()

    def _compare_samples(self, row: Row) -> None:
        request, results = _GPM_REQUEST.request, _GPM_REQUEST.results
        request.sample1, request.sample2 = self._earlier, self._later
        if not self._check("GPM's figures", nvml.function("nvmlGpmMetricsGet")(byref(request))):
            return
        for result, (column, (_, largest)) in zip(results, _GPM_METRICS.items(), strict=True):
            # NaN fails both comparisons. A fully busy GPU can read slightly over 100.
            if self._check(column, result.nvmlReturn) and 0 <= result.value <= largest * 1.05:
                value = min(result.value, largest)
                # The driver rounds utilisation down, so only the SMs show work of less than 1%.
                row[column] = round_share(value) if column == "sm_active_pct" else round(value, 1)


class EnergyCheck:
    """Leaves `energy_j` null where the counter misleads. Summaries then use `power_w`."""

    def __init__(self, gpu_name: str | None, report: Callable[[str], None]) -> None:
        self._report = report
        self._reported = False
        self._module_wide = any(model in (gpu_name or "") for model in _MODULE_WIDE_ENERGY)
        self._disagrees = False
        self._still_s = 0.0
        self._last_power_w = self._highest_w = 0.0
        self._lowest_w = math.inf
        # The seconds, joules and watts of the latest rows with a steady load.
        self._steady: list[tuple[float, float, float]] = []

    def apply(self, row: Row, increase_mj: int | None, whole: bool) -> None:
        """Set the row's `energy_j` from the counter's increase, if that can be trusted."""
        # A counter that moves again may be catching up with the rows in which it stood still.
        catching_up = self._still_s > 0
        if whole:
            self._still_s = self._still_s + row["duration_s"] if increase_mj == 0 else 0.0
            self._compare_with_power(row, None if catching_up else increase_mj)
        if increase_mj is None:
            return
        if self._module_wide:
            self._report_once("This GPU's energy counter includes the CPU")
        elif self._still_s >= _EVIDENCE_S:
            self._report_once("The energy counter stands still")
        elif increase_mj and not catching_up and not self._disagrees:
            row["energy_j"] = round(increase_mj / 1000, 1)

    def _compare_with_power(self, row: Row, increase_mj: int | None) -> None:
        """Compare only under a steady load: a point reading says little of a row with bursts."""
        power_w, before_w = row.get("power_w") or 0.0, self._last_power_w
        self._last_power_w = power_w
        if power_w:
            self._lowest_w = min(self._lowest_w, power_w)
            self._highest_w = max(self._highest_w, power_w)
        if not increase_mj or self._module_wide or not _is_steady(row, power_w, before_w):
            self._steady.clear()
            return
        self._steady.append((row["duration_s"], increase_mj / 1000, power_w))
        if len(self._steady) < _EVIDENCE_ROWS:
            return
        seconds, joules, watts = zip(*self._steady, strict=True)
        if sum(seconds) < _EVIDENCE_S:
            return
        self._steady.clear()
        mean_w = sum(joules) / sum(seconds)
        # Power can swing in step with the ticks, so only a mean beyond every reading counts.
        if not self._lowest_w / _ENERGY_TOLERANCE <= mean_w <= self._highest_w * _ENERGY_TOLERANCE:
            self._disagrees = True
            self._report_once(
                f"The energy counter gives {mean_w:.0f} W while the GPU draws {power_w:.0f} W"
            )
        elif min(watts) / _ENERGY_TOLERANCE <= mean_w <= max(watts) * _ENERGY_TOLERANCE:
            self._disagrees = False

    def _report_once(self, problem: str) -> None:
        if not self._reported:
            self._reported = True
            self._report(f"{problem}, so energy is estimated from the power readings")


def _is_steady(row: Row, power_w: float, before_w: float) -> bool:
    if not row.get("util_readings") or row.get("util_instant_pct") is None:
        return False
    util_change: float = abs(row["util_pct"] - row["util_instant_pct"])
    power_change = abs(power_w - before_w)
    return util_change <= _STEADY_UTIL_POINTS and power_change < _STEADY_POWER_SHARE * power_w
