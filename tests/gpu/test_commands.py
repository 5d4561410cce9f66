"""The main job on the device, in bf16, through the commands."""

import json
from pathlib import Path

import numpy as np
import pytest

from polyshard_conformance.ranks import DEVICE
from tests.chats import write_model, write_tokenizer
from tests.gpu.cases import ROOT, SETTINGS, TRAIN, WHERE
from tests.helpers import cli, cli_here, column

pytestmark = pytest.mark.gpu


def test_a_run_resumes_on_another_layout_and_then_generates(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    cli_here(*TRAIN, *SETTINGS, "out=whole")
    cli_here(*TRAIN, *SETTINGS, "out=run", "train.stop_after=3")
    done = cli(*TRAIN, *SETTINGS, "out=run", "--dp=2", "parallel.zero=1")
    assert done.returncode == 0, done.stderr
    assert "resuming after step 3" in done.stderr
    np.testing.assert_allclose(column("run", "loss"), column("whole", "loss"), 0.01)

    cli_here("export", "run", "exported", "--dtype=bf16")
    capsys.readouterr()
    for flags in (["--device=cpu", "--precision=fp32"], [WHERE, "--precision=bf16"]):
        cli_here("eval", "exported", f"--data={ROOT / 'LICENSE'}", "--seq-len=64", "--json", *flags)
    exact, narrow = (json.loads(line)["loss"] for line in capsys.readouterr().out.splitlines())
    assert narrow == pytest.approx(exact, rel=0.01)

    prompts = "--prompt=The", "--prompt=Apache License", "--max-new-tokens=5", "--top-p=0.9"
    cli_here("generate", "exported", *prompts, "--json", WHERE, "--precision=bf16")
    assert [len(json.loads(x)["ids"]) for x in capsys.readouterr().out.splitlines()] == [5, 5]


def test_a_run_on_chats_grows_its_vocabulary_and_is_traced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = write_tokenizer(write_model(vocab_size=258))
    run = "train", f"model.from={model}", f"data.path={ROOT / 'examples/chats.jsonl'}"
    run += "train.epochs=0.5", "train.batch_size=4"
    cli_here(*run, "out=exact", "--device=cpu", "train.precision=fp32")
    cli_here(*run, "out=run", WHERE, "train.precision=bf16", "train.profile=[2, 3]")
    np.testing.assert_allclose(column("run", "loss"), column("exact", "loss"), 0.01)
    kinds = {
        event.get("cat") for event in json.loads(Path("run/trace.json").read_text())["traceEvents"]
    }
    assert ("cpu_op" if DEVICE == "cpu" else "kernel") in kinds
