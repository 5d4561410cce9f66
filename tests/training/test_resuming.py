"""Whatever interrupts a run, running it again gives the unbroken one."""

import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from polyshard_conformance.checks import assert_close
from tests import runs
from tests.helpers import ONEFLOW_OR_TORCH, QUICK, cli, cli_here, column, command, long, wait_for
from tests.weights.test_checkpoints import flip

pytestmark = pytest.mark.usefixtures("project")

ROOT = Path(__file__).parents[2]


def saved_steps(out="run"):
    return sorted(
        path.name.removeprefix("step-0000000") for path in Path(out, "checkpoints").iterdir()
    )


def start(*arguments):
    """A long run that has made some steps."""
    words = command(
        "train", "run.toml", "train.steps=99999", "train.lr_schedule=constant", *arguments
    )
    process = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    metrics = Path("run/metrics.jsonl")
    wait_for(lambda: metrics.exists() and metrics.read_text().count("\n") > 3)
    return process


def ranks_of(process):
    return subprocess.check_output(["pgrep", "-P", str(process.pid)], text=True).split()


@pytest.mark.slow
def test_a_relay_over_frameworks_and_layouts_is_the_unbroken_run():
    common = ["model.n_layer=3", "train.steps=12", "train.batch_size=4"]
    legs = [
        "--backend=paddle --tp=2 --pp=2 train.stop_after=3",
        f"--backend={ONEFLOW_OR_TORCH} --pp=3 parallel.schedule=zero-bubble train.stop_after=6",
        "--backend=paddle --cp=3 parallel.zero=2 train.stop_after=9",
        "--backend=torch --dp=2 parallel.zero=3",
    ]
    for i, leg in enumerate(legs):
        done = cli("train", "run.toml", *common, *leg.split())
        assert done.returncode == 0, done.stderr
        assert (f"resuming after step {3 * i}" in done.stderr) == (i > 0)
    assert column("run", "step") == list(range(1, 13))
    assert_close(column("run", "loss"), runs.train(*common, "out=unbroken"))


@pytest.mark.parametrize("more", ["seed=1", "train.dropout=native"])
@pytest.mark.sampled
def test_resuming_in_place_is_exact(backend, more, capsys):
    common = [f"backend={backend}", "train.steps=15", "train.batch_size=2", more]
    assert len(runs.train(*common, "train.stop_after=7")) == 7
    assert runs.train(*common) == runs.train(*common, "out=unbroken")
    assert column("run", "lr") == column("unbroken", "lr")
    assert "resuming after step 7" in capsys.readouterr().err
    assert_close(runs.stored("run"), runs.stored("unbroken"), 0)


def test_the_loss_scale_is_resumed(monkeypatch, capsys):
    monkeypatch.setattr("polyshard.core.optim.loss_scaling.LOSS_SCALE_PATIENCE", 3)
    monkeypatch.setattr("polyshard.core.optim.loss_scaling.FIRST_LOSS_SCALE", 2.0)
    runs.train("train.precision=fp16", "train.stop_after=4")
    assert runs.train("train.precision=fp16") == runs.train("train.precision=fp16", "out=unbroken")
    assert column("run", "loss_scale") == [2, 2, 2, 4, 4, 4, 8, 8]
    assert "resuming after step 4" in capsys.readouterr().err


def test_old_checkpoints_are_pruned_and_a_finished_run_is_left_alone(capsys):
    losses = runs.train("train.save_every=3", "train.keep=2")
    assert saved_steps() == ["6", "8"]
    assert runs.train() == losses
    assert "step 8: nothing left to do" in capsys.readouterr().out
    assert runs.train("train.steps=10")[:8] == losses
    assert "train.steps was 8, and is now 10" in capsys.readouterr().err


