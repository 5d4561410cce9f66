import numpy as np
import pytest

from polyshard.generation.sampling import Sampling
from polyshard_conformance.checks import random

LOGITS = np.log([0.05, 0.5, 0.15, 0.3]).astype(np.float32)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 0.5},
        {"top_k": 3},
        {"top_p": 0.7},
        {"top_p": 0.01},
        {"top_k": 99},
        {"temperature": 2.0, "top_k": 3, "top_p": 0.75},
    ],
)
def test_frequencies_follow_transformers_distribution(options):
    import torch
    import transformers

    scores = torch.tensor(LOGITS)[None] / options.get("temperature", 1)
    scores = transformers.TopKLogitsWarper(options.get("top_k", 4))(None, scores)
    expected = transformers.TopPLogitsWarper(options.get("top_p", 1.0))(None, scores).softmax(-1)[0]
    sampling = Sampling(**options)
    shares = np.bincount([sampling.pick(LOGITS, draw) for draw in range(4000)], minlength=4) / 4000
    assert shares == pytest.approx(expected.numpy(), abs=0.025)
    assert np.array_equal(shares == 0, expected.numpy() == 0)


@pytest.mark.parametrize("options", [{}, {"temperature": 0.0, "top_k": 3}, {"temperature": 1e-300}])
def test_greedy(options):
    assert {Sampling(**options).pick(LOGITS, draw) for draw in range(20)} == {1}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.7},
        {"temperature": 1e-300},
        {"temperature": 1e300, "top_k": 2},
        {"top_k": 7},
        {"top_k": 9999},
        {"top_p": 0.3},
        {"top_p": 0.9, "seed": 5},
        {"top_p": 1.0},
        {"temperature": 2.0, "top_k": 40, "top_p": 0.5},
    ],
)
@pytest.mark.parametrize("steps", [2, 1e6])  # of the logits in a unit: with few, ties abound
def test_the_device_picks_what_the_host_does(ops, options, steps):
    logits, sampling = np.round(random(64, 301) * steps) / np.float32(steps), Sampling(**options)
    logits[3, 5], logits[4, 0], logits[5, 9] = np.nan, np.inf, -np.inf
    addresses = [(row, 7) for row in range(64)]
    on_host = sampling.pick_rows(ops, ops.tensor(logits), addresses)
    assert [row for row, token in enumerate(on_host) if token < 0] == [3, 4, 5]
    assert sampling.pick_on_device(ops, ops.tensor(logits), addresses) == on_host
