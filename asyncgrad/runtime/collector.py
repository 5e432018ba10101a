"""Keep Python's cycle collector from stalling the app while we build many short-lived objects."""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.Lock()
_pauses: set[object] = set()


@contextmanager
def collector_paused() -> Iterator[None]:
    """For short spells. Those objects would set off a full collection, which holds the GIL for 20 to 60 ms.

    Pauses may overlap, on any thread. If the app has turned the collector off, it stays off.
    """
    with _lock:
        pause = object()
        if _pauses or gc.isenabled():
            _pauses.add(pause)
            gc.disable()
    try:
        yield
    finally:
        with _lock:
            if _pauses == {pause}:
                gc.enable()
            _pauses.discard(pause)


def _resume_in_child() -> None:
    """The threads that would have ended the pauses are gone."""
    global _lock
    _lock = threading.Lock()
    if _pauses:
        _pauses.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)
