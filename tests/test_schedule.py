"""Building and scheduling take work in proportion to the graph. Lines run stand in for time."""

import sys

import pytest

from asyncgrad import Tensor, concatenate, layer_norm
from asyncgrad.engine.schedule import schedule


def leaf():
    return Tensor([[1.0] * 4] * 4)


def assigned(x, _):
    x[1] = x[2] + 1
    return x


STEPS = {
    "chain": lambda x, _: x + 1,
    "diamonds": lambda x, _: x.exp() + x.tanh(),
    "many leaves": lambda x, _: x + leaf(),
    "shared weight": lambda x, shared: x + layer_norm(x) @ shared,
    "side by side": lambda x, shared: x + (shared @ leaf()).sum(),
    "growing": lambda x, _: concatenate([x, leaf()]),
    "views": lambda x, _: x.T.reshape(2, 8).T.reshape(4, 4),
    "assignments": assigned,
}


def lines_run(step, count):
    lines = 0

    def trace(*_):
        nonlocal lines
        lines += 1
        return trace

    x, shared, previous = leaf(), leaf().exp(), sys.gettrace()
    sys.settrace(trace)
    try:
        for _ in range(count):
            x = step(x, shared)
        schedule([x.node], max_buffers=8, nbytes=lambda node: node.nbytes, is_resident=lambda _: False)
    finally:
        sys.settrace(previous)
    return lines


@pytest.mark.parametrize("shape", STEPS)
def test_ten_times_the_graph_is_ten_times_the_work(shape):
    assert lines_run(STEPS[shape], 500) < 10.3 * lines_run(STEPS[shape], 50)
