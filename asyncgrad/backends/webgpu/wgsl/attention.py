"""What the two attention skeletons share. Both keep a running softmax, so neither stores the scores."""

from collections.abc import Sequence
from math import e, log2

from asyncgrad.backends.webgpu.wgsl import arithmetic, memory
from asyncgrad.backends.webgpu.wgsl.index import LANE, Index
from asyncgrad.backends.webgpu.wgsl.shader import Extent
from asyncgrad.backends.webgpu.wgsl.values import KernelShader
from asyncgrad.ir.node import Node

LOWEST = "-1e38f"  # The running maximum starts here, above MASKED, so that a masked key always weighs 0.
MASKED = "-3e38f"


class Operands:
    """Reads q, k, v and the bias, and writes the result. A chunk is four values of one head."""

    def __init__(self, shader: KernelShader) -> None:
        self.shader, self.node = shader, shader.kernel.anchor
        self.q, self.k, self.v, self.ranges, *self.bias = self.node.srcs
        self.queries = Extent(self.q.shape[0], self.node.rows)
        self.keys = Extent(self.k.shape[0], self.k.rows)
        self.heads = self.q.shape[1]
        self.key_chunks, self.value_chunks = self.k.shape[2] // 4, self.v.shape[2] // 4

    def range(self, row: Index) -> tuple[str, str]:
        return self.shader.range_of(self.ranges, row, self.keys)

    def load(self, node: Node, row: Index, head: Index, chunk: Index) -> str:
        """Zeros past the end of the head."""
        shader, (_, heads, size) = self.shader, node.shape
        start = (row * heads + shader.named(head // (self.heads // heads))) * size
        value = shader.value(node, start + shader.clamped(chunk, Extent(size // 4)) * 4 + LANE)
        if chunk.largest < size // 4:
            return value
        return shader.let(f"select(vec4f(), {value}, {chunk} < {size // 4}u)")

    def query(self, row: Index, head: Index, chunk: Index) -> str:
        """Scaled so that scores are powers of two."""
        return self.shader.let(f"{self.load(self.q, row, head, chunk)} * {self.node.arg * log2(e)}f")

    def score(self, dot: str, row: Index, head: Index, key: str, start: str, end: str) -> str:
        for bias in self.bias:
            length = bias.shape[2]
            place = self.shader.index(f"min({key} - {start}, {length - 1}u)", length)
            dot += f" + {self.shader.value(bias, (row * self.heads + head) * length + place)} * {log2(e)}"
        return f"select({MASKED}, {dot}, {key} - {start} < {end} - {start})"

    def store(self, row: Index, head: Index, chunk: Index, mixed: str, total: str) -> None:
        value = self.shader.snapshot(f"({mixed}) / max({total}, 1e-30)")
        value = arithmetic.narrowed(self.shader, value, self.node.dtype, 4)
        place = ((row * self.heads + head) * self.value_chunks + chunk) * 4 + LANE
        memory.store(self.shader, 0, self.node.dtype, place, value)


def highest(values: Sequence[str]) -> str:
    return values[0] if len(values) == 1 else f"max({highest(values[::2])}, {highest(values[1::2])})"