def test_the_curves_are_drawn(tmp_path_factory, monkeypatch):
    monkeypatch.undo()  # which brings matplotlib back
    monkeypatch.chdir(folder := tmp_path_factory.mktemp("plot"))
    runs.write_project(folder)
    runs.train("train.steps=2", "data.validation=text.txt")
    assert Path("run/loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.n_layer=3", "model.n_layer was 2 and is now 3"),
        ("model.resid_pdrop=0.2", "model.resid_pdrop was 0.1 and is now 0.2"),
        ("data.path=run.toml", r"data.path \(its tokens\) was"),
        ("data.seq_len=8", "data.seq_len was 32 and is now 8"),
        ("seed=1", "seed was 0 and is now 1"),
        ("train.batch_size=4", "train.batch_size was 5"),
    ],
)
def test_another_model_or_data_set_is_refused(change, message):
    losses = runs.train("train.stop_after=2")
    with pytest.raises(ValueError, match=message):
        runs.train(change)
    assert column("run", "loss") == losses


def test_a_run_and_its_data_may_move(capsys):
    runs.train("train.stop_after=2")
    Path("run").rename("moved")
    Path("copy.txt").write_bytes(Path("text.txt").read_text().encode("utf-16"))
    assert runs.train("out=moved", "data.path=copy.txt") == runs.train()
    assert "resuming after step 2" in capsys.readouterr().err


def test_a_damaged_checkpoint_is_named_kept_and_passed_over(capsys):
    runs.train("train.save_every=2", "train.stop_after=6")
    flip(Path("run/checkpoints/step-00000006/optimizer-00000.safetensors"))
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    assert runs.train("train.save_every=2") == runs.train("out=unbroken")
    shown = capsys.readouterr().err
    assert "step-00000006 is damaged: optimizer-00000.safetensors" in shown
    assert "resuming after step 4" in shown
    assert saved_steps() == ["4", "6", "6.damaged", "8"]


def test_with_no_intact_checkpoint_nothing_is_touched():
    losses = runs.train("train.stop_after=2")
    flip(Path("run/checkpoints/step-00000002/weights-00000.safetensors"))
    with pytest.raises(ValueError, match="there is no intact one"):
        runs.train()
    assert (column("run", "loss"), saved_steps()) == (losses, ["2"])


def test_a_diverging_run_keeps_its_last_good_checkpoint():
    runs.train("train.stop_after=2")
    before = runs.stored("run")
    with pytest.raises(RuntimeError, match=r"try a train\.lr below"):
        runs.train("train.lr=1e30")
    assert_close(runs.stored("run"), before, 0)
    assert runs.train() == runs.train("out=unbroken")


@pytest.mark.slow
def test_a_full_disk_stops_the_run_and_harms_nothing():
    runs.train("train.stop_after=2")

    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    done = cli(
        "train",
        "run.toml",
        "train.save_every=2",
        "--pp=2",
        f"--backend={QUICK}",
        preexec_fn=small_files,
    )
    assert done.returncode == 1
    assert "step-00000004 could not be written" in done.stderr.splitlines()[-1]
    assert saved_steps() == ["2"]
    assert runs.train() == runs.train("out=unbroken")


KILLED_WHILE_SAVING = """
import os, sys
from polyshard.cli import main
def kill(event, arguments):
    if event == "os.chmod" and "step-00000004.partial" in str(arguments[0]):
        os.kill(os.getpid(), 9)
if os.environ["RANK"] == "1":
    sys.addaudithook(kill)
main()
"""


@pytest.mark.slow
@pytest.mark.one_backend
def test_a_rank_killed_while_saving_costs_only_that_checkpoint(backend, capsys):
    Path("killed.py").write_text(KILLED_WHILE_SAVING)
    train = "train", "run.toml", "train.save_every=2", "--tp=2", f"--backend={backend}"
    done = cli("launch", "--nproc=2", "killed.py", *train)
    assert "rank 1 was ended by signal 9" in done.stderr
    assert saved_steps() == ["2", "4.partial"]
    assert_close(runs.train(), runs.train("out=unbroken"))
    assert "resuming after step 2" in capsys.readouterr().err
    assert saved_steps() == ["4", "6", "8"]


def check_stopped(process, number):
    stdout, stderr = process.communicate(timeout=30)
    last = column("run", "step")[-1]
    assert process.returncode == 128 + number, stderr
    assert stdout.endswith(f"run again to resume; saved in run/checkpoints/step-{last:08}\n")
    assert "error" not in stderr
    common = [f"train.steps={last + 2}", "train.lr_schedule=constant"]
    assert_close(runs.train(*common), runs.train(*common, "out=unbroken"), 1e-4)


