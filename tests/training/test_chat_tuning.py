"""Fine-tuning on chats, from the command to the export."""

import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import polyshard
from polyshard.training.config_file import read_config
from polyshard.training.run import Run
from polyshard_conformance.checks import assert_close
from tests import chats, oracle, runs
from tests.chats import CALL, CLOSE, END, SMOL, TEMPLATE, TOOLS, turns
from tests.helpers import QUICK, cli, cli_here, column, long, merge, refusal, shards, three_ranks

pytestmark = pytest.mark.usefixtures("project")

CALLED = '<tool_call>{"name": "stock", "arguments": {"part": "bolt"}}</tool_call>'


@pytest.mark.slow
@pytest.mark.parametrize("model", ["tiny", long(SMOL)])
def test_smollm2_learns_from_chats_with_tools_as_it_does_in_trl(model):
    import datasets
    import torch
    import transformers
    import trl

    if model == "tiny":
        chats.write_tiny_smol(model)
    calling = {"role": "assistant", "content": CALLED, "tool_calls": [CALL]}
    result = {"role": "tool", "content": "9"}
    told = {"role": "system", "content": json.dumps(TOOLS)}  # its template has no place for them
    chat = [told, *turns("Bolts?"), calling, result, turns("", "Nine.")[1]]
    rows = [
        {"messages": chat, "tools": TOOLS},
        {"messages": turns("Who are you?", "The storekeeper."), "tools": None},
    ]
    settings = [
        "train.epochs=3",
        "train.batch_size=2",
        "train.lr=3e-4",
        "train.lr_schedule=constant",
    ]
    settings += [f"model.from={model}", f"data.path={chats.write_rows('chats.jsonl', rows)}"]
    cli_here("train", *settings, "--device=cpu")
    out = f"runs/{Path(model).name}-chats"

    # TRL finds the answers only by generation tags, so its template gets them.
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    body = "message['content'] + '<|im_end|>' + '\n'}}"
    tagged = "''}}{% if message.role == 'assistant' %}{% generation %}{{@{% endgeneration %}"
    tagged = (tagged + "{% else %}{{@{% endif %}").replace("@", body)
    tokenizer.chat_template = tokenizer.chat_template.replace(body, tagged)
    same = {"adam_beta2": 0.95, "weight_decay": 0.1, "lr_scheduler_type": "constant"}
    same |= {"learning_rate": 3e-4, "per_device_train_batch_size": 2, "num_train_epochs": 3}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no"}
    peer = trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
        trl.SFTConfig("trl", assistant_only_loss=True, logging_steps=1, **same, **plain),
        train_dataset=datasets.Dataset.from_json("chats.jsonl", cache_dir="cache"),
        processing_class=tokenizer,
    )
    dataset = Run.read(read_config(None, settings)).dataset
    for sample, theirs in zip(dataset.in_order(0, 2), peer.train_dataset, strict=True):
        assert sample.input_ids.tolist() == theirs["input_ids"]
        assert sample.targets.tolist() == [*theirs["labels"][1:], -100]
    peer.train()
    losses = [line["loss"] for line in peer.state.log_history if "loss" in line]
    assert_close(column(out, "loss"), losses, 1e-4)
    if model == "tiny":  # which learns no answer in three steps
        return

    cli_here("export", out, "tuned")
    chat = transformers.pipeline("text-generation", "tuned", device="cpu")
    question = chat.tokenizer.apply_chat_template(
        rows[1]["messages"][:1], add_generation_prompt=True, return_tensors="pt"
    )
    ids = chat.model.generate(**question, max_new_tokens=20)[0, question["input_ids"].shape[1] :]
    assert chat.tokenizer.decode(ids) == "The storekeeper.<|im_end|>"


def tune(*settings, rows=None):
    rows = rows or [{"messages": turns("a", "yes", "b", "no")}]
    if not Path("base").exists():
        chats.write_model(vocab_size=258)
        chats.write_tokenizer()
    given = [
        "model.from=base",
        "data.tokenizer=tokenizer",
        "device=cpu",
        "out=run",
        "train.lr=0.02",
    ]
    given += [f"data.path={chats.write_rows('a.jsonl', rows)}", "train.batch_size=1"]
    cli_here("train", *given, *settings)


@pytest.mark.parametrize("end", ["</s>", "<|close|>"])
def test_a_base_model_grows_learns_to_stop_and_converses(end, capsys, monkeypatch):
    import transformers

    chats.write_model(vocab_size=258)
    chats.write_tokenizer(eos_token=end)
    tune("train.steps=60", "train.save_every=0")
    assert "the vocabulary grows from 258 to 260 tokens" in capsys.readouterr().err
    cli_here("export", "run", "exported")
    exported = transformers.AutoModelForCausalLM.from_pretrained("exported")
    assert exported.lm_head.weight.shape == exported.model.embed_tokens.weight.shape == (260, 32)
    assert exported.generation_config.eos_token_id == [END, CLOSE]
    capsys.readouterr()
    monkeypatch.setattr("sys.stdin", io.StringIO("a\n\nb\n"))
    sys.stdin.isatty = lambda: True
    cli_here("generate", "run", "--chat", "--device=cpu", "--json")
    answers = [json.loads(line)["ids"] for line in capsys.readouterr().out.splitlines()]
    assert answers == [[*b"yes", CLOSE], [*b"no", CLOSE]]


def test_a_runs_export_has_the_generation_settings_and_the_template_that_it_had():
    import transformers

    settings = {"do_sample": True, "temperature": 0.6, "repetition_penalty": 1.1}
    Path(chats.write_model(), "generation_config.json").write_text(json.dumps(settings))
    chats.write_tokenizer()
    tune("train.steps=1")
    cli_here("export", "run", "exported")
    assert (
        settings.items() <= vars(transformers.GenerationConfig.from_pretrained("exported")).items()
    )
    assert transformers.AutoTokenizer.from_pretrained("exported").chat_template == TEMPLATE


