"""Validation, the best checkpoint, and stopping early."""

import errno
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import polyshard
from polyshard.training.config_file import read_values
from polyshard_conformance.checks import assert_close
from tests import chats, runs
from tests.helpers import QUICK, cli, column, long, names_in, refusal
from tests.weights.test_checkpoints import flip

pytestmark = pytest.mark.usefixtures("overfitting")


@pytest.fixture
def overfitting(project):
    """The held-out text shares only some letters with the training text, so its loss turns."""
    Path("held.txt").write_text("a quick brown fox jumps over the lazy dog. " * 2)
    Path("run.toml").write_text(
        runs.CONFIG.replace("steps = 8", "steps = 20\neval_every = 2\nsave_every = 5\nkeep = 1")
        .replace("lr = 1e-2", 'lr = 2e-2\nlr_schedule = "constant"')
        .replace("[data]", '[data]\nvalidation = "held.txt"')
    )


def lowest(out="run"):
    return min((x, step) for step, x in enumerate(column(out, "val_loss"), 1) if x)


def loss_of(source, data="held.txt"):
    return polyshard.evaluate(source, data, device="cpu")["loss"]


def saved_steps():
    return sorted(int(name[5:]) for name in names_in("run/checkpoints"))


def test_the_best_checkpoint_is_kept_and_named(capsys):
    runs.train()
    loss, step = lowest()
    assert 2 < step < 14
    assert saved_steps() == [step, 20]
    assert column("run", "step") == list(range(1, 21))
    last_line = capsys.readouterr().out.splitlines()[-1]
    assert last_line.endswith(
        f"the best is step {step}, with validation loss {loss:.4f}, in run/best"
    )
    Path("run").rename("moved")
    polyshard.export("moved/best", "exported")
    assert_close([loss_of("moved/best"), loss_of("exported")], [loss] * 2)
    runs.train('model={from="moved/best"}', "train.steps=1")
    initial = json.loads(Path("run/run.json").read_text())["initial_validation"]
    assert_close(initial["val_loss"], loss)
    assert f"step 0: validation loss {loss:.4f}" in capsys.readouterr().err


@pytest.mark.slow
def test_the_best_and_the_patience_survive_a_resume_on_another_layout():
    runs.train("out=unbroken", "train.patience=3")
    loss, step = lowest("unbroken")
    assert len(column("unbroken", "step")) == step + 6
    runs.train("train.patience=3", f"train.stop_after={step + 3}")
    done = cli("train", "run", f"--backend={QUICK}", "--pp=2", "--device=cpu")
    assert "stopped after 3 validation(s) without a new best" in done.stdout, done.stderr
    assert saved_steps() == [step, step + 6]
    assert_close(loss_of("run/best"), loss)


def test_a_run_that_is_out_of_patience_goes_on_only_with_more(capsys):
    stopped = len(runs.train("train.patience=1"))
    assert len(runs.train()) == stopped
    assert "raise train.patience" in refusal(capsys, "train", "run.toml", "train.steps=30")
    assert len(runs.train("train.patience=2")) == stopped + 2
    assert len(runs.train("train.patience=0")) == 20


def test_with_new_validation_data_the_best_is_measured_again(capsys):
    runs.train("train.stop_after=16")
    _, step = lowest()
    Path("other.txt").write_text("JUST 0THER 51GN5, ALL 0VER! " * 3)
    expected = runs.train("out=unbroken")
    assert runs.train("data.validation=other.txt") == expected
    assert saved_steps() == [step, 20]
    assert f"validation loss {loss_of('run/best', 'other.txt'):.4f}, in" in capsys.readouterr().out


def test_a_damaged_best_gives_way_to_the_best_that_is_left():
    runs.train("train.keep=2", "train.save_every=2", "train.stop_after=4")
    flip(Path("run/best/weights-00000.safetensors"))
    runs.train("train.keep=2", "train.save_every=2", "train.stop_after=3")
    assert Path("run/best").resolve().name == "step-00000002"


def test_only_the_runs_own_best_is_replaced(capsys):
    runs.train("out=first", "train.stop_after=2")
    shutil.copytree("first", "run")  # which turns the link into a folder
    Path("run/best/notes.txt").write_text("mine")
    assert "would write to run/best" in refusal(capsys, "train", "run.toml")
    Path("run/best/notes.txt").unlink()
    runs.train()
    assert_close(loss_of("run/best"), lowest()[0])


def test_the_best_is_found_without_its_link_and_evicts_no_other(monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EOPNOTSUPP, "no links here")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "symlink_to", refuse)
        runs.train("train.keep=4", "train.eval_every=1")
    loss, step = lowest()
    assert saved_steps() == sorted({step, 5, 10, 15, 20})
    assert_close(loss_of("run/best"), loss)
    runs.train("train.keep=4", "train.eval_every=1")
    assert Path("run/best").resolve().name == f"step-{step:08}"


def test_a_copy_that_the_user_has_called_best_stays():
    runs.write_project(Path())
    runs.train("train.stop_after=1", "train.keep=1")
    shutil.copytree("run/checkpoints/step-00000001", "run/best")
    before = runs.stored("run/best")
    runs.train()
    assert_close(runs.stored("run/best"), before, 0)


def test_a_run_without_validation_says_why_it_has_no_best(capsys):
    runs.write_project(Path())
    runs.train("train.steps=1")
    assert "no best checkpoint" in refusal(capsys, "export", "run/best", "exported")
    assert "patience has no effect" in refusal(capsys, "train", "run.toml", "train.patience=2")
    given = "train.patience=2", "data.validation=held.txt", "out=other"
    assert "set train.eval_every" in refusal(capsys, "train", "run.toml", *given)


@pytest.mark.parametrize("dp", [1, pytest.param(2, marks=pytest.mark.slow), long(3)])
def test_on_step_can_stop_the_run_at_its_step(dp):
    def stop(metrics):
        if metrics["step"] == 3:
            raise polyshard.StopTraining

    config = read_values(Path("run.toml"), [f"parallel.dp={dp}", f"backend={QUICK}"])
    last = polyshard.train(config, stop)
    assert (last["step"], last["loss"]) == (3, column("run", "loss")[-1])
    assert saved_steps() == [2, 3]
    assert_close(runs.train("train.stop_after=5"), runs.train("train.stop_after=5", "out=unbroken"))


def test_a_validation_loss_that_is_not_finite_loses_no_step():
    """This weight decay doubles the embedding, so that one large row soon overflows fp16."""
    from safetensors.numpy import load_file, save_file

    chats.write_model(tie_word_embeddings=False)
    tensors = load_file("base/model.safetensors")
    tensors["model.embed_tokens.weight"][ord("Z")] = np.float32(4e4)
    save_file(tensors, "base/model.safetensors")
    Path("held.txt").write_text("the Z run")
    given = 'model={from="base"}', "data.seq_len=32", "train.precision=fp16", "train.eval_every=8"
    given += "train.lr=1e-4", "train.weight_decay=3e4", 'train.freeze=["*.layers", "lm_head"]'
    with pytest.raises(RuntimeError, match="step 8 is saved in run/checkpoints/step-00000008"):
        runs.train(*given)
    assert (saved_steps(), len(column("run", "loss"))) == ([8], 8)
