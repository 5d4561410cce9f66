"""What is particular to Ministral 3, Muse Glimmer and the two GLMs."""

import json
import shutil

import numpy as np
import pytest

import polyshard
from polyshard.core.errors import InputError
from polyshard.models import SPECS
from polyshard_conformance.checks import assert_close
from tests import oracle, tuning
from tests.generation.test_scheduler import drawn
from tests.generation.test_steps import OPTIONS, assert_alike, uncaptured, with_plain_steps
from tests.helpers import read_spec, refusal
from tests.models.test_families import logits_of
from tests.weights.test_config_json import write
from tests.weights.test_expert_files import changed, load, ours, tensors
from tests.weights.test_exported_config import export_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MUSE = "muse_glimmer_text"


def spec_of(name, **fields):
    return SPECS[name].parse(oracle.MODELS[name][1] | fields)


@pytest.mark.parametrize("name", ["ministral3", MUSE])
@pytest.mark.one_backend
def test_captured_steps_give_the_plain_steps_tokens(mesh, saved, name):
    """Ministral's gain on the queries changes at every third position."""
    model, prompts = polyshard.load(saved(name), mesh), [np.arange(4, 25), np.array([5, 6])]
    expected = uncaptured(drawn, model, prompts, **OPTIONS, n=2)
    found, plain_steps = with_plain_steps(drawn, model, prompts, **OPTIONS, n=2)
    assert plain_steps == 1  # which checks the captured one
    assert_alike(found, expected)


@pytest.mark.parametrize("name", ["ministral3", "glm4_moe", "glm4_moe_lite"])
def test_transformers_loads_a_new_model_which_claims_no_further_layer(tmp_path, name):
    spec = spec_of(name, initializer_range=0.2)
    model = polyshard.build(spec, polyshard.init("torch", device="cpu"))
    polyshard.save(model, tmp_path / "saved")
    polyshard.export(tmp_path / "saved", tmp_path / "out")
    theirs = oracle.load(tmp_path / "out")
    assert_close(ours(model), logits_of(theirs))
    assert not getattr(theirs.config, "num_nextn_predict_layers", 0)
    assert not getattr(theirs.config, "num_mtp_layers", 0)


@pytest.mark.parametrize("fields", [{"llama_4_scaling_beta": 0.0}, {"rope_theta": 20.0}])
def test_an_export_has_ministrals_changed_rope(saved, tmp_path, fields):
    spec, config = export_of(saved("ministral3"), fields)
    folder = write(shutil.copytree(saved("ministral3"), tmp_path / "out"), config)
    assert read_spec(folder) == spec
    assert_close(ours(load(folder)), logits_of(oracle.load(folder)))


@pytest.mark.parametrize("key", ["llama_4_scaling_beta", "rope_theta"])
def test_ministrals_stored_rope_must_be_whole(saved, tmp_path, key):
    path = shutil.copytree(saved("ministral3"), tmp_path / "model") / "config.json"
    config = json.loads(path.read_text())
    del config["rope_parameters"][key]
    path.write_text(json.dumps(config))
    with pytest.raises(InputError, match=f"rope_parameters has no {key}"):
        read_spec(path.parent)


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("ministral3", {"rope_parameters": {"rope_type": "default"}}, "takes 'yarn'"),
        ("ministral3", {"llama_4_scaling_beta": 0.2}, "is both 0.2 and 0.4"),
        (MUSE, {"layer_rope_theta": [0, 50.0, 7.0]}, "layer_rope_theta has 7.0"),
        (MUSE, {"layer_rope_theta": [0, 50.0]}, "layer_rope_theta has 2 entries"),
        (MUSE, {"attention_bias": True}, "attention_bias is True, which is not supported"),
        ("glm4_moe", {"n_group": 2}, "n_group is 2"),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense"]}, "mlp_layer_types has 1 entries"),
        ("glm4_moe_lite", {"first_k_dense_replace": 0}, "unknown key 'first_k_dense_replace'"),
    ],
)
def test_fields_that_cannot_work_are_refused(name, fields, message):
    with pytest.raises(InputError, match=message):
        spec_of(name, **fields)


def test_gate_proj_names_both_of_muses_gates_as_in_peft(saved, tmp_path):
    theirs = tuning.save_adapter(saved(MUSE), tmp_path, target_modules=["gate_proj"])
    stored = load(tmp_path)
    assert_close(ours(stored), logits_of(theirs))
    new = polyshard.add_lora(load(saved(MUSE)), r=3, targets=["gate_proj"])
    assert new.state_dict().keys() == stored.state_dict().keys()


def test_muses_normed_embedding_takes_no_factors(saved, tmp_path):
    with pytest.raises(InputError, match="after its norm"):
        polyshard.add_lora(load(saved(MUSE)), targets=["embed_tokens"])
    tuning.save_adapter(saved(MUSE), tmp_path / "factors", target_modules=["embed_tokens"])
    with pytest.raises(InputError, match=r"model\.embed_tokens, which cannot be adapted"):
        load(tmp_path / "factors")
    rows = {"target_modules": ["q_proj"], "trainable_token_indices": [5]}
    tuning.save_adapter(saved(MUSE), tmp_path / "rows", **rows)
    with pytest.raises(InputError, match=r"trainable_token_indices for model\.embed_tokens"):
        load(tmp_path / "rows")


@pytest.mark.usefixtures("project")
def test_muse_without_its_wrapper_is_neither_exported_nor_compared(capsys):
    polyshard.save(polyshard.build(spec_of(MUSE), polyshard.init("torch", device="cpu")), "saved")
    message = "only inside a MuseGlimmerForConditionalGeneration"
    with pytest.raises(InputError, match=message):
        polyshard.export("saved", "out")
    words = f'model={{type="{MUSE}", num_hidden_layers=1}}', "--on=transformers", "--on=torch"
    assert message in refusal(capsys, "parity", "run.toml", *words)


@pytest.mark.parametrize("name", ["glm4_moe", "glm4_moe_lite"])
def test_an_export_carries_the_layer_that_predicts_a_second_token(saved, tmp_path, name):
    further = {"model.layers.2.eh_proj.weight": np.arange(3.0)}
    folder = changed(saved(name), tmp_path / "model", lambda held: held.update(further))
    write(
        folder, json.loads((folder / "config.json").read_text()) | {"num_nextn_predict_layers": 1}
    )
    polyshard.save(load(folder), tmp_path / "saved")
    polyshard.export(tmp_path / "saved", out := tmp_path / "out")
    np.testing.assert_equal(tensors(out), tensors(folder))
    assert json.loads((out / "config.json").read_text())["num_nextn_predict_layers"] == 1
