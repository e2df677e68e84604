"""Exports a run to Comet, as an offline archive that Comet's own uploader takes.

The archive is written here, to the schemas that comet_ml ships. Its `Experiment` would stamp each
value with the time of the export, and log facts about the exporting process.
"""

import hashlib
import html
import json
import logging
import math
import os
import shlex
import zipfile
from collections.abc import Iterator
from itertools import chain
from logging.handlers import BufferingHandler
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pymon.errors import PymonError
from pymon.exporters.resampled import resample
from pymon.exporters.tracking import Export, import_extra, new_file, output_directory
from pymon.text.words import printable

# Comet's uploader drops values at random beyond 15,000 of a metric, and is slow long before that.
_MOST_INTERVALS = 2000
_LONGEST_KEY, _LONGEST_VALUE = 100, 1000  # Comet's limits
_FILES = ("experiment.json", "messages.json")
_ENVIRONMENT = {
    "COMET_ERROR_TRACKING_ENABLE": "false",
    "COMET_INTERNAL_REPORTING": "false",
    "COMET_DISABLE_AUTO_LOGGING": "1",
}

_Message = tuple[str, dict[str, Any]]  # Its type and payload


class Comet:
    def __init__(self, project: str | None, offline: bool, output: str | None) -> None:
        """Fail now if comet_ml or the API key is missing, before a large job has been read."""
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        self._uploader = import_extra("comet_ml.offline").OfflineSender
        self._errors = import_extra("comet_ml.exceptions")
        settings = import_extra("comet_ml.config")
        config = settings.get_config()
        self._project = project or config["comet.project_name"] or "pymon"
        self._workspace = config["comet.workspace"]
        self._output = output or config["comet.offline_directory"] or ".cometml-runs"
        self._api_key = None if offline else settings.get_api_key(None, config)
        if not offline and not self._api_key:
            raise PymonError(
                "Comet needs an API key. Set COMET_API_KEY, run `comet login`, or add --offline."
            )

    def send(self, export: Export) -> str:
        """Upload the run or write its archive, and tell the user where it went."""
        with TemporaryDirectory(prefix="pymon-") as temporary:
            directory = Path(temporary)
            key = write_experiment(export, self._project, self._workspace, directory)
            if self._api_key:
                return self._upload(export, directory, key)
            name = f"{export.file_name}-{export.digest()}.zip"
            path = output_directory(self._output, export.run) / name
            with (
                new_file(path) as file,
                zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive,
            ):
                for member in _FILES:
                    archive.write(directory / member, member)
        return f"Upload it with: comet upload {shlex.quote(str(path))}"

    def _upload(self, export: Export, directory: Path, key: str) -> str:
        # The uploader carries on after a request that failed, and only logs it.
        failures = BufferingHandler(capacity=2**31)
        failures.setLevel(logging.ERROR)
        logging.getLogger("comet_ml").handlers = [failures]
        try:
            uploader = self._uploader(
                self._api_key, str(directory), override_project_name=self._project
            )
            uploader.send()
            uploader.close()
        except self._errors.ExperimentAlreadyUploaded:
            return f"Comet already has this export of {export.name}: experiment {key}."
        except self._errors.InvalidAPIKey:  # Its own message would show the key.
            raise PymonError(
                "Comet refused the API key. Correct COMET_API_KEY, or run `comet login`."
            ) from None
        except (self._errors.CometException, OSError, ValueError) as error:
            raise PymonError(
                f"The upload to Comet failed: {error}\nAdd --offline to upload it later."
            ) from None
        if failures.buffer:
            raise PymonError(
                f"Comet took only part of experiment {key}: {failures.buffer[0].getMessage()}\n"
                "Add --offline, and send the archive with `comet upload --force-upload`."
            )
        return f"{uploader.focus_link or 'Comet experiment '}{key}"


def write_experiment(export: Export, project: str, workspace: str | None, directory: Path) -> str:
    """Write an archive's files, and return the experiment's key.

    The key is a digest of the content, so Comet never gets the same export twice.
    """
    about: dict[str, Any] = {
        "project_name": project,
        "workspace": workspace,
        "start_time": round(export.start * 1000),
        "stop_time": round(export.end * 1000),
        "tags": [],
        "resume_strategy": "create",
    }
    digest = hashlib.blake2b(json.dumps([about, export.digest()]).encode(), digest_size=16)
    with (directory / "messages.json").open("wb") as file:
        for kind, payload in chain(_facts(export), _metrics(export)):
            line = json.dumps({"type": kind, "payload": payload}, allow_nan=False).encode() + b"\n"
            digest.update(line)
            file.write(line)
    about["offline_id"] = digest.hexdigest()
    (directory / "experiment.json").write_text(json.dumps(about))
    return digest.hexdigest()


def _facts(export: Export) -> Iterator[_Message]:
    document = export.document
    facts = {
        "Name": export.name,
        **{f"slurm/{key}": value for key, value in (document["job"] or {}).items()},
        **{f"pymon/{key}": document[key] for key in ("verdict", "energy_wh")},
        **{f"pymon/gpu_hours/{key}": value for key, value in document["gpu_hours"].items()},
        **{
            f"pymon/findings/{finding.code}": f"{finding.evidence} {finding.advice}"
            for finding in export.summary.findings
        },
    }
    for key, value in facts.items():
        if value is not None:
            yield "log_other", {"key": key, "value": _value(value)}
    for name, value in export.settings().items():
        setting = {"paramName": _key(name), "paramValue": _value(value)}
        setting |= {"step": None, "source": "manual"}
        yield "parameter_msg", {"local_timestamp": round(export.start * 1000), "param": setting}
    page = "\n\n".join(filter(None, [export.text, export.marks()]))
    yield "html", {"html": f"<pre>{html.escape(page)}</pre>"}


def _metrics(export: Export) -> Iterator[_Message]:
    intervals = resample(export.run, export.summary, whole_seconds=True, most=_MOST_INTERVALS)
    for _, elapsed_s, values in intervals:
        when = round(min(export.start + elapsed_s, export.end) * 1000)
        for key, value in values.items():
            if math.isfinite(value):
                metric = {"metricName": _key(str(key)), "metricValue": value}
                metric |= {"step": round(elapsed_s), "epoch": None}
                yield "metric_msg", {"local_timestamp": when, "metric": metric}


def _key(name: str) -> str:
    """Fit a name to Comet's limit, and keep long names apart."""
    if len(name) <= _LONGEST_KEY:
        return name
    ending = f"-{hashlib.blake2b(name.encode(), digest_size=4).hexdigest()}"
    return name[: _LONGEST_KEY - len(ending)] + ending


def _value(value: object) -> object:
    text = ",".join(map(str, value)) if isinstance(value, list) else value
    return printable(text)[:_LONGEST_VALUE] if isinstance(text, str) else value
