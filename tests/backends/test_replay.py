"""Decoding replays a layer's calls, and that changes nothing."""

import numpy as np
import pytest

import polyshard
from polyshard.generation import decoding
from tests.gpu.cases import SPECS

PROMPTS = [list(range(3, 40)), [5, 6], [9]]


@pytest.fixture
def mesh():
    return polyshard.init("torch", device="cpu")


def logits_of(model, monkeypatch, prompts=PROMPTS, **options):
    """Generate, and return the logits of every step."""
    found = []
    compute = decoding._last_logits

    def noted(*arguments):
        found.append(compute(*arguments))
        return found[-1]

    with monkeypatch.context() as patch:
        patch.setattr(decoding, "_last_logits", noted)
        polyshard.generate(model, prompts, **{"max_new_tokens": 9, "end_tokens": []} | options)
    return np.concatenate([x.numpy() for x in found])


def unreplayed(model, monkeypatch, *arguments, **options):
    with monkeypatch.context() as patch:
        patch.setattr(model.ops, "replayed", lambda layer: layer)
        return logits_of(model, monkeypatch, *arguments, **options)


def count_calls(layer, monkeypatch):
    """Return a list that gets the arguments of each call of this layer's `forward`."""
    calls = []
    forward = type(layer).forward

    def noted(module, *arguments):
        if module is layer:
            calls.append(arguments)
        return forward(module, *arguments)

    monkeypatch.setattr(type(layer), "forward", noted)
    return calls


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("prompts", [PROMPTS, PROMPTS[:1]], ids=["three", "one"])
def test_the_logits_are_the_same_to_the_bit(mesh, monkeypatch, name, prompts):
    model = polyshard.build(SPECS[name], mesh)
    expected = unreplayed(model, monkeypatch, prompts)
    last = [block for block in model.blocks if block.is_layer][-1]
    calls = count_calls(model.module_of(last), monkeypatch)
    np.testing.assert_array_equal(logits_of(model, monkeypatch, prompts), expected)
    if hasattr(SPECS[name], "d_model"):
        # Cross-attention reads tensors that are not inputs or weights, so it is never replayed.
        assert len(calls) == 9
    else:
        assert len(calls) <= 4


def test_a_batch_that_shrinks_and_an_adapter(mesh, monkeypatch):
    model = polyshard.build(SPECS["llama"], mesh)
    polyshard.add_lora(model, r=2)
    for p in model.parameters():
        p.data += 0.01
    ends = polyshard.generate(model, PROMPTS, max_new_tokens=7)[1][-1:]
    options = {"max_new_tokens": 16, "end_tokens": ends}
    expected = unreplayed(model, monkeypatch, **options)
    assert 16 < len(expected) < 3 * 16
    np.testing.assert_array_equal(logits_of(model, monkeypatch, **options), expected)


@pytest.mark.parametrize("how", ["hook", "late hook", "wrapper", "forward"])
def test_a_users_code_in_a_layer_runs_at_every_step(mesh, how):
    import torch

    model, calls, tokens = polyshard.build(SPECS["llama"], mesh), [], []
    mlp = model.model.layers[0].mlp

    def note(x):
        calls.append(len(tokens))
        return x

    class Noted(torch.nn.Module):
        forward = staticmethod(note)

    def on_token(_, token):
        tokens.append(token)
        if (how, len(tokens)) == ("late hook", 6):
            mlp.register_forward_hook(lambda module, x, y: note(y))

    if how == "hook":
        mlp.down_proj.register_forward_pre_hook(lambda module, x: note(x))
    elif how == "wrapper":
        mlp.down_proj = torch.nn.Sequential(mlp.down_proj, Noted())
    elif how == "forward":
        mlp.forward = note
    polyshard.generate(model, PROMPTS[:1], max_new_tokens=9, end_tokens=[], on_token=on_token)
    assert calls == list(range(6 if how == "late hook" else 0, 9))


@pytest.mark.parametrize("what", ["parameter", "data", "submodule", "setting", "adapter"])
def test_what_on_token_changes_in_a_layer_acts_from_the_next_step(mesh, monkeypatch, what):
    import torch

    def run(logits, changes=True):
        model, tokens = polyshard.build(SPECS["llama"], mesh), []
        layer = model.model.layers[0]

        def on_token(_, token):
            tokens.append(token)
            if len(tokens) != 6 or not changes:
                return
            if what == "parameter":
                layer.mlp.down_proj.weight = torch.nn.Parameter(layer.mlp.down_proj.weight * 9)
            elif what == "data":
                layer.mlp.down_proj.weight.data = layer.mlp.down_proj.weight.data * 9
            elif what == "submodule":
                layer.mlp = model.model.layers[1].mlp
            elif what == "setting":
                layer.input_layernorm.eps = 1.0
            else:
                polyshard.add_lora(model, r=2)
                for p in model.parameters():
                    p.data += 0.1 * p.requires_grad

        return logits(model, monkeypatch, PROMPTS[:1], max_new_tokens=12, on_token=on_token)

    expected = run(unreplayed)
    assert (expected[6] != run(unreplayed, changes=False)[6]).any()
    np.testing.assert_array_equal(run(logits_of), expected)
