"""Where the time went, as a table or a trace."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from asyncgrad.ir.dtypes import Array


class Estimates(NamedTuple):
    flops: int = 0
    nbytes: int = 0


class Metadata(NamedTuple):
    name: str
    layer: str = ""


class Watched(NamedTuple):
    """The first bytes of one of a call's buffers, which say how much work it does."""

    place: int = 0
    nbytes: int = 0


class Label(NamedTuple):
    """What the profiler says about one call."""

    kernel: Hashable
    metadata: Metadata
    estimates: Callable[[Sequence[int], Array], Estimates]  # Given the variables, and the bytes of `watched`.
    source: Callable[[], str]
    watched: Watched = Watched()


@dataclass(frozen=True)
class ProfileEvent:
    kind: str  # "kernel", "upload" or "download".
    name: str
    layer: str
    start: float  # Seconds, on the clock of `time.perf_counter`.
    duration: float
    flops: int
    nbytes: int


@dataclass
class Profile:
    """Filled in by the time its `async with` block ends."""

    events: list[ProfileEvent] = field(default_factory=list)
    sources: dict[Hashable, Callable[[], str]] = field(default_factory=dict)
    busy_until: float = 0
    _copied_until: dict[str, float] = field(default_factory=dict)

    def add_kernel(
        self, label: Label, values: Sequence[int], watched: Array, start: float, duration: float
    ) -> None:
        estimates = label.estimates(values, watched)
        self.events.append(ProfileEvent("kernel", *label.metadata, start, duration, *estimates))
        self.sources.setdefault(label.kernel, label.source)
        self.busy_until = start + duration

    def add_copy(self, kind: str, nbytes: int, start: float, duration: float) -> None:
        """Perfetto cannot show waits that overlap, so each counts from the end of the last."""
        if nbytes:
            end, start = start + duration, max(start, self._copied_until.get(kind, 0))
            self._copied_until[kind] = end = max(start, end)
            self.events.append(ProfileEvent(kind, kind, "", start, end - start, 0, nbytes))

    def table(self) -> str:
        """One row for each kind of kernel, slowest first. Layers that differ only in a number share it."""
        rows: dict[tuple[str, str], list[ProfileEvent]] = defaultdict(list)
        for event in self.events:
            layer = ".".join("*" if part.isdigit() else part for part in event.layer.split("."))
            rows[event.name, layer].append(event)
        lines = [f"{'total ms':>9} {'calls':>6} {'us each':>9} {'GFLOP/s':>9} {'GB/s':>7}  kernel (layer)"]
        for (name, layer), events in sorted(rows.items(), key=lambda row: -_seconds(row[1])):
            seconds = _seconds(events)
            flops = _rate(sum(event.flops for event in events), seconds)
            nbytes = _rate(sum(event.nbytes for event in events), seconds)
            lines.append(
                f"{seconds * 1e3:9.3f} {len(events):6} {seconds / len(events) * 1e6:9.1f} "
                f"{flops:>9} {nbytes:>7}  {name}{f' ({layer})' if layer else ''}"
            )
        return "\n".join(lines)

    def source(self) -> str:
        """The generated code of every kernel that ran."""
        return "\n\n".join(source() for source in self.sources.values())

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the events in the JSON trace format, which Perfetto opens."""
        first = min((event.start for event in self.events), default=0)
        tracks = {"kernel": 1, "upload": 2, "download": 3}
        names = [
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": {"name": f"{kind}s"}}
            for kind, track in tracks.items()
        ]
        spans = [
            {
                "ph": "X",
                "name": event.name,
                "pid": 1,
                "tid": tracks[event.kind],
                "ts": (event.start - first) * 1e6,
                "dur": event.duration * 1e6,
                "args": {"layer": event.layer, "flops": event.flops, "bytes": event.nbytes},
            }
            for event in self.events
        ]
        Path(path).write_text(json.dumps({"traceEvents": [*names, *spans]}), encoding="utf-8")


def _seconds(events: list[ProfileEvent]) -> float:
    return sum(event.duration for event in events)


def _rate(count: int, seconds: float) -> str:
    """In billions a second. A device without timestamps gives no times."""
    return f"{count / seconds / 1e9:.1f}" if seconds else "-"
