"""Attention for few queries, as in decoding: a workgroup for each query and head.

Teams of threads take four keys at a time, each with a softmax of its own, and merge at the end. A long
context is shared out among several workgroups, whose results a second launch merges.
"""

from collections.abc import Sequence

from asyncgrad.backends.webgpu.wgsl.attention import LOWEST, Operands, highest
from asyncgrad.backends.webgpu.wgsl.index import Index
from asyncgrad.backends.webgpu.wgsl.rows import fold
from asyncgrad.backends.webgpu.wgsl.shader import Launch, ceil_div
from asyncgrad.backends.webgpu.wgsl.values import KernelShader
from asyncgrad.ir.dtypes import F32

THREADS = 128
SHARED_VECTORS = 640
FEW_QUERIES = 8
MAX_PARTS = 16
KEYS_IN_PART = 128
FEWEST_PARTS = 4  # Below this, the second launch costs more than it saves.


class Parts:
    """How many workgroups share each query's keys, both on the host and in WGSL."""

    def __init__(self, operands: Operands) -> None:
        self.operands, self.each = operands, KEYS_IN_PART * operands.queries.size
        self.possible = (
            operands.queries.size <= FEW_QUERIES and operands.keys.size >= FEWEST_PARTS * self.each
        )

    def count(self, values: Sequence[int]) -> int:
        count = self.operands.keys.at(values) // self.each
        return min(count, MAX_PARTS) if count >= FEWEST_PARTS else 1

    def __str__(self) -> str:
        shader = self.operands.shader
        if not self.possible:
            return "1u"
        count = f"{shader.live(self.operands.keys)} / {self.each}u"
        return shader.let(f"select(1u, min({count}, {MAX_PARTS}u), {count} >= {FEWEST_PARTS}u)")

    def slot(self, row: Index, head: Index, part: Index) -> Index:
        """Where in the scratch a part keeps its chunks, and after them its maximum and total."""
        return ((row * self.operands.heads + head) * MAX_PARTS + part) * (self.operands.value_chunks + 1)


