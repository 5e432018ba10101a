"""Large steps on the cpu run in blocks of rows, which the small tensors of other tests never reach."""

import numpy as np
import pytest

from asyncgrad import Tensor

X = np.random.default_rng(0).standard_normal((601, 601)).astype(np.float32)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: x - x.mean(-1, keepdims=True),
        lambda x: x - x.mean(0, keepdims=True),
        lambda x: (x * 2).sum(-1),
        lambda x: (x + 1).T * (x + 1),
        lambda x: (x + 1)[::-1] * x,
        lambda x: (x + 1)[:, ::-1] * x,
        lambda x: (x + 1)[:, 1::2] * x[0, :300],
        lambda x: (x @ x[:500].T).clip(0, 9) + x[:, :1],
        lambda x: x[:600].reshape(2, 300, 601).max(1) / 0,
    ],
)
async def test_blocks_give_the_whole_result(formula):
    with np.errstate(divide="ignore"):
        expected = formula(X)
    np.testing.assert_allclose(await formula(Tensor(X, device="cpu")).numpy(), expected, atol=1e-3)
