import gc

import pytest

from asyncgrad import Embedder, OutOfMemoryError
from asyncgrad.runtime.collector import collector_paused
from tests.conftest import open_device


def test_the_collector_resumes_when_the_last_of_overlapping_pauses_ends():
    first, second = collector_paused(), collector_paused()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert not gc.isenabled()
    assert gc.isenabled()


async def test_a_load_leaves_the_collector_off_if_the_app_turned_it_off(tiny_bert):
    gc.disable()
    try:
        async with await Embedder.load(tiny_bert, device="cpu"):
            assert not gc.isenabled()
    finally:
        gc.enable()


async def test_a_load_that_fails_while_compiling_resumes_the_collector(tiny_bert, monkeypatch):
    states = []

    async def record(*_):
        states.append(gc.isenabled())
        raise OutOfMemoryError("no room")

    monkeypatch.setattr("asyncgrad.engine.jit.Capture.record", record)
    with pytest.raises(OutOfMemoryError):
        await Embedder.load(tiny_bert, device=await open_device("cpu"))
    assert states == [False]
    assert gc.isenabled()
