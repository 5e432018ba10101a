"""Turn messages into a prompt with the checkpoint's chat template. Only the template emits control tokens.

Before rendering, each character of a message that could begin a control token is swapped for a lone
surrogate, which valid text never contains. However the template then trims, joins or splits the messages,
every control token in its output is its own.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

from asyncgrad.checkpoint.config import exists, read_text
from asyncgrad.checkpoint.source import Checkpoint
from asyncgrad.errors import AsyncgradError, CheckpointError, InputError, InputTypeError
from asyncgrad.tasks.tokenizer import MAX_TEXT_LENGTH, GuardedEncoder, Tokenizer, check_text

if TYPE_CHECKING:
    from jinja2 import Template

ROLES = ("system", "developer", "user", "assistant", "tool")
SEARCH_METHODS = ("split", "rsplit", "partition", "rpartition", "startswith", "endswith", "find", "replace")
FIRST_SURROGATE = 0xD800
SEAM = "\udfff"  # Keeps the text on its two sides from forming a token, and is then removed.


class ChatTemplate:
    def __init__(self, source: str | None, tokenizer: Tokenizer, name: str) -> None:
        self._source, self._tokenizer, self._name = source or "", tokenizer, name
        added = tokenizer.added_tokens
        self._controls = [token for token, special in added.items() if special or self._is_markup(token)]
        openers = sorted({token[0] for token in self._controls})
        self._hidden = {opener: chr(FIRST_SURROGATE + place) for place, opener in enumerate(openers)}
        self._revealed = {stand_in: opener for opener, stand_in in self._hidden.items()}
        self._revealed[SEAM] = ""

    @classmethod
    def load(cls, checkpoint: Checkpoint, tokenizer: Tokenizer) -> "ChatTemplate":
        """A missing or broken template is an error only when it is used, so plain prompts still work."""
        config, path = checkpoint.read("tokenizer_config.json"), checkpoint.folder / "chat_template.jinja"
        source = read_text(path) if exists(path) else config.get("chat_template")
        if isinstance(source, list):
            named = {entry.get("name"): entry.get("template") for entry in source if isinstance(entry, dict)}
            source = named.get("default")
        if not isinstance(source, str | None):
            raise config.invalid("chat_template", "a Jinja template")
        return cls(source, tokenizer, checkpoint.name)

    @property
    def exists(self) -> bool:
        return bool(self._source)

    def encode(
        self, messages: Sequence[Mapping[str, Any]], check: Callable[[str, str], object] = check_text
    ) -> list[int]:
        """The ids of the conversation, ending where the assistant's answer begins. `check` sees its text."""
        if not self._source:
            raise InputError(
                f"{self._name} has no chat template; pass the prompt as a str, or load an instruct model"
            )
        text = self._render(self._hide_messages(messages))
        check(self._reveal(text), "the conversation")
        encoder = self._encoder  # Read once: threads may each build one, and each has its own aliases.
        text = self._control_pattern.sub(lambda match: encoder.aliases[match[0]], text)
        return encoder.encode(self._reveal(text))

    def _is_markup(self, token: str) -> bool:
        """Whether an added token structures a chat though it is not marked special, as <think> does."""
        return token.startswith("<|") or (token in self._source and bool(re.match(r"[^\w\s].", token)))

    def _hide(self, text: str) -> str:
        return _replaced(text, self._hidden)

    def _reveal(self, text: str) -> str:
        return _replaced(text, self._revealed)

    def _hide_messages(self, messages: object) -> list[dict[str, Any]]:
        if isinstance(messages, str) or not isinstance(messages, Sequence):
            raise InputTypeError(f"messages must be a list, not {type(messages).__name__}")
        if not messages:
            raise InputError("the list of messages is empty; give at least one")
        length = 0

        def hide(text: str) -> str:
            nonlocal length
            length += len(check_text(text, what))
            if length > MAX_TEXT_LENGTH:
                raise InputError(f"the conversation is over {MAX_TEXT_LENGTH:,} characters; shorten it")
            return self._hide(text)

        hidden = []
        for index, message in enumerate(messages):
            what = f"messages[{index}]"
            try:
                fields = _map_text(_checked(message, what), hide, what)
            except RecursionError:
                raise InputError(f"{what} is nested too deeply, or contains itself") from None
            # Some templates build a control token around the role, so it must be a role that they know.
            role = message["role"]
            known = role in ROLES or (role.isidentifier() and re.search(f"['\"]{role}['\"]", self._source))
            hidden.append(fields | {"role": role if known else SEAM + fields["role"]})
        return hidden

    def _render(self, messages: list[dict[str, Any]]) -> str:
        template, tokens = self._template, self._tokenizer.named_tokens
        try:
            return template.render(
                messages=messages, add_generation_prompt=True, tools=None, documents=None, **tokens
            )
        except AsyncgradError:
            raise
        except Exception as error:  # A template can fail in any way that a Python expression can.
            raise InputError(
                f"the chat template of {self._name} failed on these messages ({self._reveal(str(error))}); "
                "check their fields, or pass the prompt as a str"
            ) from error

    @cached_property
    def _encoder(self) -> GuardedEncoder:
        return GuardedEncoder(self._tokenizer, self._controls)

    @cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self._controls, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    @cached_property
    def _template(self) -> "Template":
        from jinja2 import TemplateError, nodes
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = self._to_json
        environment.globals["raise_exception"] = self._refuse
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        # {% generation %} marks text for training. A plain block renders it alike.
        source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", self._source)
        try:
            tree = environment.parse(source)
            # What a template looks for in a message, such as </think>, must be hidden the same way.
            sought = [test.expr for test in tree.find_all(nodes.Compare) if test.ops[0].op in ("in", "notin")]
            for call in tree.find_all(nodes.Call):
                if isinstance(call.node, nodes.Getattr) and call.node.attr in SEARCH_METHODS:
                    sought += call.args[:1]
            for node in sought:
                if isinstance(node, nodes.Const) and isinstance(node.value, str):
                    node.value = self._hide(node.value)
            return environment.from_string(tree)
        except TemplateError as error:
            raise CheckpointError(
                f"the chat template of {self._name} is broken ({error}); pass the prompt as a str"
            ) from error

    def _to_json(self, value: object, ensure_ascii: bool = False, **options: Any) -> str:
        # Jinja's own filter escapes HTML and sorts keys, which no model was trained on.
        revealed = _map_text(value, self._reveal, "a value in the chat template")
        return self._hide(json.dumps(revealed, ensure_ascii=ensure_ascii, **options))

    def _refuse(self, reason: object) -> NoReturn:
        raise InputError(f"{self._name} does not accept these messages: {self._reveal(str(reason))}")


