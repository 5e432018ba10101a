"""Tiny ResNets and ViTs against transformers, and the many forms that an image comes in."""

import asyncio
import json
import struct
import sys
import zlib
from io import BytesIO

import numpy as np
import pytest
from PIL import ExifTags, Image

from asyncgrad import (
    CheckpointError,
    ImageClassifier,
    InputError,
    InputTypeError,
    MissingExtraError,
    UnsupportedError,
)
from asyncgrad.checkpoint.source import find_checkpoint
from asyncgrad.tasks.images import Preprocessor
from tests.conftest import open_device
from tests.references import media
from tests.serving import held, no_cycle_collector, returns_to, together

PICTURES = [media.picture(*size) for size in media.PICTURE_SIZES]
PICTURE, LOGITS = PICTURES[0], media.arrays()["vit"]
GREY = media.picture(28, 28)[..., 0]


def assert_close(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, strict=True)


def encoded(pixels, kind="PNG", **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(file := BytesIO(), kind, **options)
    return file.getvalue()


@pytest.fixture(scope="module")
def vit_folder(tmp_path_factory):
    return media.write_tiny("vit", tmp_path_factory.mktemp("vit"))


@pytest.fixture
async def vit(vit_folder):
    async with await ImageClassifier.load(vit_folder, device="cpu") as classifier:
        yield classifier


@pytest.mark.parametrize("name", media.CLASSIFIERS)
async def test_logits_match_transformers_alone_and_batched(name, device, tmp_path):
    expected = media.arrays()[name]
    async with await ImageClassifier.load(media.write_tiny(name, tmp_path), device=device) as classifier:
        assert_close(await classifier.logits(PICTURE), expected[0])
        assert_close(await classifier.logits(PICTURES[:3]), expected[:3])
        assert_close(await classifier.logits(PICTURES), expected)


@pytest.mark.parametrize("name", ["resnet", "vit"])
async def test_more_images_than_a_step_takes_keep_their_order(name, serving_device, tmp_path):
    order = np.random.default_rng(0).integers(len(PICTURES), size=37)
    async with await ImageClassifier.load(media.write_tiny(name, tmp_path), device=serving_device) as model:
        assert_close(await model.logits([PICTURES[place] for place in order]), media.arrays()[name][order])


@pytest.mark.parametrize(("name", "dtype"), [("resnet", "float16"), ("vit", "int8")])
async def test_fewer_bits_move_the_logits_a_little(name, dtype, serving_device, tmp_path):
    folder = media.write_tiny(name, tmp_path)
    async with await ImageClassifier.load(folder, device=serving_device, dtype=dtype) as classifier:
        assert 1e-5 < abs(await classifier.logits(PICTURES) - media.arrays()[name]).max() < 0.05


async def test_labels_are_the_softmax_of_the_logits_best_first(vit):
    odds = np.exp(LOGITS[0].astype(float))
    best = await vit.classify(PICTURE, top_k=3)
    assert [each.label for each in best] == [f"kind {label}" for label in np.argsort(-odds)[:3]]
    assert_close([each.score for each in best], np.sort(odds / odds.sum())[:-4:-1])
    assert [len(row) for row in await vit.classify(PICTURES[:2])] == [5, 5]
    assert len(await vit.classify(PICTURE, top_k=None)) == len(await vit.classify(PICTURE, top_k=99)) == 7
    assert await vit.classify([]) == []


async def test_every_form_of_one_image_gives_the_same_logits(vit, tmp_path):
    (path := tmp_path / "picture.png").write_bytes(png := encoded(PICTURE))
    with_alpha = np.dstack([PICTURE, PICTURE[..., 0]])
    arrays = [PICTURE.astype(int), PICTURE.transpose(2, 0, 1), with_alpha]
    arrays += [PICTURE.astype(np.uint16), PICTURE.astype(np.uint16) * 257]
    files = [path, str(path), png, bytearray(png), BytesIO(png), encoded(with_alpha), encoded(PICTURE, "BMP")]
    for image in [*arrays, *files, Image.fromarray(PICTURE), encoded(PICTURE, "WEBP", lossless=True)]:
        assert_close(await vit.logits(image), LOGITS[0])
    assert_close(await vit.logits(np.stack([PICTURE] * 3)), LOGITS[[0, 0, 0]])


async def test_an_array_of_images_at_the_models_size_is_taken_as_it_is(vit):
    ready = np.stack([Image.fromarray(each).resize((32, 32), Image.BILINEAR) for each in PICTURES])
    assert_close(await vit.logits(ready), LOGITS)
    assert_close(await vit.logits(ready[::-2]), LOGITS[::-2])


async def test_classify_crops_a_stack_of_images_as_it_crops_each_one(tmp_path):
    resnet = await ImageClassifier.load(media.write_tiny("resnet", tmp_path), device="cpu")
    image = media.picture(*resnet.size)
    assert await resnet.classify(image[None]) == [await resnet.classify(image)]


@pytest.mark.parametrize("processor", ["ViTImageProcessor", "ConvNextImageProcessor"])
def test_tiny_grey_and_very_thin_images_become_224_by_224_rgb(processor, tmp_path):
    changes = {"preprocessor_config.json": {"image_processor_type": processor, "size": 224}}
    prepare = Preprocessor.read(find_checkpoint(media.write_tiny("vit", tmp_path, changes=changes)))
    for image in (media.picture(1, 1), media.picture(5, 3), GREY):
        assert prepare(image).shape == (224, 224, 3)
    assert_close(prepare(np.full((1, 60_000, 3), 9, np.uint8)), np.full((224, 224, 3), 9, np.uint8))


async def test_greyscale_scores_equal_those_of_its_rgb_copy(vit):
    expected, deep = await vit.logits(np.dstack([GREY] * 3)), GREY.astype(np.uint16) * 257
    for image in (GREY, GREY[..., None], encoded(GREY), encoded(deep), encoded(GREY, "GIF")):
        assert_close(await vit.logits(image), expected)
    assert_close(await vit.logits(GREY > 128), await vit.logits((GREY > 128) * 255))


async def test_a_jpeg_tagged_as_turned_scores_as_its_upright_pixels(vit):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    jpeg = encoded(PICTURE, "JPEG", exif=exif)
    stored = np.asarray(Image.open(BytesIO(jpeg)))
    upright = await vit.logits(encoded(np.rot90(stored, -1)))
    assert_close(await vit.logits(jpeg), upright)
    assert_close(await vit.logits(Image.open(BytesIO(jpeg))), upright)
    assert abs(await vit.logits(stored) - upright).max() > 0.01


async def test_a_truncated_png_fails_only_its_own_caller(vit_folder, serving_device):
    png = encoded(PICTURE)
    async with await ImageClassifier.load(vit_folder, device=serving_device) as classifier:
        results = await together(*map(classifier.logits, [png] * 3 + [png[:300]] + [png] * 4))
        assert isinstance(error := results.pop(3), InputError) and "truncated" in str(error)
        assert_close(np.stack(results), LOGITS[[0] * 7])
        with pytest.raises(InputError, match="item 1"):
            await classifier.logits([png, png[:300]])
        assert_close(await classifier.logits(png), LOGITS[0])


async def test_a_damaged_image_keeps_no_memory_after_closing(vit_folder):
    device = await open_device("cpu")
    with no_cycle_collector():
        async with await ImageClassifier.load(vit_folder, device=device) as classifier:
            with pytest.raises(InputError):
                await classifier.classify(encoded(PICTURE)[:300])
        await returns_to(device, 0)


async def test_memory_stays_level_through_calls_and_cancellations(vit_folder, serving_device):
    before = serving_device.memory().in_use
    async with await ImageClassifier.load(vit_folder, device=serving_device) as classifier:
        await classifier.logits(PICTURES)
        level = serving_device.memory().in_use
        with held(serving_device):
            calls = [asyncio.create_task(classifier.logits(PICTURES)) for _ in range(10)]
            await asyncio.sleep(0)
            for call in calls[::2]:
                call.cancel()
        for logits in await together(*calls[1::2]):
            assert_close(logits, LOGITS)
        await returns_to(serving_device, level)
    await returns_to(serving_device, before)


def png_that_claims(width, height):
    png, header = encoded(PICTURE), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize(
    ("image", "error", "message"),
    [
        (b"not an image", InputError, "known image format"),
        (b"", InputError, "known image format"),
        ("no such picture.png", InputError, "no such picture.png.*No such file"),
        (encoded(PICTURE, "EPS"), InputError, "PostScript"),
        (png_that_claims(9000, 9000), InputError, "80,000,000 pixels"),
        (png_that_claims(10**5, 10**5), InputError, "80,000,000 pixels"),
        (Image.new("RGB", (0, 4)), InputError, "no pixels"),
        (PICTURE / 255, InputError, "float64.*uint8"),
        (np.zeros((8, 8, 8), np.uint8), InputError, r"\(8, 8, 8\)"),
        (None, InputTypeError, "NoneType"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_image_is_refused_with_the_reason(image, error, message, vit):
    with pytest.raises(error, match=message):
        await vit.classify(image)


async def test_other_spellings_of_the_preprocessors_settings_give_the_same_logits(tmp_path):
    changes = {"preprocessor_config.json": {"size": 24, "default_to_square": False, "do_normalize": None}}
    folder = media.write_tiny("vit-cropped", tmp_path, changes=changes)
    classifier = await ImageClassifier.load(folder, device="cpu")
    assert_close(await classifier.logits(PICTURES), media.arrays()["vit-cropped"])


async def test_settings_saved_inside_a_processor_are_read(tmp_path):
    old = media.write_tiny("vit-cropped", tmp_path) / "preprocessor_config.json"
    (tmp_path / "processor_config.json").write_text(
        json.dumps({"image_processor": json.loads(old.read_text())})
    )
    old.unlink()
    classifier = await ImageClassifier.load(tmp_path, device="cpu")
    assert_close(await classifier.logits(PICTURES), media.arrays()["vit-cropped"])
    (tmp_path / "processor_config.json").unlink()
    with pytest.raises(CheckpointError, match=r"preprocessor_config\.json"):
        await ImageClassifier.load(tmp_path, device="cpu")


@pytest.mark.parametrize(
    ("name", "file", "key", "value"),
    [
        ("vit", "preprocessor_config.json", "image_processor_type", "CLIPImageProcessor"),
        ("vit", "preprocessor_config.json", "do_pad", True),
        ("vit", "preprocessor_config.json", "size", {"shortest_edge": 32}),
        ("vit", "preprocessor_config.json", "size", {"longest_edge": 32}),
        ("vit", "preprocessor_config.json", "size", 64),
        ("vit", "preprocessor_config.json", "resample", 9),
        ("vit", "config.json", "hidden_act", "xielu"),
        ("vit", "config.json", "is_causal", True),
        ("resnet", "preprocessor_config.json", "do_center_crop", True),
        ("resnet", "config.json", "layer_type", "preactivation"),
    ],
)
async def test_a_setting_that_is_not_implemented_is_refused_by_name(name, file, key, value, tmp_path):
    changes = {file: {key: value, "crop_size": 32}}
    with pytest.raises(UnsupportedError, match=key):
        await ImageClassifier.load(media.write_tiny(name, tmp_path, changes=changes), device="cpu")


async def test_a_missing_pillow_names_the_install_command(vit_folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(MissingExtraError, match=r"pip install 'asyncgrad\[image\]'"):
        await ImageClassifier.load(vit_folder, device="cpu")
