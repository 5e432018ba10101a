"""Generation, alone and in a crowd, checked against a NumPy Llama."""

import asyncio

import numpy as np
import pytest
from serving import (
    CONTEXT,
    PAGE_BYTES,
    VOCAB,
    assert_greedy,
    at_rest,
    leave_only,
    logits,
    piled_up,
    prompt,
    returns_to,
    save_llama,
    together,
    until,
    watch_steps,
    watch_tokenizer,
)

from asyncgrad import Generator, InputError, OverloadedError, UsageError
from asyncgrad.tasks.decoding import scheduler
from asyncgrad.tasks.decoding.sequence import MAX_UNREAD
from asyncgrad.tasks.decoding.step import HISTORY


@pytest.fixture
def llm(tiny_generator):
    return tiny_generator


async def checked(llm, ids, count):
    done = await llm.generate(ids, max_tokens=count, ignore_eos=True)
    assert_greedy(ids, done.token_ids, count)
    return done


async def all_checked(*calls):
    assert [each for each in await together(*calls) if isinstance(each, BaseException)] == []


@pytest.mark.parametrize("length", [1, 15, 16, 17, 300])
async def test_greedy_tokens_match_the_reference(llm, length):
    done = await checked(llm, prompt(length, length), 20)
    assert (done.prompt_tokens, done.finish_reason) == (length, "length")


async def test_generation_ends_with_the_context(llm):
    ids = prompt(0, CONTEXT - 3)
    done = await llm.generate(ids, ignore_eos=True)
    assert_greedy(ids, done.token_ids, 3)
    assert done.finish_reason == "length"


async def test_the_end_token_stops_and_is_not_text(llm, tmp_path):
    ids = prompt(1, 5)
    tokens = (await checked(llm, ids, 5)).token_ids
    first = tokens.index(tokens[-1])
    async with await Generator.load(
        save_llama(tmp_path, eos_token_id=tokens[-1]), device=llm.device
    ) as ending:
        done = await ending.generate(ids)
    assert (done.token_ids, done.finish_reason) == (tokens[: first + 1], "stop")
    assert done.text == (await checked(llm, ids, first)).text


async def test_stop_strings_cut_the_text_wherever_they_start(llm):
    ids = prompt(2, 6)
    whole = (await checked(llm, ids, 20)).text
    for start in range(0, len(whole) - 5, 4):
        stop = whole[start : start + 5]
        async with llm.stream(ids, max_tokens=20, stop=["never there", stop]) as stream:
            pieces = [piece async for piece in stream]
        assert "".join(pieces) == stream.result.text == whole[: whole.index(stop)]
        assert stream.result.finish_reason == "stop"
    held_back = await llm.generate(ids, max_tokens=20, stop=whole[-3:] + "never there")
    assert (held_back.text, held_back.finish_reason) == (whole, "length")


async def test_more_callers_than_a_step_holds_each_get_their_own_tokens(llm, monkeypatch):
    steps, start = watch_steps(monkeypatch), await at_rest(llm.device)
    await all_checked(*[checked(llm, prompt(seed, 1 + seed % 40), 8 + seed % 9) for seed in range(80)])
    assert max(map(len, steps)) > 8
    await returns_to(llm.device, start)


async def test_interleaved_streams_equal_their_solo_output(llm):
    prompts = prompt(3, 5), prompt(4, 20)
    streams = [llm.stream(ids, max_tokens=32, ignore_eos=True) for ids in prompts]
    texts = ["", ""]
    for _ in range(33):
        for place, stream in enumerate(streams):
            texts[place] += await anext(stream, "")
    assert texts == [(await checked(llm, ids, 32)).text for ids in prompts]


async def test_a_long_prompt_is_fed_between_the_tokens_of_others(llm, monkeypatch):
    monkeypatch.setattr(scheduler, "SHARED_CHUNK", 64)
    steps = watch_steps(monkeypatch, delay=0.002)
    flowing = asyncio.create_task(llm.generate(prompt(5, 3), ignore_eos=True))
    await until(lambda: steps)
    await checked(llm, prompt(6, 400), 1)
    flowing.cancel()
    chunks = [place for place, step in enumerate(steps) if step[0][0] == 400]
    assert len(chunks) == 7
    assert min(np.diff(chunks)) > 1


async def test_the_next_turn_computes_only_what_is_new(llm, monkeypatch):
    first = prompt(7, 100)
    second = first + (await checked(llm, first, 20)).token_ids + prompt(8, 10)
    steps = watch_steps(monkeypatch)
    await checked(llm, second, 4)
    assert steps[0] == [(130, 112, 18)]


async def test_callers_that_start_alike_share_pages_and_still_differ(llm, monkeypatch):
    steps, system = watch_steps(monkeypatch), prompt(9, 64)
    await all_checked(*[checked(llm, system + prompt(seed, seed), 6) for seed in range(8)])
    assert sum(start == 0 for step in steps for _, start, _ in step) == 1


