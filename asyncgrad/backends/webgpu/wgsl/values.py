"""The WGSL for any node's value at any index. Skeletons get all their loads and stores from here."""

from collections.abc import Callable, Sequence
from math import prod

from asyncgrad.backends.webgpu.wgsl import arithmetic, memory
from asyncgrad.backends.webgpu.wgsl.arithmetic import scalar_type, widened
from asyncgrad.backends.webgpu.wgsl.index import LANE, Index, Scattered
from asyncgrad.backends.webgpu.wgsl.shader import Extent, Shader, Source
from asyncgrad.ir import ops, views
from asyncgrad.ir.kernel import Kernel, written
from asyncgrad.ir.node import Node, Op


class KernelShader(Shader):
    """An index that contains LANE stands for four elements, and gives a vec4."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.kernel, self.inputs = kernel, len(kernel.find(Op.PARAM))
        # What the skeleton has computed for the element at hand: a node's value, and that of its partner
        # across a SWAP. Fusion ensures that no other element of these nodes is asked for.
        self.given: dict[Node, Sequence[str]] = {}
        self._swapped = False
        self._scratch = 0
        for place in range(self.inputs):
            memory.declare(self, f"in{place}", len(kernel.results) + place, "vec4u", "read")

    def scratch(self, element: str, nbytes: int) -> str:
        self._scratch = nbytes
        memory.declare(self, "scratch", len(self.kernel.results) + self.inputs, element)
        return "scratch"

    def source(self) -> Source:
        bindings = (
            ["storage"] * len(self.kernel.results)
            + ["read-only-storage"] * self.inputs
            + ["storage"] * bool(self._scratch)
        )
        return Source(
            self.text(len(bindings)),
            bindings + ["uniform"] * self.uses_variables,
            self.launches,
            self._scratch,
        )

    def store(self, output: int, index: Index, *bounds: tuple[Index, Extent]) -> None:
        """Compute the element at `index` of what an output writes, and write it if the bounds hold."""
        root = self.kernel.outputs[output]
        value = self.value(written(root), index)
        if root.op is Op.SCATTER:
            bounds += (self._among_live_rows(root, index),) if root.rows else ()
            index = self._picked(root, root.srcs[1], index)
        with self.within(*bounds):  # Only the write is conditional, so the loads of many stores can overlap.
            memory.store(self, output, root.dtype, index, value)

    def value(self, node: Node, index: Index) -> str:
        if node in self.given:
            value = self.given[node][-self._swapped]
            return self.let(f"{widened(scalar_type(node.dtype), index.width)}({value})")
        if (key := (node, index, self._swapped)) not in self.known:
            try:
                self.known[key] = self._compute(node, index)
            except Scattered:
                lanes = [self.value(node, index.lane(number)) for number in range(4)]
                self.known[key] = self.let(f"vec4({', '.join(lanes)})")
        return self.known[key]

    def words(self, param: Node, index: Index) -> str:
        """An input's bits, as they lie in memory."""
        return memory.fetch(self, f"in{param.arg}", param.dtype, index)

    def _like(self, index: Index, node: Node, at: Index) -> str:
        """The value at `at`, repeated if `index` is a vector and `at` is not."""
        value = self.value(node, self.named(at))
        return self.let(f"vec4({value})") if at.width < index.width else value

    def _compute(self, node: Node, index: Index) -> str:
        src = node.srcs[0] if node.srcs else node
        match node.op:
            case Op.PARAM:
                return memory.decode(self, self.words(node, index), node.dtype, index)
            case Op.CONST:
                value = arithmetic.constant(self, ops.const_value(node), node.dtype)
                return self.let(f"vec4({value})") if index.stride else value
            case Op.ARANGE:
                return self.let(f"i32({index})")
            case Op.MAP:
                return self._map(node, index)
            case Op.VIEW:
                return self._like(index, src, _viewed(node, index))
            case Op.GATHER:
                return self._like(index, src, self._picked(src, node.srcs[1], index))
            case Op.SWAP:
                half = node.shape[-1] // 2
                other = self.named(index // half // 2 * 2 + index // half % 2 * -1 + 1) * half + index % half
                self._swapped = not self._swapped
                value = self._like(index, src, other)
                self._swapped = not self._swapped
                return value
            case Op.PAD:
                return self._pad(node, index)
            case Op.CONCAT:
                return self._concat(node, index)
            case Op.DEQUANTIZE:
                return self._dequantize(node, index)
            case Op.SEGMENT:
                return self._segment(node, index)
        raise AssertionError(f"no skeleton gave a value for {node}")

    def _map(self, node: Node, index: Index) -> str:
        operands, dtype = [self.value(src, index) for src in node.srcs], node.srcs[-1].dtype
        if node.arg == "cast":
            value = arithmetic.cast(operands[0], dtype, node.dtype, index.width)
        else:
            value = arithmetic.apply(self, node.arg, dtype, index.width, *operands)
        return arithmetic.narrowed(self, self.let(value), node.dtype, index.width)

    def _picked(self, table: Node, indices: Node, index: Index) -> Index:
        """Where in `table` an element of table[indices] lies. Clamped, since indices are a user's data."""
        length, inner = table.shape[0], table.size // table.shape[0]
        if (index // inner).stride:
            raise Scattered
        row = self.value(indices, self.named(index // inner))
        live = self.live(Extent(length, table.rows))
        from_start = f"u32(max({row} + select(0, i32({live}), {row} < 0), 0))"
        return self.index(f"min({from_start}, {live} - 1u)", length) * inner + index % inner

    def _among_live_rows(self, scatter: Node, index: Index) -> tuple[Index, Extent]:
        """No check refuses an index past the live rows, and clamping it would overwrite the last of them."""
        length = scatter.shape[0]
        row = self.value(scatter.srcs[1], self.named(index // (scatter.size // length)))
        live = self.live(Extent(length, scatter.rows))
        # Moved up so that one unsigned test covers negative indices too.
        return self.index(f"u32({row} + i32({live}))", 2 * length), Extent(2 * length, scatter.rows)

    def _choose(self, otherwise: str, cases: Sequence[tuple[str, Callable[[], str]]]) -> str:
        result = self.var(otherwise)
        for condition, value in cases:
            with self.block(f"if ({condition})"):
                self.line(f"{result} = {value()};")
        return self.snapshot(result)

    def _inside(self, position: Index, start: int, size: int) -> tuple[str, Callable[[], Index]]:
        """Whether a position is among the `size` from `start`, and once it is, its distance from `start`."""
        width = position.width
        if width == 4 and (start % 4 or size % 4 or position % 4 != LANE):
            raise Scattered
        # Unsigned, so a position before the start wraps to a huge one.
        distance = self.let(f"{self.let(str(position // width))} - {start // width}u")
        return (
            f"{distance} < {size // width}u",
            lambda: Index.of(distance, size // width) * width + position % width,
        )

    def _pad(self, node: Node, index: Index) -> str:
        src, fill = node.srcs
        tests, at, inner, old_inner, run = [], Index(), 1, 1, 1
        for size, old, before in zip(node.shape[::-1], src.shape[::-1], node.arg[::-1], strict=True):
            if size == old:
                run *= size  # Axes without padding move together.
                continue
            at += index // inner % run * old_inner
            inner, old_inner, run = inner * run, old_inner * run, 1
            test, position = self._inside(self.named(index // inner % size), before, old)
            tests.append(test)
            at += position() * old_inner
            inner, old_inner = inner * size, old_inner * old
        at += index // inner * old_inner
        otherwise = self._like(index, fill, Index())
        return self._choose(
            otherwise, [(" && ".join(f"({test})" for test in tests), lambda: self._like(index, src, at))]
        )

    def _concat(self, node: Node, index: Index) -> str:
        inner, length = prod(node.shape[node.arg + 1 :]), node.shape[node.arg]
        outer, position, start, cases = index // (inner * length), self.named(index // inner % length), 0, []
        for src in node.srcs:
            size = src.shape[node.arg]
            test, distance = self._inside(position, start, size)
            at = (outer * size + distance()) * inner + index % inner
            cases.append((test, lambda src=src, at=at: self._like(index, src, at)))
            start += size
        return self._choose(f"{widened(scalar_type(node.dtype), index.width)}()", cases)

    def _dequantize(self, node: Node, index: Index) -> str:
        (packed, scales), bits = node.srcs, node.arg
        word, place, group = index // (32 // bits), index % (32 // bits), index // (node.size // scales.size)
        if word.stride or group.stride:
            raise Scattered
        start = Index(place.lane(0).terms)
        codes, scale = (self.value(src, self.named(at)) for src, at in ((packed, word), (scales, group)))
        codes = self.let(f"{codes} >> {(start * bits).operand}") if start.terms else codes
        lanes = [
            arithmetic.dequantized(self, codes, (place.constant + place.stride * lane) * bits, bits, scale)
            for lane in range(index.width)
        ]
        return self.let(f"{widened('f32', index.width)}({', '.join(lanes)})")

    def _segment(self, node: Node, index: Index) -> str:
        (src, ranges), inner = node.srcs, node.size // node.shape[0]
        if (segment := index // inner).stride:
            raise Scattered
        start, end = self.range_of(ranges, segment, Extent(src.shape[0], src.rows))
        initial = arithmetic.constant(self, ops.identity(node.arg, node.dtype), node.dtype)
        total = self.var(f"{widened('f32', index.width)}({initial})")
        with self.loop(end, src.shape[0], start) as row:
            value = self._like(index, src, row * inner + index % inner)
            self.line(f"{total} = {arithmetic.apply(self, node.arg, node.dtype, index.width, total, value)};")
        return self.snapshot(total)

    def range_of(self, ranges: Node, row: Index, extent: Extent) -> tuple[str, str]:
        """The start and end in a row of `ranges`, kept in order and inside the extent."""
        start, end = (self.value(ranges, self.named(row * 2 + side)) for side in (0, 1))
        end = self.let(f"min(u32(max({end}, 0)), {self.live(extent)})")
        return self.let(f"min(u32(max({start}, 0)), {end})"), end


def _viewed(view: Node, index: Index) -> Index:
    strides, offset = view.arg
    at, inner = Index(constant=offset), 1
    axes = views.merged_axes(view.shape, strides)
    for place, (size, stride) in reversed(list(enumerate(axes))):
        if stride:
            at += (index // inner % size if place else index // inner) * stride
        inner *= size
    return at


def store_width(root: Node) -> int:
    """4 if an output can be written a vector at a time."""
    run = (
        root.size // root.shape[0]
        if root.op is Op.SCATTER
        else root.size // (root.rows.bound if root.rows else 1)
    )
    return 1 if run % 4 else 4
