"""The `asyncgrad` command. Results go to stdout; progress, warnings and errors go to stderr."""

import os
import re
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from asyncgrad.cli.arguments import parse
from asyncgrad.cli.files import remove_unfinished
from asyncgrad.errors import AsyncgradError

BROKEN_PIPE = 141  # What a shell reports for any other program whose reader has gone.

# The library's messages name its own options.
FLAGS = {
    r"\btruncate=False": "--no-truncate",
    r"pass truncate=True": "leave out --no-truncate",
    r"\brefresh=True": "--refresh",
    r"\b(device|dtype|revision|language)='([^']*)'": r"--\1 \2",
    r"pass None, or one of": "use one of",
    r"\bprompt=": "--prompt",
    r"^(max|top|json|repetition)_(\w+) ": r"--\1-\2 ",
    r"pass the prompt as a str": "use `asyncgrad generate --raw`",
    r", or pass your own class as architecture=": "",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command as the whole of this process, and return its exit status."""
    signal.signal(signal.SIGINT, _stop)
    signal.signal(signal.SIGTERM, _stop)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it.
        signal.signal(signal.SIGHUP, _stop)
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:  # Closed, as by `2>&-`. The next file opened would take its number.
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    # Windows would otherwise write to a pipe in its legacy code page.
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
    warnings.formatwarning = lambda message, *_, **__: _line("warning", message)
    args = parse(sys.argv[1:] if argv is None else argv)

    import asyncio  # Only now, so that --help is instant.
    import logging

    class AsWarnings(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            sys.stderr.write(_line("warning", record.getMessage().removeprefix("asyncgrad ")))

    logging.getLogger("asyncgrad").addHandler(AsWarnings())
    module, function = args.run
    try:
        asyncio.run(getattr(import_module(f"asyncgrad.cli.{module}"), function)(args))
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        _discard_output()
        return BROKEN_PIPE
    except AsyncgradError as error:
        sys.stderr.write(_line("error", error))
        return 1
    except OSError as error:
        cause = error.strerror or error
        sys.stderr.write(_line("error", f"{error.filename}: {cause}" if error.filename else cause))
        _discard_output()
        return 1
    return 0


def _stop(number: int, _: object) -> NoReturn:
    """Leave at once: an orderly exit would wait for a compilation, a download or a full pipe."""
    remove_unfinished()
    if os.isatty(2):
        os.write(2, b"\n")
    os._exit(128 + number)


def _discard_output() -> None:
    """Python flushes stdout as it exits, and would complain a second time."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _line(kind: str, message: object) -> str:
    text = " ".join(str(message).splitlines())
    for option, flag in FLAGS.items():
        text = re.sub(option, flag, text)
    clear_progress_bar = "\r\x1b[K" if sys.stderr.isatty() else ""
    return f"{clear_progress_bar}asyncgrad: {kind}: {text}\n"
