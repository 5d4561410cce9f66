"""LoRA on a classifier, whose head trains and is stored with the factors."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import polyshard
from polyshard.core.errors import InputError
from polyshard.lora.adapter import adapter_of
from polyshard.lora.config import LoraConfig
from polyshard.weights.loading import open_store
from polyshard_conformance.checks import assert_close
from tests import chats, runs, tuning
from tests.weights.classifiers import (
    NAMES,
    PAD,
    change,
    exactly,
    load,
    logits_of,
    read,
    save_classifier,
    tensors_in,
    their_logits,
    theirs,
)

pytestmark = [pytest.mark.usefixtures("project"), pytest.mark.filterwarnings("ignore::UserWarning")]


def with_peft(model, **keys):
    import peft

    config = peft.LoraConfig(
        **{"task_type": "SEQ_CLS", "r": 2, "target_modules": "all-linear"} | keys
    )
    return peft.get_peft_model(model, config)


def save_adapter(model, folder="adapter", **keys):
    import torch

    model = with_peft(model, **keys)
    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()


def auto_peft(folder):
    from peft import AutoPeftModelForSequenceClassification

    keys = read(folder, "classifier.json") | {"experts_implementation": "eager"}
    keys["id2label"] = {int(number): name for number, name in keys["id2label"].items()}
    return AutoPeftModelForSequenceClassification.from_pretrained(folder, **keys)


def assert_exported_rightly(source, expected):
    polyshard.export(source, "merged")
    assert_close(their_logits(exactly("merged")), expected)
    polyshard.export(source, "alone", adapter=True)
    assert_close(their_logits(auto_peft("alone")), expected)
    assert_close(logits_of(load("alone")), expected)
    assert open_store("alone").spec() == open_store(source).spec()


def adapted(mesh, source, folder):
    """Return the logits of a changed adapter, and of its checkpoint. Replicas use ZeRO-3."""
    if mesh.layout.dp > 1:
        mesh = replace(mesh, layout=replace(mesh.layout, zero=3))
    model = polyshard.load(source, mesh, num_labels=3, seed=1)
    polyshard.add_lora(model, r=2)
    for parameter in model.weights():
        if parameter.trainable:
            parameter.fill(
                lambda piece: np.sin(np.indices(piece.shape).sum(0) ** 2)[piece.index] / 5
            )
    polyshard.save(model, folder)
    return logits_of(model), logits_of(polyshard.load(folder, mesh))


@pytest.mark.sampled
@pytest.mark.parametrize("layout", ["tp=1", "tp=2,pp=2", "dp=2,pp=2"])
@pytest.mark.parametrize("is_classifier", [False, True])
def test_the_head_trains_and_is_saved_with_the_factors(
    ranks, saved, project, is_classifier, layout
):
    base = saved("llama-odd")
    if is_classifier:
        save_classifier(saved("gpt2"), base := project / "classifier", **NAMES)
    (expected, reopened), *_ = ranks.run(layout, adapted, base, project / "saved")
    assert_close(reopened, expected)
    model = with_peft(theirs(base, num_labels=3))
    trained = {tuning.our_name(name) for name, p in model.named_parameters() if p.requires_grad}
    assert open_store("saved").headers.keys() == trained
    assert_close(logits_of(load("saved")), expected)
    assert_exported_rightly("saved", expected)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("llama-odd", {}),
        ("qwen2", {"target_modules": ["embed_tokens", "q_proj", "score"]}),
        ("smollm3", {"modules_to_save": ["embed_tokens", "norm"], "ensure_weight_tying": True}),
        ("qwen3_moe", {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}),
    ],
)
def test_pefts_classifier_on_a_language_model_loads(saved, name, keys):
    expected = their_logits(save_adapter(theirs(saved(name), num_labels=3), **keys))
    assert_close(logits_of(load("adapter")), expected)
    assert_exported_rightly("adapter", expected)


def test_pefts_head_replaces_that_of_its_base(saved):
    save_classifier(saved("gpt2"), **NAMES)
    save_adapter(theirs("classifier"), "same")
    assert load("same").spec.id2label == ["no", "maybe", "yes"]
    model = save_adapter(theirs("classifier", num_labels=1, ignore_mismatched_sizes=True))
    change("adapter", "adapter_config.json", modules_to_save=None)  # as older releases wrote it
    ours = load("adapter")
    assert_close(logits_of(ours), their_logits(model))
    assert adapter_of(ours).owns("score.weight")
    assert_exported_rightly("adapter", their_logits(model))


def test_an_adapter_keeps_the_labels_and_the_pad_id_that_its_base_lacks(saved):
    model = save_adapter(theirs(saved("llama"), pad_token_id=PAD, **NAMES))
    Path("adapter/classifier.json").write_text(json.dumps(NAMES | {"pad_token_id": PAD}))
    polyshard.save(load("adapter"), "saved")
    assert_exported_rightly("saved", their_logits(model))
    assert auto_peft("alone").config.id2label == NAMES["id2label"]
    assert read("merged")["pad_token_id"] == PAD
    assert "base_model.model.score.weight" in tensors_in("alone")


def test_a_reward_models_run_reopens_over_its_language_model(tuning_project):
    import transformers

    reward = "train.objective=reward", "data.path=pairs.jsonl", "lora.r=2", "lora.dropout=0.1"
    losses = runs.train(*reward, "out=whole")
    runs.train(*reward, "train.stop_after=2")
    assert runs.train(*reward) == losses
    model = load("run")
    first = load("base", num_labels=1).score.weight
    assert not np.array_equal(model.score.weight.detach(), first.detach())
    assert model.spec.pad_token_id == chats.END

    polyshard.export("run", "merged")
    polyshard.export("run", "alone", adapter=True)
    for folder, exported in (("merged", exactly("merged")), ("alone", auto_peft("alone"))):
        assert_close(their_logits(exported, padding=chats.END), logits_of(model))
        assert transformers.AutoTokenizer.from_pretrained(folder).pad_token_id == chats.END
    again = reward[:2]
    assert_close(
        runs.train(*again, "model.from=alone", "out=a"),
        runs.train(*again, "model.from=run", "out=b"),
    )
    shutil.rmtree("base")
    shutil.rmtree("alone")
    assert_close(logits_of(load("a")), logits_of(load("b")))


def test_the_keys_that_made_an_adapter_also_continue_it(saved):
    spec = open_store(saved("llama")).spec({"num_labels": 2})
    config = LoraConfig(also_train=["norm"], targets="all-linear")
    adapter = config.resolve(spec)
    assert config.continuing(adapter, spec, "run") == adapter


def test_a_language_models_adapter_is_merged_before_it_gets_a_head(saved):
    tuning.save_adapter(saved("llama"), "adapter")
    with pytest.raises(InputError, match="merge it with `polyshard export adapter DIR`"):
        load("adapter", num_labels=2)
    polyshard.export("adapter", "merged")
    assert load("merged", num_labels=2).spec.num_labels == 2


def test_over_a_base_without_a_pad_id_an_adapter_pads_as_its_tokenizer_does():
    chats.write_model()
    save_adapter(theirs("base", num_labels=1))
    chats.write_tokenizer("adapter", pad_token="<|open|>")
    assert open_store("base").spec().pad_token_id is None
    assert (
        open_store("adapter").spec().pad_token_id
        == polyshard.load_tokenizer("adapter").pad_token
        > 0
    )
