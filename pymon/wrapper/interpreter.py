"""Starting one of pymon's modules in a new interpreter that the user's project cannot disturb."""

import os
import sys

import pymon


def command_line(statement: str) -> list[str]:
    """`-I -S` keeps the current directory out, but also our install, so we hand over our path."""
    needs_home = "PYTHONHOME" in os.environ and not sys.flags.ignore_environment
    flags = ["-P" if needs_home else "-I", "-S", *(["-B"] if sys.dont_write_bytecode else [])]
    code = f"import sys; sys.path[:] = {_import_path()!a}; {statement}"
    return [sys.executable, *flags, "-c", code]


def _import_path() -> list[str]:
    path = [entry for entry in sys.path if os.path.isabs(entry)]
    home = os.path.dirname(os.path.dirname(os.path.abspath(pymon.__file__)))
    return path if home in path else [*path, home]
