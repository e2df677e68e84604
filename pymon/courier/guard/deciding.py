"""Decides when to warn and when to cancel. The job's first node asks the others, and alone acts."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from pymon.courier.guard import actions
from pymon.courier.guard.actions import Actions
from pymon.courier.guard.questions import Questions
from pymon.interval import IdleRule
from pymon.recording.evidence import CONFIRM, LATEST, STACKS, Answer, Evidence, Reason
from pymon.recording.journal import Row
from pymon.recording.launch import Launch
from pymon.slurm.commands import NoAnswerError

# Each look for a question loads a shared file system, so a node that works looks seldom.
_POLL_EVERY_S, _IDLE_POLL_EVERY_S = 10.0, 2.0
_CHECKS_PER_LIMIT, _LONGEST_CHECK_PAUSE_S = 4, 60.0  # Of a job that has had its warning
_ANSWER_WITHIN_S = {LATEST: 10.0, STACKS: 60.0, CONFIRM: 25.0}  # Once a node has seen the question
_WARNING_ARRIVES_S = 2.0  # Slurm passes a message on only while the job runs.
_OLDEST_EVIDENCE_S = 30.0  # At the moment of cancelling
# GPUs that surely idle need no more proof. These count only while one in the job may be working.
_IF_IT_MAY_WORK = (Reason.MOVES, Reason.COMPUTES, Reason.NO_STACKS, Reason.NO_COUNTERS)


def poll_s(rule: IdleRule) -> float:
    return min(_POLL_EVERY_S, rule.seconds / _CHECKS_PER_LIMIT)


class Deputy:
    """Any node but the first."""

    def __init__(self, rule: IdleRule, questions: Questions, evidence: Evidence) -> None:
        self._rule, self._questions, self._evidence = rule, questions, evidence

    def check(self) -> float:
        """Answer a new question, and return how long to wait."""
        if kind := self._questions.take_new():
            self._questions.answer(self._evidence.examine(kind))  # A node that works says so too.
        is_idle = self._evidence.examine(LATEST).idle_s >= self._rule.seconds
        return min(poll_s(self._rule), _IDLE_POLL_EVERY_S if is_idle else _POLL_EVERY_S)


class Replies(NamedTuple):
    """The answers to one question."""

    answers: Sequence[Answer]
    idle_s: float  # Of the node that worked last. It is 0 if no GPU is seen at all.
    reasons: dict[str, list[str]]  # Why the job must be spared, with the nodes that say so


class Leader:
    """The job's first node."""

    def __init__(
        self,
        rule: IdleRule,
        launch: Launch,
        job: Row,
        questions: Questions,
        evidence: Evidence,
        actions: Actions,
    ) -> None:
        self._rule, self._launch, self._job = rule, launch, job
        self._questions, self._evidence, self._actions = questions, evidence, actions
        self._is_run = launch.guards_command
        self._noun = "command" if self._is_run else "job"
        self._has_warned = False  # In this idle spell

    def check(self) -> float:
        """Warn or cancel if that is due, and return how long to wait."""
        limit_s = self._rule.seconds
        pause_s = min(limit_s / _CHECKS_PER_LIMIT, _LONGEST_CHECK_PAUSE_S)
        others = self._job["nodes"][1:]
        for kind in (LATEST, STACKS):
            replies = self._ask(kind, others)
            others = [answer.node for answer in replies.answers[1:]]  # Wait for silence only once.
            if replies.idle_s < limit_s:
                self._has_warned = False
                return limit_s - replies.idle_s
            cancels = self._rule.cancel and not replies.reasons
            if self._has_warned and not cancels:
                return pause_s
        self._has_warned = True
        self._warn(replies, cancels)
        if not cancels:
            return pause_s
        time.sleep(_WARNING_ARRIVES_S)
        if obstacle := self._cancel(replies):
            self._actions.tell_user(f"The {self._noun} was not cancelled, because {obstacle}.")
        return limit_s

    def _warn(self, replies: Replies, cancels: bool) -> None:
        seen = self._describe(replies)
        if self._rule.cancel and not cancels:
            seen += f" The {self._noun} was not cancelled, because {self._why(replies)}."
        self._evidence.record("idle_warning", seen, replies.idle_s)
        warning = f"{seen} {self._consequence(cancels)}".rstrip()
        self._actions.tell_user(warning)
        self._actions.run_sites_command(warning, replies.idle_s, cancels)

    def _cancel(self, warned_of: Replies) -> str | None:
        """Have the job ended if new readings still prove it dead. Otherwise say why not."""
        asked_at = time.monotonic()
        replies = self._ask(CONFIRM, self._job["nodes"][1:])
        if replies.idle_s < self._rule.seconds:
            self._has_warned = False
            return "a GPU is no longer seen to idle"
        if replies.reasons:
            return self._why(replies)
        is_saved = self._evidence.record("idle_cancel", self._describe(warned_of), replies.idle_s)
        obstacle = "the evidence was not saved in time, or no longer holds"
        if is_saved and self._still_idles() and time.monotonic() - asked_at <= _OLDEST_EVIDENCE_S:
            try:
                self._actions.end_job()
            except NoAnswerError as error:
                obstacle = f"scancel failed: {error}"
            else:
                return None
        message = f"The {self._noun} was not cancelled, because {obstacle}."
        self._evidence.record("idle_cancel_failed", message, replies.idle_s)
        return obstacle

    def _still_idles(self) -> bool:
        with suppress(OSError):
            return self._evidence.examine(LATEST).idle_s >= self._rule.seconds
        return False

    def _ask(self, kind: str, others: Sequence[str]) -> Replies:
        """Ask these nodes too, unless this one's GPUs have worked within the limit."""
        limit_s = self._rule.seconds
        answers = [self._evidence.examine(LATEST)]
        if answers[0].idle_s < limit_s:
            return Replies(answers, answers[0].idle_s, {})
        deadline = time.monotonic() + poll_s(self._rule) + _ANSWER_WITHIN_S[kind]
        asked: Sequence[str] = ()
        with suppress(OSError):  # Nodes that cannot be asked do not answer.
            if others:
                self._questions.ask(kind)
                asked = others
        answers = [self._evidence.examine(kind)]
        with suppress(OSError):
            answers += self._questions.collect(asked, deadline, limit_s)
        gpus = sum(answer.gpus for answer in answers)
        idle_s = min(answer.idle_s for answer in answers) if gpus else 0.0
        return Replies(answers, idle_s, self._reasons(answers))

    def _reasons(self, answers: Sequence[Answer]) -> dict[str, list[str]]:
        may_work = any(answer.may_work for answer in answers)
        reasons: dict[str, list[str]] = {}
        for answer in answers:
            for reason in answer.reasons:
                if may_work or reason not in _IF_IT_MAY_WORK:
                    reasons.setdefault(reason, []).append(answer.node)
        heard = {answer.node for answer in answers}
        if silent := [node for node in self._job["nodes"] if node not in heard]:
            reasons[Reason.SILENT] = silent
        elif sum(answer.gpus for answer in answers) < (self._job.get("gpus") or 0):
            reasons.setdefault(Reason.UNOBSERVED, [])
        if self._job.get("het_job_id"):
            reasons[Reason.HETEROGENEOUS] = []
        return reasons

    def _describe(self, replies: Replies) -> str:
        sees_all = replies.reasons.keys().isdisjoint((Reason.SILENT, Reason.UNOBSERVED))
        return actions.describe_idleness(replies.answers, f"the {self._noun}'s", sees_all)

    def _why(self, replies: Replies) -> str:
        return actions.describe_reasons(replies.reasons, len(self._job["nodes"]) > 1)

    def _consequence(self, cancels: bool) -> str:
        if not cancels:
            return "" if self._is_run else f"To end the job: scancel {self._actions.job_id}"
        if self._is_run:
            return f"pymon is ending it, as --idle {self._launch.idle} asks."
        if self._launch.has_agent:
            return f"pymon is ending the job, as --idle {self._launch.idle} asks."
        if self._launch.idle:
            return f"pymon is ending the job, as --gpu-monitor-idle={self._launch.idle} asks."
        return "pymon is ending the job, by this site's default. See --gpu-monitor-idle."
