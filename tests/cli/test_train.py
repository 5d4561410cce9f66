import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from polyshard.launch import launcher
from polyshard.training.config_file import read_config
from polyshard_conformance.checks import assert_close
from tests import oracle, runs
from tests.helpers import QUICK, cli, cli_here, column, refusal

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("project")]


def losses_in_this_process(*overrides):
    return runs.train("out=alone", *overrides)


def test_flags_choose_the_backend_and_layout_and_not_the_result():
    flags = ["--backend", QUICK, "--pp", 2]
    done = cli("train", "run.toml", "seed=4", "parallel.layers=[1,1]", *flags)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("step 8: loss ")
    assert len(done.stdout.splitlines()) == 1
    assert done.stderr.startswith("gpt2 with 11,200 parameters")  # and no framework's chatter
    assert f"\n{QUICK} " in done.stderr
    assert done.stderr.count("wte, wpe, drop, h.0") == done.stderr.count("h.1, ln_f, lm_head") == 1
    assert column("run", "step") == list(range(1, 9))
    assert min(column("run", "tokens_per_s")) > 0
    assert json.loads(Path("run/run.json").read_text())["model"]["vocab_size"] == 256
    losses = losses_in_this_process("seed=4")
    assert_close(column("run", "loss"), losses)
    assert losses[-1] < losses[0] - 0.5


@pytest.mark.only("paddle", "oneflow")  # an example does so on torch
@pytest.mark.one_backend
def test_it_joins_torchruns_job(backend):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={launcher._free_ports()}"]
    command = [*torchrun, "-m", "polyshard", "train", "run.toml", "--backend", backend, "--dp=2"]
    subprocess.run(command, check=True, timeout=120)
    assert_close(column("run", "loss"), losses_in_this_process())


def test_rows_and_saved_weights_give_transformers_metrics(saved):
    rows = [(np.arange(n) + n, np.arange(n) + 1) for n in (3, 9, 6)]
    lines = [json.dumps({"input_ids": i.tolist(), "labels": t.tolist()}) for i, t in rows]
    Path("rows.JSONL").write_text("\n".join(lines))
    config = f"model.from = '{saved('llama')}'\ndata.path = 'rows.JSONL'\nout = 'run'"
    Path("run.toml").write_text(config)
    overrides = ["train.steps=3", "train.batch_size=3", "train.lr_schedule=constant"]
    overrides += ["train.lr=3e-4", "train.weight_decay=0.1"]
    cli_here("train", "run.toml", *overrides)
    settings = read_config(Path("run.toml"), overrides).train
    expected = oracle.train(saved("llama"), [rows] * 3, settings)
    assert_close(column("run", "loss"), expected["losses"])
    assert_close(column("run", "grad_norm"), expected["norms"])


@pytest.mark.long
def test_smollm2_fine_tunes_on_text():
    Path("run.toml").write_text("model.from = 'HuggingFaceTB/SmolLM2-135M'\ndata.path = 'text.txt'")
    overrides = ["data.seq_len=16", "train.steps=5", "train.batch_size=2", "train.lr=1e-4"]
    done = cli("train", "run.toml", *overrides, "--tp", 2, "--device", "cpu")
    assert done.returncode == 0, done.stderr
    losses = column("runs/run", "loss")
    assert losses[-1] < losses[0] - 1 < 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.toml", "absent.toml does not exist"),
        ("text.txt", "text.txt is not valid TOML"),
        ("run.toml train.stepz=1", "did you mean 'steps'"),
        ("run.toml model.n_embed=8", "did you mean 'n_embd'"),
        ("run.toml model.type=bert", "choose from deepseek_v3, ernie4_5, ernie4_5_moe, gemma2, "),
        ("run.toml --backend jax", "choose from oneflow, paddle, torch"),
        ("run.toml --device tpu", "choose from auto, cpu, cuda, cuda:0"),
        ("run.toml data.path=absent.txt", "absent.txt does not exist"),
        ("run.toml data.path=~nobody-here/a", "does not exist"),
        ("run.toml out=", "give the path of a folder"),
        ("run.toml data.validation=absent*", "absent* does not exist"),
        ("run.toml --tp 5", "use tp <= 4"),
        ("run.toml --pp 3", "use pp <= 2"),
        ("run.toml --pp 2 parallel.layers=[2,2]", "such as"),
        ("run.toml model.vocab_size=100 --tp 2", "a model.vocab_size of 256"),
        ("run.toml data.seq_len=33 --pp 2", "use 32 or fewer"),
        ("run.toml out=text.txt/run", "not a writable folder"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_nothing(project, capsys, arguments, message):
    assert message in refusal(capsys, "train", *arguments.split())
    assert sorted(path.name for path in project.iterdir()) == ["run.toml", "text.txt"]


def test_a_mistake_exits_with_2():
    done = cli("train", "absent.toml")
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert done.stderr.startswith("error: absent.toml does not exist")


def test_a_mistake_that_only_ranks_can_find_is_shown_once(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = cli("train", "run.toml", "--device", "cuda", "--tp", 2, "--backend", QUICK)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert "use device 'cpu'" in done.stderr


def test_a_run_that_diverges_stops_and_keeps_its_metrics():
    done = cli("train", "run.toml", "train.lr=1e30")
    assert done.returncode == 1
    assert "try a train.lr below" in done.stderr
    assert column("run", "step") == [1]
    assert np.isfinite(column("run", "loss")).all()
