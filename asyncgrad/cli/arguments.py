"""The commands and their options. This imports nothing slow."""

import argparse
import os
from collections.abc import Sequence
from typing import NoReturn

from asyncgrad import __version__

DEFAULT_MODELS = {
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "classify": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "classify-image": "microsoft/resnet-50",
    "generate": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "chat": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "transcribe": "openai/whisper-base",
}
LITERAL = "\0"  # Marks what follows `--`. No real argument can hold it.


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"asyncgrad: error: {message}; see `{self.prog} --help`\n")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """The result's `run` names the module and the coroutine function that carry out the command."""
    parser = Parser(prog="asyncgrad", description="Run Hugging Face models on any GPU.")
    parser.add_argument("--version", action="version", version=f"asyncgrad {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    def command(name: str, module: str, summary: str) -> Parser:
        description = f"{summary[0].upper()}{summary[1:]}."
        added = commands.add_parser(name, help=summary, description=description)
        added.set_defaults(run=(module, name))
        added.add_argument("--json", action="store_true", help="print JSON, one object a line")
        if name in DEFAULT_MODELS:
            _model_options(added, name)
        return added

    _embed(command("embed", "embedding", "turn each line of text into a vector"))
    _rerank(command("rerank", "scoring", "sort documents by how well they answer a query"))
    _classify(command("classify", "scoring", "label texts or images"))
    _generate(command("generate", "generation", "answer one prompt"))
    _sampling_options(command("chat", "generation", "hold a conversation, one message a line"))
    _transcribe(command("transcribe", "speech", "turn speech into text"))
    command("devices", "machine", "list the devices on this machine, best first")
    _tune(command("tune", "machine", "find the fastest kernels for this GPU, and keep them on disk"))
    _download(command("download", "machine", "fetch models into the cache, without opening a device"))

    # Only a command's own parser can take texts and options in any order, and it then loses track of `--`.
    if argv and argv[0] in commands.choices:
        end = argv.index("--") if "--" in argv else len(argv)
        marked = [LITERAL + text for text in argv[end + 1 :]]
        return commands.choices[argv[0]].parse_intermixed_args([*argv[1:end], *marked])
    if set(argv) & commands.choices.keys() and argv[0] not in ("-h", "--help", "--version"):
        parser.error("the command goes before its options")
    parser.parse_args(argv)
    parser.print_help()
    parser.exit(2)


def _embed(parser: Parser) -> None:
    _text_inputs(parser, "TEXT", "texts to embed")
    parser.add_argument(
        "-o",
        "--output",
        type=_destination,
        metavar="FILE",
        help="a .npy file, or else JSONL (default: stdout)",
    )
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--prompt", metavar="TEXT", help="text to put before each line, such as 'query: '")
    either.add_argument("--prompt-name", metavar="NAME", help="one of the model's own prompts")
    parser.add_argument(
        "--normalize", action=argparse.BooleanOptionalAction, help="unit length (default: as the model says)"
    )


def _rerank(parser: Parser) -> None:
    parser.add_argument("query", type=_text, metavar="QUERY")
    _text_inputs(parser, "DOCUMENT", "documents to sort")
    parser.add_argument("--top-k", type=_positive, metavar="N", help="print only the best N")


def _classify(parser: Parser) -> None:
    _text_inputs(parser, "INPUT", "texts, or paths of images")
    parser.add_argument(
        "--top-k", type=_positive, default=5, metavar="N", help="labels for each (default: 5)"
    )
    parser.add_argument(
        "--image",
        action=argparse.BooleanOptionalAction,
        help="inputs are paths of images (default: as --model says, or else the first one's suffix)",
    )


def _generate(parser: Parser) -> None:
    parser.add_argument(
        "texts", nargs="*", type=_text, metavar="PROMPT", help="default: all of --input, or of stdin"
    )
    parser.add_argument(
        "-i", "--input", type=_path, metavar="FILE", help="text to put after the prompt; - is stdin"
    )
    parser.add_argument("--raw", action="store_true", help="continue the text, with no chat template")
    _sampling_options(parser)


def _transcribe(parser: Parser) -> None:
    parser.add_argument(
        "files", nargs="*", type=_text, metavar="FILE", help="audio or video files (default: stdin)"
    )
    parser.add_argument("--translate", action="store_true", help="give English, whatever is spoken")
    parser.add_argument("--language", metavar="CODE", help="such as en or fr (default: detect it)")
    parser.add_argument("--timestamps", action="store_true", help="print each segment with its times")


def _tune(parser: Parser) -> None:
    _model_list(parser, "those of embed and generate")
    _device_options(parser)


def _download(parser: Parser) -> None:
    _model_list(parser, "those of embed and generate")


def _text_inputs(parser: Parser, name: str, what: str) -> None:
    parser.add_argument(
        "texts", nargs="*", type=_text, metavar=name, help=f"{what} (default: the lines of stdin)"
    )
    parser.add_argument(
        "-i", "--input", type=_path, metavar="FILE", help="a UTF-8 file with one on each line"
    )
    parser.add_argument(
        "--no-truncate",
        dest="truncate",
        action="store_false",
        help="refuse over-long text instead of cutting it",
    )


def _sampling_options(parser: Parser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    add = parser.add_argument_group("sampling (defaults come from the model)").add_argument
    add("--max-tokens", type=_positive, metavar="N", help="the most tokens in an answer")
    add("--max-context", type=_positive, metavar="N", help="the most tokens in prompt and answer together")
    add("--temperature", type=float, metavar="T", help="0 always takes the likeliest token")
    add("--top-k", type=int, metavar="N", help="sample from the N likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample from the likeliest tokens that sum to P")
    add("--repetition-penalty", type=float, metavar="R", help="above 1, discourages repeats")
    add("--seed", type=int, metavar="N", help="makes sampling repeatable")
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    add("--json-schema", type=_path, metavar="FILE", help="make the answer valid under this JSON schema")


def _model_options(parser: Parser, command: str) -> None:
    group = parser.add_argument_group("model")
    default = DEFAULT_MODELS[command]
    if command == "classify":
        default += f", or {DEFAULT_MODELS['classify-image']} for images"
    group.add_argument("-m", "--model", help=f"a Hub id or a folder (default: {default})")
    _device_options(group)
    _hub_options(group)
    add = parser.add_argument_group("profiling").add_argument
    add("--profile", action="store_true", help="print the time of each kernel to stderr")
    add("--trace", type=_destination, metavar="FILE", help="save a trace that Perfetto opens")
    add("--wgsl", type=_destination, metavar="FILE", help="save the generated code of the kernels that ran")


def _model_list(parser: Parser, default: str) -> None:
    described = f"Hub ids, folders, or names of commands for their default models (default: {default})"
    parser.add_argument("models", nargs="*", type=_text, metavar="MODEL", help=described)
    parser.add_argument("-m", "--model", action="append", default=[], help="one more of those")
    _hub_options(parser)


def _device_options(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("-d", "--device", default="auto", help="auto (default), gpu, gpu:1, webgpu or cpu")
    parser.add_argument("--dtype", choices=["float16", "int8", "int4"], help="store weights in fewer bits")


def _hub_options(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--revision", metavar="REV", help="a branch, tag or commit on the Hub")
    parser.add_argument("--refresh", action="store_true", help="ask the Hub for updates")
    parser.add_argument(
        "--progress",
        action=argparse.BooleanOptionalAction,
        help="show progress bars (default: if stderr is a terminal)",
    )


def _text(text: str) -> str:
    return text.removeprefix(LITERAL)


def _path(text: str) -> str:
    if not text:  # Most likely a shell variable that is not set.
        raise argparse.ArgumentTypeError("the file's name is empty")
    return text


def _destination(text: str) -> str:
    """Checked now, since some files are only written once the work is done."""
    folder, name = os.path.split(_path(text))
    if not name or os.path.isdir(text):
        raise argparse.ArgumentTypeError(f"{text} is a folder, not a file")
    if not os.path.isdir(folder or "."):
        raise argparse.ArgumentTypeError(f"there is no folder {folder}")
    return text


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)
