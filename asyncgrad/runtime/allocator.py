"""Device memory: what a backend implements, and the cache of idle buffers on top of it."""

import asyncio
import contextlib
import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from functools import partial
from typing import Any, NamedTuple, Protocol

from asyncgrad.errors import OutOfMemoryError
from asyncgrad.ir.dtypes import Array, DType
from asyncgrad.runtime.buffer import PLAIN, Buffer, BufferSpec, round_up, size_class

ALIGNMENT = 16  # Kernels read memory as vectors of four words.
RETURN_AT_ONCE = 1 << 20  # Smaller buffers wait for the next allocation, which saves waking the device.
HEADROOM = 64 << 10  # Of a limit, kept for staging beside a pool, so that results can still be read.


class Memory(NamedTuple):
    """Bytes that a device holds, and how many buffers are in use."""

    in_use: int
    cached: int  # Held for reuse, and given up when something else needs the room.
    peak: int
    buffers: int


class Allocator(ABC):
    """Copies run in order with kernels, so none of these waits for the device."""

    max_buffer: int

    @abstractmethod
    def alloc(self, size: int, spec: BufferSpec) -> Any:
        """A handle to zeroed memory, which is freed when it is dropped. Raises MemoryError."""

    @abstractmethod
    def copyin(self, buffer: Buffer, offset: int, array: Array) -> None:
        """Write a contiguous array, which the caller must not change afterwards, `offset` bytes in."""

    @abstractmethod
    def copyout(self, buffer: Buffer, offset: int, count: int, dtype: DType) -> "asyncio.Future[Array]":
        """The `count` elements that the buffer holds after the work given so far, whatever follows."""

    @abstractmethod
    def transfer(self, dest: Buffer, src: Buffer, nbytes: int) -> None:
        """Copy between two buffers of this device."""


class Pool(Protocol):
    """Shares out one allocation. The part that nobody uses, or that is only retained, counts as cached."""

    @property
    def held_bytes(self) -> int: ...

    @property
    def used_bytes(self) -> int: ...

    def shrink(self) -> None:
        """Give everything back if none of it is used, because something else needs the room."""


