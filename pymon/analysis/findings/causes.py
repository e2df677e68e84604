"""Chooses the advice that stacks, thread states and marks support. Without them it gives none."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import median_high
from typing import NamedTuple

import numpy as np

from pymon.analysis.findings import sbatch
from pymon.analysis.findings.case import Case, most_at_once
from pymon.analysis.findings.where import Whereabouts
from pymon.analysis.model import NodeUsage, Option
from pymon.analysis.spans import Spans
from pymon.analysis.stacks import ThreadState
from pymon.classifiers import frames
from pymon.text import words

_FEWEST_STATES = 3
_MOSTLY, _OFTEN = 0.7, 0.4  # Shares of the samples
_CPU_WAIT_PCT = 25.0  # A thread that waits for a CPU this much has too few.
CPUS_PER_GPU = 4  # The fewest loader workers that sites' guides advise
# A mark belongs to a dip if it comes within this time before it, or about one interval after.
_MARK_BEFORE_S, _MARK_INTERVALS = 5.0, 1.5
_MARKED_DIPS = 0.6  # The share of dips that must have one
_MOST_MARKS_PER_DIP = 2  # A mark that is made all the time precedes every dip by chance.

_STATE_VERBS = {"running": "ran", "sleeping": "slept", "io": "waited for I/O"}
_SAVE_LESS = "Save less often, or copy the state and let a thread write the same file."
_ASYNC_SAVE = " PyTorch's async_save writes another format, so resuming would have to change too."
# A crash loses the work since the last save. So saves are advised at most this much rarer.
_MOST_RARER, _LONGEST_BETWEEN_SAVES_S = 10, 3600.0
_ONLY_CAUSE_PCT = 90.0
_LEAST_EXPLAINED_PCT = 40.0  # Causes that explain less of the time, together, give no advice.
_LOCAL_DATA = (
    "Copy the data to node-local storage ($TMPDIR) at the job's start, as a few large files."
)
_ADVICE = {
    "loading_model": "Load the model once, from node-local storage or as safetensors.",
    "importing": "Imports are slow from a shared file system, or when a module does work as it "
    "loads. `python -X importtime` shows which. Keep the environment in a container image or on "
    "node-local storage, and import heavy modules only where they are needed.",
    "compiling": "Keep the compiler's cache between jobs (TORCHINDUCTOR_CACHE_DIR, "
    "JAX_COMPILATION_CACHE_DIR). If it compiles again and again, keep the inputs' shapes fixed.",
    "downloading": "Download beforehand, on a login node or in a CPU job, to a cache that the job "
    "can read.",
    "logging": "Log less often, or offline, and draw plots after the job.",
    "sleeping": "Remove that sleep, or wait without holding GPUs (--dependency=afterok).",
    "waiting_for_io": "That line waits for the file system. Use node-local storage ($TMPDIR), or "
    "do it in the background.",
    "waiting": "Find what that line waits for. Let it run in the background, or as a job of its "
    "own.",
    "running_model": "The CPU spends that time in the model itself, launching work that the GPU "
    "finishes sooner. Use a bigger batch, or fewer launches (torch.compile, CUDA graphs).",
    "exiting": "The program has finished, but a thread or child process keeps it alive. Stop that "
    "at the end, or make it a daemon.",
    "waiting_for_ranks": "No rank was seen doing anything but wait. Check that all make the same "
    "collective calls, and the network between them (NCCL_DEBUG=INFO).",
}


class _Framework(NamedTuple):
    """The words in which a framework's user changes something."""

    files: tuple[str, ...] = ()  # A stack is the framework's if it has one of these.
    save_less: str = _SAVE_LESS + _ASYNC_SAVE
    workers: str = "num_workers"
    persistent: str = "persistent_workers"
    loader: str = "the DataLoader"


_FRAMEWORKS = (
    _Framework(
        ("/transformers/trainer.py",),
        'Save less often: raise save_steps in TrainingArguments, with save_strategy="steps".',
        "dataloader_num_workers",
        "dataloader_persistent_workers",
        "TrainingArguments",
    ),
    _Framework(
        ("/lightning/pytorch/", "/pytorch_lightning/"),
        "Save less often: raise every_n_train_steps or every_n_epochs in the ModelCheckpoint.",
    ),
    _Framework(("/torch/",)),
)


class Advice(NamedTuple):
    text: str
    seen: str = ""  # More evidence, with a space in front
    options: Sequence[Option] = ()
    is_about_data: bool = False


