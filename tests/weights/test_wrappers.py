"""The text model of a multimodal checkpoint loads as published, and is exported whole again."""

import copy
import functools
import io
import json
import pickle
import re
import shutil
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import polyshard
from polyshard.cli import app
from polyshard.core.errors import InputError
from polyshard.training.config_file import read_values
from polyshard.training.start import prepare
from polyshard.weights.huggingface.config_json import read_fields
from polyshard.weights.loading import open_store
from polyshard.weights.sources.carried import _private_file
from polyshard.weights.sources.wrappers import WRAPPERS, media_of
from polyshard_conformance.checks import assert_close
from tests import chats, oracle, runs
from tests.helpers import long, refusal
from tests.weights import test_export, wrappers
from tests.weights.wrappers import IMAGE, WRAPPED, rewrite

IDS = np.array([[5, 9, 2, 30, 7, 7, 11, 4, 19]])
ROWS = [{"input_ids": ids.tolist()} for ids in (IDS[0], IDS[0, ::-1], IDS[0, 2:] + 1)]
OTHER_PARTS = re.compile(r"(model\.)?(mtp|visual|vision_|audio_|multi_modal_|embed_(vision|audio))")
PROCESSOR = '{"processor_class": "AProcessor"}'
RUN = """
device = "cpu"
out = "run"
model.from = "./base"
data.path = "rows.jsonl"
train = {steps = 2, batch_size = 3, lr = 1e-2, lr_schedule = "constant"}
"""


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A folder as transformers saves it, with the other parts in bf16, and Qwen3.5's `mtp`."""

    @functools.cache
    def folder(name):
        path = tmp_path_factory.mktemp(name)
        wrappers.make(name).save_pretrained(path)
        mtp = {"mtp.fc.weight": np.arange(6.0).reshape(2, 3)} if "qwen3_5" in name else {}
        rewrite(path, tensors=lambda held: dict(map(narrowed, (held | mtp).items())))
        (path / "preprocessor_config.json").write_text(PROCESSOR)
        return path

    def narrowed(item):
        key, values = item
        return key, values.astype(ml_dtypes.bfloat16) if OTHER_PARTS.match(key) else values

    return folder


@pytest.fixture
def base(published, tmp_path, monkeypatch):
    """Make a project that tunes a copy of a published folder."""
    monkeypatch.chdir(tmp_path)
    Path("run.toml").write_text(RUN)
    chats.write_rows("rows.jsonl", ROWS)
    return lambda name: shutil.copytree(published(name), Path("base"))


def ours(source):
    model = polyshard.load(source, polyshard.init(device="cpu"))
    return model.ops.numpy(model(IDS).logits)


def theirs(model):
    return oracle.call(model, input_ids=IDS).logits.detach().numpy()


def tensors(folder):
    return test_export.tensors(Path(folder))


def other_parts(folder):
    return {key: x for key, x in tensors(folder).items() if OTHER_PARTS.match(key)}


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


@pytest.mark.parametrize("name", WRAPPED)
def test_a_tuned_model_is_exported_as_its_original_class(base, name, caplog):
    source = base(name)
    original, before = wrappers.load(source), ours(source)
    assert_close(before, theirs(original))
    assert not [x for x in caplog.records if x.name == "polyshard"]
    held, carried, config = tensors(source), other_parts(source), config_of(source)
    runs.train()
    shutil.rmtree(source)
    polyshard.export("run", "out", max_shard_size=20_000)

    tuned = wrappers.load("out")
    assert type(tuned) is type(original)
    assert_close(ours("run"), theirs(tuned))
    assert np.abs(theirs(tuned) - before).max() > 0.01
    assert tensors("out").keys() == held.keys()
    assert other_parts("out") == carried != {}
    exported = config_of("out")
    assert exported.pop("text_config").items() >= config.pop("text_config").items()
    assert exported == config
    assert Path("out/preprocessor_config.json").read_text() == PROCESSOR


def in_memory(name):
    held = {key: x.numpy() for key, x in wrappers.make(name).state_dict().items()}
    return lambda _: {key: x.copy() for key, x in held.items()}


def transposed(held):
    return {key: x.swapaxes(1, 2).copy() if ".experts." in key else x for key, x in held.items()}


def flat(config):
    """Spell a Qwen2.5-VL as it is published."""
    text = config.pop("text_config")
    scaling = {"type": "mrope", "mrope_section": text.pop("rope_parameters")["mrope_section"]}
    return config | text | {"model_type": "qwen2_5_vl", "rope_scaling": scaling}


