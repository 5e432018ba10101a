"""`jit`: run a function's kernels in one submit, and skip the function if nothing it reads changed."""

import copy
import dataclasses
import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Hashable
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from asyncgrad.device import Device
from asyncgrad.engine.recording import Holder, Recording, Structure, swapping
from asyncgrad.errors import InputError, InputTypeError
from asyncgrad.fingerprint import SCALARS, WRAPPERS, Fingerprint, is_inlined
from asyncgrad.ir.node import Node, Op
from asyncgrad.nn.module import Parameter
from asyncgrad.tensor import Tensor, assignments

MAX_FED = 1 << 20  # Copying a larger argument costs more than binding it.


class Trace(NamedTuple):
    """What a call does, in terms of places among its fingerprint's tensors."""

    recording: Recording
    device: Device
    named: bool  # Whether a tensor chose the device. If none did, it is the default one.
    leaves: list[int | Node]  # A node stands for itself.
    state: list[int]  # The tensors that it assigns to.
    result: Any  # With a Slot for each tensor.


class Slot:
    """Stands for a tensor in a result. A recording has no output for an empty one."""

    def __init__(self, tensor: Tensor) -> None:
        self.empty = None if tensor.size else tensor.node


class Jit[R]:
    """What `jit` returns. Any task, thread or event loop may call it."""

    def __init__(self, fn: Callable[..., R], max_size: int) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.fn, self.max_size = fn, max_size
        self._traces: OrderedDict[Hashable, Trace] = OrderedDict()  # By fingerprint.
        self._recordings: OrderedDict[Hashable, Recording] = OrderedDict()  # By device and structure.
        self._constants: OrderedDict[Hashable, list[bytes | None]] = OrderedDict()  # None once it has varied.

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Coroutine[Any, Any, R]]:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, R]:
        if assignments.get() is not None:  # Inside another trace, which cannot await and records this too.
            return self.fn(*args, **kwargs)  # type: ignore[return-value]
        return self._call(args, kwargs)

    async def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> R:
        with swapping:
            seen, arguments = self._fingerprint(args, kwargs)
            key, lazy = tuple(seen.tokens), list[Tensor]()
            trace = self._traces.get(key) if seen.complete else None
            if trace and (trace.device.usable if trace.named else trace.device is Device.get()):
                self._traces.move_to_end(key)
            else:
                trace, repeatable = self._trace(args, kwargs, seen, arguments, lazy)
                after, _ = self._fingerprint(args, kwargs)  # A function that changes things must always run.
                same = (
                    list(map(id, after.tensors)) == list(map(id, seen.tensors)) and tuple(after.tokens) == key
                )
                if repeatable and seen.complete and same:
                    self._remember(self._traces, key, trace)
            # State is looked up at the replay, so that concurrent calls each build on the one before.
            leaves: list[Node | Holder] = [
                leaf if isinstance(leaf, Node) else seen.tensors[leaf] if leaf in trace.state
                else seen.tensors[leaf].node
                for leaf in trace.leaves
            ]  # fmt: skip
        outputs = iter(await trace.device.run(functools.partial(trace.recording.run, leaves)))
        for tensor in lazy:
            await tensor.realize()
        result: R = _mapped(trace.result, lambda slot: Tensor.of(slot.empty or next(outputs)))
        return result

    def _fingerprint(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Fingerprint, int]:
        """With how many of its tensors were reached through the arguments."""
        seen = Fingerprint()
        seen.add((args, kwargs or None))
        arguments = len(seen.tensors)
        seen.add(self.fn)
        return seen, arguments

    def _trace(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        seen: Fingerprint,
        arguments: int,
        lazy: list[Tensor],
    ) -> tuple[Trace, bool]:
        """Run the function. Also says whether the trace can stand for another call."""
        with _StandIns(seen.tensors) as stand_ins:
            outputs: list[Node] = []

            def slot(tensor: Tensor) -> Slot:
                outputs.extend([tensor.node] if tensor.size else [])
                return Slot(tensor)

            result = _mapped(self.fn(*args, **kwargs), slot)
            updates = stand_ins.updates()
            devices = {node.device for node in (*outputs, *updates, *updates.values())} - {None}
            if len(devices) > 1:
                raise InputError(f"one jit call runs on one device, but its results are on {devices}")
            places = stand_ins.places

            def is_fed(leaf: Node) -> bool:
                if leaf not in places:
                    return leaf.op is Op.HOST and leaf.nbytes <= MAX_FED
                weight = isinstance(seen.tensors[places[leaf]], Parameter)
                return places[leaf] < arguments and not weight and leaf.nbytes <= MAX_FED

            structure, leaves = Structure.of(outputs, updates, is_fed)
            if varying := self._varying(structure):
                structure, leaves = Structure.of(outputs, updates, is_fed, varying)
            repeatable = stand_ins.untouched() and all(
                leaf in places or leaf.op is not Op.COPY for leaf in leaves
            )
        lazy += stand_ins.others()
        named = [*devices] or [tensor.node.device for tensor in seen.tensors if tensor.node.device]
        device = named[0] if named else Device.get()
        recording = self._recordings.get((device, structure)) or Recording(structure, device)
        self._remember(self._recordings, (device, structure), recording)
        sources: list[int | Node] = [places.get(leaf, leaf) for leaf in leaves]
        trace = Trace(recording, device, bool(named), sources, [places[old] for old in updates], result)
        return trace, repeatable and not lazy

    def _varying(self, structure: Structure) -> set[int]:
        """Which constants have differed between calls. Left in the kernels, each value would compile anew."""
        outline, constants = structure.without_constants()
        pairs = zip(self._constants.get(outline, constants), constants, strict=True)
        steady = [old if old == new else None for old, new in pairs]
        self._remember(self._constants, outline, steady)
        return {place for place, constant in enumerate(steady) if constant is None}

    def _remember(self, cache: OrderedDict[Hashable, Any], key: Hashable, value: object) -> None:
        cache[key] = value
        cache.move_to_end(key)
        if len(cache) > self.max_size:
            cache.popitem(last=False)


