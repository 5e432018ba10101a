"""`asyncgrad transcribe`."""

import asyncio
import os
import sys
from argparse import Namespace
from collections import deque

from asyncgrad.cli.common import load_options, model_name, print_json, profiled, progress_bar, shows_progress
from asyncgrad.errors import InputError
from asyncgrad.tasks.audio import AudioLike
from asyncgrad.tasks.threads import in_thread
from asyncgrad.tasks.transcriber import Transcriber, Transcript

FILES_AHEAD = 8  # They share the device's steps, and each holds its whole spectrogram.


async def transcribe(args: Namespace) -> None:
    paths: list[str] = args.files or ["-"]
    for path in paths:  # Before a download, and before hours of work on the files ahead of a wrong one.
        if path != "-":
            os.stat(path)
        elif sys.stdin.isatty():
            raise InputError("name an audio file, or send one through a pipe")
    model = await Transcriber.load(model_name(args, "transcribe"), **load_options(args))

    async def one(path: str) -> Transcript:
        # Some formats keep their index at the end, and a pipe cannot seek.
        audio: AudioLike = await in_thread(sys.stdin.buffer.read) if path == "-" else path
        return await model.transcribe(audio, args.language, task="translate" if args.translate else None)

    started: deque[asyncio.Task[Transcript]] = deque()
    async with profiled(model.device, args):
        with progress_bar(shows_progress(args), "files", len(paths)) as bar:
            try:
                for place, path in enumerate(paths):
                    upcoming = paths[place + len(started) : place + FILES_AHEAD]
                    started.extend(asyncio.create_task(one(ahead)) for ahead in upcoming)
                    transcript = await started.popleft()
                    with bar.external_write_mode():
                        _print(path, transcript, args)
                    bar.update()
            finally:
                for task in started:
                    task.cancel()
                await asyncio.gather(*started, return_exceptions=True)


def _print(path: str, transcript: Transcript, args: Namespace) -> None:
    name = f"{path}\t" if len(args.files) > 1 else ""
    if args.json:
        segments = [segment._asdict() for segment in transcript.segments]
        print_json(
            {"input": path, "text": transcript.text, "language": transcript.language, "segments": segments}
        )
    elif args.timestamps:
        for start, end, text in transcript.segments:
            print(f"{name}{start:.2f}\t{end:.2f}\t{text}", flush=True)
    else:
        print(f"{name}{transcript.text}", flush=True)
