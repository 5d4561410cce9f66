"""The shortcuts of the torch backend are taken only where they are right."""

import pytest

import polyshard
from polyshard.core.attention.call import Call, Sequences
from polyshard_conformance.checks import assert_close, random


@pytest.fixture
def mesh():
    return polyshard.init("torch", device="cpu")


def test_attention_over_features_that_are_not_adjacent(mesh):
    strided = mesh.backend.tensor(random(400, 2, 8, 3)).unbind(-1)
    outputs = [
        mesh.attend(Call(*inputs, Sequences((400,), (400,)), 0.3))
        for inputs in (strided, [x.contiguous() for x in strided])
    ]
    assert_close(*outputs)


@pytest.mark.filterwarnings("ignore")
def test_a_traced_norm_of_one_token_does_not_keep_that_tokens_scale(mesh):
    import torch

    ops, x, weight = mesh.backend, torch.tensor(random(1, 8)), torch.ones(8)
    with torch.no_grad():
        traced = torch.jit.trace(lambda x: ops.rms_norm(x, weight, 1e-6), x)
        assert_close(traced(3 * x), torch.rms_norm(3 * x, [8], weight, 1e-6))
