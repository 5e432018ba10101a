"""Images in, labels out, as transformers' image classification pipeline gives them."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self, Unpack, overload

import numpy as np

from asyncgrad.convolution import channels_first
from asyncgrad.engine.jit import Capture, placeholder
from asyncgrad.errors import InputError, own_copy
from asyncgrad.ir.dtypes import F32, U8, Array
from asyncgrad.ir.node import MAX_ELEMENTS, Op, Variable, toposort
from asyncgrad.runtime.backend import Backend
from asyncgrad.runtime.executor import Executor
from asyncgrad.tasks.batcher import Batcher
from asyncgrad.tasks.encoding import as_list
from asyncgrad.tasks.images import ImageLike, Preprocessor
from asyncgrad.tasks.labels import Label, Labels, check_top_k
from asyncgrad.tasks.loader import Loader, LoadOptions, Source
from asyncgrad.tasks.task import Task
from asyncgrad.tasks.threads import in_thread
from asyncgrad.tensor import Tensor

GPU_SIZES = (1, 4, 32)  # Images in a step. Each size has kernels that suit it.
OTHER_SIZES = (2,)
DECODERS = min(os.cpu_count() or 1, 8)  # Threads for one step.
QUICK_LOGITS = 4096  # Up to this many are ranked on the event loop.


class Pixels(NamedTuple):
    """A prepared image, as a place in an array of them, so that neighbours upload with no copy."""

    images: Array
    place: int


class ImageClassifier(Task):
    _engine: Batcher[Pixels]

    def __init__(self, loader: Loader, labels: Labels, job: "ImageJob") -> None:
        super().__init__(loader, Batcher(loader.device, job))
        self._labels, self.labels, self.size = labels, labels.names, job.preprocessor.size

    @classmethod
    async def load(cls, source: Source, **options: Unpack[LoadOptions]) -> Self:
        """Load from a Hub id or a folder."""
        loader = await Loader.start(source, "ImageClassifier", options)
        model = await loader.model()
        labels = Labels.read(loader.checkpoint.config)
        preprocessor = await loader.read(Preprocessor.read)
        await loader.weights(model)
        return cls(loader, labels, await ImageJob.record(loader, preprocessor, model, labels))

    @overload
    async def classify(self, images: Sequence[ImageLike], *, top_k: int | None = 5) -> list[Any]: ...

    @overload
    async def classify(self, images: ImageLike, *, top_k: int | None = 5) -> list[Label]: ...

    async def classify(self, images: Any, *, top_k: int | None = 5) -> list[Any]:
        """The `top_k` best labels for an image, best first; for a list of images, a list of those.

        An image is a path, bytes, a binary file, a PIL image, or an array of (height, width, channels).
        """
        check_top_k(top_k)
        if isinstance(images, np.ndarray) and _is_many(images):
            images = list(images)  # Else `logits` might take them as cropped already.
        logits = await self.logits(images)
        rows = np.atleast_2d(logits)
        if rows.size <= QUICK_LOGITS:
            ranked = self._labels.ranked(rows, top_k)
        else:
            ranked = await in_thread(lambda: self._labels.ranked(rows, top_k))
        return ranked if logits.ndim == 2 else ranked[0]

    async def logits(self, images: "ImageLike | Iterable[ImageLike]") -> Array:
        """The raw scores of an image in the order of `labels`, or a row of them for each of many.

        A uint8 array of shape (images, *size, 3) counts as resized and cropped already. It is not copied, so
        leave it unchanged until this returns.
        """
        if isinstance(images, np.ndarray) and images.dtype == U8 and images.shape[1:] == (*self.size, 3):
            return await self._engine([Pixels(images, place) for place in range(len(images))])
        if _is_many(images):
            return await self._engine(as_list(images, "an image or a list of images"))
        row: Array = (await self._engine([images], listed=False))[0]
        return row


def _is_many(images: object) -> bool:
    if isinstance(images, np.ndarray):
        return images.ndim == 4
    single = isinstance(images, str | bytes | bytearray | memoryview) or hasattr(images, "read")
    return isinstance(images, Iterable) and not single


class ImageJob:
    def __init__(self, preprocessor: Preprocessor, captures: dict[int, Capture], width: int) -> None:
        self.preprocessor, self.captures = preprocessor, captures
        self.width, self.budget = width, max(captures)

    @classmethod
    async def record(
        cls, loader: Loader, preprocessor: Preprocessor, model: Callable[[Tensor], Tensor], labels: Labels
    ) -> Self:
        scale, shift = (Tensor(values, dtype=F32) for values in (preprocessor.scale, preprocessor.shift))

        def trace(size: int) -> tuple[Tensor, Tensor]:
            pixels = Tensor.of(
                placeholder((size, *preprocessor.size, 3), U8, loader.device, Variable(0, size))
            )
            return pixels, model(channels_first(pixels.astype(F32) * scale + shift))

        async def record_size(size: int) -> Capture:
            pixels, logits = trace(size)
            return await Capture.record(loader.device.backend, [pixels.node], [logits.node])

        async def record_all(backend: Backend) -> dict[int, Capture]:
            _, logits = trace(1)
            labels.check_width(logits.size)
            most = _most_images(logits, backend)
            sizes = sorted({min(size, most) for size in (GPU_SIZES if backend.is_gpu else OTHER_SIZES)})
            return await loader.record(sizes, sizes[0], record_size)

        return cls(preprocessor, await loader.device.run(record_all), len(labels.names))

    def cost(self, item: object) -> int:
        return 1

    def is_quick(self, items: Sequence[object]) -> bool:
        return all(isinstance(item, Pixels) for item in items)

    def prepare(self, items: Sequence[object], options: Sequence[None]) -> list[Pixels | Exception]:
        if len(items) == 1 or self.is_quick(items):
            return list(map(self._prepare, items))
        with Executor(DECODERS, "asyncgrad-image") as pool:
            return list(pool.map(self._prepare, items))

    def _prepare(self, item: object) -> Pixels | Exception:
        try:
            return item if isinstance(item, Pixels) else Pixels(self.preprocessor(item)[None], 0)
        except InputError as error:
            return own_copy(error)  # Its traceback would keep the decoded image alive.

    async def run(self, prepared: Sequence[Pixels]) -> Array:
        (whole, first), count = prepared[0], len(prepared)
        if all(images is whole and place == first + step for step, (images, place) in enumerate(prepared)):
            pixels = np.ascontiguousarray(whole[first : first + count])
        else:
            pixels = np.stack([images[place] for images, place in prepared])
        capture = next(capture for size, capture in self.captures.items() if size >= count)
        capture([pixels], (count,))
        return (await capture.read(rows=count)).reshape(count, self.width)


def _most_images(logits: Tensor, backend: Backend) -> int:
    """The largest batch whose every tensor can be indexed and bound, given the graph for one image."""
    nodes = [node for node in toposort([logits.node]) if node.rows]
    stored = max(backend.nbytes(node) for node in nodes if node.op not in (Op.VIEW, Op.PAD))
    return max(
        min(backend.allocator.max_buffer // stored, MAX_ELEMENTS // max(node.size for node in nodes)), 1
    )
