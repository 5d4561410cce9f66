"""GRPO equals TRL on the completions that it samples, and no layout changes those or its curve."""

import functools

import pytest

import polyshard
from polyshard_conformance.checks import assert_close
from tests import oracle
from tests.helpers import long, merge
from tests.objectives import reinforcing

TWICE = {"num_iterations": 2, "clip_range": [0.05, 0.1]}
CASES = {
    "dapo": {},
    "dapo-clipped-kl": TWICE | {"kl_coef": 0.3, "temperature": 0.7},
    "grpo": TWICE | {"loss_type": "grpo", "kl_coef": 0.1, "mask_truncated_completions": True},
    "dr_grpo": TWICE | {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "cispo": {"loss_type": "cispo", "num_iterations": 2, "clip_range": [0.2, 1.1], "kl_coef": 0.1},
    "sequence": TWICE
    | {"loss_type": "grpo", "importance_sampling_level": "sequence", "scale_rewards": "batch"},
}
GAP = "sampling/sampling_logp_difference/"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return reinforcing.write_model(tmp_path_factory.mktemp("policy") / "model")


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """From a run's settings, as a `repr`, to its completions and results in one process."""

    @functools.cache
    def run(settings):
        model, train, lora = eval(settings)
        reinforcing.write_task(folder := tmp_path_factory.mktemp("alone"))
        mesh = polyshard.init("torch", device="cpu")
        figures, grads, weights = reinforcing.ours(mesh, model, folder, {}, train, lora)
        return reinforcing.scored(folder), figures, [merge([x]) for x in grads], merge([weights])

    return lambda model, train, lora=None: run(repr((model, train, lora)))


@pytest.mark.parametrize("case", CASES)
def test_the_gradients_and_the_metrics_equal_trls(source, alone, tmp_path, case):
    completions, figures, grads, weights = alone({"from": source}, CASES[case])
    reinforcing.write_task(tmp_path)
    lines, their_grads, their_weights = reinforcing.by_trl(
        source, tmp_path, completions, CASES[case]
    )
    for ours, theirs in zip(grads, their_grads, strict=True):
        assert_close(ours, theirs)
    assert_close(weights, their_weights)
    for ours, theirs in zip(figures, lines, strict=True):
        assert ours[GAP + "mean"] <= ours[GAP + "max"] < 1e-5
        shared = {name: x for name, x in ours.items() if name in theirs}
        assert_close(shared, {name: theirs[name] for name in shared})
    assert figures[0].keys() - lines[0].keys() == {GAP + "mean", GAP + "max"}
    assert 0 < figures[0]["completions/clipped_ratio"] < 1
    if "clip_range" in CASES[case]:
        assert all(x > 0 for name, x in figures[1].items() if "clip_ratio" in name)


def test_each_step_samples_with_noise_of_its_own(source, alone):
    completions = alone({"from": source}, {"lr": 0.0})[0]
    drawn = [tuple(ids) for wanted in (0, 120) for ids in completions[wanted]]  # of equal prompts
    assert len(drawn) == 2 * reinforcing.STEPS * reinforcing.GENERATIONS
    assert len(set(drawn)) >= len(drawn) - 1


def from_scratch(name, **fields):
    kind, sizes = oracle.MODELS[name][:2]
    ends = {"vocab_size": 260, "eos_token_id": reinforcing.ENDS, "initializer_range": 0.3}
    return {"type": kind, **sizes, **ends, "max_position_embeddings": 64, **fields}


MODELS = {
    "llama": lambda source: {"from": source},
    "gemma2": lambda source: from_scratch("gemma2"),  # with a window, and a cap on its logits
    "mixtral": lambda source: from_scratch("mixtral"),
    "t5": lambda source: (
        {"type": "t5", "d_model": 16, "d_kv": 4, "d_ff": 24, "num_heads": 4}
        | {"num_layers": 2, "vocab_size": 260, "eos_token_id": reinforcing.ENDS}
    ),
}
EVERY_TERM = CASES["dapo-clipped-kl"] | {"importance_sampling_level": "sequence"}
# At the usual rate, a second iteration magnifies the first step's rounding by up to 100.
EVERY_TERM |= {"mask_truncated_completions": True, "lr": 1e-3}
MUON, LORA = {"optimizer": "muon", "recompute": True}, {"r": 3, "dropout": 0.3}
# By the layout: the model, further keys of [parallel] and of [train], and any adapter.
VARIANTS = {
    "tp=1": [("llama", {}, {"micro_batch_size": 3}, None), ("mixtral", {}, MUON, LORA)],
    "tp=2": [("llama", {}, {}, None), ("gemma2", {"sequence": True}, {}, LORA)],
    "pp=2": [
        ("llama", {"schedule": "zero-bubble"}, {"micro_batch_size": 2}, None),
        ("t5", {}, {}, None),
    ],
    "dp=2": [
        *(("llama", {"zero": zero}, {"micro_batch_size": zero + 1}, None) for zero in range(4)),
        ("mixtral", {"ep": 2, "zero": 3}, MUON, LORA),
    ],
    "cp=2": [("llama", {"zero": 3}, {}, None), ("mixtral", {"ep": 2}, MUON, LORA)],
    "tp=2,cp=2": [("gemma2", {"sequence": True, "zero": 3}, {"micro_batch_size": 2}, LORA)],
    "pp=2,dp=2": [("mixtral", {"schedule": "interleaved", "ep": 2, "zero": 2}, MUON, LORA)],
    "cp=4": [("gemma2", {}, {}, LORA), ("mixtral", {"ep": 4}, MUON, LORA)],
}


@pytest.mark.layouts(
    "tp=1", "tp=2", "pp=2", "dp=2", "pp=2,dp=2", *map(long, ["cp=2", "tp=2,cp=2", "cp=4"])
)
@pytest.mark.one_backend
def test_every_layout_samples_the_same_tokens_and_follows_one_curve(
    ranks, layout, source, alone, tmp_path
):
    reinforcing.write_task(tmp_path)
    for name, parallel, more, lora in VARIANTS[layout]:
        model, train = MODELS[name](source), EVERY_TERM | more
        if name == "mixtral":
            train["balance_loss"] = 0.1
        results = ranks.run(layout, reinforcing.ours, model, tmp_path, parallel, train, lora)
        figures, grads, weights = zip(*results, strict=True)
        train.pop("micro_batch_size", None)
        expected = alone(model, train, lora)
        assert reinforcing.scored(tmp_path) == expected[0], name  # and each was scored once
        assert all(each == figures[0] for each in figures)
        for ours, theirs in zip(figures[0], expected[1], strict=True):
            assert_close(ours, theirs)
        assert_close(merge([each[0] for each in grads]), expected[2][0])
        assert_close(merge(weights), expected[3])
