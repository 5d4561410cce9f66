"""Stored classifiers: loading them, starting one from a language model, and exporting it."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import polyshard
from polyshard.core.errors import InputError
from polyshard.training.run import Run
from polyshard.weights.loading import open_store
from polyshard.weights.sources.store import Weights
from polyshard_conformance.checks import assert_close
from tests import chats, oracle, tuning
from tests.helpers import merge, names_in, read_spec, shards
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

WITHOUT_CLASS = ["granite", "granitemoe", "ernie4_5", "ernie4_5_moe"]
WITHOUT_CLASS += ["glm4_moe", "glm4_moe_lite", "muse_glimmer_text"]
WITHOUT_CLASS += ["qwen3_5_moe_text", "gemma4_text", "gemma4-moe", "nemotron_h"]
EVERY = ["gpt2", "llama-odd", *oracle.FAMILIES, *oracle.MIXTURES]


@pytest.mark.parametrize("name", [name for name in EVERY if name not in WITHOUT_CLASS])
def test_a_stored_classifier_gives_transformers_logits_and_is_exported_as_it_was(saved, name):
    expected = their_logits(save_classifier(saved(name), **NAMES))
    assert_close(logits_of(load("classifier")), expected)
    polyshard.export("classifier", "out")
    assert read("classifier").items() <= read("out").items()
    np.testing.assert_equal(tensors_in("out"), tensors_in("classifier"))

    spec = read_spec("classifier")
    assert spec.huggingface_config()["architectures"] == read("classifier")["architectures"]


@pytest.mark.parametrize("name", WITHOUT_CLASS)
def test_a_classifier_that_transformers_lacks_is_saved_but_not_exported(saved, name):
    import transformers

    kinds = transformers.models.auto.modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    kind, _ = oracle.MODELS[name]
    assert kind not in kinds
    polyshard.save(load(saved(name), num_labels=3), "saved")
    head = Weights(open_store("saved"), read_spec("saved")).whole("score.weight")
    body = oracle.load(saved(name)).model
    ids = np.array([[5, 9, 4]])
    hidden = oracle.call(body, input_ids=ids).last_hidden_state[:, -1].detach().numpy()
    assert_close(oracle.call(load("saved"), input_ids=ids).logits.detach().numpy(), hidden @ head.T)
    with pytest.raises(InputError, match=f"transformers has no {kind} model with this head"):
        polyshard.export("saved", "out")


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"num_labels": 3},
        {"_num_labels": 3, "label2id": {"a": 0}},
        {"id2label": {"1": "b", "0": "a", "2": "b"}, "problem_type": "multi_label_classification"},
        {"id2label": {"0": "a", "1": "b"}, "num_labels": 3},
        {"id2label": {"0": "LABEL_0"}, "problem_type": "regression"},
    ],
)
def test_labels_are_read_as_transformers_reads_them(saved, keys):
    import transformers

    shutil.copytree(saved("llama"), "model")
    change("model", **keys)
    assert read_spec("model") == read_spec(saved("llama"))  # which is still a language model
    change("model", architectures=["LlamaForSequenceClassification"])
    spec, expected = read_spec("model"), transformers.AutoConfig.from_pretrained("model")
    assert (spec.num_labels, spec.problem_type) == (expected.num_labels, expected.problem_type)
    names = spec.huggingface_config()["id2label"]
    assert {int(key): name for key, name in names.items()} == expected.id2label


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("llama", {"architectures": ["LlamaForTokenClassification"]}, "is a LlamaForTokenClass"),
        ("gpt2", {"architectures": ["GPT2ForQuestionAnswering"]}, "is a GPT2ForQuestionAnswering"),
        ("t5", {"architectures": ["T5ForSequenceClassification"]}, "is a T5ForSequenceClass"),
        ("gpt2", {}, "has no tensor score.weight"),
        ("gpt2", {"id2label": {"1": "a", "2": "b"}}, "does not number its labels from 0"),
        ("gpt2", {"id2label": ["a", "b"]}, "does not number its labels from 0"),
        ("gpt2", {"num_labels": 10**9}, "the limit is"),
        ("gpt2", {"num_labels": "2"}, "num_labels is '2'"),
    ],
)
def test_a_head_that_is_not_there_or_not_supported_is_refused(saved, name, keys, message):
    shutil.copytree(saved(name), "model")
    change("model", **{"architectures": ["GPT2ForSequenceClassification"]} | keys)
    with pytest.raises(InputError, match=message):
        load("model")


def test_a_stored_head_is_kept_and_is_never_replaced_silently(saved):
    expected = their_logits(save_classifier(saved("llama"), **NAMES))
    model = load("classifier", num_labels=3, seed=5)
    assert_close(logits_of(model), expected)
    assert model.spec.id2label == ["no", "maybe", "yes"]
    with pytest.raises(InputError, match="num_labels is 3, not 2; leave num_labels out"):
        load("classifier", num_labels=2)
    with pytest.raises(InputError, match="num_labels is 3, not None"):
        Weights(open_store("classifier"), read_spec(saved("llama")))

    change("classifier", architectures=["LlamaForCausalLM"], tie_word_embeddings=True)
    with pytest.raises(InputError, match=r"has a tensor score\.weight"):
        load("classifier")
    assert_close(logits_of(load("classifier", num_labels=3)), expected)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("t5", {"num_labels": 2}, "num_labels"),
        ("gpt2", {"num_labels": 0}, "num_labels is 0"),
        ("gpt2", {"num_labels": 2, "seed": 0.5}, "seed is 0.5"),
    ],
)
def test_load_refuses_a_head_that_it_cannot_make(saved, name, options, message):
    with pytest.raises(InputError, match=message):
        load(saved(name), **options)


def test_the_seed_of_a_loaded_model_decides_its_dropout(saved):
    same, again, other = (load(saved("gpt2-dropout"), seed=x).train() for x in (1, 1, 2))
    expected = logits_of(same)
    np.testing.assert_equal(logits_of(again), expected)
    assert not np.allclose(logits_of(other), expected)


@pytest.mark.parametrize(("layers", "message"), [(3, "has no tensor"), (1, "no place for")])
def test_a_new_head_excuses_no_other_tensor(saved, layers, message):
    store = open_store(saved("llama"))
    with pytest.raises(InputError, match=message):
        Weights(store, store.spec({"num_labels": 2, "num_hidden_layers": layers}))


def with_new_head(mesh, source, folder):
    model = polyshard.load(source, mesh, num_labels=3, seed=7)
    polyshard.save(model, folder)
    return shards(model.declared()), logits_of(model)


@pytest.mark.sampled
@pytest.mark.parametrize("layout", ["tp=1", "tp=2,pp=2"])
@pytest.mark.parametrize("name", ["llama-odd", "qwen3_moe"])
def test_a_new_head_depends_on_the_seed_alone(ranks, saved, project, name, layout):
    pieces, logits = zip(
        *ranks.run(layout, with_new_head, saved(name), project / "saved"), strict=True
    )
    found = merge(pieces)
    np.testing.assert_equal(
        found, merge([shards(load(saved(name), num_labels=3, seed=7).declared())])
    )
    other = merge([shards(load(saved(name), num_labels=3).declared())])
    assert [key for key in found if not np.array_equal(found[key], other[key])] == ["score.weight"]

    polyshard.export("saved", "out")
    expected = their_logits(exactly("out"))
    for each in logits:
        assert_close(each, expected)
    with_that_head = theirs(saved(name), num_labels=3)
    with_that_head.score.weight.data[:] = theirs("out").score.weight
    assert_close(their_logits(with_that_head), expected)


def test_a_run_starts_from_the_head_that_load_gives(saved):
    config = tuning.config_of(saved("gpt2-odd"), objective="classify")
    config = config.model_copy(update={"model": config.model | {"num_labels": 3}, "seed": 7})
    run, loaded = Run.without_data(config), load(saved("gpt2-odd"), num_labels=3, seed=7)
    assert run.weights.new == ["score.weight"]
    started = polyshard.build(run.spec, loaded.mesh)
    for parameter in started.declared():
        parameter.fill(run.first_values(parameter))
    np.testing.assert_equal(merge([shards(started.declared())]), merge([shards(loaded.declared())]))


def test_an_export_has_nothing_of_the_language_models_head():
    import transformers

    chats.write_model()
    chats.write_tokenizer("base", pad_token="<|open|>")
    Path("base/special_tokens_map.json").write_text('{"pad_token": "<|open|>"}')
    Path("base/LICENSE").write_text("free")
    stale = {"id2label": {"0": "a"}, "num_labels": 1, "problem_type": "regression"}
    change("base", note="kept", **stale)
    model = load("base", num_labels=2)
    model.config.pad_token_id = chats.END
    polyshard.save(model, "saved", polyshard.load_tokenizer("base"))
    shutil.rmtree("base")
    polyshard.export("saved", "out")

    exported = exactly("out")
    assert_close(their_logits(exported, padding=chats.END), logits_of(model))
    assert (exported.config.num_labels, exported.config.problem_type) == (2, None)
    assert read("out")["architectures"] == ["LlamaForSequenceClassification"]
    assert read("out")["note"] == "kept"
    assert "LICENSE" in names_in("out")
    assert "generation_config.json" not in names_in("out")
    assert transformers.AutoTokenizer.from_pretrained("out").pad_token_id == chats.END
    assert read("out", "special_tokens_map.json") == {"pad_token": "</s>"}


def test_a_classifier_from_random_weights_is_exported_with_its_labels(caplog):
    labels = {"num_labels": 2, "id2label": ["a", "b"], "problem_type": "regression"}
    spec = polyshard.GPT2Spec(
        vocab_size=256, n_embd=8, n_layer=1, n_head=2, pad_token_id=PAD, **labels
    )
    model = polyshard.build(spec, polyshard.init("torch", device="cpu")).eval()
    polyshard.save(model, "saved", polyshard.load_tokenizer("bytes"))
    polyshard.export("saved", "out")
    assert "pad the classifier's rows with that id yourself" in caplog.text
    exported = exactly("out")
    assert_close(their_logits(exported), logits_of(model))
    assert exported.config.label2id == {"a": 0, "b": 1}
    assert read_spec("out") == spec


def test_an_exported_tokenizer_never_pads_with_a_token_that_would_be_scored():
    import transformers

    chats.write_model()
    chats.write_tokenizer("base", pad_token="<|open|>")
    tokenizer, model = polyshard.load_tokenizer("base"), load("base", num_labels=2)
    model.config.pad_token_id = next(x for x in tokenizer.encode("a") if x not in tokenizer.added)
    polyshard.save(model, "saved", tokenizer)
    polyshard.export("saved", "out")
    before, after = map(transformers.AutoTokenizer.from_pretrained, ("base", "out"))
    assert after("a <|open|>").input_ids == before("a <|open|>").input_ids
    with pytest.raises(ValueError, match="padding token"):
        after(["a", "a b c"], padding=True)


def test_load_names_a_new_heads_labels_and_problem(saved):
    problem = "multi_label_classification"
    model = load(saved("llama"), id2label=["a", "b", "c"], problem_type=problem)
    polyshard.save(model, "saved")
    polyshard.export("saved", "out")
    config = read("out")
    assert (config["id2label"]["2"], config["problem_type"]) == ("c", problem)