@pytest.mark.parametrize(
    ("name", "spelling"),
    [
        ("gemma3", "in memory"),
        ("qwen2_5_vl", "in memory"),
        ("qwen3_5_moe", "in memory"),  # with stacks of experts, as Qwen publishes it
        ("qwen3_vl_moe", "transposed"),
        ("qwen2_5_vl", "flat"),
    ],
)
def test_other_spellings_are_read_and_kept(base, name, spelling):
    source = base(name)
    expected = ours(source)
    if spelling == "flat":
        rewrite(source, config=flat)
    else:
        rewrite(source, tensors=transposed if spelling == "transposed" else in_memory(name))
    assert_close(theirs(wrappers.load(source)), expected)
    model = polyshard.load(source, polyshard.init(device="cpu"))
    assert_close(model.ops.numpy(model(IDS).logits), expected)
    polyshard.save(model, "saved")
    polyshard.export("saved", "out")
    assert tensors("out") == tensors(source)
    assert config_of("out").keys() == config_of(source).keys()


def test_a_text_model_that_transformers_took_from_its_wrapper_loads(base, caplog):
    wrappers.load(base("qwen3_5"), "AutoModelForCausalLM").float().save_pretrained("text")
    assert config_of("text")["model_type"] == "qwen3_5_text"
    assert_close(ours("text"), theirs(wrappers.load("text", "AutoModelForCausalLM")))
    assert not [x for x in caplog.records if x.name == "polyshard"]
    polyshard.export("text", "out")
    assert tensors("out") == tensors("text")


@pytest.mark.parametrize("kind", WRAPPERS)
def test_defaults_are_those_of_transformers(kind, tmp_path):
    import transformers

    def spec_of(config):
        spec, fields = read_fields(config, tmp_path)
        return spec.parse(fields)

    full = transformers.AutoConfig.for_model(kind, text_config={}).to_diff_dict()
    brief = {"model_type": kind, "text_config": {}}
    stated = {key: x for key, x in spec_of(brief).model_dump().items() if x is not None}
    if stated.get("use_sliding_window") is False:
        del stated["sliding_window"]
    assert stated == spec_of(full).model_dump(include=stated.keys())
    assert media_of(brief) == media_of(full)


@pytest.mark.parametrize(("name", "spelling"), [("qwen3_vl", None), ("qwen2_5_vl", flat)])
def test_overrides_reach_the_text_config_and_keep_the_axes_of_images(base, name, spelling):
    rewrite(source := base(name), config=spelling)
    axes = wrappers.load(source).config.text_config.rope_parameters["mrope_section"]
    scaling = 'model.rope_scaling={rope_type="linear", factor=2.0}'
    runs.train("model.rms_norm_eps=0.1", "model.eos_token_id=2", "model.vocab_size=39", scaling)
    polyshard.export("run", "out")
    tuned = wrappers.load("out")
    assert_close(ours("run"), theirs(tuned))
    assert tuned.config.text_config.rope_parameters["mrope_section"] == axes
    assert tuned.generation_config.eos_token_id == 2


def test_an_override_that_the_wrapper_would_ignore_is_refused_before_the_run(base):
    base("qwen3_vl_moe")
    with pytest.raises(InputError, match=r"model\.norm_topk_prob is False.*always has True"):
        runs.train("model.norm_topk_prob=false")
    assert not Path("run").exists()


def test_an_interval_replaces_the_stored_kinds_of_layers(published):
    spec = open_store(published("qwen3_5")).spec({"full_attention_interval": 1})
    assert not any(map(spec.is_recurrent, range(spec.num_hidden_layers)))


def test_the_outer_config_and_the_processor_decide_how_a_chat_ends(base):
    source = base("gemma3")
    (source / "generation_config.json").unlink()
    rewrite(source, config=lambda config: config | {"eos_token_id": [1, 6]})
    chats.write_tokenizer(source, template=None)
    (source / "chat_template.json").write_text(json.dumps({"chat_template": chats.TEMPLATE}))
    assert open_store(source).spec().end_tokens == [1, 6]
    assert polyshard.load_tokenizer(source).chat.templates == {"default": chats.TEMPLATE}


