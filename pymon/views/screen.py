"""Shows a live screen, which `q` leaves."""

import os
import select
import sys
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from rich.console import Console
from rich.live import Live
from rich.text import Text

from pymon.views.terminal import NARROWEST, Terminal


class Screen:
    def __init__(self, live: Live, terminal: Terminal, reads_keys: bool) -> None:
        self._live, self._terminal, self._reads_keys = live, terminal, reads_keys

    @property
    def terminal(self) -> Terminal:
        return replace(self._terminal, width=max(self._live.console.width, NARROWEST))

    @property
    def height(self) -> int:
        return self._live.console.height

    def show(self, text: str, seconds: float) -> bool:
        """Show rendered text for that long. Return False as soon as `q` is pressed."""
        self._live.update(Text.from_ansi(text, no_wrap=True), refresh=True)
        if not self._reads_keys:
            time.sleep(seconds)
        elif select.select([0], [], [], seconds)[0]:
            typed = os.read(0, 1024)
            return bool(typed) and b"q" not in typed.lower()
        return True


@contextmanager
def live_screen() -> Iterator[Screen]:
    """Take over the terminal, and restore it afterwards."""
    terminal = Terminal.of(sys.stdout)  # Before `Live` replaces sys.stdout
    try:
        # A background job that changed the terminal's mode would be stopped.
        mode = termios.tcgetattr(0) if os.tcgetpgrp(0) == os.getpgrp() else None
    except (OSError, termios.error):
        mode = None
    with Live(console=Console(), screen=True, auto_refresh=False) as live:
        if mode is not None:
            tty.setcbreak(0, termios.TCSANOW)
        try:
            yield Screen(live, terminal, reads_keys=mode is not None)
        finally:
            if mode is not None:
                with suppress(termios.error):
                    termios.tcsetattr(0, termios.TCSANOW, mode)
