"""The sampler, against a statement of its rule in NumPy and against transformers' filters."""

import copy
import itertools
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pytest

import polyshard
from polyshard.core.errors import InputError
from polyshard.core.random import addressed
from polyshard.generation.sampling import Sampler
from polyshard.generation.settings import Generation
from polyshard_conformance.checks import random
from tests.helpers import read_spec

LOGITS = np.log([0.05, 0.5, 0.15, 0.3]).astype(np.float32)


@dataclass(eq=False)
class Draw:
    stream: int
    text: list = field(default_factory=lambda: [0] * 7)
    prompt: np.ndarray = field(default_factory=lambda: np.zeros(1, np.int64))
    opening: int = 1
    limit: int = 99


def picked(ops, logits, like=None, **options):
    spec = SimpleNamespace(vocab_size=logits.shape[1], end_tokens=[])
    sampler = Sampler(ops, Generation(**options), spec)
    inputs = sampler.inputs([Draw(row) for row in range(len(logits))], len(logits))
    return ops.numpy(sampler.pick(ops.tensor(logits, like), *map(ops.tensor, inputs)))


def by_the_rule(logits, stream, temperature=None, top_k=None, top_p=None, min_p=None, seed=0):
    if not np.isfinite(logits).all():
        return -1
    if (temperature, top_k, top_p, min_p) == (None,) * 4:
        return logits.argmax()
    scores = (logits.astype(np.float64) - logits.max()) / (temperature or 1.0)
    ids = np.argsort(-scores, kind="stable")
    if top_k:  # with all that tie for the last place
        ids = ids[scores[ids] >= scores[ids[:top_k][-1]]]
    if top_p:  # the fewest that together have that much probability
        mass = np.exp(scores[ids]).cumsum()
        ids = ids[: np.searchsorted(mass, top_p * mass[-1]) + 1]
    if min_p:
        ids = ids[np.exp(scores[ids]) >= min_p]
    noise = addressed.uniform(addressed.splitmix64(addressed.key(seed, stream, 7), ids))
    return ids[(scores[ids] - np.log(-np.log(noise))).argmax()]


RULES = [
    {},
    {"temperature": 0.7},
    {"temperature": 1e-300},
    {"temperature": 1e300, "top_k": 2},
    {"top_k": 1},
    {"top_k": 7},
    {"top_k": 9999},
    {"top_p": 0.3},
    {"top_p": 0.9, "seed": 5},
    {"top_p": 1.0},
    {"top_k": 1, "top_p": 0.5},
    {"top_k": 3, "top_p": 0.9},
    {"temperature": 2.0, "top_k": 40, "top_p": 0.5},
    {"min_p": 0.0},
    {"min_p": 1.0},
    {"min_p": 0.2, "temperature": 0.8},
    {"min_p": 0.3, "top_k": 9},
    {"min_p": 0.3, "top_p": 0.2},
]


@pytest.mark.parametrize("steps", [1, 4, 1e6])  # of the logits in a unit: with few, ties abound
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_picks_follow_the_rule(ops, steps, as_on_a_gpu):
    if as_on_a_gpu:
        ops = copy.copy(ops)
        ops.on_gpu = True
    logits = np.round(random(64, 301) * steps) / np.float32(steps)
    logits[3, 5], logits[4, 0], logits[5, 9], logits[6], logits[7] = (
        np.nan,
        np.inf,
        -np.inf,
        2,
        np.nan,
    )
    for options in RULES:
        expected = [by_the_rule(row, i, **options) for i, row in enumerate(logits)]
        assert picked(ops, logits, logprobs=True, **options)[:, 0].tolist() == expected, options


@pytest.mark.one_backend
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.5},
        {"top_k": 3},
        {"top_p": 0.7},
        {"top_p": 0.01},
        {"min_p": 0.2},
        {"temperature": 2.0, "min_p": 0.5, "top_p": 0.95},
        {"temperature": 2.0, "top_k": 3, "top_p": 0.75},
    ],
)
def test_frequencies_follow_transformers_distribution(ops, options):
    import torch
    import transformers

    scores = torch.tensor(LOGITS)[None] / options.get("temperature", 1)
    scores = transformers.TopKLogitsWarper(options.get("top_k", 4))(None, scores)
    scores = transformers.TopPLogitsWarper(options.get("top_p", 1.0))(None, scores)
    expected = transformers.MinPLogitsWarper(options.get("min_p", 0.0))(None, scores).softmax(-1)[0]
    tokens = picked(ops, np.tile(LOGITS, (4000, 1)), **options)[:, 0].astype(int)
    shares = np.bincount(tokens, minlength=4) / 4000
    assert shares == pytest.approx(expected.numpy(), abs=0.025)
    assert np.array_equal(shares == 0, expected.numpy() == 0)


