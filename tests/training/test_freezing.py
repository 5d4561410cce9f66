"""`train.freeze`. Layouts are crossed with it in test_scaling, and the planner counts it."""

import json
from pathlib import Path

import pytest

import polyshard
from polyshard.core.pipeline.placement import Placement
from polyshard.models.freezing import find_frozen
from polyshard.training.config import RunConfig
from polyshard.training.run import Run
from polyshard.weights.checkpoints.reading import Checkpoint
from polyshard_conformance.checks import assert_close
from tests import oracle, runs
from tests.helpers import cli_here, merge, one_backend, refusal, shards
from tests.models.test_parity import CONFIG, STEPS, samples
from tests.training import test_scaling
from tests.training.test_scaling import SPECS, trainer_of

CASES = {  # the patterns, and the same as a regular expression
    "gpt2": (["lm_head", "*.wpe", "transformer.h.0.*", "*.ln_2.weight"], r"wte|wpe|h\.0|ln_2\.w"),
    "llama-odd": (
        ["*.0.*.[qkv]_proj", "*.1.*.qkv_proj", "model.layers.2", "*_proj.bias"],
        r"[qkv]_proj|\.2\.|bias",
    ),
}


def _train(mesh, source, freeze, zero):
    train = CONFIG.model_dump() | {"freeze": freeze}
    parallel = mesh.layout.degrees | {"zero": zero}
    sections = {"model": {"from": str(source)}, "parallel": parallel, "train": train}
    config = RunConfig.parse(sections | {"out": "-", "data": {"path": "-"}})
    trainer = Run.without_data(config).trainer(mesh)
    metrics = [trainer.take_step(number, samples(step)) for number, step in enumerate(STEPS, 1)]
    return [(m.loss, m.grad_norm) for m in metrics], shards(trainer.masters.weights)


@pytest.mark.layouts("tp=1", one_backend("tp=2"), one_backend("pp=2,dp=2"))
@pytest.mark.parametrize("name", CASES)
def test_the_rest_train_as_in_transformers(ranks, layout, saved, name):
    freeze, expression = CASES[name]
    expected = oracle.train(saved(name), STEPS, CONFIG, expression)
    zero = 3 if "dp" in layout else 0
    metrics, weights = zip(*ranks.run(layout, _train, saved(name), freeze, zero), strict=True)
    assert_close(metrics[0], list(zip(expected["losses"], expected["norms"], strict=True)))
    assert_close(merge(weights), expected["weights"])


def _held(mesh, zero):
    precision = "bf16" if mesh.backend.name == "torch" else "fp32"
    settings = {"zero": zero, "precision": precision, "freeze": "early", **mesh.layout.degrees}
    trainer, ops = trainer_of(mesh, "gpt2", **settings), mesh.backend
    trainer.forward_backward(1, test_scaling.samples("gpt2", 1))
    masters = trainer.masters
    frozen = [p for p in masters.parameters.values() if not p.trainable]
    for p in frozen:
        kept = masters.by_name[p.name].tensor
        assert (ops.grad(p.tensor), masters.state[p.name]) == (None, {})
        assert kept.dtype == p.tensor.dtype
        assert kept is p.tensor if zero < 3 else kept.shape[0] == -(-p.shape[0] // 2)
    return len(frozen), len(trainer.grads)


@pytest.mark.layouts("pp=2,dp=2")
@pytest.mark.parametrize("zero", range(4))
def test_a_frozen_weight_is_held_once_and_a_stage_may_train_nothing(ranks, layout, zero):
    # Three of five layers and both embeddings, then one layer and the tied head.
    assert ranks.run(layout, _held, zero) == [(38, 0), (38, 0), (13, 14), (13, 14)]


@pytest.mark.usefixtures("project")
def test_a_run_saves_no_state_for_them_and_resumes(backend, capsys):
    common = f"backend={backend}", 'train.freeze=["transformer.h.0", "*.wpe"]'
    runs.train(*common, "train.stop_after=3")
    assert "of them frozen" in capsys.readouterr().err
    early = runs.stored("run")
    assert runs.train(*common) == runs.train(*common, "out=unbroken")
    assert "resuming after step 3" in capsys.readouterr().err
    for key, values in runs.stored("run").items():
        is_frozen = "h.0." in key or "wpe" in key
        assert (values == early[key]).all() == is_frozen, key
        assert key.startswith("weight:") or not is_frozen
    with pytest.raises(ValueError, match=r"no optimizer state 'mean' for transformer\.wpe"):
        Checkpoint(Path("run/checkpoints/step-00000008")).read("transformer.wpe.weight", (), "mean")
    message = refusal(capsys, "train", "run.toml", "train.freeze=[]")
    assert "train.freeze was ['*.wpe', 'transformer.h.0']" in message


@pytest.mark.usefixtures("project")
def test_the_planner_counts_less(capsys):
    def memory(*settings):
        cli_here("plan", "run.toml", "--devices=1", "--memory=1GB", "--json", *settings)
        return json.loads(capsys.readouterr().out)["layouts"][0]["memory"]

    whole, part = memory(), memory('train.freeze=["*.wte", "*.wpe", "*.h.0"]')
    trained = 4 * (12 * 16**2 + 13 * 16 + 2 * 16)  # a layer and the last norm
    assert (part["weights"], part["gradients"]) == (whole["weights"], trained)
    assert part["optimizer"] == 2 * trained
    assert part["activations"] < whole["activations"]


def test_frozen_layers_count_for_less_work():
    def work(*patterns):
        frozen = find_frozen(SPECS["gpt2"], patterns)
        placement = Placement(blocks := SPECS["gpt2"].blocks(), 1, frozen=frozen)
        return [placement.work([b]) / b.cost for b in blocks if b.is_layer], placement.recomputed(
            True
        )

    assert work()[0] == [1] * 5
    shares, recomputed = work("*.wte", "*.wpe", "*.h.[02]")
    assert (shares, len(recomputed)) == ([1 / 3, 1, 2 / 3, 1, 1], 4)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("model.layer.0", "matches no weight of this llama; did you mean 'model.layers.0'"),
        ("mlp", r"did you mean '\*.mlp'"),
        ("*.q_proj", "q_proj.weight and not .*k_proj.weight, which are fused"),
        ("*", "nothing would train"),
    ],
)
def test_a_pattern_that_cannot_act_is_refused(pattern, message):
    with pytest.raises(ValueError, match=message):
        find_frozen(SPECS["llama"], [pattern])


def test_a_path_is_matched_in_whole_words():
    frozen = find_frozen(polyshard.GPT2Spec(), ["transformer.h.1"])
    assert {name.split(".")[2] for name in frozen.parameters} == {"1"}
    assert frozen.blocks == {"transformer.h.1", "transformer.drop"}
