import numpy as np
import pytest

from polyshard.models.sampling import Sampling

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
