"""Tiny Whispers, whose window is one second, against transformers. These need no audio library."""

import asyncio
import json
import sys
import threading
import time

import anyio
import numpy as np
import pytest

from asyncgrad import (
    CheckpointError,
    ClosedError,
    InputError,
    InputTypeError,
    MissingExtraError,
    OverloadedError,
    Transcriber,
    UnsupportedError,
)
from asyncgrad.checkpoint.source import find_checkpoint
from asyncgrad.tasks import audio
from asyncgrad.tasks.speech.steps import Steps
from tests.references import media
from tests.serving import returns_to, together, until

CASES = [(*case, media.values()[f"sound {number}"]) for number, case in enumerate(media.SOUNDS)]
[(CLIP, EXPECTED)] = [(media.sound(seconds), stored) for _, seconds, _, stored in CASES if seconds == 2.5]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return media.write_tiny("whisper", tmp_path_factory.mktemp("whisper"))


@pytest.fixture
async def whisper(folder, serving_device):
    before = serving_device.memory().in_use
    async with await Transcriber.load(folder, device=serving_device) as transcriber:
        yield transcriber
    await returns_to(serving_device, before)


@pytest.fixture
async def cpu_whisper(folder):
    async with await Transcriber.load(folder, device="cpu") as transcriber:
        yield transcriber


@pytest.fixture
def steps(monkeypatch):
    """Gains the number of windows in each decoding step. Steps are slowed, so that calls overlap."""
    sizes, decode = [], Steps.decode

    def watched(self, feeds):
        sizes.append(len(feeds))
        time.sleep(0.002)
        return decode(self, feeds)

    monkeypatch.setattr(Steps, "decode", watched)
    return sizes


@pytest.mark.parametrize("name", media.TRANSCRIBERS)
async def test_tokens_languages_and_times_match_transformers_alone_and_together(name, device, tmp_path):
    cases = [
        (media.sound(seconds), options, stored) for each, seconds, options, stored in CASES if each == name
    ]
    async with await Transcriber.load(media.write_tiny(name, tmp_path), device=device) as transcriber:
        alone = [await transcriber.transcribe(sound, **options) for sound, options, _ in cases]
        shared = await together(*[transcriber.transcribe(sound, **options) for sound, options, _ in cases])
    for transcript, (*_, stored) in zip(alone, cases, strict=True):
        media.assert_transcript(transcript, stored)
    assert shared == alone


@pytest.mark.parametrize("seconds", [0.3, 2.5])
@pytest.mark.parametrize("piece", [777, 16000, audio.PIECE])
def test_the_spectrogram_matches_transformers_however_the_samples_arrive(seconds, piece, folder, monkeypatch):
    monkeypatch.setattr(audio, "PIECE", piece)
    mel, length = audio.LogMel(find_checkpoint(folder), 20, 100)(media.sound(seconds), threading.Event())
    np.testing.assert_allclose(mel, media.arrays()[f"mel {seconds}"], rtol=0, atol=1e-4, strict=True)
    assert length == seconds * 100


async def test_a_four_bit_model_transcribes_alike_on_both_backends(folder):
    transcripts = []
    for device in ("cpu", "webgpu"):
        async with await Transcriber.load(folder, device=device, dtype="int4") as transcriber:
            transcripts.append(await transcriber.transcribe(CLIP))
    assert transcripts[0] == transcripts[1]
    assert transcripts[0].token_ids != EXPECTED["token_ids"]  # Random weights are sensitive to rounding.


async def test_every_form_of_one_array_gives_the_same_transcript(cpu_whisper):
    whole_numbers = (CLIP * 2**15).round().astype(np.int16)
    stereo = np.stack([2 * CLIP, 0 * CLIP])
    for samples in (CLIP.astype(float), whole_numbers, whole_numbers.astype(">i2"), stereo, stereo.T):
        media.assert_transcript(await cpu_whisper.transcribe(samples), EXPECTED)


async def test_a_checkpoint_with_only_vocabulary_files_gives_the_same_transcript(tmp_path):
    """Fine-tuning with transformers 4 saves no tokenizer.json."""
    whole = media.write_tiny("whisper", tmp_path) / "tokenizer.json"
    (tmp_path / "vocab.json").write_text(json.dumps(json.loads(whole.read_bytes())["model"]["vocab"]))
    (tmp_path / "merges.txt").write_text("#version: 0.2\n")
    whole.unlink()
    transcriber = await Transcriber.load(tmp_path, device="cpu")
    media.assert_transcript(await transcriber.transcribe(CLIP), EXPECTED)


async def test_concurrent_calls_share_steps(whisper, steps):
    for transcript in await together(*[whisper.transcribe(CLIP) for _ in range(10)]):
        media.assert_transcript(transcript, EXPECTED)
    assert max(steps) >= 4


async def test_calls_past_max_waiting_are_refused_and_leave_room_for_later_ones(folder):
    async with await Transcriber.load(folder, device="cpu", max_waiting=2) as whisper:
        calls = [whisper.transcribe(CLIP) for _ in range(3)]
        *served, refused = await asyncio.gather(*calls, return_exceptions=True)
        assert isinstance(refused, OverloadedError)
        for transcript in (*served, await whisper.transcribe(CLIP)):
            media.assert_transcript(transcript, EXPECTED)


