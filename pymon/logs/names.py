"""What a column's name means, in nvidia-smi's, dmon's, dcgmi's or a script's words."""

import re
from typing import NamedTuple

# Beside the schema's columns, a field's target can be one of these.
TIME, ELAPSED, NAME, BUS, PROCESS = "time", "elapsed", "name", "bus", "process"
MEMORY_FREE, ECC = "memory_free_mib", "ecc_uncorrected"
REASONS = "throttle_reasons"
TEXTS = ("node", "gpu_uuid", "gpu_index", BUS, NAME)
_NOT_READINGS = (*TEXTS, TIME, ELAPSED, PROCESS)


class Field(NamedTuple):
    target: str
    unit: str = ""
    rank: int = 0  # Of two fields for one target, the lower is used.
    bit: int = 0  # The one clock reason that it tells of
    gpu: int | None = None  # In a table with columns for each GPU

    @property
    def is_reading(self) -> bool:
        return self.target not in _NOT_READINGS


DMON = {
    "gpu": Field("gpu_index"),
    "pwr": Field("power_w", "w"),
    "gtemp": Field("temperature_c"),
    "temp": Field("temperature_c"),
    "sm": Field("util_pct", "%"),
    "mem": Field("memory_util_pct", "%"),
    "pclk": Field("sm_clock_mhz"),
    "fb": Field("memory_used_mib", "mib"),
    "rxpci": Field("pcie_rx_mib_s"),
    "txpci": Field("pcie_tx_mib_s"),
    "pviol": Field(REASONS, bit=0x4),
    "tviol": Field(REASONS, bit=0x20),
    "dbecc": Field(ECC),
    "gract": Field("util_pct", "%", 1),
    "smutil": Field("sm_active_pct", "%"),
    "smocc": Field("sm_occupancy_pct", "%"),
    "mmaact": Field("tensor_active_pct", "%"),
    "dram": Field("dram_active_pct", "%"),
    "date": Field(TIME),
    "time": Field(TIME),
    "pid": Field(PROCESS),
}
DMON_ONLY = {"gtemp", "mtemp", "mclk", "pclk", "enc", "dec", "bar1", "rxpci", "pviol", "sbecc"}

DCGM = {
    "gputl": Field("util_pct", "%"),
    "gract": Field("util_pct", "ratio", 1),
    "mcutl": Field("memory_util_pct", "%"),
    "smact": Field("sm_active_pct", "ratio"),
    "smocc": Field("sm_occupancy_pct", "ratio"),
    "tenso": Field("tensor_active_pct", "ratio"),
    "drama": Field("dram_active_pct", "ratio"),
    "fbusd": Field("memory_used_mib", "mib"),
    "fbttl": Field("memory_total_mib", "mib"),
    "fbfre": Field(MEMORY_FREE, "mib"),
    "powinst": Field("power_w", "w", 3),
    "eplmt": Field("power_limit_w", "w"),
    "pmlmt": Field("power_limit_w", "w", 1),
    "tmptr": Field("temperature_c"),
    "smclk": Field("sm_clock_mhz"),
    "dvcctr": Field(REASONS),
    "edvtl": Field(ECC),
    "pcitx": Field("pcie_tx_mib_s", "b"),
    "pcirx": Field("pcie_rx_mib_s", "b"),
    "nvltx": Field("nvlink_tx_mib_s", "b"),
    "nvlrx": Field("nvlink_rx_mib_s", "b"),
    "entity": Field("gpu_index"),
}

_REASON_BITS = {
    "idle": 0x1,
    "applications setting": 0x2,
    "sw power cap": 0x4,
    "hw slowdown": 0x8,
    "sync boost": 0x10,
    "sw thermal slowdown": 0x20,
    "hw thermal slowdown": 0x40,
    "hw power brake slowdown": 0x80,
}
# For each target, the sets of words that mean it, best first.
_PHRASES = {
    TIME: "timestamp, datetime, date time, time, date, time stamp, unix time, unix timestamp, "
    "unix, epoch time, epoch timestamp, unix epoch, wall time, sample time, t, epoch",
    ELAPSED: "elapsed, elapsed time, rel time, rel t, rel timestamp, time offset, runtime, uptime",
    "node": "hostname, host, node, host name, node name, nodename, pod",
    "gpu_uuid": "uuid",
    "gpu_index": "index, device index, device id, device, id, number, rank, minor number",
    BUS: "pci bus id, bus id, serial",
    NAME: "name, device name",
    PROCESS: "pid, process name",
    "util_pct": "util, sm util, compute util, core util, load, busy, used",
    "memory_util_pct": "memory util, memory copy util, memory bandwidth util",
    "memory_used_mib": "memory used, fb used, memory",
    "memory_total_mib": "memory total, fb total",
    MEMORY_FREE: "memory free, fb free",
    "power_w": "power draw, power, power used, power consumption, power draw average, "
    "power average, power draw instant, power instant",
    "power_limit_w": "enforced power limit, power limit, power cap",
    "temperature_c": "temperature, core temperature",
    "sm_clock_mhz": "clock sm, clock graphics, clock core, clock",
    "sm_active_pct": "sm active, sm activity",
    "sm_occupancy_pct": "sm occupancy, occupancy",
    "tensor_active_pct": "tensor active, pipe tensor active",
    "dram_active_pct": "dram active",
    REASONS: "reasons active, reasons",
    ECC: "ecc errors uncorrected volatile total",
}
_MEANINGS = {
    frozenset(phrase.split()): Field(target, rank=rank)
    for target, phrases in _PHRASES.items()
    for rank, phrase in enumerate(phrases.split(", "))
} | {frozenset(["reasons", *it.split()]): Field(REASONS, bit=n) for it, n in _REASON_BITS.items()}