class LRUAllocator(Allocator):
    """Keeps dropped buffers for reuse, by size class, and evicts the oldest first."""

    def __init__(self, limit: int | None) -> None:
        self.limit, self.max_cached = limit, 512 << 20
        self._pools: list[weakref.ref[Pool]] = []
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()  # Any thread may ask for `memory`.
        self._dropped: deque[tuple[int, BufferSpec, Any]] = deque()
        # Else a buffer that dies in a reference cycle takes its handle with it, and wgpu frees what we cache.
        self._lent: dict[int, Any] = {}
        self._by_age: dict[int, tuple[int, BufferSpec]] = {}
        self._by_class: dict[tuple[int, BufferSpec], dict[int, Any]] = {}
        self._in_use = self._cached = self._peak = self._buffers = 0
        self.staging = 0  # Bytes in use by reads, which come back by themselves.

    def allocate(self, buffer: Buffer) -> Buffer:
        """Give memory to a buffer that has none yet. It may hold old data, unless its spec is `nolru`."""
        if buffer.handle is not None:
            return buffer
        if buffer.spec.external_ptr is not None:
            buffer.handle, buffer.owner = buffer.spec.external_ptr, self
            return buffer
        size = round_up(buffer.nbytes, ALIGNMENT)
        if size > self.max_buffer:
            raise OutOfMemoryError(
                f"a tensor of {size:,} bytes exceeds this device's largest buffer, "
                f"{self.max_buffer:,} bytes; work on it in parts"
            )
        if not self._provide(buffer, size):
            self._shrink_pools()
            if not self._provide(buffer, size):
                raise self._refusal(size, buffer.spec)
        return buffer

    def add_pool(self, pool: Pool) -> None:
        # Without a callback, Python 3.15 clears the reference only after the pool's buffers have returned.
        self._pools = [*[ref for ref in self._pools if ref()], weakref.ref(pool, lambda _: None)]

    def memory(self) -> Memory:
        with self._lock:
            self._collect()
            spare = sum(pool.held_bytes - pool.used_bytes for pool in self._live_pools())
            return Memory(self._in_use - spare, self._cached + spare, self._peak, self._buffers)

    def room(self, spec: BufferSpec = PLAIN) -> int:
        """The bytes that can still be allocated under the limit, by evicting idle buffers."""
        with self._lock:
            self._collect()
            return self._room(spec)

    def room_now(self) -> int:
        """The same, with the memory of the pools that nobody is using."""
        return self.room() + sum(pool.held_bytes for pool in self._live_pools() if not pool.used_bytes)

    def room_eventually(self) -> int:
        """The same, once every pool is idle and every read is over."""
        return self.room() + self.staging + sum(pool.held_bytes for pool in self._live_pools())

    def free_cache(self) -> None:
        self._shrink_pools()
        with self._lock:
            self._collect()
            self._evict(0)

    def _live_pools(self) -> list[Pool]:
        return [pool for ref in self._pools if (pool := ref())]

    def _shrink_pools(self) -> None:
        for pool in self._live_pools():
            pool.shrink()

    def _provide(self, buffer: Buffer, size: int) -> bool:
        spec = buffer.spec
        with self._lock:
            self._collect()
            if not spec.nolru and size_class(size, 256) <= min(self.max_buffer, self._room(spec)):
                size = size_class(size, 256)
            if size > self._room(spec):
                return False
            handle = self._take((size, spec)) if (size, spec) in self._by_class else self._create(size, spec)
            if handle is None:
                return False
            self._lent[id(handle)] = handle
            self._in_use += size
            self.staging += size * spec.host
            self._buffers += 1
            self._peak = max(self._peak, self._in_use + self._cached)
        buffer.handle, buffer.owner, buffer.release = handle, self, partial(self._drop, size, spec, handle)
        return True

    def _room(self, spec: BufferSpec) -> int:
        if self.limit is None:
            return 1 << 62
        return self.limit - self._in_use - (HEADROOM if not spec.host and self._live_pools() else 0)

    def _create(self, size: int, spec: BufferSpec) -> Any:
        """A new handle, or None if there is no room even with the cache emptied."""
        for cached in (self._room(spec) - size, 0):
            self._evict(cached)
            with contextlib.suppress(MemoryError):
                return self.alloc(size, spec)
        return None

    def _refusal(self, size: int, spec: BufferSpec) -> OutOfMemoryError:
        cause = f"memory_limit is {self.limit:,}" if size > self._room(spec) else "the device is full"
        return OutOfMemoryError(
            f"cannot allocate {size:,} bytes: {self._in_use:,} are in use and {cause}; "
            "drop tensors or close models, or load them with a smaller dtype"
        )

    def _take(self, key: tuple[int, BufferSpec], identity: int | None = None) -> Any:
        handles = self._by_class[key]
        identity = identity or next(reversed(handles))
        handle = handles.pop(identity)
        if not handles:
            del self._by_class[key]
        del self._by_age[identity]
        self._cached -= key[0]
        return handle

    def _evict(self, down_to: int) -> None:
        while self._cached > down_to:
            identity, key = next(iter(self._by_age.items()))
            self._take(key, identity)

    def _drop(self, size: int, spec: BufferSpec, handle: Any) -> None:
        # A finalizer takes no lock: the collector can run while its thread holds that lock.
        self._dropped.append((size, spec, handle))
        if size >= RETURN_AT_ONCE:
            with contextlib.suppress(RuntimeError):  # The device is closed.
                self._loop.call_soon_threadsafe(self.room)

    def _collect(self) -> None:
        while self._dropped:
            size, spec, handle = self._dropped.popleft()
            del self._lent[id(handle)]
            self._in_use -= size
            self.staging -= size * spec.host
            self._buffers -= 1
            if not spec.nolru:
                self._by_age[id(handle)] = (size, spec)
                self._by_class.setdefault((size, spec), {})[id(handle)] = handle
                self._cached += size
        self._evict(self.max_cached)
