"""Continuous batching: what a sample gets depends on no neighbour, limit or layout."""

import functools
import itertools
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import polyshard
from polyshard.core.attention.pages import KeyValues, pages_for
from polyshard.core.batch.cache import Cache
from polyshard.core.kernels.paged import PAGE
from polyshard.generation.decoding import stream
from polyshard.generation.prompts import requests, share_of
from polyshard.generation.scheduler import Kind, Scheduler
from polyshard.generation.settings import Generation
from polyshard.generation.stages import Stages
from tests import oracle
from tests.helpers import long

RNG = np.random.default_rng(0)
PROMPTS = [RNG.integers(4, 37, length) for length in (21, 1, 16, 5, 6, 33, 2)]
PROMPTS.append(PROMPTS[0])
SAMPLED = {"max_new_tokens": 14, "temperature": 1.0, "seed": 3, "n": 3, "end_tokens": [5, 6, 7]}
LIMITS = [{}, {"batch_size": 5, "prefill_chunk": 7}, {"batch_size": 1}, {"cache_tokens": 100}]


def drawn(model, prompts, **options):
    """Return the ids and log-probabilities of each (row, sample)."""
    ids, logprobs = defaultdict(list), defaultdict(list)
    for token in stream(model, prompts, Generation(**options, logprobs=True)):
        ids[token.row, token.sample].append(token.id)
        logprobs[token.row, token.sample].append(token.logprob)
    return dict(ids), dict(logprobs)


def _at_every_limit(mesh, source, limits):
    model = polyshard.load(source, mesh)
    greedy = polyshard.generate(model, PROMPTS, max_new_tokens=14, end_tokens=[], batch_size=3)
    return greedy, [drawn(model, PROMPTS, **SAMPLED, **each) for each in limits]


@functools.cache
def expected(source):
    """Greedy ids, each prompt's samples when it is alone, and transformers' scores for those."""
    theirs, ours = oracle.load(source), polyshard.load(source, polyshard.init(device="cpu"))
    greedy, ids, logprobs = [], {}, {}

    def scores(prompt, new):
        if theirs.config.is_encoder_decoder:
            inputs = {"input_ids": [prompt], "decoder_input_ids": [[0, *new]]}
        else:  # one pass for each token, since longrope goes by the length of the text
            inputs = {"input_ids": [[*prompt, *new]]}
        return oracle.call(theirs, **inputs).logits[0, -1].detach().log_softmax(0)

    for row, prompt in enumerate(each.tolist() for each in PROMPTS):
        greedy.append([])
        for _ in range(14):
            greedy[-1].append(int(scores(prompt, greedy[-1]).argmax()))
        copies = [PROMPTS[row]] * (2 if row == 7 else 1)  # a repeat has the next numbers
        alone, _ = drawn(ours, copies, **SAMPLED, batch_size=1)
        for number in range(3):
            new = ids[row, number] = alone[len(copies) - 1, number]
            logprobs[row, number] = [float(scores(prompt, new[:i])[x]) for i, x in enumerate(new)]
    return greedy, ids, logprobs


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "axes"),
    [
        *((name, "tp=1") for name in ("llama-odd", "gemma2", "phi3", "deepseek_v3", "t5-odd")),
        ("gemma2", "tp=2"),
        ("llama-odd", "pp=2"),
        ("t5-odd", "pp=2"),
        ("phi3", "dp=2"),
        ("mixtral", "dp=2,ep=2"),
        long("llama-odd", "cp=2"),
        long("llama-odd", "pp=3"),
        long("t5-odd", "tp=2,dp=2"),
        long("phi3", "pp=2,dp=2"),
        long("deepseek_v3", "tp=2,pp=2"),
        long("deepseek_v3", "pp=2,dp=2,ep=2"),
    ],
)
def test_samples_are_the_same_at_any_limit_and_score_as_in_transformers(ranks, saved, name, axes):
    greedy, ids, logprobs = expected(saved(name))
    assert len(set(map(len, ids.values()))) > 3
    limits = LIMITS if axes == "tp=1" else LIMITS[:2]
    for its_greedy, runs in ranks.run(axes, _at_every_limit, saved(name), limits):
        assert its_greedy == greedy
        for its_ids, its_logprobs in runs:
            assert its_ids == ids
            for key, values in logprobs.items():
                np.testing.assert_allclose(its_logprobs[key], values, rtol=0, atol=1e-4)


