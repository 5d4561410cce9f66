"""Every MoE gives transformers' numbers, on every backend and layout."""

import math

import numpy as np
import pytest

import polyshard
from polyshard.core.batch.batch import Batch
from polyshard.core.batch.cache import Cache
from polyshard.core.batch.sample import Sample
from polyshard.core.batch.step import Step
from polyshard.core.parallel import buckets
from polyshard_conformance.checks import assert_close
from tests import oracle, tuning
from tests.helpers import long, merge, one_backend, shards
from tests.models import test_families as families
from tests.models.test_families import IDS, MASK, PROMPTS, check_training


@pytest.fixture
def sources(saved):
    return {name: saved(name) for name in oracle.MIXTURES}


@pytest.mark.layouts("tp=1", long("tp=2"), "dp=2,ep=2")
@pytest.mark.one_backend
def test_training_on_packed_documents(ranks, layout, sources):
    check_training(ranks, layout, sources)


@pytest.mark.slow
@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("tp=2,dp=2,ep=2", {"sequence": True, "recompute": True, "zero": 3}),
        long("tp=2,dp=2,ep=2", {}),
        long("pp=2,dp=2,ep=2", {"zero": 1, "schedule": "interleaved"}),
        long("dp=2", {"zero": 3}),
        *(long("dp=4,ep=2", {"zero": zero}) for zero in range(4)),
    ],
)
def test_training_with_ep_beside_each_other_axis(ranks, layout, options, sources):
    check_training(ranks, layout, sources, **options)


@pytest.mark.layouts("dp=4,ep=4")
@pytest.mark.one_backend
def test_more_ranks_than_samples_exchange_tokens(ranks, layout, sources):
    """The second step has two samples, so two ranks have only a filler."""
    check_training(ranks, layout, sources)


def _in_small_buckets(mesh, source, zero):
    size, buckets.SIZE = (
        buckets.SIZE,
        24000,
    )  # a quarter is between a layer of 3 and one of 4 experts
    try:
        return tuning.ours(mesh, source, {"zero": zero}, steps=2)
    finally:
        buckets.SIZE = size


@pytest.mark.layouts(one_backend("dp=4,ep=2"))
def test_ranks_with_unequal_experts_fill_their_buckets_alike(ranks, layout, saved):
    expected = tuning.theirs(saved("mixtral"), steps=2)[1]
    for zero in (0, 1):
        results = ranks.run(layout, _in_small_buckets, saved("mixtral"), zero)
        assert_close(merge(weights for _, weights in results), expected)


@pytest.fixture(scope="session")
def lopsided(tmp_path_factory):
    """Its bias sends every token to the last expert, and so to the last rank."""
    model = oracle.make("deepseek-lite")
    model.config.num_experts_per_tok = 1
    for bias in oracle.selection_biases(model).values():
        bias[-1] = 5
    model.save_pretrained(folder := tmp_path_factory.mktemp("lopsided"))
    return folder


@pytest.mark.layouts("tp=1", "dp=2,ep=2", "dp=4,ep=4", "tp=2,dp=2,ep=2")
@pytest.mark.one_backend
def test_one_expert_may_get_every_token(ranks, layout, lopsided):
    check_training(ranks, layout, {"lopsided": lopsided})
    (first,), _ = ranks.run(layout, tuning.ours, lopsided, {}, None, {}, 1)[0]
    assert (first["expert_load"], first["idle_experts"]) == (6, 5 / 6)


@pytest.mark.layouts("tp=1", "dp=2,ep=2", "tp=2,pp=2", long("pp=2,dp=2,ep=2"))
@pytest.mark.one_backend
def test_logits_and_greedy_tokens(ranks, layout, sources):
    families.test_logits_and_greedy_tokens_past_the_window(ranks, layout, sources)


def _one_prompt(mesh, source):
    return polyshard.generate(polyshard.load(source, mesh), PROMPTS[:1], max_new_tokens=8)


@pytest.mark.layouts("dp=2,ep=2", one_backend("pp=2,dp=2,ep=2"))
def test_a_replica_without_a_prompt_still_serves_its_experts(ranks, layout, saved):
    expected = families.expected_inference(saved("deepseek_v3"))[1][:1]
    assert all(ids == expected for ids in ranks.run(layout, _one_prompt, saved("deepseek_v3")))


def test_latent_attention_caches_only_the_latent_and_the_rotated_key(mesh, ops, saved):
    model, cache = polyshard.load(saved("deepseek_v3"), mesh), Cache(ops)
    sample = Sample.from_positions(0, IDS[0], np.arange(9), None)
    with ops.no_grad():
        model.run(Batch.of([sample], Step(), cache=cache.prefill([0], [9])))
    shapes = [[tuple(x.shape[1:]) for x in state.tensors] for state in cache.states.values()]
    assert shapes == [[(1, 9 + 4)]] * 3


