"""QLoRA equals PEFT on bitsandbytes under every layout, with sizes at which shards cut blocks."""

import functools

import pytest

from tests import four_bits, tuning

BASES = ["llama-odd", "llama-one-kv", "gpt2-odd", "t5-odd"]
LAYOUTS = {
    "tp=1": {},
    "tp=2": {"sequence": True},
    "pp=2": {"schedule": "zero-bubble"},
    "dp=2": {"zero": 3},
    "tp=2,dp=2": {"zero": 3},
}


@pytest.fixture(scope="module")
def reference(saved, tmp_path_factory):
    """From a base's name to a PEFT folder, and to the oracle's run from it."""

    @functools.cache
    def run(name):
        folder = tmp_path_factory.mktemp("adapter")
        fields = {"target_modules": "all-linear", "fan_in_fan_out": name.startswith("gpt2")}
        tuning.save_adapter(saved(name), folder, **fields)
        return folder, tuning.theirs(folder, model=four_bits.with_adapter(folder))

    return run


@pytest.mark.layouts(*LAYOUTS)
@pytest.mark.parametrize("name", BASES)
@pytest.mark.sampled
def test_training_equals_peft_on_bitsandbytes(ranks, layout, reference, name):
    folder, expected = reference(name)
    results = ranks.run(layout, tuning.ours, folder, LAYOUTS[layout], four_bits.NF4)
    tuning.assert_same_run(results, *expected)
