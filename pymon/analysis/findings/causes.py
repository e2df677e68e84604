"""Chooses the advice that stacks, thread states and marks support. Without them it gives none."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import median_high

import numpy as np

from pymon.analysis.findings import cpus, loaders
from pymon.analysis.findings.case import Advice, Case
from pymon.analysis.findings.frameworks import SAVE_LESS, framework_at
from pymon.analysis.findings.where import FEWEST_STATES, MOSTLY, OFTEN, Whereabouts
from pymon.analysis.spans import Spans
from pymon.analysis.stacks import ThreadState
from pymon.classifiers import frames
from pymon.text import words

# A mark belongs to a dip if it comes within this time before it, or about one interval after.
_MARK_BEFORE_S, _MARK_INTERVALS = 5.0, 1.5
_MARKED_DIPS = 0.6  # The share of dips that must have one
_MOST_MARKS_PER_DIP = 2  # A mark that is made all the time precedes every dip by chance.

_STATE_VERBS = {"running": "ran", "sleeping": "slept", "io": "waited for I/O"}
# A crash loses the work since the last save. So saves are advised at most this much rarer.
_MOST_RARER, _LONGEST_BETWEEN_SAVES_S = 10, 3600.0
_ONLY_CAUSE_PCT = 90.0
_FEWEST_STEPS = 10  # Fewer between saves may be epochs that were logged as steps.
_STARVED_PCT = 70.0  # A thread that waits for a CPU this much is slow on any line.
_LEAST_EXPLAINED_PCT = 40.0  # Causes that explain less of the time, together, give no advice.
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


def advise(
    case: Case, where: Whereabouts, least_pct: float = _LEAST_EXPLAINED_PCT
) -> Advice | None:
    """Advise on each cause that the stacks establish, or else on the threads' states."""
    if cpus.wait_pct(where.threads) >= _STARVED_PCT:
        return cpus.advise_on_waits(case, where)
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
    seen = "".join(advice.seen for advice in found.values())
    return Advice(text, seen, options, leader.about if leader else None)


def _advise_on(case: Case, where: Whereabouts, activity: str) -> Advice | None:
    spot = where.main_spot(activity)
    reading = spot.reading
    if reading.detail == frames.NO_CELL:
        return Advice("End the session when you stop working, and run long cells as batch jobs.")
    if activity == "loading_data":
        return loaders.advise_on_loading(case, where)
    if activity == "stepping_environment":
        return _advise_on_environments(case, where, reading.detail)
    if activity == "saving_checkpoint":
        return Advice(framework_at(where, activity).save_less)
    if activity == "cpu_code" and frames.only_copies(spot.stack[-1]):
        return Advice(
            "That line copies between the CPU and the GPU while the GPU has no work. Copy less, or "
            "overlap it with work: pin the memory (pin_memory=True), and copy the next batch "
            "early, with non_blocking=True, on a stream of its own."
        )
    if activity == "cpu_code" and "running_model" in where.causes:
        return Advice(
            "If that code works on GPU tensors, it too launches small kernels. If not, move it to "
            "the GPU or into the background."
        )
    if activity == "cpu_code":
        return Advice(
            f"{_common_function(where)} runs on the CPU while the GPU waits. Move that work to "
            "the GPU or into the background, do it less often, or make it a job of its own."
        )
    return Advice(_ADVICE[activity]) if activity in _ADVICE else None


def _advise_on_environments(case: Case, where: Whereabouts, detail: str) -> Advice:
    if detail == frames.ENVS_IN_PROCESSES:
        text = "The environments already run in processes. Run more of them, with a CPU for each, "
        return Advice(text + "or use ones that run on the GPU.")
    share = cpus.Share(case, where)
    if detail == frames.ENVS_IN_TURN:
        text = "The environments take turns in one process. Use AsyncVectorEnv in place of "
        text += "SyncVectorEnv, or SubprocVecEnv in place of DummyVecEnv"
    else:
        text = "One environment steps at a time. Vectorise it with gymnasium.vector.AsyncVectorEnv"
    if (count := share.per_rank or 0) > 1:
        gain = words.percent(100 - 100 / count)
        text += (
            f". {count} environments, one for each CPU, would recover up to {gain} of that time. "
        )
    else:
        text += ", and give each environment a CPU. "
    text += "If a step takes under a millisecond, processes cost more than they save: use an "
    return Advice(text + "environment that is vectorised itself, as EnvPool's are.")


