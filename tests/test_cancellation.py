"""Cancelling, closing or dropping anything at any moment returns its memory and disturbs nobody."""

import asyncio
import contextlib
import itertools
import threading
import time
import types
import weakref

import anyio
import numpy as np
import pytest
from conftest import open_device
from serving import (
    PATIENCE,
    assert_greedy,
    at_rest,
    held,
    no_cycle_collector,
    prompt,
    returns_to,
    text,
    together,
    until,
)

from asyncgrad import ClosedError, CompileError, Embedder, Generator, Tensor
from asyncgrad.backends.cpu.program import CPUProgram
from asyncgrad.runtime.worker import Inbox, shielded


@types.coroutine
def counting(coroutine, on_await):
    """Run a coroutine, calling `on_await` each time it is about to wait."""
    resume, value = coroutine.send, None
    while True:
        try:
            waited = resume(value)
        except StopIteration as stop:
            return stop.value
        finally:
            value = None
        on_await()
        try:
            resume, value = coroutine.send, (yield waited)
        except BaseException as error:
            resume, value = coroutine.throw, error


async def cancelled_at(number, kind, work):
    """Cancel `work()` at its `number`-th await. Says whether it got that far."""
    awaits, reached = itertools.count(), []

    def on_await():
        if next(awaits) == number:
            reached.append(True)
            asyncio.get_running_loop().call_soon(task.cancel if kind == "task" else scope.cancel)

    async def run():
        with scope:
            await counting(work(), on_await)

    scope = anyio.CancelScope()
    task = asyncio.create_task(run())
    (outcome,) = await together(task)
    assert outcome is None or (reached and isinstance(outcome, asyncio.CancelledError))
    task = outcome = None  # Its traceback leads back here, which would be a cycle of the test's own making.
    return bool(reached)


@pytest.fixture(params=["task", "scope"])
def kind(request):
    return request.param


async def at_every_await(kind, device, work):
    start = await at_rest(device)
    with no_cycle_collector():
        for number in itertools.count():
            reached = await cancelled_at(number, kind, work)
            await device.synchronize()
            await returns_to(device, start)
            if not reached:
                assert number > 0
                return


@pytest.mark.parametrize("task", [Embedder, Generator])
async def test_a_model_cancelled_at_any_await_of_its_life_leaves_nothing(
    kind, task, serving_device, tiny_bert, tiny_llama
):
    kept = []

    async def work():
        async with await task.load(
            tiny_bert if task is Embedder else tiny_llama, device=serving_device
        ) as model:
            kept.append(model)  # So that only closing it can free it.
            await (model.embed(["a", text(0, 20)]) if task is Embedder else model.generate("a", max_tokens=2))

    await at_every_await(kind, serving_device, work)


async def test_a_load_cancelled_at_any_progress_report_leaves_nothing(serving_device, tiny_llama):
    start, stages, errors = await at_rest(serving_device), set(), []

    async def load(number):
        reports, task = itertools.count(), asyncio.current_task()

        def progress(stage, done, total):
            if next(reports) == number:
                stages.add(stage)
                task.cancel()

        try:
            await (await Generator.load(tiny_llama, device=serving_device, progress=progress)).aclose()
        except asyncio.CancelledError as error:
            errors.append(error)

    with no_cycle_collector():
        for number in range(28):
            await together(load(number))
            await serving_device.synchronize()
            await returns_to(serving_device, start)
    assert stages == {"tokenizer", "weights", "compile"}


async def test_a_stream_cancelled_at_any_await_changes_no_later_answer(kind, tiny_generator):
    ids = prompt(0, 30)

    async def work():
        bystanders.append(asyncio.create_task(tiny_generator.generate(ids, max_tokens=8)))
        async with tiny_generator.stream(ids, max_tokens=6) as stream:
            async for _ in stream:
                pass

    bystanders = []
    await at_every_await(kind, tiny_generator.device, work)
    for done in await together(*bystanders, tiny_generator.generate(ids, max_tokens=8)):
        assert_greedy(ids, done.token_ids, 8)


async def test_a_tensor_cancelled_at_any_await_can_still_be_read(kind, serving_device):
    array = np.random.default_rng(0).normal(size=(40, 40)).astype("f4")
    tensors = []

    async def work():
        x = Tensor(array, device=serving_device)
        tensors.append((x @ x.T).max(-1))
        await tensors[-1].numpy()

    start = await at_rest(serving_device)
    assert await cancelled_at(0, kind, work)
    np.testing.assert_allclose(await tensors.pop().numpy(), (array @ array.T).max(-1), rtol=1e-5)
    await returns_to(serving_device, start)


async def test_cancelling_a_long_computation_on_the_cpu_stops_it(monkeypatch):
    device, ran, run = await open_device("cpu"), [], CPUProgram.__call__

    def slowly(*args):
        ran.append(time.sleep(0.005))
        run(*args)

    monkeypatch.setattr(CPUProgram, "__call__", slowly)
    x = weight = Tensor(np.eye(8, dtype="f4"), device=device)
    for _ in range(1000):
        x = x @ weight
    reading = asyncio.create_task(x.numpy())
    await until(lambda: len(ran) > 40)
    reading.cancel()
    await asyncio.wait([reading])
    await device.synchronize()
    assert len(ran) < 500


async def test_a_timeout_returns_while_the_device_is_stuck(tiny_generator, tiny_embedder):
    with held(tiny_generator.device):
        for call in (tiny_generator.generate("a"), tiny_embedder.embed("a")):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(call, 0.02)
    assert_greedy([300], (await tiny_generator.generate([300], max_tokens=3)).token_ids, 3)


