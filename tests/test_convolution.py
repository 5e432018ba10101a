"""Convolution and pooling, against PyTorch."""

import numpy as np
import pytest

import asyncgrad
from asyncgrad import InputError, ShapeError, Tensor, conv2d, max_pool2d
from tests.references import media


@pytest.mark.parametrize("number", range(len(media.OPERATIONS)), ids=lambda n: media.OPERATIONS[n][0])
async def test_an_operation_matches_pytorch(number, device):
    name, shapes, options = media.OPERATIONS[number]
    tensors = [Tensor(values, device=device) for values in media.operands(shapes)]
    actual = await getattr(asyncgrad, name)(*tensors, **options).numpy()
    np.testing.assert_allclose(actual, media.arrays()[f"operation {number}"], atol=1e-4, strict=True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, w: conv2d(x, w[:, :2]), ShapeError, r"\(4, 2, 3, 3\)"),
        (lambda x, w: conv2d(x, w, dilation=3), ShapeError, "does not fit"),
        (lambda x, w: conv2d(x, w, stride=0), InputError, "stride"),
        (lambda x, w: conv2d(x, w, stride=2, padding="same"), InputError, "a stride of 1"),
        (lambda x, w: max_pool2d(x[0, 0], 2), ShapeError, "height, width"),
        (lambda x, w: max_pool2d(x, 2, padding=2), InputError, "padding"),
    ],
)
def test_bad_geometry_is_refused_with_the_reason(call, error, message):
    x, weight = (Tensor(values, device="cpu") for values in media.operands([(1, 3, 5, 5), (4, 3, 3, 3)]))
    with pytest.raises(error, match=message):
        call(x, weight)
