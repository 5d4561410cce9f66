"""A run harms no file that is not its own, and refuses at once what cannot work."""

import errno
import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest

import polyshard
from polyshard.core.job import Job
from polyshard.launch import launcher
from tests import runs
from tests.helpers import QUICK, column, command, refusal

pytestmark = pytest.mark.usefixtures("project")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("every", [1, 0])
def test_a_run_whose_folder_was_replaced_stops_and_touches_nothing(every):
    runs.train("out=other", "seed=1", "train.save_every=1")
    theirs = {}

    def replace_folder(metrics):
        if metrics["step"] == 1:
            shutil.rmtree("run")
            theirs.update(contents(shutil.copytree("other", "run")))

    config = Path("run.toml")
    config.write_text(config.read_text() + f"keep = 1\nsave_every = {every}\n")
    with pytest.raises(RuntimeError, match="was deleted, moved or replaced during the run"):
        polyshard.train(config, replace_folder)
    assert contents("run") == theirs


@pytest.mark.parametrize(
    "name", ["run.json", "loss.png", "metrics.jsonl", "lock", "checkpoints/notes.partial/a.txt"]
)
def test_a_file_of_the_users_own_is_never_replaced(name, capsys):
    (path := Path("run", name)).parent.mkdir(parents=True)
    path.write_text('{"mine": 1}\n')
    assert f"would write to run/{name.partition('/')[0]};" in refusal(capsys, "train", "run.toml")
    assert contents("run") == {path: b'{"mine": 1}\n'}


def test_resuming_removes_only_its_own_drafts():
    runs.train("train.stop_after=1")
    for name in ("notes.partial", "step-two.partial", "step-00000002.partial"):
        Path("run/checkpoints", name).mkdir()
    runs.train()
    assert len(list(Path("run/checkpoints").glob("*.partial"))) == 2


def test_only_the_runs_own_trace_is_replaced(capsys):
    for step in (1, 2):
        runs.train(f"train.stop_after={step}", f"train.profile=[{step}]")
    for name in ("trace.json", "run.json.partial"):
        Path("run", name).write_text("mine")
    capsys.readouterr()
    assert "write to run/trace.json" in refusal(capsys, "train", "run.toml", "train.profile=[3]")
    runs.train()
    assert {Path("run", x).read_text() for x in ("trace.json", "run.json.partial")} == {"mine"}


def test_a_change_of_validation_data_is_reported(capsys):
    for step, text in enumerate(["one two", "one two", "three four"], 1):
        Path("held.txt").write_text(text)
        runs.train("data.validation=held.txt", f"train.stop_after={step}")
        assert ("the validation data has changed" in capsys.readouterr().err) == (step == 3)


def test_a_model_and_a_run_never_share_a_folder(saved, capsys):
    before = contents(shutil.copytree(saved("gpt2"), "base"))
    for model in ('model={from="base"}', "seed=0"):
        assert "a folder of its own" in refusal(capsys, "train", "run.toml", model, "out=./base/")
    assert contents("base") == before
    runs.train("train.stop_after=1")
    shutil.copytree("run", "base", dirs_exist_ok=True)
    for words in ("eval base --data=text.txt", "export base new", "train run.toml out=base"):
        message = refusal(capsys, *words.split())
        assert "a model, in config.json" in message
        assert "a run, in base/checkpoints/step-00000001" in message
    assert polyshard.load_tokenizer("base/checkpoints/step-00000001").vocab_size == 256


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model.n_embd=1000000", r"parameters in this layout needs over \d+.\dTiB .* host has \d"),
        ('model={type="llama",hidden_size=1000000}', "parameters in this layout needs over"),
        ('model={type="llama",num_hidden_layers=100000}', "num_hidden_layers is 100,000"),
        ("train.batch_size=10000000", "needs 10,000,000 samples .* limit is 1,048,576"),
        ("model.n_layer=100000", "n_layer is 100,000, and the limit is 10,000"),
        (
            "--dp=4096 train.batch_size=4096 parallel.zero=3",
            "4096 ranks need a core each, and this",
        ),
    ],
)
def test_a_job_that_cannot_fit_is_refused_at_once(arguments, message, capsys):
    line = refusal(capsys, "train", "run.toml", *arguments.split())
    assert re.search(f"{message}.*`polyshard plan`", line)
    assert not Path("run").exists()


def test_64_ranks_on_two_cores_are_refused(capsys):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:2])
    try:
        line = refusal(capsys, "train", "run.toml", "--dp=64", "train.batch_size=64")
    finally:
        os.sched_setaffinity(0, cores)
    assert re.search("64 ranks need a core each, and this host has [12].*`polyshard plan`", line)


@pytest.mark.slow
def test_a_read_only_folder_is_called_that():
    Path("closed").mkdir(0o555)
    as_anyone = ["setpriv", "--bounding-set=-dac_override"] * (os.geteuid() == 0)
    words = command("train", "run.toml", "out=closed/run", f"--backend={QUICK}")
    done = subprocess.run([*as_anyone, *words], capture_output=True, text=True, timeout=120)
    assert done.returncode == 2, done.stderr
    assert re.search("closed/run cannot be used.*closed is not a writable", done.stderr)


@pytest.mark.slow
def test_a_port_in_use_is_one_message(backend):
    first = launcher._free_ports()
    port = first + ["torch", "paddle", "oneflow"].index(backend)
    with socket.create_server(("127.0.0.1", port)):
        variables = os.environ | Job(0, 2, 0, 2, port=first).variables()
        words = command("train", "run.toml", "--tp=2", f"--backend={backend}")
        done = subprocess.run(words, env=variables, capture_output=True, text=True, timeout=120)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1), done.stderr
    assert f"cannot meet at port {port} (Address already in use)" in done.stderr


@pytest.mark.parametrize(
    ("code", "fix"), [(errno.EROFS, "make the folder writable"), (errno.ENOSPC, "make room")]
)
def test_a_failed_write_names_its_true_cause(code, fix, monkeypatch):
    def refuse(*arguments):
        raise OSError(code, os.strerror(code))

    def break_disk(metrics):
        monkeypatch.setattr(os, "fsync", refuse)

    with pytest.raises(RuntimeError, match=rf"\({os.strerror(code)}\); {fix}"):
        polyshard.train("run.toml", break_disk)
    assert len(column("run", "loss")) == 8


def test_numpy_numbers_work_and_text_is_told_from_ids(backend):
    one, two = np.int64(1), np.int32(2)
    mesh = polyshard.init(backend, tp=one, device="cpu")
    spec = polyshard.GPT2Spec(vocab_size=np.int64(9), n_embd=8, n_layer=one, n_head=two)
    model = polyshard.build(spec, mesh, seed=one)
    given = {"max_new_tokens": two, "temperature": np.float32(0.5), "end_tokens": np.array([8])}
    plain = {"max_new_tokens": 2, "temperature": 0.5, "end_tokens": [8]}
    expected = polyshard.generate(model, [[1]], **plain, seed=1)
    assert polyshard.generate(model, [[1]], **given, seed=one) == expected
    for text in ("hello", ["hello"], {"input_ids": [[1]]}):
        with pytest.raises(ValueError, match="turn text into ids first"):
            model(text)


def test_the_folder_of_a_loops_trainer_is_refused_as_out(project, capsys):
    spec = polyshard.GPT2Spec(vocab_size=8, n_embd=8, n_layer=1, n_head=2)
    polyshard.Trainer(polyshard.build(spec, polyshard.init("torch", device="cpu"))).save("run")
    assert "holds the checkpoints of a loop's Trainer" in refusal(capsys, "train", "run.toml")
