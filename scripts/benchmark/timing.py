"""Timing of contenders side by side, and the rows that come of it."""

import statistics
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

# A contender works for about the given seconds, at least once, and returns the seconds of each run.
Contender = Callable[[float], Awaitable[list[float]]]


@dataclass
class Check:
    passed: bool
    note: str


@dataclass
class Row:
    name: str
    ours: list[float]  # every sample
    rival: list[float] = field(default_factory=list)
    against: str = ""
    target: float | None = None  # the least ratio of the rival's time to ours
    at_most: float | None = None  # for a figure that has no rival, in the units of the samples
    at_least: float | None = None
    unit: str = "ms"  # samples of "ms" are in seconds, and all others in their own unit
    pytorch: float | None = None
    checks: list[Check] = field(default_factory=list)

    @property
    def ratio(self) -> float | None:
        return statistics.median(self.rival) / statistics.median(self.ours) if self.rival else None


def self_timed(run: Callable[[], Awaitable[float]]) -> Contender:
    """For work that reports its own seconds, to leave out its set-up."""

    async def contender(seconds: float) -> list[float]:
        deadline = time.perf_counter() + seconds
        samples = [await run()]
        while time.perf_counter() < deadline:
            samples.append(await run())
        return samples

    return contender


def timed(call: Callable[[], Awaitable[object]]) -> Contender:
    return self_timed(lambda: elapsed(call))


def blocking(call: Callable[[], object], per: int = 1) -> Contender:
    async def run() -> float:
        start = time.perf_counter()
        call()
        return (time.perf_counter() - start) / per

    return self_timed(run)


async def elapsed(call: Callable[[], Awaitable[object]]) -> float:
    start = time.perf_counter()
    await call()
    return time.perf_counter() - start


async def race(*contenders: Contender, rounds: int, seconds: float) -> list[list[float]]:
    """Samples of each contender after one round of warm-up. They take turns, so drift hits all alike."""
    samples: list[list[float]] = [[] for _ in contenders]
    for contender in contenders:
        await contender(seconds)
    for _ in range(rounds):
        for kept, contender in zip(samples, contenders, strict=True):
            kept += await contender(seconds)
    return samples
