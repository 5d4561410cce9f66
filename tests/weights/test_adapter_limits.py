"""Limits on an adapter's patterns, and work that grows only as fast as the adapter does."""

import cProfile
import pstats
from concurrent.futures import ThreadPoolExecutor

import pytest

import polyshard
from polyshard.core.errors import InputError
from polyshard.lora import patterns
from polyshard.lora.adapter import adapter_of
from polyshard.models.freezing import find_frozen
from polyshard.weights.loading import open_store
from tests import oracle, tuning
from tests.helpers import read_spec
from tests.weights.test_peft_folders import change_config, config_of, load

pytestmark = pytest.mark.usefixtures("project")

ENDLESS = "(.|.)*[xy]"


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr(patterns, "_SECONDS", 0.3)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"target_modules": ENDLESS}, "target_modules .* longer than the limit"),
        ({"exclude_modules": ENDLESS}, "exclude_modules .* longer than the limit"),
        ({"rank_pattern": {ENDLESS: 2}}, "rank_pattern .* longer than the limit"),
        ({"alpha_pattern": {ENDLESS: 2}}, "alpha_pattern .* longer than the limit"),
        ({"layers_to_transform": 0, "layers_pattern": ENDLESS}, "layers_pattern .* the limit"),
        ({"rank_pattern": {f"x{i}*": 2 for i in range(5000)}}, "rank_pattern .* the limit"),
        ({"target_modules": "((a{999}){999}){999}"}, "counted repeats"),
        ({"target_modules": "a|" * 10**5}, "30,000 characters"),
        ({"target_modules": "(" * 5000 + ")" * 5000}, "no regular expression"),
        ({"target_modules": "(.*.*)*x"}, "disagree on whether .* target_modules"),
        ({"target_modules": "(?R)"}, "a kind of group that is not supported"),
        ({"r": 10**9}, "r is 1000000000; it should be less than or equal to 16384"),
        ({"rank_pattern": {"q_proj": 10**9}}, "less than or equal to 16384"),
    ],
)
def test_a_config_past_a_limit_is_refused_in_any_thread(saved, keys, message):
    tuning.save_adapter(saved("llama"), "adapter")
    change_config(**keys)
    with ThreadPoolExecutor(1) as pool, pytest.raises(InputError, match=message):
        pool.submit(lambda: open_store("adapter").spec()).result()


def test_a_runs_own_patterns_have_limits_too(saved):
    model, spec = load(saved("llama")), read_spec(saved("llama"))
    for keys, message in ({"targets": ENDLESS}, "longer than the limit"), ({"r": 10**9}, "16384"):
        with pytest.raises(InputError, match=message):
            polyshard.add_lora(model, **keys)
    for freeze in (["*a" * 1000], [f"*{i}" for i in range(2000)]):
        with pytest.raises(InputError, match=r"train.freeze .* the limit of"):
            find_frozen(spec, freeze)


def calls_for(layers):
    """Count the calls that loading and both exports make, with a rank's pattern for each module."""
    spec = polyshard.LlamaSpec(**oracle.MODELS["llama"][1] | {"num_hidden_layers": layers})
    polyshard.save(polyshard.build(spec, polyshard.init("torch")), f"new-{layers}")
    polyshard.export(f"new-{layers}", base := f"base-{layers}")
    model = polyshard.add_lora(load(base), r=2, also_train=["norm"])
    polyshard.save(model, f"saved-{layers}")
    polyshard.export(f"saved-{layers}", folder := f"adapter-{layers}", adapter=True)
    targets = list(adapter_of(model).ranks)
    change_config(folder, r=7, rank_pattern=dict.fromkeys(targets, 2), target_modules=targets)
    with cProfile.Profile() as profile:
        load(folder)
        polyshard.export(folder, f"merged-{layers}")
        polyshard.export(folder, f"again-{layers}", adapter=True)
    assert config_of(f"again-{layers}")["r"] == 2
    return pstats.Stats(profile).total_calls


def test_work_grows_with_the_number_of_layers_and_no_faster():
    assert calls_for(16) < 4.2 * calls_for(4)
