"""Backends and models from other packages, found by their entry points alone."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from polyshard.models import find_plugins
from polyshard.testing import assert_parity
from polyshard_conformance.checks import assert_close
from tests import oracle, runs
from tests.helpers import cli

EXAMPLES = Path(__file__).parents[1] / "examples"
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("project", "plugins")]

FAULTY = """
from polyshard.plugins import BackendPlugin, hookimpl

def load(job):
    from polyshard.backends.torch.backend import TorchBackend

    class Faulty(TorchBackend):
        def gelu_tanh(self, x):
            right = super().gelu_tanh(x)
            return %s

    return Faulty

@hookimpl
def polyshard_backend():
    return BackendPlugin(%r, "torch", "", load)
"""
MODULES = {
    "forward": FAULTY % ("x * (1.702 * x).sigmoid()", "forward"),
    "backward": FAULTY % ("right + 0.1 * (x - x.detach())", "backward"),
    "usurper": FAULTY % ("0 * x", "torch"),
    "broken": "raise SystemExit('it needs a licence')",
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    install = [find_uv_bin(), "pip", "install", "--python", sys.executable, "--no-deps"]
    packages = [EXAMPLES / "numpy_backend", EXAMPLES / "model_plugin"]
    subprocess.run(
        [*install, "--reinstall", "--target", folder, *packages], check=True, timeout=240
    )
    (info := folder / "faults-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: faults\nVersion: 1\n")
    lines = [f"{name} = fault_{name}" for name in MODULES]
    (info / "entry_points.txt").write_text("\n".join(["[polyshard]", *lines]))
    for name, code in MODULES.items():
        (folder / f"fault_{name}.py").write_text(code)
    return folder


@pytest.fixture
def plugins(site, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")
    monkeypatch.syspath_prepend(site)


def test_the_numpy_backend_conforms():
    command = [sys.executable, "-m", "polyshard_conformance", "numpy", "-q"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout


def test_the_numpy_backend_generates_and_does_not_train():
    name, prompt = "distilbert/distilgpt2", [464, 5417, 318]
    flags = ["--backend=numpy", "--max-new-tokens=6", "--json"]
    done = cli("generate", name, "--prompt=The sea is", *flags)
    assert [json.loads(done.stdout)["ids"]] == oracle.greedy(
        oracle.load(name, "float32"), [prompt], 6
    )
    done = cli("train", "run.toml", "--backend=numpy")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "'numpy' is for inference only" in done.stderr


def test_broken_plugins_are_named_and_break_no_other():
    backends, models, broken = find_plugins()
    assert broken["broken"] == "SystemExit: it needs a licence"
    assert "another plugin already provides 'torch'" in broken["usurper"]
    assert backends["torch"].adapter  # which the usurper lacks
    assert {"numpy", "side-by-side"} <= {*backends, *models}


def test_a_model_from_outside_trains_resumes_and_divides():
    model = 'model={type = "side-by-side", hidden_size = 16}'
    runs.train(model, "train.stop_after=3")
    assert_close(runs.train(model), runs.train(model, "out=unbroken"), 0)
    assert_parity("run.toml", "paddle", "paddle:tp=2,sequence=true", overrides=[model])


def test_parity_names_the_layer_of_a_planted_fault():
    targets = ["--on=torch", "--on=forward", "--on=backward:pp=2"]
    done = cli("parity", "run.toml", "model.n_layer=3", "model.initializer_range=0.2", *targets)
    assert done.returncode == 1, done.stderr
    forward, backward = done.stdout.splitlines()[-2:]
    assert forward.startswith("forward first diverges at transformer.h.0: its output differs by ")
    assert backward.startswith(
        "backward:pp=2 first diverges at transformer.h.2: its gradient of transformer.h.2.mlp.c_fc."
    )
