"""Write WGSL text: names, scopes, loops and entry points."""

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from asyncgrad.backends.webgpu.wgsl.index import Index
from asyncgrad.ir.node import MAX_VARIABLES, Variable, live

GRID_WIDTH = 32768  # WebGPU allows 65,535 workgroups along each axis.


class Launch(NamedTuple):
    entry_point: str
    grid: Callable[[Sequence[int]], tuple[int, int, int]]  # Given the values of the variables.


class Source(NamedTuple):
    code: str
    bindings: Sequence[str]  # Outputs, inputs, scratch if any, and the variables if any.
    launches: Sequence[Launch]
    scratch: int = 0
    trusted: bool = True
    sizes: Sequence[int] = ()  # The exact bytes of each binding, for code that measures them.


class Extent(NamedTuple):
    """A count, of which a variable may leave only the first part live."""

    size: int
    rows: Variable | None = None

    def at(self, values: Sequence[int]) -> int:
        return min(live(self.size, self.rows, values), self.size)


def ceil_div(value: int, by: int) -> int:
    return -(-value // by)


class Shader:
    def __init__(self) -> None:
        self.declarations: dict[str, str] = {}
        self.launches: list[Launch] = []
        self.known: ChainMap[Hashable, str] = ChainMap()  # What the open scopes have already computed.
        self.uses_variables = False
        self.shared_bytes: dict[str, int] = {}  # For each array.
        self._lines: list[str] = []
        self._names = 0

    def text(self, variables_binding: int) -> str:
        kind = f"array<vec4u, {MAX_VARIABLES // 4}>"
        uniform = f"@group(0) @binding({variables_binding}) var<uniform> variables: {kind};"
        return "\n".join([*[uniform] * self.uses_variables, *self.declarations.values(), "", *self._lines])

    def line(self, *lines: str) -> None:
        self._lines += ["  " * (len(self.known.maps) - 1) + line for line in lines]

    def name(self, prefix: str = "v") -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def let(self, expression: str) -> str:
        """Name an expression that always has the same value, so that it is computed once."""
        if expression not in self.known:
            self.known[expression] = self.snapshot(expression)
        return self.known[expression]

    def snapshot(self, expression: str) -> str:
        """Name the present value of an expression over `var`s or shared memory."""
        self.line(f"let {(name := self.name())} = {expression};")
        return name

    def var(self, initial: str, prefix: str = "a") -> str:
        self.line(f"var {(name := self.name(prefix))} = {initial};")
        return name

    def index(self, expression: str, count: int) -> Index:
        return Index.of(self.let(expression), count) if count > 1 else Index()

    def named(self, index: Index) -> Index:
        """The same index with its divisions named, so that its text stays short."""
        terms = [(self.let(text[1:-1]) if text[0] == "(" else text, *rest) for text, *rest in index.terms]
        return Index(tuple(terms), index.constant)  # type: ignore[arg-type]

    def grid_place(self, thread: Index, across: int) -> tuple[Index, Index]:
        """A thread's x and y, where each row of `across` threads, a multiple of 8, shares some of its reads.

        A warp covers 8 by 4. Shared memory is twice as fast if each thread reads the same vector as the next
        or the one after, so y takes the lowest bit.
        """
        down = (thread.largest + 1) // across
        x, y = thread // (8 * down) * 8 + thread // 2 % 8, thread // 16 % (down // 2) * 2 + thread % 2
        return self.named(x), self.named(y)

    def shared(self, kind: str, count: int, name: str = "") -> str:
        name = name or self.name("shared")
        self.declarations[name] = f"var<workgroup> {name}: array<{kind}, {count}>;"
        self.shared_bytes[name] = count * (16 if kind.startswith("vec4") else 4)
        return name

    def barrier(self) -> None:
        self.line("workgroupBarrier();")

    def live(self, extent: Extent) -> str:
        if not extent.rows or extent.rows.bound == 1:
            return f"{extent.size}u"
        self.uses_variables = True
        slot, unit = extent.rows.slot, extent.size // extent.rows.bound
        return self.let(f"variables[{slot // 4}][{slot % 4}]{f' * {unit}u' if unit > 1 else ''}")

    def clamped(self, index: Index, extent: Extent) -> Index:
        """Threads past the end repeat the last element, so that they can still reach each barrier."""
        if self.live(extent) == f"{extent.size}u" and index.largest < extent.size:
            return index
        return self.index(f"min({index}, {self.live(extent)} - 1u)", extent.size)

    @contextmanager
    def block(self, header: str = "") -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents
        self.line("}")

    @contextmanager
    def loop(self, end: str, count: int, start: str = "0u", step: int = 1) -> Iterator[Index]:
        """Counts up to `end`, which is at most `count`."""
        counter = self.name("i")
        with self.block(f"for (var {counter} = {start}; {counter} < {end}; {counter} += {step}u)"):
            yield Index.of(counter, count)

    def steps(self, count: int, unroll: int) -> Iterator[Index]:
        """Each step in turn if there are few, so that what they load stays known. Otherwise one loop."""
        if count <= unroll:
            yield from (Index(constant=step) for step in range(count))
        else:
            with self.loop(f"{count}u", count) as step:
                yield step

    def unrolled(self, count: int, most: int) -> Iterator[Index]:
        """Each of `count` steps, in a loop whose every turn takes up to `most` of them."""
        each = max(size for size in range(1, max(most, 1) + 1) if not count % size)
        for turn in self.steps(count // each, 1):
            yield from (turn * each + step for step in range(each))

    @contextmanager
    def within(self, *bounds: tuple[Index, Extent]) -> Iterator[None]:
        """Only for the threads whose indices are live."""
        tests = [
            f"{index} < {self.live(extent)}"
            for index, extent in bounds
            if extent.rows or index.largest >= extent.size
        ]
        with self.block(f"if ({' && '.join(tests)})") if tests else nullcontext():
            yield

    @contextmanager
    def entry_point(
        self, threads: int, extent: Extent, each: int, times: int = 1, layers: int = 1
    ) -> Iterator[tuple[Index, Index, Index]]:
        """`times` workgroups for every `each` of the extent. Yields the block, the time and the thread.

        All that is repeated for each `id.z` below `layers`.
        """
        blocks, name = ceil_div(extent.size, each), f"launch{len(self.launches)}"

        def grid(values: Sequence[int]) -> tuple[int, int, int]:
            count = ceil_div(extent.at(values), each) * times
            return min(count, GRID_WIDTH), ceil_div(count, GRID_WIDTH), layers

        self.launches.append(Launch(name, grid))
        self.line(f"@compute @workgroup_size({threads})")
        with self.block(
            f"fn {name}(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32)"
        ):
            self.line(f"let group = id.x + id.y * {GRID_WIDTH}u;")
            if (extent.rows and extent.rows.bound > 1) or blocks * times > GRID_WIDTH:
                self.line(f"if (group / {times}u * {each}u >= {self.live(extent)}) {{ return; }}")
            group = Index.of("group", blocks * times)
            yield self.named(group // times), self.named(group % times), Index.of("thread", threads)