def test_equal_scores_go_to_the_lowest_experts(mesh, ops):
    spec = polyshard.MixtralSpec(**oracle.MIXTURES["mixtral"][1] | {"num_local_experts": 40})
    router = polyshard.build(spec, mesh).model.layers[0].mlp.gate
    weights, chosen = router(
        ops.zeros([3, 18], router.weight), Batch.of([Sample.blank(0, 3)], Step())
    )
    assert ops.numpy(chosen).tolist() == [[0, 1]] * 3
    assert_close(ops.numpy(weights), np.full((3, 2), 0.5))


def _expert_values(mesh):
    spec = polyshard.MixtralSpec(**oracle.MIXTURES["mixtral"][1])
    model = polyshard.build(spec, mesh, seed=3)
    held = [p for p in model.declared() if ".experts." in p.name]
    return sum(math.prod(p.tensor.shape) for p in held), shards(model.declared())


@pytest.mark.layouts(one_backend("tp=2,dp=2,ep=2"))
def test_a_rank_holds_its_share_of_the_same_new_experts(ranks, layout):
    sizes, blocks = zip(*ranks.run(layout, _expert_values), strict=True)
    assert sizes == tuple(3 * count * 3 * 18 * inner for count in (4, 3) for inner in (14, 13))
    assert_close(merge(blocks), merge([_expert_values(polyshard.init("torch"))[1]]), 0)


def _own_loop(mesh, source, pipelined):
    """The replicas have unequal numbers of rows."""
    model, ops = polyshard.load(source, mesh), mesh.backend
    rows = np.array_split(np.arange(3), mesh.dp.size)[mesh.dp.rank] % 2
    inputs = {"input_ids": IDS[rows], "attention_mask": MASK[rows], "balance_loss": 0.3}
    inputs["labels"] = np.where(MASK, IDS, -100)[rows]
    inputs["labels"][:, 0] = -100
    if pipelined:
        loss = polyshard.forward_backward(model, **inputs)
    else:
        (loss := model(**inputs).loss).backward()
        loss = ops.numpy(loss).item()
    norm = polyshard.clip_grad_norm(model, np.inf)
    return [loss, norm], shards([p for p in model.declared() if p.trainable], gradients=True)


@pytest.mark.layouts("tp=1", "dp=2,ep=2")
@pytest.mark.parametrize("pipelined", [False, True])
def test_a_users_loop_may_balance_and_padding_counts_for_nothing(ranks, layout, saved, pipelined):
    import torch

    model = oracle.load(saved("ernie4_5_moe"))
    routers, rows = tuning.Routers(model), [IDS[i][MASK[i] == 1] for i in (0, 1, 0)]
    logits = torch.cat([oracle.call(model, input_ids=ids[None]).logits[0, :-1] for ids in rows])
    targets = torch.tensor(np.concatenate([ids[1:] for ids in rows]))
    loss = torch.nn.functional.cross_entropy(logits, targets) + 0.3 * routers.balance()[0]
    loss.backward()
    expected = oracle.gradients(model)
    norm = np.sqrt(sum((grad**2).sum() for grad in expected.values()))
    results = ranks.run(layout, _own_loop, saved("ernie4_5_moe"), pipelined)
    assert_close([figures for figures, _ in results], [[loss.item(), norm]] * len(results))
    assert_close(merge(grads for _, grads in results), expected)


def test_jitter_acts_in_training_only_and_within_its_bounds(mesh, ops):
    spec = polyshard.MixtralSpec(**oracle.MIXTURES["mixtral"][1], router_jitter_noise=0.25)
    mlp, seen = polyshard.build(spec, mesh).model.layers[0].mlp, []
    forward = mlp.experts.forward
    mlp.experts.forward = lambda x, *rest: seen.append(ops.numpy(x)) or forward(x, *rest)
    x, batch = ops.tensor(np.ones((40, 18), np.float32)), Batch.of([Sample.blank(0, 40)], Step())
    mlp(x, batch)
    mlp.eval()
    mlp(x, batch)
    assert 0.75 < seen[0].min() < 0.76 < 1.24 < seen[0].max() < 1.25
    assert (seen[1] == 1).all()


@pytest.mark.parametrize("name", oracle.MIXTURES)
def test_bf16_is_about_as_near_to_fp64_as_transformers_is(saved, name):
    """By the median token, since rounding sends a few to other experts."""
    model = polyshard.load(saved(name), polyshard.init("torch", device="cpu"), precision="bf16")
    ids = np.random.default_rng(0).integers(0, 37, (64, 9))
    theirs = oracle.call(oracle.load(saved(name), "bfloat16"), input_ids=ids).logits
    exact = oracle.call(oracle.load(saved(name)), input_ids=ids).logits
    errors = [(x - exact).norm(dim=-1).median() for x in (model(ids).logits, theirs)]
    assert errors[0] < 1.2 * errors[1]
    model(IDS, labels=IDS).loss.backward()
    assert 0 < polyshard.clip_grad_norm(model, 1.0) < np.inf
