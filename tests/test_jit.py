"""`jit` gives what the function itself would, whatever changes between calls."""

import asyncio
import dataclasses
import functools
import gc
import inspect
import math
import random
import sys
import types
from typing import NamedTuple

import numpy as np
import pytest
from conftest import open_device

from asyncgrad import InputError, InputTypeError, OutOfRangeError, Tensor, full, jit, nn, pad
from asyncgrad.engine.jit import Capture
from asyncgrad.fingerprint import Fingerprint

SCALE = 1
settings = types.ModuleType("settings")


@pytest.fixture
def tensor(device):
    return lambda values, dtype="float32": Tensor(values, dtype=dtype, device=device)


@pytest.fixture
def recordings(monkeypatch):
    """Each capture that is recorded."""
    made, record = [], Capture.record

    async def counted(*args):
        made.append(None)
        return await record(*args)

    monkeypatch.setattr(Capture, "record", counted)
    return made


async def result(call):
    return await (await call).tolist()


async def test_earlier_results_stay_intact(tensor, recordings):
    step = jit(lambda x: x + 1)
    results = [await step(tensor(number)) for number in range(5)]
    assert [await each.item() for each in results] == [1, 2, 3, 4, 5]
    assert len(recordings) == 1


async def test_changed_numbers_take_effect(tensor):
    step = jit(lambda x, k: x * k)
    assert [await result(step(tensor([2]), k)) for k in range(1, 6)] == [[2], [4], [6], [8], [10]]


async def test_numbers_that_keep_changing_are_not_recorded_again(tensor, recordings):
    step = jit(lambda x, k: (pad(x * k, 1, constant_values=-k) + 1, x < k, full(2, k, dtype="bfloat16")))
    for k in range(40):
        found = [await each.tolist() for each in await step(tensor([9]), k)]
        assert found == [[1 - k, 9 * k + 1, 1 - k], [k > 9], [k, k]]
    assert len(recordings) == 2


async def test_5000_lazy_additions_need_no_recursion(backend_name):
    def chain(x):
        for _ in range(5000):
            x = x + 1
        return x

    zero = Tensor(0.0, device=backend_name)
    assert await chain(zero).item() == 5000
    assert await result(jit(chain)(zero)) == 5000


async def test_numbers_that_compare_equal_are_told_apart(tensor):
    step, x = jit(lambda x, k: x * k), tensor([True], "bool")
    assert [str((await step(x, k)).dtype) for k in (1, 1.0, True)] == ["int32", "float32", "bool"]
    sign = jit(lambda x, k: x + math.copysign(1, k))
    assert [await result(sign(tensor(0), k)) for k in (0.0, -0.0)] == [1, -1]


async def test_nan_takes_effect_and_is_recorded_once(tensor, recordings):
    step = jit(lambda x, k: x + k)
    for _ in range(2):
        assert math.isnan(await result(step(tensor(1), float("nan"))))
    assert len(recordings) == 1


async def test_changed_shapes_dtypes_and_devices_take_effect(device):
    step = jit(lambda x: (x + x).sum(-1))
    for shape, dtype, target in [
        ((2, 3), "float32", device),
        ((3, 2), "float32", device),
        ((3, 2), "int32", device),
        ((3, 2), "float16", device),
        ((3, 2), "float16", await open_device("cpu")),
    ]:
        array = np.arange(6, dtype=dtype).reshape(shape)
        found = await step(Tensor(array, device=target))
        assert (found.device, found.dtype) == (target, array.dtype)
        assert await found.tolist() == (2 * array).sum(-1).tolist()


async def test_arguments_may_be_lazy_views_repeated_or_large(tensor, recordings):
    step, array = jit(lambda a, b: a - 2 * b.T), np.arange(4.0).reshape(2, 2)
    x = tensor(array)
    assert await result(step(x.T, x + 1)) == (array.T - 2 * (array + 1).T).tolist()
    assert await result(step(await x.realize(), x[::-1])) == (array - 2 * array[::-1].T).tolist()
    assert len(recordings) == 1
    assert await result(step(x, x)) == (array - 2 * array.T).tolist()
    corner = jit(lambda x: x.reshape(-1)[-2:] + 1)
    for fill in (1, 2):
        assert await result(corner(tensor(np.full((600, 600), fill)))) == [fill + 1] * 2


