"""What the tests of text models share."""

import numpy as np
import pytest

from asyncgrad import Tensor, nn
from asyncgrad.nn.paged import PAGE
from asyncgrad.tasks.loader import Loader
from tests.references.stored import reference
from tests.references.tiny_text import long_prompt, weights_of, write_checkpoint

ENCODERS = {row["name"]: row for row in reference("tiny_encoders")["models"]}
DECODERS = {row["name"]: row for row in reference("tiny_decoders")["models"]}
CUT = "was cut off"
# For a test that compiles many kernels, and that WebGPU's default limits do not bear on.
on_each_backend = pytest.mark.parametrize("device", ["cpu", "webgpu"], indirect=True)


def tiny(name, folder, **changes):
    """A tiny checkpoint in `folder`, with `changes` to its config."""
    row = (ENCODERS | DECODERS)[name]
    return write_checkpoint(folder, row["config"] | changes, weights_of(row["shapes"]))


async def last_logits(folder, length, device, dtype=None):
    """The first 64 logits after a seeded prompt. Generator only shows the token that wins."""
    loader = await Loader.start(folder, "Decoder", {"device": device, "dtype": dtype})
    model = await loader.model()
    await loader.weights(model)

    def tensor(values):
        return Tensor(values, device=device)

    (layers, *head), places, pages = model.cache_shape, np.arange(length), -(-length // PAGE)
    pools = [tensor(np.zeros((pages * PAGE, *head), np.float32)) for _ in range(2 * layers)]
    ranges = np.stack([0 * places, places + 1], 1)
    cache = nn.KVCache(pools, tensor(places), tensor(np.arange(pages)), tensor(ranges))
    return (await model(tensor(long_prompt(length)), tensor(places), cache, tensor([length - 1])).numpy())[
        0, :64
    ]


def assert_same_labels(actual, expected, tolerance):
    assert [[each.label for each in row] for row in actual] == [[name for name, _ in row] for row in expected]
    scores = [[each.score for each in row] for row in actual]
    np.testing.assert_allclose(
        scores, [[score for _, score in row] for row in expected], rtol=0, atol=tolerance
    )