def _replaced(text: str, changes: Mapping[str, str]) -> str:
    """Many times faster than str.translate, which looks up every character."""
    for old, new in changes.items():
        text = text.replace(old, new)
    return text


def _checked(message: object, what: str) -> dict[str, Any]:
    """A copy of a well-formed message, with a list of text parts joined into one text."""
    if not isinstance(message, Mapping):
        raise InputTypeError(f"{what} must be a dict with 'role' and 'content', not {type(message).__name__}")
    if not message.get("role"):
        raise InputError(f"{what} has no 'role'; give one such as 'system', 'user' or 'assistant'")
    check_text(message["role"], f"the role of {what}")
    content = message.get("content")
    if content is None:
        if not message.get("tool_calls"):
            raise InputError(f"{what} has no 'content'; give its text")
        content = ""
    elif isinstance(content, list):
        if not all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
            raise InputError(f"{what} has a part that is not {{'type': 'text', 'text': ...}}; send only text")
        content = "".join(check_text(part.get("text"), f"a text part of {what}") for part in content)
    return {**message, "content": check_text(content, f"the content of {what}")}


def _map_text(value: object, change: Callable[[str], str], what: str) -> Any:
    """A copy of a JSON value with `change` applied to each string in it, keys too."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {change(str(key)): _map_text(item, change, what) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_text(item, change, what) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    raise InputTypeError(f"{what} holds a {type(value).__name__}; use only values that JSON has")
