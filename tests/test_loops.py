"""Any event loop, in any thread, and processes that fork or exit at a bad moment."""

import asyncio
import os
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio
import numpy as np
import pytest
from serving import PATIENCE, assert_greedy, at_rest, prompt, returns_to, together

from asyncgrad import Embedder, Generator
from asyncgrad.checkpoint.weights import Stored
from asyncgrad.runtime.compiler import Compiler
from asyncgrad.tasks.encoding import TextJob
from asyncgrad.tasks.tokenizer import Tokenizer

LOOPS = {"asyncio": anyio.run, "trio": partial(anyio.run, backend="trio")}
if sys.platform != "win32":
    LOOPS["uvloop"] = partial(anyio.run, backend_options={"use_uvloop": True})


async def serve(llm, embedder, seed):
    async def one(ids):
        with anyio.move_on_after(0.002):
            await llm.generate(ids, ignore_eos=True)
        async with llm.stream(ids, max_tokens=6) as stream:
            assert "".join([piece async for piece in stream]) == stream.result.text
        assert_greedy(ids, stream.result.token_ids, 6)
        alone, listed = await embedder.embed_tokens([ids]), await embedder.embed_tokens([[5], ids])
        np.testing.assert_allclose(alone[0], listed[1], atol=1e-5)

    with anyio.fail_after(PATIENCE):
        async with anyio.create_task_group() as group:
            for length in range(5, 9):
                group.start_soon(one, prompt(seed + length, length))


@pytest.mark.parametrize("loop", LOOPS)
def test_models_are_opened_used_and_closed_in_successive_loops(loop, serving_device, tiny_llama, tiny_bert):
    run, start, stages = LOOPS[loop], anyio.run(at_rest, serving_device), set()
    llm = run(
        partial(
            Generator.load, tiny_llama, device=serving_device, progress=lambda stage, *_: stages.add(stage)
        )
    )
    embedder = run(partial(Embedder.load, tiny_bert, device=serving_device))
    for seed in (0, 10):
        run(serve, llm, embedder, seed)
    stream = llm.stream([300], max_tokens=4)
    pieces = [run(stream.__anext__) for _ in range(4)]
    assert "".join(pieces) == run(partial(llm.generate, [300], max_tokens=4)).text
    run(llm.aclose)
    run(embedder.aclose)
    run(returns_to, serving_device, start)
    assert stages == {"tokenizer", "weights", "compile"}


def test_loops_in_several_threads_share_models(tiny_generator, tiny_embedder):
    with ThreadPoolExecutor() as threads:
        runs = [
            threads.submit(run, serve, tiny_generator, tiny_embedder, 10 * seed)
            for seed, run in enumerate(LOOPS.values())
        ]
    assert [run.exception() for run in runs] == [None] * len(LOOPS)


def test_a_loop_that_closes_with_calls_in_flight_disturbs_nobody(tiny_generator):
    async def abandon():
        tasks = [asyncio.create_task(tiny_generator.generate([seed], ignore_eos=True)) for seed in range(4)]
        await tiny_generator.generate([300], max_tokens=1)
        return tasks

    start = asyncio.run(at_rest(tiny_generator.device))
    assert all(task.cancelled() for task in asyncio.run(abandon()))
    assert_greedy([300], asyncio.run(tiny_generator.generate([300], max_tokens=5)).token_ids, 5)
    asyncio.run(returns_to(tiny_generator.device, start))


async def test_sync_endpoints_that_hold_every_worker_thread_still_get_answers(tiny_generator):
    anyio.to_thread.current_default_thread_limiter().total_tokens = 2
    endpoint = partial(anyio.from_thread.run, partial(tiny_generator.generate, [300], max_tokens=2))
    for done in await together(*[anyio.to_thread.run_sync(endpoint) for _ in range(4)]):
        assert_greedy([300], done.token_ids, 2)


async def test_a_heartbeat_ticks_during_every_slow_stage(serving_device, tiny_bert, monkeypatch):
    """Each stage waits for a beat, which would never come if it ran on the event loop."""
    ticked, stages = threading.Event(), {}

    def wait_for_a_beat(owner, name):
        real = getattr(owner, name)

        def waiting(*args, **options):
            if name not in stages:
                stages[name] = False
                ticked.clear()
                stages[name] = ticked.wait(PATIENCE)
            return real(*args, **options)

        monkeypatch.setattr(owner, name, waiting)

    async def beat():
        while True:
            await asyncio.sleep(0.001)
            ticked.set()

    slow = {"load": Tokenizer, "read": Stored, "compile_cached": Compiler, "prepare": TextJob, "run": TextJob}
    for name, owner in slow.items():
        wait_for_a_beat(owner, name)
    beating = asyncio.create_task(beat())
    async with await Embedder.load(tiny_bert, device=serving_device) as embedder:
        await embedder.embed(["some maps"] * 1000)
    beating.cancel()
    assert stages == dict.fromkeys(slow, True)


PREAMBLE = """
import asyncio, os, sys
from asyncgrad import AsyncgradError, Device, Embedder, Generator
name, llama, bert = sys.argv[1:]
llm = asyncio.run(Generator.load(llama, device=name))
embedder = asyncio.run(Embedder.load(bert, device=name))
"""