def test_a_new_chat_template_replaces_the_processors(base):
    source = base("mistral3")
    chats.write_tokenizer(source, template=None)
    settings = {"patch_size": 2, "chat_template": "{{ messages }}"}
    (source / "processor_config.json").write_text(json.dumps(settings))
    model = polyshard.load(source, polyshard.init(device="cpu"))
    polyshard.save(model, "saved", polyshard.load_tokenizer(chats.write_tokenizer()))
    polyshard.export("saved", "out")
    assert json.loads(Path("out/processor_config.json").read_text()) == {"patch_size": 2}


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5", "qwen3_vl"])
def test_a_classifier_keeps_the_wrapper_if_transformers_has_one(base, name):
    source = base(name)
    chats.write_rows("rows.jsonl", [row | {"label": i} for i, row in enumerate(ROWS)])
    runs.train("train.objective=classify")
    polyshard.export("run", "out")
    tuned = wrappers.load("out", "AutoModelForSequenceClassification")
    assert_close(ours("run"), theirs(tuned))
    assert config_of("out")["architectures"] == [type(tuned).__name__]
    assert other_parts("out") == (other_parts(source) if name != "qwen3_vl" else {})


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("qwen3_5_moe", [], "no qwen3_5_moe_text model with this head"),
        ("qwen3_vl", ["lora.r=2"], "PEFT could not load this adapter"),
    ],
)
def test_a_run_says_at_its_start_what_export_will_refuse(base, caplog, name, settings, message):
    base(name)
    chats.write_rows("rows.jsonl", [row | {"label": i} for i, row in enumerate(ROWS)])
    prepare(read_values(Path("run.toml"), ["train.objective=classify", *settings]))
    assert re.search(f"`export` will say of this run: .*{message}", caplog.text)


def adapted(folder, base="base", auto="AutoModelForImageTextToText"):
    import peft

    return peft.PeftModel.from_pretrained(wrappers.load(base, auto), folder).double()


@pytest.mark.parametrize(
    "name", [x if x in ("gemma3", "qwen3_5_moe") else long(x) for x in WRAPPED]
)
def test_an_adapter_has_the_names_of_the_wrapper_and_leaves_its_tower_alone(base, name):
    source = base(name)
    runs.train("lora.r=2", 'lora.also_train=["input_layernorm"]')
    polyshard.export("run", "adapter", adapter=True)
    keys = load_file("adapter/adapter_model.safetensors")
    assert all(key.startswith("base_model.model.model.language_model.") for key in keys)
    model, expected = adapted("adapter"), ours("run")
    assert_close(expected, theirs(model))
    wrapped = [key for key, _ in model.named_parameters() if re.search("lora_|_to_save", key)]
    assert all(".language_model." in key for key in wrapped)
    assert_close(ours("adapter"), expected)
    polyshard.export("adapter", "merged")
    assert_close(theirs(wrappers.load("merged")), expected)
    assert other_parts("merged") == other_parts(source)


def save_adapter(model, is_tower_trained=False, **settings):
    import peft
    import torch

    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, **settings))
    for key, parameter in model.named_parameters():
        is_trained = is_tower_trained or "vision_tower" not in key
        if parameter.requires_grad and is_trained:
            parameter.data += torch.randn_like(parameter) * 0.1
    model.save_pretrained("adapter")
    return theirs(model.eval())


@pytest.mark.parametrize(
    ("name", "auto", "settings"),
    [
        ("gemma3", "AutoModelForImageTextToText", {"target_modules": ["q_proj", "down_proj"]}),
        (
            "gemma3",
            "AutoModelForImageTextToText",
            {
                "target_modules": r".*language_model.*\.[qv]_proj",
                "modules_to_save": ["language_model.norm"],
            }
            | {"rank_pattern": {r"language_model\.layers\.1\..*": 3}},
        ),
        ("qwen3_5", "AutoModelForCausalLM", {"target_modules": "all-linear"}),
    ],
)
def test_adapters_with_either_naming_are_read(base, name, auto, settings):
    expected = save_adapter(wrappers.load(base(name), auto), **settings)
    assert_close(ours("adapter"), expected)


def test_an_adapter_that_changes_the_tower_is_refused(base):
    save_adapter(wrappers.load(base("gemma3")), is_tower_trained=True, target_modules=["q_proj"])
    with pytest.raises(InputError, match=r"changes model\.vision_tower.*merge"):
        ours("adapter")


@pytest.mark.parametrize("is_wrapped", [True, False])
def test_a_run_keeps_its_own_bases_other_parts(base, is_wrapped):
    source = base("qwen3_5")
    if not is_wrapped:
        rewrite(
            source,
            config=lambda config: config["text_config"],
            tensors=lambda held: {
                key.replace("language_model.", ""): x
                for key, x in held.items()
                if "visual" not in key
            },
        )
    runs.train("lora.r=2", "out=first")
    rewrite(source, tensors=lambda held: held | {"mtp.fc.weight": held["mtp.fc.weight"] * 2})
    carried = other_parts(source)
    runs.train("lora.r=2")
    shutil.rmtree(source)
    polyshard.export("run", "out")
    assert other_parts("out") == carried


