"""The families with parts of their own, such as recurrences or sinks, in each job beyond a step."""

import json
from pathlib import Path

import pytest

import polyshard
from polyshard.models import SPECS
from polyshard.tools.parity.comparison import compare
from polyshard_conformance.checks import assert_close
from tests import oracle, tuning
from tests.helpers import cli_here, long, merge
from tests.objectives import reinforcing
from tests.objectives.test_grpo import GAP, LORA, from_scratch
from tests.training.test_tuning import DPO, MUON

KINDS = """qwen3_5_text qwen3_5_moe_text qwen3_next gemma4_text gpt_oss nemotron_h glm4_moe
    glm4_moe_lite ministral3 muse_glimmer_text""".split()  # noqa: SIM905
NAMES = [name for name, (kind, _) in oracle.MODELS.items() if kind in KINDS]
OPTIONS = {
    "tp=2": {"sequence": True},
    "pp=2": {"schedule": "zero-bubble"},
    "dp=2": {"zero": 3},
    "cp=2": {"zero": 1},
}


def options_of(name, layout):
    has_replicas = layout in ("dp=2", "cp=2")
    return OPTIONS[layout] | ({"ep": 2} if has_replicas and name in oracle.MIXTURES else {})


@pytest.mark.layouts(*OPTIONS)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sampled
def test_grpo_trains_on_what_it_has_sampled(ranks, layout, name, tmp_path):
    """Decoding from forked states agrees with the pass in which a group shares its prompt."""
    reinforcing.write_task(tmp_path)
    model = from_scratch(name, initializer_range=0.1)
    train = {"steps": 2, "lr": 1e-3, "kl_coef": 0.1, "recompute": True}
    alone = polyshard.init("torch", device="cpu")
    expected, _, weights = reinforcing.ours(alone, model, tmp_path, {}, train, LORA)
    completions = reinforcing.scored(tmp_path)

    options = options_of(name, layout)
    results = ranks.run(layout, reinforcing.ours, model, tmp_path, options, train, LORA)
    assert reinforcing.scored(tmp_path) == completions
    for ours, theirs in zip(results[0][0], expected, strict=True):
        assert ours[GAP + "max"] < 1e-5
        assert_close(ours, theirs)
    assert_close(merge(rank[2] for rank in results), merge([weights]))


@pytest.mark.layouts(*OPTIONS)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sampled
def test_dpo_with_muon_equals_transformers(ranks, layout, saved, name):
    # Muon magnifies the first step's rounding. At 1e-3, the second gradient norm of transformers'
    # own Qwen3-Next in fp32 is 1.2e-5 from fp64.
    train = DPO | MUON | {"eps": 1e-4, "lr": 3e-4}
    options = options_of(name, layout)
    results = ranks.run(layout, tuning.ours, saved(name), options, None, train, 2)
    tuning.assert_same_run(results, *tuning.theirs(saved(name), train, 2))


@pytest.mark.slow
@pytest.mark.usefixtures("project")
@pytest.mark.parametrize(
    "name",  # Muse Glimmer is compared inside its wrapper, with the other multimodal models
    [x if x == "qwen3_next" else long(x) for x in NAMES if x != "muse_glimmer_text"],
)
def test_parity_on_transformers(saved, name):
    import torch

    model = oracle.load(saved(name), "float32")
    torch.manual_seed(0)
    model.resize_token_embeddings(257, mean_resizing=False)
    model.save_pretrained("source")
    # Adam moves a weight by up to lr / eps times the rounding in its gradient.
    settings = ['model={from="source"}', "data.seq_len=32", "train.lr=1e-3", "train.eps=1e-3"]
    comparison = compare(Path("run.toml"), settings, ["transformers", "paddle:tp=2"], 2, 1e-4)
    assert not comparison.firsts, comparison.verdict()


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize("kind", KINDS)
def test_the_planner_takes_each_at_its_full_width(capsys, kind):
    is_listed = "layers_block_type" in SPECS[kind].model_fields
    depth = 'hybrid_override_pattern="ME*-"' if is_listed else "num_hidden_layers=6"
    model = f'model={{type="{kind}", {depth}}}'
    cli_here("plan", "run.toml", model, "--devices=2", "--memory=900GiB", "--json")
    layouts = json.loads(capsys.readouterr().out)["layouts"]
    assert {(each["tp"], each["pp"]) for each in layouts} == {(1, 1), (2, 1), (1, 2)}