async def test_a_reader_cancelled_mid_stream_returns_while_the_device_is_stuck(kind, tiny_generator):
    device, scope, reading = tiny_generator.device, anyio.CancelScope(), asyncio.Event()

    async def read():
        with scope:
            async with tiny_generator.stream([300], ignore_eos=True) as stream:
                await anext(stream)
                reading.set()
                await anyio.sleep_forever()

    start, task = await at_rest(device), asyncio.create_task(read())
    await reading.wait()
    with held(device):
        (task if kind == "task" else scope).cancel()
        done, _ = await asyncio.wait([task], timeout=PATIENCE / 2)
    assert done
    await returns_to(device, start)


@pytest.mark.parametrize("ending", ["close", "drop"])
async def test_a_stream_left_after_one_piece_holds_up_nobody_and_frees_its_memory(tiny_generator, ending):
    device, ids = tiny_generator.device, prompt(1, 40)
    start = await at_rest(device)
    with no_cycle_collector():
        stream = tiny_generator.stream(ids, ignore_eos=True)
        async for _ in stream:
            break
        assert_greedy(ids, (await tiny_generator.generate(ids, max_tokens=5)).token_ids, 5)
        sequence = stream._sequence
        if ending == "close":
            await stream.aclose()
        del stream
        await until(lambda: sequence.outcome)
        assert isinstance(sequence.outcome, ClosedError)
        await returns_to(device, start)


@pytest.mark.parametrize("closed", ["models", "device"])
async def test_closing_gives_calls_in_flight_a_clear_error(backend_name, tiny_bert, tiny_llama, closed):
    device = await open_device(backend_name)
    embedder, llm = (
        await Embedder.load(tiny_bert, device=device),
        await Generator.load(tiny_llama, device=device),
    )
    stream = llm.stream("a", ignore_eos=True)
    await anext(stream)

    async def read():
        return [piece async for piece in stream]

    calls = [asyncio.create_task(embedder.embed(["a"] * 1_000_000))]
    calls += [asyncio.create_task(llm.generate([300], ignore_eos=True)) for _ in range(3)]
    await embedder.embed("a")
    for each in (embedder, llm, llm) if closed == "models" else (device, device):
        await each.aclose()
    outcomes = await together(*calls, read(), embedder.embed("a"), llm.generate("a"))
    assert [type(each) for each in outcomes] == [ClosedError] * 7
    if closed == "models":
        await returns_to(device, 0)
        assert await (Tensor([1.0], device=device) + 1).item() == 2


async def test_dropped_models_free_their_memory_without_the_cycle_collector(
    serving_device, tiny_bert, tiny_llama
):
    await at_rest(serving_device)
    start = serving_device.memory()
    with no_cycle_collector():
        embedder = await Embedder.load(tiny_bert, device=serving_device)
        llm = await Generator.load(tiny_llama, device=serving_device)
        await embedder.embed("a")
        async for _ in llm.stream("a"):
            break
        for call in (embedder.embed([None]), llm.generate("a", top_p=3)):
            with contextlib.suppress(ValueError):
                await call
        del embedder, llm, call
        await returns_to(serving_device, start.in_use)
        await until(lambda: serving_device.memory().buffers == start.buffers)


async def test_a_dropped_device_ends_its_threads_and_frees_its_cache(backend_name, tiny_llama):
    before = set(threading.enumerate())
    with no_cycle_collector():
        device = await open_device(backend_name)
        threads = [each for each in set(threading.enumerate()) - before if each.name.startswith("asyncgrad")]
        llm = await Generator.load(tiny_llama, device=device)
        async for _ in llm.stream("a"):
            break
        allocator, alive = device.backend.allocator, weakref.ref(device)
        del llm, device
        await until(lambda: not alive() and not any(thread.is_alive() for thread in threads))
    assert threads
    assert allocator.memory()[:2] == (0, 0)


async def test_a_callback_that_raises_does_not_strand_those_after_it():
    errors, ran = [], asyncio.Event()
    asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context["exception"]))
    Inbox.current().post(lambda: 1 // 0)
    Inbox.current().post(ran.set)
    await until(ran.is_set)
    assert [type(error) for error in errors] == [ZeroDivisionError]


async def test_an_error_that_comes_after_its_caller_was_cancelled_is_not_logged(monkeypatch, caplog):
    began, cancelled = threading.Event(), threading.Event()

    async def fail(*_):
        began.set()
        await asyncio.to_thread(cancelled.wait)
        raise CompileError("too late to matter")

    async with await open_device("cpu") as device:
        monkeypatch.setattr(device.backend.compiler, "compile", fail)
        call = asyncio.create_task((Tensor([1.0, 2.0], device=device) * 2).numpy())
        await asyncio.to_thread(began.wait)
        call.cancel()
        await asyncio.wait([call])
        await device.synchronize()
        cancelled.set()
        with pytest.raises(CompileError):
            await (Tensor([1.0, 2.0], device=device) * 2).numpy()
    assert not caplog.records


async def test_a_task_cancelled_while_it_waits_for_shared_work_is_freed_at_once():
    with no_cycle_collector():
        task = asyncio.create_task(shielded(shared := asyncio.get_running_loop().create_future()))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.sleep(0.001)
        assert task.cancelled() and not shared.done()
        task = weakref.ref(task)
        assert task() is None