async def test_equal_pages_after_different_starts_are_not_confused(llm):
    a, b, c = prompt(10, 16), prompt(11, 16), prompt(12, 16)
    for ids in (a + b + c, c + b + c, b + c + a, a + c + b, a + b + c):
        await checked(llm, ids, 4)


async def test_short_memory_pauses_streams_and_recomputes_them(llm, monkeypatch):
    await leave_only(llm.device, 10 * PAGE_BYTES)
    steps, start = watch_steps(monkeypatch), llm.device.memory().in_use
    await all_checked(*[checked(llm, prompt(seed, 10 + seed), 70) for seed in range(6)])
    assert any(first + count > length and count > 1 for step in steps for length, first, count in step)
    await returns_to(llm.device, start)


async def test_a_request_that_cannot_fit_alone_raises_at_once(llm, monkeypatch):
    await leave_only(llm.device, 10 * PAGE_BYTES)
    steps = watch_steps(monkeypatch)
    with pytest.raises(MemoryError, match=r"need [\d,]+ bytes .* room for [\d,]+.*memory_limit"):
        async with llm.stream(prompt(0, 10), max_tokens=300):
            pass
    assert not steps
    with pytest.raises(MemoryError):  # With no max_tokens, nobody can know until it gets there.
        await llm.generate(prompt(0, 100), ignore_eos=True)
    await checked(llm, prompt(0, 100), 20)


async def test_two_models_take_turns_with_memory_that_fits_only_one(llm, tiny_llama):
    async with await Generator.load(tiny_llama, device=llm.device) as other:
        await leave_only(llm.device, 10 * PAGE_BYTES)
        for model in (llm, other):
            await checked(model, prompt(0, 100), 10)
        await all_checked(
            *[checked(model, prompt(seed, 30), 80) for seed in (1, 2) for model in (llm, other)]
        )


async def test_a_stalled_reader_buffers_little_and_holds_up_nobody(llm):
    await leave_only(llm.device, 10 * PAGE_BYTES)
    start, ids = llm.device.memory().in_use, prompt(13, 8)
    stream = llm.stream(ids, max_tokens=110, ignore_eos=True)
    first = await anext(stream)
    await until(lambda: len(stream._unread) >= MAX_UNREAD)
    await checked(llm, prompt(14, 110), 10)  # This needs every page.
    await returns_to(llm.device, start)
    assert len(stream._unread) <= MAX_UNREAD + HISTORY
    assert first + "".join([piece async for piece in stream]) == stream.result.text
    assert_greedy(ids, stream.result.token_ids, 110)


async def test_a_stream_that_resumes_does_not_block_a_prompt_that_is_half_fed(llm, monkeypatch):
    await leave_only(llm.device, 35 * PAGE_BYTES)
    stream = llm.stream(prompt(15, 40), max_tokens=100, ignore_eos=True)
    await anext(stream)
    await until(lambda: len(stream._unread) >= MAX_UNREAD)
    steps = watch_steps(monkeypatch, delay=0.01)
    long = asyncio.create_task(checked(llm, prompt(16, 440), 2))
    await until(lambda: steps)

    async def read():
        return [piece async for piece in stream]

    await all_checked(long, read())
    assert_greedy(prompt(15, 40), stream.result.token_ids, 100)


async def test_a_full_queue_refuses_more_before_tokenising_them_and_recovers(
    serving_device, tiny_llama, monkeypatch
):
    async with await Generator.load(tiny_llama, device=serving_device, max_waiting=2) as llm:
        async with llm.stream([5], ignore_eos=True), llm.stream([6], ignore_eos=True):
            with pytest.raises(OverloadedError, match=r"max_waiting is 2.*retry"):
                await llm.generate([7])
        lengths = watch_tokenizer(monkeypatch, llm)
        outcomes = await piled_up(llm.device, [llm.generate("a", max_tokens=2) for _ in range(9)])
        assert [isinstance(each, OverloadedError) for each in outcomes] == [False] * 2 + [True] * 7
        assert len(lengths) == 2
        await together(llm.generate([-1]), asyncio.wait_for(llm.generate("a"), 1e-9))
        await llm.device.synchronize()
        await all_checked(checked(llm, [7], 3), checked(llm, [8], 3))


async def test_a_huge_prompt_is_refused_after_little_of_it_is_tokenised(llm, monkeypatch):
    huge, lengths = "some maps " * 390_000, watch_tokenizer(monkeypatch, llm)
    for given in (huge, [{"role": "user", "content": huge}]):
        with pytest.raises(InputError, match=f"more tokens than the context of {CONTEXT}"):
            await llm.generate(given)
    assert sum(lengths) < 20_000
    assert await llm.count_tokens(huge[:100_000]) > 20_000


