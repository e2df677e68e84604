"""Recordings of jobs that are running now, with every column that a sampler writes."""

import time

from pymon.recording import journal
from tests.unit.store.made_recordings import Made

AT_WORK = {"util_pct": 95.0, "memory_util_pct": 40.0, "power_w": 600.0}
IDLE = {"util_pct": 0.0, "memory_util_pct": 0.0, "power_w": 70.0}
SPINNING = {"util_pct": 100.0, "memory_util_pct": 0.0, "power_w": 120.0}
UNOBSERVED = None
_ALWAYS = {
    "duration_s": 5.0,
    "memory_used_mib": 20480,
    "memory_total_mib": 81920,
    "power_limit_w": 700.0,
    "sm_clock_mhz": 1980,
    "temperature_c": 60,
    "energy_j": 3000.0,
}


def uuid(index):
    return f"GPU-3c754e60-07ba-3597-1009-508d6ca5984{index}"


class Running(Made):
    """A job that started `age_s` ago."""

    def __init__(self, root, raw_id=100, age_s=1000, **job):
        self.now = round(time.time() * 1000)
        super().__init__(root, raw_id, start=self.now - 1000 * age_s, **job)

    def node(self, *gpus, name="c1", interval_s=5, writes=None, **about):
        """Each GPU is a list of (seconds, readings), of which the last ends now."""
        rows = {}
        for index, phases in enumerate(gpus):
            ticks = [readings for seconds, readings in phases for _ in range(seconds // 5)]
            for ago, readings in enumerate(reversed(ticks)):
                if readings is not UNOBSERVED:
                    row = {"gpu_index": index, "gpu_uuid": uuid(index), **_ALWAYS, **readings}
                    rows.setdefault(self.now - 5000 * ago, []).append(row)
        host = {"spinning_writes": writes}
        text = "".join(
            journal.lines("gpu", when, rows[when])
            + journal.lines("host", when, [{"duration_s": 5.0, "cpu_time_s": 20.0, **host}])
            + journal.lines("processes", when, [row | {"name": "python"} for row in rows[when]])
            for when in sorted(rows)
        )
        listed = [{"index": index, "uuid": uuid(index)} for index in range(len(gpus))]
        headers = journal.header(name, 0)
        about |= {"interval_s": interval_s, "gpus": listed}
        return self.sampled(text, node=name, headers=headers, **about)

    def logged(self, steps, total_steps=None):
        """`steps` holds (seconds ago, step)."""
        text = "\n" + journal.header("c1", 0, ("metrics", "marks"))
        if total_steps:
            setting = {"name": "total_steps", "value": total_steps}
            text += journal.table_header("params") + journal.lines("params", self.start, [setting])
        for ago_s, step in steps:
            row = {"step": step, "name": "loss", "value": 1.5}
            text += journal.lines("metrics", round(self.now - 1000 * ago_s), [row])
        (self.path / "journal/c1.0.0.log").write_text(text)
        return self
