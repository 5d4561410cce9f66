"""Gemma 4's shared keys and per-layer inputs, across stages, and the forms of its files."""

import functools
import json
import shutil
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import polyshard
from polyshard.core.attention.pages import KeyValues
from polyshard.core.errors import InputError
from polyshard.core.pipeline.placement import Placement
from polyshard.tools.planner.costs import Workload
from polyshard.tools.planner.sampling import Sampling
from polyshard.training.config import TrainConfig
from polyshard_conformance.checks import assert_close
from tests import oracle, tuning
from tests.generation.test_steps import with_plain_steps
from tests.helpers import long, read_spec
from tests.models.test_families import IDS, check_training, logits_of
from tests.weights.test_expert_files import load, ours

# Layers 1 and 2 give the keys of 3 to 5. Of two ranks, one has two of the three KV heads.
SLIDES, FULL = "sliding_attention", "full_attention"
DEEP = oracle.FAMILIES["gemma4_text"][1] | {
    "num_hidden_layers": 6,
    "num_kv_shared_layers": 3,
    "layer_types": [SLIDES, FULL, SLIDES, SLIDES, SLIDES, FULL],
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "max_position_embeddings": 64,
}
PROMPTS = [np.random.default_rng(n).integers(4, 37, n).tolist() for n in (41, 1, 15, 6)]


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    with mock.patch.dict(oracle.MODELS, deep=("gemma4_text", DEEP)):
        oracle.make("deep").save_pretrained(folder := tmp_path_factory.mktemp("gemma4"))
    return folder


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


# Across stages


def test_a_stage_receives_only_what_it_or_a_later_one_reads():
    routes = Placement(polyshard.Gemma4TextSpec(**DEEP).blocks(), 3, [2, 3, 1]).routes()
    assert [{each.name for each in route.entering} for route in routes] == [
        set(),
        {"hidden", "keys1", "values1", *(f"layer_input{i}" for i in range(2, 6))},
        {"hidden", "keys1", "values1", "layer_input5"},
    ]


@pytest.mark.slow
@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("tp=2,pp=2", {"schedule": "interleaved", "layers": [2, 1, 1, 2], "sequence": True}),
        ("pp=2,cp=2", {"schedule": "zero-bubble", "layers": [4, 2], "recompute": True}),
        long("tp=2,pp=2", {"schedule": "gpipe", "layers": [3, 3], "recompute": True}),
        long("pp=2,dp=2", {"layers": [2, 4], "zero": 3}),
        long("pp=4", {"schedule": "zero-bubble"}),
    ],
)
def test_shared_keys_cross_stages_with_their_gradients(ranks, layout, options, source):
    check_training(ranks, layout, {"deep": source}, **options)


@pytest.mark.layouts("tp=2,pp=2")
@pytest.mark.parametrize("targets", [r".*\.2\.self_attn\.k_proj", long(r".*\.[24]\..*o_proj")])
@pytest.mark.one_backend
def test_only_some_of_them_may_have_gradients(ranks, layout, source, tmp_path, targets):
    tuning.save_adapter(source, tmp_path, target_modules=targets)
    results = ranks.run(layout, tuning.ours, tmp_path, {"layers": [3, 3]})
    tuning.assert_same_run(results, *tuning.theirs(tmp_path))


@functools.cache
def greedy(source):
    return oracle.greedy(oracle.load(source), PROMPTS, 20)


def _generate(mesh, source, layers):
    """Return the tokens, the steps that were not replayed, and the layers that have a cache."""
    model, options = polyshard.load(source, mesh, layers=layers), {"prefill_chunk": 7}
    with mock.patch("polyshard.core.nn.attention.KeyValues", wraps=KeyValues) as new:
        found = with_plain_steps(polyshard.generate, model, PROMPTS, max_new_tokens=20, **options)
    return *found, new.call_count


@pytest.mark.slow
@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("layout", "layers", "caches"),
    [
        ("tp=1", [6], [3]),
        ("tp=2,pp=2", [3, 3], [3, 3, 2, 2]),
        ("pp=4", [2, 1, 2, 1], [2, 1, 1, 1]),
        long("pp=2,cp=2", [4, 2], [3, 3, 2, 2]),
    ],
)
def test_each_stage_caches_shared_keys_once(ranks, layout, layers, caches, source):
    tokens, plain_steps, states = zip(*ranks.run(layout, _generate, source, layers), strict=True)
    assert tokens == (greedy(source),) * len(caches)
    assert max(plain_steps) <= 4  # the check of each shape
    assert list(states) == caches


def test_the_planner_counts_those_caches():
    work = Workload(
        polyshard.Gemma4TextSpec(**DEEP), TrainConfig(precision="fp32"), 9, on_gpu=False
    )
    placement = Placement(work.blocks, 2, [3, 3])
    held = [Sampling(work, placement, 1, 1, rank).held for rank in (0, 1)]
    window, whole = 4 * 2 * 3 * 8, 4 * 2 * 10  # in fp32, keys and values
    assert held == [{3: 2 * window, None: whole}, {3: window, None: whole}]


# Calls


def test_hidden_states_are_those_of_transformers(source):
    options = {"input_ids": IDS, "output_hidden_states": True}
    found, expected = (oracle.call(x, **options) for x in (load(source), oracle.load(source)))
    assert_close(*([x.detach().numpy() for x in out.hidden_states] for out in (found, expected)))


