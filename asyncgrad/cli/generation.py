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

from asyncgrad.cli.common import load_options, model_name, print_json, profiled
from asyncgrad.cli.files import Input
from asyncgrad.errors import InputError
from asyncgrad.tasks.generator import Generator, Options, Prompt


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
                messages.append(_message("user", line))
                await _make_room(llm, messages, len(_opening(args)), args.max_tokens)
                messages.append(_message("assistant", await _answer(llm, messages, options, args.json)))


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
    return stream.result.text


async def _make_room(llm: Generator, messages: list[dict[str, str]], kept: int, wanted: int | None) -> None:
    """Forget the oldest turns, after the first `kept` messages, until there is room for an answer."""
    limit, count = llm.max_context - min(wanted or llm.max_context, llm.max_context // 4), len(messages)
    while len(messages) > kept + 1 and await llm.count_tokens(messages) > limit:
        del messages[kept : kept + 2]
    if len(messages) < count:
        print("asyncgrad: warning: the context is full, so the oldest turns are forgotten", file=sys.stderr)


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


def _schema(path: str) -> Any:
    try:
        return json.loads(Input(path).text())
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None


def _opening(args: Namespace) -> list[dict[str, str]]:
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
