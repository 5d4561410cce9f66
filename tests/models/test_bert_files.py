"""The example plugin's BERT as transformers and PEFT store it, with either of its heads."""

import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import polyshard
from polyshard.core.errors import InputError
from polyshard.weights.loading import open_store
from polyshard_conformance.checks import assert_close
from tests.helpers import long, merge, shards
from tests.weights.classifiers import IDS, MASK, exactly, load, read, tensors_in, theirs
from tests.weights.test_classifier_adapters import auto_peft, save_adapter

pytestmark = [
    pytest.mark.usefixtures("project", "bert"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]

PLUGIN = Path(__file__).parents[2] / "examples" / "bert_plugin"
TYPES = (np.arange(IDS.shape[1]) > 2) * MASK
SIZES = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 16}


@contextmanager
def installed():
    """Let this process find the plugin by its entry point."""
    with tempfile.TemporaryDirectory() as site:
        (info := Path(site, "polyshard_bert-1.dist-info")).mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: polyshard-bert\nVersion: 1\n")
        (info / "entry_points.txt").write_text("[polyshard]\nbert = polyshard_bert\n")
        sys.path += [site, str(PLUGIN)]
        try:
            yield
        finally:
            sys.path.remove(site)
            sys.path.remove(str(PLUGIN))


@pytest.fixture
def bert():
    with installed():
        yield


def save_bert(kind, folder="model", **fields):
    import torch
    import transformers

    torch.manual_seed(0)
    model = getattr(transformers, kind)(transformers.BertConfig(**SIZES | fields))
    for name, parameter in model.named_parameters():
        parameter.data.normal_(float("LayerNorm.weight" in name), 0.2)
    model.save_pretrained(folder)


def masked_lm(source, is_exact=False):
    from transformers import AutoModelForMaskedLM

    model, report = AutoModelForMaskedLM.from_pretrained(source, output_loading_info=True)
    assert not report["missing_keys"]
    assert not (is_exact and report["unexpected_keys"])
    return model.eval()


def logits_of(model, ids=IDS):
    """Return the logits of our model or of transformers', without those of padding."""
    import torch

    tensor = model.ops.tensor if hasattr(model, "ops") else torch.tensor
    inputs = {"input_ids": ids, "attention_mask": MASK, "token_type_ids": TYPES}
    logits = model(**{key: tensor(x) for key, x in inputs.items()}).logits
    logits = logits.detach().numpy()
    return logits[MASK == 1] if logits.ndim == 3 else logits


def change_what_trains(model):
    rng = np.random.default_rng(0)
    for parameter in (p for p in model.weights() if p.trainable):
        parameter.fill(lambda piece: rng.normal(0, 0.2, piece.shape)[piece.index])