def scaled(x):
    return x * SCALE


async def test_whatever_the_function_reads_takes_effect(tensor, monkeypatch):
    class Box:
        shared = 1

        @property
        def both(self):
            return self.own * self.shared

    cell, table, array, box, bias = 1, {"k": [1]}, np.ones(1), Box(), tensor([1])
    box.own = settings.factor = 1

    def fn(x):
        return scaled(x) * (cell * table["k"][0] * box.both * settings.factor) * Tensor(array) * bias

    step, x = jit(fn), tensor([1])
    found = [await result(step(x))]
    for change in (
        lambda: monkeypatch.setitem(globals(), "SCALE", 2),
        lambda: table["k"].insert(0, 2),
        lambda: array.fill(2),
        lambda: setattr(box, "own", 2),
        lambda: setattr(Box, "shared", 2),
        lambda: setattr(settings, "factor", 2),
        lambda: bias.__setitem__(0, 2),
    ):
        change()
        found.append(await result(step(x)))
    cell = 2
    found.append(await result(step(x)))
    bias = tensor([4])
    found.append(await result(step(x)))
    assert found == [[2**power] for power in range(10)]


@pytest.mark.parametrize("source", ["random", "numpy", "iterator", "counter", "file"])
async def test_a_function_that_differs_at_each_call_runs_at_each_call(source, tmp_path):
    numbers, count, path = iter(range(9)), 0, tmp_path / "number"

    def counter():
        nonlocal count
        count += 1
        return count

    draw = {
        "random": lambda: random.random(),
        "numpy": lambda: np.random.rand(),
        "iterator": lambda: next(numbers),
        "counter": counter,
        "file": lambda: float(np.loadtxt(str(path))),
    }[source]
    step, found = jit(lambda x: x + draw()), set()
    for number in range(3):
        path.write_text(str(number))
        found.add(await result(step(Tensor(0.0, device="cpu"))))
    assert len(found) == 3


@dataclasses.dataclass
class Options:
    gain: float


class Pair(NamedTuple):
    first: Tensor
    second: Tensor


class Scaler(nn.Module):
    def __init__(self, gain):
        self.layers, self.options = [nn.Linear(2, 2)], Options(gain)

    def forward(self, x):
        for _, layer in enumerate(self.layers):
            x = layer(x.astype(np.float32)) * math.sqrt(self.options.gain)
        return Pair(x, -x).first

    @jit
    def twice(self, x):
        return self(self(x))


def scaler(tensor, weight, gain=1):
    model = Scaler(gain)
    model.load_state_dict({"layers.0.weight": tensor(np.eye(2) * weight), "layers.0.bias": tensor([0, 0])})
    return model


async def test_a_replay_does_not_run_the_function():
    model = scaler(functools.partial(Tensor, device="cpu"), 2)
    step, ran = jit(functools.partial(lambda x, by: model(x) * by, by=2)), []
    await step(Tensor([1.0, 2.0]))
    sys.setprofile(lambda frame, *_: ran.append(frame.f_code.co_name))
    try:
        found = await step(Tensor([3.0, 4.0]))
    finally:
        sys.setprofile(None)
    assert "forward" not in ran
    assert await found.tolist() == [12, 16]


@dataclasses.dataclass
class Gain[T]:
    by: T


class Offset(NamedTuple):
    by: float


class Annotated:
    by: float = 2


@pytest.mark.parametrize("settings", [Gain(2), Offset(2), Annotated()])
def test_what_python_adds_to_a_class_does_not_force_a_trace(settings):
    before, after = Fingerprint(), Fingerprint()
    before.add(settings)
    inspect.get_annotations(type(settings))  # Python caches them in the class.
    after.add(settings)
    assert before.complete and before.tokens == after.tokens


async def test_modules_and_methods_follow_their_weights_and_settings(tensor, recordings):
    first, second, x = scaler(tensor, 2), scaler(tensor, 3), tensor([1, 2])
    assert [await result(model.twice(x)) for model in (first, second, first)] == [[4, 8], [9, 18], [4, 8]]
    assert len(recordings) == 1
    step = jit(first)
    assert await result(step(x)) == [2, 4]
    first.options.gain = 4
    assert await result(step(x)) == [4, 8]
    first.load_state_dict(dict(second.named_parameters()))
    assert await result(step(x)) == [6, 12]


