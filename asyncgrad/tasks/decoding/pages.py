"""KV memory: pages that sequences take as they grow, share when they start alike, and leave for reuse."""

from collections.abc import Callable, Sequence
from itertools import count

from asyncgrad.device import Device
from asyncgrad.engine.jit import placeholder
from asyncgrad.errors import OutOfMemoryError
from asyncgrad.ir.dtypes import F32
from asyncgrad.ir.node import MAX_ELEMENTS, Variable
from asyncgrad.nn.paged import PAGE
from asyncgrad.runtime.buffer import LASTING, Buffer

type Key = tuple[int, tuple[int, ...]]  # The serial number of everything before a page, and its tokens.

FIRST_BYTES = 256 << 20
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
            pool.buffer = Buffer(0, LASTING)
        self.on_resize: list[Callable[[], None]] = []
        self.size, self._first_size = 0, 1
        self.refused = False  # Whether the device itself had no room for more, at the last try.
        self._free: list[int] = []
        self._users: dict[int, int] = {}
        self._retained: dict[int, None] = {}  # Unused pages that hold a known prefix, oldest first.
        self._by_key: dict[Key, tuple[int, int]] = {}
        self._keys: dict[int, Key] = {}
        self._serials = count(1)
        self._pinned = True  # While kernels are being bound to the pools, or the pools are growing.
        self._allocator.add_pool(self)
        self._resize(1)

    @property
    def held_bytes(self) -> int:
        return sum(pool.buffer.nbytes for pool in self.pools)

    @property
    def used_bytes(self) -> int:
        return self.bytes_for(len(self._users))

    @property
    def capacity(self) -> int:
        """The pages there could be, if no other model were generating."""
        return self._fitting(self._allocator.room_eventually())

    def bytes_for(self, pages: int) -> int:
        return pages * self._page_bytes * len(self.pools)

    def reserve(self, context: int) -> None:
        """Call this once every step is recorded. Growing rebinds them all, so start with a useful size."""
        self._pinned = False
        self._first_size = min(pages_for(context), FIRST_BYTES // self.bytes_for(1), self.capacity // 4)
        self.make_room(self._first_size)

    def make_room(self, pages: int) -> bool:
        """Whether `take` can give that many, if need be by growing."""
        least = self.size + pages - len(self._free) - len(self._retained)
        if self.size < least and not self.refused:
            most = self._fitting(self._allocator.room_now() + (self.held_bytes if self._users else 0))
            if least <= most:
                ample = min(max(2 * self.size, self._first_size, least), most)
                self.refused = not (self._grow(ample) or self._grow(least))
        return least <= self.size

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
        """Take the pages that already hold a prefix of `tokens`. Also gives its serial number."""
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
        if not self._users and not self._pinned:
            self.forget()
            self.size, self._free = 0, []
            self._unbind()
            for pool in self.pools:
                pool.buffer.swap(Buffer(0))

    def _fitting(self, nbytes: int) -> int:
        # Growing copies one pool at a time, so one more than their number must fit.
        return min(max(nbytes // ((len(self.pools) + 1) * self._page_bytes), self.size), self.most)

    def _grow(self, size: int) -> bool:
        self._pinned = True
        try:
            self._resize(size)
        except OutOfMemoryError:  # Every pool still holds at least the pages that it had.
            return False
        finally:
            self._pinned = False
        return True

    def _resize(self, size: int) -> None:
        self._unbind()
        for pool in self.pools:
            other = self._allocator.allocate(Buffer(size * self._page_bytes, LASTING))
            if self._users or self._retained:
                self._allocator.transfer(other, pool.buffer, self.size * self._page_bytes)
            pool.buffer.swap(other)
            del other  # Its room is needed for the next.
        self._free += reversed(range(self.size, size))
        self.size = size

    def _unbind(self) -> None:
        for callback in self.on_resize:
            callback()
