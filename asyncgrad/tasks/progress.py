"""The progress bars of `progress=True`."""

from functools import cache
from typing import Any

IN_BYTES = ("download", "weights")


@cache
def bar_class() -> Any:
    """tqdm with only its lock for threads. The one for processes starts a helper, which warns on a signal."""
    from tqdm.std import TqdmDefaultWriteLock, tqdm

    return type("Bar", (tqdm,), {"_lock": TqdmDefaultWriteLock.th_lock})


class ProgressBars:
    """One bar on stderr for the stage at hand, cleared when the stage ends."""

    def __init__(self) -> None:
        self._bar: Any = None

    def __call__(self, stage: str, done: int, total: int) -> None:
        if self._bar is not None and self._bar.desc != stage:
            self.close()
        if self._bar is None and done < total:
            self._bar = bar_class()(
                desc=stage,
                total=total,
                unit="B" if stage in IN_BYTES else "",
                unit_scale=stage in IN_BYTES,
                leave=False,
            )
        if self._bar is not None:
            self._bar.total = total
            self._bar.update(done - self._bar.n)
        if done >= total:
            self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
