"""Elementwise operations in WGSL. Every float is an f32 here, and every narrow integer a u32."""

from math import isfinite

import numpy as np

from asyncgrad.backends.webgpu.wgsl.shader import Shader
from asyncgrad.ir.dtypes import BF16, BOOL, F16, FLOATS, I32, U8, DType
from asyncgrad.ir.formulas import ERFC, ERFC_SLOPE

# {T} is the operands' type, and {U} the unsigned type of that width.
EXPRESSIONS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "negative": "{T}() - {0}",
    "f32 negative": "-{0}",
    "absolute": "abs({0})",
    "maximum": "max({0}, {1})",
    "minimum": "min({0}, {1})",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "f32 not_equal": "!({0} == {1})",
    "less": "({0}) < ({1})",
    "less_equal": "{0} <= {1}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "bool bitwise_xor": "{0} != {1}",
    "invert": "~{0}",
    "bool invert": "!{0}",
    "left_shift": "select({0} << {U}({1}), {T}(), {U}({1}) > {U}(31))",
    "u32 right_shift": "select({0} >> {1}, {T}(), {1} > {U}(31))",
    "i32 right_shift": "{0} >> min({U}({1}), {U}(31))",
    "u32 floor_divide": "select({0} / {1}, {T}(), {1} == {T}())",
    "u32 remainder": "{0} % {1}",
    "where": "select({2}, {1}, {0})",
    "f32 floor": "floor({0})",
    "f32 ceil": "ceil({0})",
    "f32 trunc": "trunc({0})",
    "f32 rint": "round({0})",
    "exp": "exp({0})",
    "log": "log({0})",
    "sqrt": "sqrt({0})",
    "rsqrt": "inverseSqrt({0})",
}

