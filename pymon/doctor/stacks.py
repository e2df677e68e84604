"""Tries to read the stacks of a Python process. Prints the check as JSON, to run as any user.

Usage: python -m pymon.doctor.stacks DIRECTORY SITE_DEFAULT. The directory is the one that `allow`
puts on PYTHONPATH, and the default is plugstack.conf's `stacks=`.
"""

import json
import os
import subprocess
import sys
from functools import partial

from pymon.config import USER_FILE, load_config, site_file
from pymon.doctor.check import Diagnostic
from pymon.system import py_spy

_check = partial(Diagnostic, "stacks")
_WAIT = "import sys; print(flush=True); sys.stdin.read()"
_ASK = "Submit with --gpu-monitor-stacks=allow, or use `pymon run --stacks allow`."


def examine(allow_directory: str, site_default: str) -> Diagnostic:
    config = load_config()
    if not config.stacks:
        file = USER_FILE if load_config(with_users_file=False).stacks else site_file()
        fix = "To have the lines named that GPUs waited for, remove `stacks = false` there."
        return _check("skipped", f"Python stacks are turned off in {file}.", fix)
    if (program := py_spy.find(config)) is None:
        detail = "Python stacks cannot be read, because py-spy was not found."
        return _check("warning", detail, "Reinstall pymon, or correct py_spy in config.toml.")
    try:
        if _is_readable(program, {}):
            if site_default == "off":
                detail = "Python stacks can be read here, but plugstack.conf has stacks=off."
                return _check("skipped", detail, "Submit with --gpu-monitor-stacks=on.")
            return _check("ok", "Python stacks can be read here.")
        if _is_readable(program, {"PYTHONPATH": allow_directory}):
            detail = "Python stacks can be read here only with `allow`, as ptrace_scope is 1."
            if site_default == "allow":
                return _check("ok", f"{detail} plugstack.conf makes that the default.")
            return _check("warning", detail, f"{_ASK} Admins: set stacks=allow in plugstack.conf.")
    except py_spy.ReadError as error:
        detail = f"Python stacks cannot be read, because {program} failed: {error}"
        return _check("warning", detail, "Reinstall pymon, or set py_spy in config.toml.")
    return _check("warning", *_explain_denial(allow_directory))


def _is_readable(program: str, variables: dict[str, str]) -> bool:
    """Start a Python beside py-spy, as a job's is, and tell whether the kernel lets it be read."""
    # The job that runs this check may have `allow` itself.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("PYTHONPATH", "PYMON_"))
    }
    with subprocess.Popen(
        [sys.executable, "-B", "-c", _WAIT],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment | variables,
    ) as target:
        assert target.stdout
        target.stdout.readline()
        try:
            py_spy.PySpy(program).dump(target.pid)
        except py_spy.DeniedError:
            return False
    return True


def _explain_denial(allow_directory: str) -> tuple[str, str]:
    """Say why not even `allow` helps, and what would."""
    start, scope = "Python stacks cannot be read here, even with `allow`", py_spy.ptrace_scope()
    if scope >= 2:
        reboot = " Leaving 3 takes a reboot." if scope == 3 else ""
        return (
            f"{start}: at kernel.yama.ptrace_scope={scope}, nothing unprivileged may read them.",
            f"Admins: set it to 1 or 0, or put `stacks = false` in config.toml.{reboot}",
        )
    hook = os.path.join(allow_directory, "sitecustomize.py")
    if scope == 1 and not os.access(hook, os.R_OK):
        return f"{start}: {hook} cannot be read.", "Reinstall pymon."
    return (
        f"{start}: the kernel refuses, and ptrace_scope={scope} does not explain it.",
        "Admins: look for a seccomp, SELinux or AppArmor rule against ptrace or process_vm_readv.",
    )


if __name__ == "__main__":
    print(json.dumps(examine(*sys.argv[1:])))
