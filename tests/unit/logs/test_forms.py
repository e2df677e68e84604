"""However a log was written and saved, it gives what a clean one does."""

import bz2
import gzip
import lzma
import re
from datetime import UTC, datetime, timedelta

import pytest

import pymon
from pymon.logs import text
from tests.unit.logs import made_logs
from tests.unit.logs.made_logs import HEADER, SAMPLES, START, csv, readings, without_columns

CLEAN = csv()
BODY = CLEAN.partition("\n")[2]
BARE = re.sub(r" (%|MiB|W)(?=[,\n])", "", BODY)
LINES = CLEAN.splitlines(keepends=True)


def assert_is_the_trace(result, gpus=2, skipped=0, seconds=SAMPLES):
    assert len(result["gpus"]) == gpus
    for index, gpu in enumerate(result["gpus"]):
        rows = [row for row in readings(gpus) if row[1] == index]
        assert gpu["samples"] == SAMPLES
        assert gpu["util_mean_pct"] == pytest.approx(
            sum(row[2] for row in rows) / SAMPLES, abs=0.02
        )
        assert gpu["power_mean_w"] == pytest.approx(sum(row[4] for row in rows) / SAMPLES, abs=0.1)
        assert gpu["memory_used_max_mib"] == pytest.approx(rows[0][3], abs=1)
    assert result["duration_s"] == pytest.approx(seconds, abs=0.1)
    assert result["data_quality"]["skipped_lines"] == skipped


def inserted(line, every=50):
    return "".join(it + line * (place % every == 7) for place, it in enumerate(LINES))


def german(log):
    return re.sub(r"(\d)\.(\d+)(?=[ ;])", r"\1,\2", log.replace(", ", ";"))


SAME = {
    "clean": CLEAN,
    "no units": f"{HEADER}\n{BARE}",
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a bom": CLEAN.encode("utf-16-be"),
    "old mac": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "semicolons and decimal commas": german(CLEAN),
    "thousands marks": german(CLEAN).replace(";30000 ", ";30.000 "),
    "tabs": CLEAN.replace(", ", "\t"),
    "quotes": re.sub(r"[^,\n]+", lambda it: f'"{it[0].strip()}"', CLEAN).replace("IA A", "IA, A"),
    "whole lines quoted": re.sub(r".+", r'"\g<0>"', CLEAN),
    "trailing delimiter": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "upper case": CLEAN.upper(),
    "blank lines": inserted("\n,,,,,,,\n"),
    "repeated header": inserted(LINES[0], every=9),
    "extra and duplicate columns": re.sub(r"(?m), ([^,\n]+)$", r", \1, \1, x", CLEAN),
    "nul padding": CLEAN + "\0" * 5000,
    "truncated under its writer": "\0" * 5000 + CLEAN,
    "nuls between lines": inserted("\0" * 300),
    "a script's names": f"ts,gpu,model,gpu_util,mem_used_mb,mem_total_mb,power_W,temp_C\n{BARE}",
    "camel case": f"Time,GPU ID,Name,gpuUtil,memoryUsed,memoryTotal,Power (W),Temp (°C)\n{BARE}",
    "newest first": LINES[0] + "".join(reversed(LINES[1:])),
    "a gpu at a time": LINES[0] + "".join(LINES[1::2] + LINES[2::2]),
    "another query appended": "".join(LINES[:201])
    + "".join(", ".join(line.strip().split(", ")[::-1]) + "\n" for line in LINES[:1] + LINES[201:]),
    "dmon": made_logs.dmon(),
    "box table": made_logs.box(),
    "nvidia-smi -q": made_logs.query(),
    "nvidia-smi -q of an old driver": made_logs.query()
    .replace("GPU Power", "Power")
    .replace("Average Power", "Power"),
    "gpustat": made_logs.gpustat(),
    "gpustat in colour": re.sub(r"(\d+ %)", "\x1b[32m\\1\x1b(B\x1b[m", made_logs.gpustat()),
    "gpustat with fans and codecs": re.sub(
        r"(\d+ %)", r"30 %, \1 (E:   0 %  D:   0 %)", made_logs.gpustat()
    ),
    "name: value lines": made_logs.pairs(),
    "pairs on one line": "".join(
        f"[{t:%F %T}] GPU {n}: util={util}%, memory: {mib}/81920 MiB, power: {watts:.2f} W\n"
        for t, n, util, mib, watts, _ in readings()
    ),
    "rocm-smi": made_logs.rocm_smi(),
    "w&b history": made_logs.wide(
        "_timestamp",
        "system.gpu.{n}.gpu,system.gpu.{n}.memoryAllocatedBytes,system.gpu.{n}.powerWatts",
        1 << 20,
    ),
    "w&b json lines": made_logs.wandb_events(),
    "aligned names of two words": "Time    GPU  GPU%   Mem Used   Fan Speed  Power\n"
    + "".join(
        f"{(t - START).total_seconds():8.2f} {n} {util:6} {mib:10} 30 {watts:8.2f}\n"
        for t, n, util, mib, watts, _ in readings()
    ),
    "nvitop": made_logs.wide(
        "tag/timestamp",
        "tag/cuda:0 (gpu:{n})/gpu_utilization (%)/mean,tag/gpu:{n}/memory_used (MiB)/mean,"
        "tag/gpu:{n}/power_usage (W)/mean",
    ),
    "srun --label": re.sub(r"(?m)^(?=.)", " 3: ", made_logs.box()),
}


