"""`parity` on MoE models."""

from pathlib import Path

import pytest

from polyshard.tools.parity.comparison import TIE, compare
from tests import oracle
from tests.helpers import long
from tests.tools.test_parity_tuning import DPO_MUON, compared, pairs  # noqa: F401
from tests.training.test_balancing import model_of

pytestmark = [pytest.mark.usefixtures("project"), pytest.mark.slow]

BIAS = "train.balance_bias_rate=0.02"


@pytest.mark.parametrize(
    "settings",
    [
        long([model_of("deepseek_v3"), BIAS, "train.optimizer=muon"]),
        long([model_of("ernie4_5_moe"), *DPO_MUON, "lora.targets=['gate', 'q_proj', 'down_proj']"]),
        long([model_of("granitemoe"), "lora.r=3"]),
        long([model_of("ernie4_5_moe"), BIAS]),
        long([model_of("mixtral")]),
    ],
    ids=["bias-muon", "lora-dpo-muon", "granite-lora", "ernie", "mixtral"],
)
def test_a_balanced_run_equals_transformers(settings):
    seen = compared([*settings, "train.balance_loss=0.3"], "transformers", "paddle:dp=2,ep=2")
    assert any(what == "gradient" and ".experts.down_proj" in name for what, name in seen)


@pytest.mark.long
def test_divided_tokens_and_a_split_backward_pass_equal_transformers():
    settings = [model_of("mixtral"), *DPO_MUON, "train.balance_loss=0.3"]
    seen = compared(settings, "transformers", "paddle:cp=2,ep=2,pp=2,schedule=zero-bubble")
    assert ("input gradient", "model.layers.1") in seen


def test_a_near_tie_is_named_and_not_the_layer_after_it():
    """Two experts have nearly the same row in the router, which bf16 makes the same."""
    model = oracle.make("mixtral")
    model.resize_token_embeddings(256, mean_resizing=False)
    for layer in model.model.layers:
        rows = layer.mlp.gate.weight.data
        rows[:] = rows[0].bfloat16().float()
        rows[1:] *= 1 + 1e-4
    model.save_pretrained("tied")
    settings = ['model={from="tied"}', "data.seq_len=32"]
    comparison = compare(Path("run.toml"), settings, ["torch", "torch:precision=bf16"], 1, 0.05)
    (first,) = comparison.firsts.values()
    assert (first.layer, first.what) == ("model.layers.0", TIE)
    assert "a near tie in its router" in comparison.verdict()