async def test_nested_arguments_keywords_and_results(tensor):
    @jit
    def step(parts, *, extra):
        total = parts["a"][0] + parts["a"][1][0] * extra
        return {"pair": Pair(total, parts["a"][0]), "rest": [None, 3, Options(total * 2)]}

    for value in (1, 2):
        found = await step({"a": [tensor(value), (tensor(10),)]}, extra=2)
        assert [await each.item() for each in found["pair"]] == [20 + value, value]
        assert found["rest"][:2] == [None, 3]
        assert await found["rest"][2].gain.item() == 40 + 2 * value


async def test_tasks_and_threads_share_one_recording(tensor, recordings):
    step = jit(lambda x: x * 2 + 1)

    async def burst(first):
        return await asyncio.gather(*[result(step(tensor(first + number))) for number in range(20)])

    threads = [asyncio.to_thread(asyncio.run, burst(first)) for first in (20, 40)]
    found = await asyncio.gather(burst(0), *threads)
    assert np.ravel(found).tolist() == [2 * number + 1 for number in range(60)]
    assert len(recordings) == 1


async def test_cancelling_the_first_caller_strands_nobody(tensor):
    step = jit(lambda x: x * 77)
    calls = [asyncio.create_task(result(step(tensor(number)))) for number in range(3)]
    await asyncio.sleep(0)
    calls[0].cancel()
    assert await asyncio.gather(*calls[1:]) == [77, 154]


async def test_the_cache_keeps_only_the_recordings_used_last(recordings):
    device, step = await open_device("cpu"), jit(lambda x, k: x[k:] * 2, max_size=2)
    x = Tensor(np.ones(1000), device=device)
    for k in (1, 2, 1, 3, 1):
        await step(x, k)
    assert len(recordings) == 3
    await device.synchronize()
    level = device.memory().in_use
    for k in range(4, 40):
        await step(x, k)
    await device.synchronize()
    assert device.memory().in_use <= level
    del step
    gc.collect()
    assert device.memory().in_use == 0


async def test_recordings_give_way_when_memory_is_short(backend_name):
    device, step = await open_device(backend_name, memory_limit=4 << 20), jit(lambda x, k: x[k:] * k)
    for k in range(8):
        assert await (await step(Tensor(np.ones(150_000), device=device), k))[-1].item() == k


def store(cache, place, value):
    cache[place] = value
    return cache.sum()


async def test_assignments_are_replayed_and_older_tensors_keep_their_values(tensor):
    step, cache, earlier = jit(store), tensor([0, 0, 0]), []
    for place in range(3):
        earlier += [cache * 1, await cache.reshape(1, 3).realize()]
        assert await result(step(cache, tensor([place], "int32"), tensor(5))) == 5 * (place + 1)
    assert await cache.tolist() == [5, 5, 5]
    assert [(await each.numpy()).sum() for each in earlier] == [0, 0, 5, 5, 10, 10]


async def test_state_that_nothing_else_reads_stays_in_its_memory(tensor):
    step, cache, homes = jit(store), tensor(np.zeros(8)), []
    for place in range(6):
        await step(cache, tensor([place], "int32"), tensor(1))
        homes.append(cache.node.buffer.handle)
    assert all(home is homes[1] for home in homes[1:])
    assert await cache.tolist() == [1] * 6 + [0] * 2


async def test_one_recording_serves_several_states(tensor):
    @jit
    def swap(a, b):
        old = a * 1
        a[...] = b + 1
        b[...] = old

    a, b, c = tensor([1]), tensor([10]), tensor([100])
    for pair in ((a, b), (a, c), (a, b)):
        await swap(*pair)
    assert [await each.item() for each in (a, b, c)] == [2, 101, 11]


async def test_a_result_taken_between_two_assignments_is_kept(tensor):
    @jit
    def step(state, place):
        state[place] = 7
        between = state.reshape(1, 2)
        state[...] = state * 2
        return between

    state = tensor([1, 1])
    assert await result(step(state, tensor([0], "int32"))) == [[7, 1]]
    assert await state.tolist() == [14, 2]


