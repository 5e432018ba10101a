"""Threads for a device's blocking work."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Semaphore, Thread

_late: set[Thread] = set()  # Still at work, and started once Python had closed the executors.


class Executor(ThreadPoolExecutor):
    """Python closes every executor once the main thread returns, though an app may live on in others."""

    def __init__(self, threads: int, name: str) -> None:
        super().__init__(threads, name)
        self._turns = Semaphore(threads)
        self._closed = False  # By its owner.

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._closed = True
        super().shutdown(wait, cancel_futures=cancel_futures)

    def submit[**P, T](self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        try:
            return super().submit(work, *args, **kwargs)
        except RuntimeError as error:
            if self._closed or "shutdown" not in str(error):
                raise
        future: Future[T] = Future()

        def run() -> None:
            try:
                with self._turns:
                    if future.set_running_or_notify_cancel():
                        future.set_result(work(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)
            finally:
                _late.discard(thread)

        _late.add(thread := Thread(target=run, daemon=False))
        thread.start()
        return future


def join_late_threads() -> None:
    """Python waits for its threads before the exit handlers run, and so misses those that start after."""
    for thread in _late.copy():
        if thread.is_alive():
            thread.join()
