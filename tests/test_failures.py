"""Memory runs out, a device fails, or a checkpoint is wrong: every caller hears, and nobody hangs."""

import asyncio
import copy
import itertools
import pickle
from dataclasses import replace

import numpy as np
import pytest
import wgpu
from conftest import open_device
from serving import (
    assert_greedy,
    at_rest,
    no_cycle_collector,
    prompt,
    returns_to,
    save_bert,
    save_llama,
    together,
)

from asyncgrad import (
    AsyncgradError,
    CheckpointError,
    Device,
    DeviceError,
    DeviceLostError,
    Embedder,
    Generator,
    OutOfMemoryError,
    Tensor,
    UnsupportedError,
)
from asyncgrad.backends.cpu.program import CPUProgram
from asyncgrad.backends.webgpu import adapters, native, queue


def refuse_allocations(patch, device, refuses):
    """Make the device itself run out, as each backend's library reports it, whenever `refuses(size)`."""
    allocator = device.backend.allocator
    if device.name == "cpu":
        owner, name, error = allocator, "alloc", MemoryError
    else:
        owner, name, error = device.backend.device, "create_buffer", wgpu.GPUValidationError
    real = getattr(owner, name)

    def create(*args, **options):
        if refuses(args[0] if args else options["size"]):
            raise error("Not enough memory left")
        return real(*args, **options)

    patch.setattr(owner, name, create)


async def test_running_out_at_any_point_of_a_load_raises_and_keeps_nothing(serving_device, tiny_llama):
    device, errors = serving_device, []
    start = await at_rest(device)
    for allowed in range(0, 1000, 5):
        await device.free_cache()
        with pytest.MonkeyPatch.context() as patch, no_cycle_collector():
            count = itertools.count()
            refuse_allocations(patch, device, lambda _: next(count) >= allowed)  # noqa: B023
            try:
                llm = await Generator.load(tiny_llama, device=device)
                break
            except OutOfMemoryError as error:
                errors.append(error)  # A caller that holds the error must still have room for another try.
                await device.synchronize()
                await returns_to(device, start)
    async with llm:
        assert_greedy([300], (await llm.generate([300], max_tokens=20)).token_ids, 20)
    assert len(errors) > 5
    assert all("the device is full" in str(error) for error in errors)


async def test_every_memory_limit_either_works_or_says_why_not(backend_name, tiny_llama):
    device, outcomes = await open_device(backend_name, memory_limit=1 << 30), []
    for limit in range(100_000, 500_000, 20_000):
        await device.free_cache()
        device.backend.allocator.limit = limit
        try:
            async with await Generator.load(tiny_llama, device=device) as llm:
                assert_greedy([300], (await llm.generate([300], max_tokens=3)).token_ids, 3)
            outcomes.append(True)
        except OutOfMemoryError as error:
            assert "memory_limit" in str(error)
            outcomes.append(False)
        await returns_to(device, 0)
        assert device.memory().peak <= limit
    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {False, True}


async def test_kv_memory_that_could_not_grow_once_grows_later(tiny_generator):
    llm, ids = tiny_generator, prompt(0, 200)
    await llm.device.free_cache()
    with pytest.MonkeyPatch.context() as patch:
        refuse_allocations(patch, llm.device, lambda size: size > 4 * 1024)  # Four pages of one pool.
        small, large = await together(llm.generate(ids[:30], max_tokens=20), llm.generate(ids, max_tokens=5))
    assert_greedy(ids[:30], small.token_ids, 20)
    assert isinstance(large, OutOfMemoryError)
    assert_greedy(ids, (await llm.generate(ids, max_tokens=5)).token_ids, 5)


async def test_a_kernel_that_runs_out_of_host_memory_leaves_the_model_usable(tiny_llama):
    llm, ids, run = (
        await Generator.load(tiny_llama, device=await open_device("cpu")),
        prompt(1, 40),
        CPUProgram.__call__,
    )
    for failing in (0, 5, 40):
        count = itertools.count()

        def flaky(*args):
            if next(count) == failing:  # noqa: B023
                raise MemoryError
            run(*args)

        with pytest.MonkeyPatch.context() as patch, pytest.raises(OutOfMemoryError):
            patch.setattr(CPUProgram, "__call__", flaky)
            await llm.generate(ids, max_tokens=10)
        assert_greedy(ids, (await llm.generate(ids, max_tokens=10)).token_ids, 10)


def raising(error):
    def fail(*_):
        raise error

    return fail


FAILURES = {
    "kernel": ("cpu", CPUProgram, "__call__", raising(SystemError())),
    "submit": ("webgpu", native, "submit", raising(wgpu.GPUInternalError("Parent device is lost"))),
    "map": ("webgpu", native, "when_mapped", lambda _, __, callback: callback(False)),
    "read": ("webgpu", native, "take_mapped", raising(SystemError())),
}


