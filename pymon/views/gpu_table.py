"""A row for each GPU."""

from pymon.analysis import words
from pymon.analysis.model import GpuSummary, Summary
from pymon.views.page import Page

_UNKNOWN = "?"


def write_gpus(page: Page, summary: Summary) -> None:
    if not summary.gpus:
        expected = summary.quality.unobserved_gpus or summary.job is None
        page.field("GPUs", "None was recorded." if expected else "This job has no GPUs.")
        return
    heading = ["GPU", "Util", "Peak memory", "Power", "Temp"]
    page.table([heading, *(_row(gpu, bool(summary.tasks)) for gpu in summary.gpus)], "<>>>>")


def _row(gpu: GpuSummary, with_task: bool) -> list[str]:
    memory = _UNKNOWN if gpu.memory_used_max_mib is None else words.size(gpu.memory_used_max_mib)
    return [
        f"{gpu.job_id} {words.gpu_label(gpu)}" if with_task else words.gpu_label(gpu),
        _UNKNOWN if gpu.util_mean_pct is None else words.percent(gpu.util_mean_pct),
        memory + (f" of {words.size(gpu.memory_total_mib)}" if gpu.memory_total_mib else ""),
        _UNKNOWN if gpu.power_mean_w is None else f"{gpu.power_mean_w:.0f} W",
        _UNKNOWN if gpu.temperature_max_c is None else f"{gpu.temperature_max_c:.0f} C",
    ]
