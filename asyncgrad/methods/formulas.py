"""Activations and other functions that take several steps. Each computes in f32, and rounds once."""

from math import log, pi, sqrt
from typing import Self

from asyncgrad.errors import InputError
from asyncgrad.ir import ops
from asyncgrad.ir.formulas import ERFC, ERFC_SLOPE
from asyncgrad.methods.arithmetic import Arithmetic


class Formulas(Arithmetic):
    __slots__ = ()

    def _polynomial(self, *coefficients: float) -> Self:
        """Lowest power first."""
        total = self * coefficients[-1]
        for coefficient in coefficients[-2:0:-1]:
            total = (total + coefficient) * self
        return total + coefficients[0]

    def log2(self) -> Self:
        return self._rounded(self._widened().log() / log(2))

    def log10(self) -> Self:
        return self._rounded(self._widened().log() / log(10))

    def log1p(self) -> Self:
        x = self._widened()
        z = x / (2 + x)  # Near 0, 1 + x loses the digits of x, so use the series of 2 atanh(z).
        near = z * (z * z)._polynomial(2, 2 / 3, 2 / 5, 2 / 7, 2 / 9)
        return self._rounded((x.abs() < 0.4)._select(near, (1 + x).log()))

    def expm1(self) -> Self:
        x = self._widened()
        half = (x / 2).tanh()
        return self._rounded((x.abs() < 0.5)._select(2 * half / (1 - half), x.exp() - 1))

    def tan(self) -> Self:
        x = self._widened()
        return self._rounded(x.sin() / x.cos())

    def erf(self) -> Self:
        x = self._widened()
        square, t = x * x, 1 / (1 + ERFC_SLOPE * x.abs())
        near = x * (2 / sqrt(pi)) * square._polynomial(1, -1 / 3, 1 / 10, -1 / 42, 1 / 216)
        far = (1 - t * t._polynomial(*ERFC) * (-square).exp()) * x.sign()
        return self._rounded((square < 0.16)._select(near, far))

    def relu(self) -> Self:
        return self.maximum(0)

    def relu6(self) -> Self:
        return self.clip(0, 6)

    def leaky_relu(self, negative_slope: float = 0.01) -> Self:
        x = self._widened()
        return self._rounded((x < 0)._select(x * negative_slope, x))

    def elu(self, alpha: float = 1.0) -> Self:
        x = self._widened()
        return self._rounded((x < 0)._select(x.expm1() * alpha, x))

    def sigmoid(self) -> Self:
        return self._rounded(1 / (1 + (-self._widened()).exp()))

    def silu(self) -> Self:
        x = self._widened()
        return self._rounded(x / (1 + (-x).exp()))

    def gelu(self, approximate: str = "none") -> Self:
        if approximate == "none":
            return self._new(ops.elementwise("gelu", self.node))
        if approximate != "tanh":
            raise InputError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
        x = self._widened()  # (1 + tanh(y)) / 2 is sigmoid(2y).
        return self._rounded(x * (x * (1.5957691216 + 0.0713548163 * x * x)).sigmoid())

    def softplus(self) -> Self:
        x = self._widened()
        return self._rounded(x.relu() + (-x.abs()).exp().log1p())

    def mish(self) -> Self:
        x = self._widened()
        return self._rounded(x * x.softplus().tanh())

    def hardsigmoid(self) -> Self:
        return self._rounded((self._widened() + 3).relu6() / 6)

    def hardswish(self) -> Self:
        x = self._widened()
        return self._rounded(x * x.hardsigmoid())
