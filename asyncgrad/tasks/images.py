"""Decode images, and bring them to a model's size as its preprocessor_config.json says."""

import os
import threading
from dataclasses import dataclass
from io import BytesIO
from typing import TYPE_CHECKING, Any, BinaryIO, Self

import numpy as np

from asyncgrad.checkpoint.config import Config
from asyncgrad.checkpoint.source import Checkpoint
from asyncgrad.errors import CheckpointError, InputError, InputTypeError, MissingExtraError
from asyncgrad.ir.dtypes import U8, Array

if TYPE_CHECKING:
    from PIL.Image import Image

type ImageLike = str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO | Image | Array
type Size = tuple[int, int]  # Height and width.

MAX_PIXELS = 80_000_000
MAX_RESIZED = 4_000_000  # Above this, only the part that the crop keeps is resized.
CONVNEXT_UNCROPPED = 384  # From this size up, ConvNext's processor squashes the whole image.
BILINEAR, BICUBIC = 2, 3
PROCESSORS = [kind + role for kind in ("ViT", "ConvNext") for role in ("ImageProcessor", "FeatureExtractor")]

# Pillow decodes on first use, which two threads must not do to one image. Its id picks its lock.
_locks = [threading.Lock() for _ in range(61)]


@dataclass(frozen=True)
class Preprocessor:
    resize: Size | int | None  # An int is the length of the shorter edge.
    size: Size  # Of the centre crop, which is what the model takes.
    crops: bool
    resample: int
    scale: Array  # For each channel. The device applies these two.
    shift: Array

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        """This blocks."""
        _require_pillow()
        config = checkpoint.read("processor_config.json").section("image_processor")
        if not (config := config or checkpoint.read("preprocessor_config.json")):
            raise CheckpointError(
                f"{checkpoint.name} has no preprocessor_config.json; save its image processor beside it"
            )
        for key in ("do_pad", "do_flip_channel_order"):
            config.choice(key, False)
        checkpoint.config.choice("num_channels", 3)
        convnext = _is_convnext(config, checkpoint.config)
        resize: Size | int | None = None
        crop = _size(config, "crop_size", None) if config.choice("do_center_crop", False, True) else None
        if _is_on(config, "do_resize"):
            square = config.choice("default_to_square", not convnext, convnext)
            resize = _size(config, "size", CONVNEXT_UNCROPPED if convnext else 224, square)
            if convnext and not isinstance(resize, int):
                raise config.unsupported("size", {"shortest_edge": resize[0]})
            if convnext and crop:
                raise config.unsupported("do_center_crop", False)
            if convnext and isinstance(resize, int):
                kept = max(config.number("crop_pct", 0.875, most=1), 0.01)
                crop, resize = (resize, resize), int(resize / kept)
                resize = resize if crop[0] < CONVNEXT_UNCROPPED else crop
        size = crop or resize or _size(checkpoint.config, "image_size", 224)
        if isinstance(size, int):  # The images of a batch must have one shape.
            raise config.unsupported("crop_size" if crop else "size", {"height": size, "width": size})
        resample = config.choice("resample", BICUBIC if convnext else BILINEAR, *range(6))
        factor = config.number("rescale_factor", 1 / 255) if _is_on(config, "do_rescale") else 1
        mean, std = np.zeros(3), np.ones(3)
        if _is_on(config, "do_normalize"):
            mean, std = _channels(config, "image_mean"), _channels(config, "image_std")
        return cls(resize, size, bool(crop), resample, factor / std, -mean / std)

    def __call__(self, source: object) -> Array:
        """Bytes of shape (height, width, 3). This blocks."""
        image, (height, width) = decode(source), self.size
        if isinstance(self.resize, int):
            shortest = min(image.size)
            full_width, full_height = (int(self.resize * edge / shortest) for edge in image.size)
        else:
            full_height, full_width = self.resize or (image.height, image.width)
        if not self.crops and (full_height, full_width) != self.size:
            raise InputError(f"the image must be {width}x{height} pixels, since this model does not resize")
        left, top = (full_width - width) // 2, (full_height - height) // 2
        box = (left, top, left + width, top + height)
        if full_width * full_height > MAX_RESIZED and min(left, top) >= 0:
            corners = np.multiply(box, image.size * 2) / ((full_width, full_height) * 2)
            return np.asarray(image.resize((width, height), self.resample, tuple(corners)))
        return np.asarray(image.resize((full_width, full_height), self.resample).crop(box))


