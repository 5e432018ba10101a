"""Loads and stores of each dtype. An input is an array of vec4u, whatever it holds."""

from asyncgrad.backends.webgpu.wgsl.arithmetic import scalar_type, widened
from asyncgrad.backends.webgpu.wgsl.index import LANE, Index, Scattered
from asyncgrad.backends.webgpu.wgsl.shader import Shader
from asyncgrad.ir.dtypes import BF16, BOOL, F16, DType


def declare(shader: Shader, name: str, binding: int, element: str, access: str = "read_write") -> None:
    shader.declarations[name] = (
        f"@group(0) @binding({binding}) var<storage, {access}> {name}: array<{element}>;"
    )


def _words(shader: Shader, buffer: str, first: Index, count: int) -> str:
    """Neighbouring words. Loads that can be proved to share 16 bytes become one."""
    block, part = shader.named(first // 4), shader.named(first % 4)
    if not part.terms:
        return f"{shader.let(f'{buffer}[{block}]')}.{'xyzw'[part.constant :][:count]}"
    words = [f"{buffer}[{block}][{part + number}]" for number in range(count)]
    return shader.let(words[0] if count == 1 else f"vec2({', '.join(words)})")


def fetch(shader: Shader, buffer: str, dtype: DType, index: Index) -> str:
    """The words that hold an element, or an aligned vector of four."""
    if index.stride and index % 4 != LANE:
        raise Scattered
    words = index.lane(0) // (4 // dtype.itemsize)
    return _words(shader, buffer, words, dtype.itemsize if index.stride else 1)


def decode(shader: Shader, words: str, dtype: DType, index: Index) -> str:
    """The value in what `fetch` gave."""
    kind = widened(scalar_type(dtype), index.width)
    if dtype.itemsize == 4:
        return shader.let(f"bitcast<{kind}>({words})")
    if index.stride:
        if dtype == F16:
            return shader.let(f"vec4(unpack2x16float({words}.x), unpack2x16float({words}.y))")
        if dtype == BF16:
            halves = ", ".join(f"{words}.{word} << 16u, {words}.{word} & 0xffff0000u" for word in "xy")
            return shader.let(f"bitcast<vec4f>(vec4({halves}))")
        return shader.let(f"{kind}((vec4({words}) >> vec4u(0, 8, 16, 24)) & vec4u(255))")
    bits = f"({words} >> {_shift(index, dtype)})"
    decoded = {F16: f"unpack2x16float({bits}).x", BF16: f"bitcast<f32>({bits} << 16u)"}
    return shader.let(decoded.get(dtype, f"{kind}({bits} & 255u)"))


def _shift(index: Index, dtype: DType) -> str:
    return (index % (4 // dtype.itemsize) * (8 * dtype.itemsize)).operand


def store(shader: Shader, binding: int, dtype: DType, index: Index, value: str) -> None:
    """All of one output's stores must have the same width."""
    buffer = f"out{binding}"
    if dtype.itemsize == 4:
        declare(shader, buffer, binding, widened(scalar_type(dtype), index.width))
        shader.line(f"{buffer}[{index // index.width}] = {value};")
    elif index.stride:
        bits = [_bits(f"{value}.{lane}", dtype) for lane in "xyzw"]
        halves = f"vec2({bits[0]} | ({bits[1]} << 16u), {bits[2]} | ({bits[3]} << 16u))"
        quarters = " | ".join(f"({byte} << {8 * place}u)" for place, byte in enumerate(bits))
        declare(shader, buffer, binding, "vec2u" if dtype.itemsize == 2 else "u32")
        shader.line(f"{buffer}[{index // 4}] = {halves if dtype.itemsize == 2 else quarters};")
    else:  # Other threads write the rest of this word.
        declare(shader, buffer, binding, "atomic<u32>")
        word, shift = f"&{buffer}[{index // (4 // dtype.itemsize)}]", _shift(index, dtype)
        shader.line(f"atomicAnd({word}, ~({256**dtype.itemsize - 1}u << {shift}));")
        shader.line(f"atomicOr({word}, {_bits(value, dtype)} << {shift});")


def _bits(value: str, dtype: DType) -> str:
    encoded = {
        F16: f"pack2x16float(vec2({value}, 0.0))",
        BF16: f"(bitcast<u32>({value}) >> 16u)",
        BOOL: f"u32({value})",
    }
    return encoded.get(dtype, value)