WRAPPERS[Jit] = lambda value: (value.fn,)


def jit[R](fn: Callable[..., R], *, max_size: int = 16) -> Jit[R]:
    """`await jit(fn)(x)` gives what `fn(x)` would, computed, by replaying a recording of its kernels.

    Each distinct graph gets a recording, and the `max_size` used last are kept.
    """
    if not callable(fn):
        raise InputTypeError(f"jit needs a function or a module, not {type(fn).__name__}")
    if type(max_size) is not int or max_size < 1:
        raise InputError(f"max_size must be a positive integer, not {max_size!r}")
    return Jit(fn, max_size)


class _StandIns:
    """While a function runs, hides how each tensor was made, so that the graph suits any other like it.

    A stand-in is a lazy copy of the real node. So a tensor that the function stores away has true values.
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors = tensors
        self._assigned: list[tuple[Tensor, Node]] = []
        self._others: list[weakref.ref[Tensor]] = []
        self._originals = [tensor.node for tensor in tensors]
        self._nodes = [
            node if is_inlined(node) else Node(Op.COPY, (), node, node.shape, node.dtype, None, node.device)
            for node in self._originals
        ]
        self.places = {node: place for place, node in enumerate(self._nodes) if node.op is Op.COPY}

    def __enter__(self) -> "_StandIns":
        for place in self.places.values():
            self._tensors[place].node = self._nodes[place]
        self._token = assignments.set(self._assigned)
        return self

    def __exit__(self, *_: object) -> None:
        assignments.reset(self._token)
        state = self._state()
        ours = {id(self._tensors[place]) for place in state}
        self._others = [weakref.ref(tensor) for tensor, _ in self._assigned if id(tensor) not in ours]
        self._assigned = []
        for node, place in self.places.items():
            if place in state or self._tensors[place].node is node:
                self._tensors[place].node = self._originals[place]

    def updates(self) -> dict[Node, Node]:
        return {self._nodes[place]: self._tensors[place].node for place in self._state()}

    def untouched(self) -> bool:
        """Whether every tensor that changed did so in a way that a replay repeats."""
        state = self._state()
        return all(
            place in state or tensor.node is self._nodes[place] or not tensor.size
            for place, tensor in enumerate(self._tensors)
        )

    def others(self) -> list[Tensor]:
        """Assigned tensors that outlive the call but had no stand-in. They keep the lazy assignment."""
        return [tensor for ref in self._others if (tensor := ref()) is not None]

    def _state(self) -> list[int]:
        assigned = {id(tensor) for tensor, _ in self._assigned}
        return [place for place in self.places.values() if id(self._tensors[place]) in assigned]


def _mapped(value: Any, convert: Callable[[Any], object]) -> Any:
    """A function's result, with each Tensor or Slot in it converted."""
    if isinstance(value, Tensor | Slot):
        return convert(value)
    if type(value) in SCALARS or isinstance(value, float | np.generic | np.dtype):
        return value
    if isinstance(value, tuple | list):
        items = [_mapped(item, convert) for item in value]
        return getattr(type(value), "_make", type(value))(items)
    if isinstance(value, dict):
        mapping = copy.copy(value)
        mapping.update({name: _mapped(item, convert) for name, item in value.items()})
        return mapping
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, _mapped(getattr(value, field.name), convert))
        return record
    if isinstance(value, Coroutine):
        value.close()
        raise InputTypeError("jit needs an ordinary function, not an async one; read tensors outside it")
    raise InputTypeError(
        "a function under jit returns tensors and numbers, or tuples, lists, dicts or dataclasses of them, "
        f"not {type(value).__name__}"
    )