def decode(source: Any) -> "Image":
    """Upright RGB with 8 bits a channel. Alpha is dropped, as transformers drops it."""
    from PIL import Image, UnidentifiedImageError

    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the image"
    try:
        if isinstance(source, np.ndarray):
            return _rgb(Image.fromarray(_as_bytes(source)))
        if isinstance(source, Image.Image):
            with _locks[id(source) % len(_locks)]:
                return _rgb(source)
        if isinstance(source, bytes | bytearray | memoryview):
            source = BytesIO(source)
        elif not isinstance(source, str | os.PathLike) and not hasattr(source, "read"):
            raise InputTypeError(
                f"an image is a path, bytes, a file, a PIL image or an array, not {type(source).__name__}"
            )
        with Image.open(source) as image:
            if image.format == "EPS":
                raise InputError(f"{name} is PostScript, which would be run to draw it; convert it to PNG")
            return _rgb(image)
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise _too_large() from None
    except UnidentifiedImageError:
        raise InputError(f"{name} is not in a known image format; use JPEG, PNG or the like") from None
    except Exception as error:  # Decoders raise many kinds of error for a damaged file.
        # As text, since a local that held the error would form a cycle that keeps the model alive.
        cause = getattr(error, "strerror", None) or str(error)
        raise InputError(
            f"cannot read {name:.200} ({cause}); pass a whole image, or its local path"
        ) from None


def _rgb(image: "Image") -> "Image":
    from PIL import Image, ImageOps

    if image.width * image.height > MAX_PIXELS:  # Known from the header, before any decoding.
        raise _too_large()
    if 0 in image.size:
        raise InputError("the image has no pixels")
    image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":  # Pillow's own conversion would turn all but the darkest greys white.
        image = Image.fromarray(_as_bytes(np.asarray(image)))
    elif image.mode == "P":  # Straight to RGB, a palette with transparency draws a warning.
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")


def _as_bytes(array: Array) -> Array:
    """An array in the form that Pillow takes: channels last, and 8 bits each."""
    shape = array.shape
    if array.ndim == 3 and shape[2] > 4 and shape[0] in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim not in (2, 3) or array.shape[2:] > (4,) or not array.size:
        raise InputError(f"an image has shape (height, width) or (height, width, 1 to 4), not {shape}")
    if array.shape[0] * array.shape[1] > MAX_PIXELS:
        raise _too_large()
    if array.shape[2:] == (1,):
        array = array[..., 0]
    if array.dtype.kind == "b":
        return np.where(array, 255, 0).astype(U8)
    if array.dtype.kind in "iu" and array.min() >= 0 and array.max() <= 255:
        return array.astype(U8)
    if array.dtype.kind == "u" and array.itemsize == 2:
        return (array >> 8).astype(U8)
    raise InputError(f"these {array.dtype} pixels have no known range; convert them to uint8, from 0 to 255")


def _too_large() -> InputError:
    return InputError(f"the image has over {MAX_PIXELS:,} pixels; shrink it first")


def _require_pillow() -> None:
    try:
        import PIL.Image  # noqa: F401
    except ImportError as error:
        raise MissingExtraError("images need Pillow: pip install 'asyncgrad[image]'") from error


def _is_on(config: Config, key: str) -> bool:
    return config.choice(key, True, False) and key not in config.nulls


def _is_convnext(config: Config, model: Config) -> bool:
    for key in ("image_processor_type", "feature_extractor_type"):
        if key in config:
            name = str(config[key]).removesuffix("Fast").removesuffix("Pil")
            if name not in PROCESSORS:
                raise config.unsupported(key, *PROCESSORS[::2])
            return name.startswith("ConvNext")
    return bool(model.get("model_type") == "resnet")


def _size(config: Config, key: str, default: int | None, square: bool = True) -> Size | int:
    value = config[key] if default is None else config.get(key, default)
    if isinstance(value, list) and len(value) == 2:
        value = {"height": value[0], "width": value[1]}
    elif not isinstance(value, dict):
        value = {"height": value, "width": value} if square else {"shortest_edge": value}
    sizes = Config(value, f"{key!r} in {config.origin}")
    if set(sizes) == {"shortest_edge"}:
        return sizes.size("shortest_edge")
    if set(sizes) != {"height", "width"}:
        raise config.unsupported(key, "a height and a width", "a shortest_edge")
    return sizes.size("height"), sizes.size("width")


def _channels(config: Config, key: str) -> Array:
    try:
        values = np.broadcast_to(np.array(config.get(key, 0.5), float), 3)
    except (TypeError, ValueError):
        raise config.invalid(key, "one number or three") from None
    if key == "image_std" and not values.all():
        raise config.invalid(key, "above zero")
    return values
