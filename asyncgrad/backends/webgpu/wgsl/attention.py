"""The two attention skeletons. Both keep a running softmax, so neither ever stores the scores."""

from collections.abc import Callable, Sequence
from itertools import product
from math import e, log2

from asyncgrad.backends.webgpu.wgsl import arithmetic, memory
from asyncgrad.backends.webgpu.wgsl.direct import chained
from asyncgrad.backends.webgpu.wgsl.index import LANE, Index
from asyncgrad.backends.webgpu.wgsl.rows import fold
from asyncgrad.backends.webgpu.wgsl.shader import Extent, Launch, ceil_div
from asyncgrad.backends.webgpu.wgsl.tiles import Target
from asyncgrad.backends.webgpu.wgsl.values import KernelShader
from asyncgrad.ir.dtypes import F32
from asyncgrad.ir.node import Node

LOWEST = "-1e38"  # The running maximum starts here, above MASKED, so that a masked key always weighs 0.
MASKED = "-3e38"
MANY_QUERIES = 128
FEW_QUERIES, MAX_PARTS, KEYS_IN_PART = 8, 16, 256  # When and how a long context is shared out.


def attention(shader: KernelShader, target: Target) -> None:
    operands = Operands(shader)
    if (
        operands.queries.size >= MANY_QUERIES and target.kind != "CPU"
    ) or operands.queries.size >= 4 * MANY_QUERIES:
        for height in (64, 32):
            if (
                4 * (operands.size * height + max(operands.size, operands.value_size, 32) * 33 + 41 * height)
                <= target.shared
            ):
                return by_tile(shader, operands, height)
    return by_query(shader, operands)


