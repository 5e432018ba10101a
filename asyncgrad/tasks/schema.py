"""Keep generated text within a JSON schema, through llguidance."""

import json
import threading
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from asyncgrad.errors import CheckpointError, InputError, InputTypeError, MissingExtraError
from asyncgrad.ir.dtypes import U32, Array
from asyncgrad.tasks.tokenizer import Tokenizer, check_text

MAX_CHARACTERS = 100_000
MAX_OBJECTS = 2000
# llguidance follows references by recursion, and a few thousand levels overflow the stack of the process.
MAX_REFERRING = 500
MAX_INTEGER = 2**53  # llguidance holds numbers as float64, and would write a neighbour of a larger one.
# Given free whitespace, a small model can write nothing else until its context ends.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class SchemaConstraint:
    """Each mask is made as its token arrives, so that a failure ends this request and no other."""

    def __init__(self, matcher: Any, vocab_size: int, end_tokens: list[int]) -> None:
        self._matcher, self._words, self._end_tokens = matcher, -(-vocab_size // 32), end_tokens
        self._mask = self._next_mask()

    def allowed(self) -> Array:
        return self._mask

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._mask = self._next_mask()

    def _next_mask(self) -> Array:
        mask = np.frombuffer(self._matcher.compute_bitmask(), U32)[: self._words].copy()
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("<state>")[0]
            reason = " ".join(reason.split())
            raise InputError(f"json_schema cannot be enforced ({reason:.300}); simplify that part of it")
        if not self._matcher.is_accepting():  # An end token may be ordinary text too, such as a newline.
            for token in self._end_tokens:
                mask[token // 32] &= ~U32.type(1 << token % 32)
        if not mask.any():
            raise InputError("this model has no token for what json_schema needs next; loosen the schema")
        return mask


class SchemaCompiler:
    """One for each model. Any number of threads may share it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: frozenset[int]) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._end_tokens = sorted(token for token in end_tokens if 0 <= token < vocab_size)
        self._vocabulary: Any = None
        self._lock = threading.Lock()

    def constraint(self, options: Mapping[str, Any]) -> SchemaConstraint | None:
        """What enforces the json_schema in a request's options, if there is one. This blocks."""
        if options.get("json_schema") is None:
            return None
        for name in ("stop", "ignore_eos"):
            if options.get(name):
                raise InputError(f"with json_schema, the text ends where the JSON does; leave out {name}")
        text, llguidance = _checked(options["json_schema"]), _llguidance()
        try:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(text, LAYOUT)
        except ValueError as error:
            raise InputError(f"json_schema cannot be read ({error}); simplify that part of it") from None
        matcher = llguidance.LLMatcher(self._indexed_vocabulary(), grammar, log_level=0)
        return SchemaConstraint(matcher, self._vocab_size, self._end_tokens)

    def _indexed_vocabulary(self) -> Any:
        if not self._end_tokens:
            raise CheckpointError(
                "json_schema needs an end token; set eos_token_id in generation_config.json"
            )
        with self._lock:
            if self._vocabulary is None:
                size = max(self._vocab_size, self._tokenizer.size)
                try:
                    self._vocabulary = _llguidance().LLTokenizer(
                        self._tokenizer.to_json(), size, self._end_tokens
                    )
                except ValueError as error:
                    raise CheckpointError(f"json_schema cannot use this model's tokenizer: {error}") from None
        return self._vocabulary


def _llguidance() -> ModuleType:
    try:
        import llguidance
    except ImportError as error:
        raise MissingExtraError("json_schema needs llguidance; run: pip install 'asyncgrad[json]'") from error
    return llguidance


def _checked(schema: object) -> str:
    """The schema as JSON, if it is within the limits."""
    if not isinstance(schema, Mapping):
        raise InputTypeError(
            f"json_schema must be a dict, such as json.loads() or a Pydantic model's model_json_schema() "
            f"gives, not {type(schema).__name__}"
        )
    text, schema = "", dict(schema)
    schema.pop("x-guidance", None)  # With these options, llguidance would write invalid JSON.
    try:
        # Piece by piece, so that a huge schema is refused at once.
        for piece in json.JSONEncoder(ensure_ascii=False, allow_nan=False).iterencode(schema):
            text += piece
            if len(text) > MAX_CHARACTERS:
                break
        else:
            objects, referring = _count(schema)
    except InputError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"json_schema is not valid JSON ({error}); use only values that JSON has") from None
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"json_schema is over {MAX_CHARACTERS:,} characters; shorten it")
    if objects > MAX_OBJECTS:
        raise InputError(f"json_schema has over {MAX_OBJECTS:,} objects; shorten it")
    if referring > MAX_REFERRING:
        raise InputError(
            f"json_schema has over {MAX_REFERRING} objects with a $ref in or below them; shorten it"
        )
    return check_text(text, "json_schema")


def _count(value: object) -> tuple[int, int]:
    """How many objects a JSON value has, and how many of those have a $ref in or below them."""
    _check_enforced(value)
    children = (
        value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    )
    counts = [_count(child) for child in children]
    objects, referring = sum(count[0] for count in counts), sum(count[1] for count in counts)
    if isinstance(value, Mapping):
        return objects + 1, referring + (referring > 0 or "$ref" in value)
    return objects, referring


def _check_enforced(value: object) -> None:
    """Refuse what llguidance accepts, and then does not keep to."""
    match value:
        case int() if abs(value) > MAX_INTEGER:
            raise InputError(
                f"json_schema has {value}, but integers must be within ±2**53; use a smaller one"
            )
        # It may write a key twice, and counts both.
        case {"minProperties": int(least), **others} if least > 1:
            required = others.get("required")
            if not isinstance(required, list) or least > len(required) + 1:
                raise InputError(f"json_schema cannot enforce minProperties={least}; list keys in 'required'")
