"""Parses the `PYMON_*` variables, by which the plugin or `pymon run` starts the sampler and sealer.

A running job's plugin and keeper may be an older release's, so every variable is optional.
"""

import os
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from pymon.config import host_name
from pymon.interval import DEFAULT_MS
from pymon.number_text import whole_number
from pymon.recording.layout import NO_CLUSTER

# What `pymon run` sets for its command: the recording's directory
RUN_DIRECTORY_VARIABLE = "PYMON_JOB_DIR"
# What `allow` puts on PYTHONPATH. `make install` copies it, by this name, beside the keeper.
ALLOW_STACKS_DIRECTORY = os.path.join(os.path.dirname(os.path.dirname(__file__)), "allow-stacks")


class Launch(NamedTuple):
    """Which job to record, and where. docs/architecture.md describes each variable."""

    job_id: str = ""
    cluster: str = NO_CLUSTER
    node: str = ""
    attempt: int = 0
    began_s: int = 0
    interval_ms: int = DEFAULT_MS
    launcher: str | None = None  # "extern", "step" or "run"
    unasked: bool = False
    stacks: str = "on"  # Or "off", or "allow" if the job's Python processes permit the reading
    idle: str | None = None  # The user's limit on idle time. None leaves it to the site.
    report_file: str | None = None
    chosen_root: str | None = None
    work_dir: str | None = None
    run_directory: str | None = None
    root_pid: int | None = None
    job_gpus: str | None = None  # Empty: Slurm named none. None: not known.
    job_gpus_unsure: bool = False
    cuda_devices: str | None = None
    step_gpus: str | None = None
    step_cuda_devices: str | None = None
    job_nodes: str = ""
    job_cpus: str = ""
    step_nodes: str = ""
    restarts: int = 0
    restart_reason: str | None = None
    restart_signal: int | None = None

    @property
    def began_ms(self) -> int:
        return self.began_s * 1000

    @classmethod
    def from_environ(cls, environ: Mapping[str, str] = os.environ) -> "Launch":
        values: dict[str, Any] = {}
        for field, variable in _VARIABLES.items():
            if (text := environ.get(variable)) is None:
                continue
            if field in _NUMBERS:
                values[field] = whole_number(text) or cls._field_defaults[field]
            else:
                values[field] = bool(text) if field in _SWITCHES else text
        launch = cls(**values)
        # Release 0.1's keeper gives the signal only inside its sentence.
        if (launch.restart_reason or "").startswith("it died of signal 9 "):
            launch = launch._replace(restart_signal=9)
        return launch._replace(
            cluster=launch.cluster or NO_CLUSTER,
            node=launch.node or host_name(),
            began_s=launch.began_s or int(time.time()),
        )

    def to_environ(self) -> dict[str, str]:
        return {
            _VARIABLES[field]: str(value)
            for field, value in self._asdict().items()
            if value is not None and value is not False
        }


def is_launch_variable(name: str) -> bool:
    return name in (*_VARIABLES.values(), RUN_DIRECTORY_VARIABLE)


_RENAMED = {
    "began_s": "BEGAN",
    "launcher": "LAUNCH",
    "chosen_root": "DIR",
    "run_directory": "FOLDER",
}
_VARIABLES = {field: f"PYMON_{_RENAMED.get(field, field.upper())}" for field in Launch._fields}
_NUMBERS = ("attempt", "began_s", "interval_ms", "root_pid", "restarts", "restart_signal")
_SWITCHES = ("unasked", "job_gpus_unsure")
