"""Fine-tuning runs that earlier releases stored go on along their own curves.

`stored_runs/` is never edited. Commit 19f6e10 wrote `first-release`, and commit 6828e30 the other
runs. Each left `lr` and `weight_decay` at the defaults of its day, and stopped after step 3.
`expected.json` has the first eight steps as those commits trained them.
"""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

import polyshard
from polyshard_conformance.checks import assert_close
from tests.helpers import cli_here, column, refusal

STORED = Path(__file__).with_name("stored_runs")
EXPECTED = json.loads((STORED / "expected.json").read_text())
COMMON = "device=cpu", "data.tokenizer=bytes", "train.batch_size=2"
DPO = *COMMON, "model.from=base", "train.objective=dpo", "data.path=pairs.jsonl", "out=dpo"


@pytest.fixture(autouse=True)
def in_a_copy(project, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, project / "copy"))


def check_curve(out, name=None):
    for key, expected in EXPECTED[name or out].items():
        assert_close({key: column(out, key)}, {key: expected})
    assert column(out, "lr") == pytest.approx(EXPECTED[name or out]["lr"], rel=1e-9)


@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.sampled
def test_a_run_goes_on_from_its_folder_and_then_needs_nothing_else(backend, name, monkeypatch):
    monkeypatch.chdir("..")
    flags = f"--backend={backend}", "--device=cpu"
    more = ["train.steps=8"] if name == "dpo" else []
    cli_here("train", f"copy/{name}", *flags, "train.stop_after=4")
    for other in {"base", *EXPECTED} - {name}:
        shutil.rmtree(f"copy/{other}")
    cli_here("train", f"copy/{name}", *flags, *more, "train.stop_after=8")
    check_curve(f"copy/{name}", name)


def test_the_same_command_keeps_the_old_defaults_and_the_best_step():
    lora = "model.from=base", "lora.r=2", "lora.dropout=0.1", "data.path=rows.jsonl", "out=lora"
    cli_here("train", *COMMON, *lora, "train.stop_after=8", "train.lr=3e-4", "train.keep=1")
    check_curve("lora")
    assert Path("lora/best").resolve().name == "step-00000006"
    cli_here("train", *DPO, "train.steps=8")
    check_curve("dpo")


def test_a_base_that_an_older_adapter_names_is_not_pruned():
    before = polyshard.evaluate("lora-on-dpo", "rows.jsonl", device="cpu")
    cli_here("train", *DPO, "train.steps=8", "train.keep=1", "train.save_every=1")
    assert sorted(path.name[-1] for path in Path("dpo/checkpoints").iterdir()) == ["3", "8"]
    assert polyshard.evaluate("lora-on-dpo", "rows.jsonl", device="cpu") == before


def test_a_reference_that_changed_outside_the_hashed_corners_is_refused(capsys):
    margin = polyshard.evaluate("dpo", "pairs.jsonl", device="cpu")["reward_margin"]
    assert margin > 0
    tensors = load_file("base/model.safetensors")
    tensors["lm_head.weight"][4:] *= 1.01
    save_file(tensors, "base/model.safetensors")
    record = Path("dpo/run.json").read_bytes()
    assert "has other weights than when" in refusal(capsys, "train", *DPO, "train.steps=8")
    assert Path("dpo/run.json").read_bytes() == record
    with pytest.raises(ValueError, match="has other weights than when"):
        polyshard.evaluate("dpo", [{"prompt": "new", "chosen": "a", "rejected": "b"}], device="cpu")
    moved = polyshard.evaluate("dpo", "pairs.jsonl", device="cpu", base=STORED / "base")
    assert moved["reward_margin"] == margin


def test_a_command_that_takes_no_step_keeps_the_base_and_links_the_best():
    for name in ("dpo", "lora"):
        cli_here("train", name, "--device=cpu", "train.stop_after=3")
    shutil.rmtree("base")
    assert polyshard.evaluate("lora/best", "rows.jsonl", device="cpu")["loss"] == pytest.approx(
        column("lora", "val_loss")[-1]
    )
    cli_here("train", "dpo", "--device=cpu", "train.steps=8")
    check_curve("dpo")
