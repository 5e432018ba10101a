"""Decode audio a piece at a time, and turn it into the log-mel frames that Whisper takes."""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from io import BytesIO
from itertools import chain, groupby
from numbers import Integral
from types import ModuleType
from typing import Any, BinaryIO

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from asyncgrad.checkpoint.source import Checkpoint
from asyncgrad.errors import ClosedError, InputError, InputTypeError, MissingExtraError
from asyncgrad.ir.dtypes import F32, Array

type AudioLike = str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO | Array

RATE = 16_000  # Samples a second.
HOP = 160  # Samples between frames.
MAX_CHANNELS = 8  # Of an array, whose shorter axis is taken for them.
PIECE = 30 * RATE
RATES = range(1_000, 768_001)
LOUDEST = 100  # Floats may overshoot 1, but this far they are integers that were not scaled.
DYNAMIC_RANGE = 8  # Powers of ten below the loudest value, where the spectrogram is cut off.


class LogMel:
    def __init__(self, checkpoint: Checkpoint, bands: int, frames: int) -> None:
        """For a model whose window is `frames` of `bands` values. This blocks."""
        config = checkpoint.read("processor_config.json").section("feature_extractor")
        config = config or checkpoint.read("preprocessor_config.json")
        fixed = {"sampling_rate": RATE, "hop_length": HOP, "dither": 0, "padding_value": 0}
        for key, value in (fixed | {"feature_size": bands, "chunk_length": frames * HOP / RATE}).items():
            config.choice(key, value)
        config.choice("padding_side", "right")
        config.choice("feature_extractor_type", "WhisperFeatureExtractor")
        self.frames, self._size = frames, config.choice("n_fft", 400)
        self._taper = np.hanning(self._size + 1)[:-1].astype(F32)
        self._filters = _mel_filters(bands, self._size)

    def __call__(self, audio: object, cancelled: threading.Event, rate: object = None) -> tuple[Array, int]:
        """A row for each frame, padded with silence up to one window, and how many precede that padding.

        This blocks. Only a piece of the samples is held at a time.
        """
        size, window = self._size, self.frames * HOP
        pieces = _at_least(window, _pieces(audio, rate), cancelled)
        first = next(pieces, None)
        if first is None:
            raise InputError("the audio has no samples")
        pending = np.pad(np.pad(first, (0, max(window - len(first), 0))), (size // 2, 0), "reflect")
        blocks = []
        for piece in pieces:
            blocks.append(self._log_power(pending))
            pending = np.concatenate([pending[len(blocks[-1]) * HOP :], piece])
        blocks.append(self._log_power(np.pad(pending, (0, size // 2), "reflect")))
        mel = np.concatenate(blocks)
        np.maximum(mel, mel.max() - DYNAMIC_RANGE, out=mel)
        mel /= 4
        mel += 1
        return mel, len(mel) if len(first) >= window else len(first) // HOP

    def _log_power(self, samples: Array) -> Array:
        """Of every frame but the last, which transformers drops at the end of the audio."""
        if not abs(samples).max() < LOUDEST:
            raise InputError("the audio holds NaN or huge values; give floats from -1 to 1, or int16")
        spectra = np.fft.rfft(sliding_window_view(samples, self._size)[::HOP][:-1] * self._taper)
        power: Array = np.log10(np.maximum((spectra.real**2 + spectra.imag**2) @ self._filters, 1e-10))
        return power


def _mel_filters(bands: int, size: int) -> Array:
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz (15 mels), then logarithmic."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / step, bands + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * step))
    low, peak, high, hertz = edges[:-2], edges[1:-1], edges[2:], np.fft.rfftfreq(size, 1 / RATE)[:, None]
    triangles = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clip(0)
    filters: Array = (triangles * 2 / (high - low)).astype(F32)
    return filters


def _at_least(count: int, pieces: Iterable[Array], cancelled: threading.Event) -> Iterator[Array]:
    """Joins pieces, so that all but the last have `count` samples or more."""
    held, total = [], 0
    for piece in pieces:
        if cancelled.is_set():
            raise ClosedError("the transcription was cancelled")
        held.append(piece)
        if (total := total + len(piece)) >= count:
            yield np.concatenate(held)
            held, total = [], 0
    if total:
        yield np.concatenate(held)


def _pieces(audio: Any, rate: object) -> Iterator[Array]:
    """Mono float32 samples at RATE."""
    if isinstance(audio, np.ndarray):
        if rate is None or rate == RATE:
            return _from_array(audio)
        if not isinstance(rate, Integral) or int(rate) not in RATES:
            raise InputError(
                f"sample_rate must be an integer from {RATES[0]:,} to {RATES[-1]:,}, not {rate!r:.60}"
            )
        return _resampled(_frame(piece, int(rate)) for piece in _from_array(audio))
    if rate is not None:
        raise InputError("sample_rate is for arrays, since a file gives its own; leave it out")
    if isinstance(audio, bytes | bytearray | memoryview):
        return _from_file(BytesIO(audio))
    if isinstance(audio, str | os.PathLike) or hasattr(audio, "read"):
        return _from_file(audio)
    raise InputTypeError(f"audio is a path, bytes, a file or a NumPy array, not {type(audio).__name__}")


def _from_array(samples: Array) -> Iterator[Array]:
    if samples.ndim not in (1, 2) or (samples.ndim == 2 and min(samples.shape) > MAX_CHANNELS):
        raise InputError(f"audio has shape (samples,), with or without a channel axis, not {samples.shape}")
    if samples.dtype.kind != "f" and (samples.dtype.kind, samples.itemsize) != ("i", 2):
        raise InputTypeError(f"samples must be floats from -1 to 1, or int16, not {samples.dtype}")
    if samples.ndim == 2 and samples.shape[0] < samples.shape[1]:
        samples = samples.T
    scale = 1 if samples.dtype.kind == "f" else 2**-15
    for start in range(0, len(samples) if samples.size else 0, PIECE):
        piece = samples[start : start + PIECE].astype(F32) * scale
        yield piece if piece.ndim == 1 else piece.mean(1)


def _from_file(source: Any) -> Iterator[Array]:
    av, is_path = _pyav(), isinstance(source, str | os.PathLike)
    name = os.fspath(source) if is_path else "the audio"
    try:
        with ExitStack() as stack:
            # Given a name, FFmpeg would follow URLs. With no protocols, a playlist opens nothing either.
            file = stack.enter_context(open(source, "rb")) if is_path else source
            options = {"protocol_whitelist": "none"}
            container = av.open(file, "r", container_options=options)
            if not stack.enter_context(container).streams.audio:
                raise ValueError("it has no sound track")
            # Joined recordings can change their form partway, which one resampler refuses.
            for _, frames in groupby(container.decode(audio=0), _form):
                yield from _resampled(frames)
    except (av.FFmpegError, OSError, TypeError, ValueError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise InputError(
            f"cannot read {name:.200} ({cause}); pass an audio file, or its local path"
        ) from None


def _form(frame: Any) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.sample_rate


def _frame(samples: Array, rate: int) -> Any:
    frame = _pyav().AudioFrame.from_ndarray(samples[None], "flt", "mono")
    frame.sample_rate = rate
    return frame


def _resampled(frames: Iterable[Any]) -> Iterator[Array]:
    resampler = _pyav().AudioResampler("flt", rate=RATE)
    for frame in chain.from_iterable(map(resampler.resample, chain(frames, [None]))):
        yield frame.to_ndarray().reshape(frame.samples, -1).mean(1)


def _pyav() -> ModuleType:
    try:
        import av
    except ImportError as error:
        raise MissingExtraError(
            "audio files and rates other than 16 kHz need PyAV: pip install 'asyncgrad[audio]'"
        ) from error
    return av
