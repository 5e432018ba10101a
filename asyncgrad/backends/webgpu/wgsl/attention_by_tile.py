"""Attention for many queries: a workgroup takes a tile of one head's queries, and meets KEYS keys at a time.

Each thread has four of the queries. It scores them against four keys, and mixes an eighth of their values.
"""

from itertools import product

from asyncgrad.backends.webgpu.wgsl.attention import LOWEST, Operands, highest
from asyncgrad.backends.webgpu.wgsl.index import Index
from asyncgrad.backends.webgpu.wgsl.products import add_dot
from asyncgrad.backends.webgpu.wgsl.rows import fold
from asyncgrad.backends.webgpu.wgsl.shader import Extent, ceil_div
from asyncgrad.backends.webgpu.wgsl.values import KernelShader
from asyncgrad.ir.dtypes import F32
from asyncgrad.ir.node import Node

KEYS, ACROSS = 32, 8
UNROLLED = 256  # Multiplications in one turn of an inner loop, so that the whole fits the instruction cache.


class AttentionTile:
    def __init__(self, shader: KernelShader, height: int) -> None:
        self.shader, self.operands, self.height = shader, Operands(shader), height
        self.down, self.width = height // 4, ceil_div(self.operands.value_chunks, ACROSS)
        chunks = self.operands.key_chunks
        # In vectors. A spare one after each row keeps threads out of each other's banks.
        self.sizes = {
            "queries": chunks * (height + 1),
            "slab": max(chunks * (KEYS + 1), KEYS * ACROSS * self.width),  # Keys, and then values.
            "weights": KEYS * (self.down + 1),
            "exchange": self.down * ACROSS,
        }
        self.shared_bytes = 16 * sum(self.sizes.values()) + 16

    def render(self) -> None:
        shader, operands, down = self.shader, self.operands, self.down
        for name, size in self.sizes.items():
            shader.shared("vec4f", size, name)
        entry_point = shader.entry_point(down * ACROSS, operands.queries, self.height, operands.heads)
        with entry_point as (block, self.head, self.thread):
            self.x, self.y = shader.grid_place(self.thread, ACROSS)
            # Under a causal mask the last queries have the most keys, so they start first.
            last = f"({shader.live(operands.queries)} - 1u) / {self.height}u"
            top = shader.index(f"{last} - {block.operand}", block.largest + 1) * self.height
            for place in self._share(self.height * operands.key_chunks):
                row = shader.clamped(top + place // operands.key_chunks, operands.queries)
                chunk = shader.named(place % operands.key_chunks)
                slot = chunk * (self.height + 1) + place // operands.key_chunks
                shader.line(f"queries[{slot}] = {operands.query(row, self.head, chunk)};")
            own = [top + self.y + step * down for step in range(4)]
            self.rows = [shader.clamped(row, operands.queries) for row in own]
            self.ranges = [operands.range(row) for row in self.rows]
            total, mixed = self._scan(*self._span())
            shader.line(f"exchange[{self.x * down + self.y}] = {total};")
            shader.barrier()
            totals = fold(shader, "add", F32, self._exchanged(), 4)
            for query, step in product(range(4), range(self.width)):
                chunk = self.x + step * ACROSS
                with shader.within((own[query], operands.queries), (chunk, Extent(operands.value_chunks))):
                    operands.store(
                        self.rows[query], self.head, chunk, mixed[query][step], f"{totals}[{query}]"
                    )

    def _share(self, count: int) -> list[Index]:
        """This thread's share of `count` vectors. The last may repeat another thread's."""
        firsts = range(0, count, self.down * ACROSS)
        return [self.shader.clamped(self.thread + first, Extent(count)) for first in firsts]

    def _exchanged(self) -> list[str]:
        """What the threads that have the same queries wrote."""
        return [f"exchange[{self.y + other * self.down}]" for other in range(ACROSS)]

    def _span(self) -> tuple[str, str]:
        """The first key that any query of the tile sees, and the end of the last."""
        shader = self.shader
        shader.shared("atomic<u32>", 2, "span")
        shader.line("if (thread == 0u) { atomicStore(&span[0], ~0u); atomicStore(&span[1], 0u); }")
        shader.barrier()
        with shader.block(f"if ({self.x} == 0u)"):
            for start, end in self.ranges:
                shader.line(f"atomicMin(&span[0], {start});", f"atomicMax(&span[1], {end});")
        shader.barrier()
        return shader.snapshot("atomicLoad(&span[0])"), shader.snapshot("atomicLoad(&span[1])")

    def _scan(self, start: str, end: str) -> tuple[str, list[list[str]]]:
        """This thread's part of each query's total weight, and its chunks of their weighted values."""
        shader, operands, chunks = self.shader, self.operands, self.operands.key_chunks
        best, total = shader.var(f"vec4({LOWEST})"), shader.var("vec4f()")
        mixed = [[shader.var("vec4f()") for _ in range(self.width)] for _ in self.rows]

        def fetch(node: Node, first: Index, count: int) -> list[str]:
            loaded = []
            for place in self._share(KEYS * count):
                key = shader.index(f"min({first + place // count}, max({end}, 1u) - 1u)", operands.keys.size)
                loaded.append(operands.load(node, key, self.head, shader.named(place % count)))
            return loaded

        keys = [shader.var(key, "next") for key in fetch(operands.k, Index.of(start, 1 << 31), chunks)]
        with shader.loop(end, 1 << 31, start, KEYS) as first:
            for place, key in zip(self._share(KEYS * chunks), keys, strict=True):
                shader.line(f"slab[{place % chunks * (KEYS + 1) + place // chunks}] = {key};")
            values = fetch(operands.v, first, ACROSS * self.width)
            shader.barrier()
            scores = self._score(first)
            shader.line(f"exchange[{self.x * self.down + self.y}] = {highest(scores)};")
            shader.barrier()
            higher = shader.snapshot(highest([best, *self._exchanged()]))
            kept = shader.snapshot(f"exp2({best} - {higher})")
            weights = [shader.snapshot(f"exp2({score} - {higher})") for score in scores]
            shader.line(f"{best} = {higher};", f"{total} = {total} * {kept} + {' + '.join(weights)};")
            for step, weight in enumerate(weights):
                shader.line(f"weights[{(self.x + step * ACROSS) * (self.down + 1) + self.y}] = {weight};")
            for place, value in zip(self._share(KEYS * ACROSS * self.width), values, strict=True):
                shader.line(f"slab[{place}] = {value};")
            for key, following in zip(keys, fetch(operands.k, first + KEYS, chunks), strict=True):
                shader.line(f"{key} = {following};")
            shader.barrier()
            self._mix(mixed, kept)
            shader.barrier()
        return total, mixed

    def _score(self, first: Index) -> list[str]:
        """For each of this thread's keys, a vec4 of its scores for the four queries."""
        shader, operands = self.shader, self.operands
        places = [self.x + step * ACROSS for step in range(4)]
        dots = [[shader.var("0.0") for _ in self.rows] for _ in places]
        for chunk in shader.unrolled(operands.key_chunks, UNROLLED // 64):
            slots = [chunk * (self.height + 1) + self.y + step * self.down for step in range(4)]
            queries = [shader.snapshot(f"queries[{slot}]") for slot in slots]
            keys = [shader.snapshot(f"slab[{chunk * (KEYS + 1) + place}]") for place in places]
            for key, sums in zip(keys, dots, strict=True):
                shader.line(*[add_dot(key, *pair) for pair in zip(queries, sums, strict=True)])
        scores = []
        for place, sums in zip(places, dots, strict=True):
            key = shader.let(str(first + place))
            each = zip(sums, self.rows, self.ranges, strict=True)
            parts = [operands.score(dot, row, self.head, key, *bounds) for dot, row, bounds in each]
            scores.append(shader.snapshot(f"vec4f({', '.join(parts)})"))
        return scores

    def _mix(self, mixed: list[list[str]], kept: str) -> None:
        shader = self.shader
        for query, sums in enumerate(mixed):
            shader.line(*[f"{name} *= {kept}[{query}];" for name in sums])
        for key in shader.unrolled(KEYS, UNROLLED // (16 * self.width)):
            weight = shader.snapshot(f"weights[{key * (self.down + 1) + self.y}]")
            for step in range(self.width):
                value = shader.snapshot(f"slab[{(key * self.width + step) * ACROSS + self.x}]")
                for query, sums in enumerate(mixed):
                    shader.line(f"{sums[step]} = fma(vec4({weight}[{query}]), {value}, {sums[step]});")