def rarer_saves(case: Case, where: Whereabouts, dips: Spans) -> str:
    """Put numbers to saving less often, if these dips are regular and mostly saves."""
    if where.activity != "saving_checkpoint" or not dips.period_s:
        return ""
    if (times := min(int(_LONGEST_BETWEEN_SAVES_S / dips.period_s), _MOST_RARER)) < 2:
        return ""
    save_s, what = dips.typical_s, "the loss"
    if (share_pct := where.shares_pct["saving_checkpoint"]) < _ONLY_CAUSE_PCT:
        each_s = where.whole_s / len(where.gpus) / len(dips)
        save_s, what = min(each_s * share_pct / 100, save_s), "the saves' time"
    now = words.duration(dips.period_s)
    then = words.duration(times * (dips.period_s - save_s) + save_s)
    if steps := _steps_between(case, dips):
        now, then = f"{steps:,} steps or so", f"{times * steps:,} steps ({then})"
    return (
        f"It saves every {now}, for {words.duration(save_s)}. Saving every {then} would "
        f"recover {words.percent(100 - 100 / times)} of {what}. "
    )


def _steps_between(case: Case, dips: Spans) -> int | None:
    """Count the steps from one dip to the next, to two digits, if they were logged throughout."""
    training = case.summary.training
    if not training or not training.steps or not (step_s := training.time_per_step_s):
        return None
    training_s = training.steps * step_s
    working_s = training_s - len(dips) * dips.typical_s
    if not dips.period_s or training_s < MOSTLY * dips.extent.seconds or working_s <= 0:
        return None
    steps = training.steps * (dips.period_s - dips.typical_s) / working_s
    return int(float(f"{steps:.2g}")) if steps >= _FEWEST_STEPS else None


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
    least_s = MOSTLY * sum(charge.seconds for charge in charges)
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


def _by_threads(case: Case, where: Whereabouts) -> Advice | None:
    """Advise by /proc alone, which serves any language but names no line."""
    rows = [row for row in where.threads if row.gpus]
    if len(rows) < FEWEST_STATES:
        return None
    [(state, count)] = Counter(row.state for row in rows).most_common(1)
    share = f"{words.percent(100 * count / len(rows))} of {len(rows):,} samples"
    if state == "waiting" and (advice := loaders.advise_by_workers(case, where)):
        return advice._replace(seen=f" The main thread waited in {share}.")
    if count < MOSTLY * len(rows):
        return None
    if state == "io":
        return Advice(
            "Keep the files that it uses on node-local storage ($TMPDIR), or use them from "
            "another thread or process.",
            f" The main thread waited for I/O in {share}.",
        )
    # A thread that sleeps while its GPU works too is not what the GPU waits for.
    at_work = [row.state == "sleeping" for row in where.busy_threads if row.gpus]
    if state == "sleeping" and len(at_work) > 1 and sum(at_work) < OFTEN * len(at_work):
        text = "Find why the program sleeps, such as a poll or a retry, and remove that wait."
        return Advice(text, f" The main thread slept in {share}.")
    return None


def main_thread(where: Whereabouts) -> str:
    """Say what the main thread did, where that suggests no cause but rules some out."""
    rows = [row for row in where.threads if row.gpus]
    if where.charges or len(rows) < FEWEST_STATES:
        return ""
    [(state, count)] = Counter(row.state for row in rows).most_common(1)
    verb = _STATE_VERBS.get(state or "", "waited")
    workers = words.count(median_high(row.workers or 0 for row in rows), "worker")
    return f" The main thread {verb} in {count:,} of {len(rows):,} samples, and had {workers}."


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
        return SAVE_LESS
    if re.search("valid|eval|test", label, re.IGNORECASE):
        return "Validate on the GPU, less often, or in a job of its own from the checkpoints."
    return "Do what follows that mark less often, in the background, or on the GPU."
