"""Adapters as they are stored: PEFT's folders, `add_lora` with `save`, and both kinds of export."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import polyshard
from polyshard.core.errors import InputError
from polyshard.models.encoder_decoder.spec import EncoderDecoderSpec
from polyshard.weights.checkpoints.reading import Checkpoint
from polyshard.weights.loading import open_store
from polyshard_conformance.checks import assert_close
from tests import chats, oracle, runs, tuning
from tests.helpers import cli_here, merge, refusal, shards

pytestmark = [pytest.mark.usefixtures("project"), pytest.mark.filterwarnings("ignore::UserWarning")]

IDS = np.random.default_rng(0).integers(4, 32, (2, 7))
CASES = tuning.ADAPTERS | {
    "defaults": ("llama", {}),
    "fused-there": ("phi3", {"target_modules": ["qkv_proj", "gate_up_proj"]}),
    "some-layers": ("gemma2", {"target_modules": ["k_proj"], "layers_to_transform": [0, 2]}),
    "excluded": (
        "qwen3",
        {"target_modules": ["q_proj", "absent"], "exclude_modules": r".*\.1\..*"},
    ),
    "tied-embedding": ("granite", {"target_modules": ["embed_tokens"]}),
    "tied-head": ("t5", {"target_modules": ["lm_head", "v"], "modules_to_save": ["layer_norm"]}),
    "whole-mlp": ("gpt2-odd", {"target_modules": ["c_attn"], "modules_to_save": ["mlp", "wpe"]}),
    "resized": ("llama-odd", {"target_modules": ["o_proj"], "resize": 40}),
    "shrunk": ("gpt2-odd", {"target_modules": ["c_attn"], "resize": 33}),
    "by-pattern": (
        "t5",
        {"target_modules": ["q"], "layers_to_transform": 1, "layers_pattern": "layer"},
    ),
    "resized-whole": ("llama", {"modules_to_save": ["embed_tokens", "lm_head"], "resize": 35}),
    "resized-adapted": ("llama", {"target_modules": ["embed_tokens", "lm_head"], "resize": 35}),
}


def inputs_of(is_seq2seq):
    return {"input_ids": IDS} | ({"decoder_input_ids": IDS[:, :4]} if is_seq2seq else {})


def their_logits(model):
    return oracle.call(model, **inputs_of(model.config.is_encoder_decoder)).logits.detach().numpy()


def logits_of(model):
    has_encoder = isinstance(model.spec, EncoderDecoderSpec)
    inputs = {key: model.ops.tensor(x) for key, x in inputs_of(has_encoder).items()}
    return model.ops.numpy(model(**inputs).logits)


def _logits(mesh, source):
    return logits_of(polyshard.load(source, mesh))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.one_backend
def test_a_peft_folder_loads_and_both_exports_give_its_logits(backend, saved, case):
    import peft

    name, fields = CASES[case]
    expected = their_logits(tuning.save_adapter(saved(name), "adapter", **fields))
    model = polyshard.load("adapter", polyshard.init(backend))
    assert_close(logits_of(model), expected)
    polyshard.save(model, "checkpoint")
    assert_close(_logits(model.mesh, "checkpoint"), expected)
    cli_here("export", "checkpoint", "merged")
    assert_close(their_logits(oracle.load("merged")), expected)
    cli_here("export", "checkpoint", "again", "--adapter")
    base = oracle.load(saved(name), "float32")
    if "resize" in fields:
        base.resize_token_embeddings(fields["resize"])
    assert_close(their_logits(peft.PeftModel.from_pretrained(base, "again")), expected)
    assert_close(_logits(model.mesh, "again"), expected)


def test_generate_and_eval_take_the_tokenizer_from_the_base(capsys):
    chats.write_model()
    chats.write_tokenizer("base")
    tuning.save_adapter("base", "adapter").merge_and_unload().save_pretrained("merged")
    chats.write_tokenizer("merged")
    said = []
    for source in ("adapter", "merged", "base"):
        capsys.readouterr()
        cli_here("eval", source, "--data=text.txt", "--json", "--device=cpu")
        cli_here("generate", source, "--prompt=the", "--json", "--device=cpu")
        said.append([json.loads(line) for line in capsys.readouterr().out.splitlines()])
    assert said[0][0] == pytest.approx(said[1][0], rel=1e-5)
    assert said[0][1]["ids"] == said[1][1]["ids"] != said[2][1]["ids"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(
            ({key: value}, f"{key} is .*not supported; merge it")
            for key, value in {
                "use_dora": True,
                "bias": "all",
                "lora_bias": True,
                "layer_replication": [[0, 1]],
                "alora_invocation_tokens": [3],
                "init_lora_weights": "pissa_niter_4",
                "peft_type": "IA3",
                "task_type": "TOKEN_CLS",
                "loftq_config": {"loftq_bits": 4},
            }.items()
        ),
        ({"peft_version": "0.30.0", "a_later_field": 0}, "a_later_field is .*not supported"),
        ({"trainable_token_indices": [0]}, "do not fit the rows of model.embed_tokens"),
        ({"r": 4}, r"lora_A.weight of shape \(3, 16\) where \(4, 16\)"),
        ({"task_type": "SEQ_CLS"}, "neither its .* nor its base has a classifier's head"),
        ({"r": "3"}, "r is '3'"),
        ({"rank_pattern": {"(": 2}}, "no regular expression"),
        ({"target_modules": ["q_proj"]}, "disagree on whether model.layers.0.self_attn.v_proj"),
        ({"exclude_modules": ["v_proj"]}, "disagree on whether model.layers.0.self_attn.v_proj"),
        ({"layers_to_transform": 0}, "disagree on whether model.layers.1"),
        ({"target_parameters": ["mlp.down_proj.weight"]}, "disagree on whether .*down_proj"),
        ({"target_modules": []}, "disagree on whether"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save has lm_head, which .* lacks"),
        ({"base_model_name_or_path": None}, "does not name its base"),
        ({"base_model_name_or_path": "/gone/base"}, "base .* does not open.*base_model_name"),
        ({"base_model_name_or_path": "x" * 5000}, "does not open.*too long.*--base"),
        ({"base_model_name_or_path": "adapter"}, "is an adapter itself"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(saved, changes, message):
    tuning.save_adapter(saved("llama"), "adapter")
    config = Path("adapter/adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(InputError, match=message):
        polyshard.load("adapter", polyshard.init("torch"))


def test_pickled_weights_are_refused(saved):
    tuning.save_adapter(saved("llama"), "adapter").save_pretrained("old", safe_serialization=False)
    with pytest.raises(InputError, match="pickled weights are never loaded"):
        open_store("old")


def _own_loop(mesh, source, folder):
    model, ops = polyshard.load(source, mesh), mesh.backend
    before = logits_of(model)
    assert (
        polyshard.add_lora(model, r=3, dropout=0.3, targets=["v_proj", "o_proj", "lm_head"])
        is model
    )
    assert_close(logits_of(model), before)
    model.train()
    for _ in range(2):
        rows = ops.tensor(np.array_split(IDS, mesh.dp.size)[mesh.dp.rank])
        polyshard.forward_backward(model, input_ids=rows, labels=rows)
        for p in model.declared():
            assert p.trainable == ("lora_" in p.name) == (ops.grad(p.tensor) is not None)
            if p.trainable:
                with ops.no_grad():
                    ops.overwrite(p.tensor, p.tensor - ops.grad(p.tensor) * 0.1)
    model.eval()
    polyshard.save(model, folder)
    assert np.abs(logits_of(model) - before).max() > 0.01
    return logits_of(model), shards(p for p in model.declared() if p.trainable)


@pytest.mark.layouts("tp=2", "pp=2,dp=2")
@pytest.mark.one_backend
def test_add_lora_gives_the_same_run_in_a_loop_of_ones_own(ranks, layout, saved, tmp_path):
    source = saved("llama-odd")
    expected, factors = _own_loop(polyshard.init("torch"), source, "alone")
    logits, pieces = zip(*ranks.run(layout, _own_loop, source, tmp_path / "saved"), strict=True)
    assert_close(logits[0], expected)
    assert_close(merge(pieces), merge([factors]))
    assert Checkpoint(tmp_path / "saved").headers.keys() == merge([factors]).keys()
    cli_here("export", "saved", "adapter", "--adapter")
    assert_close(their_logits(oracle.load("adapter")), expected)


def test_factors_start_as_pefts_do_and_stay_in_fp32(saved):
    import torch

    spec = polyshard.LlamaSpec(**oracle.MODELS["llama"][1] | {"hidden_size": 256})
    model = polyshard.add_lora(polyshard.build(spec, polyshard.init("torch")), r=32)
    attention = model.model.layers[0].self_attn
    a, b = attention.k_proj.lora_A.weight, attention.k_proj.lora_B.weight
    assert 0.99 / 16 < a.abs().max() <= 1 / 16
    assert a.std().item() == pytest.approx(1 / 16 / 3**0.5, rel=0.03)
    assert not b.any()
    assert not torch.equal(a, attention.v_proj.lora_A.weight)

    model = polyshard.add_lora(polyshard.load(saved("llama"), model.mesh, precision="bf16"))
    model(input_ids=torch.tensor(IDS), labels=torch.tensor(IDS)).loss.backward()
    kinds = {(p.dtype, p.grad is not None) for p in model.parameters()}
    assert kinds == {(torch.bfloat16, False), (torch.float32, True)}
    polyshard.save(model, "saved")
    assert all("lora_" in name for name in Checkpoint(Path("saved")).headers)


def test_save_keeps_a_weight_of_the_base_that_has_changed(saved):
    model = polyshard.add_lora(polyshard.load(saved("llama"), polyshard.init("torch")))
    model.model.norm.weight.data *= 2
    polyshard.save(model, "saved")
    assert [key for key in runs.stored("saved") if "lora_" not in key] == [
        "weight:model.norm.weight"
    ]
    assert_close(_logits(model.mesh, "saved"), logits_of(model))


def test_save_loses_nothing_wherever_the_base_is_by_then(saved, monkeypatch, caplog):
    shutil.copytree(saved("llama"), base := Path("base").resolve())
    model = polyshard.add_lora(polyshard.load("base", polyshard.init("torch")))
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    polyshard.save(model, "small")
    assert all("lora_" in key for key in runs.stored("small"))
    shutil.rmtree(base)
    polyshard.save(model, "whole")
    assert "so it is saved too" in caplog.text
    assert_close(_logits(model.mesh, "whole"), logits_of(model))


def test_a_config_without_an_adapter_leaves_its_model_as_it_is(saved):
    shutil.copytree(saved("llama"), "model")
    Path("model/adapter_config.json").write_text("{}")
    assert_close(
        _logits(polyshard.init("torch"), "model"), their_logits(oracle.load(saved("llama")))
    )


def test_a_checkpoint_follows_its_base_and_notices_a_change(saved, capsys):
    shutil.copytree(saved("llama"), "here/base")
    model = polyshard.add_lora(polyshard.load("here/base", polyshard.init("torch")))
    polyshard.save(model, "here/saved")
    Path("here").rename("there")
    assert_close(_logits(model.mesh, "there/saved"), logits_of(model))
    tensors = load_file(file := "there/base/model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][-1, -1] += 1e-3
    save_file(tensors, file)
    assert "has other weights now" in refusal(capsys, "export", "there/saved", "merged")
    shutil.rmtree("there/base")
    assert "is not there any more" in refusal(capsys, "generate", "there/saved", "--prompt=a")


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("llama", {"targets": ["q_prj"]}, "matches no such layer.*q_proj"),
        ("llama", {"targets": ["qkv_proj"]}, "name its parts.*q_proj.*k_proj.*v_proj"),
        ("llama", {"targets": ["q_proj", "norm"]}, "has 'norm', which matches no such layer"),
        ("llama", {"targets": "*_proj"}, "no regular expression"),
        ("llama", {"targets": []}, "leaves no layer to adapt"),
        ("llama", {"targets": [1]}, "give names of modules"),
        ("llama", {"also_train": ["q_proj"]}, "fused into one tensor"),
        ("llama", {"r": 0}, "lora.r is 0"),
        ("llama", {"lora_alpha": 4}, "unknown key 'lora_alpha'; here that is called alpha"),
        ("t5", {"targets": ["embed_tokens"]}, "the encoder and the decoder of t5 share"),
    ],
)
def test_bad_keys_are_refused_and_leave_the_model_as_it_was(saved, name, keys, message):
    model = polyshard.load(saved(name), polyshard.init("torch"))
    with pytest.raises(InputError, match=message):
        polyshard.add_lora(model, **keys)
    assert all(p.requires_grad for p in model.parameters())
    with pytest.raises(InputError, match="has an adapter already"):
        polyshard.add_lora(polyshard.add_lora(model))


def test_only_an_adapter_with_a_base_is_exported_for_peft(saved, capsys):
    assert "has no adapter" in refusal(capsys, "export", saved("llama"), "out", "--adapter")
    model = polyshard.build(open_store(saved("llama")).spec(), polyshard.init("torch"))
    polyshard.save(polyshard.add_lora(model), "built")
    assert "has no base" in refusal(capsys, "export", "built", "out", "--adapter")
    cli_here("export", "built", "out")
    assert_close(their_logits(oracle.load("out")), logits_of(model))
