"""A model on a 4-bit base is transformers' on bitsandbytes, when it is called or generates."""

import functools

import numpy as np
import pytest

import polyshard
from polyshard.core.errors import InputError
from polyshard.lora.adapter import adapter_of
from polyshard.models.decoder import MLP
from polyshard.models.spelling.decoder import DecoderSpelling
from polyshard.weights.sources.text_names import ALONE, IN_MEMORY
from polyshard_conformance.checks import assert_close
from tests import four_bits, oracle, tuning
from tests.generation.test_generation import PROMPTS
from tests.generation.test_steps import with_plain_steps
from tests.helpers import long, run_on
from tests.models import test_bert_files
from tests.weights import classifiers, wrappers
from tests.weights.classifiers import IDS, load

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


def assert_same_model(ours, theirs, names=ALONE, **inputs):
    """Both hold the same matrices in 4 bits, apart from experts, and give the same logits."""
    dense = {path for path in adapter_of(ours).quantised if ".experts." not in path}
    assert dense == {names.ours(path) for path in four_bits.layers_of(theirs)} - {None}
    expected = oracle.call(theirs, input_ids=IDS, **inputs).logits.detach().numpy()
    assert_close(ours.ops.numpy(ours(input_ids=IDS, **inputs).logits), expected)


@pytest.mark.parametrize("name", oracle.MODELS)
def test_every_family_quantises_what_transformers_does(saved, name):
    inputs = {"decoder_input_ids": IDS} if name.startswith("t5") else {}
    assert_same_model(load(saved(name), lora=four_bits.NF4), four_bits.load(saved(name)), **inputs)


@pytest.mark.parametrize("name", [x if x == "gemma3" else long(x) for x in wrappers.WRAPPED])
def test_so_does_the_text_model_of_a_multimodal_one(name, tmp_path):
    wrappers.make(name).save_pretrained(tmp_path)
    theirs = four_bits.load(tmp_path, "AutoModelForImageTextToText")
    assert_same_model(load(tmp_path, lora=four_bits.NF4), theirs, IN_MEMORY)


@pytest.mark.parametrize("name", ["llama-odd", long("gpt2-odd"), long("qwen3_moe")])
def test_so_does_a_classifier(saved, name, tmp_path):
    classifiers.save_classifier(saved(name), tmp_path, num_labels=3)
    theirs = four_bits.load(tmp_path, "AutoModelForSequenceClassification")
    assert_same_model(load(tmp_path, lora=four_bits.NF4), theirs)


@pytest.mark.parametrize("head", ["MaskedLM", "SequenceClassification"])
def test_so_does_a_plugins_model(head, tmp_path):
    test_bert_files.save_bert(f"BertFor{head}", tmp_path)
    # transformers would quantise a classifier that has a bias, and PEFT could not train it then.
    kept = {"llm_int8_skip_modules": ["classifier"]} if head != "MaskedLM" else {}
    theirs = four_bits.load(tmp_path, f"AutoModelFor{head}", **kept)
    with test_bert_files.installed():
        assert_same_model(load(tmp_path, lora=four_bits.NF4), theirs)


READERS = {
    "its values": lambda layer, x: layer.ops.linear(x, layer.down_proj.weight[:, :16]),
    "its type": lambda layer, x: layer.ops.cast(x, layer.down_proj.weight),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_layer_that_reads_a_quantised_weight_itself_is_refused(reader):
    class Reading(MLP):
        def forward(self, x):
            return super().forward(READERS[reader](self, x))

    class Spec(polyshard.LlamaSpec):
        def make_mlp(self, mesh, index):
            return Reading(mesh, self)

    class Spelling(DecoderSpelling):
        unquantised = frozenset({"down_proj"})

    class Mended(Spec):
        spelling = Spelling()

    mesh, fields = polyshard.init("torch", device="cpu"), oracle.MODELS["llama"][1]
    with pytest.raises(InputError, match=r"model\.layers\.0\.mlp reads .* `unquantised`"):
        polyshard.add_lora(polyshard.build(Spec(**fields), mesh), **four_bits.NF4)
    model = polyshard.add_lora(polyshard.build(Mended(**fields), mesh), **four_bits.NF4)
    assert len(adapter_of(model).quantised) == 2 * 6
    assert np.isfinite(model.ops.numpy(model(IDS).logits)).all()


@pytest.fixture(scope="module")
def generated(saved, tmp_path_factory):
    """From a base's name to a PEFT folder, and its greedy ids with the adapter and without."""

    @functools.cache
    def of(name):
        folder = tmp_path_factory.mktemp("adapter")
        tuning.save_adapter(saved(name), folder, **four_bits.every_matrix(name))
        theirs = four_bits.with_adapter(folder)
        adapted = oracle.greedy(theirs.get_base_model(), PROMPTS, 5)
        with theirs.disable_adapter():
            return folder, [adapted, oracle.greedy(theirs.get_base_model(), PROMPTS, 5)]

    return of


def _generate(mesh, folder):
    model = polyshard.load(folder, mesh, lora=four_bits.NF4)
    options = {"max_new_tokens": 5, "prefill_chunk": 3}
    adapted, plain_steps = with_plain_steps(polyshard.generate, model, PROMPTS, **options)
    with model.disable_adapter():
        return [adapted, polyshard.generate(model, PROMPTS, **options)], plain_steps


OTHERS = "gpt2-odd", "t5-odd", "gpt_oss", "gemma4-moe", "qwen3_next", "nemotron_h"


@pytest.mark.parametrize("axes", ["tp=1", "tp=2", "pp=2", "dp=2,ep=2,zero=3", long("dp=2,ep=2")])
@pytest.mark.parametrize("name", ["llama-odd", "deepseek_v3", *map(long, OTHERS)])
@pytest.mark.slow
@pytest.mark.sampled
def test_greedy_tokens_equal_pefts_with_the_adapter_and_without(ranks, generated, name, axes):
    folder, expected = generated(name)
    axes = axes if name in oracle.MIXTURES else axes.replace(",ep=2", "")
    for tokens, plain_steps in run_on(ranks, axes, _generate, folder):
        assert tokens == expected
        assert plain_steps <= 2 or "zero" in axes or "ep" in axes  # the others are replays