def passes_of(model, prompts, **options):
    """Generate, and return every pass and the most pages that a pool has had."""
    passes, capacities = [], [0]
    tick = Stages.tick

    def noted(stages, entering):
        passes.append(entering)
        result = tick(stages, entering)
        for steps in stages.steps.values():
            capacities.extend(table.capacity for table in steps.cache.tables.values())
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stages, "tick", noted)
        drawn(model, prompts, **{"end_tokens": []} | options)
    return passes, max(capacities)


@pytest.fixture
def model():
    fields = {"hidden_size": 8, "intermediate_size": 4, "num_hidden_layers": 2, "vocab_size": 40}
    spec = polyshard.LlamaSpec(**fields, num_attention_heads=2, max_position_embeddings=1 << 17)
    return polyshard.build(spec, polyshard.init("torch", device="cpu"))


def test_samples_and_repeats_of_a_prompt_share_its_prefill_and_its_pages(model):
    prompt, other = np.arange(160) % 40, np.arange(3)
    passes, pages = passes_of(model, [prompt, other, prompt], n=8, max_new_tokens=9, top_k=5)
    assert sum(len(span) for each in passes for _, span in each.chunks) == 163
    assert pages <= 1 + 10 + 1 + 24


def test_a_long_prompt_among_short_ones_adds_only_its_own_tokens(model):
    short = [np.array([i // 40, i % 40, 1]) for i in range(500)]
    prompts = [*short[:250], np.zeros(4000, int), *short[250:]]
    _, pages = passes_of(model, prompts, max_new_tokens=4, batch_size=32)
    assert pages <= 1 + 2 * 40 + pages_for(4000)  # 40 are admitted, and copy their page once


def test_memory_follows_the_tokens_and_not_their_limit(model):
    prompts = [np.array([i]) for i in range(40)]
    _, pages = passes_of(model, prompts, max_new_tokens=100_000, top_k=40, end_tokens=[0, 1, 2, 3])
    assert pages <= 256


def test_a_finished_sample_frees_its_row_and_its_pages_for_a_waiting_one(model):
    prompts = [np.arange(20) + i for i in range(20)]
    options = {"n": 3, "max_new_tokens": 30, "top_k": 40, "end_tokens": [0, 1, 2]}
    passes, _ = passes_of(model, prompts, **options, batch_size=8)
    rows = [len(each.draws) for each in passes if each.kind == Kind.STEP]
    assert set(rows[: len(rows) // 2]) == {8}
    _, pages = passes_of(model, prompts, **options, cache_tokens=10 * PAGE)
    assert pages <= 1 + 10


def test_the_default_budget_holds_from_the_first_prompts_on(model, monkeypatch):
    page_bytes = PAGE * 2 * 2 * 8 * 4
    monkeypatch.setattr(model.ops, "free_memory", lambda: 2 * 300 * page_bytes)
    prompts = [np.roll(np.arange(800) % 40, i) for i in range(20)]
    assert passes_of(model, prompts, max_new_tokens=3)[1] <= 1 + 300


def _without_the_adapter(mesh, source):
    model = polyshard.load(source, mesh)
    expected = drawn(model, PROMPTS[:1], **SAMPLED | {"n": 1})
    polyshard.add_lora(model, r=2)
    for p in model.declared():
        if p.trainable:
            p.fill(lambda piece: np.array(0.15))
    with model.disable_adapter():
        return drawn(model, PROMPTS[:1], **SAMPLED | {"n": 1}), expected


@pytest.mark.one_backend
def test_an_idle_replicas_experts_leave_out_a_disabled_adapter(ranks, saved):
    for found, expected in ranks.run("dp=2,ep=2", _without_the_adapter, saved("mixtral")):
        assert found == expected


def _ticks(mesh, source):
    passes, _ = passes_of(polyshard.load(source, mesh), PROMPTS[:6], max_new_tokens=9)
    return [len(each.draws) for each in passes]


@pytest.mark.one_backend
def test_every_stage_of_a_pipeline_has_a_pass_in_every_tick(ranks, saved):
    for sizes in ranks.run("pp=2", _ticks, saved("llama-odd")):
        assert sizes == [6, 0, *[3] * 16, 0]  # only while the prefill passes, and at the end


def test_prompts_are_read_only_as_they_are_needed(model):
    read = []
    prompts = (read.append(i) or np.array([i % 40]) for i in itertools.count())
    tokens = stream(model, prompts, Generation(max_new_tokens=2, batch_size=4))
    assert max(token.row for token in itertools.islice(tokens, 40)) + 8 > len(read)


def test_replicas_divide_even_the_samples_of_one_prompt():
    def shares(prompts, n):
        asked = [
            share_of(requests(prompts, n, merges=True), i, 2, len(prompts) * n) for i in (0, 1)
        ]
        return [[(x.row, x.number) for request in each for x in request.orders] for each in asked]

    assert shares(PROMPTS[:1], 3) == [[(0, 0), (0, 1)], [(0, 2)]]
    assert shares(PROMPTS[:4], 1) == [[(0, 0), (2, 0)], [(1, 0), (3, 0)]]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    lengths=st.lists(st.integers(1, 70), min_size=1, max_size=9),
    options=st.fixed_dictionaries(
        {"n": st.integers(1, 5), "max_new_tokens": st.integers(1, 40)}
        | {"prefill_chunk": st.integers(1, 80), "cache_tokens": st.integers(160, 500)}
    ),
    batch_size=st.integers(1, 12),
    lanes=st.integers(1, 3),
    window=st.none() | st.integers(1, 40),
)
def test_every_sample_reads_its_own_tokens_within_the_budget(
    lengths, options, batch_size, lanes, window
):
    """The cache holds each token's id as its key, and passes end `lanes` ticks after they begin."""
    ops, rng = polyshard.init("torch", device="cpu").backend, np.random.default_rng(0)
    spec = polyshard.LlamaSpec(vocab_size=1000, max_position_embeddings=200)
    prompts = [rng.integers(50, 1000, length) for length in lengths]
    generation = Generation(**options, end_tokens=list(range(50)))
    asked = requests(prompts, generation.n, merges=True)
    scheduler = Scheduler(
        spec, generation, asked, batch_size=batch_size, lanes=lanes, source_length=lambda *_: 0,
        stops=None,
    )  # fmt: skip
    cache, under_way, finished = Cache(ops), [], []
    table = cache.table(window)
    state = KeyValues(table)
    while scheduler.wish() != Kind.NONE or scheduler.unfinished:
        work = scheduler.next_pass(scheduler.wish())
        for pair in work.forks:
            cache.fork(*pair)
        for slot in work.releases:
            cache.release(slot)
        cache.outlook = work.outlook
        texts = {x.slot: x.text[: span.stop] for x, span in work.chunks}
        texts = texts or {draw.slot: draw.text for draw in work.draws}
        counts = [len(text) - cache.filled.get(slot, 0) for slot, text in texts.items()]
        if texts:
            assert len(texts) <= batch_size or work.kind == Kind.PREFILL
            new = [x for text, n in zip(texts.values(), counts, strict=True) for x in text[-n:]]
            k = ops.tensor(np.array(new, np.float32)[:, None])
            seen, _, sequences = cache.prefill(list(texts), counts).append(state, k, k)
            seen = np.split(seen.numpy()[:, 0], np.cumsum(sequences.keys)[:-1])
            for text, count, keys in zip(texts.values(), counts, seen, strict=True):
                assert keys.tolist() == text[-len(keys) :]
                assert len(keys) >= min(len(text), (window or len(text)) + count - 1)
                assert len(keys) < (window or len(text)) + count + PAGE
            assert table.capacity <= 1 + pages_for(generation.cache_tokens)
        under_way.append(work)
        if len(under_way) == lanes:
            done = under_way.pop(0)
            picks = [(rng.integers(0, 1000), 0.0) for _ in done.draws]
            finished += [(x.row, x.sample) for x in scheduler.take(done, picks) if x.finish]
    assert sorted(finished) == list(itertools.product(range(len(prompts)), range(generation.n)))
    assert scheduler.reserved == scheduler.promised == 0
    assert set(cache.filled) == set(scheduler._releases)
