"""Backends and models from other packages, found by their entry points alone."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import polyshard.plugins
from polyshard.models import find_plugins
from polyshard.testing import assert_parity
from polyshard.training.choices import checked_plugins
from polyshard_conformance.checks import assert_close
from tests import chats, four_bits, oracle, runs
from tests.helpers import QUICK, cli, install
from tests.test_docs import ROOT, samples

EXAMPLES = ROOT / "examples"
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
    "tuning": samples(ROOT / "docs/adding-an-objective.md", "python")[-1],
    "nameless": "from polyshard.plugins import *\npolyshard_objective = hookimpl(lambda: DPO)",
    "broken": "raise SystemExit('it needs a licence')",
}


def copy_as_plugins(folder):
    """Our Paddle backend and four families under other names, importing public names only."""

    def public(found):
        module, names = found[1], re.findall(r"\w+", found[2])
        for ours, own in (("backends.paddle", "own_paddle"), ("models.families", "own_families")):
            if module.startswith(ours):
                return found[0].replace(f"polyshard.{ours}", own)
        homes = (
            "polyshard" if name in polyshard.__all__ else "polyshard.plugins" for name in names
        )
        assert set(names) <= {*polyshard.__all__, *polyshard.plugins.__all__}
        return "; ".join(map("from {} import {}".format, homes, names))

    def copy(source, target, old, new):
        text = re.sub(r"from polyshard\.(\S+) import (\([^)]*\)|.*)", public, source.read_text())
        target.write_text(text.replace(old, new))

    package = Path(polyshard.__file__).parent
    (folder / "own_paddle").mkdir()
    for source in package.glob("backends/paddle/*.py"):
        copy(source, folder / "own_paddle" / source.name, 'name="paddle"', 'name="own-paddle"')
    (folder / "own_families").mkdir()
    for name in ("gemma2", "gemma3", "gpt2", "qwen3_moe"):
        source = package / f"models/families/{name}.py"
        copy(source, folder / "own_families" / source.name, 'model_type = "', 'model_type = "own-')
    (folder / "own_gemma3.py").write_text(
        "from own_families.gemma3 import Gemma3TextSpec\n"
        "from polyshard.plugins import hookimpl\n"
        "polyshard_model = hookimpl(lambda: Gemma3TextSpec)\n"
    )


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    install(folder, EXAMPLES / "numpy_backend", EXAMPLES / "model_plugin")
    copy_as_plugins(folder)
    (info := folder / "faults-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: faults\nVersion: 1\n")
    lines = [f"{name} = fault_{name}" for name in MODULES]
    lines += ["own-paddle = own_paddle", "own-gemma3 = own_gemma3"]
    (info / "entry_points.txt").write_text("\n".join(["[polyshard]", *lines]))
    for name, code in MODULES.items():
        (folder / f"fault_{name}.py").write_text(code)
    return folder


@pytest.fixture
def plugins(site, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")
    monkeypatch.syspath_prepend(site)


def test_the_manuals_objective_and_optimizer_train_alike_in_any_layout():
    rows = [{"prompt": "say ", "chosen": word, "rejected": word[::-1]} for word in ("one", "three")]
    settings = [f"data.path={chats.write_rows('pairs.jsonl', rows)}", "train.batch_size=2"]
    settings += ["train.objective=hinge", "train.optimizer=sgd", "lora.r=2", "train.lr=0.1"]
    expected = runs.train(*settings, "out=alone")
    assert expected[0] == pytest.approx(1)
    assert expected[-1] < 0.95
    runs.train(*settings, "train.stop_after=3")
    done = cli("train", "run.toml", *settings, f"--backend={QUICK}", "--dp=2", "parallel.zero=2")
    assert done.returncode == 0, done.stderr
    assert_close(runs.stored("run"), runs.stored("alone"))
    assert "a name of its own" in checked_plugins().broken["dpo"]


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


@pytest.mark.parametrize("name", ["gemma2", "phi3", "ernie4_5", "mixtral", "deepseek_v3"])
def test_a_backend_that_is_older_than_windows_caps_and_experts_runs_them(saved, name):
    model, prompts = polyshard.load(saved(name), polyshard.init("numpy")), [[5, 9, 2, 30, 17]]
    tokens = polyshard.generate(model, prompts, max_new_tokens=6, prefill_chunk=3)
    assert tokens == oracle.greedy(oracle.load(saved(name)), prompts, 6)


@pytest.mark.parametrize("name", ["llama-odd", "mixtral"])
def test_the_numpy_backend_runs_a_4_bit_base(saved, name):
    mesh, prompts = polyshard.init("numpy"), [[5, 9, 2, 30, 17]]
    model = polyshard.load(saved(name), mesh, lora=four_bits.NF4)
    assert "uint8" in {p.dtype.name for _, p in model.named_parameters()}
    tokens = polyshard.generate(model, prompts, max_new_tokens=6, prefill_chunk=3)
    assert tokens == oracle.greedy(four_bits.load(saved(name)), prompts, 6)


def test_the_manuals_short_family_equals_transformers(tmp_path, monkeypatch):
    (tmp_path / "own_glm.py").write_text(*samples(ROOT / "docs/adding-a-model.md", "python"))
    (info := tmp_path / "glm-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: glm\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[polyshard]\nglm = own_glm")
    monkeypatch.syspath_prepend(tmp_path)
    sizes = oracle.MODELS["llama"][1] | {"head_dim": 8, "pad_token_id": 0}
    monkeypatch.setitem(oracle.MODELS, "glm", ("glm", sizes))
    (reference := oracle.make("glm")).save_pretrained(tmp_path / "glm")
    model, ids = polyshard.load(tmp_path / "glm", polyshard.init(device="cpu")), [[*range(9)]]
    assert_close(model(ids).logits.detach(), oracle.call(reference, input_ids=ids).logits.detach())


def test_broken_plugins_are_named_and_break_no_other():
    backends, models, *_, broken = find_plugins()
    assert broken["broken"] == "SystemExit: it needs a licence"
    assert "another plugin already provides 'torch'" in broken["usurper"]
    assert backends["torch"].huggingface  # which the usurper lacks
    assert {"numpy", "side-by-side"} <= {*backends, *models}


def test_a_model_from_outside_trains_resumes_and_divides(capsys):
    model = 'model={type = "side-by-side", hidden_size = 16}'
    runs.train(model, "train.stop_after=3")
    assert_close(runs.train(model), runs.train(model, "out=unbroken"), 0)
    assert "resuming after step 3" in capsys.readouterr().err
    assert_parity("run.toml", "paddle", "paddle:tp=2,sequence=true", overrides=[model])


def test_our_own_backend_and_families_can_be_written_as_plugins():
    fields = "hidden_size=16, intermediate_size=9, num_hidden_layers=2, num_attention_heads=2, "
    fields += "head_dim=8, sliding_window=5, sliding_window_pattern=2, "
    fields += 'num_key_value_heads=1, rope_scaling={rope_type="linear", factor=2.0}'
    model, flags = f'model={{type="own-gemma3_text", {fields}}}', ("--tp=2", "--backend=own-paddle")
    done = cli("train", "run.toml", model, "data.seq_len=32", "out=own", *flags)
    assert done.returncode == 0, done.stderr
    assert_close(
        runs.column("own", "loss"), runs.train(model.replace("own-", ""), "data.seq_len=32")
    )


def test_parity_names_the_layer_of_a_planted_fault():
    targets = ["--on=torch", "--on=forward", "--on=backward:pp=2"]
    done = cli("parity", "run.toml", "model.n_layer=3", "model.initializer_range=0.2", *targets)
    assert done.returncode == 1, done.stderr
    forward, backward = done.stdout.splitlines()[-2:]
    assert forward.startswith("forward first diverges at transformer.h.0: its output differs by ")
    assert backward.startswith(
        "backward:pp=2 first diverges at transformer.h.2: its gradient of transformer.h.2.mlp.c_fc."
    )