def advise(
    case: Case, where: Whereabouts, least_pct: float = _LEAST_EXPLAINED_PCT
) -> Advice | None:
    """Advise on each cause that the stacks establish, or else on the threads' states."""
    if not where.charges:
        return _by_threads(case, where)
    each = {cause: _advise_on(case, where, cause) for cause in where.causes}
    found = {cause: advice for cause, advice in each.items() if advice}
    if not found or sum(where.shares_pct[cause] for cause in found) < least_pct:
        return None
    if [*found] == [where.activity]:
        return found[where.activity or ""]
    text = " ".join(
        f"For {words.percent(where.shares_pct[cause])} of that time the program was "
        f"{frames.ACTIVITIES[cause]}. {advice.text}"
        for cause, advice in found.items()
    )
    leader = found.get(where.activity or "")
    options = [option for advice in found.values() for option in advice.options]
    return Advice(text, options=options, is_about_data=bool(leader and leader.is_about_data))


def _advise_on(case: Case, where: Whereabouts, activity: str) -> Advice | None:
    reading = where.main_spot(activity).reading
    if reading.detail == frames.NO_CELL:
        return Advice("End the session when you stop working, and run long cells as batch jobs.")
    if activity == "loading_data":
        return _loader_advice(case, where, reading)
    if activity == "saving_checkpoint":
        return Advice(_framework(where, activity).save_less)
    if activity == "cpu_code":
        return Advice(
            f"{_common_function(where)} runs on the CPU while the GPU waits. Move that work to "
            "the GPU or into the background, do it less often, or make it a job of its own."
        )
    return Advice(_ADVICE[activity]) if activity in _ADVICE else None


def _framework(where: Whereabouts, activity: str) -> _Framework:
    stack = where.main_spot(activity).stack if where.charges_of(activity) else ()
    files = [frame.file for frame in stack]
    for framework in _FRAMEWORKS:
        if any(part in file for part in framework.files for file in files):
            return framework
    return _Framework(save_less=_SAVE_LESS)


def rarer_saves(case: Case, where: Whereabouts, dips: Spans) -> str:
    """Put numbers to saving less often, if these dips are regular saves and nothing else."""
    if where.shares_pct.get("saving_checkpoint", 0) < _ONLY_CAUSE_PCT or not dips.period_s:
        return ""
    if (times := min(int(_LONGEST_BETWEEN_SAVES_S / dips.period_s), _MOST_RARER)) < 2:
        return ""
    return (
        f"It saves every {words.duration(dips.period_s)}, for {words.duration(dips.typical_s)}. "
        f"Saving every {words.duration(times * dips.period_s)} would recover "
        f"{words.percent(100 - 100 / times)} of the loss. "
    )


def advise_on_stuck_rank(name: str) -> str:
    return f"Find why {name} does not get past that line, and give collectives a timeout."


def _common_function(where: Whereabouts) -> str:
    """Name the user's function that holds most of the CPU code, and is not run while at work."""
    charges = where.charges_of("cpu_code")
    seconds: dict[tuple[str, str], float] = defaultdict(float)
    depth = {}
    for charge in charges:
        own = [frame[:2] for frame in charge.spot.stack if frames.library_path(frame.file) is None]
        for place, function in enumerate(dict.fromkeys(own)):
            seconds[function] += charge.seconds
            depth[function] = place
    least_s = _MOSTLY * sum(charge.seconds for charge in charges)
    # A model's `forward` is the same for training; what differs is its caller.
    common = [
        (depth[function], function)
        for function, spent_s in seconds.items()
        if spent_s >= least_s and function[1] != "forward" and not function[1].startswith("<")
    ]
    if not common:
        return "That code"
    file, name = max(common)[1]
    return f"{name} in {file.rpartition('/')[2]}"


def _loader_advice(case: Case, where: Whereabouts, reading: frames.StackMeaning) -> Advice:
    details = Counter(charge.spot.reading.detail for charge in where.charges_of("loading_data"))
    [(detail, _)] = details.most_common(1)
    names = _framework(where, "loading_data")
    if detail == frames.EPOCH_START:
        text = f"The loader starts its workers anew for each epoch. Set {names.persistent}=True."
        return Advice(text, is_about_data=True)
    if detail == frames.NO_WORKERS:
        return _no_workers(case, where)
    if detail == frames.WORKERS and (advice := _by_workers(case, where)):
        return advice
    if reading.inside == "tf.data":
        text = "Add num_parallel_calls=tf.data.AUTOTUNE to the dataset's map, and a prefetch."
    elif reading.inside == "DataLoader":
        text = f"Use more loader workers ({names.workers}), with {names.persistent}."
    else:
        text = "Load it in the background, or prepare it in a CPU job that this one depends on."
    return Advice(text, is_about_data=True)


