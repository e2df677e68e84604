"""Sorts compared runs by a column, a setting or a logged metric."""

import re
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NamedTuple

from pymon.analysis.comparison.rows import Compared
from pymon.errors import UsageError
from pymon.text.words import listing, natural_order

# Short names for the columns of a sweep's table. Each key of the JSON works too.
_COLUMNS = {
    "task": "label",
    "state": "state",
    "throughput": "throughput",
    "speedup": "speedup",
    "efficiency": "scaling_efficiency_pct",
    "energy": "energy_per_sample_j",
    "loss": "last_loss",
    "util": "util_mean_pct",
    "memory": "memory_used_max_mib",
    "finding": "top_finding",
    "time": "elapsed_s",
    "gpus": "gpus",
}
_OTHER_SPELLINGS = {
    **dict.fromkeys(("utilisation", "utilization"), "util_mean_pct"),
    "speed-up": "speedup",
    "energy_per_sample": "energy_per_sample_j",
}
_KEYS = [
    field.name
    for field in fields(Compared)
    if not field.name.startswith(("findings", "params", "metrics"))
]
_MORE_IS_BETTER = re.compile(
    r"throughput|speedup|efficiency|occupancy|flops|per_s(ec(ond)?)?$|/s(ec)?$|accuracy|(?<![a-z])"
    r"(acc|f1|auc|auroc|map|m?iou|bleu|rouge|psnr|ssim|score|reward|return|precision|recall|top_?[15]"
    r"|util|mfu|fps)(?![a-z])",
    re.IGNORECASE,
)
_LESS_IS_BETTER = re.compile("loss|err", re.IGNORECASE)
_MOST_NAMES = 40


class Order(NamedTuple):
    kind: str  # "column", "params" or "metrics"
    name: str
    descending: bool

    def value(self, run: Compared) -> Any:
        if self.kind == "column":
            return getattr(run, self.name)
        return getattr(run, self.kind).get(self.name)


def order_by(runs: Sequence[Compared], name: str, rate: str | None, reverse: bool = False) -> Order:
    """Work out what `name` means, and which end of it is best. `rate` is the throughput's name."""
    known = {
        kind: list(dict.fromkeys(key for run in runs for key in getattr(run, kind)))
        for kind in ("params", "metrics")
    }
    meanings = {
        **{key: ("metrics", key) for key in known["metrics"]},
        **{key: ("params", key) for key in known["params"]},
        **{key: ("column", key) for key in _KEYS},
        **{key: ("column", column) for key, column in (_COLUMNS | _OTHER_SPELLINGS).items()},
        **{f"{kind}.{key}": (kind, key) for kind, keys in known.items() for key in keys},
        **({rate: ("column", "throughput")} if rate else {}),
    }
    if name not in meanings:
        groups = {"Columns": [*_COLUMNS], "Settings": known["params"], "Metrics": known["metrics"]}
        good = (f"{title}: {listing(keys, _MOST_NAMES)}." for title, keys in groups.items() if keys)
        raise UsageError("\n".join([f"There is no {name!r} to sort by. Use one of these.", *good]))
    kind, key = meanings[name]
    if not rate and kind == "column":  # Without a logged rate, the table shows steps.
        if key == "throughput":
            return Order(kind, "time_per_step_s", reverse)
        key = "energy_per_step_j" if key == "energy_per_sample_j" else key
    more_is_better = bool(_MORE_IS_BETTER.search(key)) and not _LESS_IS_BETTER.search(key)
    return Order(kind, key, (more_is_better and kind != "params") != reverse)


def ranked(runs: Sequence[Compared], order: Order) -> list[Compared]:
    """Sort the runs. Those without a value come last, either way."""

    def key(run: Compared) -> tuple[bool, Any]:
        value = order.value(run)
        return (
            (False, value) if isinstance(value, int | float) else (True, natural_order(str(value)))
        )

    known = [run for run in runs if order.value(run) is not None]
    unknown = [run for run in runs if order.value(run) is None]
    return sorted(known, key=key, reverse=order.descending) + unknown
