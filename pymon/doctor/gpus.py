"""Says what the real sampler, and the site's dcgm-exporter, can read of this node's GPUs."""

import os
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from pymon import store
from pymon.config import USER_FILE, load_config
from pymon.doctor.check import Diagnostic, run_as
from pymon.doctor.trials import User, name_of, unprivileged
from pymon.errors import PymonError
from pymon.job import Gpu
from pymon.recording import files, layout
from pymon.run import Run
from pymon.schema import GPU
from pymon.store.reading import open_run
from pymon.system import dcgm

_check = partial(Diagnostic, "dcgm")
# NVML gives NVLink traffic itself, and many GPUs have no NVLink.
_WANTED = {
    field: column
    for field, column in (dcgm.SHARES | dcgm.RATES).items()
    if column != dcgm.ENGINE and not column.startswith("nvlink")
}
_NEEDED = {"DCGM_FI_PROF_SM_ACTIVE", "DCGM_FI_PROF_SM_OCCUPANCY"}

_IDENTITY = {"time", "node", "attempt", "gpu_index", "gpu_uuid", "duration_s"}
_METRICS = [column.name for column in GPU if column.name not in _IDENTITY]
_ON_A_GPU_NODE = "Run this on a GPU node too: srun --gres=gpu:1 pymon doctor"
# Rates need two readings, the driver can take seconds to start, and its samples can be 1 s apart.
_AWAIT_ROWS = (
    'for _ in $(seq 100); do [ "$(cat "$PYMON_JOB_DIR"/journal/* | grep -c ^host)" -lt 6 ] '
    "|| break; sleep 0.3; done 2>/dev/null"
)


def check_gpus(user: User, after_faults: bool) -> Iterator[Diagnostic]:
    """`after_faults` says whether the report has listed a fault so far."""
    user = unprivileged(user)
    with tempfile.TemporaryDirectory(prefix="pymon-doctor-") as scratch:
        # A home and a root of its own, so that the trial is not listed among the user's jobs.
        settings = Path(USER_FILE.replace("~", scratch))
        settings.parent.mkdir(parents=True)
        settings.write_text('dir = "~/"')
        if user and user.pw_uid != os.getuid():
            for path in (settings, *settings.parents[:3]):
                os.chown(path, user.pw_uid, user.pw_gid)
        run = [sys.executable, "-I", "-m", "pymon", "run", "--interval=300ms"]
        # Inside a job, the trial must not become that job's recording, or join it.
        command = [
            "env",
            "-u",
            "SLURM_JOB_ID",
            f"HOME={scratch}",
            *run,
            "--",
            "sh",
            "-c",
            _AWAIT_ROWS,
        ]
        reply = run_as(command, user)
        try:
            (recording,) = store.list_jobs(root=scratch)
            checks = list(_describe(open_run(recording)))
        except (PymonError, ValueError):
            fix = f"Run `pymon run -- true` as {name_of(user)}, to see why."
            fix = f"Fix the faults above first. {fix}" if after_faults else fix
            checks = [
                Diagnostic("gpus", "fault", f"A trial recorded nothing: {reply.last_error}", fix)
            ]
    for check in checks:
        is_own = check.name == "gpus"
        yield check._replace(detail=f"As {name_of(user)}: {check.detail}") if is_own else check


def _describe(run: Run) -> Iterator[Diagnostic]:
    gpus = {gpu.uuid: gpu for node in run.nodes for gpu in node.gpus}
    events = zip(run.events["kind"].to_pylist(), run.events["message"].to_pylist(), strict=True)
    notes = dict(events)
    troubles = {kind: note for kind, note in notes.items() if kind.startswith(("gpu_", "driver_"))}
    if not gpus:
        why = troubles.get("driver_unavailable", "No GPU is visible here")
        yield Diagnostic("gpus", "skipped", f"{why.rstrip('.')}.", _ON_A_GPU_NODE)
        return
    for message in troubles.values():
        yield Diagnostic("gpus", "fault", message, "Look at the node with nvidia-smi and dmesg.")

    if "mig_without_slices" in notes:
        detail = "MIG is on but no slice is visible, so CUDA cannot use the GPU."
        fix = "Create slices (nvidia-smi mig -cgi PROFILE -C), or turn MIG off (nvidia-smi -mig 0)."
        yield Diagnostic("gpus", "warning", detail, fix)
    if "energy_unreliable" in notes:
        yield Diagnostic("gpus", "ok", f"{notes['energy_unreliable']}.")

    lacking = _lacking(run)
    alike = Counter((gpu.name, lacking[uuid]) for uuid, gpu in gpus.items())
    for (model, names), count in alike.items():
        yield _describe_model(f"{count} x {model or 'GPU'}", names)
    yield from check_exporter(
        gpu for uuid, gpu in gpus.items() if not gpu.gpm or "sm_active_pct" in lacking[uuid]
    )


