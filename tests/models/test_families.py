"""Every family of the decoder gives transformers' numbers, on every backend and layout."""

import functools

import numpy as np
import pytest

import polyshard
from polyshard.core.batch.batch import Batch
from polyshard.core.batch.cache import Cache
from polyshard.core.batch.sample import Sample, shift
from polyshard.core.batch.step import Step
from polyshard.models import SPECS
from polyshard.training.config import RunConfig, TrainConfig
from polyshard.training.run import Run
from polyshard.weights.export.folder import export
from polyshard_conformance.checks import assert_close
from polyshard_conformance.ranks import degrees
from tests import oracle
from tests.helpers import long, merge, one_backend, read_spec, shards
from tests.models.test_parity import STEPS

# Adam moves a weight by up to lr / eps times the rounding in its gradient, which here is 1e-6.
CONFIG = TrainConfig(lr=3e-3, lr_schedule="constant", eps=1e-4, micro_batch_size=2)
PROMPTS = [[5, 9, 2, 30, 17, 4, 11, 3, 8], [8], [21, 6, 6, 4, 13, 20], [14, 2, 7]]
NEW_TOKENS = 8
IDS = np.arange(18).reshape(2, 9) + 4
MASK = np.array([[1] * 9, [1] * 5 + [0] * 4])


def packed(step):
    """Two documents a sample, which transformers runs one at a time."""
    documents = [(ids, np.arange(len(ids)), shift(labels)) for ids, labels in step]
    pairs = (documents[i : i + 2] for i in range(0, len(documents), 2))
    return [
        Sample.from_positions(i, *map(np.concatenate, zip(*pair, strict=True)))
        for i, pair in enumerate(pairs)
    ]


def _train(mesh, sources, parallel):
    results, train = {}, CONFIG.model_dump() | {"recompute": parallel.pop("recompute", False)}
    for name, source in sources.items():
        sections = {"model": {"from": str(source)}, "parallel": parallel, "train": train}
        config = RunConfig.parse(sections | {"out": "-", "data": {"path": "-"}})
        trainer = Run.without_data(config).trainer(mesh)
        loss = trainer.forward_backward(1, packed(STEPS[0]))
        gradients, norm = shards(trainer.grads), trainer.update(1, loss)
        second = trainer.take_step(2, packed(STEPS[1]))
        metrics = {"losses": [loss, second.loss], "norms": [norm, second.grad_norm]}
        results[name] = metrics, gradients, shards(trainer.masters.weights)
    return results


@functools.cache
def expected_run(source):
    return oracle.train(source, STEPS[:2], CONFIG)


def check_training(ranks, layout, sources, **options):
    results = ranks.run(layout, _train, sources, degrees(layout) | options)
    for name, source in sources.items():
        metrics, gradients, weights = zip(*(rank[name] for rank in results), strict=True)
        ours = metrics[0] | {"gradients": merge(gradients), "weights": merge(weights)}
        for key, value in ours.items():
            try:
                assert_close(value, expected_run(source)[key])
            except AssertionError as error:
                raise AssertionError(f"{name}'s {key}") from error


@pytest.fixture
def sources(saved):
    return {name: saved(name) for name in oracle.FAMILIES}


@pytest.mark.layouts("tp=1", "tp=2")
@pytest.mark.one_backend
def test_training_on_packed_documents(ranks, layout, sources):
    check_training(ranks, layout, sources)


@pytest.mark.slow
@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("tp=2,pp=2", {"sequence": True, "recompute": True}),
        long("pp=2,dp=2", {"zero": 3, "schedule": "interleaved"}),
        long("tp=2,dp=2", {"zero": 2, "sequence": True}),
        long("dp=2", {"zero": 1}),
    ],
)
def test_training_under_layouts_that_save_memory(ranks, layout, options, sources):
    check_training(ranks, layout, sources, **options)


@pytest.mark.slow
@pytest.mark.one_backend
@pytest.mark.parametrize("sequence", [False, True])
def test_a_whole_norm_counts_a_copied_kv_head_once(ranks, saved, sequence):
    """Of four ranks, two hold the first of the three KV heads."""
    check_training(ranks, "tp=4", {"olmo2": saved("olmo2")}, sequence=sequence)


def _infer(mesh, sources, chunk):
    results, options = {}, {"max_new_tokens": NEW_TOKENS, "prefill_chunk": chunk}
    for name, source in sources.items():
        model = polyshard.load(source, mesh)
        with mesh.backend.no_grad():
            logits = mesh.backend.numpy(model(IDS, MASK).logits)[MASK == 1]
        results[name] = logits, polyshard.generate(model, PROMPTS, **options)
    return results


def logits_of(model):
    """Each row alone, since with longrope transformers' result depends on the other."""
    rows = (ids[None, real == 1] for ids, real in zip(IDS, MASK, strict=True))
    return np.concatenate([oracle.call(model, input_ids=x).logits[0].detach() for x in rows])


@functools.cache
def expected_inference(source):
    model = oracle.load(source)
    return logits_of(model), oracle.greedy(model, PROMPTS, NEW_TOKENS)


@pytest.mark.layouts("tp=1", one_backend("tp=2,pp=2"), long("dp=2"), long("tp=2"))
def test_logits_and_greedy_tokens_past_the_window(ranks, layout, sources):
    for results in ranks.run(layout, _infer, sources, 4 if layout == "tp=1" else 512):
        expected = {name: expected_inference(source) for name, source in sources.items()}
        assert_close(*({name: pair[0] for name, pair in x.items()} for x in (results, expected)))
        assert {n: pair[1] for n, pair in results.items()} == {n: p[1] for n, p in expected.items()}