async def test_memory_stays_level_over_twenty_transcriptions(whisper):
    first = await whisper.transcribe(CLIP[:8000])
    level = whisper.device.memory().in_use
    for _ in range(20):
        assert await whisper.transcribe(CLIP[:8000]) == first
    await returns_to(whisper.device, level)


@pytest.mark.parametrize("kind", ["task", "scope"])
async def test_a_cancelled_call_stops_its_steps_and_disturbs_no_other(kind, whisper, steps):
    scope = anyio.CancelScope()

    async def long_call():
        with scope:
            await whisper.transcribe(np.tile(CLIP, 40))
            pytest.fail("it ran to the end")

    doomed = asyncio.create_task(long_call())
    await until(lambda: len(steps) > 3)
    neighbour = asyncio.create_task(whisper.transcribe(CLIP))
    await until(lambda: 2 in steps)
    (doomed if kind == "task" else scope).cancel()
    media.assert_transcript(await neighbour, EXPECTED)
    assert doomed.done()
    await whisper.device.synchronize()
    steps.clear()
    media.assert_transcript(await whisper.transcribe(CLIP), EXPECTED)
    assert set(steps) == {1}


def test_a_cancelled_call_stops_reading_its_audio(folder):
    (cancelled := threading.Event()).set()
    with pytest.raises(ClosedError):
        audio.LogMel(find_checkpoint(folder), 20, 100)(CLIP, cancelled)


async def test_closing_fails_the_calls_in_flight_and_later_ones(whisper, steps):
    calls = [asyncio.create_task(whisper.transcribe(np.tile(CLIP, 10))) for _ in range(10)]
    await until(lambda: steps)
    await whisper.aclose()
    assert {type(error) for error in await together(*calls, whisper.transcribe(CLIP))} == {ClosedError}


def test_it_works_on_trio_and_across_event_loops(folder):
    transcriber = asyncio.run(Transcriber.load(folder, device="cpu"))
    media.assert_transcript(anyio.run(transcriber.transcribe, CLIP, backend="trio"), EXPECTED)


@pytest.mark.parametrize(
    ("samples", "options", "error", "message"),
    [
        (CLIP[:0], {}, InputError, "no samples"),
        (np.append(CLIP, np.float32("nan")), {}, InputError, "NaN"),
        (np.append(CLIP[:100], np.float32("inf")), {}, InputError, "NaN"),
        (CLIP * 2**15, {}, InputError, "from -1 to 1"),
        (CLIP, {"sample_rate": 44.1}, InputError, "sample_rate must be an integer"),
        ("talk.wav", {"sample_rate": 8000}, InputError, "for arrays"),
        (CLIP.reshape(200, -1), {}, InputError, r"\(200, 200\)"),
        (CLIP.astype(np.int32), {}, InputTypeError, "int32"),
        ([0.0, 0.1], {}, InputTypeError, "list"),
        (CLIP, {"language": "klingon"}, InputError, "'klingon'.*de en fr"),
        (CLIP, {"task": "summarise"}, InputError, "'translate' or 'transcribe'"),
        (CLIP, {"timestamps": False}, InputError, "over 1 seconds"),
    ],
)
async def test_a_bad_call_is_refused_with_the_reason(samples, options, error, message, cpu_whisper):
    with pytest.raises(error, match=message):
        await cpu_whisper.transcribe(samples, **options)


async def test_an_english_model_takes_only_english(tmp_path):
    transcriber = await Transcriber.load(media.write_tiny("whisper-english", tmp_path), device="cpu")
    assert transcriber.languages == ("en",)
    assert await transcriber.transcribe(CLIP, "en") == await transcriber.transcribe(CLIP)
    for options in ({"language": "de"}, {"task": "translate"}):
        with pytest.raises(InputError, match="this model"):
            await transcriber.transcribe(CLIP, **options)


@pytest.mark.parametrize(
    ("file", "key", "value", "error"),
    [
        ("generation_config.json", "num_beams", 5, UnsupportedError),
        ("generation_config.json", "condition_on_prev_tokens", True, UnsupportedError),
        ("generation_config.json", "no_speech_threshold", 0.6, UnsupportedError),
        ("generation_config.json", "repetition_penalty", 1.2, UnsupportedError),
        ("generation_config.json", "no_timestamps_token_id", None, CheckpointError),
        ("generation_config.json", "eos_token_id", 315, CheckpointError),
        ("generation_config.json", "forced_decoder_ids", [[2, 262]], CheckpointError),
        ("generation_config.json", "language", "klingon", CheckpointError),
        ("preprocessor_config.json", "sampling_rate", 8000, UnsupportedError),
        ("preprocessor_config.json", "feature_size", 80, UnsupportedError),
        ("preprocessor_config.json", "dither", 0.1, UnsupportedError),
        ("config.json", "is_causal", False, UnsupportedError),
        ("config.json", "activation_function", "xielu", UnsupportedError),
    ],
)
async def test_a_setting_that_cannot_be_honoured_is_refused_by_name(file, key, value, error, tmp_path):
    with pytest.raises(error, match=key):
        await Transcriber.load(
            media.write_tiny("whisper", tmp_path, changes={file: {key: value}}), device="cpu"
        )


async def test_only_files_need_the_extra_and_its_absence_names_the_install_command(cpu_whisper, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    media.assert_transcript(await cpu_whisper.transcribe(CLIP), EXPECTED)
    with pytest.raises(MissingExtraError, match=r"pip install 'asyncgrad\[audio\]'"):
        await cpu_whisper.transcribe(media.FOLDER / "english.opus")
