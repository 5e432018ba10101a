"""Index arithmetic that knows its bounds, so that most divisions vanish and vector loads can be proved."""

from dataclasses import dataclass
from math import gcd

type Term = tuple[str, int, int]  # A u32 expression from 0 to a largest value, and its factor.

LANE_NAME = "lane"


class Scattered(Exception):
    """The four lanes of a vector do not lie side by side."""


@dataclass(frozen=True)
class Index:
    """A sum of terms and a constant, whose value is never negative."""

    terms: tuple[Term, ...] = ()
    constant: int = 0

    @staticmethod
    def of(text: str, count: int) -> "Index":
        """An expression that lies in range(count)."""
        return Index(((text, count - 1, 1),)) if count > 1 else Index()

    def __add__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return Index(self.terms, self.constant + other)
        factors: dict[tuple[str, int], int] = {}
        for text, largest, factor in (*self.terms, *other.terms):
            factors[text, largest] = factors.get((text, largest), 0) + factor
        terms = sorted(
            [(*key, factor) for key, factor in factors.items() if factor], key=lambda term: -term[2]
        )
        return Index(tuple(terms), self.constant + other.constant)

    def __mul__(self, by: int) -> "Index":
        terms = tuple([(text, largest, factor * by) for text, largest, factor in self.terms if by])
        return Index(terms, self.constant * by)

    def __floordiv__(self, by: int) -> "Index":
        return self._divide(by)[0]

    def __mod__(self, by: int) -> "Index":
        return self._divide(by)[1]

    @property
    def largest(self) -> int:
        return self.constant + sum(largest * factor for _, largest, factor in self.terms if factor > 0)

    @property
    def stride(self) -> int:
        """The distance between the lanes of a vector: 0 for a scalar."""
        return next((factor for text, _, factor in self.terms if text == LANE_NAME), 0)

    @property
    def width(self) -> int:
        return 4 if self.stride else 1

    def lane(self, number: int) -> "Index":
        return self + LANE * -self.stride + self.stride * number

    def _split(self, by: int) -> tuple["Index", "Index"]:
        """(whole, rest), where self is whole * by + rest."""
        whole = tuple(
            [(text, largest, factor // by) for text, largest, factor in self.terms if not factor % by]
        )
        rest = tuple([term for term in self.terms if term[2] % by])
        return Index(whole, self.constant // by), Index(rest, self.constant % by)

    def _divide(self, by: int) -> tuple["Index", "Index"]:
        if by == 1:
            return self, Index()
        whole, rest = self._split(by)
        if any(factor < 0 for _, _, factor in rest.terms):
            whole, rest = Index(), self
        elif rest.largest < by:
            return whole, rest
        else:
            # A low part that cannot carry stays outside the division: (4 * a + lane) % 8 is a % 2 * 4 + lane.
            for common in sorted({gcd(factor, by) for _, _, factor in rest.terms} - {1}, reverse=True):
                high, low = rest._split(common)
                if low.largest < common:
                    quotient, remainder = high._divide(by // common)
                    return whole + quotient, remainder * common + low
        quotient = Index.of(f"({rest.operand} / {by}u)", rest.largest // by + 1)
        return whole + quotient, Index.of(f"({rest.operand} % {by}u)", by)

    @property
    def operand(self) -> str:
        """The text, safe to put beside any operator."""
        simple = not self.terms or (len(self.terms) == 1 and self.terms[0][2] == 1 and not self.constant)
        return str(self) if simple else f"({self})"

    def __str__(self) -> str:
        if self.stride:
            raise Scattered
        parts = [
            (factor, text if abs(factor) == 1 else f"{text} * {abs(factor)}u")
            for text, _, factor in self.terms
        ]
        parts += [(self.constant, f"{abs(self.constant)}u")] if self.constant else []
        added = " + ".join([text for sign, text in parts if sign > 0]) or "0u"
        return " - ".join([added, *[text for sign, text in parts if sign < 0]])


LANE = Index.of(LANE_NAME, 4)


def vector(start: Index, width: int) -> Index:
    """The `start`-th run of `width` elements, where `width` is 1 or 4."""
    return start * 4 + LANE if width == 4 else start