def attention_by_query(shader: KernelShader) -> None:
    operands = Operands(shader)
    parts, chunks = Parts(operands), operands.value_chunks
    lanes = min(max(1 << (ceil_div(max(operands.key_chunks, chunks), 2) - 1).bit_length(), 4), THREADS)
    width = ceil_div(chunks, lanes)
    teams = max(min(THREADS // lanes, SHARED_VECTORS // (lanes * width), ceil_div(operands.keys.size, 4)), 1)
    with shader.entry_point(lanes * teams, operands.queries, 1, operands.heads) as (row, head, thread):
        if parts.possible:
            shader.line(f"if (id.z >= {parts}) {{ return; }}")
        team, lane = shader.named(thread // lanes), shader.named(thread % lanes)
        exchange = shader.shared("vec4f", teams * lanes * width)
        best, total, mixed = _scan(operands, parts, row, head, team, lane, exchange)

        peaks, totals = shader.shared("f32", teams), shader.shared("f32", teams)
        shader.line(f"if ({lane} == 0u) {{ {peaks}[{team}] = {best}; }}")
        shader.barrier()
        peak = shader.snapshot(highest([f"{peaks}[{other}]" for other in range(teams)]))
        share = shader.snapshot(f"exp2({best} - {peak})")
        shader.line(f"if ({lane} == 0u) {{ {totals}[{team}] = {total} * {share}; }}")
        for step, name in enumerate(mixed):
            shader.line(f"{exchange}[{(team * width + step) * lanes + lane}] = {name} * {share};")
        shader.barrier()
        with shader.loop(f"{chunks}u", chunks, "thread", lanes * teams) as chunk:
            column = [f"{exchange}[{chunk + other * width * lanes}]" for other in range(teams)]
            result = fold(shader, "add", F32, column, 4)
            weight = fold(shader, "add", F32, [f"{totals}[{other}]" for other in range(teams)])
            with shader.block(f"if ({parts} == 1u)" if parts.possible else ""):
                operands.store(row, head, chunk, result, weight)
            if parts.possible:
                slot = parts.slot(row, head, Index.of("id.z", MAX_PARTS))
                scratch = shader.scratch("vec4f", 16 * (slot.largest + chunks + 1))
                with shader.block("else"):
                    shader.line(f"{scratch}[{slot + chunk}] = {result};")
                    with shader.block(f"if ({chunk} == 0u)"):
                        shader.line(f"{scratch}[{slot + chunks}] = vec4({peak}, {weight}, 0.0, 0.0);")
    if parts.possible:
        _merge_parts(operands, parts)


def _scan(
    operands: Operands, parts: Parts, row: Index, head: Index, team: Index, lane: Index, exchange: str
) -> tuple[str, str, list[str]]:
    """A team's highest score, its total weight, and this thread's chunks of its weighted values."""
    shader, teams, lanes = operands.shader, team.largest + 1, lane.largest + 1
    key_chunks = [lane + first for first in range(0, operands.key_chunks, lanes)]
    value_chunks = [lane + first for first in range(0, operands.value_chunks, lanes)]
    start, end = operands.range(row)
    query = [(operands.query(row, head, chunk), chunk) for chunk in key_chunks]
    best, total, mixed = shader.var(LOWEST), shader.var("0.0"), [shader.var("vec4f()") for _ in value_chunks]
    first = shader.var(f"{start} + id.z * {4 * teams}u", "first")
    with shader.block(f"for (; {first} < {end}; {first} += {parts} * {4 * teams}u)"):
        keys = [shader.snapshot(f"{first} + {team * 4 + place}") for place in range(4)]
        rows = [shader.index(f"min({key}, {end} - 1u)", operands.keys.size) for key in keys]
        dots = [
            " + ".join(f"dot({part}, {operands.load(operands.k, at, head, chunk)})" for part, chunk in query)
            for at in rows
        ]
        values = [[operands.load(operands.v, at, head, chunk) for at in rows] for chunk in value_chunks]
        shader.line(f"{exchange}[thread] = vec4({', '.join(dots)});")
        shader.barrier()
        summed = fold(
            shader, "add", F32, [f"{exchange}[{team * lanes + other}]" for other in range(lanes)], 4
        )
        shader.barrier()
        scores = [
            operands.score(f"{summed}[{at}]", row, head, key, start, end) for at, key in enumerate(keys)
        ]
        score = shader.snapshot(f"vec4f({', '.join(scores)})")
        higher = shader.snapshot(highest([best, *[f"{score}[{place}]" for place in range(4)]]))
        weights = shader.snapshot(f"exp2({score} - {higher})")
        kept = shader.snapshot(f"exp2({best} - {higher})")
        shader.line(f"{best} = {higher};", f"{total} = {total} * {kept} + dot({weights}, vec4f(1.0));")
        for name, loaded in zip(mixed, values, strict=True):
            shader.line(f"{name} = {name} * {kept} + mat4x4f({', '.join(loaded)}) * {weights};")
    return best, total, mixed


def _merge_parts(operands: Operands, parts: Parts) -> None:
    shader, chunks = operands.shader, operands.value_chunks
    with shader.entry_point(32, operands.queries, 1, operands.heads) as (row, head, _):
        shader.line(f"if ({parts} == 1u) {{ return; }}")
        with shader.loop(f"{chunks}u", chunks, "thread", 32) as chunk:
            # Unrolled, so that the loads wait together. Spare parts repeat the last one, and weigh 0.
            places = [shader.index(f"min({part}u, {parts} - 1u)", MAX_PARTS) for part in range(MAX_PARTS)]
            slots = [parts.slot(row, head, place) for place in places]
            sums = [shader.snapshot(f"scratch[{slot + chunks}]") for slot in slots]
            peak = shader.snapshot(highest([f"{each}.x" for each in sums]))
            mixed, total = [], []
            for part, (slot, each) in enumerate(zip(slots, sums, strict=True)):
                share = shader.snapshot(f"select(0.0, exp2({each}.x - {peak}), {part}u < {parts})")
                mixed.append(f"scratch[{slot + chunk}] * {share}")
                total.append(f"{each}.y * {share}")
            operands.store(row, head, chunk, " + ".join(mixed), " + ".join(total))
    main, merge = shader.launches
    shader.launches = [
        Launch(main.entry_point, lambda values: (*main.grid(values)[:2], parts.count(values))),
        Launch(
            merge.entry_point, lambda values: merge.grid(values) if parts.count(values) > 1 else (0, 0, 0)
        ),
    ]
