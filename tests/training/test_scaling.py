"""No way of dividing a step changes it. One process is checked against references elsewhere."""

import functools
import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

import polyshard
from polyshard import DeepseekV3Spec, GPT2Spec, LlamaSpec, MixtralSpec, Seq2SeqSpec, T5Spec
from polyshard.core.batch.sample import IGNORE, Sample, shift
from polyshard.core.shapes.backend import shape_mesh
from polyshard.data.row_kinds import Rows
from polyshard.models import SPECS as SPEC_OF
from polyshard.models.build import build_empty
from polyshard.objectives.preparation import Beginning
from polyshard.training.config import RunConfig
from polyshard.training.run import Run
from polyshard_conformance.checks import assert_close
from polyshard_conformance.fixtures import BACKENDS
from polyshard_conformance.ranks import Ranks, degrees
from tests import oracle, tuning
from tests.helpers import long, merge, shards

HALVES = {"vocab_size": 37, "d_model": 18, "d_kv": 4, "d_ff": 27, "num_heads": 5, "num_layers": 2}
DROPOUT = {"embd_pdrop": 0.5, "attn_pdrop": 0.5, "resid_pdrop": 0.5, "initializer_range": 0.2}
SPECS = {
    "gpt2": GPT2Spec(**oracle.MODELS["gpt2-deep"][1] | DROPOUT),
    "llama": LlamaSpec(**oracle.MODELS["llama-odd"][1], initializer_range=0.2),
    "one-kv": LlamaSpec(**oracle.MODELS["llama-one-kv"][1], attention_dropout=0.5),
    "windows": SPEC_OF["qwen3"](**oracle.FAMILIES["qwen3"][1], attention_dropout=0.3),
    "t5": T5Spec(**HALVES, feed_forward_proj="gated-gelu"),
    "seq2seq": Seq2SeqSpec(**HALVES, position_embedding_type="learned", max_position_embeddings=9),
    "perceiver": Seq2SeqSpec(**HALVES, encoder_type="perceiver", hidden_steps=3),
}
MIXTURES = {
    "deepseek": DeepseekV3Spec(**oracle.MIXTURES["deepseek_v3"][1], attention_dropout=0.3),
    "mixtral": MixtralSpec(**oracle.MIXTURES["mixtral"][1], router_jitter_noise=0.1),
}
SPECS |= {name: x.model_copy(update={"initializer_range": 0.2}) for name, x in MIXTURES.items()}
AXES = {
    "backend": BACKENDS,
    "model": [name for name in SPECS if name not in ("mixtral", "windows")],
    "tp": [1, 2],
    "pp": [1, 2],
    "dp": [1, 2],
    "cp": [1, 2],
    "ep": [1, 2],
    "zero": [0, 1, 2, 3],
    "sequence": [False, True],
    "schedule": ["1f1b", "gpipe", "interleaved", "zero-bubble"],
    "recompute": [False, True, 1],
    "freeze": ["nothing", "early", "vectors"],
}
# One of these must be above 1, or it does nothing.
NEEDS = {"zero": ("dp", "cp"), "ep": ("dp", "cp"), "sequence": ("tp",), "schedule": ("pp",)}
DECODERS = [name for name, spec in SPECS.items() if not hasattr(spec, "d_model")]


def acting(case):
    case = {key: x for key, x in case.items() if key != "ep" or case["model"] in MIXTURES}
    idle = {key for key, axes in NEEDS.items() if all(case[axis] == 1 for axis in axes)}
    return {key: value for key, value in case.items() if key not in idle}


def pairs_of(case):
    return set(itertools.combinations(map(repr, acting(case).items()), 2))


def pairwise():
    """Cases of 2 or 4 ranks in which every two values meet and both act, chosen greedily."""
    cases = (dict(zip(AXES, each, strict=True)) for each in itertools.product(*AXES.values()))
    cases = (c for c in cases if c["tp"] * c["pp"] * c["dp"] * c["cp"] in (2, 4))
    cases = {repr(c): c for c in map(acting, cases) if c["cp"] == 1 or c["model"] in DECODERS}
    cases, pairs = list(cases.values()), list(map(pairs_of, cases.values()))
    left = set().union(*pairs)
    while left:
        best = max(range(len(cases)), key=lambda i: len(pairs[i] & left))
        left -= pairs[best]
        yield cases[best]