_erfc = "".join(f"t * ({coefficient / 2} + " for coefficient in ERFC) + "0.0" + ")" * len(ERFC)
_integer_power = (
    "var r = {T}(1); var x = a;"
    " for (var n = b; n > 0; n /= 2) {{ if (n % 2 == 1) {{ r *= x; }} x *= x; }} return r;"
)
# Scalar functions of a, or of a and b, where WGSL's own are missing or are loose at the edges.
FUNCTIONS = {
    "f32_isnan": "return (bitcast<u32>(a) & 0x7fffffffu) > 0x7f800000u;",
    "f32_sort_key": "let size = bitcast<i32>(a) & 0x7fffffff;"
    " return select(select(size, -size, bitcast<i32>(a) < 0), 0x7fffffff, f32_isnan(a));",
    "f32_maximum": "return select(b, a, a > b || f32_isnan(a));",
    "f32_minimum": "return select(b, a, (a < b) || f32_isnan(a));",
    "f32_tanh": "let s = a * a; let e = exp(-2.0 * abs(a));"
    " let near = a + a * s * (-0.33333333 + s * (0.13333333 + s * (-0.053968254 + s * 0.021869488)));"
    " return select(select(1.0, -1.0, a < 0.0) * (1.0 - e) / (1.0 + e), near, s < 0.04);",
    "f32_gelu": f"let x = min(abs(a), 10.0); let t = 1.0 / (1.0 + x * {ERFC_SLOPE * 0.5**0.5});"
    f" return select(a, 0.0, a < 0.0) - x * exp(-0.5 * x * x) * {_erfc};",
    # The sine of a plus b quarter turns. WGSL's is only accurate within one turn; rotary angles go further.
    "f32_wave": "let k = round(a * 0.63661977); let turn = (i32(k) + i32(b)) & 3;"
    " let r = fma(k, 1.7151245e-15, fma(k, 4.371139e-8, fma(k, -1.5707964, a))); let s = r * r;"
    " let odd = r + r * s * (-0.16666667 + s * (8.333333e-3 + s * (-1.984127e-4 + s * 2.7557e-6)));"
    " let even = 1.0 + s * (-0.5 + s * (0.041666667 + s * (-1.3888889e-3 + s * 2.45e-5)));"
    " let near = select(odd, even, (turn & 1) == 1) * select(1.0, -1.0, turn > 1);"
    " return select(select(sin(a), cos(a), b > 0.0), near, abs(a) < 4e6);",
    "f32_sin": "return f32_wave(a, 0.0);",
    "f32_cos": "return f32_wave(a, 1.0);",
    # Compilers turn exp2(b * log2(x)) into their own pow, which may give 0 for 0 ** -1.
    "f32_power": "var nan = 0x7fc00000u; var inf = 0x7f800000u; if (b == 0.0 || a == 1.0) {{ return 1.0; }}"
    " if (f32_isnan(a) || f32_isnan(b)) {{ return bitcast<f32>(nan); }}"
    " var size = select(exp2(b * log2(abs(a))), 1.0, a == -1.0);"
    " if (a == 0.0) {{ size = bitcast<f32>(select(inf, 0u, b > 0.0)); }}"
    " if ((a < 0.0) && a >= -3.4028234e38 && b != floor(b)) {{ return bitcast<f32>(nan); }}"
    " return select(size, -size, (bitcast<i32>(a) < 0) && fract(b * 0.5) == 0.5);",
    "i32_power": _integer_power,
    "u32_power": _integer_power,
    # C's fmod, by long division of the mantissas. WGSL's % rounds, and can be off by a whole divisor.
    "f32_fmod": "var nan = 0x7fc00000u;"
    " let x = bitcast<u32>(a) & 0x7fffffffu; let y = bitcast<u32>(b) & 0x7fffffffu;"
    " if (x >= 0x7f800000u || y > 0x7f800000u || y < 0x800000u) {{ return bitcast<f32>(nan); }}"
    " if (x < y) {{ return a; }}"
    " let m = (y & 0x7fffffu) | 0x800000u; var r = ((x & 0x7fffffu) | 0x800000u) % m;"
    " for (var n = (x >> 23u) - (y >> 23u); n > 0u; n -= min(n, 8u)) {{ r = (r << min(n, 8u)) % m; }}"
    " return f32(r) * 1.1920929e-7 * bitcast<f32>((y & 0x7f800000u) | (bitcast<u32>(a) & 0x80000000u));",
    "f32_remainder": "let r = f32_fmod(a, b);"
    " if (r == 0.0) {{ return bitcast<f32>(bitcast<u32>(b) & 0x80000000u); }}"
    " return select(r, r + b, (r < 0.0) != (b < 0.0));",
    "f32_floor_divide": "if (b == 0.0) {{ return a / b; }} let r = f32_fmod(a, b);"
    " return round((a - r) / b) - f32(r != 0.0 && (r < 0.0) != (b < 0.0));",
    "i32_floor_divide": "let q = a / b; return select(q - i32(q * b != a && (a < 0) != (b < 0)), 0, b == 0);",
    "i32_remainder": "return select(a - i32_floor_divide(a, b) * b, 0, b == 0);",
    # Rounding to the nearest even value is done by hand, since WGSL lets a conversion round either way.
    "f32_to_bfloat16": "let w = bitcast<u32>(a);"
    " let nearest = (w + 0x7fffu + ((w >> 16u) & 1u)) & 0xffff0000u;"
    " return bitcast<f32>(select(nearest, 0x7fc00000u, f32_isnan(a)));",
    "f32_to_float16": "let w = bitcast<u32>(a); if (f32_isnan(a)) {{ return a; }}"
    " if (abs(a) >= 65520.0) {{ return bitcast<f32>((w & 0x80000000u) | 0x7f800000u); }}"
    " if (abs(a) < 6.1035156e-5) {{ return round(a * 16777216.0) * 5.9604645e-8; }}"
    " return bitcast<f32>((w + 0xfffu + ((w >> 13u) & 1u)) & 0xffffe000u);",
}