# These have a state that must outlast a block of text.
IN_BLOCKS = ("utf-16", "another query appended", "box table", "gpustat", "name: value lines")


@pytest.mark.parametrize(
    ("form", "block_bytes"),
    [(form, text.BLOCK_BYTES) for form in SAME]
    + [
        pytest.param(form, 3001, marks=[] if form in IN_BLOCKS else pytest.mark.extended)
        for form in SAME
    ],
)
def test_a_form_gives_the_same(summary, monkeypatch, form, block_bytes):
    monkeypatch.setattr(text, "BLOCK_BYTES", block_bytes)
    assert_is_the_trace(summary(SAME[form]))


SKIPPED = {
    "titles": (f"GPU utilization\nJob 12, second try\n\n{CLEAN}", 2),
    "an echoed command": (
        inserted("+ nvidia-smi --query-gpu=name,memory.used,memory.total,pstate --format=csv\n"),
        10,
    ),
    "driver errors": (inserted("Failed to initialize NVML: Unknown Error\n"), 10),
    "spliced lines": (inserted(LINES[3][:40] + LINES[4]), 10),
    "spliced within a cell": (inserted(LINES[3][:8] + LINES[4]), 10),
    "a stray quote": (inserted('"oops, 1\n'), 10),
    "cut in a row": (CLEAN + LINES[-1][:50], 1),
    "cut in the last number": (CLEAN + LINES[-1][:-2], 1),
    "cut by a crash": (inserted(LINES[3][:-2] + "\0" * 99), 10),
}


@pytest.mark.parametrize("form", SKIPPED)
def test_what_is_not_a_row_is_counted_and_changes_nothing(summary, form):
    content, count = SKIPPED[form]
    assert_is_the_trace(summary(content), skipped=count)


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%dT%H:%M:%S.%fZ",
        "%Y-%m-%d %H:%M:%S+00:00",
        "%Y-%m-%d_%H-%M-%S",
        "%Y%m%d%H%M%S",
        "%d.%m.%Y %H:%M:%S",
        "%d/%m/%Y %H:%M:%S",
        "%-m/%-d/%y %-I:%M:%S %p",
        "%a %b %e %H:%M:%S UTC %Y",
        "%a %d %b %Y %I:%M:%S %p UTC",
        "%d-%b-%Y %H:%M:%S",
    ],
)
def test_a_date_can_be_spelled_many_ways(summary, spelling):
    result = summary(csv(when=lambda time: time.strftime(spelling)))
    assert_is_the_trace(result)
    assert result["start_time"].startswith("2026-03-14T23:57:59")


@pytest.mark.parametrize("spelling", ["%FT%T+05:30", "%a %d %b %Y %T +0530"])
def test_a_time_with_an_offset_is_stored_as_utc(summary, spelling):
    offset = timedelta(hours=5, minutes=30)
    result = summary(csv(when=lambda time: (time + offset).strftime(spelling)))
    assert result["start_time"].startswith("2026-03-14T23:57:59")


def unix(time):
    return time.replace(tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("when", "dated"),
    [
        (lambda time: f"{unix(time):.3f}", True),
        (lambda time: round(unix(time) * 1000), True),
        (lambda time: round(unix(time) * 1e9), True),
        (lambda time: f"{unix(time) / 86400 + 25569:.8f}", True),
        (lambda time: (time - START).total_seconds(), False),
        (lambda time: f"{time:%H:%M:%S}", False),
        (lambda time: f"{time:%M:%S}.2", False),
    ],
    ids=["unix", "ms", "ns", "spreadsheet", "elapsed", "past midnight", "past the hour"],
)
def test_a_time_can_be_counted_many_ways(summary, when, dated):
    result = summary(csv(when=when))
    assert_is_the_trace(result)
    assert (result["start_time"] or "").startswith("2026-03-14T23:57") == dated


def test_a_date_that_could_be_either_is_a_stated_guess(summary):
    log = csv(when=lambda time: f"03/09/2026 {time:%H:%M:%S}", samples=60)
    guessed, told = summary(log), summary(log, date_order="dmy")
    assert (guessed["start_time"][:10], told["start_time"][:10]) == ("2026-03-09", "2026-09-03")
    assert "--date-order dmy" in guessed["data_quality"]["notes"][0]
    assert told["data_quality"]["notes"] == []


def test_the_end_of_summer_time_overlaps_nothing(summary):
    def when(time):
        return f"{datetime.fromtimestamp(unix(time) - 3600 * (time.day == 15), UTC):%F %T}"

    assert_is_the_trace(summary(csv(when=when)))