def _no_workers(case: Case, where: Whereabouts) -> Advice:
    node, ranks = _node(case, where)
    cpus = node and node.cpus_requested
    names = _framework(where, "loading_data")
    text = f"0 workers on {words.count(cpus, 'CPU')}" if cpus else "0 workers"
    text += ": the training process loads its own data. "
    if cpus and (spare := cpus // ranks - 1) > 0:
        text += f"Give {names.loader} {names.workers}={min(spare, 2 * CPUS_PER_GPU)}."
        return Advice(text + ram_for_workers(node), is_about_data=True)
    options = _more_cpus(case, node, ranks)
    text += f"Give {names.loader} {names.workers}={CPUS_PER_GPU - 1} or more, with a CPU for each."
    return Advice(text, options=options, is_about_data=True)


def _by_workers(case: Case, where: Whereabouts) -> Advice | None:
    """Advise on a program that waits for its workers, by what those were doing."""
    rows = [row for row in where.threads if row.workers]
    if len(rows) < _FEWEST_STATES:
        return None
    workers = median_high(row.workers or 0 for row in rows)
    total = sum(row.workers or 0 for row in rows)
    running = sum(row.workers_running or 0 for row in rows) / total
    blocked = sum(row.workers_io or 0 for row in rows) / total
    fetching = [spot.reading for spot in where.workers if spot.reading.detail == frames.NO_WORKERS]
    fetching = fetching or [s.reading for s in where.workers if s.reading.activity != "waiting"]
    line = _workers_line(fetching)
    setting = _framework(where, "loading_data").workers
    count, each = words.count(workers, "worker"), "all " if workers > 1 else ""
    if blocked >= _OFTEN:
        text = f"The workers wait for I/O{line}, {words.percent(100 * blocked)} of the time. "
        return Advice(text + _LOCAL_DATA, is_about_data=True)
    if running < _MOSTLY:
        if len(fetching) < max(_MOSTLY * len(where.workers), _FEWEST_STATES):
            return None
        text = f"{count}, {each}busy{line}, where they wait more than they compute. Use more "
        text += f"workers ({setting}), which need few CPUs for that, or remove the wait."
        return Advice(text, is_about_data=True)
    node, ranks = _node(case, where)
    cpus = node and node.cpus_requested
    text = f"{count}, {each}busy{line}. "
    if cpus and (spare := cpus // ranks - 1) > workers:
        text += f"With {words.count(cpus, 'CPU')}, raise {setting} to {spare}."
        return Advice(text + ram_for_workers(node), is_about_data=True)
    options = _more_cpus(case, node, ranks)
    text += "Make that cheaper, or do it beforehand or on the GPU"
    text += f"; or request more CPUs, and raise {setting} to match." if options else "."
    return Advice(text, options=options, is_about_data=True)


def _workers_line(readings: Sequence[frames.StackMeaning]) -> str:
    """Say ` in data.py:88 decode`, if one function has most of the workers' samples."""
    functions = Counter(reading.frame[:2] for reading in readings).most_common(1)
    if not functions or functions[0][1] < _OFTEN * len(readings):
        return ""
    [(function, count)] = functions
    lines = Counter(reading.frame for reading in readings if reading.frame[:2] == function)
    [(frame, _)] = lines.most_common(1)
    text = f" in {frame.file.rpartition('/')[2]}:{frame.line} {frame.function}"
    if count < _MOSTLY * len(readings):
        text = f", most often{text}"
    return text + (f" (only {words.count(count, 'sample')})" if count < _FEWEST_STATES else "")


def _by_threads(case: Case, where: Whereabouts) -> Advice | None:
    """Advise by /proc alone, which serves any language but names no line."""
    rows = [row for row in where.threads if row.gpus]
    if len(rows) < _FEWEST_STATES:
        return None
    [(state, count)] = Counter(row.state for row in rows).most_common(1)
    share = f"{words.percent(100 * count / len(rows))} of {len(rows):,} samples"
    if state == "waiting" and (advice := _by_workers(case, where)):
        return advice._replace(seen=f" The main thread waited in {share}.")
    if advice := _too_few_cpus(case, where):
        return advice
    if count < _MOSTLY * len(rows):
        return None
    if state == "io":
        return Advice(
            "Keep the files that it uses on node-local storage ($TMPDIR), or use them from "
            "another thread or process.",
            f" The main thread waited for I/O in {share}.",
        )
    # A thread that sleeps while its GPU works too is not what the GPU waits for.
    at_work = [row.state == "sleeping" for row in where.busy_threads if row.gpus]
    if state == "sleeping" and len(at_work) > 1 and sum(at_work) < _OFTEN * len(at_work):
        text = "Find why the program sleeps, such as a poll or a retry, and remove that wait."
        return Advice(text, f" The main thread slept in {share}.")
    return None


def main_thread(where: Whereabouts) -> str:
    """Say what the main thread did, where that suggests no cause but rules some out."""
    rows = [row for row in where.threads if row.gpus]
    if where.charges or len(rows) < _FEWEST_STATES:
        return ""
    [(state, count)] = Counter(row.state for row in rows).most_common(1)
    verb = _STATE_VERBS.get(state or "", "waited")
    workers = words.count(median_high(row.workers or 0 for row in rows), "worker")
    return f" The main thread {verb} in {count:,} of {len(rows):,} samples, and had {workers}."


def _too_few_cpus(case: Case, where: Whereabouts) -> Advice | None:
    waits = [row.cpu_wait_pct for row in where.threads if row.cpu_wait_pct is not None]
    if len(waits) < _FEWEST_STATES or (pct := median_high(waits)) < _CPU_WAIT_PCT:
        return None
    node, ranks = _node(case, where)
    return Advice(
        "Request more CPUs, or start fewer threads and workers.",
        f" The main thread waited for a CPU for {words.percent(pct)} of the time.",
        _more_cpus(case, node, ranks),
    )


def _node(case: Case, where: Whereabouts) -> tuple[NodeUsage | None, int]:
    """Give the node that has most of these GPUs, and how many of its GPUs were in use."""
    [(name, _)] = Counter(gpu.figures.node for gpu in where.gpus).most_common(1)
    host = case.hosts.get(name)
    ranks = most_at_once(gpu for gpu in case.used if gpu.figures.node == name)
    return host.whole if host else None, max(ranks, 1)


def _more_cpus(case: Case, node: NodeUsage | None, ranks: int) -> list[Option]:
    job, cpus = case.summary.job, node and node.cpus_requested
    if not job or not cpus or not case.in_slurm:
        return []
    option = sbatch.cpu_option(job, cpus, max(2 * cpus, CPUS_PER_GPU * ranks))
    return [option] if option else []


def ram_for_workers(node: NodeUsage | None) -> str:
    """Warn if twice as many workers might not fit in the job's RAM."""
    peak, has = (node.ram_peak_mib, node.ram_requested_mib) if node else (None, None)
    if not peak or not has or 2 * peak <= has:
        return ""
    return f" Each worker needs RAM, and {words.percent(100 * peak / has)} is in use: request more."


def still_running(threads: Sequence[ThreadState]) -> str:
    """Name the program that was seen last during an idle tail."""
    if not threads:
        return ""
    last = max(threads, key=lambda row: row.time)
    node, pid, _ = last.process
    return f" Still running was {last.name} ({f'{node}, ' if node else ''}pid {pid})."


def mark_before(case: Case, dips: Spans) -> str | None:
    """Find the label of the mark that most of these dips follow."""
    starts = dips.rows["start"]
    slack_s = _MARK_INTERVALS * case.interval_s
    best: tuple[float, str] | None = None
    for label, times in case.marks.items():
        after = np.searchsorted(times, starts + slack_s, side="right")
        marked = (after > 0) & (starts - times[after - 1] <= _MARK_BEFORE_S + slack_s)
        occasions = 1 + int((np.diff(times) > _MARK_BEFORE_S).sum())  # Each rank may make it.
        spread = (np.diff(times) <= _MARK_BEFORE_S) @ np.diff(times) > _MARK_BEFORE_S * occasions
        if spread or occasions > _MOST_MARKS_PER_DIP * len(dips) or marked.mean() < _MARKED_DIPS:
            continue
        distance_s = float(np.abs(starts - times[after - 1])[marked].mean())
        best = min(best or (distance_s, label), (distance_s, label))
    return best and best[1]


def advise_on_mark(label: str) -> str:
    if re.search("checkpoint|ckpt|sav", label, re.IGNORECASE):
        return _SAVE_LESS
    if re.search("valid|eval|test", label, re.IGNORECASE):
        return "Validate on the GPU, less often, or in a job of its own from the checkpoints."
    return "Do what follows that mark less often, in the background, or on the GPU."