@pytest.mark.parametrize("failure", FAILURES)
async def test_device_loss_reaches_every_waiter_and_the_name_opens_anew(
    failure, tiny_llama, tiny_bert, monkeypatch
):
    name, *injected = FAILURES[failure]
    monkeypatch.setattr(Device, "_shared", {})
    llm, embedder = await Generator.load(tiny_llama, device=name), await Embedder.load(tiny_bert, device=name)
    whole, pieces = (await llm.generate([300], max_tokens=90, ignore_eos=True)).text, []

    async def read():
        async for piece in stream:
            pieces.append(piece)

    stream = llm.stream([300], ignore_eos=True)
    pieces.append(await anext(stream))
    calls = [asyncio.create_task(embedder.embed(["a"] * 1_000_000))]
    calls += [asyncio.create_task(llm.generate([seed], ignore_eos=True)) for seed in range(5)]
    await embedder.embed("a")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*injected)
        outcomes = await together(*calls, read())
    outcomes += await together(llm.generate("a"), embedder.embed("a"), llm.device.synchronize())
    assert [type(each) for each in outcomes] == [DeviceLostError] * 10
    assert whole.startswith("".join(pieces))
    await llm.aclose()
    await embedder.aclose()
    fresh = Tensor(np.ones(5000, "f4"), device=name).sum()
    assert await fresh.item() == 5000
    assert fresh.device is not llm.device


async def test_a_gpu_that_goes_quiet_is_given_up(tiny_bert, monkeypatch):
    async with await open_device("webgpu") as device, await Embedder.load(tiny_bert, device=device) as model:
        device.backend.queue._can_stall = True
        monkeypatch.setattr(queue, "PATIENCE", 0.1)
        monkeypatch.setattr(native, "when_mapped", lambda *_: None)
        monkeypatch.setattr(native, "when_idle", lambda *_: None)
        outcomes = await together(model.embed("a"), model.embed(["b"] * 9), device.synchronize())
        assert [type(each) for each in outcomes] == [DeviceLostError] * 3
        assert "has not answered for 0.1 seconds" in str(outcomes[0])
        assert not device.backend.queue._waiting  # Or it would be polled for ever.


async def test_with_only_a_software_adapter_gpu_refuses_and_auto_picks_the_cpu(
    tiny_bert, monkeypatch, caplog
):
    describe = adapters.describe
    monkeypatch.setattr(adapters, "describe", lambda *args: replace(describe(*args), software=True))
    monkeypatch.setattr(Device, "_shared", {})
    monkeypatch.delenv("ASYNCGRAD_DEVICE", raising=False)
    with pytest.raises(DeviceError, match=r"no GPU was found.*driver"):
        await Embedder.load(tiny_bert, device="gpu")
    assert (await Embedder.load(tiny_bert)).device.info.backend == "NumPy"
    assert "runs on the cpu" in caplog.text


LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n".encode()
DAMAGE = [
    ("model.safetensors", lambda data: data[:-100], r"model\.safetensors.*again"),
    ("model.safetensors", lambda _: LFS_POINTER, r"model\.safetensors.*pointer.*git lfs"),
    ("config.json", lambda data: data[:-1], r"config\.json"),
    ("config.json", lambda data: data.replace(b'"hidden_size": 32', b'"hidden_size": 64'), "shape"),
    (
        "config.json",
        lambda data: data.replace(b'"model_type": "', b'"model_type": "x'),
        "cannot run; use one of",
    ),
    ("tokenizer.json", lambda data: data[:500], "tokenizer files .* are broken"),
]


@pytest.mark.parametrize(("task", "save"), [(Embedder, save_bert), (Generator, save_llama)])
@pytest.mark.parametrize(("file", "damage", "message"), DAMAGE)
async def test_a_broken_checkpoint_gets_an_error_that_names_the_cause(
    task, save, file, damage, message, tmp_path
):
    path = save(tmp_path) / file
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(CheckpointError, match=message):
        await task.load(tmp_path, device="cpu")


async def test_a_wrong_name_or_task_gets_an_error_that_says_what_would_work(tiny_bert, tmp_path):
    with pytest.raises(CheckpointError, match="neither an existing folder nor a Hub id"):
        await Embedder.load(tmp_path / "missing", device="cpu")
    with pytest.raises(UnsupportedError, match=r"'bert' model.*llama"):
        await Generator.load(tiny_bert, device="cpu")
    with pytest.raises(ValueError, match="no device 'cuda'; use"):
        await Embedder.load(tiny_bert, device="cuda")
    with pytest.raises(TypeError, match="no option 'devcie'"):
        await Embedder.load(tiny_bert, devcie="cpu")


@pytest.mark.parametrize(
    "option",
    [{"max_waiting": 0}, {"max_waiting": True}, {"architecture": "bert"}, {"progress": asyncio.sleep}],
    ids=lambda option: next(iter(option)),
)
async def test_an_unusable_load_option_is_named(option, tiny_bert):
    with pytest.raises(AsyncgradError, match=next(iter(option))):
        await Embedder.load(tiny_bert, device="cpu", **option)


async def test_misuse_of_models_and_devices_says_what_to_do(tiny_bert):
    embedder = await Embedder.load(tiny_bert, device=await Device.open("cpu", memory_limit=np.int64(2**30)))
    for misuse, remedy in [
        (lambda: Generator("owner/model"), r"await Generator\.load"),
        (lambda: Device("cuda"), "use 'auto'"),
        (lambda: Device("cpu", memory_limit="1GB"), "positive integer"),
        (lambda: Device("webgpu", limits="small"), "must map"),
        (lambda: pickle.dumps(embedder), "in the process that uses them"),
        (lambda: copy.copy(embedder.device), "in the process that uses them"),
    ]:
        with pytest.raises(AsyncgradError, match=remedy):
            misuse()