def _lacking(run: Run) -> dict[str | None, tuple[str, ...]]:
    """List by UUID the columns that a GPU's later rows lack, and what else its driver refuses."""
    assert run.path
    rows = run.gpu.select(["gpu_uuid", *_METRICS]).to_pylist()
    found = {}
    for stream in layout.described_streams(run.path):
        for gpu in files.read_json_or_empty(stream.node_file).get("gpus", ()):
            own = [row for row in rows if row["gpu_uuid"] == gpu["uuid"]]
            missing = [name for name in _METRICS if not _is_given(name, own)]
            found[gpu["uuid"]] = (*missing, *gpu.get("lacks", ()))
    return found


def _is_given(name: str, rows: list[dict[str, Any]]) -> bool:
    if name == "util_readings":  # With none, utilisation is only a reading of one moment.
        return any(row[name] for row in rows)
    return any(row[name] is not None for row in rows[len(rows) // 2 :])


def _describe_model(which: str, lacking: tuple[str, ...]) -> Diagnostic:
    if not lacking:
        return Diagnostic("gpus", "ok", f"{which}: every metric.")
    present = ", ".join(name for name in _METRICS if name not in lacking) or "nothing"
    detail = f"{which} gives {present}. It does not give {', '.join(lacking)}."
    fix = None
    if "sm_active_pct" in lacking:
        fix = "SM activity needs a Hopper or newer GPU, and a driver that allows GPM to all users."
        if not load_config().gpm:
            fix = "For SM activity on Hopper and newer, take gpm = false out of config.toml."
        fix += f" {advise_on_exporter()}"
    blind = {"util_pct", "sm_active_pct"} <= set(lacking)
    return Diagnostic("gpus", "warning" if blind else "ok", detail, fix)


def advise_on_exporter() -> str:
    """Return the sentence that follows the news that a GPU gives no SM activity."""
    if load_config().dcgm_exporter:
        return "Otherwise it comes from dcgm-exporter, which is checked below."
    return (
        "Otherwise, if the nodes run dcgm-exporter, set "
        'dcgm_exporter = "http://localhost:9400/metrics" in config.toml.'
    )


def check_exporter(without_gpm: Iterable[Gpu]) -> Iterator[Diagnostic]:
    # Each board's UUID, and whether MIG slices it
    gpus = {
        (uuid, gpu.mig_parent_uuid is not None)
        for gpu in without_gpm
        if (uuid := gpu.mig_parent_uuid or gpu.uuid)
    }
    url = load_config().dcgm_exporter
    if not url or not gpus:
        return
    name = f"dcgm-exporter at {url}"
    try:
        listed = dcgm.read(url)
    except dcgm.ExporterError as error:
        fix = "Start it on this node, or correct dcgm_exporter in config.toml."
        yield _check("warning", f"{name} {error}.", fix)
        return
    ours = {key: listed[key] for key in listed if (key[0], key[1] is not None) in gpus}
    if unlisted := gpus - {(uuid, instance is not None) for uuid, instance in ours}:
        names = [f"the MIG instances of {uuid}" if mig else uuid for uuid, mig in sorted(unlisted)]
        fix = "Name this node's own exporter, and restart it after a change to MIG or --devices."
        yield _check("warning", f"{name} does not list {', '.join(names)}.", fix)
    lacking = [
        field
        for field, column in _WANTED.items()
        if any(
            column not in figures and (instance is None or field in dcgm.SHARES)
            for (_, instance), figures in ours.items()
        )
    ]
    if lacking:
        fix = (
            f"Give each a line such as `{lacking[0]}, gauge, help text` in its counters file "
            "(-f, by default /etc/dcgm-exporter/default-counters.csv), and restart it. "
            "If the line is there, its log says why DCGM cannot profile this GPU."
        )
        detail = f"{name} gives no value for {', '.join(lacking)}."
        yield _check("warning" if _NEEDED & set(lacking) else "ok", detail, fix)
    elif ours and not unlisted:
        detail = f"{name} gives every field. Jobs get SM activity from its second refresh on."
        yield _check("ok", detail)
