"""Checks that the site's dcgm-exporter answers, lists this node's GPUs and has the fields."""

from collections.abc import Iterable, Iterator
from functools import partial

from pymon.config import load_config
from pymon.doctor.check import Diagnostic
from pymon.job import Gpu
from pymon.system import dcgm

_check = partial(Diagnostic, "dcgm")
# NVML gives NVLink traffic itself, and many GPUs have no NVLink.
_WANTED = {
    field: column
    for field, column in (dcgm.SHARES | dcgm.RATES).items()
    if column != dcgm.ENGINE and not column.startswith("nvlink")
}
_NEEDED = {"DCGM_FI_PROF_SM_ACTIVE", "DCGM_FI_PROF_SM_OCCUPANCY"}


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
