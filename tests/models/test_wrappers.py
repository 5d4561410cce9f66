"""The frameworks' own checkpointing, data parallelism and clipping are right, or are refused."""

import copy
import importlib
from functools import partial

import numpy as np
import pytest

import polyshard
from polyshard.models.interface import call_numbers
from polyshard_conformance.checks import assert_close, leaf
from tests import oracle
from tests.helpers import long, one_backend
from tests.models.own_modules import X, mlp

IDS = np.arange(12).reshape(2, 6)
SPECS = {
    "dropout": polyshard.GPT2Spec(**oracle.MODELS["gpt2-dropout"][1], initializer_range=0.2),
    "tied": polyshard.GPT2Spec(**oracle.MODELS["gpt2"][1], initializer_range=0.2),
    "untied": polyshard.LlamaSpec(**oracle.MODELS["llama"][1], initializer_range=0.2),
    "experts": polyshard.MixtralSpec(
        **oracle.MODELS["llama"][1], num_local_experts=4, initializer_range=0.2
    ),
}


def checkpoints(ops):
    """Return each way in which the framework checkpoints a function."""
    if ops.name == "oneflow":
        return [importlib.import_module("oneflow.utils.checkpoint").checkpoint]
    if ops.name == "torch":
        from torch.utils.checkpoint import checkpoint
    else:
        from paddle.distributed.fleet.utils import recompute as checkpoint
    return [
        partial(checkpoint, use_reentrant=reentrant, preserve_rng_state=preserve)
        for reentrant, preserve in ((True, True), (False, False), (True, False), (False, True))
    ]


def directly(function, *arguments):
    return function(*arguments)


def gradient(model):
    ops = model.ops
    grads = [ops.take_grad(p.tensor) for p in model.declared()]
    return np.concatenate([ops.numpy(grad).ravel() for grad in grads])


def _steps(mesh, wrap, forms):
    """Take the same batch at each step, and twice within a step, as R-Drop does."""
    ops, model, found = mesh.backend, polyshard.build(SPECS["dropout"], mesh), []

    def once(scale):
        return model(IDS, labels=IDS).loss * scale

    def twice(scale):
        return ((model(IDS).logits - 2 * model(IDS).logits) ** 2).mean() * scale

    for form in forms:
        scale = leaf(ops, np.ones(1, np.float32))
        if form == "one":
            loss = wrap(once, scale)
        elif form == "two":
            loss = wrap(once, scale) + 3 * wrap(once, scale)
        elif form == "both in one":
            loss = wrap(twice, scale)
        else:
            loss = wrap(lambda x: wrap(once, x) * once(x), scale)
        once(scale)  # a call whose result is dropped
        loss.sum().backward()
        found.append((model.calls, ops.numpy(loss), gradient(model)))
    return found


def _checkpointed(mesh, count):
    forms = ["one", "two", "both in one", "one"]
    if mesh.backend.name == "torch":
        forms.append("nested")
    return [_steps(mesh, wrap, forms) for wrap in (directly, *checkpoints(mesh.backend)[:count])]


@pytest.mark.layouts("tp=1", *map(one_backend, ["tp=2", "pp=2", "dp=2"]), long("cp=2"))
def test_activation_checkpointing_repeats_the_masks(ranks, layout):
    for plain, *wrapped in ranks.run(layout, _checkpointed, 4 if layout == "tp=1" else 2):
        assert [calls for calls, _, _ in plain[:4]] == [2, 5, 8, 10]
        assert abs(plain[0][2] - plain[3][2]).max() > 0.01
        for steps in wrapped:
            for found, expected in zip(steps, plain, strict=True):
                assert_close(dict(enumerate(found)), dict(enumerate(expected)))


def test_a_recomputation_may_run_twice_and_leaves_nothing_behind():
    mesh = polyshard.init("torch", device="cpu")
    for wrap in checkpoints(mesh.backend):
        model, before = polyshard.build(SPECS["dropout"], mesh), set(call_numbers._made)

        def function(scale, model=model):
            loss = model(IDS, labels=IDS).loss * scale
            with model.ops.no_grad():  # a recomputation may stop before this call
                model(IDS)
            return loss

        loss, grads = wrap(function, leaf(mesh.backend, np.ones(1, np.float32))), []
        for _ in range(2):
            loss.backward(retain_graph=True)
            grads.append(gradient(model))
        assert_close(*grads, 0)
        del loss
        assert set(call_numbers._made) <= before


