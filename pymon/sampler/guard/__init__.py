"""Warns of a job whose GPUs all idle or hang, and ends it if asked. docs/guard.md has the rules.

Each node measures its own idleness. The job's first node asks the others, and alone acts. All of
that happens in a thread, so that neither Slurm nor a file system can hold up a tick.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pymon.config import Config
from pymon.interval import IdleRule
from pymon.recording import files, layout
from pymon.recording.journal import EventLog, Row, escape, lines
from pymon.recording.launch import Launch
from pymon.sampler.clock import Clock
from pymon.sampler.gpu import NvmlSource
from pymon.sampler.guard.actions import Actions, describe_idleness
from pymon.sampler.guard.idleness import Idleness
from pymon.sampler.guard.questions import CONFIRM, LATEST, STACKS, Answer, Questions
from pymon.sampler.inbox import Inbox
from pymon.sampler.job_processes import JobProcesses
from pymon.sampler.keeper_link import start_thread
from pymon.sampler.source import Isolation, Source, Tick
from pymon.sampler.stacks import StackSource
from pymon.sampler.storage import Storage
from pymon.slurm.commands import NoAnswerError

_POLL_EVERY_S = 1.0
_SHORTEST_PARTIAL_ROW_S = 1.0  # A shorter one may hold none of the driver's samples.
_ROWS_TIMEOUT_S = _SYNC_TIMEOUT_S = 10.0
_STACKS_TIMEOUT_S = 30.0
_ANSWER_WITHIN_S = {LATEST: 15.0, STACKS: 60.0, CONFIRM: 15.0}
_STACKS_WRITTEN_AFTER_S = 0.3  # A tick writes the stacks that were read at least this long before.
_WARNING_ARRIVES_S = 2.0  # Slurm passes a message on only while the job runs.
_OLDEST_EVIDENCE_S = 20.0  # At the moment of cancelling


class Sampler(NamedTuple):
    """The parts of the sampler that the guard works with."""

    clock: Clock
    gpus: NvmlSource
    stacks: StackSource | None
    processes: JobProcesses
    inbox: Inbox
    storage: Storage
    log: EventLog
    ask_for_rows: Callable[[], None]


class GuardSource(Source):
    def __init__(self, rule: IdleRule, launch: Launch, site: Config, sampler: Sampler) -> None:
        self._sampler, self._idleness = sampler, Idleness()
        self._whole_at = 0.0
        self._has_told = False
        start_thread(_GuardThread(rule, launch, site, sampler, self._idleness).run)

    def read(self, tick: Tick) -> None:
        if tick.whole:
            self._whole_at = tick.now
        elif tick.now - self._whole_at < _SHORTEST_PARTIAL_ROW_S:
            return
        node = self._sampler.gpus.describe()
        # Where nothing says which GPUs are the job's, all are recorded, so the job's are too.
        has_own_gpus = node["attribution_certain"] or node["attribution"] == "unattributed"
        if not has_own_gpus and node["gpus"] and not self._has_told:
            self._has_told = True
            message = "The guard is off: it is not certain which GPUs are the job's."
            self._sampler.log.add("guard_limited", message)
        # Ctrl-Z, a debugger and `scancel --signal=STOP` suspend a job, but not its sampler.
        if not has_own_gpus or self._sampler.processes.any_stopped:
            self._idleness.reset(tick.now)
        else:
            expected = max(len(node["gpus"]), node["gpus_allocated"] or 0)
            self._idleness.take(tick.now, tick.rows["gpu"], expected)

    def skip_to(self, now: float) -> None:
        self._whole_at = now
        self._idleness.reset(now)


class _GuardThread:
    """The guard's thread."""

    def __init__(
        self, rule: IdleRule, launch: Launch, site: Config, sampler: Sampler, idleness: Idleness
    ) -> None:
        self._rule, self._launch, self._site = rule, launch, site
        self._sampler, self._idleness, self._now = sampler, idleness, sampler.clock.now
        self._is_run = launch.launcher == "run"
        self._warned_at = self._moved_at = -rule.seconds

    def run(self) -> None:
        storage = self._sampler.storage
        while not storage.directory or not (job := self._job(storage.directory)).get("nodes"):
            time.sleep(min(max(self._now() / 2, _POLL_EVERY_S), self._rule.seconds))
        if self._launch.idle is None and job["partition"] in self._site.idle_exempt_partitions:
            return
        self._questions = Questions(storage.directory, self._launch.attempt)
        self._actions = Actions(self._launch, self._site, job)
        leads = job["nodes"][0] == self._launch.node
        failures = Isolation("the guard's evidence", self._sampler.log)
        with failures:
            if leads and not self._check_job(job):
                return
        while True:
            time.sleep(max(self._rule.seconds - self._idle_s(), _POLL_EVERY_S))
            if self._idle_s() >= self._rule.seconds:
                # The journal's own writer reports a file system's trouble.
                with failures, suppress(OSError):
                    if leads:
                        self._lead(job)
                    else:
                        self._follow()

    def _job(self, directory: Path) -> Row:
        if self._is_run:
            with suppress(OSError):
                return files.read_json_or_empty(layout.job_file(directory, 0))
        return self._sampler.storage.job_description

    def _check_job(self, job: Row) -> bool:
        """Say what the guard cannot do for this job, and return whether it can do anything."""
        if len(job["nodes"]) > 1 and self._site.spool_dir:
            self._admit("The guard is off: with spool_dir, a job's nodes cannot see each other.")
            return False
        if job.get("het_job_id") and self._rule.cancel:
            self._rule = self._rule._replace(cancel=False)
            self._admit("The guard only warns: it cannot see a heterogeneous job's other parts.")
        return True

    def _admit(self, message: str) -> None:
        self._sampler.log.add("guard_limited", message)
        if self._launch.idle:
            self._actions.tell_user(message)

    def _idle_s(self) -> float:
        evidence = self._idleness.evidence
        return min(evidence.idle_s, evidence.at - self._moved_at)

    def _follow(self) -> None:
        if (kind := self._questions.take_new()) and (answer := self._answer(kind)):
            self._questions.answer(answer)

    def _lead(self, job: Row) -> None:
        if self._now() < self._warned_at + self._rule.seconds:
            return
        if not (answers := self._ask_all(job, LATEST)):
            return
        idle_since = self._now() - min(answer.idle_s for answer in answers)
        if idle_since < self._warned_at and not self._rule.cancel:
            self._warned_at = self._now()  # One warning is enough for one idle spell.
        elif answers := self._ask_all(job, STACKS):
            self._warned_at = self._now()
            self._act(job, answers)

    def _act(self, job: Row, answers: Sequence[Answer]) -> None:
        idle_s = min(answer.idle_s for answer in answers)
        seen = describe_idleness(answers, "the command's" if self._is_run else "the job's")
        self._record("idle_warning", seen, idle_s)
        warning = f"{seen} {self._consequence()}".rstrip()
        self._actions.tell_user(warning)
        self._actions.run_sites_command(warning, idle_s, self._rule.cancel)
        if not self._rule.cancel:
            return
        time.sleep(_WARNING_ARRIVES_S)
        asked_at = self._now()
        if not self._ask_all(job, CONFIRM):
            self._actions.tell_user("It goes on after all: not every GPU is still seen to idle.")
            return
        is_saved = self._record("idle_cancel", seen, idle_s)
        is_fresh = self._now() - asked_at <= _OLDEST_EVIDENCE_S
        try:
            if not (is_saved and is_fresh and self._idle_s() >= self._rule.seconds):
                raise NoAnswerError("the evidence was not saved in time, or no longer holds")
            self._actions.end_job()
        except NoAnswerError as error:
            self._record("idle_cancel_failed", f"It was not ended after all: {error}.", idle_s)
            self._actions.tell_user(f"It goes on after all: {error}.")

    def _consequence(self) -> str:
        if not self._rule.cancel:
            return "" if self._is_run else f"To end the job: scancel {self._actions.job_id}"
        if self._is_run:
            return f"pymon is ending it, as --idle {self._launch.idle} asks."
        if self._launch.idle:
            return f"pymon is ending the job, as --gpu-monitor-idle={self._launch.idle} asks."
        return "pymon is ending the job, by this site's default. See --gpu-monitor-idle."

    def _ask_all(self, job: Row, kind: str) -> list[Answer] | None:
        """Return every node's answer, if together they show that the whole job does nothing."""
        deadline = time.monotonic() + _ANSWER_WITHIN_S[kind]
        if others := job["nodes"][1:]:
            self._questions.ask(kind)
        if not (own := self._answer(kind)):
            return None
        if (answers := self._questions.collect(others, deadline)) is None:
            return None
        answers.insert(0, own)
        sees_all = sum(answer.gpus for answer in answers) >= (job.get("gpus") or 1)
        is_long = all(answer.idle_s >= self._rule.seconds for answer in answers)
        # Very light work can read like a hang, but a program that logs has not hung.
        works = any(each.spinning for each in answers) and any(each.logs for each in answers)
        return answers if sees_all and is_long and not works else None

    def _answer(self, kind: str) -> Answer | None:
        """Examine this node. Return None unless it has been idle for long enough."""
        sampler, places = self._sampler, []
        if kind == STACKS and sampler.stacks:
            spinning = self._idleness.evidence.spinning
            sightings = sampler.stacks.read_every_rank(spinning, _STACKS_TIMEOUT_S)
            if any(sighting.moves for sighting in sightings):
                self._moved_at = self._now()  # Nor has a program that moves from line to line.
            places = [(each.rank, each.pid, each.place) for each in sightings]
        if kind != LATEST and not (self._take_rows() and sampler.storage.sync(_SYNC_TIMEOUT_S)):
            return None
        if (idle_s := self._idle_s()) < self._rule.seconds:
            return None
        evidence = self._idleness.evidence
        logs = time.monotonic() - sampler.inbox.received_at < self._rule.seconds
        spins = bool(evidence.spinning)
        return Answer(self._launch.node, idle_s, evidence.gpus, spins, logs, places)

    def _take_rows(self) -> bool:
        """Have the main thread read the GPUs now, however long the interval is."""
        began = self._now()
        while self._idleness.evidence.at < began + _STACKS_WRITTEN_AFTER_S:
            if self._now() > began + _ROWS_TIMEOUT_S:
                return False
            self._sampler.ask_for_rows()
            time.sleep(_STACKS_WRITTEN_AFTER_S)
        return True

    def _record(self, kind: str, message: str, idle_s: float) -> bool:
        """Write an event at once, and return whether it is on disk."""
        event = {"kind": kind, "code": int(idle_s), "message": escape(message)}
        storage, time_ms = self._sampler.storage, self._sampler.clock.unix_ms(self._now())
        storage.append(lines("events", time_ms, [event]))
        return storage.sync(_SYNC_TIMEOUT_S)
