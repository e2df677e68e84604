"""The errors that pymon raises on purpose. Each message names the cause and the fix."""


class PymonError(Exception):
    """Something could not be done. The command line prints the message and exits with the code."""

    exit_code = 1


class UsageError(PymonError, ValueError):
    """An argument makes no sense."""

    exit_code = 2


class JobNotFoundError(PymonError, LookupError):
    """There is no recording of the job."""


class JobNotReadyError(JobNotFoundError):
    """There is none yet, but the job is pending or running, so there may be."""


class LogError(PymonError, ValueError):
    """A log file cannot be read, or could be read in more than one way."""