def test_date_lines_give_the_rows_beneath_them_their_times(summary):
    rows = without_columns(CLEAN, 0).splitlines(keepends=True)
    log = "".join(
        f"{time:%a %b %e %T UTC %Y}\n{rows[0]}" * (index == 0) + row
        for (time, index, *_), row in zip(readings(), rows[1:], strict=True)
    )
    assert_is_the_trace(summary(log))


def test_a_column_that_only_some_queries_have_stays_with_their_rows(load):
    with_power, without = "timestamp, utilization.gpu, power.draw\n", "timestamp, utilization.gpu\n"
    log = f"{without}1700000001, 11\n{with_power}1700000002, 22, 250\n{without}1700000003, 33\n"
    rows = load(log).gpu.to_pydict()
    assert (rows["util_pct"], rows["power_w"]) == ([11, 22, 33], [None, 250, None])


def test_a_log_amid_a_jobs_output(summary):
    table = "".join(made_logs.box().splitlines(keepends=True)[:12])
    result = summary(table + inserted("epoch 3, loss 0.25, GPU memory is fine\n"))
    assert_is_the_trace(result, skipped=result["data_quality"]["skipped_lines"] or -1)


def test_dcgmi_gives_fractions_and_no_times(summary):
    result = summary(made_logs.dcgmi(), interval_s=1)
    assert_is_the_trace(result)
    assert [gpu["sm_occupancy_mean_pct"] for gpu in result["gpus"]] == [40, 40]


def test_columns_for_each_gpu(summary):
    rows = list(readings())
    log = "time,gpu0_util,gpu0_mem_mb,gpu0_power,gpu1_util,gpu1_mem_mb,gpu1_power\n" + "".join(
        f"{a[0]},{a[2]},{a[3]},{a[4]},{b[2]},{b[3]},{b[4]}\n"
        for a, b in zip(rows[::2], rows[1::2], strict=True)
    )
    assert_is_the_trace(summary(log))


def test_units_that_a_script_left_out_are_stated_guesses(summary):
    log = "time,gpu,util,mem_used,power\n" + "".join(
        f"{t},{n},{util / 100},{mib << 20},{watts * 1000:.0f}\n"
        for t, n, util, mib, watts, _ in readings()
    )
    result = summary(log)
    assert_is_the_trace(result)
    assert sum("Guessed" in note for note in result["data_quality"]["notes"]) == 3


@pytest.mark.parametrize("cell", ["[N/A]", "[Not Supported]", "N/A", "", "[Unknown Error]"])
def test_an_unknown_cell_is_null_and_spoils_no_row(summary, cell):
    result = summary(re.sub(r"[0-9.]+ W,", f"{cell},", CLEAN))
    assert [(gpu["samples"], gpu["power_mean_w"]) for gpu in result["gpus"]] == [
        (SAMPLES, None)
    ] * 2


@pytest.mark.parametrize("gpus", [1, 2, 4])
def test_gpus_with_no_identifier_are_told_apart_by_their_times(summary, gpus):
    result = summary(without_columns(csv(gpus), 1))
    assert_is_the_trace(result, gpus)
    assert any("--gpus" in note for note in result["data_quality"]["notes"]) == (gpus > 1)


@pytest.mark.parametrize("gpus", [2, 4])
def test_gpus_with_neither_identifier_nor_time_must_be_counted(summary, gpus):
    log = without_columns(csv(gpus), 0, 1)
    with pytest.raises(pymon.LogError, match=f"Add --gpus {gpus} if"):
        summary(log, interval_s=1)
    assert_is_the_trace(summary(log, interval_s=1, gpus=gpus), gpus)


@pytest.mark.parametrize(
    ("removed", "options"), [((1,), {}), ((0, 1), {"interval_s": 1, "gpus": 4})]
)
def test_a_damaged_line_does_not_shift_the_turns(summary, removed, options):
    lines = without_columns(csv(4), *removed).splitlines(keepends=True)
    lines[302] = "Unable to determine the device handle\n"
    gpus = summary("".join(lines), **options)["gpus"]
    assert [gpu["util_max_pct"] for gpu in gpus] == [95, 75, 55, 35]


def test_appended_runs_are_each_diagnosed_and_the_night_between_is_unobserved(summary):
    result = summary(CLEAN + CLEAN.replace("2026/03/1", "2026/03/2"))
    hours = result["gpu_hours"]
    assert hours["total"] - hours["unobserved"] == pytest.approx(4 * SAMPLES / 3600, rel=0.01)
    assert result["verdict"] == summary(CLEAN)["verdict"]


def test_the_commonest_recipe(summary):
    result = summary(made_logs.commonest_recipe())
    assert [gpu["uuid"][:5] for gpu in result["gpus"]] == ["GPU-9", "GPU-8", "GPU-7", "GPU-6"]
    assert {(gpu["index"], gpu["samples"], gpu["util_mean_pct"]) for gpu in result["gpus"]} == {
        (None, SAMPLES, 97)
    }
    found = {finding["code"]: finding for finding in result["findings"]}
    assert found["thermal_throttling"]["gpus"] == [2]
    assert result["verdict"] == "problems"