@pytest.fixture
def script(backend_name, tiny_llama, tiny_bert):
    """Runs code in a new process that has both models, and must end cleanly. Gives the words it prints."""

    def run(code):
        source = PREAMBLE + textwrap.dedent(code)
        command = [
            sys.executable,
            "-W",
            "ignore::DeprecationWarning",
            "-c",
            source,
            backend_name,
            tiny_llama,
            tiny_bert,
        ]
        done = subprocess.run(command, capture_output=True, text=True, timeout=4 * PATIENCE)
        assert done.returncode == 0, done.stderr
        assert "Traceback" not in done.stderr
        return done.stdout.split()

    return run


def test_a_process_exits_cleanly_with_unclosed_models_at_work(script):
    printed = script("""
        async def main():
            streams = [llm.stream([seed] * 200, ignore_eos=True) for seed in range(50)]
            tasks = [asyncio.ensure_future(anext(stream)) for stream in streams]
            huge = asyncio.create_task(embedder.embed(["a b c"] * 5_000_000))
            await tasks[0]
            print(huge.done())
            return streams, huge
        loop = asyncio.new_event_loop()  # Left open, so that nothing is cancelled.
        kept = loop.run_until_complete(main())
    """)
    assert printed == ["False"]


def test_an_app_in_another_thread_goes_on_after_the_main_one_returns(script):
    printed = script("""
        import threading
        import numpy as np
        from asyncgrad import Tensor
        async def main():
            late, ones = await Embedder.load(bert, device=name), np.ones((1024, 256), np.float32)
            print((await late.embed(["a b c " * 5] * 500)).shape[0])
            print((await (Tensor(ones, device=name) * 3).numpy() == 3).all())
        threading.Thread(target=lambda: threading.main_thread().join() or asyncio.run(main())).start()
    """)
    assert printed == ["500", "True"]


def test_an_exit_waits_for_the_cpu_kernel_that_is_running(script):
    """BLAS frees its memory at exit, which crashes a thread that is still using it."""
    printed = script("""
        import threading, time
        from asyncgrad import Tensor
        from asyncgrad.backends.cpu import routines
        from asyncgrad.runtime import worker
        worker.EXIT_GRACE, began = 0.1 if name == "cpu" else 0.5, threading.Event()
        routines.matmul = lambda a, b: began.set() or time.sleep(1) or print("finished") or a @ b
        async def main():
            x = Tensor([[1.0, 2.0], [3.0, 4.0]], device="cpu")
            product = asyncio.create_task((x @ x).numpy())
            await asyncio.to_thread(began.wait)
        asyncio.run(main())
    """)
    assert printed == ["finished"]


def test_an_exit_waits_for_a_driver_call_that_starts_as_the_process_ends(script):
    """A failed load leaves its device opening, and NVIDIA's driver crashes if the process ends inside it."""
    printed = script("""
        import atexit, threading, time
        from asyncgrad import Device
        from asyncgrad.backends.webgpu import adapters
        began = threading.Event()
        adapters.find_adapters = lambda: began.set() or time.sleep(0.5) or print("finished") or []
        atexit.register(lambda: asyncio.run(Device("webgpu").start_opening()) or began.wait(30))
    """)
    assert printed == ["finished"]


def test_an_exit_waits_for_an_abandoned_search_for_devices(script):
    printed = script("""
        import threading, time
        from asyncgrad import Device
        from asyncgrad.backends.webgpu import adapters
        began = threading.Event()
        adapters.find_adapters = lambda: began.set() or time.sleep(0.5) or print("finished") or []
        threading.Thread(target=asyncio.run, args=[Device.available()], daemon=True).start()
        began.wait(30)
    """)
    assert printed == ["finished"]


def test_no_device_opens_once_the_exit_has_stopped_the_others():
    code = """
        import asyncio, atexit, asyncgrad
        @atexit.register  # Before the library's own handler is, so it runs after it.
        def late():
            try:
                asyncio.run(Device.open("webgpu"))
            except asyncgrad.ClosedError as error:
                print(error)
        from asyncgrad import Device
    """
    printed = subprocess.check_output([sys.executable, "-c", textwrap.dedent(code)], text=True, timeout=60)
    assert printed == "no device can open, because the interpreter is exiting\n"


if hasattr(os, "fork"):

    def test_a_child_forked_during_a_shared_kernel_has_all_of_blas(script):
        printed = script("""
            from threadpoolctl import threadpool_info, threadpool_limits
            from asyncgrad.backends.cpu.blocks import team
            def fork(rows):
                if not os.fork():
                    print(threadpool_info()[0]["num_threads"], flush=True)
                    os._exit(0)
                os.wait()
            threadpool_limits(3)
            team().share(fork, [slice(1)])
        """)
        assert printed == ["3"]

    def test_a_forked_child_is_refused_at_once_and_the_parent_goes_on(script, backend_name):
        printed = script("""
            before = asyncio.run(embedder.embed("a"))
            if not os.fork():
                for call in (embedder.embed("a"), llm.generate("a"), Embedder.load(bert, device=name)):
                    try:
                        print((asyncio.run(asyncio.run(call).embed("a")) == before).all())
                    except AsyncgradError as error:
                        print("refused" if "forked" in str(error) else error)
                sys.stdout.flush()
                os._exit(0)
            print(os.wait()[1], (asyncio.run(embedder.embed("a")) == before).all())
        """)
        assert printed == ["refused", "refused", "True" if backend_name == "cpu" else "refused", "0", "True"]