def random_program(seed):
    """Assignments among three tensors, written so that NumPy can run it too."""
    rng = random.Random(seed)
    plan = [(rng.randrange(7), rng.randrange(3), rng.randrange(3)) for _ in range(5)]

    def program(tensors, row):
        kept = []
        for kind, first, second in plan:
            a, b = tensors[first], tensors[second]
            match kind:
                case 0:
                    a[row] = b[second]
                case 1:
                    a[...] = b
                case 2:
                    a[...] = b.T
                case 3:
                    a[1:, 0] = b[0, :2] + 1
                case 4:
                    a += b[row]
                case 5:
                    a[row] = first
                case 6:
                    kept.append(a.reshape(-1).copy() if isinstance(a, np.ndarray) else a.reshape(-1))
        return kept

    return program


async def test_random_assignments_agree_with_numpy(backend_name):
    device = await open_device(backend_name)
    for seed in range(150 if backend_name == "cpu" else 25):
        program, arrays = random_program(seed), list(np.arange(27.0).reshape(3, 3, 3))
        step, tensors = jit(program), [Tensor(array, device=device) for array in arrays]
        found, expected = [], []
        for row in (0, 2, 1, 0):
            found += await step(tensors, Tensor([row]))
            expected += program(arrays, [row])
        found = [await each.tolist() for each in found + tensors]
        assert found == [each.tolist() for each in expected + arrays], seed


async def test_concurrent_assignments_are_all_applied(tensor):
    total = tensor([0])

    @jit
    def count():
        total[...] = total + 1
        return total

    async def burst():
        return await asyncio.gather(*[result(count()) for _ in range(10)])

    found = await asyncio.gather(burst(), *[asyncio.to_thread(asyncio.run, burst()) for _ in range(2)])
    assert sorted(np.ravel(found)) == list(range(1, 31))


async def test_tensors_that_are_stored_away_or_hard_to_find_are_right(tensor):
    @dataclasses.dataclass(slots=True)
    class Hidden:
        total: Tensor

    hidden, kept = Hidden(tensor([0])), []

    @jit
    def step(x):
        local = x * 2
        local[0] = local[0] + 1
        kept.append(local)
        hidden.total[...] = hidden.total + local

    for value in (1, 2, 3):
        await step(tensor([value]))
    assert [await each.item() for each in kept] == [3, 5, 7]
    assert await hidden.total.item() == 15


async def test_a_bad_index_raises_and_assigns_nothing(tensor):
    pick, step, table = jit(lambda x, ids: x[ids]), jit(store), tensor([1, 2, 3])
    assert await result(pick(table, tensor([2], "int32"))) == [3]
    assert await result(step(table, tensor([0], "int32"), tensor(4))) == 9
    with pytest.raises(OutOfRangeError):
        await pick(table, tensor([3], "int32"))
    with pytest.raises(OutOfRangeError):
        await step(table, tensor([3], "int32"), tensor(9))
    assert await result(pick(table, tensor([0, 1, 2], "int32"))) == [4, 2, 3]


async def test_a_function_that_raises_assigns_nothing(tensor):
    @jit
    def step(x):
        x[0] = 5
        raise KeyError

    with pytest.raises(KeyError):
        await step(x := tensor([1]))
    assert await x.tolist() == [1]


async def test_empty_tensors_constants_and_jit_inside_jit(tensor):
    inner = jit(lambda x: x + 1)
    step = jit(lambda empty, x: (inner(empty), inner(x) + empty.sum(), x, Tensor.arange(2)))
    for value in (1, 2):
        found = await step(tensor(np.zeros((0, 3))), tensor([value]))
        assert found[0].shape == (0, 3)
        assert [await each.tolist() for each in found] == [[], [value + 1], [value], [0, 1]]


async def test_a_move_from_another_device_is_made_at_each_call(device):
    other, step = await open_device("cpu"), jit(lambda x: (x + 1).to(device) * 2)
    assert [await result(step(Tensor(value, device=other))) for value in (1, 2)] == [4, 6]


async def test_what_cannot_be_recorded_is_refused():
    async def reading(x):
        return await x.item()

    x, other = Tensor(1, device="cpu"), await open_device("cpu")
    with pytest.raises(InputTypeError, match="async"):
        await jit(reading)(x)
    with pytest.raises(InputTypeError, match="not set"):
        await jit(lambda x: {x.ndim})(x)
    with pytest.raises(InputError, match="one device"):
        await jit(lambda x: (x, x.to(other)))(x)
    with pytest.raises(InputError, match="max_size"):
        jit(scaled, max_size=0)