class Operands:
    """Reads q, k, v and the bias, a vector at a time, and writes the result."""

    def __init__(self, shader: KernelShader) -> None:
        self.shader, self.node = shader, shader.kernel.anchor
        self.q, self.k, self.v, self.ranges, *self.bias = self.node.srcs
        self.queries, self.keys = (
            Extent(self.q.shape[0], self.node.rows),
            Extent(self.k.shape[0], self.k.rows),
        )
        self.heads, self.size, self.value_size = self.q.shape[1], self.q.shape[2], self.v.shape[2]

    def load(self, node: Node, row: Index, head: Index, chunk: Index) -> str:
        """The `chunk`-th vector of a head, or zeros past its end."""
        _, heads, size = node.shape
        own = self.shader.named(head // (self.heads // heads))
        value = self.shader.value(
            node, (row * heads + own) * size + self.shader.clamped(chunk, Extent(size // 4)) * 4 + LANE
        )
        return (
            value
            if chunk.largest < size // 4
            else self.shader.let(f"select(vec4f(), {value}, {chunk} < {size // 4}u)")
        )

    def query(self, row: Index, head: Index, chunk: Index) -> str:
        """Scaled so that scores are powers of two."""
        return self.shader.let(f"{self.load(self.q, row, head, chunk)} * {self.node.arg * log2(e)}f")

    def score(self, dot: str, row: Index, head: Index, key: str, start: str, end: str) -> str:
        for bias in self.bias:
            place = self.shader.index(f"min({key} - {start}, {bias.shape[2] - 1}u)", bias.shape[2])
            dot = f"{dot} + {self.shader.value(bias, (row * self.heads + head) * bias.shape[2] + place)} * {log2(e)}"
        return f"select({MASKED}, {dot}, {key} - {start} < {end} - {start})"

    def store(self, row: Index, head: Index, chunk: Index, mixed: str, total: str) -> None:
        value = self.shader.snapshot(f"{mixed} / max({total}, 1e-30)")
        value = arithmetic.narrowed(self.shader, value, self.node.dtype, 4)
        memory.store(
            self.shader,
            0,
            self.node.dtype,
            (row * self.heads + head) * self.value_size + chunk * 4 + LANE,
            value,
        )


def by_query(shader: KernelShader, operands: Operands) -> None:
    """A workgroup for each query and head: teams of threads take four keys at a time, then merge."""
    heads, chunks = operands.heads, operands.value_size // 4
    lanes = min(max(1 << (ceil_div(max(operands.size // 4, chunks), 2) - 1).bit_length(), 4), 256)
    width = ceil_div(chunks, lanes)
    teams = max(min(256 // lanes, 640 // (lanes * width), ceil_div(operands.keys.size, 4)), 1)
    few = (
        operands.queries.size <= FEW_QUERIES and operands.keys.size > 2 * KEYS_IN_PART * operands.queries.size
    )
    most, per_part = MAX_PARTS if few else 1, KEYS_IN_PART * operands.queries.size

    def parts() -> str:
        """How many workgroups share each query's keys. A second launch merges their results."""
        count = f"{shader.live(operands.keys)} / {per_part}u"
        return shader.let(f"select(1u, min({count}, {most}u), {count} > 2u)" if few else "1u")

    with shader.entry_point(lanes * teams, operands.queries, 1, heads) as (row, head, thread):
        team, lane = shader.named(thread // lanes), shader.named(thread % lanes)
        part = shader.let("id.z")
        if few:
            shader.line(f"if ({part} >= {parts()}) {{ return; }}")
        start, end = shader.range_of(operands.ranges, row, operands.keys)
        query = [operands.query(row, head, lane + step) for step in range(0, operands.size // 4, lanes)]
        best, total, mixed = (
            shader.var(f"{LOWEST}f"),
            shader.var("0.0"),
            [shader.var("vec4f()") for _ in range(width)],
        )
        exchange = shader.shared("vec4f", teams * lanes * width)
        first = shader.var(f"{start} + {part} * {4 * teams}u", "first")
        with shader.block(f"for (; {first} < {end}; {first} += {parts()} * {4 * teams}u)"):
            keys = [shader.snapshot(f"{first} + {team * 4 + place}") for place in range(4)]
            rows = [shader.index(f"min({key}, {end} - 1u)", operands.keys.size) for key in keys]
            dots = [
                " + ".join(
                    f"dot({part_of}, {operands.load(operands.k, at, head, lane + step * lanes)})"
                    for step, part_of in enumerate(query)
                )
                for at in rows
            ]
            values = [
                [operands.load(operands.v, at, head, lane + step * lanes) for at in rows]
                for step in range(width)
            ]
            shader.line(f"{exchange}[thread] = vec4({', '.join(dots)});")
            shader.barrier()
            summed = fold(
                shader, "add", F32, [f"{exchange}[{team * lanes + other}]" for other in range(lanes)], 4
            )
            shader.barrier()
            scores = [
                operands.score(f"{summed}[{place}]", row, head, key, start, end)
                for place, key in enumerate(keys)
            ]
            score = shader.snapshot(f"vec4f({', '.join(scores)})")
            higher = shader.snapshot(
                f"max({best}, max(max({score}.x, {score}.y), max({score}.z, {score}.w)))"
            )
            weights, kept = (
                shader.snapshot(f"exp2({score} - {higher})"),
                shader.snapshot(f"exp2({best} - {higher})"),
            )
            shader.line(f"{best} = {higher};", f"{total} = {total} * {kept} + dot({weights}, vec4f(1.0));")
            for name, loaded in zip(mixed, values, strict=True):
                shader.line(f"{name} = {name} * {kept} + mat4x4f({', '.join(loaded)}) * {weights};")

        peaks, totals = shader.shared("f32", teams), shader.shared("f32", teams)
        shader.line(f"if ({lane} == 0u) {{ {peaks}[{team}] = {best}; }}")
        shader.barrier()
        peak = shader.snapshot(_highest([f"{peaks}[{other}]" for other in range(teams)]))
        share = shader.snapshot(f"exp2({best} - {peak})")
        shader.line(f"if ({lane} == 0u) {{ {totals}[{team}] = {total} * {share}; }}")
        for step, name in enumerate(mixed):
            shader.line(f"{exchange}[{(team * width + step) * lanes + lane}] = {name} * {share};")
        shader.barrier()
        with shader.loop(f"{chunks}u", chunks, "thread", lanes * teams) as chunk:
            result = fold(
                shader,
                "add",
                F32,
                [f"{exchange}[{chunk + other * width * lanes}]" for other in range(teams)],
                4,
            )
            weight = fold(shader, "add", F32, [f"{totals}[{other}]" for other in range(teams)])
            with shader.block(f"if ({parts()} == 1u)" if few else ""):
                operands.store(row, head, chunk, result, weight)
            if few:
                scratch = shader.scratch("vec4f", 16 * operands.queries.size * heads * most * (chunks + 1))
                slot = ((row * heads + head) * most + Index.of(part, most)) * (chunks + 1)
                with shader.block("else"):
                    shader.line(f"{scratch}[{slot + chunk}] = {result};")
                    shader.line(
                        f"if ({chunk} == 0u) {{ {scratch}[{slot + chunks}] = vec4({peak}, {weight}, 0.0, 0.0); }}"
                    )
    if few:
        _merge_parts(shader, operands, parts, per_part)


def _merge_parts(shader: KernelShader, operands: Operands, parts: Callable[[], str], per_part: int) -> None:
    heads, chunks = operands.heads, operands.value_size // 4
    with shader.entry_point(32, operands.queries, 1, heads, "merge") as (row, head, _):
        shader.line(f"if ({parts()} == 1u) {{ return; }}")
        with shader.loop(f"{chunks}u", chunks, "thread", 32) as chunk:
            # Unrolled, so that all the loads are on their way at once. Spare parts repeat the last, and weigh 0.
            slots = [
                ((row * heads + head) * MAX_PARTS + shader.index(f"min({part}u, {parts()} - 1u)", MAX_PARTS))
                * (chunks + 1)
                for part in range(MAX_PARTS)
            ]
            sums = [shader.snapshot(f"scratch[{slot + chunks}]") for slot in slots]
            peak = shader.snapshot(_highest([f"{each}.x" for each in sums]))
            shares = [
                shader.snapshot(f"select(0.0, exp2({each}.x - {peak}), {part}u < {parts()})")
                for part, each in enumerate(sums)
            ]
            mixed = " + ".join(
                f"scratch[{slot + chunk}] * {share}" for slot, share in zip(slots, shares, strict=True)
            )
            total = " + ".join(f"{each}.y * {share}" for each, share in zip(sums, shares, strict=True))
            operands.store(row, head, chunk, f"({mixed})", total)
    main, merge = shader.launches

    def count(values: Sequence[int]) -> int:
        count = operands.keys.at(values) // per_part
        return min(count, MAX_PARTS) if count > 2 else 1

    shader.launches = [
        Launch(main.entry_point, lambda values: (*main.grid(values)[:2], count(values))),
        Launch(merge.entry_point, lambda values: merge.grid(values) if count(values) > 1 else (0, 0, 0)),
    ]


def _highest(values: list[str]) -> str:
    return values[0] if len(values) == 1 else f"max({_highest(values[::2])}, {_highest(values[1::2])})"


def by_tile(shader: KernelShader, operands: Operands, height: int) -> None:
    """A workgroup for `height` queries of one head, which meet 32 keys at a time in shared memory.

    A thread has four queries. It scores them against four keys, and mixes an eighth of their values.
    """
    down, chunks, value_chunks = height // 4, operands.size // 4, operands.value_size // 4
    threads, width = down * 8, ceil_div(value_chunks, 8)
    with shader.entry_point(threads, operands.queries, height, operands.heads) as (block, head, thread):
        x, y = shader.named(thread % 8), shader.named(thread // 8)
        queries = shader.shared("vec4f", chunks * height)
        slab = shader.shared("vec4f", max(chunks * 33, 32 * 8 * width))  # Keys, and then values.
        weights, exchange = shader.shared("vec4f", 32 * (down + 1)), shader.shared("vec4f", threads)
        span = shader.shared("atomic<u32>", 2)

        def spread(count: int) -> list[Index]:
            """This thread's share of `count` vectors; the last ones may repeat another's."""
            return [shader.clamped(thread + first, Extent(count)) for first in range(0, count, threads)]

        for place in spread(height * chunks):
            row = shader.clamped(block * height + place % height, operands.queries)
            shader.line(f"{queries}[{place}] = {operands.query(row, head, shader.named(place // height))};")
        own = [block * height + y + step * down for step in range(4)]
        rows = [shader.clamped(row, operands.queries) for row in own]
        ranges = [shader.range_of(operands.ranges, row, operands.keys) for row in rows]
        shader.line(
            "if (thread == 0u) {", f"  atomicStore(&{span}[0], ~0u); atomicStore(&{span}[1], 0u);", "}"
        )
        shader.barrier()
        with shader.block(f"if ({x} == 0u)"):
            for start, end in ranges:
                shader.line(f"atomicMin(&{span}[0], {start});", f"atomicMax(&{span}[1], {end});")
        shader.barrier()
        lowest, highest = (shader.snapshot(f"atomicLoad(&{span}[{side}])") for side in (0, 1))
        best, total = shader.var(f"vec4f({LOWEST})"), shader.var("vec4f()")
        mixed = [[shader.var("vec4f()") for _ in range(width)] for _ in rows]

        def fetch(node: Node, first: Index, count: int) -> list[str]:
            keys = [
                (shader.index(f"min({first + place // count}, {highest} - 1u)", operands.keys.size), place)
                for place in spread(32 * count)
            ]
            return [operands.load(node, key, head, shader.named(place % count)) for key, place in keys]

        with shader.loop(highest, max(operands.keys.size, 2), lowest, 32) as first:
            for place, value in zip(spread(32 * chunks), fetch(operands.k, first, chunks), strict=True):
                shader.line(f"{slab}[{place % chunks * 33 + place // chunks}] = {value};")
            values = fetch(operands.v, first, 8 * width)
            shader.barrier()
            dots = [[shader.var("0.0") for _ in rows] for _ in range(4)]
            for chunk in shader.steps(chunks, 16):
                lefts = [
                    shader.snapshot(f"{queries}[{chunk * height + y + step * down}]") for step in range(4)
                ]
                rights = [shader.snapshot(f"{slab}[{chunk * 33 + x + step * 8}]") for step in range(4)]
                for key, query in product(range(4), repeat=2):
                    shader.line(
                        f"{dots[key][query]} = {chained(lefts[query], rights[key], dots[key][query])};"
                    )
            scores = []
            for step, sums in enumerate(dots):
                key = shader.let(str(first + x + step * 8))
                parts = [
                    operands.score(dot, row, head, key, *bounds)
                    for dot, row, bounds in zip(sums, rows, ranges, strict=True)
                ]
                scores.append(shader.snapshot(f"vec4f({', '.join(parts)})"))
            shader.line(f"{exchange}[thread] = {_highest(scores)};")
            shader.barrier()
            higher = shader.snapshot(
                _highest([best, *[f"{exchange}[{y * 8 + other}]" for other in range(8)]])
            )
            kept = shader.snapshot(f"exp2({best} - {higher})")
            shares = [shader.snapshot(f"exp2({score} - {higher})") for score in scores]
            shader.line(f"{best} = {higher};", f"{total} = {total} * {kept} + {' + '.join(shares)};")
            for step, share in enumerate(shares):
                shader.line(f"{weights}[{(x + step * 8) * (down + 1) + y}] = {share};")
            for place, value in zip(spread(32 * 8 * width), values, strict=True):
                shader.line(f"{slab}[{place}] = {value};")
            shader.barrier()
            for query, step in product(range(4), range(width)):
                shader.line(f"{mixed[query][step]} *= {kept}[{query}];")
            for key_place in range(32):
                share = shader.snapshot(f"{weights}[{y + key_place * (down + 1)}]")
                for step in range(width):
                    value = shader.snapshot(f"{slab}[{x + (key_place * width + step) * 8}]")
                    shader.line(
                        " ".join(
                            f"{sums[step]} = fma(vec4({share}[{query}]), {value}, {sums[step]});"
                            for query, sums in enumerate(mixed)
                        )
                    )
            shader.barrier()

        shader.line(f"{exchange}[thread] = {total};")
        shader.barrier()
        totals = fold(shader, "add", F32, [f"{exchange}[{y * 8 + other}]" for other in range(8)], 4)
        for query, step in product(range(4), range(width)):
            with shader.within((own[query], operands.queries), (x + step * 8, Extent(value_chunks))):
                operands.store(rows[query], head, x + step * 8, mixed[query][step], f"{totals}[{query}]")
