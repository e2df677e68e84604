"""Writes a run as one TensorBoard event file, in a directory of its own."""

import os
import re
import shlex
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pymon.analysis.training import read_logged
from pymon.arrays import Floats
from pymon.exporters.resampled import Interval, Key, resample
from pymon.exporters.tracking import Export, import_extra, new_file, output_directory


class TensorBoard:
    def __init__(self, output: str | None) -> None:
        """Fail now if tensorboard is missing, before a large job has been read."""
        self._event = import_extra("tensorboard.compat.proto.event_pb2").Event
        self._writer = import_extra("tensorboard.summary.writer.record_writer").RecordWriter
        self._text = import_extra("tensorboard.plugins.text.summary_v2").text_pb
        self._hparams = import_extra("tensorboard.plugins.hparams.summary_v2").hparams_pb
        self._output = output or "pymon-tensorboard"

    def send(self, export: Export) -> str:
        """Write the run's event file in place of its earlier ones, and say how to view it.

        Each export has a later name, because a running TensorBoard never rereads a file.
        """
        log_directory = output_directory(self._output, export.run)
        digest = export.digest()
        ours = re.compile(rf"events\.out\.tfevents\.\d+\.\d+\.pymon-{digest}")
        directory = _run_directory(log_directory / export.file_name, digest, ours)
        earlier = [name for name in _event_files(directory) if ours.fullmatch(name)]
        path = directory / f"events.out.tfevents.{time.time():.6f}.pymon-{digest}"
        sampled = resample(export.run, export.summary, whole_seconds=True)
        with new_file(path) as file:
            writer = self._writer(file)
            for event in self._events(export, sampled):
                writer.write(event.SerializeToString())
        for name in earlier:
            (directory / name).unlink(missing_ok=True)
        return f"View it with: tensorboard --logdir {shlex.quote(str(log_directory))}"

    def _events(self, export: Export, sampled: Iterator[Interval]) -> Iterator[Any]:
        start = export.start
        yield self._event(wall_time=start, file_version="brain.Event:2")
        # This makes a running TensorBoard drop what it has read of an earlier export.
        yield self._event(wall_time=start, session_log={"status": "START"})
        if settings := export.settings():
            # A number is stored as a double, which would round a 64-bit seed.
            exact = {
                name: str(value) if isinstance(value, int) and abs(value) > 2**53 else value
                for name, value in settings.items()
            }
            yield self._event(wall_time=start, summary=self._hparams(exact, export.name, start))
        for tag, text in (("pymon/summary", export.text), ("pymon/marks", export.marks())):
            if text:
                # Indented, it is a code block to Markdown, and nothing in it can end the block.
                block = textwrap.indent(text, "    ")
                yield self._event(wall_time=export.end, summary=self._text(tag, block))
        for _, elapsed_s, values in sampled:
            readings = {key: value for key, value in values.items() if key.group != "train"}
            yield self._scalars(min(start + elapsed_s, export.end), round(elapsed_s), readings)
        for name, curve in read_logged(export.run).curves.items():
            key = Key("train", "", name)
            points = (curve.time.tolist(), _whole_steps(curve.step), curve.values.tolist())
            for wall_time, step, value in zip(*points, strict=True):
                yield self._scalars(wall_time, step, {key: value})

    def _scalars(self, wall_time: float, step: int, values: dict[Key, float]) -> Any:
        event = self._event(wall_time=wall_time, step=step)
        for key, value in values.items():
            event.summary.value.add(tag=str(key), simple_value=value)
        return event


def _whole_steps(steps: Floats) -> list[int]:
    """Give a value that has no step the one after the last, counting from 0."""
    whole: list[int] = []
    for step in steps.clip(-(2.0**62), 2.0**62).tolist():
        whole.append(int(step) if not np.isnan(step) else whole[-1] + 1 if whole else 0)
    return whole


def _event_files(directory: Path) -> list[str]:
    names = os.listdir(directory) if directory.is_dir() else []
    return [name for name in names if "tfevents" in name]


def _run_directory(plain: Path, digest: str, ours: re.Pattern[str]) -> Path:
    """Avoid a directory that another run has, because TensorBoard would merge the two."""
    unique = plain.with_name(f"{plain.name}-{digest}")
    names = _event_files(plain)
    is_taken = names and not any(map(ours.fullmatch, names))
    return unique if is_taken or unique.exists() else plain
