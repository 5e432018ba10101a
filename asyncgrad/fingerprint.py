"""Sum up everything that a call can read, so that `jit` knows when it need not trace again.

What is not understood here is taken to be able to change, which costs time and never a right answer.
"""

import abc
import builtins
import dis
import functools
import sys
import typing
from collections import OrderedDict, namedtuple
from collections.abc import Callable, Iterable
from struct import pack
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from asyncgrad.device import Device
from asyncgrad.ir import ops, views
from asyncgrad.ir.node import Node, Op
from asyncgrad.tensor import Tensor

MAX_VALUES = 20_000  # Past this, tracing is quicker than looking.
MAX_ARRAY = 64 << 10

SCALARS = frozenset((type(None), bool, int, str, bytes, type(...), type(NotImplemented)))
FIELD = type(vars(namedtuple("Pair", "first"))["first"])
CONSTANTS = (np.dtype, Device, FIELD)
PLAIN_BASES = (object, tuple, list, dict, OrderedDict, SimpleNamespace, abc.ABC, typing.Generic)
PURE_MODULES = ("builtins", "math", "_operator", "_functools", "itertools", "ml_dtypes", "numpy")
# How the names begin of those functions in them that reach outside.
IMPURE = (
    "__import__", "__lazy_import__", "breakpoint", "datetime", "eval", "exec", "fromfile", "fromregex",
    "genfromtxt", "geterr", "globals", "hash", "id", "input", "load", "memmap", "open", "print", "save",
    "seterr",
)  # fmt: skip
# What Python, dataclasses and named tuples put in a class for their own use.
BOOKKEEPING = frozenset((
    "__annotate_func__", "__annotations__", "__annotations_cache__", "__classdictcell__",
    "__dataclass_fields__", "__dataclass_params__", "__dict__", "__doc__", "__firstlineno__",
    "__getnewargs__", "__module__", "__orig_bases__", "__parameters__", "__replace__", "__repr__",
    "__static_attributes__", "__type_params__", "__weakref__",
    "_abc_impl", "_asdict", "_make", "_replace",
))  # fmt: skip
MISSING = "\0missing"


class Fingerprint:
    """If it is `complete`, calls with equal `tokens` build the same graph from their `tensors`."""

    def __init__(self) -> None:
        self.tokens: list[Any] = []
        self.tensors: list[Tensor] = []
        self.complete = True
        self._seen: dict[int, tuple[int, object]] = {}  # Holds each object, so that its id is not reused.

    def add(self, root: object) -> None:
        tokens, seen, pending = self.tokens, self._seen, [root]
        while pending:
            value = pending.pop()
            tokens.append(kind := type(value))
            if kind in SCALARS:
                tokens.append(value)
            elif kind is float:  # By its bits: -0.0 equals 0.0, and NaN equals nothing.
                tokens.append(pack("d", value))
            elif id(value) in seen:
                tokens.append(seen[id(value)][0])
            else:
                seen[id(value)] = -1 - len(seen), value
                parts = list(self._parts(value))
                tokens.append(len(parts))
                pending += parts
                if len(tokens) + len(pending) > 2 * MAX_VALUES:
                    self.complete = False
                    return

    def _parts(self, value: Any) -> Iterable[object]:
        """Note what a value is in itself, and give the values that it leads to."""
        if isinstance(value, Tensor):
            node = value.node
            self.tensors.append(value)
            version = getattr(value, "version", 0)  # A weight's. Layers keep what they derive from one.
            self.tokens.append((node if is_inlined(node) else (node.shape, node.dtype, node.device), version))
            return () if _is_ours(type(value).__module__) else self._instance(value)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, CONSTANTS) or type(value) is object:
            self.tokens.append(value)
            return ()
        kind: type = type(value)
        if attributes := WRAPPERS.get(kind):
            return attributes(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, np.generic) or type(value) is np.ndarray:
            if value.nbytes > MAX_ARRAY or value.dtype.hasobject:
                return self._unknown()
            return value.dtype, *value.shape, value.tobytes()
        if _is_plain(kind):
            return self._instance(value)
        if not callable(value) or not _is_pure(value):
            return self._unknown()
        self.tokens.append(value)
        return ()

    def _instance(self, value: Any) -> Iterable[object]:
        parts = [] if type(value) in PLAIN_BASES else [type(value)]
        if isinstance(value, tuple | list | dict):
            if len(value) > MAX_VALUES:
                return self._unknown()
            parts += [*value, *value.values()] if isinstance(value, dict) else value
        elif not hasattr(value, "__dict__"):
            return self._unknown()
        attributes = getattr(value, "__dict__", {}) if type(value).__dictoffset__ else {}
        self.tokens.append(tuple(attributes))
        return [*parts, *attributes.values()]

    def _class(self, cls: type) -> Iterable[object]:
        self.tokens.append(cls)
        if cls in PLAIN_BASES or _is_ours(cls.__module__) or _is_pure(cls):
            return ()
        if not _is_plain(cls) or type(cls) not in (type, abc.ABCMeta):
            return self._unknown()
        names = tuple([name for name in vars(cls) if name not in BOOKKEEPING])
        self.tokens.append(names)
        return *cls.__bases__, *[vars(cls)[name] for name in names]

    def _function(self, function: FunctionType) -> Iterable[object]:
        module = function.__globals__.get("__name__", "")
        self.tokens.append(function.__code__)
        if module.startswith("namedtuple_") or _is_pure(function):
            return ()
        parts: list[object] = [function.__defaults__, function.__kwdefaults__, vars(function) or None]
        parts += map(_contents, function.__closure__ or ())
        if _is_ours(module):
            return parts
        paths = _global_paths(function.__code__)
        if paths is None or _is_standard(module):
            return *self._unknown(), *parts
        for name, *attributes in paths:
            value = function.__globals__.get(name, vars(builtins).get(name, MISSING))
            while isinstance(value, ModuleType) and attributes:
                value = getattr(value, attributes.pop(0), MISSING)
            parts.append(value)
        return parts

    def _unknown(self) -> tuple[()]:
        self.complete = False
        return ()


