"""A block of device memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class BufferSpec:
    """What a buffer is for. Idle buffers are only reused for an equal spec."""

    host: bool = False  # Staging that the host can map and read.
    nolru: bool = False  # Exactly the size asked for, and never cached: for weights, which live long.
    external_ptr: Any = None  # A handle that someone else owns, which is neither counted nor cached.


PLAIN, STAGING, LASTING = BufferSpec(), BufferSpec(host=True), BufferSpec(nolru=True)


class Buffer:
    """Starts without memory. An allocator provides it, and takes it back when the last reference goes."""

    __slots__ = ("__weakref__", "base", "handle", "nbytes", "offset", "owner", "release", "spec")

    def __init__(self, nbytes: int, spec: BufferSpec = PLAIN) -> None:
        self.nbytes, self.spec = nbytes, spec
        self.handle: Any = None  # The backend's own object.
        self.owner: object = None  # The allocator.
        self.offset = 0
        self.base: Buffer | None = None
        self.release: Callable[[], None] | None = None

    def attach(self, base: "Buffer", offset: int = 0) -> "Buffer":
        """Become a view of part of `base`, which then lives at least as long."""
        self.base, self.handle, self.offset = base, base.handle, base.offset + offset
        self.owner = base.owner
        return self

    def swap(self, other: "Buffer") -> None:
        """Exchange memory with `other`, so that everything which holds this buffer sees the new memory."""
        for name in ("handle", "nbytes", "owner", "release"):
            mine, theirs = getattr(self, name), getattr(other, name)
            setattr(self, name, theirs)
            setattr(other, name, mine)

    def __del__(self) -> None:
        if self.release:
            self.release()


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def size_class(value: int, step: int) -> int:
    """Rounds up to a multiple of `step`, and to one of eight values between powers of two."""
    return round_up(value, max(step, 1 << max(value.bit_length() - 4, 0)))