def patterns(model, freeze):
    """The early ones are all blocks before the last layer, so a first stage trains nothing."""
    blocks = SPECS[model].blocks()
    if freeze == "early":
        model = build_empty(SPECS[model], shape_mesh())
        last = [i for i, block in enumerate(blocks) if block.is_layer][-2]
        return [block.path for block in blocks[: last + 1] if model.declared([block])]
    return {"nothing": [], "vectors": ["*.ln_1", "*.bias"] if model == "gpt2" else ["*norm"]}[
        freeze
    ]


LORA, DPO_MUON = {"r": 3, "dropout": 0.3}, {"objective": "dpo", "optimizer": "muon"}
TUNED = {None: (None, {}), "lora": (LORA, {}), "whole": (None, DPO_MUON), "all": (LORA, DPO_MUON)}
TUNED |= {loss: (None, {"objective": "dpo", "loss_type": loss}) for loss in ("hinge", "orpo")}
TUNED |= {loss: (LORA, {"objective": "dpo", "loss_type": loss}) for loss in ("ipo", "simpo")}
TUNED |= {"reward": (LORA, {"objective": "reward"}), "classify": (None, {"objective": "classify"})}
QLORA = LORA | {"quantize": "nf4"}
TUNED |= {"qlora": (QLORA, {}), "qlora-all": (QLORA, DPO_MUON)}
TUNED["qlora-reward"] = QLORA, {"objective": "reward"}
EVERYTHING = {"zero": 3, "sequence": True, "schedule": "interleaved", "recompute": True}
DIVIDED = {"pp": 2, "dp": 2, "zero": 2, "schedule": "interleaved"}
SPLIT = EVERYTHING | {"schedule": "zero-bubble"}
WITH_LORA = [{"model": name, "tp": 2, "pp": 2, **EVERYTHING, "tuned": "lora"} for name in SPECS]
WITH_ALL = [{"model": name, "tp": 2, "dp": 2, **EVERYTHING, "tuned": "all"} for name in SPECS]
# Long. That leaves each of the two sets a model with an encoder and one without.
REPEATS = [case for case in WITH_LORA if case["model"] not in ("gpt2", "t5")]
REPEATS += [case for case in WITH_ALL if case["model"] not in ("deepseek", "perceiver")]
MORE = [
    *({"model": "gpt2", **DIVIDED} for _ in BACKENDS),
    *({"model": "gpt2", "tp": 2, "pp": 2, "sequence": True, "recompute": True} for _ in BACKENDS),
    {"model": "gpt2", "dp": 4, "zero": 3},
    {"model": "gpt2", "pp": 4, "schedule": "interleaved"},
    {"model": "t5", "pp": 2, "schedule": "interleaved", "chunks": 3},
    {"model": "one-kv", "tp": 4, "sequence": True},
    {"model": "llama", **EVERYTHING},  # on one rank, where they must be harmless
    *WITH_LORA,
    *WITH_ALL,
    {"model": "one-kv", "tp": 4, "sequence": True, "tuned": "whole"},
    {"model": "gpt2", "dp": 4, "zero": 1, "tuned": "whole"},
    {"model": "gpt2", **DIVIDED, "freeze": "early", "tuned": "all"},
    {"model": "mixtral", "tp": 2, "dp": 2, "ep": 2, **EVERYTHING},
    {"model": "deepseek", **DIVIDED, "ep": 2, "tuned": "lora"},
    {"model": "windows", "cp": 4, "zero": 3, "recompute": True, "tuned": "lora"},
    {"model": "one-kv", "cp": 3, "zero": 2, "tuned": "all"},
    {"model": "llama", "cp": 2, "tp": 2, **EVERYTHING, "tuned": "whole"},
    *({"model": name, "pp": 2, "dp": 2, **SPLIT} for name in ("gpt2", "t5", "llama")),
    {"model": "gpt2", "pp": 4, "schedule": "zero-bubble"},
    {"model": "one-kv", "pp": 2, "tp": 2, **SPLIT, "tuned": "whole"},
    {"model": "mixtral", "pp": 2, "cp": 2, "ep": 2, **SPLIT, "tuned": "lora"},
    {"model": "llama", "cp": 2, "dp": 2, "zero": 3, "tuned": "orpo"},
    {"model": "t5", "tp": 2, "pp": 2, **SPLIT, "tuned": "orpo"},
    {"model": "mixtral", "dp": 4, "ep": 2, "tuned": "orpo"},
    {"model": "gpt2", "cp": 2, "pp": 2, "tuned": "ipo"},
    {"model": "windows", "tp": 2, "cp": 2, **EVERYTHING, "tuned": "simpo"},
    {"model": "one-kv", **DIVIDED, "tuned": "hinge"},
    {"model": "gpt2", "tp": 2, "pp": 2, **SPLIT, "tuned": "classify"},
    {"model": "mixtral", "dp": 4, "ep": 2, "zero": 3, "tuned": "classify"},
    {"model": "windows", "cp": 2, "dp": 2, **EVERYTHING, "tuned": "reward"},
    {"model": "deepseek", "tp": 2, "cp": 2, "ep": 2, **EVERYTHING, "tuned": "qlora"},
    {"model": "mixtral", **DIVIDED, "ep": 2, "tuned": "qlora-all"},
]
LONG = [
    *({"model": name, "tp": 2, "dp": 2, **EVERYTHING} for name in SPECS),
    *({"model": name, **DIVIDED} for name in list(SPECS)[1:]),
    *({"model": "gpt2", "dp": 4, "zero": zero} for zero in (1, 2)),
    *({"model": name, "pp": 2, "dp": 2, **SPLIT} for name in SPECS),
    *({"model": name, "tp": 2, "pp": 2, **SPLIT, "tuned": "qlora"} for name in SPECS),
    {"model": "one-kv", "tp": 4, "sequence": True, "tuned": "qlora-all"},
    {"model": "gpt2", "pp": 2, "dp": 2, "zero": 1, "freeze": "early", "tuned": "qlora"},
    {"model": "t5", "pp": 2, "dp": 2, "zero": 3, "schedule": "gpipe", "tuned": "qlora-all"},
    {"model": "windows", "cp": 4, "zero": 3, "recompute": 1, "tuned": "qlora-reward"},
    {"model": "mixtral", "tp": 2, "dp": 2, "ep": 2, "tuned": "qlora"},
    {"model": "mixtral", "dp": 4, "ep": 2, "zero": 3, "tuned": "qlora"},
    {"model": "deepseek", "dp": 4, "ep": 4, "zero": 1, "tuned": "qlora-all"},
    {"model": "deepseek", "pp": 2, "cp": 2, "ep": 2, **SPLIT, "tuned": "qlora"},
]


