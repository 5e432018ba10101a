"""KV memory: pages that sequences take as they grow, share when they start alike, and leave for reuse."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import TypeAlias

from asyncgrad.device import Device
from asyncgrad.engine.jit import placeholder
from asyncgrad.errors import OutOfMemoryError
from asyncgrad.ir.dtypes import F32
from asyncgrad.ir.node import MAX_ELEMENTS, Variable
from asyncgrad.nn.paged import PAGE
from asyncgrad.runtime.buffer import LASTING, Buffer

Key: TypeAlias = tuple[int, tuple[int, ...]]  # The serial number of everything before a page, and its tokens.

FIRST_BYTES = 256 << 20
HEADROOM = 64 << 10  # Left for staging when the pools grow to a memory limit.
POOL_SIZE = 3  # The slot of the variable that says how many pages the pools have.


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class PagePool:
    def __init__(self, device: Device, cache_shape: tuple[int, int, int]) -> None:
        layers, heads, size = cache_shape
        self._allocator = device.backend.allocator
        self._page_bytes = PAGE * heads * size * F32.itemsize  # In each of the pools.
        self.most = min(self._allocator.max_buffer, MAX_ELEMENTS) // self._page_bytes
        # Kernels are built for the largest pools, so these can grow with no more compiling.
        shape, rows = (self.most * PAGE, heads, size), Variable(POOL_SIZE, self.most)
        self.pools = [placeholder(shape, F32, device, rows) for _ in range(2 * layers)]
        for pool in self.pools:
            pool.buffer = self._allocator.allocate(Buffer(self._page_bytes, LASTING))
        self.on_resize: list[Callable[[], None]] = []
        self.size = 1
        self._free = [0]
        self._users: dict[int, int] = {}
        self._retained: dict[int, None] = {}  # Unused pages that hold a known prefix, oldest first.
        self._by_key: dict[Key, tuple[int, int]] = {}
        self._keys: dict[int, Key] = {}
        self._serials = count(1)
        self._growing = False
        self._allocator.add_pool(self)

    @property
    def spare_bytes(self) -> int:
        return sum(pool.buffer.nbytes - len(self._users) * self._page_bytes for pool in self.pools)

    @property
    def capacity(self) -> int:
        """The pages there could be, with the memory that is left."""
        # Growing copies one pool at a time, so one more than their number must fit.
        held = sum(pool.buffer.nbytes for pool in self.pools)
        fitting = (self._allocator.room() + held - HEADROOM) // ((len(self.pools) + 1) * self._page_bytes)
        return min(max(fitting, self.size), self.most)

    def bytes_for(self, pages: int) -> int:
        return pages * self._page_bytes * len(self.pools)

    def reserve(self, context: int) -> None:
        self._grow(min(pages_for(context), FIRST_BYTES // self.bytes_for(1), self.capacity // 4))

    def make_room(self, pages: int) -> bool:
        """Whether `take` can give that many, if need be by growing."""
        short = pages - len(self._free) - len(self._retained)
        if 0 < short <= self.capacity - self.size:
            self._grow(min(max(2 * self.size, self.size + short), self.capacity))
        return pages <= len(self._free) + len(self._retained)

    def take(self) -> int:
        if self._free:
            page = self._free.pop()
        else:
            del self._retained[page := next(iter(self._retained))]
            del self._by_key[self._keys.pop(page)]
        self._users[page] = 1
        return page

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # So that a prefix loses its end first.
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                if page in self._keys:
                    self._retained[page] = None
                else:
                    self._free.append(page)

    def match(self, tokens: Sequence[int]) -> tuple[list[int], int]:
        """Take the pages that already hold the start of `tokens`. Also gives the serial number of that start."""
        pages, serial = [], 0
        for end in range(PAGE, len(tokens) + 1, PAGE):
            if not (found := self._by_key.get((serial, tuple(tokens[end - PAGE : end])))):
                break
            page, serial = found
            self._retained.pop(page, None)
            self._users[page] = self._users.get(page, 0) + 1
            pages.append(page)
        return pages, serial

    def publish(self, page: int, serial: int, tokens: Sequence[int]) -> int:
        """Offer a full page for reuse. Gives the serial number of the prefix that ends with it."""
        key = serial, tuple(tokens)
        if key not in self._by_key:
            self._by_key[key], self._keys[page] = (page, next(self._serials)), key
        return self._by_key[key][1]

    def forget(self) -> None:
        self._free += self._retained
        self._retained, self._by_key, self._keys = {}, {}, {}

    def shrink(self) -> None:
        if not self._users and not self._growing and self.size:
            self.forget()
            self.size, self._free = 0, []
            self._resized()
            for pool in self.pools:
                pool.buffer.swap(Buffer(0))

    def _grow(self, size: int) -> None:
        self._growing = True
        try:
            for pool in self.pools:
                if pool.buffer.nbytes < size * self._page_bytes:
                    self._resized()
                    larger = self._allocator.allocate(Buffer(size * self._page_bytes, LASTING))
                    if self._users or self._retained:
                        self._allocator.transfer(larger, pool.buffer, self.size * self._page_bytes)
                    pool.buffer.swap(larger)
                    del larger
        except OutOfMemoryError:
            self.most = max(self.size, size // 2) if self._allocator.limit is None else self.most
            return
        finally:
            self._growing = False
        self._free += reversed(range(self.size, size))
        self.size = max(size, self.size)

    def _resized(self) -> None:
        for callback in self.on_resize:
            callback()
