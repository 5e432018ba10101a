"""Keep the GIL within the app's reach while our threads do a long spell of work in Python."""

import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

# Seconds. The app's loop waits this long for each busy thread, several times in each of its turns.
SWITCH_INTERVAL = 0.0005
FROZEN_BY_PYTHON = 1000  # Python 3.12 freezes some hundreds of objects by itself.
MOST_AGEINGS = 4  # Enough for a device and a few models.

_lock = threading.Lock()
_spells: set[object] = set()
_undo = ExitStack()
_ageings = 0


@contextmanager
def sharing_the_gil() -> Iterator[None]:
    """Switch threads sooner, and pause the cycle collector, which would hold the GIL for 20 to 60 ms.

    Spells may overlap, on any thread. The app's own settings return when the last one ends.
    """
    with _lock:
        if not _spells:
            _begin()
        _spells.add(spell := object())
    try:
        yield
    finally:
        with _lock:
            _spells.discard(spell)
            if not _spells:
                _undo.close()


def _begin() -> None:
    if (interval := sys.getswitchinterval()) > SWITCH_INTERVAL:
        sys.setswitchinterval(SWITCH_INTERVAL)
        _undo.callback(_restore_interval, interval, sys.getswitchinterval())
    if gc.isenabled():
        gc.disable()
        _undo.callback(_resume_collector)


def _restore_interval(usual: float, ours: float) -> None:
    if sys.getswitchinterval() == ours:  # Or the app has chosen another meanwhile.
        sys.setswitchinterval(usual + 1e-7)  # It is rounded down to microseconds.


def _resume_collector() -> None:
    """Make every object old first, or the next collection would walk all the new ones at once.

    That also puts off collecting the app's garbage, so it stops in a process that keeps loading models.
    """
    global _ageings
    _ageings += 1
    if _ageings <= MOST_AGEINGS and gc.get_freeze_count() < FROZEN_BY_PYTHON:  # It would thaw the app's.
        gc.freeze()
        gc.unfreeze()
    gc.enable()


def _end_in_child() -> None:
    """The threads that would have ended the spells are gone."""
    global _lock
    _lock = threading.Lock()
    _spells.clear()
    _undo.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_end_in_child)
