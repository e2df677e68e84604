"""Each name that a release's manual showed works, unless the changelog has its upgrade step."""

import inspect
from pkgutil import resolve_name

import pytest

import pymon

LOAD = "job cluster root log"
FIND = "job cluster root"
# Each name, with the parameters that it must still begin with
RELEASED = {
    "pymon:load": LOAD,
    "pymon:load_all": LOAD,
    "pymon:log": "metrics step named",
    "pymon:log_params": "params named",
    "pymon:mark": "text",
    "pymon:Job": "id raw_id cluster",
    **dict.fromkeys(("pymon:Run", "pymon.run:Run"), "source job nodes path ended"),
    **dict.fromkeys(("pymon:LogOptions", "pymon.logs.options:LogOptions"), "columns interval_s"),
    **dict.fromkeys(("pymon:PymonError", "pymon:JobNotFoundError", "pymon:LogError"), ""),
    **dict.fromkeys(("pymon.errors:UsageError", "pymon.errors:JobNotReadyError"), ""),
    **{f"pymon.schema:{name}": "" for name in ("FORMAT_VERSION", "TABLES", "EVENT_KINDS", "GPU")},
    "pymon.schema:Column": "name type unit meaning",
    "pymon.interval:parse_interval": "text",
    "pymon.store:find": FIND,
    "pymon.store:sealed_paths": FIND,
    "pymon.store:list_jobs": "cluster root limit",
    "pymon.store:seal_folder": "folder",
    "pymon.training:log": "metrics step named",
    "pymon.training:mark": "text",
    "pymon.logs.reading:read_log": "log options progress",
    "pymon.analysis.summarize:summarize": "run rules",
    "pymon.analysis.summarize:summarize_all": "runs rules",
    "pymon.views.document:to_document": "summary",
    "pymon.views.document:to_json": "summary",
    "pymon.views.document:iso_time": "seconds",
    "pymon.cli:main": "",
}


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_name_still_works(name):
    found, expected = resolve_name(name), RELEASED[name].split()
    if expected:
        assert list(inspect.signature(found).parameters)[: len(expected)] == expected


def test_all_that_the_package_lists_is_there():
    assert [name for name in pymon.__all__ if not hasattr(pymon, name)] == []
