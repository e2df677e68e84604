"""Background work, without the cost of `threading`'s events on every tick."""

import _thread
import os
from collections.abc import Callable

from pymon.sampler import keeper_link


def start(work: Callable[[], None]) -> None:
    """Nothing waits for the thread. If it fails the sampler does, and the keeper starts anew."""

    def run() -> None:
        try:
            work()
        except Exception as error:
            keeper_link.say(f"{type(error).__name__}:", str(error))
            os._exit(1)

    _thread.start_new_thread(run, ())


class Bell:
    """One thread rings, another waits. A ring is kept until it has been heard."""

    def __init__(self) -> None:
        self._silence = _thread.allocate_lock()
        self._silence.acquire()

    def ring(self) -> None:
        if self._silence.locked():
            self._silence.release()

    def wait(self, seconds: float | None) -> bool:
        return self._silence.acquire(timeout=-1 if seconds is None else max(seconds, 0))