@pytest.mark.parametrize("name", ["mistral", "gemma2"])
def test_padding_inside_a_row_counts_towards_the_window(mesh, ops, saved, name):
    mask, reference = (
        np.array([[1] * 9, [0, 1, 1, 1, 0, 0, 1, 1, 1]]),
        oracle.load(saved(name), "float32"),
    )
    expected = oracle.call(reference, input_ids=IDS, attention_mask=mask).logits.detach()
    assert_close(
        ops.numpy(polyshard.load(saved(name), mesh)(IDS, mask).logits)[mask > 0], expected[mask > 0]
    )
    patched = oracle.call(polyshard.patch(reference), input_ids=IDS, attention_mask=mask).logits
    assert_close(patched.detach()[mask > 0], expected[mask > 0])


def test_the_cache_keeps_only_the_window(mesh, ops, saved):
    """Chunks shorter and longer than the window of 4, beside a slot that decodes."""
    model, cache = polyshard.load(saved("gemma2"), mesh), Cache(ops)
    ids, logits, ends = np.arange(22) + 9, [], []
    for first, second in zip([2, 1, 3, 7, 6, 1, 2], [6, 1, 1, 1, 1, 2, 1], strict=True):
        spans = [np.arange(n) + cache.filled.get(i, 0) for i, n in enumerate((first, second))]
        batch = Batch.of(
            [Sample.from_positions(i, ids[at], at, None) for i, at in enumerate(spans)],
            Step(),
            cache=cache.prefill([0, 1], [first, second]),
        )
        with ops.no_grad():
            logits.append(ops.numpy(model.run(batch)))
        ends += [at[-1] for at in spans]
    whole = oracle.call(oracle.load(saved("gemma2")), input_ids=ids[None]).logits[0].detach()
    assert_close(np.concatenate(logits), whole.numpy()[ends])
    assert [len(state.table.pages[0]) for state in cache.states.values()] == [1, 2, 1]


# transformers has Muse Glimmer's head only in a multimodal model.
@pytest.mark.parametrize("name", [x for x in oracle.FAMILIES if x != "muse_glimmer_text"])
def test_transformers_loads_an_export_of_a_checkpoint(saved, tmp_path, name):
    model = polyshard.load(saved(name), polyshard.init("torch", device="cpu"))
    polyshard.save(model, tmp_path / "saved")
    export(tmp_path / "saved", tmp_path / "exported")
    exported = oracle.load(tmp_path / "exported")
    assert type(exported).__name__ == model.spec.architecture
    assert np.array_equal(logits_of(exported), expected_inference(saved(name))[0])
    again = read_spec(tmp_path / "exported")
    assert again.huggingface_config() == model.spec.huggingface_config()


@pytest.mark.parametrize("name", ["mistral", "gemma3_text", "smollm3", "qwen2", "phi3"])
def test_transformers_gives_a_new_model_the_same_layers(tmp_path, name):
    """Here the export leaves the layers' types to transformers' own rules."""
    fields = {key: value for key, value in oracle.FAMILIES[name][1].items() if "no_rope" not in key}
    fields |= {"initializer_range": 0.2, "num_hidden_layers": 4}
    model = polyshard.build(SPECS[name](**fields), polyshard.init("torch", device="cpu"))
    polyshard.save(model, tmp_path / "saved")
    export(tmp_path / "saved", tmp_path / "exported")
    exported = oracle.load(tmp_path / "exported")
    assert exported.config.model_type == name
    assert_close(model(IDS, MASK).logits.detach().numpy()[MASK == 1], logits_of(exported))


def _with_dropout(mesh):
    fields = oracle.FAMILIES["phi3"][1] | {"attention_dropout": 0.3, "initializer_range": 0.2}
    losses = []
    for rate in (0.0, 0.3):
        model = polyshard.build(polyshard.Phi3Spec(**fields, resid_pdrop=rate), mesh)
        losses.append(polyshard.forward_backward(model, input_ids=IDS, labels=IDS))
    return losses


@pytest.mark.layouts("tp=2,pp=2")
@pytest.mark.one_backend
def test_dropout_in_a_window_and_on_the_branches_is_portable(ranks, layout):
    alone = _with_dropout(polyshard.init("torch", device="cpu"))
    assert abs(alone[0] - alone[1]) > 1e-3
    assert_close(ranks.run(layout, _with_dropout), [alone] * 4)


@pytest.mark.parametrize("name", oracle.FAMILIES)
def test_bf16_is_about_as_near_to_fp64_as_transformers_is(saved, name):
    model = polyshard.load(saved(name), polyshard.init("torch", device="cpu"), precision="bf16")
    ids, reference = (
        np.random.default_rng(0).integers(0, 37, (64, 9)),
        oracle.load(saved(name), "bfloat16"),
    )
    ours, theirs = model(ids).logits, oracle.call(reference, input_ids=ids).logits
    exact = oracle.call(reference.double(), input_ids=ids).logits
    assert (ours - exact).norm() < 1.2 * (theirs - exact).norm()
    model(IDS, labels=IDS).loss.backward()
    assert 0 < polyshard.clip_grad_norm(model, 1.0) < np.inf


def test_a_window_counts_less_work():
    batch = Batch.of([Sample.blank(0, 8), Sample.blank(1, 2)], Step())
    fields = {"num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 2}
    spec = polyshard.Gemma2Spec(**fields, sliding_window=3)
    work = sum(cost.multiply_adds for cost in spec.attention_costs(batch))
    assert work == 4 * 2 * ((64 + 4) + (64 - 25 + 4))
