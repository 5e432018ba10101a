"""A tree of layers whose weights are loaded strictly by name."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from typing import Any, Self

from asyncgrad.errors import CheckpointError
from asyncgrad.ir.dtypes import F32, Array
from asyncgrad.ir.node import Node, Op, current_layer
from asyncgrad.tensor import Tensor

_versions = count(1)


class Parameter(Tensor):
    """A weight. Other tensors that a module holds are its own constants, and are not loaded."""

    __slots__ = ("version",)
    version: int  # New at each assignment, so that whatever was derived from the weight is made again.

    @classmethod
    def of(cls, node: Node) -> Self:
        weight = super().of(node)
        weight.version = next(_versions)
        return weight

    def _assign(self, node: Node) -> None:
        super()._assign(node)
        self.version = next(_versions)


def parameter(*shape: int) -> Tensor:
    """Declare a weight, which has no values until the module is loaded."""
    return Parameter.of(Node(Op.BUFFER, (), "a layer was used before its weights were loaded", shape, F32))


class Module:
    """Set layers, lists or dicts of them, and parameters as attributes, and write `forward`.

    Keyword arguments become attributes, so a bare Module can stand for a level of names in a checkpoint.
    """

    path = ""  # For the profiler. It is set when the module is loaded.
    ignored: tuple[str, ...] = ()  # What PyTorch saves for this layer, but only training uses.

    def __init__(self, /, **children: Any) -> None:
        vars(self).update(children)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        token = current_layer.set(self.path)
        try:
            result: Tensor = self.forward(*args, **kwargs)
            return result
        finally:
            current_layer.reset(token)

    def __getattr__(self, name: str) -> Any:  # Tells type checkers that attributes are free-form.
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def named_parameters(self, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
        return ((name, weight) for name, weight, _ in self.weights(prefix))

    def weights(self, prefix: str = "") -> Iterator[tuple[str, Tensor, "Module"]]:
        """Each parameter with its full name and the module that holds it."""
        self.path = prefix.removesuffix(".")
        children = list(vars(self).items())[::-1]
        while children:
            name, child = children.pop()
            if isinstance(child, Parameter):
                yield prefix + name, child, self
            elif isinstance(child, Module):
                yield from child.weights(f"{prefix}{name}.")
            elif isinstance(child, list | tuple | dict):
                items = child.items() if isinstance(child, dict) else enumerate(child)
                children += [(f"{name}.{key}", item) for key, item in items][::-1]

    def stored(self, parameter: Tensor, values: Tensor, dtype: str | None) -> Tensor:
        """The form in which this layer keeps the values for one of its parameters."""
        return values

    def derived(self) -> Iterable[Tensor]:
        """Tensors that this layer makes from its parameters alone, which a task computes at load."""
        return ()

    def load_state_dict(self, weights: Mapping[str, Tensor | Array]) -> None:
        """Give every parameter its values. A missing, unexpected or misshapen one raises first."""
        wanted = list(self.weights())
        check_shapes(
            {name: weight.shape for name, weight, _ in wanted},
            {name: weights[name].shape for name in weights},
        )
        ignored = {f"{owner.path}.{name}".lstrip(".") for _, _, owner in wanted for name in owner.ignored}
        if unexpected := sorted(weights.keys() - {name for name, _, _ in wanted} - ignored):
            raise CheckpointError(f"{type(self).__name__} has no parameter for {_listed(unexpected)}")
        for name, weight, owner in wanted:
            weight._assign(owner.stored(weight, Tensor(weights[name]), None).node)


def check_shapes(
    wanted: Mapping[str, tuple[int, ...]], found: Mapping[str, tuple[int, ...]], origin: str = "the weights"
) -> None:
    if missing := [name for name in wanted if name not in found]:
        raise CheckpointError(
            f"{_listed(missing)} cannot be found in {origin}; were they saved from this architecture?"
        )
    for name, shape in wanted.items():
        if found[name] != shape:
            raise CheckpointError(
                f"{name!r} has shape {found[name]} in {origin}, but the model needs {shape}"
            )


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
