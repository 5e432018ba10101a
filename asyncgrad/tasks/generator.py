"""Prompts in, text out, whole or as a stream."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Integral, Real
from typing import Any, Self, TypedDict, Unpack

from asyncgrad.checkpoint.generation import GenerationDefaults
from asyncgrad.errors import InputError, InputTypeError
from asyncgrad.tasks.chat import ChatTemplate
from asyncgrad.tasks.decoding import sequence as decoding
from asyncgrad.tasks.decoding.scheduler import Scheduler
from asyncgrad.tasks.decoding.sequence import Completion, Sampling
from asyncgrad.tasks.decoding.stream import Stream
from asyncgrad.tasks.detokenizer import Detokenizer
from asyncgrad.tasks.encoding import as_list, check_ids
from asyncgrad.tasks.loader import Loader, LoadOptions, Source
from asyncgrad.tasks.schema import SchemaCompiler
from asyncgrad.tasks.task import Task
from asyncgrad.tasks.threads import in_thread
from asyncgrad.tasks.tokenizer import Tokenizer, check_text

type Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

COLDEST = 1e-6  # Lower temperatures would overflow, and give the greedy token anyway.


class Options(TypedDict, total=False):
    """Those left out, or None, come from the checkpoint's generation_config.json."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    repetition_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    json_schema: Mapping[str, Any] | None
    ignore_eos: bool | None


class Generator(Task):
    _engine: Scheduler

    def __init__(
        self,
        loader: Loader,
        scheduler: Scheduler,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        defaults: GenerationDefaults,
        vocab_size: int,
        max_context: int,
    ) -> None:
        super().__init__(loader, scheduler)
        self._tokenizer, self._template = tokenizer, template
        self._defaults, self._vocab_size = defaults, vocab_size
        self.max_context = max_context
        self._schemas = SchemaCompiler(tokenizer, vocab_size, defaults.eos_ids)

    @classmethod
    async def load(
        cls, source: Source, *, max_context: int | None = None, **options: Unpack[LoadOptions]
    ) -> Self:
        """Load from a Hub id or a folder. `max_context` lowers the limit on prompt plus new tokens."""
        loader = await Loader.start(source, "Decoder", options)
        model = await loader.model()
        context = int(_number("max_context", max_context, model.context, 2, model.context, Integral))
        defaults = await loader.read(GenerationDefaults.read)
        tokenizer = await loader.tokenizer()
        template = await loader.read(lambda checkpoint: ChatTemplate.load(checkpoint, tokenizer))
        await loader.weights(model)
        scheduler = await loader.device.run(partial(Scheduler.start, loader, model, context))
        return cls(loader, scheduler, tokenizer, template, defaults, model.vocab_size, context)

    async def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        """Continue a text or a list of token ids, or answer a list of chat messages."""
        build = partial(self._sequence, _snapshot(prompt), options)
        async with Stream(self.device.worker, self._engine, build, keeps_pieces=False) as stream:
            async for _ in stream:
                pass
        return stream.result

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """The text of `generate`, piece by piece. Nothing happens until it is entered or read."""
        return Stream(self.device.worker, self._engine, partial(self._sequence, _snapshot(prompt), options))

    @property
    def has_chat_template(self) -> bool:
        """Whether a prompt may be a list of messages."""
        return self._template.exists

    async def count_tokens(self, prompt: Prompt) -> int:
        return len(await in_thread(partial(self._ids, _snapshot(prompt), check_text)))

    def _ids(self, prompt: str | list[Any], check: Callable[[str, str], str]) -> list[int]:
        if isinstance(prompt, str):
            ids = self._tokenizer.encode(check(prompt, "the prompt"))
        elif prompt and isinstance(prompt[0], Mapping):
            ids = self._template.encode(prompt, check)
        else:
            ids = prompt
        if not ids:
            raise InputError("the prompt is empty; give it at least one token")
        return check_ids(ids, self._vocab_size).tolist()

    def _check_length(self, text: str, what: str) -> str:
        """Refuse a text that is far too long, without the seconds that it takes to count its tokens."""
        if self._tokenizer.head(check_text(text, what), self.max_context) != text:
            raise InputError(f"{what} has more tokens than the context of {self.max_context:,}; shorten it")
        return text

    def _sequence(self, prompt: str | list[Any], options: Options) -> tuple[decoding.Sequence, int]:
        """A checked request, and how many of its tokens must fit in memory. This blocks."""
        if unknown := options.keys() - Options.__annotations__.keys():
            raise InputTypeError(
                f"there is no option {unknown.pop()!r}; there are {', '.join(Options.__annotations__)}"
            )
        defaults = self._defaults

        def number(name: str, default: float, low: float, high: float, kind: type = Real) -> Any:
            return _number(name, options.get(name), default, low, high, kind)

        temperature = number("temperature", defaults.temperature, 0, 1e6)
        sampling = Sampling(
            temperature and max(temperature, COLDEST),
            number("top_p", defaults.top_p, 0, 1),
            min(number("top_k", defaults.top_k, 0, 2**63, Integral), self._vocab_size),
            number("repetition_penalty", defaults.repetition_penalty, 1e-6, 1e6),
            number("seed", secrets.randbits(64), -(2**63), 2**64 - 1, Integral) % 2**64,
        )
        max_tokens = number("max_tokens", defaults.max_tokens or 0, 1, 2**63, Integral)
        ids = self._ids(prompt, self._check_length)
        if len(ids) >= self.max_context:
            raise InputError(
                f"the prompt has {len(ids):,} tokens, which leaves no room in a context of "
                f"{self.max_context:,}; shorten it"
            )
        wanted = len(ids) + max_tokens if max_tokens else defaults.max_length or self.max_context
        if (length := min(wanted, self.max_context)) <= len(ids):
            raise InputError(
                f"the prompt has {len(ids):,} tokens, but generation_config.json sets max_length={length}; "
                "pass max_tokens"
            )
        stop = options.get("stop")
        detokenizer = Detokenizer(self._tokenizer, ids, () if stop is None else stop)
        ends = frozenset() if options.get("ignore_eos") else defaults.eos_ids
        return decoding.Sequence(
            ids, length, sampling, ends, detokenizer, self._schemas.constraint(options)
        ), length - 1 if max_tokens else len(ids)


def _snapshot(prompt: object) -> str | list[Any]:
    if isinstance(prompt, str):
        return prompt
    return as_list(prompt, "a text, a list of token ids or a list of messages")


def _number(name: str, value: Any, default: float, low: float, high: float, kind: type) -> float:
    if value is None:
        return default
    described = "an integer" if kind is Integral else "a number"
    if not isinstance(value, kind) or isinstance(value, bool):
        raise InputTypeError(f"{name} must be {described}, not {value!r:.60}")
    number: Any = value
    if not low <= number <= high:
        raise InputError(f"{name} must be {described} from {low:,} to {high:,}, not {value!r:.60}")
    return int(number) if kind is Integral else float(number)
