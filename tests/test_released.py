"""What was written against the first release, or by it, still works and gives the same numbers.

`released/` is never edited. It holds the examples of commit 19f6e10, a run that this commit saved
at step 3 on Paddle with tp=2, dp=2 and ZeRO-2, and the losses that it gave for each.
"""

import json
import shutil
import sys
import zlib
from pathlib import Path

import pytest

from polyshard_conformance.checks import assert_close
from tests.example_references import TEXT, loop_losses, own_module_losses
from tests.helpers import ONEFLOW_OR_TORCH, cli, column, command, install, long
from tests.test_examples import curve, run

pytestmark = pytest.mark.slow

RELEASED = Path(__file__).with_name("released")
EXPECTED = json.loads((RELEASED / "expected.json").read_text())
# The scripts train on the start of Python's own help, which later Pythons have reworded. There
# the recorded losses do not apply, and the references stand in for them.
HAS_RECORDED_TEXT = zlib.crc32(TEXT[:10240]) == 1053936008


@pytest.fixture(autouse=True)
def in_a_copy(project, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, project / "copy"))


@pytest.mark.parametrize(
    "flags",
    [long("--backend=torch --pp=2"), f"--backend={ONEFLOW_OR_TORCH} --dp=3 parallel.zero=3"],
)
def test_its_run_resumes_on_another_backend_and_layout(flags):
    done = cli("train", "run.toml", *flags.split())
    assert done.returncode == 0, done.stderr
    assert "resuming after step 3" in done.stderr
    assert_close(column("run", "loss"), EXPECTED["run"])


@pytest.mark.one_backend
def test_its_loops(backend):
    losses = curve(sys.executable, f"examples/loop_{backend}.py", "--device=cpu")
    assert_close(losses, EXPECTED["loop"] if HAS_RECORDED_TEXT else loop_losses(), 1e-4)


@pytest.mark.long
def test_its_own_module():
    losses = curve(*command("launch", "--nproc=2"), "examples/own_module.py")
    expected = EXPECTED["own_module"] if HAS_RECORDED_TEXT else own_module_losses()
    assert_close(losses, expected, 1e-4)


def test_its_plugins_and_configs(monkeypatch):
    install(site := Path("site").resolve(), "examples/model_plugin", "examples/numpy_backend")
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")
    settings = 'model={type="side-by-side"}', "data.path=run.toml", "data.seq_len=16", "device=cpu"
    flags = "train.steps=4", "out=side", "--backend=paddle", "--tp=2", "parallel.sequence=true"
    run(*command("train", "examples/tiny-llama.toml", *settings, *flags))
    assert_close(column("side", "loss"), EXPECTED["plugin"])

    generate = command("generate", "side", "--prompt=out", "--max-new-tokens=5", "--json")
    assert run(*generate, "--backend=numpy") == run(*generate, "--backend=paddle")
    plan = run(*command("plan", "examples/llama-70b.toml", "--devices=64", "--memory=80GiB"))
    assert "--tp" in plan


@pytest.mark.parametrize(
    ("script", "ending"),
    [
        pytest.param(*case, marks=pytest.mark.long)
        for case in (("dates.py", "exact match"), ("demo.py", "all steps"))
    ],
)
def test_its_longer_scripts(script, ending):
    assert ending in run(sys.executable, f"examples/{script}")
