import json
from pathlib import Path

import numpy as np
import pytest

import polyshard
from polyshard.data.config import DataConfig
from polyshard.data.reading import DataReader
from polyshard.training.trainer import evaluate
from tests import oracle, runs
from tests.helpers import QUICK, cli, cli_here

ROWS = [np.arange(n) * 7 % 32 for n in (3, 9, 6, 2, 8)]


def _evaluate(mesh, source, path):
    model, config = polyshard.load(source, mesh), DataConfig(path=str(path))
    return evaluate(
        model.train() or model, DataReader(config, model.spec, None).read(config.path), 1
    )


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
