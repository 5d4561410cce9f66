import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import polyshard
from polyshard.launch.launcher import _free_ports
from polyshard_conformance.checks import assert_close
from tests.example_references import STEPS, loop_losses, own_module_losses
from tests.helpers import command, install, long
from tests.test_docs import samples

EXAMPLES = Path(__file__).parents[1] / "examples"
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("project")]


def own_launcher(backend):
    port = _free_ports()
    flags = {
        "torch": f"torch.distributed.run --master-addr=127.0.0.1 --master-port={port}",
        "paddle": f"paddle.distributed.launch --host=127.0.0.1 --master=127.0.0.1:{port}",
        "oneflow": f"oneflow.distributed.launch --master_addr=127.0.0.1 --master_port={port}",
    }
    return [sys.executable, "-m", *flags[backend].split(), "--nproc_per_node=2"]


def run(*words):
    done = subprocess.run(words, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def curve(*words):
    found = re.findall(r"loss (\S+) norm (\S+)", run(*words))
    assert len(found) == STEPS
    return [float(loss) for loss, _ in found]


@pytest.mark.parametrize("launcher", ["none", long("its own"), long("ours")])
def test_the_loops_reach_the_same_losses(backend, launcher):
    script = EXAMPLES / f"loop_{backend}.py"
    assert len(script.read_text().splitlines()) < 80
    words = {
        "none": [sys.executable, script, "--cp=1", "--zero=3"],
        "ours": [
            *command("launch", "--nproc=2"),
            script,
            {"paddle": "--tp=2", "torch": "--cp=2"}.get(backend, "--pp=2"),
        ],
        "its own": [*own_launcher(backend), script, "--dp=2", "--zero=3"],
    }[launcher]
    losses = curve(*words, "--save=saved", "--device=cpu")
    assert losses[-1] < losses[0] - 2
    assert_close(losses, loop_losses(by_trainer=True), 1e-4)
    assert polyshard.load("saved", polyshard.init(backend, device="cpu")).spec.hidden_size == 64


def test_the_users_own_module_in_their_own_process_group():
    losses = curve(*own_launcher("torch"), EXAMPLES / "own_module.py")
    assert losses[-1] < losses[0] - 2
    assert_close(losses, own_module_losses(), 1e-4)


@pytest.mark.long
def test_the_users_own_module_on_one_rank():
    losses = curve(*command("launch", "--nproc=1"), EXAMPLES / "own_module.py")
    assert_close(losses, own_module_losses(), 1e-4)


@pytest.mark.parametrize(("steps", "least"), [(250, 50), (600, 95)])
@pytest.mark.long
def test_dates_are_learned(backend, steps, least):
    shown = run(sys.executable, EXAMPLES / "dates.py", f"train.steps={steps}", "--backend", backend)
    assert f"step {steps}: loss" in shown
    assert float(re.search(r"exact match: (\S+)%", shown)[1]) >= least


@pytest.mark.parametrize("size", ["tiny", long("published")])
def test_the_guide_takes_bert_from_pytorch_to_paddles_predictor(size, monkeypatch, tmp_path):
    guide = EXAMPLES.parent / "docs/guides/new-architecture.md"
    install(tmp_path / "site", EXAMPLES / "bert_plugin")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=":")
    Path("examples").symlink_to(EXAMPLES)
    lines = "".join(samples(guide, "sh")).replace("\\\n", "").splitlines()[1:]
    if size == "tiny":
        small = "model.type=bert model.hidden_size=12 model.intermediate_size=8"
        small += " model.num_hidden_layers=1 data.tokenizer="
        lines = [lines[0].replace("model.from=", small)]
    for line in lines:
        run(*command(*shlex.split(line)[1:]))
    label = run(sys.executable, "-c", "".join(samples(guide, "py")[1:])).split()[-1]
    assert label in (["positive"] if size == "published" else ["negative", "neutral", "positive"])
