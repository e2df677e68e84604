"""How far the data can be trusted."""

from collections.abc import Iterator

from pymon.analysis.allocation import last_attempt
from pymon.analysis.events import read_events
from pymon.analysis.known import known_max
from pymon.analysis.model import DataQuality, Event
from pymon.analysis.survey import Survey
from pymon.analysis.words import count, gpu_label, listing, natural


def data_quality(survey: Survey) -> DataQuality:
    run = survey.run
    events = read_events(run)
    read = run.quality  # Last, because damage shows only in reading.
    expected = {*(run.job.nodes if run.job else ()), *(sampler.node for sampler in run.nodes)}
    unobserved = [node for node in expected if node and node not in survey.nodes_with_rows]
    certain = [sampler.attribution_certain for sampler in run.nodes if sampler.gpus]
    return DataQuality(
        interval_s=known_max(survey.intervals or (each.interval_s for each in run.nodes)),
        samples=sum(gpu.samples for gpu in survey.gpus),
        skipped_lines=read.skipped_lines,
        damaged_files=read.damaged_files,
        gaps=survey.gaps,
        unobserved_nodes=tuple(sorted(unobserved, key=natural)),
        unobserved_gpus=_unobserved_gpus(survey),
        attribution_certain=False if False in certain else (certain and all(certain)) or None,
        events=events,
        notes=(*_notes(survey, events), *read.notes),
    )


def _unobserved_gpus(survey: Survey) -> int:
    """Those that Slurm gave the latest attempt, and that no sampler knew of."""
    run = survey.run
    latest = last_attempt(run)
    per_node = {each.node: each.gpus_allocated or 0 for each in run.nodes if each.attempt == latest}
    allocated = (run.job and run.job.gpus) or sum(per_node.values())
    return max(0, allocated - survey.gpus_in_attempt.get(latest, 0))


def _notes(survey: Survey, events: tuple[Event, ...]) -> Iterator[str]:
    samplers, gpus = survey.run.nodes, survey.gpus
    if any(event.kind == "driver_unavailable" for event in events) and not gpus:
        yield "No NVIDIA driver could be used, so only CPU, RAM and I/O were recorded."
    if unattributed := {each.node for each in samplers if each.attribution == "unattributed"}:
        yield (
            f"Unattributed GPUs on {listing(sorted(unattributed))}: no allocation was known, so "
            "every visible GPU was recorded, and the load on it may be someone else's."
        )
    doubted = {each.node for each in samplers if each.attribution_certain is False and each.gpus}
    if doubted := doubted - unattributed:
        yield (
            f"Attribution is uncertain on {listing(sorted(doubted))}: Slurm's GPU numbers may "
            "not be the driver's there, so these may be another job's GPUs."
        )
    if shared := [gpu_label(gpu) for gpu in gpus if gpu.shared and not gpu.mig_parent_uuid]:
        yield f"Shared with other jobs, whose load is in the figures too: {listing(shared)}."
    if any(gpu.mig_parent_uuid for gpu in gpus):
        yield "A MIG slice's power, energy and temperature are those of the whole, shared GPU."
    if silent := [gpu_label(gpu) for gpu in gpus if not gpu.samples]:
        yield f"No samples from {listing(silent)}."
    if blind := sum(1 for gpu in gpus if gpu.samples and gpu.util_mean_pct is None):
        yield f"{count(blind, 'GPU')} gave no utilisation, as under MIG: unknown, not idle."
    if any(gpu.samples > 1 and gpu.observed_s is None for gpu in gpus):
        yield "The samples have no times, so the duration is unknown. Give it with --interval."