def test_embeddings_stand_in_for_ids_only_without_per_layer_inputs(source, saved):
    model = load(saved("gemma4-moe"))
    embedded = model.model.embed_tokens(IDS)
    assert model(inputs_embeds=embedded).logits.equal(model(IDS).logits)
    with pytest.raises(InputError, match=r"looks up input_ids in model\.embed_tokens_per_layer"):
        load(source)(inputs_embeds=embedded[:, :, :24])


# Files


def test_an_export_keeps_the_form_of_the_sizes_and_the_unused_keys(source, tmp_path):
    published = shutil.copytree(source, tmp_path / "published")
    config = config_in(source) | {"global_head_dim": 10, "num_global_key_value_heads": 1}
    del config["per_layer_config"]
    (published / "config.json").write_text(json.dumps(config))
    tensors = load_file(source / "model.safetensors")
    tensors["model.layers.3.self_attn.k_norm.weight"] = np.arange(8, dtype=np.float32)
    save_file(tensors, published / "model.safetensors", {"format": "pt"})
    assert read_spec(published) == read_spec(source)

    for i, folder in enumerate((source, published)):
        polyshard.save(load(folder), tmp_path / f"saved{i}")
        polyshard.export(tmp_path / f"saved{i}", out := tmp_path / f"out{i}")
        assert config_in(out) == config_in(folder)
        np.testing.assert_equal(*(load_file(x / "model.safetensors") for x in (out, folder)))


PROPORTIONAL = {
    "rope_type": "proportional",
    "rope_theta": 9.0,
    "factor": 1.5,
    "partial_rotary_factor": 0.7,
}
PER_LAYER = {"hidden_size_per_layer_input", "vocab_size_per_layer_input"}


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (polyshard.Gemma4TextSpec, DEEP | {"vocab_size_per_layer_input": 41}),
        (polyshard.Gemma4TextSpec, oracle.MIXTURES["gemma4-moe"][1] | {"rope_parameters": None}),
        (
            polyshard.Gemma4UnifiedTextSpec,
            {key: x for key, x in DEEP.items() if key not in PER_LAYER}
            | {"rope_parameters": {FULL: PROPORTIONAL}},
        ),
    ],
)
def test_transformers_loads_a_new_model(tmp_path, kind, fields):
    model = polyshard.build(kind(**fields, initializer_range=0.1), polyshard.init("torch"))
    polyshard.save(model, tmp_path / "saved")
    polyshard.export(tmp_path / "saved", tmp_path / "out")
    assert_close(ours(model), logits_of(oracle.load(tmp_path / "out")))
    assert np.array_equal(ours(load(tmp_path / "out")), ours(model))


def test_proportional_rope_serves_any_family_without_a_partial_one(tmp_path):
    fields = oracle.MODELS["llama-odd"][1] | {"rope_parameters": PROPORTIONAL}
    test_transformers_loads_a_new_model(tmp_path, polyshard.LlamaSpec, fields)
    with pytest.raises(InputError, match="'proportional' is not supported for glm4_moe"):
        polyshard.Glm4MoeSpec.parse({"rope_parameters": PROPORTIONAL})


@pytest.mark.parametrize(
    ("resize", "fields"),
    [
        (41, {"target_modules": ["q_proj"]}),
        (None, {"target_modules": ["embed_tokens_per_layer"]}),
        (None, {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens_per_layer"]}),
        (None, {"target_modules": ["q_proj"], "trainable_token_indices": [5, 9]}),
    ],
)
def test_an_adapter_tells_the_second_embedding_from_the_tied_one(source, tmp_path, resize, fields):
    expected = logits_of(tuning.save_adapter(source, tmp_path / "peft", resize, **fields))
    model = load(tmp_path / "peft")
    assert model.spec.tie_word_embeddings
    assert_close(ours(model), expected)
    for name, is_adapter in (("adapter", True), ("merged", False)):
        polyshard.export(tmp_path / "peft", tmp_path / name, adapter=is_adapter)
        assert_close(ours(load(tmp_path / name)), expected)
    assert_close(logits_of(oracle.load(tmp_path / "merged")), expected)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"use_bidirectional_attention": "all"}, "it should be 'vision'"),
        ({"num_kv_shared_layers": 5}, "leaves layer 1 no earlier layer of its type"),
        ({"num_kv_shared_layers": 9}, "leaves layer 0 no earlier layer of its type"),
        ({"enable_moe_block": True}, "needs num_experts, top_k_experts and moe_intermediate_size"),
        ({"vocab_size_per_layer_input": 30}, "the last of the 37 tokens have no per-layer input"),
        ({"per_layer_config": {"1": {"head_dim": 6}}}, "gives all full layers one head_dim"),
        ({"per_layer_config": {"0": {"skip": ["mlp"]}}}, "and changes nothing else"),
        ({"per_layer_config": [4]}, "must have a table of sizes for each layer"),
        ({"num_kv_shared_layers": None}, "it should be a valid integer"),
        ({"vocab_size_per_layer_input": "37"}, "it should be a valid integer"),
        ({"attention_k_eq_v": False}, "supported only with attention_k_eq_v"),
        ({"rope_parameters": None, "rope_theta": 5.0}, "transformers ignores this rope_theta"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(source, tmp_path, keys, message):
    shutil.copy(source / "model.safetensors", tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config_in(source) | keys))
    with pytest.raises(InputError, match=message):
        read_spec(tmp_path)