@pytest.mark.parametrize("options", [{}, {"temperature": 0.0, "top_k": 3}, {"temperature": 1e-300}])
def test_greedy(ops, options):
    assert picked(ops, np.tile(LOGITS, (20, 1)), **options).tolist() == [[1, 0]] * 20


@pytest.mark.parametrize("options", [{}, {"temperature": 9.0, "repetition_penalty": 3.0}])
def test_log_probabilities_are_under_the_models_own_logits(ops, options):
    logits = np.round(random(32, 301) * 8) / 2
    logits[:, 0] = 18  # the token that the texts repeat
    exact = logits - np.logaddexp.reduce(logits.astype(np.float64), 1, keepdims=True)
    for precision in ops.precisions():
        like = ops.parameter((1,), precision)
        tokens, logprobs = picked(ops, logits, like, logprobs=True, **options).T
        assert logprobs == pytest.approx(exact[range(32), tokens.astype(int)], abs=1e-5)


def test_top_p_over_a_large_vocabulary_follows_the_rule(ops):
    logits, options = np.round(random(7, 150_001) * 24) / 8, {"top_p": 0.6, "temperature": 0.9}
    for each in (options, options | {"top_k": 50}):
        expected = [by_the_rule(row, i, **each) for i, row in enumerate(logits)]
        assert picked(ops, logits, **each)[:, 0].tolist() == expected


def test_a_captured_pick_equals_the_plain_one(ops):
    spec = SimpleNamespace(vocab_size=301, end_tokens=[])
    stored = {"repetition_penalty": 1.5, "suppress_tokens": [1, 2], "forced_eos_token_id": 4}
    for options, penalties in itertools.product(RULES, [{}, stored]):
        settings = Generation(**options, logprobs=True).with_stored(penalties, spec)
        sampler = Sampler(ops, settings, spec)
        first = [random(6, 301), *sampler.inputs([Draw(0)], 6)]
        replay = ops.capture(lambda *xs, pick=sampler.pick: [pick(*xs)], first, [])
        draws = [Draw(row, list(range(3 * row + 1)), limit=8) for row in range(5)]
        inputs = [np.round(random(6, 301, seed=1) * 4) / 4, *sampler.inputs(draws, 6)]
        expected = ops.numpy(sampler.pick(*map(ops.tensor, inputs)))
        assert ops.numpy(replay(*inputs)[0]) == pytest.approx(expected, abs=1e-5), options


@pytest.mark.parametrize(("name", "needed"), [("llama", 11), ("t5", 12)])
def test_a_prompt_must_fit_in_the_cache(saved, name, needed):
    spec, prompt = read_spec(saved(name)), np.arange(7)
    assert Generation(max_new_tokens=5, cache_tokens=needed).budget(spec, prompt, "row 3") == 5
    with pytest.raises(InputError, match=f"row 3 .* use {needed} or more"):
        Generation(max_new_tokens=5, cache_tokens=needed - 1).budget(spec, prompt, "row 3")


RELEASED = [  # what an earlier release generated
    ({"temperature": 0.8, "seed": 0}, [[6, 0, 27, 1], [22, 20, 3, 4], [2, 2, 7, 18]]),
    ({"top_k": 5, "seed": 1}, [[27, 22, 13, 28], [3, 20, 20, 4], [6, 9, 22, 15]]),
    ({"top_p": 0.7, "seed": -2}, [[30, 0, 14, 4], [20, 5, 7, 20], [12, 24, 2, 17]]),
    (
        {"temperature": 2.0, "top_k": 9, "top_p": 0.8, "seed": 3},
        [[29, 3, 0, 14], [5, 22, 24, 15], [2, 7, 12, 8]],
    ),
]


def test_a_seed_gives_the_tokens_that_it_always_has(mesh, saved):
    model, prompts = polyshard.load(saved("llama"), mesh), [[5, 9, 2], [8], [5, 9, 2]]
    for options, ids in RELEASED:
        assert polyshard.generate(model, prompts, max_new_tokens=4, end_tokens=[], **options) == ids