# For types that keep what they hold outside a __dict__.
WRAPPERS: dict[type, Callable[[Any], Iterable[object]]] = {
    tuple: iter,
    set: iter,
    frozenset: iter,
    range: lambda value: (value.start, value.stop, value.step),
    slice: lambda value: (value.start, value.stop, value.step),
    MethodType: lambda value: (value.__func__, value.__self__),
    staticmethod: lambda value: (value.__func__,),
    classmethod: lambda value: (value.__func__,),
    property: lambda value: (value.fget, value.fset),
    functools.partial: lambda value: (value.func, value.args, value.keywords),
}


def is_inlined(node: Node) -> bool:
    """Whether a tensor's own graph belongs in a trace, since its values are best not held in one buffer."""
    packed = views.layout(node)[0].op is Op.DEQUANTIZE if node.srcs else False
    return packed or (bool(node.srcs) and node.nbytes > ops.SMALLEST_BINDING)


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _is_ours(module: str) -> bool:
    return module.startswith("asyncgrad.")


def _is_standard(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names


def _is_pure(function: Any) -> bool:
    """Whether a library's function or class gives results that depend on its arguments alone."""
    module, name = getattr(function, "__module__", ""), getattr(function, "__name__", "")
    if module not in PURE_MODULES or name.startswith(IMPURE):
        return False
    return vars(sys.modules[module]).get(name) is function  # Not a method or a wrapper of that name.


@functools.lru_cache(maxsize=1024)
def _is_plain(cls: type) -> bool:
    """Whether a class is ordinary Python, so that its instances show all that they hold."""
    return all(
        base in PLAIN_BASES or not (_is_standard(base.__module__) or base.__module__.startswith("numpy"))
        for base in cls.__mro__
    )


@functools.lru_cache(maxsize=1024)
def _global_paths(code: CodeType) -> list[list[str]] | None:
    """Each global that code reads, with the attributes it then takes. None if it reaches them otherwise."""
    paths: list[list[str]] = []
    path: list[str] = []
    for instruction in dis.get_instructions(code):
        name, argument = instruction.opname, instruction.argval
        if name in ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"):
            paths.append(path := [argument])
        elif name == "LOAD_ATTR" and argument not in ("__globals__", "__self__"):
            path.append(argument)
        elif name in ("LOAD_ATTR", "IMPORT_NAME"):
            return None
        elif name != "EXTENDED_ARG":
            path = []
    for inner in [_global_paths(constant) for constant in code.co_consts if isinstance(constant, CodeType)]:
        if inner is None:
            return None
        paths += inner
    return [list(path) for path in dict.fromkeys(map(tuple, paths))]