@pytest.mark.parametrize("prompt", ["a long question", "<s>a long question"])
def test_a_prompt_gets_one_start_token_and_the_length_that_rope_allows(prompt, capsys):
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}
    chats.write_model(max_position_embeddings=8, rope_parameters=rope, initializer_range=0.5)
    chats.write_tokenizer("base")
    flags = f"--prompt={prompt}", "--max-new-tokens=8", "--json", "--device=cpu"
    cli_here("generate", "base", *flags)
    expected = oracle.greedy(oracle.load("base"), [[chats.START, *b"a long question"]], 8)
    assert [json.loads(capsys.readouterr().out)["ids"]] == expected


@pytest.mark.slow
@pytest.mark.one_backend("paddle")
def test_a_conversation_on_several_ranks_has_a_system_message(backend):
    rows = [
        {"messages": [{"role": "system", "content": x}, *turns("?", x, "?", x * 2)]} for x in "mn"
    ]
    tune("train.steps=120", "train.batch_size=2", "train.lr=0.01", "train.save_every=0", rows=rows)
    flags = "--chat", "--system=n", "--tp=2", f"--backend={backend}", "--device=cpu"
    done = cli("generate", "run", *flags, input="?\n?\n")
    assert (done.returncode, done.stdout) == (0, "n\nnn\n"), done.stderr


def _start(mesh, source, zero):
    parallel = mesh.layout.degrees | {"zero": zero}
    data = {"path": str(source.with_name("a.jsonl")), "tokenizer": "bytes", "seq_len": 8}
    sections = {"model": {"from": source}, "data": data, "parallel": parallel}
    return shards(Run.read(read_config(sections | {"out": "-"})).trainer(mesh).masters.weights)


@pytest.mark.layouts("tp=1", "tp=2,pp=2", three_ranks("dp=3"))
@pytest.mark.parametrize("name", ["llama-odd", "gpt2-odd", "t5-odd"])
@pytest.mark.sampled
def test_new_rows_are_the_mean_of_the_old_in_any_layout(ranks, layout, saved, name, tmp_path):
    source = shutil.copytree(saved(name), tmp_path / "model")
    chats.write_rows(tmp_path / "a.jsonl", [{"source": "a", "target": "b"}])
    grown = merge(ranks.run(layout, _start, source, 3 * ("dp" in layout)))
    stored = {k: v.numpy() for k, v in oracle.load(source).state_dict().items() if k in grown}
    for key, old in stored.items():
        if old.shape[0] == 37:
            stored[key] = np.concatenate([old, old.mean(0, keepdims=True).repeat(256 - 37, 0)])
    assert_close(grown, stored, 1e-7)


@pytest.mark.parametrize("source", ["own.jinja", "own.json", "other"])
def test_a_chat_template_comes_from_a_file_or_a_model_and_is_kept(source, capsys):
    template = TEMPLATE.replace("{{ m.role }}", "{{ m.role }}!").replace(
        "assistant\n", "assistant!\n"
    )
    Path("own.jinja").write_text(template)
    chats.write_rows("own.json", [{"chat_template": {"default": template}}])
    chats.write_tokenizer("other", template)
    tune(f"data.chat_template={source}", "train.steps=2", "train.stop_after=1")
    assert "assistant!\\n\u27e6yes<|close|>\u27e7" in capsys.readouterr().err
    shutil.rmtree("base")
    Path("base").mkdir()
    tune(f"data.chat_template={source}", "train.steps=2")
    assert "resuming after step 1" in capsys.readouterr().err
    assert polyshard.load_tokenizer("run").chat.templates == {"default": template}


def test_a_source_without_a_chat_template_is_refused(capsys):
    for source, message in {
        "absent.jinja": "does not exist",
        "text.txt": "has no chat template",
        "chatml": "data.chat_template names a .jinja file or a model",
    }.items():
        assert message in refusal(capsys, "train", "run.toml", f"data.chat_template={source}")


WATCHED = """
import sys
from polyshard.cli import main
try:
    main()
finally:
    print("imported:", *(name for name in ("torch", "transformers") if name in sys.modules))
"""


@pytest.mark.slow
@pytest.mark.skipif(QUICK == "torch", reason="it needs a backend other than torch")
def test_only_the_process_that_tokenises_imports_transformers_and_none_torch():
    chats.write_tokenizer(chats.write_model())
    chats.write_rows("a.jsonl", [{"messages": turns("one", "two")}])
    for out, imported in (("first", "imported: transformers"), ("second", "imported:")):
        words = ["model.from=base", "data.path=a.jsonl", "train.steps=1", f"backend={QUICK}"]
        command = [sys.executable, "-c", WATCHED, "train", *words, f"out={out}"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert done.stdout.splitlines()[-1] == imported, done.stderr
        assert done.stderr.startswith("llama with")


def test_changed_tokens_stop_a_released_run_until_the_change_is_allowed(capsys):
    shutil.copytree(Path(runs.__file__).with_name("weights") / "version-1", ".", dirs_exist_ok=True)
    Path("text.txt").write_text(Path("text.txt").read_text() + "!")
    before = column("run", "loss")
    message = refusal(capsys, "train", "run.toml")
    assert "their tokenisation has been corrected" in message
    assert "set data.allow_change=true" in message
    assert runs.train("data.allow_change=true")[:3] == before
    assert "which data.allow_change permits" in capsys.readouterr().err
    assert "seed was" in refusal(capsys, "train", "run.toml", "data.allow_change=true", "seed=9")
