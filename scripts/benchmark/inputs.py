"""Sentences and photo-sized files to work on, and the preparation that rivals share."""

import ast
import json
import re
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Array = NDArray[Any]
SIDE = 224


def sentences(path: Path, count: int = 10_000) -> list[str]:
    """Distinct sentences from the standard library's docstrings, kept in `path`, one a line."""
    if not path.exists():
        found: dict[str, None] = {}
        library = Path(sysconfig.get_path("stdlib"))
        for source in sorted(library.rglob("*.py")):
            if {"site-packages", "test", "tests", "idle_test"} & set(source.relative_to(library).parts):
                continue
            for node in ast.walk(ast.parse(source.read_bytes())):
                if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                    for sentence in re.split(r"(?<=[.?!])\s+|\n\n", ast.get_docstring(node) or ""):
                        if len(words := sentence.split()) >= 4 and words[0][0].isupper():
                            found[" ".join(words)] = None
        texts = [text for text in found if text.isprintable()]  # One has a NUL, which the commands refuse.
        chosen = np.random.default_rng(0).choice(len(texts), count, replace=False)
        path.write_text("".join(f"{texts[index]}\n" for index in chosen), encoding="utf-8")
    return path.read_text(encoding="utf-8").splitlines()


def photos(folder: Path, count: int) -> list[Path]:
    """JPEG files of ImageNet's usual size, smooth with some grain so that they decode like photos."""
    folder.mkdir(exist_ok=True)
    paths = [folder / f"{index}.jpg" for index in range(count)]
    for index, path in enumerate(paths):
        if not path.exists():
            rng = np.random.default_rng(index)
            blobs = Image.fromarray(rng.integers(0, 232, (9, 12, 3), np.uint8)).resize((500, 375))
            grain = rng.integers(0, 24, (375, 500, 1))
            Image.fromarray((np.asarray(blobs) + grain).clip(0, 255).astype(np.uint8)).save(path, quality=90)
    return paths


class Preprocessor:
    """What transformers' ConvNeXt (used by ResNet) and ViT image processors do, on a pool of threads."""

    def __init__(self, folder: Path) -> None:
        config = json.loads((folder / "preprocessor_config.json").read_text())
        self.crop, self.resample = config.get("crop_pct"), config.get("resample", Image.Resampling.BILINEAR)
        self.mean = np.array(config["image_mean"], np.float32)[:, None, None] * 255
        self.scale = 1 / (np.array(config["image_std"], np.float32)[:, None, None] * 255)
        self.pool = ThreadPoolExecutor()

    def pixels(self, path: Path) -> Array:
        image = Image.open(path).convert("RGB")
        if not self.crop:
            return np.asarray(image.resize((SIDE, SIDE), self.resample))
        short = int(SIDE / self.crop)
        width, height = (short * side // min(image.size) for side in image.size)
        top, left = (height - SIDE) // 2, (width - SIDE) // 2
        return np.asarray(image.resize((width, height), self.resample))[top : top + SIDE, left : left + SIDE]

    def __call__(self, paths: list[Path], dtype: str = "float32") -> Array:
        """Normalised (images, 3, 224, 224)."""

        def prepare(path: Path) -> Array:
            planes = np.ascontiguousarray(self.pixels(path).transpose(2, 0, 1))
            return np.asarray((planes - self.mean) * self.scale, dtype)

        return np.stack(list(self.pool.map(prepare, paths)))