BAD_REQUESTS = [
    ([], {}), ([VOCAB], {}), ([-1], {}), ([1.5], {}), ([1, {}], {}), (None, {}), (b"hi", {}), ("\ud800", {}),
    ([5] * CONTEXT, {}), ([{"role": "user"}], {}), ("hi", {"max_tokens": 0}), ("hi", {"max_tokens": 1.5}),
    ("hi", {"temperature": -1}), ("hi", {"temperature": float("nan")}), ("hi", {"top_p": 2}),
    ("hi", {"top_k": -1}), ("hi", {"repetition_penalty": 0}), ("hi", {"seed": "1"}), ("hi", {"stop": [""]}),
    ("hi", {"stop": 3}), ("hi", {"max_new_tokens": 3}),
]  # fmt: skip


async def test_a_bad_request_fails_alone(llm):
    bad = [llm.generate(given, **options) for given, options in BAD_REQUESTS]
    good, *errors = await together(checked(llm, prompt(17, 9), 30), *bad)
    assert good.finish_reason == "length"
    assert [
        case for case, error in zip(BAD_REQUESTS, errors, strict=True) if not isinstance(error, InputError)
    ] == []


async def test_a_stream_has_one_reader_and_a_result_only_at_its_end(llm):
    async with llm.stream([5], ignore_eos=True) as stream:
        with pytest.raises(UsageError, match="no result"):
            _ = stream.result
        first, second = await piled_up(llm.device, [anext(stream), anext(stream)])
        assert isinstance(first, str)
        assert isinstance(second, UsageError)


async def test_repetition_penalty_matches_the_reference_beside_callers_without_one(llm):
    ids = prompt(18, 20)
    calls = [
        llm.generate(ids, max_tokens=30, repetition_penalty=each, ignore_eos=True) for each in (1.5, 1, 0.7)
    ]
    results = await together(*calls)
    for done, penalty in zip(results, (1.5, 1, 0.7), strict=True):
        assert_greedy(ids, done.token_ids, 30, penalty)
    assert results[0].token_ids != results[1].token_ids


def sampling_odds(row, temperature, top_k=0, top_p=1):
    order = np.argsort(-row)[: top_k or None]
    odds = np.exp((row[order] - row.max()) / temperature)
    odds /= odds.sum()
    odds[np.cumsum(odds) - odds >= top_p] = 0
    return np.bincount(order, odds / odds.sum(), VOCAB)


SAMPLINGS = [
    {"temperature": 1},
    {"temperature": 2, "top_k": 5},
    {"temperature": 1.5, "top_p": 0.6},
    {"temperature": 3, "top_k": 12, "top_p": 0.5},
]


@pytest.mark.parametrize("options", SAMPLINGS, ids=str)
async def test_samples_follow_the_reference_distribution(llm, options):
    ids, draws = [300], 600
    results = await together(
        *[llm.generate(ids, max_tokens=1, seed=seed, **options) for seed in range(draws)]
    )
    counts = np.bincount([done.token_ids[0] for done in results], minlength=VOCAB)
    expected = draws * sampling_odds(logits(ids)[-1], **options)
    assert not counts[expected == 0].any()
    common = expected >= 5
    seen, due = (np.append(each[common], each[~common].sum()) for each in (counts, expected))
    chi_squared, freedom = ((seen - due) ** 2 / np.maximum(due, 1e-9)).sum(), common.sum()
    assert freedom >= 3
    assert chi_squared < freedom + 4 * (2 * freedom) ** 0.5


@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_p": 0}, {"temperature": 1e-30}], ids=str)
async def test_the_narrowest_sampling_is_greedy(llm, options):
    done = await llm.generate([300], max_tokens=10, ignore_eos=True, **{"temperature": 5} | options)
    assert_greedy([300], done.token_ids, 10)


async def test_a_seed_gives_the_same_tokens_alone_in_a_crowd_when_paused_and_on_the_cpu(llm, tiny_llama):
    def calls(model):
        seeds = 0, -1, 2**40, 2**64 - 1
        return [
            model.generate(prompt(19, 12), max_tokens=40, seed=seed, ignore_eos=True, **options)
            for seed, options in zip(seeds, SAMPLINGS, strict=True)
        ]

    async with await Generator.load(tiny_llama, device="cpu") as on_cpu:
        alone = [await call for call in calls(on_cpu)]
    assert await together(*calls(llm)) == alone
    await leave_only(llm.device, 8 * PAGE_BYTES)
    assert await together(*calls(llm)) == alone


async def test_calls_without_a_seed_differ(llm):
    first, second = await together(
        *[llm.generate([300], max_tokens=20, temperature=3, ignore_eos=True) for _ in range(2)]
    )
    assert first.token_ids != second.token_ids
