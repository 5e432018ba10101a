import gc
import sys
import weakref

import pytest

from asyncgrad import Embedder, OutOfMemoryError
from asyncgrad.runtime import gil
from asyncgrad.runtime.gil import sharing_the_gil
from tests.conftest import open_device


@pytest.fixture(autouse=True)
def as_in_a_new_process(monkeypatch):
    monkeypatch.setattr(gil, "_ageings", 0)


def test_the_collector_resumes_when_the_last_of_overlapping_pauses_ends():
    first, second = sharing_the_gil(), sharing_the_gil()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert not gc.isenabled()
    assert gc.isenabled()


@pytest.mark.parametrize("microseconds", [100, 1001, 5000, 7919])
def test_the_switch_interval_is_never_raised_and_returns(microseconds):
    usual = sys.getswitchinterval()
    sys.setswitchinterval((microseconds + 0.5) / 1e6)
    try:
        with sharing_the_gil():
            assert round(sys.getswitchinterval() * 1e6) == min(microseconds, 500)
        assert round(sys.getswitchinterval() * 1e6) == microseconds
    finally:
        sys.setswitchinterval(usual)


def test_what_a_spell_builds_is_old_but_can_be_collected():
    with sharing_the_gil():
        built = [[]]
    assert any(each is built for each in gc.get_objects(generation=2))


def test_repeated_spells_do_not_keep_the_apps_garbage():
    class Cycle:
        def __init__(self):
            self.itself = self

    gc.collect()
    garbage = []
    for _ in range(40):
        with sharing_the_gil():
            garbage.append(weakref.ref(Cycle()))
        _ = [[] for _ in range(2 * gc.get_threshold()[0])]  # The app works on.
    assert sum(each() is not None for each in garbage) <= gil.MOST_AGEINGS


def test_an_interval_that_the_app_sets_meanwhile_stays():
    usual = sys.getswitchinterval()
    with sharing_the_gil():
        sys.setswitchinterval(0.02)
    chosen = sys.getswitchinterval()
    sys.setswitchinterval(usual)
    assert chosen == pytest.approx(0.02)


def test_what_the_app_froze_stays_frozen():
    kept = [[]]
    gc.freeze()
    try:
        with sharing_the_gil():
            pass
        assert not any(each is kept for each in gc.get_objects())
    finally:
        gc.unfreeze()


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
