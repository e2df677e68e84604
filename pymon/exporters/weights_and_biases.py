"""Exports a run to W&B, under the job's id or the one in WANDB_RUN_ID."""

import os

from pymon.errors import PymonError
from pymon.exporters.resampled import resample
from pymon.exporters.tracking import Export, import_extra, printable_values
from pymon.recording import layout

_AXIS = "elapsed_s"
_SENT = "pymon_intervals"
_LONGEST_ID = 64
# The export does not run on the job's node, so W&B must record nothing about this machine.
_SETTINGS = {
    "console": "off",
    "quiet": True,
    "disable_git": True,
    "x_disable_stats": True,
    "x_disable_meta": True,
    "x_save_requirements": False,
    "save_code": False,
}


class WeightsAndBiases:
    def __init__(self, project: str | None, offline: bool) -> None:
        """Fail now if wandb is missing, before a large job has been read."""
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import_extra("wandb.sdk")
        self._wandb = import_extra("wandb")
        self._project = project or os.environ.get("WANDB_PROJECT") or "pymon"
        self._offline = offline or os.environ.get("WANDB_MODE") in ("offline", "dryrun")

    def send(self, export: Export) -> str:
        """Send a run with its summary's JSON document, and tell the user where it went.

        W&B's step is the interval's number, so a later export continues where the last one
        stopped. WANDB_RUN_ID may name the trainer's own run: that keeps its name and charts, and
        pymon's rows follow its steps.
        """
        summary, document = export.summary, export.document
        intervals = resample(export.run, summary)
        chosen_id = os.environ.get("WANDB_RUN_ID")
        try:
            target = self._wandb.init(
                id=_run_id(export, chosen_id),
                name=None if chosen_id and not export.one_of_many else export.name,
                project=self._project,
                config=_config(export, keep_apart=bool(chosen_id)) or None,
                settings=self._wandb.Settings(**_SETTINGS),
                **({"mode": "offline"} if self._offline else {"resume": "allow"}),
            )
            for metrics in ("gpu/*", "host/*") if chosen_id else ("*",):
                target.define_metric(metrics, step_metric=_AXIS)
            sent = target.summary.get(_SENT, 0) if chosen_id else target.step
            trainers_steps = max(target.step - sent, 0)
            for number, elapsed_s, values in intervals:
                if number >= sent:
                    row = {_AXIS: elapsed_s} | {str(key): value for key, value in values.items()}
                    target.log(row, step=trainers_steps + number, commit=True)
                    sent = number + 1
            target.summary[_SENT] = sent
            facts = {key: document[key] for key in ("verdict", "gpu_hours", "energy_wh")}
            facts["findings"] = {finding.code: finding.evidence for finding in summary.findings}
            target.summary["pymon"] = printable_values(facts)
            where = os.path.dirname(target.dir) if self._offline else str(target.url)
            target.finish()
        except self._wandb.Error as error:
            hint = "" if self._offline else " Run `wandb login`, or add --offline."
            raise PymonError(f"W&B refused the export: {error}{hint}") from None
        return f"Upload it with: wandb sync {where}" if self._offline else where


def _config(export: Export, keep_apart: bool) -> dict[str, object]:
    """Give the job's facts and settings. A trainer's own run must keep the settings that it has."""
    settings, job = export.settings(), printable_values(export.document["job"])
    config: dict[str, object] = dict(settings)
    if settings and (keep_apart or "slurm" in settings):
        config = {"params": settings}
    return config | ({"slurm": job} if job else {})


def _run_id(export: Export, chosen_id: str | None) -> str:
    """Return an id that no other run has, because W&B merges runs that share one."""
    label = layout.safe_name(export.summary.label)[:_LONGEST_ID]
    if chosen_id:
        return _with_suffix(chosen_id, label) if export.one_of_many else chosen_id
    return label if export.run.job else _with_suffix(label, export.digest())


def _with_suffix(start: str, suffix: str) -> str:
    return f"{start[: max(_LONGEST_ID - len(suffix) - 1, 1)]}-{suffix}"