@pytest.mark.slow
@pytest.mark.only("paddle", "oneflow")  # torch is stopped by Ctrl-C, below
@pytest.mark.one_backend
def test_sigterm_saves_and_exits(backend):
    process = start("--backend", backend, "--pp=2")
    process.terminate()
    check_stopped(process, signal.SIGTERM)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [long("--tp=1"), "--dp=2"])
def test_ctrl_c_saves_and_exits_and_meanwhile_the_folder_is_taken(layout):
    process = start(layout)
    with pytest.raises(ValueError, match="another run is using run"):
        runs.train()
    process.send_signal(signal.SIGINT)
    check_stopped(process, signal.SIGINT)


@pytest.mark.slow
@pytest.mark.one_backend
def test_a_rank_that_stops_answering_ends_the_job(backend):
    process = start("--backend", backend, "--tp=2", "parallel.timeout=10")
    pids = ranks_of(process)
    os.kill(int(pids[1]), signal.SIGSTOP)
    stderr = process.communicate(timeout=30)[1]
    assert process.returncode == 1
    assert stderr.splitlines()[-1].startswith("error: rank 0 timed out after 10 s of step")
    assert subprocess.run(["ps", "-p", ",".join(pids)], capture_output=True).returncode == 1


@pytest.mark.slow
@pytest.mark.one_backend
def test_random_kills(backend):
    script = [sys.executable, ROOT / "scripts/kill_ranks.py", "--kills=1", "--runs=experts"]
    subprocess.run([*script, f"--backends={backend}"], check=True, timeout=240)


def test_validation_is_what_eval_measures(capsys):
    Path("held out.txt").write_text("wherever it runs, the same run. " * 3)
    settings = ["data.validation=held out.txt", "train.eval_every=3", "train.tensorboard=true"]
    assert runs.train(*settings) == runs.train("out=without")
    losses = column("run", "val_loss")
    assert [step for step, loss in enumerate(losses, 1) if loss] == [3, 6, 8]
    assert b"val_perplexity" in next(Path("run/tensorboard").iterdir()).read_bytes()
    capsys.readouterr()
    cli_here("eval", "run", "--data", "held out.txt", "--json", "--device=cpu")
    result = json.loads(capsys.readouterr().out)
    expected = {"loss": losses[-1], "perplexity": np.exp(losses[-1]), "tokens": 95}
    assert result == pytest.approx(expected, rel=1e-6)


def test_a_fine_tuning_outlives_the_run_that_it_began_from():
    runs.train("out=base", "train.stop_after=2")
    model = 'model={from = "base"}'
    unbroken = runs.train(model, "out=unbroken")
    runs.train(model, "train.stop_after=2")
    runs.train("out=base")
    cli_here("train", "run", "train.stop_after=4", "--device=cpu")
    Path("base").rename("gone")
    assert runs.train(model) == unbroken


def test_pruning_leaves_the_users_own_folders():
    Path("run/step-0").mkdir(parents=True)
    runs.train("train.save_every=1", "train.keep=1")
    assert Path("run/step-0").exists()


@pytest.mark.slow
def test_it_saves_even_if_nothing_reads_its_output_any_more():
    process = start()
    process.stdout.close()
    process.stderr.close()
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 130
    assert Path(f"run/checkpoints/step-{column('run', 'step')[-1]:08}").exists()


@pytest.mark.parametrize(
    ("before", "now"),
    [
        ("", ', rope_scaling={type="linear", factor=2}'),
        (
            ', rope_scaling={type="yarn", factor=2}',
            ', rope_scaling={type="yarn", factor=2, mscale=2}',
        ),
    ],
)
def test_a_change_inside_ropes_table_is_a_different_run(before, now):
    model = 'model={type="llama", hidden_size=8, intermediate_size=4, num_hidden_layers=1, '
    model += "num_attention_heads=2, max_position_embeddings=32%s}"
    runs.train(model % before, "train.stop_after=1")
    with pytest.raises(ValueError, match=r"a different run: model\.rope_scaling\.\w+ was None"):
        runs.train(model % now)
