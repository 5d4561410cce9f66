"""QLoRA equals PEFT on bitsandbytes, for every family and under every layout."""

import functools

import pytest

from tests import four_bits, oracle, tuning
from tests.helpers import long
from tests.training.test_tuning import DPO, MUON

pytestmark = pytest.mark.filterwarnings("ignore:The following .*_pattern keys")

# The oracle's own models have no width that NF4's blocks of 64 divide. In these, blocks end with
# the rows, and two ranks divide the columns inside a block (192) or between two (128).
WIDE = {
    "llama-wide": ("llama", {"hidden_size": 64, "head_dim": 32, "intermediate_size": 192}),
    "gpt2-wide": ("gpt2", {"n_embd": 64, "n_inner": 192}),
    "mixtral-wide": ("mixtral", {"hidden_size": 96, "intermediate_size": 192}),
    "gpt_oss-wide": ("gpt_oss", {"hidden_size": 64, "intermediate_size": 128}),
}
FAMILIES = ["llama-odd", "llama-one-kv", "gpt2-odd", "t5-odd", *oracle.FAMILIES, *oracle.MIXTURES]
# These add no kind of matrix or of cut to those of the others.
ALIKE = """qwen2 qwen3 mistral ministral ministral3 muse_glimmer_text gemma2 gemma3_text olmo2
    olmo2-one-kv smollm3 granite ernie4_5 qwen3_5_text mixtral qwen3_moe granitemoe ernie4_5_moe
    glm4_moe glm4_moe_lite deepseek-lite qwen3_5_moe_text gemma4_text llama-one-kv
    gpt2-wide gpt_oss-wide
    """.split()  # noqa: SIM905
NAMES = [long(name) if name in ALIKE else name for name in (*FAMILIES, *WIDE)]
# bitsandbytes has no fp64. At the usual eps, AdamW magnifies the rounding in these models so much
# that two runs in fp32 may part by more than 1e-5: PEFT's own Ministral ends 1.7e-5 from fp64.
SENSITIVE = "ministral", "gemma3_text", "glm4_moe_lite"
LAYOUTS = {  # a mixture's replicas also divide its experts
    "tp=1": {},
    "tp=2": {"sequence": True},
    "pp=2": {"schedule": "zero-bubble"},
    "dp=2": {"zero": 3},
    "tp=2,dp=2": {"zero": 3},
}


def has_experts(name):
    return name.removesuffix("-wide") in oracle.MIXTURES


def options_of(name, layout):
    return LAYOUTS[layout] | ({"ep": 2} if "dp" in layout and has_experts(name) else {})


@pytest.fixture(scope="module")
def base(saved, tmp_path_factory):
    """From one of `NAMES` to a folder that transformers saved it in."""

    @functools.cache
    def folder(name):
        if name not in WIDE:
            return saved(name)
        kind, sizes = WIDE[name]
        model = oracle.make(kind, **sizes)
        for parameter in (p for p in model.parameters() if p.ndim > 1):
            parameter.data /= 2
        model.save_pretrained(path := tmp_path_factory.mktemp("wide"))
        return path

    return folder


@pytest.fixture(scope="module")
def adapter(base, tmp_path_factory):
    """From a base's name to a PEFT folder, with factors for every matrix that PEFT can adapt."""

    @functools.cache
    def folder(name):
        fields = four_bits.every_matrix(name.removesuffix("-wide"))
        tuning.save_adapter(base(name), path := tmp_path_factory.mktemp("adapter"), **fields)
        return path

    return folder


@functools.cache
def their_run(folder, *train):
    return tuning.theirs(folder, train, model=four_bits.with_adapter(folder))


@pytest.mark.layouts(*(long(x) if x == "tp=1" else x for x in LAYOUTS))
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sampled
def test_training_equals_peft_on_bitsandbytes(ranks, layout, adapter, name):
    train = {"eps": 1e-4} if name in SENSITIVE else {}
    folder, options = adapter(name), options_of(name, layout)
    results = ranks.run(layout, tuning.ours, folder, options, four_bits.NF4, train)
    tuning.assert_same_run(results, *their_run(folder, *train.items()))


@pytest.mark.layouts("tp=2,dp=2", *map(long, ["tp=1", "pp=2"]))
@pytest.mark.parametrize("name", ["tables", *map(long, ["llama", "gpt2", "t5"])])
@pytest.mark.one_backend
def test_some_targets_and_whole_layers_with_dpo_and_muon(ranks, layout, saved, name, tmp_path):
    kind, fields = tuning.ADAPTERS[name]
    tuning.save_adapter(saved(kind), tmp_path, **fields)
    train = DPO | MUON
    results = ranks.run(layout, tuning.ours, tmp_path, LAYOUTS[layout], four_bits.NF4, train)
    tuning.assert_same_run(results, *their_run(tmp_path, *train.items()))


def test_a_linear_layer_that_trains_whole_is_not_quantised(mesh, saved, tmp_path):
    tuning.save_adapter(
        saved("llama-odd"), tmp_path, target_modules=["q_proj"], modules_to_save=["down_proj"]
    )
    theirs = four_bits.with_adapter(tmp_path, llm_int8_skip_modules=["down_proj", "lm_head"])
    results = [tuning.ours(mesh, tmp_path, lora=four_bits.NF4)]
    tuning.assert_same_run(results, *tuning.theirs(tmp_path, model=theirs))


@pytest.mark.layouts("tp=1", long("tp=2,dp=2"))
@pytest.mark.parametrize(
    "name", ["gemma4-moe", *map(long, ["deepseek_v3", "nemotron_h", "t5-odd"])]
)
@pytest.mark.parametrize(("precision", "bound"), [("bf16", 2e-2), long("fp16", 3e-3)])
def test_narrow_types_track_fp32(torch_ranks, layout, adapter, name, precision, bound):
    folder, train = adapter(name), {"precision": precision}
    options = options_of(name, layout)
    figures, _ = torch_ranks.run(layout, tuning.ours, folder, options, four_bits.NF4, train, 1)[0]
    assert 0 < abs(figures[0]["loss"] / their_run(folder)[0][0]["loss"] - 1) < bound
