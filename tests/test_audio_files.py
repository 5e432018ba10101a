"""Audio files in the common formats, decoded by PyAV."""

import threading
import wave
from io import BytesIO

import av
import numpy as np
import pytest
from PIL import Image

from asyncgrad import InputError, Transcriber
from asyncgrad.checkpoint.source import find_checkpoint
from asyncgrad.tasks.audio import RATE, LogMel
from tests.references import media
from tests.serving import together

CLIP, EXPECTED = media.sound(2.5), media.values()["sound 5"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return media.write_tiny("whisper", tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def spectrogram(folder):
    log_mel = LogMel(find_checkpoint(folder), 20, 100)
    return lambda audio, rate=None: log_mel(audio, threading.Event(), rate)[0]


def notes(rate):
    """Half a second each at 300, 1,200 and 3,000 Hz."""
    hertz = np.repeat([300, 1200, 3000], rate // 2)
    return (0.3 * np.sin(2 * np.pi * hertz * np.arange(len(hertz)) / rate)).astype(np.float32)


def encoded(container, codec, rate, layout):
    frame = av.AudioFrame.from_ndarray(notes(rate)[None], "flt", "mono")
    frame.sample_rate, frame.pts = rate, 0
    with av.open(file := BytesIO(), "w", container) as target:
        stream = target.add_stream(codec, rate, layout=layout)
        target.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def wav(samples):
    with wave.open(file := BytesIO(), "wb") as writer:
        writer.setparams((1, 2, RATE, 0, "NONE", ""))
        writer.writeframes((samples * 2**15).round().astype("<i2").tobytes())
    return file.getvalue()


def pitches(mel):
    """The loudest band in the middle of each note."""
    return mel[25::50].argmax(1).tolist()


@pytest.mark.parametrize(
    "form",
    [
        ("wav", "pcm_s24le", 44100, "stereo"),
        ("wav", "pcm_mulaw", 8000, "mono"),
        ("wav", "pcm_f32le", 48000, "5.1"),
        ("flac", "flac", 22050, "mono"),
        ("mp3", "libmp3lame", 48000, "stereo"),
        ("mp4", "aac", 48000, "stereo"),
        ("ogg", "libopus", 48000, "mono"),
        ("webm", "libopus", 48000, "stereo"),
    ],
    ids=lambda form: f"{form[1]}.{form[0]}",
)
def test_a_file_keeps_its_pitch_and_length_at_any_rate(form, spectrogram):
    mel = spectrogram(encoded(*form))
    assert pitches(mel) == pitches(spectrogram(notes(RATE)))
    assert 150 <= len(mel) <= 153  # Some codecs round up to a whole block.


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
def test_an_array_keeps_its_pitch_and_length_at_the_rate_that_it_is_given(rate, spectrogram, monkeypatch):
    monkeypatch.setattr("asyncgrad.tasks.audio.PIECE", 5000)
    mel = spectrogram(np.stack([notes(rate)] * 2, 1).astype(float), rate)
    assert (pitches(mel), len(mel)) == (pitches(spectrogram(notes(RATE))), 150)


def test_joined_recordings_may_change_their_rate(spectrogram):
    joined = encoded("adts", "aac", 48000, "mono") + encoded("adts", "aac", 32000, "stereo")
    assert pitches(spectrogram(joined)) == pitches(spectrogram(notes(RATE))) * 2


async def test_a_path_bytes_and_a_file_give_the_transcript_of_their_samples(folder, tmp_path):
    (path := tmp_path / "speech: 語.wav").write_bytes(data := wav(CLIP))
    async with await Transcriber.load(folder, device="cpu") as transcriber:
        for source in (path, str(path), data, memoryview(data), BytesIO(data)):
            media.assert_transcript(await transcriber.transcribe(source), EXPECTED)


async def test_a_bad_file_fails_only_its_own_caller_and_says_why(folder, tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "picture.png")
    (tmp_path / "clip.wav").write_bytes(wav(CLIP))
    (tmp_path / "list.txt").write_text("ffconcat version 1.0\nfile clip.wav\n")
    bad = {
        b"not audio" * 100: "Invalid data",
        b"": "cannot read the audio",
        wav(CLIP[:0]): "no samples",
        tmp_path / "missing.wav": "missing.wav (No such file",
        tmp_path / "picture.png": "no sound track",
        tmp_path / "list.txt": "cannot read",  # A playlist may not open other files.
        f"file:{tmp_path}/clip.wav": "local path",
    }
    async with await Transcriber.load(folder, device="cpu") as transcriber:
        good, *errors = await together(*map(transcriber.transcribe, [wav(CLIP), *bad]))
    media.assert_transcript(good, EXPECTED)
    for error, message in zip(errors, bad.values(), strict=True):
        assert isinstance(error, InputError) and message in str(error)