def test_checkpoints_share_a_large_tower(base):
    tower = {"model.visual.large": np.arange(5 << 20, dtype=np.float32)}
    rewrite(source := base("qwen3_vl"), tensors=lambda held: held | tower)
    runs.train("train.save_every=1")
    first, second = sorted(Path("run/checkpoints").glob("*/original.safetensors"))
    assert first.samefile(second)

    model = polyshard.load("run", polyshard.init(device="cpu"))
    shutil.rmtree("run")
    polyshard.save(model, "first")
    with Path("first/original.safetensors").open("r+b") as file:
        file.write(b"damage")
    model.original = pickle.loads(pickle.dumps(copy.deepcopy(held := model.original)))
    polyshard.save(model, "copied")
    model.original = held
    polyshard.save(model, "second")
    for name in ("copied", "second"):
        polyshard.export(name, f"{name}-out")
        assert other_parts(f"{name}-out") == other_parts(source)


def test_a_tower_that_has_no_room_in_the_temporary_folder_is_held_in_memory(caplog):
    free = shutil.disk_usage(tempfile.gettempdir()).free
    assert isinstance(_private_file(free), io.BytesIO)
    assert "set TMPDIR to a larger folder" in caplog.text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [5, IMAGE, 7]}, "token id 36, the model's placeholder for image"),
        (ROWS[0] | {"images": ["cat.png"]}, "media in its column 'images'"),
        (ROWS[0] | {"Video": "cat.mp4"}, "media in its column 'video'"),
    ],
)
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_row_with_media_is_refused(base, capsys, row, message, suffix):
    import pyarrow
    import pyarrow.parquet

    base("qwen3_vl")
    rows = [{"images": [], "Video": None} | x for x in (ROWS[0], row)]
    chats.write_rows("rows.jsonl", rows)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "rows.parquet")
    path = f"rows.{suffix}"
    Path("reward.py").write_text("def length(completions, **_):\n    return map(len, completions)")
    grpo = "train.objective=grpo", "train.rewards=reward.py:length"
    for command in (
        ("train", "run.toml", f"data.path={path}"),
        ("train", "run.toml", f"data.path={path}", *grpo),
        ("eval", "base", "--data", path),
        ("generate", "base", "--data", path, "--json"),
    ):
        assert re.search(f"{path}.*2.*{message}", refusal(capsys, *command))
    assert not Path("run").exists()


def test_a_placeholder_is_refused_in_calls_and_prompts(base):
    base("qwen3_vl")
    runs.train()
    model = polyshard.load("run", polyshard.init(device="cpu"))
    with pytest.raises(InputError, match="input_ids has token id 36"):
        model(np.array([[5, IMAGE]]))
    with pytest.raises(InputError, match="prompt 2 has token id 36"):
        polyshard.generate(model, [[5], [5, IMAGE]])
    with pytest.raises(InputError, match="media in its column 'image'"):
        polyshard.generate(model, [ROWS[0] | {"image": "cat.png"}])
    with pytest.raises(InputError, match="media in its column 'pixel_values'"):
        polyshard.generate(model, [ROWS[0] | {"pixel_values": np.ones((2, 3))}])


def test_only_the_parts_of_a_message_that_are_text_are_read(base):
    source = base("qwen3_vl")
    template = (  # which finds images as Qwen's does
        "{% for m in messages %}{% for x in m.content %}{{ '$' if 'image' in x else x.text }}"
        "{% endfor %}{% endfor %}"
    )
    chats.write_tokenizer(source, template)
    model = polyshard.load(source, polyshard.init(device="cpu"))

    def answer(*parts):
        return polyshard.generate(
            model, [[{"role": "user", "content": list(parts)}]], max_new_tokens=2
        )

    expected = polyshard.generate(model, [list(b"!#")], max_new_tokens=2)
    for more in ({"image": None}, {"image": "", "image_url": {"url": None}}, {"video_id": "a1"}):
        assert answer({"type": "text", "text": "!#"} | more) == expected
    for part in ({"type": "image"}, {"type": "image", "text": ""}):
        with pytest.raises(InputError, match="only text can be learned from"):
            answer(part)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gemma4", ["lora.r=2"]),
        long("qwen3_vl_moe", ["lora.r=2"]),
        *(long(name, []) for name in WRAPPED),
    ],
)
def test_parity_compares_with_the_original_class(base, capsys, name, settings):
    base(name)
    targets = "--on", "transformers", "--on", "torch"
    assert app(["parity", "run.toml", *settings, *targets], standalone_mode=False) == 0
    assert re.search(r"model\.layers\.1( +\d\S+){3}", capsys.readouterr().out)