def with_older_names(folder="model"):
    tensors = {
        key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): values
        for key, values in tensors_in(folder).items()
    }
    save_file(tensors, f"{folder}/model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("kind", ["BertForMaskedLM", "BertForPreTraining"])
def test_a_masked_language_model_is_exported_under_its_sources_names(kind, is_tied):
    save_bert(kind, tie_word_embeddings=is_tied)
    if kind == "BertForPreTraining":
        with_older_names()
    model = load("model")
    assert_close(logits_of(model), logits_of(masked_lm("model")))
    change_what_trains(model)
    polyshard.save(model, "saved")
    polyshard.export("saved", "out")
    assert tensors_in("out").keys() == tensors_in("model").keys()
    assert read("out")["architectures"] == [kind]
    assert_close(logits_of(masked_lm("out")), logits_of(model))


def test_a_stored_classifier_is_exported_with_the_pooler_that_it_has_trained():
    save_bert("BertForSequenceClassification", num_labels=3)
    model = load("model")
    assert_close(logits_of(model), logits_of(theirs("model")))
    change_what_trains(model)
    polyshard.save(model, "saved")
    polyshard.export("saved", "out")
    assert_close(logits_of(exactly("out")), logits_of(model))


@pytest.mark.parametrize("kind", ["BertForMaskedLM", "BertForPreTraining", "BertModel"])
def test_a_new_classifier_takes_the_pooler_if_the_files_have_one(kind):
    save_bert(kind)
    with_older_names()
    model = load("model", num_labels=3)
    stored = [x for key, x in tensors_in("model").items() if key.endswith("pooler.dense.weight")]
    pooler = merge([shards(model.declared())])["bert.pooler.dense.weight"]
    assert np.array_equal(pooler, stored[0]) if stored else 0.01 < pooler.std() < 0.03
    polyshard.save(model, "saved")
    polyshard.export("saved", "out")
    assert read("out")["architectures"] == ["BertForSequenceClassification"]
    assert_close(logits_of(exactly("out")), logits_of(model))


@pytest.mark.parametrize(
    ("kind", "lacked"), [("BertForMaskedLM", ["bert.pooler.dense"]), ("BertForPreTraining", [])]
)
def test_an_adapter_holds_all_that_its_base_lacks(kind, lacked):
    save_bert(kind)
    model = polyshard.add_lora(load("model", num_labels=3), r=2)
    change_what_trains(model)
    expected = logits_of(model)
    polyshard.save(model, "saved")
    whole = {name.rpartition(".")[0] for name in open_store("saved").headers if "lora_" not in name}
    assert whole == {"classifier", *lacked}
    polyshard.export("saved", "merged")
    polyshard.export("saved", "alone", adapter=True)
    for each in (load("saved"), load("alone"), exactly("merged"), auto_peft("alone")):
        assert_close(logits_of(each), expected)


def test_pefts_classifier_loads():
    save_bert("BertForPreTraining")
    expected = logits_of(save_adapter(theirs("model", num_labels=3)))
    assert_close(logits_of(load("adapter")), expected)


def test_an_adapter_that_unties_the_masked_language_head_is_exported():
    import peft

    save_bert("BertForMaskedLM")
    model = polyshard.add_lora(load("model"), targets=["query", "word_embeddings"])
    change_what_trains(model)
    polyshard.save(model, "saved")
    polyshard.export("saved", "merged")
    polyshard.export("saved", "alone", adapter=True)
    in_peft = peft.PeftModel.from_pretrained(masked_lm("model"), "alone")
    for each in (masked_lm("merged", is_exact=True), load("merged"), load("alone"), in_peft):
        assert_close(logits_of(each), logits_of(model))


@pytest.mark.parametrize("kind", ["BertForTokenClassification", "BertForQuestionAnswering"])
def test_another_head_is_refused_by_name(kind):
    save_bert(kind)
    with pytest.raises(InputError, match=f"is a {kind}, and that head is not supported"):
        load("model")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "reader"),
    [
        ("google-bert/bert-base-uncased", masked_lm),
        long("cross-encoder/ms-marco-MiniLM-L6-v2", theirs),
    ],
)
@pytest.mark.one_backend
def test_a_published_model_gives_transformers_logits(ranks, name, reader):
    ids = IDS * 401
    expected = logits_of(reader(name).double(), ids)
    (found,) = ranks.run("tp=1", lambda mesh: logits_of(polyshard.load(name, mesh), ids))
    assert np.abs(found - expected).max() < 1e-5 * np.abs(expected).max()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [long("google-bert/bert-base-uncased"), long("sentence-transformers/all-MiniLM-L6-v2")]
)
def test_a_published_model_starts_a_classifier(name):
    import torch

    model, expected = load(name, num_labels=2), theirs(name)
    head = torch.tensor(model.ops.numpy(model.classifier.weight))
    expected.classifier.weight.data, expected.classifier.bias.data = head, torch.zeros(2)
    assert_close(logits_of(model), logits_of(expected))
    polyshard.save(model, "saved", polyshard.load_tokenizer(name))
    polyshard.export("saved", "out")
    assert_close(logits_of(exactly("out")), logits_of(model))
