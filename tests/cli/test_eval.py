import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import polyshard
from polyshard.data.config import DataConfig
from polyshard.data.reading import DataReader
from polyshard.objectives.next_token import NextToken
from polyshard.objectives.objective import prepare
from polyshard.training.validation import measure
from polyshard_conformance.checks import assert_close
from tests import chats, oracle, runs
from tests.helpers import QUICK, cli, cli_here, column, refusal
from tests.runs import DPO, PAIRS

ROWS = [np.arange(n) * 7 % 32 for n in (3, 9, 6, 2, 8)]


def _evaluate(mesh, source, path):
    model, config = polyshard.load(source, mesh), DataConfig(path=str(path))
    model.train()
    objective, dataset = NextToken(), DataReader(config, model.spec, None).read(config.path)
    metrics, count = measure(objective, prepare(objective, model, 1), dataset)
    return metrics | {"tokens": count}


@pytest.mark.layouts("tp=1", "dp=2", "dp=4", "pp=2,dp=2", "tp=2,pp=2")
@pytest.mark.one_backend
def test_each_sample_counts_once(ranks, layout, saved, tmp_path):
    path, reference = tmp_path / "rows.jsonl", oracle.load(saved("gpt2-dropout"))
    path.write_text("\n".join(json.dumps({"input_ids": row.tolist()}) for row in ROWS))
    losses = [oracle.call(reference, input_ids=r[None], labels=r[None]).loss.item() for r in ROWS]
    loss = np.average(losses, weights=[len(row) - 1 for row in ROWS])
    for result in ranks.run(layout, _evaluate, saved("gpt2-dropout"), path):
        assert result == pytest.approx(
            {"loss": loss, "perplexity": np.exp(loss), "tokens": 23}, 1e-5
        )


@pytest.mark.slow
@pytest.mark.usefixtures("project")
def test_an_encoder_decoder_is_trained_evaluated_and_asked_from_its_run_folder(capsys):
    Path("pairs.tsv").write_text("en\tde\none\teins\ntwo\tzwei\n")
    model = 'model = {type = "t5", d_model = 32, d_kv = 8, d_ff = 32, num_layers = 1}'
    data = (
        'data = {path = "pairs.tsv", tokenizer = "bytes", columns = {source = "en", target = "de"}}'
    )
    Path("run.toml").write_text(f"{model}\n{data}\ndevice = 'cpu'\nout = 'run'")
    runs.train("train.steps=80", "train.batch_size=4", "train.lr=1e-2")
    capsys.readouterr()
    cli_here("generate", "run", "--prompt=two", "--prompt=one", "--device=cpu")
    assert capsys.readouterr().out == "zwei\neins\n"
    columns = ["--column", "source=en", "--column", "target=de"]
    done = cli(
        "eval", "run", "--data=pairs.tsv", *columns, "--dp=2", "--device=cpu", f"--backend={QUICK}"
    )
    assert done.stdout.startswith("loss 0.0")
    assert done.stdout.endswith("over 10 tokens\n")


@pytest.mark.slow
@pytest.mark.usefixtures("project")
def test_what_a_file_holds_is_shown_as_text(saved):
    Path("a\x1b[31m.csv").write_text("[bold]x\x1b[2J,y\n")
    done = cli("eval", saved("llama"), "--data", "a*.csv")
    assert done.returncode == 2
    assert "[bold]x" in done.stderr
    assert "\x1b" not in done.stderr


@pytest.mark.usefixtures("tuning_project")
def test_a_run_and_its_base_are_measured_on_the_same_tokens():
    chats.write_rows("rows.jsonl", [{"prompt": "say", "completion": " it again" * 9}] * 2)
    runs.train("train.lr=0", "train.steps=1", "data.path=rows.jsonl", "data.overlong=truncate")
    for data in ("rows.jsonl", "text.txt"):
        base, run = (polyshard.evaluate(x, data, device="cpu") for x in ("base", "run"))
        assert run == base


@pytest.mark.usefixtures("tuning_project")
@pytest.mark.parametrize(
    "start",
    [
        (),
        ("lora.r=2",),
        ("lora.r=2", "lora.also_train=norm"),
        ("model.from=first",),
        ('model={type="gpt2", n_embd=8, n_head=2, n_layer=1}', "data.tokenizer=bytes", "seed=3"),
    ],
    ids=["whole", "new-adapter", "also-train", "stored-adapter", "random"],
)
@pytest.mark.sampled
def test_pairs_are_scored_as_the_run_validated_them(backend, start, capsys):
    if "model.from=first" in start:
        runs.train("lora.r=2", "out=first")
    Path("held.csv").write_text(
        "prompt,chosen,rejected\nsay 31, 31, no\nsay no, no, 1\nhi, 7, no\n"
    )
    runs.train(*start, *DPO, "train.dpo_beta=0.3", "data.validation=held.csv")
    for folder in ("base", "first"):
        shutil.rmtree(folder, ignore_errors=True)
    capsys.readouterr()
    cli_here("eval", "run", "--data=held.csv", "--json", "--device=cpu", f"--backend={backend}")
    result = json.loads(capsys.readouterr().out)
    assert result.pop("pairs") == 3
    assert abs(result["reward_margin"]) > 1e-3
    assert_close(result, {name: column("run", f"val_{name}")[-1] for name in result})
    assert len(result) == 5
    assert "perplexity" in polyshard.evaluate("run", "text.txt", device="cpu")


@pytest.mark.slow
@pytest.mark.usefixtures("tuning_project")
def test_an_adapter_is_scored_against_its_base_and_a_plain_model_is_refused(capsys):
    runs.train("lora.r=2", *DPO, "data.validation=pairs.jsonl")
    polyshard.export("run", "adapter", adapter=True)
    result = polyshard.evaluate("adapter", PAIRS, device="cpu", backend=QUICK, dp=2)
    assert_close(result["reward_margin"], column("run", "val_reward_margin")[-1])
    assert "--column completion=chosen" in refusal(capsys, "eval", "base", "--data=pairs.jsonl")
    cli_here("eval", "base", "--data=pairs.jsonl", "--column=completion=chosen", "--device=cpu")
    assert "perplexity" in capsys.readouterr().out