_SYNONYMS = {
    word: meaning
    for meaning, words in {
        "util": "utilization utilisation utl",
        "used": "usage use",
        "memory": "mem vram",
        "temperature": "temp",
        "power": "pwr",
        "clock": "clocks clk freq frequency",
        "graphics": "gr gfx",
        "index": "idx",
        "number": "num no",
        "timestamp": "ts",
        "rel": "relative",
        "reasons": "reason throttle throttled",
    }.items()
    for word in words.split()
}
UNITS = {
    word: unit
    for unit, words in {
        "%": "% pct percent perc percentage",
        "w": "w watt watts",
        "mw": "mw",
        "mib": "mib mb",
        "gib": "gib gb",
        "kib": "kib kb",
        "b": "b bytes",
        "c": "c celsius degc",
        "mhz": "mhz",
        "ghz": "ghz",
        "s": "s sec secs seconds",
        "ms": "ms",
        "us": "us",
        "ns": "ns",
        "min": "minutes mins",
        "h": "h hours",
    }.items()
    for word in words.split()
}
_FILLER = {"gpu", "nvidia", "smi", "nvml", "cuda", "current", "utc", "iso", "local", "deg"}
_FILLER |= {"dcgm", "fi", "dev", "prof", "rate", "gpus"}
# What a name that is nothing but "gpu" and a unit means
_BY_UNIT = {"": "gpu_index", "%": "util_pct", "w": "power_w", "c": "temperature_c"}
_BY_UNIT |= {"mib": "memory_used_mib", "gib": "memory_used_mib", "s": ELAPSED, "min": ELAPSED}


def meaning(name: str) -> Field | None:
    if known := DCGM.get(name.strip().lower()):
        return known
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])|(?<=GPU)(?=[A-Z][a-z])", " ", name).lower()
    spaced = re.sub(r"\b([kmg]i) b\b|\b([mg]) hz\b", lambda it: it[0].replace(" ", ""), spaced)
    spaced = re.sub(r"\b(gpu|mem|memory)(?=util|used|total|temp|mem|id\b)", r"\1 ", spaced)
    tokens = re.findall(r"[a-z]+|[0-9]+|%", spaced)
    names_gpu = "gpu" in tokens
    numbers = [int(it) for it in tokens if it.isdecimal() and len(it) < 3]
    gpu = numbers[0] if names_gpu and len(numbers) == 1 else None
    unit = next((UNITS[it] for it in tokens if it in UNITS), "")
    words = {_SYNONYMS.get(it, it) for it in tokens if it not in UNITS} - _FILLER - {str(gpu)}
    if "reasons" in words:
        words -= {"clock", "event"}
    if not words or (words == {"sm"} and unit in ("%", "mhz")):
        target = "sm_clock_mhz" if unit == "mhz" else _BY_UNIT.get(unit)
        says_enough = names_gpu or words or target == ELAPSED
        return Field(target, unit, 50, gpu=gpu) if target and says_enough else None
    field = _MEANINGS.get(frozenset(words))
    if field is None or not fits(field.target, unit):
        return None
    # Alone, these are as often a row's number, a rank's or a run's name.
    if words & {"id", "number", "rank"} and len(words) == 1 and not names_gpu:
        return None
    # Beside gpu_mem_used, a plain mem_used is the host's.
    return field._replace(unit=unit, rank=field.rank + 20 * (not names_gpu), gpu=gpu)


_MEMORY_SCALES = {"mib": 1.0, "gib": 1024.0, "kib": 1 / 1024, "b": 1 / (1 << 20)}
_TIME_SCALES = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0, "h": 3600.0}
_SCALES = {
    "_pct": {"%": 1.0, "ratio": 100.0},
    "_mib": _MEMORY_SCALES,
    "_mib_s": _MEMORY_SCALES,
    "_w": {"w": 1.0, "mw": 0.001},
    "_c": {"c": 1.0},
    "_mhz": {"mhz": 1.0, "ghz": 1000.0},
    TIME: _TIME_SCALES,
    ELAPSED: _TIME_SCALES,
}


def scales(target: str) -> dict[str, float]:
    """What turns each unit that the target can have into the schema's."""
    found = (it for ending, it in _SCALES.items() if target.endswith(ending))
    return {"": 1.0, **next(found, {})}


def fits(target: str, unit: str) -> bool:
    return unit in scales(target)
