"""`python -m pymon`."""

import sys

# Python has put the current directory first, where a project's own `click.py` would shadow ours.
if not sys.flags.safe_path:
    del sys.path[0]

from pymon.cli import main

main()
