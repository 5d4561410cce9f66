"""The package as users get it: outside the checkout, with one backend's extra alone."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from polyshard_conformance.fixtures import BACKENDS
from tests.helpers import long

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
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


@pytest.mark.parametrize("name", [name if name == "torch" else long(name) for name in BACKENDS])
def test_it_trains_resumes_exports_and_generates(name, origins, tmp_path):
    uv, venv, (wheel, git) = find_uv_bin(), tmp_path / "venv", origins
    python = sys.executable if name == "oneflow" else ">=3.11,<3.14"
    run(uv, "venv", "--python", python, venv, cwd=tmp_path)

    def install(url):
        options = ("--python", venv, "--constraint", ROOT / "constraints.txt")
        package = ("--reinstall-package", "polyshard", f"polyshard[{name}] @ {url}")
        run(uv, "pip", "install", *options, *package, cwd=tmp_path)

    def polyshard(*arguments):
        return run(venv / "bin/polyshard", *arguments, cwd=tmp_path)

    where = (f"--backend={name}", "--device=cpu")
    settings = (f"data.path={ROOT / 'LICENSE'}", "out=run", "train.steps=12", "data.seq_len=32")
    train = ("train", ROOT / "examples/tiny-llama.toml", *settings, *where)
    install(git if name == "torch" else wheel)
    polyshard(*train, "train.stop_after=6")
    install(wheel)
    assert polyshard(*train, "--pp=2").startswith("step 12: loss")
    lines = (tmp_path / "run/metrics.jsonl").read_text().splitlines()
    assert json.loads(lines[-1])["loss"] < json.loads(lines[0])["loss"] - 1
    polyshard("export", "run", "exported")
    generated = polyshard(
        "generate", "exported", "--prompt=a", "--max-new-tokens=3", "--json", *where
    )
    assert len(json.loads(generated)["ids"]) == 3
    installed = {path.name for path in venv.glob("lib/*/site-packages/*")}
    assert installed & {"torch", "paddle", "oneflow"} == {name}
    shutil.rmtree(venv)