def scalar_type(dtype: DType) -> str:
    return "f32" if dtype in FLOATS else "bool" if dtype == BOOL else "i32" if dtype == I32 else "u32"


def widened(kind: str, width: int) -> str:
    return kind if width == 1 else f"vec{width}<{kind}>"


def constant(shader: Shader, value: float | np.generic, dtype: DType) -> str:
    """Always through a name: WGSL rejects arithmetic on literals that overflows or divides by zero."""
    if dtype in FLOATS and not isfinite(float(value)):
        return shader.let(f"bitcast<f32>({shader.let(f'{np.float32(value).view(np.uint32):#x}u')})")
    if dtype in FLOATS:
        return shader.let(f"{np.float32(value)!s}f")
    return shader.let(str(bool(value)).lower() if dtype == BOOL else f"{scalar_type(dtype)}({int(value)})")


def apply(shader: Shader, name: str, dtype: DType, width: int, *operands: str) -> str:
    """The text of an operation on operands of one dtype."""
    kind = scalar_type(dtype)
    if (function := f"{kind}_{name}") in FUNCTIONS:
        _declare(shader, function, len(operands))
        if width == 1:
            return f"{function}({', '.join(operands)})"
        lanes = (", ".join(f"{operand}.{lane}" for operand in operands) for lane in "xyzw")
        return f"vec4({', '.join(f'{function}({lane})' for lane in lanes)})"
    if name == "isnan":
        return f"{widened('bool', width)}()"
    template = EXPRESSIONS.get(f"{kind} {name}") or EXPRESSIONS[name]
    return template.format(*operands, T=widened(kind, width), U=widened("u32", width))


def _declare(shader: Shader, function: str, operands: int) -> None:
    kind, body = function[:3], FUNCTIONS[function].format(T=function[:3])
    for other in FUNCTIONS:
        if (call := body.partition(f"{other}(")[2]) and other not in shader.declarations:
            _declare(shader, other, call.partition(")")[0].count(",") + 1)
    parameters = ", ".join(f"{name}: {kind}" for name in "ab"[:operands])
    result = {"f32_isnan": "bool", "f32_sort_key": "i32"}.get(function, kind)
    shader.declarations[function] = f"fn {function}({parameters}) -> {result} {{ {body} }}"


def cast(value: str, old: DType, new: DType, width: int) -> str:
    if old in FLOATS and new == U8:
        value = f"{widened('i32', width)}({value})"  # So that it wraps.
    elif old in FLOATS and new == BOOL:
        return f"!({value} == {widened('f32', width)}())"
    return f"{widened(scalar_type(new), width)}({value})"


def narrowed(shader: Shader, value: str, dtype: DType, width: int) -> str:
    """The nearest value that a dtype of under 32 bits can hold."""
    if dtype in (F16, BF16):
        return shader.let(apply(shader, f"to_{dtype.name}", dtype, width, value))
    return shader.let(f"{value} & {widened('u32', width)}(255)") if dtype == U8 else value


def dequantized(shader: Shader, word: str, first: int, bits: int, scale: str) -> str:
    """The code from bit `first` of a word, less half its range, times an f16 scale.

    In a mantissa a code is a float already, with no slow conversion, and neighbours can share a shift.
    From the mantissa's bit 8 up, the offset times the scale fits an f32, so a fused fma is exact.
    """
    lowest = 8 + (first - 8) % (15 // bits * bits)  # The bit of the mantissa where the code will start.
    if lowest != first:
        word = shader.let(f"{word} {'<<' if lowest > first else '>>'} {abs(lowest - first)}u")
    mask, power = (2**bits - 1) << lowest, 23 - lowest
    value = f"bitcast<f32>(({word} & {mask:#x}u) | {(127 + power) << 23:#x}u)"  # 2 ** power + the code.
    return f"fma({value}, {scale}, {shader.let(f'{scale} * -{2**power + 2 ** (bits - 1)}.0')})"