def pytest_generate_tests(metafunc):
    """Here, and not at import, so that ranks do not search for the cases too."""
    if "case" in metafunc.fixturenames:
        only, is_long = pytest.mark.only, pytest.mark.long
        cases = [named(case, only(case.pop("backend"))) for case in pairwise()]
        for i, (backend, case) in enumerate(zip(itertools.cycle(BACKENDS), MORE)):
            marks = [is_long] if case in REPEATS or case in MORE[:i] else []
            cases.append(named(case, only(backend), *marks))
        metafunc.parametrize("case", cases + [named(case, is_long) for case in LONG])


def named(case, *marks):
    return pytest.param(case, marks=marks, id="-".join(map(str, case.values())))


def samples(name, number, count=None):
    rng, made = np.random.default_rng(number), []
    for i in range(count or (3, 5, 2)[number % 3]):
        ids, inputs = (rng.integers(0, 32, rng.integers(2, 10)) for _ in range(2))
        source = Sample.from_positions(i, inputs, np.arange(len(inputs)), None)
        has_source = hasattr(SPECS[name], "d_model")
        made.append(
            Sample.from_positions(
                i, ids, np.arange(len(ids)), shift(ids), source if has_source else None
            )
        )
    return made


def trainer_of(mesh, model, **settings):
    train = {"lr": 3e-3, "eps": 1e-5, "micro_batch_size": 1 + mesh.size // 4, "clip_norm": 0.5}
    train |= {key: settings.pop(key) for key in ("recompute", "precision") if key in settings}
    train["freeze"] = patterns(model, settings.pop("freeze", "nothing"))
    lora, more = TUNED[settings.pop("tuned", None)]
    train |= {"balance_loss": 0.1} if model in MIXTURES else {}
    train |= {"balance_bias_rate": 0.01} if model == "deepseek" and not lora else {}
    sections = {"model": {}, "lora": lora, "parallel": settings, "train": train | more}
    config, spec = RunConfig.parse(sections | {"out": "-", "data": {"path": "-"}}), SPECS[model]
    labels = {"reward": 1, "classify": 3}.get(config.train.objective)
    spec = spec.model_copy(update={"num_labels": labels})
    adapter = lora and config.lora.resolve(spec)
    return Run(config, spec, None, None, None, None, adapter=adapter).trainer(mesh)


def _train(mesh, case):
    trainer = trainer_of(mesh, **case)
    steps = [samples(case["model"], number) for number in (1, 2, 3)]
    if trainer.objective.rows is Rows.PAIRS:
        has_source = case["model"] not in DECODERS
        steps = [tuning.as_samples(tuning.examples(n, has_source, True)) for n in (1, 2, 3)]
        trainer.preparation.begin(Beginning(upcoming=steps))
    if trainer.objective.rows.per_document:
        is_paired = trainer.objective.rows.is_paired
        steps = [tuning.as_samples(tuning.examples(n, False, is_paired)) for n in (1, 2, 3)]
        steps = [list(map(with_a_label, step)) for step in steps]
    metrics = [trainer.take_step(number, step) for number, step in enumerate(steps, 1)]
    return [(m.loss, m.grad_norm) for m in metrics], shards(trainer.masters.weights)


def with_a_label(sample):
    labels = {"labels": np.full(len(sample.lengths), sample.place % 3)}
    return replace(sample, targets=np.full_like(sample.targets, IGNORE), document_extras=labels)


@functools.cache
def alone(model, freeze="nothing", tuned=None):
    case = {"model": model, "freeze": freeze, "tuned": tuned}
    metrics, weights = _train(polyshard.init("torch", device="cpu"), case)
    return metrics, merge([weights])


def layout_of(case):
    return ",".join(f"{axis}={case.get(axis, 1)}" for axis in ("tp", "pp", "dp", "cp"))


def check_against_one_process(ranks, case):
    metrics, weights = zip(*ranks.run(layout_of(case), _train, case), strict=True)
    expected = alone(case["model"], case.get("freeze", "nothing"), case.get("tuned"))
    assert all(each == metrics[0] for each in metrics), case
    assert_close({str(case): metrics[0]}, {str(case): expected[0]})
    assert_close(merge(weights), expected[1])  # and tied copies agree to the bit


@pytest.mark.slow
def test_every_layout_equals_one_process(ranks, case):
    check_against_one_process(ranks, case)


@pytest.mark.slow
@pytest.mark.long
def test_three_axes_at_once_equal_one_process(backend):
    options = itertools.cycle(
        [
            EVERYTHING,
            {"zero": 2, "schedule": "gpipe", "sequence": True, "freeze": "early"},
            {"zero": 1, "recompute": 1},
            {},
            EVERYTHING | {"freeze": "vectors"},
        ]
    )
    dense, cases = [name for name in SPECS if name not in (*MIXTURES, "windows")], []
    for model, more in zip([*dense, *dense, *MIXTURES], options, strict=False):
        more = more | ({"ep": 2} if model in MIXTURES else {})
        cases.append({"model": model, "tp": 2, "pp": 2, "dp": 2} | more)
    cases += [
        {"model": "one-kv", "tp": 2, "cp": 4, **EVERYTHING},
        {"model": "windows", "tp": 2, "cp": 2, "pp": 2, **SPLIT},
        {"model": "gpt2", "cp": 4, "pp": 2, **SPLIT},
        {"model": "deepseek", "cp": 4, "dp": 2, "ep": 4, "zero": 2},
    ]
    with Ranks(backend) as ranks:  # eight of them, which no other test keeps waiting
        for case in cases:
            check_against_one_process(ranks, case)


@pytest.mark.slow
@pytest.mark.long
def test_three_context_parallel_ranks_beside_each_other_axis(backend):
    with Ranks(backend) as ranks:
        for model, more in {
            "windows": {"tp": 2, **EVERYTHING},
            "gpt2": {"pp": 2, **SPLIT},
            "mixtral": {"dp": 2, "ep": 2, "zero": 1},
        }.items():
            check_against_one_process(ranks, {"model": model, "cp": 3} | more)


def _held(mesh, zero):
    trainer = trainer_of(mesh, "gpt2", dp=4, zero=zero)
    trainer.forward_backward(1, samples("gpt2", 1))
    state = [*trainer.masters.tensors()["mean"], *trainer.grads]
    tensors = [p.tensor for p in trainer.masters.weights]
    return [sum(math.prod(x.shape) for x in each) for each in ([p.tensor for p in state], tensors)]


@pytest.mark.layouts("dp=4")
@pytest.mark.one_backend
def test_replicas_hold_a_share(ranks, layout):
    (state, weights), first, third = (ranks.run(layout, _held, zero)[0] for zero in (0, 1, 3))
    assert (first, third) == ([state / 4, weights], [state / 4, weights / 4])


def _curve(mesh, precision, settings):
    trainer = trainer_of(mesh, "llama", precision=precision, **settings)
    trainer.config = trainer.config.model_copy(update={"micro_batch_size": 4})
    # Low enough that no step is skipped, which would put the curve a step behind.
    trainer.scaler.scale = min(trainer.scaler.scale, 1024)
    return [
        trainer.take_step(number, samples("llama", number % 6, 4)).loss for number in range(1, 101)
    ]


@pytest.mark.slow
@pytest.mark.layouts("tp=1", long("dp=2"))
def test_narrow_types_track_fp32_over_100_steps(torch_ranks, layout):
    settings = degrees(layout) | {"zero": 2}
    exact = torch_ranks.run(layout, _curve, "fp32", settings)[0]
    assert exact[-1] < exact[0] - 1
    for precision, bound in {"bf16": 0.1, "fp16": 0.03}.items():
        narrow = torch_ranks.run(layout, _curve, precision, settings)[0]
        assert 0 < np.abs(np.subtract(exact, narrow)).max() < bound, precision


def _overflow(mesh, layout):
    trainer = trainer_of(mesh, "llama", precision="fp16", zero=1, **degrees(layout))
    trainer.scaler.scale = 64.0
    before = shards(trainer.masters.weights)
    victim = next(p for p in reversed(trainer.model.declared()) if p.name.endswith("norm.weight"))
    hook = victim.tensor.register_hook(lambda grad: grad * (math.inf if mesh.rank == 1 else 1))
    skipped = trainer.take_step(1, samples("llama", 1))
    unmoved = zip(before, shards(trainer.masters.weights), strict=True)
    assert all(np.array_equal(a, b) for (_, a), (_, b) in unmoved)
    hook.remove()
    taken = trainer.take_step(2, samples("llama", 2))
    return skipped.grad_norm, taken.loss_scale, math.isfinite(taken.grad_norm), trainer.updates


@pytest.mark.layouts("tp=2", "pp=2", "dp=2")
def test_an_overflow_on_one_rank_skips_the_step_on_all(torch_ranks, layout):
    assert torch_ranks.run(layout, _overflow, layout) == [(None, 32, True, 1)] * 2


def test_the_loss_scale_grows_back(monkeypatch):
    monkeypatch.setattr("polyshard.core.optim.loss_scaling.LOSS_SCALE_PATIENCE", 2)
    trainer = trainer_of(polyshard.init("torch", device="cpu"), "llama", precision="fp16")
    trainer.scaler.scale = 4.0
    scales = [trainer.take_step(n, samples("llama", n)).loss_scale for n in range(1, 6)]
    assert scales == [4, 4, 8, 8, 16]


def test_a_type_that_the_device_lacks_is_refused(mesh, backend):
    if backend == "torch":
        assert mesh.backend.precisions() == ["fp32", "bf16", "fp16"]
        return
    with pytest.raises(ValueError, match=f"'bf16', in which {backend} cannot compute on cpu"):
        trainer_of(mesh, "llama", precision="bf16")
