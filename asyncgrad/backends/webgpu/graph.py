"""Calls with their bind groups built, ready to be dispatched again and again."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from asyncgrad.backends.webgpu import native
from asyncgrad.backends.webgpu.adapters import TIMESTAMPS
from asyncgrad.backends.webgpu.compiler import WebGPUProgram
from asyncgrad.backends.webgpu.wgsl.shader import Launch
from asyncgrad.errors import DeviceLostError
from asyncgrad.ir.dtypes import U8
from asyncgrad.runtime.allocator import ALIGNMENT
from asyncgrad.runtime.backend import Call
from asyncgrad.runtime.buffer import Buffer, round_up, size_class
from asyncgrad.runtime.profile import Profile

if TYPE_CHECKING:
    from asyncgrad.backends.webgpu.backend import WebGPUBackend

MAX_TIMED = 2048  # A query set holds 4096 timestamps.


class WebGPUGraph:
    def __init__(self, backend: "WebGPUBackend", calls: Sequence[Call], variables: Buffer | None) -> None:
        self._backend, self._calls, self._replayed = backend, calls, variables is not None
        self._dispatches: list[native.Dispatch] = []
        self._launches: list[Launch] = []
        self._spans: list[slice] = []
        for program, buffers, _ in calls:
            assert isinstance(program, WebGPUProgram)
            bound = (
                [*buffers, variables]
                if variables and len(program.source.bindings) > len(buffers)
                else buffers
            )
            ranges = [(buffer.handle, buffer.offset, round_up(buffer.nbytes, ALIGNMENT)) for buffer in bound]
            if exact := program.source.sizes:
                ranges = [(*given[:2], size) for given, size in zip(ranges, exact, strict=True)]
            self._spans.append(slice(len(self._launches), len(self._launches) + len(program.pipelines)))
            self._dispatches += [
                native.Dispatch(backend.device, each, program.layout, ranges) for each in program.pipelines
            ]
            self._launches += program.source.launches
        self._sizes: list[int] | None = None
        self._grids: list[native.Grid] = []
        self._spare: Any = None

    def __call__(self, values: Sequence[int]) -> None:
        backend = self._backend
        backend.check()
        # Surplus workgroups return at once, so lengths that are close can share their commands.
        sizes = [size_class(value, 1) for value in values]
        if sizes != self._sizes:
            grids = {launch: launch.grid(sizes) for launch in set(self._launches)}
            self._sizes, before, self._grids = sizes, self._grids, [grids[each] for each in self._launches]
            if self._grids != before:
                self._spare = None
        if backend.profile:
            for first in range(0, len(self._calls), MAX_TIMED):
                self._time(range(first, min(first + MAX_TIMED, len(self._calls))), values, backend.profile)
        elif self._replayed:
            self._prepare()
            backend.queue.add(self._spare)
            self._spare = None
            asyncio.get_running_loop().call_soon(self._prepare_ahead)
        else:
            backend.queue.encoder.dispatch(self._dispatches, self._grids)

    def _prepare(self) -> None:
        if self._spare is None:
            encoder = native.Encoder(self._backend.device)
            encoder.dispatch(self._dispatches, self._grids)
            self._spare = self._backend.queue.guarded(encoder.finish)

    def _prepare_ahead(self) -> None:
        """WebGPU cannot submit commands twice, so record the next replay while the GPU runs this one."""
        if not self._backend.error:
            with contextlib.suppress(DeviceLostError):  # Every waiter has been told.
                self._prepare()

    def _time(self, places: range, values: Sequence[int], profile: Profile) -> None:
        backend, device = self._backend, self._backend.device
        calls, timed = self._calls[places.start : places.stop], TIMESTAMPS in device.features
        queries = device.create_query_set(type="timestamp", count=2 * len(calls)) if timed else None
        # One read brings back two timestamps for each call, then a copy of each buffer that a label watches.
        cuts = list(accumulate([call.label.watched.nbytes for call in calls], initial=16 * len(calls)))
        notes, encoder = backend.allocator.allocate(Buffer(cuts[-1])), backend.queue.encoder
        for number, (_, buffers, label) in enumerate(calls):
            span, (place, size) = self._spans[places[number]], label.watched
            if queries:
                encoder.time(self._dispatches[span], self._grids[span], queries, 2 * number)
            else:  # The table still lists what ran.
                encoder.dispatch(self._dispatches[span], self._grids[span])
            if size:
                backend.allocator.transfer(Buffer(size).attach(notes, cuts[number]), buffers[place], size)
        if queries:
            encoder.resolve(queries, notes.handle)
        submitted, period = time.perf_counter(), native.timestamp_period(device) if timed else 0.0

        def record(done: "asyncio.Future[Any]") -> None:
            if not done.cancelled() and not done.exception():
                stamps, *watched = np.split(done.result(), cuts[:-1])
                ticks = stamps.view(np.int64).reshape(-1, 2)
                # The GPU has its own clock, so place this work after its submit and after the work before it.
                times = (ticks - ticks[0, 0]) * period + max(submitted, profile.busy_until)
                for call, seen, (start, end) in zip(calls, watched, times.tolist(), strict=True):
                    profile.add_kernel(call.label, values, seen, start, end - start)

        backend.profile = None  # The profiler's own read is not one of the user's downloads.
        try:
            backend.allocator.copyout(notes, 0, cuts[-1], U8).add_done_callback(record)
        finally:
            backend.profile = profile
