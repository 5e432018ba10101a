"""Whatever the scheduler fuses, a graph gives what NumPy gives. ASYNCGRAD_FUZZ=20 tries 20 times as many."""

import asyncio
import os

import numpy as np
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st

from tests.graphs import Graph


def test_random_graphs_agree_with_numpy(device):
    count = (400 if device.name == "cpu" else 40) * int(os.environ.get("ASYNCGRAD_FUZZ", "1"))

    @settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(seed=st.integers(0, 2**32), steps=st.integers(1, 14))
    def check(seed, steps):
        graph = Graph(seed, steps, device)
        note("\n".join(graph.log))
        # Reading the last value must also leave an earlier one intact.
        for tensor, expected in (graph.pairs[-1], graph.random.choice(graph.pairs)):
            found = asyncio.run(tensor.to(device).numpy())
            assert (found.shape, found.dtype) == (expected.shape, tensor.dtype)
            np.testing.assert_array_equal(found.astype(np.float64), expected)

    check()