def test_an_unknown_call_in_a_backward_pass_is_refused_if_it_has_dropout(mesh):
    def hook(model, grad):
        try:
            model(IDS)
        except ValueError as error:
            errors.append(str(error))

    errors = []
    for name in ("tied", "dropout"):
        y = leaf(mesh.backend, X) * 2
        y.register_hook(partial(hook, polyshard.build(SPECS[name], mesh)))
        y.sum().backward()
        assert len(errors) == (name == "dropout")
    assert "the call that this repeats is unknown" in errors[0]


def test_the_seed_and_the_counter_can_be_saved_and_set(mesh):
    def loss(model):
        return mesh.backend.numpy(model(IDS, labels=IDS).loss).item()

    model, other = (polyshard.build(SPECS["dropout"], mesh, seed=seed) for seed in (3, 4))
    polyshard.load_state_dict(other, polyshard.gather_state_dict(model))
    first, saved, second = loss(model), (model.seed, model.calls), loss(model)
    assert saved == (3, 1)
    assert len({first, second, loss(other)}) == 3
    other.seed, other.calls = saved
    assert loss(other) == second
    model.calls = 1.5
    with pytest.raises(ValueError, match=r"model\.calls is 1\.5; set it to a whole number"):
        loss(model)


def _unequal_counters(mesh):
    for name in ("seed", "calls"):
        model = polyshard.build(SPECS["dropout"], mesh)
        setattr(model, name, mesh.rank)
        with pytest.raises(ValueError, match=f"model.{name} is 0 on rank 0 and 1 on rank 1"):
            model(IDS)


@pytest.mark.layouts(one_backend("tp=2"))
def test_the_ranks_of_a_replica_must_have_one_seed_and_counter(ranks, layout):
    assert ranks.run(layout, _unequal_counters) == [None, None]


def _checkpointed_llama(mesh):
    model, found = polyshard.build(SPECS["untied"], mesh), []
    for wrap in (directly, *checkpoints(mesh.backend)[:2]):
        scale = leaf(mesh.backend, np.ones(1, np.float32))
        wrap(lambda x: model(IDS, labels=IDS).loss * x, scale).sum().backward()
        found.append(gradient(model))
    return found


@pytest.mark.layouts("pp=2")
def test_checkpointing_passes_over_a_block_without_gradients(ranks, layout):
    for plain, *others in ranks.run(layout, _checkpointed_llama):
        for each in others:
            assert_close(each, plain)


def _data_parallel(ops):
    framework = importlib.import_module(ops.name)
    if ops.name == "paddle":
        return framework.DataParallel
    return framework.nn.parallel.DistributedDataParallel


def _wrapped_late(mesh):
    ops, model = mesh.backend, polyshard.build(SPECS["experts"], mesh)
    cases = [(model, IDS, lambda y: y.logits)]
    if mesh.tp.size > 1:
        cases.append((mlp(mesh, inner=6), X, lambda y: y))
    for module, x, result in cases:
        optimizer = _optimizer(ops, module, "SGD")
        result(module(ops.tensor(x))).mean().backward()
        optimizer.step()
        try:
            wrapped = _data_parallel(ops)(module)
        except ValueError as error:  # in a process that has used `shard`, at once
            assert "DistributedDataParallel" in str(error)  # noqa: PT017
            return
        with pytest.raises(ValueError, match="DistributedDataParallel"):
            wrapped(ops.tensor(x))
    # Past the wrapper, which has overwritten the shards all the same.
    with pytest.raises(ValueError, match="DistributedDataParallel"):
        polyshard.generate(model, [[1]], max_new_tokens=1)
    with pytest.raises(ValueError, match="DistributedDataParallel"):
        model.forward(IDS)


@pytest.mark.layouts("tp=2", one_backend("dp=2,ep=2"))
def test_data_parallelism_around_a_model_is_refused_after_the_first_call_too(ranks, layout):
    assert ranks.run(layout, _wrapped_late) == [None, None]


def _wrapped_rightly(mesh):
    import torch

    lines = mesh.layout.lines("dp").tolist()
    group = [torch.distributed.new_group(ranks) for ranks in lines][mesh.tp.rank]
    module, x = mlp(mesh), torch.tensor(X)
    expected = copy.deepcopy(module)(x)
    return torch.equal(_data_parallel(mesh.backend)(module, process_group=group)(x), expected)


