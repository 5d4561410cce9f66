"""Training through the C kernels on every backend, and through the framework's own without them."""

import itertools

import numpy as np
import pytest

import polyshard
from polyshard.backends.cpu import calling, products
from polyshard.backends.cpu.program import Program
from polyshard.core.backend import KERNELS
from polyshard_conformance.checks import assert_close, leaf, random
from polyshard_conformance.test_kernels import assert_equals_fp64

SIZES = {"hidden_size": 136, "intermediate_size": 203, "num_hidden_layers": 2, "vocab_size": 531}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 24}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 70}


@pytest.fixture
def launched(backend, monkeypatch):
    """The names of the C kernels that run. Small matmuls go to C too, on any processor."""
    monkeypatch.setattr(products, "_LEAST_WORK", 1)
    monkeypatch.setattr(type(polyshard.init(backend, device="cpu").backend), "has_slow_blas", True)
    names, pack = set(), Program._packed
    monkeypatch.setattr(Program, "_packed", lambda *args: names.add(args[1].kernel) or pack(*args))
    return names


def without_a_compiler(monkeypatch):
    monkeypatch.setattr(calling, "_obstacle_to_building", lambda: "there is no C compiler")


@pytest.mark.parametrize("stacked", [(), (3,)], ids=["matrices", "stacks"])
def test_a_matmul_gives_the_gradients_that_are_wanted(backend, launched, stacked):
    ops = polyshard.init(backend, device="cpu").backend
    a, b, grad = (random(*stacked, *shape) for shape in [(90, 130), (130, 110), (90, 110)])
    expected = [grad @ b.astype(float).swapaxes(-1, -2), a.astype(float).swapaxes(-1, -2) @ grad]
    for ta, tb, trained in itertools.product([False, True], [False, True], [[0], [1], [0, 1]]):
        flips = [lambda x, t=t: x.swapaxes(-1, -2).copy() if t else x for t in (ta, tb)]
        given = [flip(x) for flip, x in zip(flips, (a, b), strict=True)]
        inputs = [leaf(ops, x) if i in trained else ops.tensor(x) for i, x in enumerate(given)]
        y = ops.matmul(*inputs, ta=ta, tb=tb)
        assert_close(ops.numpy(y), a.astype(float) @ b)
        ops.backward([y], [ops.tensor(grad)])
        for i in trained:
            assert_close(ops.numpy(ops.grad(inputs[i])), flips[i](expected[i]))
    assert launched == {"batched_matmul" if stacked else "matmul"}


def test_a_matmul_adds_a_bias_or_a_total(backend, launched):
    ops = polyshard.init(backend, device="cpu").backend
    x, weight, grad = random(90, 130), random(110, 130), random(90, 110)
    bias, total = leaf(ops, random(110)), leaf(ops, 2 * grad)
    operands = ops.tensor(x), ops.tensor(weight)
    y = ops.linear(*operands, bias) + ops.add_linear(total * 1, *operands)
    assert_close(ops.numpy(y), 2 * x.astype(float) @ weight.T + ops.numpy(bias) + 2 * grad)
    ops.backward([y], [ops.tensor(grad)])
    assert_close(ops.numpy(ops.grad(bias)), grad.sum(0))
    assert_close(ops.numpy(ops.grad(total)), grad)
    assert launched == {"matmul"}


@pytest.mark.parametrize("name", KERNELS)
def test_a_frameworks_own_kernel_equals_fp64(backend, name, launched, monkeypatch):
    without_a_compiler(monkeypatch)
    assert_equals_fp64(polyshard.init(backend, device="cpu").backend, name, "fp32")
    assert not launched


@pytest.mark.parametrize("has_compiler", [True, False])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_steps_of_a_model_wide_enough_for_c_equal_fp64(
    backend, family, has_compiler, launched, monkeypatch, tmp_path
):
    import torch
    import transformers

    if not has_compiler:
        without_a_compiler(monkeypatch)
    torch.manual_seed(0)
    own = EXPERTS | {"experts_implementation": "eager"} if "moe" in family else {"mlp_bias": True}
    config = transformers.AutoConfig.for_model(family, **SIZES, **own)
    theirs = transformers.AutoModelForCausalLM.from_config(config)
    theirs.save_pretrained(tmp_path)
    settings = {"lr": 1e-3, "eps": 1e-3, "betas": (0.9, 0.95), "weight_decay": 0.0}
    optimizer = torch.optim.AdamW(theirs.double().parameters(), **settings)
    mesh = polyshard.init(backend, device="cpu")
    options = {"lr_schedule": "constant", "clip_norm": 0.0, "micro_batch_size": 2}
    trainer = polyshard.Trainer(polyshard.load(tmp_path, mesh), **settings, **options)

    for ids in np.random.default_rng(0).integers(0, 531, (3, 4, 75)):
        metrics = trainer.step(input_ids=ids, labels=ids)
        logits = theirs(torch.tensor(ids)).logits[:, :-1].flatten(0, 1)
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(ids[:, 1:]).flatten())
        loss.backward()
        norm = torch.nn.utils.get_total_norm([p.grad for p in theirs.parameters()])
        assert_close([metrics["loss"], metrics["grad_norm"]], [loss.item(), norm.item()])
        optimizer.step()
        optimizer.zero_grad()
    expected = {"matmul", "rope", "rms_norm_gradients", "swiglu_gradient", "adamw"}
    assert launched >= expected if has_compiler else not launched


@pytest.mark.only("torch")
def test_a_linear_layer_has_a_second_derivative_and_a_norm_refuses_one(backend, launched):
    import torch

    ops, found = polyshard.init(backend, device="cpu").backend, []
    for linear, dtype in (ops.linear, torch.float32), (torch.nn.functional.linear, torch.float64):
        x, weight = (torch.tensor(random(n, 130) / 9).to(dtype).requires_grad_() for n in (90, 110))
        (slope,) = torch.autograd.grad(linear(x, weight).tanh().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), weight)[0].numpy())
    assert_close(*found)
    assert "matmul" in launched

    x = torch.tensor(random(4, 8), requires_grad=True)
    (slope,) = torch.autograd.grad(ops.rms_norm(x, torch.ones(8), 0.1).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="twice"):
        (slope.square().sum() + x.sum()).backward()


@pytest.mark.only("torch")
def test_a_flop_counter_sees_every_matmul(backend, launched):
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    ops = polyshard.init(backend, device="cpu").backend
    with FlopCounterMode(display=False) as counter:
        ops.linear(torch.ones(128, 128), torch.ones(128, 128))
    assert counter.get_total_flops() == 2 * 128**3


@pytest.mark.only("torch")
def test_a_compiled_graph_multiplies_in_c(backend, launched):
    import torch

    ops, found = polyshard.init(backend, device="cpu").backend, []
    compiled = torch.compile(lambda *xs: ops.linear(*xs), fullgraph=True, backend="aot_eager")
    for linear in compiled, torch.nn.functional.linear:
        shapes = (70, 260), (270, 260), (270,)
        inputs = [torch.tensor(random(*shape) / 8, requires_grad=True) for shape in shapes]
        y = linear(*inputs)
        y.backward(y.detach())
        found.append(
            {str(i): x.numpy() for i, x in enumerate([y.detach(), *(x.grad for x in inputs)])}
        )
    assert_close(*found)
    assert launched == {"matmul"}
