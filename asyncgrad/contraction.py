"""`einsum`, as a chain of batched matrix products."""

import re
from collections.abc import Sequence
from math import prod

from asyncgrad.errors import InputError, ShapeError
from asyncgrad.tensor import Operand, Tensor

TERM = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"


def einsum(subscripts: str, *operands: Operand) -> Tensor:
    """As in NumPy. Operands are multiplied from left to right, so their order sets the cost."""
    tensors = list(map(Tensor, operands))
    terms, output = _parsed(subscripts, tensors)
    sizes: dict[str, int] = {}
    for x, term in zip(tensors, terms, strict=True):
        for label, size in zip(term, x.shape, strict=True):
            if sizes.get(label, 1) == 1:
                sizes[label] = size
            elif size not in (1, sizes[label]):
                raise _misfit(subscripts, tensors)

    def grouped(x: Tensor, labels: str, *groups: str) -> Tensor:
        """One axis for each group of labels, after summing over those that are in none."""
        kept = "".join(groups)
        x = x.broadcast_to([sizes[label] for label in labels])
        while twice := next((label for label in labels if labels.count(label) > 1), ""):
            x = x.diagonal(0, labels.index(twice), labels.rindex(twice))
            labels = "".join(labels.replace(twice, "", 1).rsplit(twice, 1)) + twice
        x = x.transpose([labels.index(label) for label in kept + _without(labels, kept)])
        if x.ndim > len(kept):
            x = x.sum(range(len(kept), x.ndim), dtype=x.dtype)
        return x.reshape([prod(sizes[label] for label in group) for group in groups])

    result, labels = tensors[0], terms[0]
    for place, (x, term) in enumerate(zip(tensors[1:], terms[1:], strict=True), 2):
        needed = output + "".join(terms[place:])
        shared = _among(labels, term)
        batch, inner = _among(shared, needed), _without(shared, needed)
        rows, columns = (_without(_among(side, needed), shared) for side in (labels, term))
        outer = [batch] if batch else []  # An axis of 1 would get in front of rows that vary.
        left, right = grouped(result, labels, *outer, rows, inner), grouped(x, term, *outer, inner, columns)
        labels = batch + rows + columns
        result = (left @ right if inner else left * right).reshape([sizes[label] for label in labels])
    return grouped(result, labels, *output)


def _parsed(subscripts: str, tensors: Sequence[Tensor]) -> tuple[list[str], str]:
    """A label for each axis of each operand, and of the result. Those of an ellipsis are not letters."""
    text = subscripts.replace(" ", "") if isinstance(subscripts, str) else "?"
    if not re.fullmatch(f"{TERM}(,{TERM})*(->{TERM})?", text):
        raise InputError(f"{subscripts!r} is not an einsum such as 'bij,bjk->bik'")
    inputs, arrow, output = text.partition("->")
    terms = inputs.split(",")
    if len(terms) != len(tensors):
        raise _misfit(subscripts, tensors)
    spare = [x.ndim - len(term.replace("...", "")) for x, term in zip(tensors, terms, strict=True)]
    dots = "".join(chr(0x100 + place) for place in range(max(spare)))
    terms = [term.replace("...", dots[len(dots) - n :]) for term, n in zip(terms, spare, strict=True)]
    if list(map(len, terms)) != [x.ndim for x in tensors]:
        raise _misfit(subscripts, tensors)
    once = sorted(label for label in inputs if label.isalpha() and inputs.count(label) == 1)
    output = output.replace("...", dots) if arrow else dots + "".join(once)
    if _among(output, "".join(terms)) != output:
        raise InputError(
            f"each label of the result must appear once, and in an operand, unlike in {subscripts!r}"
        )
    return terms, output


def _among(labels: str, others: str) -> str:
    return "".join(label for label in dict.fromkeys(labels) if label in others)


def _without(labels: str, others: str) -> str:
    return "".join(label for label in labels if label not in others)


def _misfit(subscripts: str, tensors: Sequence[Tensor]) -> ShapeError:
    return ShapeError(f"{subscripts!r} does not fit the shapes {[x.shape for x in tensors]}")
