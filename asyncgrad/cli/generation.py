"""`asyncgrad generate` and `asyncgrad chat`."""

import contextlib
import json
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict
from importlib import import_module
from typing import Any

from asyncgrad.cli.common import load_options, model_name, print_json, profiled, warn
from asyncgrad.cli.files import Input
from asyncgrad.errors import InputError
from asyncgrad.tasks.generator import Generator, Options, Prompt

type Messages = list[dict[str, str]]


async def generate(args: Namespace) -> None:
    if args.raw and args.system is not None:
        raise InputError("--system needs the chat template, which --raw leaves out; drop one of them")
    text, options = _prompt(args), _options(args)
    llm = await _load(args, "generate")
    as_chat = args.system is not None or (llm.has_chat_template and not args.raw)
    async with profiled(llm.device, args):
        await _answer(llm, [*_opening(args), _message("user", text)] if as_chat else text, options, args.json)


async def chat(args: Namespace) -> None:
    options, messages = _options(args), _opening(args)
    llm = await _load(args, "chat")
    if not llm.has_chat_template:
        raise InputError(f"{args.model} has no chat template; use an instruct model, or `asyncgrad generate`")
    async with profiled(llm.device, args):
        # Waiting for a line blocks the loop, which has nothing else to do between answers.
        for line in _typed_lines() if sys.stdin.isatty() else _piped_lines():
            if line.strip() == "/exit":
                break
            if line.strip() == "/clear":
                messages = _opening(args)
            elif line.strip():
                try:
                    asked = await _with_room(llm, [*messages, _message("user", line)], args)
                except InputError as error:
                    if not sys.stdin.isatty():
                        raise
                    warn(error)  # One bad paste must not cost the conversation.
                    continue
                messages = [*asked, _message("assistant", await _answer(llm, asked, options, args.json))]


async def _load(args: Namespace, command: str) -> Generator:
    return await Generator.load(model_name(args, command), max_context=args.max_context, **load_options(args))


async def _answer(llm: Generator, prompt: Prompt, options: Options, as_json: bool) -> str:
    async with llm.stream(prompt, **options) as stream:
        async for piece in stream:
            if not as_json:
                print(piece, end="", flush=True)
    if as_json:
        print_json(asdict(stream.result))
    else:
        print(flush=True)
        cut_as_asked = options["max_tokens"] and options["json_schema"] is None
        if stream.result.finish_reason == "length" and not cut_as_asked:
            warn("the answer was cut short by the limit on tokens")
    return stream.result.text


async def _with_room(llm: Generator, messages: Messages, args: Namespace) -> Messages:
    """The conversation less its oldest turns, as far as an answer needs their room."""
    context, opening, kept = llm.max_context, len(_opening(args)), list(messages)
    limit = context - min(args.max_tokens or context, context // 4)
    while (count := await llm.count_tokens(kept)) > limit and len(kept) > opening + 1:
        del kept[opening : opening + 2]
    if count >= context:
        raise InputError(f"that message needs {count:,} tokens, but the context is {context:,}; shorten it")
    if len(kept) < len(messages):
        warn("the context is full, so the oldest turns are forgotten")
    return kept


def _prompt(args: Namespace) -> str:
    words = [] if args.texts == ["-"] else args.texts
    if not words and not args.input and sys.stdin.isatty():
        raise InputError("give a prompt as an argument, in --input, or through a pipe")
    parts = [" ".join(words)] if words else []
    if args.input or not words:
        parts.append(Input(args.input).text())
    if not any(parts):
        raise InputError("the prompt is empty; give one as an argument, in --input, or through a pipe")
    return "\n\n".join(parts)


def _options(args: Namespace) -> Options:
    return {
        "max_tokens": args.max_tokens,
        "temperature": args.temperature,
        "top_k": args.top_k,
        "top_p": args.top_p,
        "repetition_penalty": args.repetition_penalty,
        "seed": args.seed,
        "stop": args.stop,
        "json_schema": None if args.json_schema is None else _schema(args.json_schema),
    }


def _schema(path: str) -> dict[str, Any]:
    try:
        schema = json.loads(Input(path).text())
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise InputError(f'{path} must hold a JSON object, such as {{"type": "string"}}')
    return schema


def _opening(args: Namespace) -> Messages:
    return [] if args.system is None else [_message("system", args.system)]


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _piped_lines() -> Iterator[str]:
    for block in Input(None).blocks():
        yield from block


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):  # Windows' console edits lines by itself.
        import_module("readline")
    print("Type a message. /clear starts again, and /exit leaves.", file=sys.stderr)
    while True:
        # Ctrl-C must unwind here, so that readline puts the terminal back as it was.
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            line = input("> " if sys.stdout.isatty() else "")
        except EOFError:
            print(file=sys.stderr)
            return
        finally:
            signal.signal(signal.SIGINT, handler)
        yield line
