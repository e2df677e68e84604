"""Where a Slurm job's GPU-hours went, and what to change."""

__version__ = "0.3.0"
__all__ = [
    "Job",
    "JobNotFoundError",
    "LogError",
    "LogOptions",
    "PymonError",
    "Run",
    "compare",
    "jobs",
    "load",
    "load_all",
    "log",
    "log_params",
    "mark",
    "paths",
    "plot",
    "summary",
]

# Not lazily: a signal handler's call could arrive in the middle of the import.
from pymon.training import log, log_params, mark

# The sampler and training scripts import this package, so it loads no more, not even `typing`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from pymon.api import compare, jobs, load, load_all, paths, plot, summary
    from pymon.errors import JobNotFoundError, LogError, PymonError
    from pymon.job import Job
    from pymon.logs.options import LogOptions
    from pymon.run import Run
else:
    _MODULES = {
        "Job": "pymon.job",
        "JobNotFoundError": "pymon.errors",
        "LogError": "pymon.errors",
        "LogOptions": "pymon.logs.options",
        "PymonError": "pymon.errors",
        "Run": "pymon.run",
        **dict.fromkeys(("compare", "jobs", "load", "load_all"), "pymon.api"),
        **dict.fromkeys(("paths", "plot", "summary"), "pymon.api"),
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'pymon' has no attribute {name!r}")
        globals()[name] = getattr(__import__(_MODULES[name], fromlist=[name]), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULES})