@pytest.mark.slow
def test_data_parallelism_over_equal_shards_is_allowed(torch_ranks):
    assert all(torch_ranks.run("tp=2,dp=2", _wrapped_rightly))


def _optimizer(ops, module, kind, clip=None):
    framework, parameters = importlib.import_module(ops.name), list(module.parameters())
    if ops.name != "paddle":
        return getattr(framework.optim, kind)(parameters, lr=0.01)
    clipping = clip and framework.nn.ClipGradByGlobalNorm(clip)
    return getattr(framework.optimizer, kind)(0.01, parameters=parameters, grad_clip=clipping)


def _clipped(mesh, name, how):
    """Return the error of a loop that clips in some way, if it has one."""
    ops, model = mesh.backend, polyshard.build(SPECS[name], mesh)
    framework, is_paddle = importlib.import_module(ops.name), ops.name == "paddle"
    optimizer = _optimizer(ops, model, "AdamW", 0.1 if how == "native" else None)
    try:
        for step in range(4):
            ids = (IDS * (step + 1) + mesh.dp.rank) % 31
            if step % 2:
                polyshard.forward_backward(model, input_ids=ids, labels=ids)
            else:
                model(ids, labels=ids).loss.backward()
            if how == "ours":
                polyshard.clip_grad_norm(model, 0.1)
            elif how == "each":
                for p in model.parameters():
                    framework.nn.utils.clip_grad_norm_([p], 0.01)
            elif not is_paddle:
                framework.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.clear_grad(step < 2) if is_paddle else optimizer.zero_grad()
    except ValueError as error:
        return str(error)
    return ""


@pytest.mark.slow
@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("layout", "name"), [("tp=2", "untied"), ("pp=2", "tied"), ("dp=2,ep=2", "experts")]
)
def test_clipping_by_a_ranks_own_norm_is_refused(ranks, layout, name):
    assert ranks.run(layout, _clipped, name, "ours") == ["", ""]
    first, second = ranks.run(layout, _clipped, name, "native")
    assert first == second
    assert "clip with polyshard.clip_grad_norm" in first


def _own_loop(mesh, is_native):
    ops, module = mesh.backend, mlp(mesh)
    framework, is_paddle = importlib.import_module(ops.name), ops.name == "paddle"
    optimizer = _optimizer(ops, module, "SGD", 0.1 if is_native else None)
    for wrap in [*checkpoints(ops)[:2], directly] * 2:
        (wrap(module, leaf(ops, X * 300)) ** 2).sum().backward()
        if not is_native:
            polyshard.clip_grad_norm(module, 0.1)
        elif not is_paddle:
            framework.nn.utils.clip_grad_norm_(module.parameters(), 0.1)
        optimizer.step()
        optimizer.clear_grad() if is_paddle else optimizer.zero_grad()


def _own_loops(mesh):
    _own_loop(mesh, is_native=False)
    with pytest.raises(ValueError, match="a RowParallelLinear's bias on ranks 0 and 1 have moved"):
        _own_loop(mesh, is_native=True)


@pytest.mark.slow
def test_in_a_users_module_a_copied_bias_shows_clipping_by_a_ranks_own_norm(ranks):
    assert ranks.run("tp=2", _own_loops) == [None, None]


def _compiled(mesh):
    import torch

    graphs, module, x = [], mlp(mesh, inner=6), torch.tensor(X)
    compiled = torch.compile(module, backend=lambda graph, _: graphs.append(graph) or graph)
    counts = []
    for _ in range(9):
        compiled(x).sum().backward()
        counts.append(len(graphs))
    with pytest.raises(ValueError, match="DistributedDataParallel"):
        _data_parallel(mesh.backend)(compiled)(x)
    return counts


@pytest.mark.slow
@pytest.mark.long
def test_the_checks_make_no_compiled_module_compile_again(torch_ranks):
    for counts in torch_ranks.run("tp=2", _compiled):
        assert counts[2] == counts[-1] > 0


@pytest.mark.slow
def test_stages_without_a_shared_weight_are_told_by_their_gradients(torch_ranks):
    for error in torch_ranks.run("pp=2", _clipped, "untied", "native"):
        assert "the last gradients were scaled by" in error
    assert torch_ranks.run("pp=2", _clipped, "untied", "each") == ["", ""]
    assert torch_ranks.run("dp=2", _clipped, "untied", "native") == ["", ""]
