"""`gather_state_dict` gives what one rank would hold, and `load_state_dict` takes it back."""

import numpy as np
import pytest

import polyshard
from polyshard_conformance.checks import assert_close, random
from tests import oracle
from tests.helpers import long, merge, one_backend, read_spec, shards
from tests.models.own_modules import X, mlp

IDS = np.arange(12).reshape(2, 6)


def on_host(mesh, module):
    return {k: mesh.backend.numpy(x) for k, x in polyshard.gather_state_dict(module).items()}


def _gathered(mesh, source):
    return on_host(mesh, polyshard.load(source, mesh))


def _loaded(mesh, source, whole):
    model = polyshard.build(read_spec(source), mesh)
    polyshard.load_state_dict(model, whole)
    return shards(model.declared()), on_host(mesh, model)


@pytest.mark.layouts(
    "tp=1", one_backend("tp=2"), one_backend("pp=2"), long("tp=2,pp=2"), long("pp=2,dp=2")
)
@pytest.mark.parametrize("name", ["gpt2", "llama-one-kv", "t5-odd"])
def test_a_built_model_takes_one_ranks_state_in_any_layout(ranks, layout, saved, name):
    (whole,) = ranks.run("tp=1", _gathered, saved(name))
    blocks, states = zip(*ranks.run(layout, _loaded, saved(name), whole), strict=True)
    weights, expected = merge(blocks), oracle.load(saved(name), "float32").state_dict()
    assert_close(weights, {key: expected[key].numpy() for key in weights}, 0)
    for state in states:
        assert_close(state, whole, 0)


def _with_an_adapter(mesh, source, whole=None):
    model = polyshard.build(read_spec(source), mesh, seed=int(whole is None))
    targets = ["q_proj", "o_proj", "embed_tokens", "gate_up_proj", "down_proj"]
    polyshard.add_lora(model, r=2, targets=targets).eval()
    whole = whole or {k: x + 0.1 * random(*x.shape) for k, x in on_host(mesh, model).items()}
    polyshard.load_state_dict(model, {k: mesh.backend.tensor(x) for k, x in whole.items()})
    return mesh.backend.numpy(model(IDS).logits), on_host(mesh, model)


@pytest.mark.layouts("tp=2", "dp=2,ep=2", one_backend("pp=2"), long("tp=2,dp=2,ep=2"))
def test_so_do_experts_and_adapters(ranks, layout, saved):
    (expected,) = ranks.run("tp=1", _with_an_adapter, saved("mixtral"))
    for logits, state in ranks.run(layout, _with_an_adapter, saved("mixtral"), expected[1]):
        assert_close(logits, expected[0])
        assert_close(state, expected[1], 0)


def _own_module(mesh, whole):
    module = mlp(mesh, seed=mesh.rank)
    module.again = module.down  # one layer under two names
    polyshard.load_state_dict(module, whole)
    before, y = polyshard.gather_state_dict(module), module(mesh.backend.tensor(X))
    polyshard.load_state_dict(module, {name: x * 0 for name, x in whole.items()})
    return mesh.backend.numpy(y), {name: mesh.backend.numpy(x) for name, x in before.items()}


def _mistakes(mesh, whole):
    module, messages = mlp(mesh), []
    before, lacking = on_host(mesh, module), {k: x for k, x in whole.items() if k != "last"}
    for wrong in (
        lacking,
        whole | {"up.wieght": X},
        whole | {"down.weight": whole["down.weight"][:, :3]},
        whole | {"last": [1.0]},
        None,
        whole | {"up.weight": whole["up.weight"] + 1},
    ):
        with pytest.raises(ValueError) as caught:  # noqa: PT011
            polyshard.load_state_dict(module, wrong if mesh.rank else whole)
        messages.append(str(caught.value))
    assert_close(on_host(mesh, module), before, 0)
    return messages


SHAPES = {"first": [4], "last": [4], "up.weight": [10, 4], "up.bias": [10]}
WHOLE = {k: random(*v) for k, v in (SHAPES | {"down.weight": [4, 5], "down.bias": [4]}).items()}


@pytest.mark.layouts("tp=1", "tp=2")
def test_a_module_of_ones_own_computes_with_the_whole_tensors(ranks, layout):
    gate, value = np.split(X * WHOLE["first"] @ WHOLE["up.weight"].T + WHOLE["up.bias"], 2, -1)
    expected = (gate * value @ WHOLE["down.weight"].T + WHOLE["down.bias"]) * WHOLE["last"]
    twice = {f"again.{leaf}": WHOLE[f"down.{leaf}"] for leaf in ("weight", "bias")}
    for y, earlier_copy in ranks.run(layout, _own_module, WHOLE):
        assert_close(y, expected)
        assert_close(earlier_copy, WHOLE | twice, 0)


@pytest.mark.slow
def test_one_ranks_mistake_is_an_error_on_all_and_changes_nothing(ranks):
    first, second = ranks.run("tp=2", _mistakes, WHOLE)
    assert first == second
    expected = [
        "lacks 1 tensor(s), the first 'last'",
        "did you mean 'up.weight'",
        "down.weight has shape (4, 3); give the whole tensor, (4, 5)",
        "last is a builtins.list",
        "is a NoneType; give every rank",
        "up.weight has other values on rank 1",
    ]
    for message, part in zip(first, expected, strict=True):
        assert part in message


def _tied(mesh, source):
    model = polyshard.load(source, mesh)
    whole = on_host(mesh, model)
    head = whole.pop("lm_head.weight")
    with pytest.raises(ValueError, match="are tied, and differ"):
        polyshard.load_state_dict(model, whole | {"lm_head.weight": head * 2})
    polyshard.load_state_dict(model, {name: x * 2 for name, x in whole.items()})
    return on_host(mesh, model)["lm_head.weight"], head * 2


@pytest.mark.layouts("tp=1", one_backend("pp=2"))
def test_a_tied_weight_needs_one_name_and_has_one_value(ranks, layout, saved):
    for head, expected in ranks.run(layout, _tied, saved("gpt2")):
        assert_close(head, expected, 0)
