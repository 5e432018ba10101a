"""Popular image and speech checkpoints against transformers. `-m large` runs the larger ones."""

import numpy as np
import pytest

from asyncgrad import ImageClassifier, Transcriber
from tests.references import media

pytestmark = pytest.mark.hub


@pytest.mark.large
@pytest.mark.parametrize("model", [media.RESNET, media.VIT])
async def test_logits_and_labels_match_transformers(model, backend_name):
    pictures, expected = [media.picture(*size) for size in media.PICTURE_SIZES], media.arrays()[model]
    async with await ImageClassifier.load(model, device=backend_name) as classifier:
        np.testing.assert_allclose(await classifier.logits(pictures), expected, rtol=0, atol=1e-3)
        best = [each.label for each in await classifier.classify(pictures[0])]
        assert best == [classifier.labels[label] for label in np.argsort(-expected[0])[:5]]


async def test_whisper_detects_and_transcribes_german_from_a_file():
    async with await Transcriber.load(media.WHISPER, device="cpu") as transcriber:
        transcript = await transcriber.transcribe(media.FOLDER / "german.opus")
    media.assert_transcript(transcript, media.values()["recording 2"])


@pytest.mark.large
async def test_whisper_gives_the_tokens_and_times_of_transformers(backend_name):
    async with await Transcriber.load(media.WHISPER, device=backend_name) as transcriber:
        for number, (name, options) in enumerate(media.RECORDINGS):
            transcript = await transcriber.transcribe(media.recording(name), **options)
            media.assert_transcript(transcript, media.values()[f"recording {number}"])
