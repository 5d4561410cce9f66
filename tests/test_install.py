"""The package as users get it: outside the checkout, with no pins, and with one backend alone.

`make test-versions` runs every case.
"""

import json
import re
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet
from uv import find_uv_bin

from polyshard_conformance.fixtures import BACKENDS
from tests.chats import SMOL, write_tiny_smol
from tests.helpers import long

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow

FRAMEWORKS = {"torch", "paddle", "oneflow"}
OLDEST, NEWER = sys.executable, ">=3.11"  # Pythons; make setup takes 3.10 where there is one
README_COMMANDS = ("train", "generate", "export")
CONFIG = """
out = "run"
model.from = "{}"
data = {{path = "short.txt", seq_len = 32}}
train = {{steps = 3, batch_size = 2, lr = 1e-4, precision = "{}"}}
"""
FUSED = """
import polyshard, torch
from polyshard.tools.doctor.kernel_checks import check_kernels

fused, plain = (polyshard.init(device="cpu", kernels=k).backend for k in ("auto", "plain"))
vars(fused).update(is_fused=True, precisions=lambda: ["bf16"])
faults = [each for each in check_kernels(fused, plain) if each.fault]
assert not faults, faults
print(torch._dynamo.utils.counters["stats"]["unique_graphs"])
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def origins(tmp_path_factory):
    """The URLs of a wheel and of a git repository."""
    source = tmp_path_factory.mktemp("source")
    for name in ("polyshard", "polyshard_conformance"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    for words in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m."):
        run("git", *words.split(), cwd=source)
    run(find_uv_bin(), "build", "--wheel", cwd=source)
    return next(source.glob("dist/*.whl")).as_uri(), f"git+{source.as_uri()}"


class Environment:
    """A fresh one in `folder`, where its commands also run."""

    def __init__(self, folder, python):
        self.folder, self.venv = folder, folder / "venv"
        run(find_uv_bin(), "venv", "--python", python, self.venv, cwd=folder)

    def install(self, url, extras, *more, compiled=True):
        options = ["--python", self.venv, *more]
        if compiled:  # which pays only if many ranks start
            options.append("--compile-bytecode")
        run(
            find_uv_bin(),
            "pip",
            "install",
            *options,
            f"polyshard[{extras}] @ {url}",
            cwd=self.folder,
        )

    def python(self, *arguments):
        return run(self.venv / "bin/python", *arguments, cwd=self.folder)

    def __call__(self, *arguments):
        return run(self.venv / "bin/polyshard", *arguments, cwd=self.folder)

    @property
    def frameworks(self):
        return {path.name for path in self.venv.glob("lib/*/site-packages/*")} & FRAMEWORKS


@pytest.fixture
def fresh(tmp_path):
    yield lambda python: Environment(tmp_path, python)
    shutil.rmtree(tmp_path / "venv", ignore_errors=True)


def oldest():
    """The least version of everything that pyproject.toml gives a range."""
    text = (ROOT / "pyproject.toml").read_text().partition("[project.scripts]")[0]
    return "\n".join(f"{n}=={v}" for n, v in re.findall(r'"([\w.-]+)>=([\d.]+)', text))


def main_job(polyshard, model, backend, precision, *settings):
    """Fine-tune on real text, resume on another layout, evaluate, export and generate."""
    where, words = (f"--backend={backend}", "--device=cpu"), (ROOT / "LICENSE").read_text().split()
    (polyshard.folder / "run.toml").write_text(CONFIG.format(model, precision))
    (polyshard.folder / "short.txt").write_text(" ".join(words[300:400]))
    assert "--precision" in polyshard("eval", "--help")
    polyshard("train", "run.toml", *where, "train.stop_after=2", *settings)
    assert polyshard("train", "run.toml", *where, "--pp=2").startswith("step 3: loss")
    polyshard("export", "run", "exported", f"--dtype={precision}")

    using = *where, f"--precision={precision}", "--json"
    before, after = (
        json.loads(polyshard("eval", source, "--data=short.txt", "--seq-len=32", *using))["loss"]
        for source in (model, "exported")
    )
    assert after + 0.3 < before < 6
    prompt = "--prompt=The capital of France is", "--max-new-tokens=4"
    assert re.match(r" \w+", json.loads(polyshard("generate", "exported", *prompt, *using))["text"])


def readmes_commands():
    """The arguments of each command that it gives for fine-tuning."""
    section = (ROOT / "README.md").read_text().partition("## Fine-tune")[2]
    block = re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1].replace("\\\n", " ")
    commands = [shlex.split(line) for line in block.splitlines()]
    assert [words[:2] for words in commands] == [["polyshard", name] for name in README_COMMANDS]
    return [words[1:] for words in commands]


def answer_by_transformers(folder, question):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    new = model.generate(**inputs, max_new_tokens=20, do_sample=False)[
        0, inputs.input_ids.shape[1] :
    ]
    return tokenizer.decode(new, skip_special_tokens=True)


@pytest.mark.parametrize("model", ["tiny", long(SMOL)])
def test_the_readmes_fine_tuning_outside_a_clone(model, origins, fresh, tmp_path):
    """On a CPU, and then through a GPU's routes. SmolLM2 gets the commands exactly as typed."""
    (polyshard := fresh(OLDEST)).install(origins[0], "torch", compiled=False)
    assert polyshard.frameworks == {"torch"}
    train, generate, export = readmes_commands()
    expected = r"The hinges are on shelf B1\."
    if model == "tiny":  # which learns the form of the answers, but not the shelves
        expected = r"The \w+ are on shelf \w\d\."
        train += [f"model.from={write_tiny_smol(tmp_path / 'tiny')}", "train.lr=2e-2"]
    (tmp_path / "benchmarks").mkdir()
    shutil.copy(ROOT / "benchmarks/simulated_graphs.py", tmp_path / "benchmarks")
    on_a_gpu = partial(
        polyshard.python, shutil.copy(ROOT / "tests/backends/stand_ins.py", tmp_path)
    )
    for command, precision in ((polyshard, "fp32"), (on_a_gpu, "bf16")):
        command(*train)
        recorded = json.loads((tmp_path / export[1] / "run.json").read_text())
        assert recorded["train"]["precision"] == precision
        assert re.fullmatch(expected, command(*generate).strip())
        command(*export)
        assert re.fullmatch(expected, answer_by_transformers(tmp_path / export[2], generate[-1]))
        shutil.rmtree(tmp_path / "runs")


