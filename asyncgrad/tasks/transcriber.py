"""Speech in, text out, as Whisper's greedy decoding in transformers gives it."""

import threading
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import NamedTuple, Self, Unpack

import numpy as np

from asyncgrad.checkpoint.speech import SpeechSettings
from asyncgrad.errors import InputError
from asyncgrad.ir.dtypes import Array
from asyncgrad.tasks.audio import HOP, RATE, AudioLike, LogMel
from asyncgrad.tasks.loader import Loader, LoadOptions, Source
from asyncgrad.tasks.speech.scheduler import Scheduler
from asyncgrad.tasks.speech.steps import Steps
from asyncgrad.tasks.task import Task, overloaded
from asyncgrad.tasks.threads import in_thread
from asyncgrad.tasks.tokenizer import Tokenizer

FRAMES_IN_A_TICK = 2  # Timestamps count the encoder's positions.


class Segment(NamedTuple):
    start: float  # Seconds.
    end: float
    text: str


@dataclass(frozen=True)
class Transcript:
    text: str
    language: str  # A code, such as "en".
    segments: list[Segment]
    token_ids: list[int] = field(repr=False)  # Timestamps included.


class Span(NamedTuple):
    start: int  # Frames into the window.
    end: int | None  # None if it runs on to the end of the window.
    tokens: list[int]


class Transcriber(Task):
    _engine: Scheduler

    def __init__(
        self, loader: Loader, settings: SpeechSettings, log_mel: LogMel, tokenizer: Tokenizer, steps: Steps
    ) -> None:
        super().__init__(loader, Scheduler(loader.device, steps, settings))
        self._settings, self._log_mel, self._tokenizer = settings, log_mel, tokenizer
        self.languages = tuple(sorted(settings.languages)) or ("en",)
        self._calls: set[threading.Event] = set()  # Each is set once its call has ended.

    @classmethod
    async def load(cls, source: Source, **options: Unpack[LoadOptions]) -> Self:
        """Load from a Hub id or a folder."""
        loader = await Loader.start(source, "SpeechToText", options)
        model = await loader.model()
        frames = model.audio_positions * FRAMES_IN_A_TICK
        settings = await loader.read(
            lambda found: SpeechSettings(found, model.vocab_size, model.text_positions)
        )
        log_mel = await loader.read(lambda found: LogMel(found, model.bands, frames))
        tokenizer = await loader.tokenizer()
        await loader.weights(model)
        steps = await loader.device.run(partial(Steps.record, loader, model, settings))
        return cls(loader, settings, log_mel, tokenizer, steps)

    async def transcribe(
        self,
        audio: AudioLike,
        language: str | None = None,
        *,
        task: str | None = None,
        timestamps: bool = True,
        sample_rate: int | None = None,
    ) -> Transcript:
        """The words in audio of any length: a path, bytes, a binary file, or an array of samples.

        An array is at 16 kHz, unless `sample_rate` says otherwise.
        With no `language`, it is detected from the first 30 seconds. task="translate" gives English.
        With timestamps=False, audio of up to 30 seconds is decoded as one untimed segment.
        """
        prompt, cancelled = self._settings.prompt(language, task, timestamps), threading.Event()
        if len(self._calls) >= self._engine.max_waiting:  # Before its spectrogram takes any memory.
            raise overloaded(self._engine.max_waiting)
        self._calls.add(cancelled)
        try:
            mel, length = await in_thread(partial(self._log_mel, audio, cancelled, sample_rate))
            return await self._decode(mel, length, prompt, timestamps)
        finally:
            self._calls.remove(cancelled)
            cancelled.set()

    async def _decode(self, mel: Array, length: int, prompt: list[int], timestamps: bool) -> Transcript:
        frames = self._log_mel.frames
        if len(mel) > frames and not timestamps:
            raise InputError(
                f"audio over {_seconds(frames):g} seconds is split at its timestamps; leave timestamps=True"
            )
        seek, segments, token_ids = 0, [], []
        while seek < len(mel):
            window = mel[seek : seek + frames]
            padded = np.pad(window, [(0, frames - len(window)), (0, 0)]) if len(window) < frames else window
            prompt, tokens = await self._engine(padded, prompt, timestamps)
            spans, used = split(tokens, self._settings.first_timestamp, len(window))
            for start, end, span_tokens in spans:
                token_ids += span_tokens
                if text := self._text(span_tokens):
                    end = min(max(length - seek, 0), frames) if end is None else end
                    segments.append(Segment(_seconds(seek + start), _seconds(seek + end), text))
            seek += used
        text = await in_thread(partial(self._text, token_ids)) if len(mel) > frames else self._text(token_ids)
        return Transcript(text, self._settings.language_of(prompt), segments, token_ids)

    def _text(self, tokens: list[int]) -> str:
        return self._tokenizer.decode([token for token in tokens if token < self._settings.end]).strip()


def _seconds(frames: int) -> float:
    return frames * HOP / RATE


def split(tokens: list[int], first_timestamp: int, frames: int) -> tuple[list[Span], int]:
    """The finished segments among a window's tokens, and how many of its frames they account for.

    Two timestamps in a row end one segment and start the next. A lone one at the very end means that no more
    is said in the window. Otherwise the last segment was cut off, and the next window starts where it did.
    """

    def frame(token: int) -> int:
        return max(token - first_timestamp, 0) * FRAMES_IN_A_TICK

    stamps = [token >= first_timestamp for token in tokens]
    cuts = [place for place, pair in enumerate(pairwise(stamps), 1) if all(pair)]
    if not cuts:
        last = next((token for token in reversed(tokens) if token >= first_timestamp), 0)
        return [Span(0, frame(last) or None, tokens)], frames
    complete = stamps[-2:] == [False, True]
    edges = [0, *cuts, *[len(tokens)] * complete]
    spans = [Span(frame(tokens[a]), frame(tokens[b - 1]), tokens[a:b]) for a, b in pairwise(edges)]
    if complete:
        return spans, frames
    spans[-1].tokens.append(tokens[cuts[-1]])  # transformers keeps the timestamp that opened the cut segment.
    return spans, spans[-1].end or frames