@pytest.mark.long
@pytest.mark.parametrize("versions", ["newest", "newest-from-git", "torch-2.11", "oldest"])
def test_the_main_job_on_torch(versions, origins, fresh, tmp_path):
    (wheel, git), polyshard = origins, fresh(OLDEST if versions == "oldest" else NEWER)
    (tmp_path / "pins").write_text(
        {"oldest": oldest(), "torch-2.11": "torch==2.11.*"}.get(versions, "")
    )
    polyshard.install(git if "git" in versions else wheel, "torch", "--constraint=pins")
    assert polyshard.frameworks == {"torch"}
    main_job(polyshard, "HuggingFaceTB/SmolLM2-135M", "torch", "bf16", "train.compile=true")
    assert "kernels that equal their plain forms" in polyshard("doctor")
    # RoPE has a graph for each turn, and the three kernels on logits one more each for a cap.
    assert polyshard.python("-c", FUSED).split()[-1] == "12"
    if versions != "oldest":  # whose compiler does not run inside the count
        polyshard.python(ROOT / "benchmarks/gpu_costs.py")


@pytest.mark.long
@pytest.mark.skipif("paddle" not in BACKENDS, reason="it is not among the backends to test")
@pytest.mark.parametrize("versions", ["newest", "oldest"])
def test_paddle_alone(versions, origins, fresh, tmp_path):
    polyshard = fresh(OLDEST if versions == "oldest" else NEWER)
    (tmp_path / "pins").write_text(oldest() if versions == "oldest" else "")
    polyshard.install(origins[0], "paddle", "--constraint=pins")
    assert polyshard.frameworks == {"paddle"}
    prompt = "--prompt=The capital of France is", "--max-new-tokens=3", "--backend=paddle"
    assert polyshard("generate", "distilbert/distilgpt2", *prompt) == " the capital of\n"
    main_job(polyshard, "distilbert/distilgpt2", "paddle", "fp32")


@pytest.mark.long
@pytest.mark.only("oneflow")
def test_oneflow_alone(backend, origins, fresh):
    (polyshard := fresh(OLDEST)).install(origins[0], backend)
    assert polyshard.frameworks == {backend}
    main_job(polyshard, "distilbert/distilgpt2", backend, "fp32")


@pytest.mark.long
@pytest.mark.parametrize("versions", ["newest", "oldest"])
def test_the_other_extras(versions, origins, fresh, tmp_path):
    polyshard = fresh(OLDEST if versions == "oldest" else NEWER)
    (tmp_path / "pins").write_text(oldest() * (versions == "oldest"))
    extras = "torch,transformers,parquet,plot,tensorboard,wandb,mlflow,conformance"
    polyshard.install(origins[0], extras, "--constraint=pins")
    parquet.write_table(pyarrow.table({"text": ["ab " * 99]}), tmp_path / "a.parquet")
    config, settings = ROOT / "examples/tiny-llama.toml", ("data.path=a.parquet", "data.seq_len=16")
    polyshard("train", config, *settings, "out=run", "train.steps=2", "train.tensorboard=true")
    assert (tmp_path / "run/loss.png").exists()
    assert any((tmp_path / "run/tensorboard").iterdir())
    polyshard("parity", config, *settings, "--on=transformers", "--on=torch:tp=2")
    polyshard.python("-m", "polyshard_conformance", "torch", "-q")
