"""The package as users get it: outside the checkout, on a newer Python, with torch alone."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from uv import find_uv_bin

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_wheel_and_a_git_url_each_train(tmp_path):
    uv, source, venv = find_uv_bin(), tmp_path / "source", tmp_path / "venv"
    for name in ("polyshard", "polyshard_conformance"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run(
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
        "commit",
        "-m.",
        cwd=source,
    )
    run(uv, "build", "--wheel", "--out-dir", tmp_path, cwd=source)
    run(uv, "venv", "--python", ">=3.11,<3.14", venv, cwd=tmp_path)

    origins = {"wheel": next(tmp_path.glob("*.whl")).as_uri(), "git": f"git+{source.as_uri()}"}
    for name, url in origins.items():
        install = (uv, "pip", "install", "--python", venv, "--constraint", ROOT / "constraints.txt")
        run(*install, "--reinstall-package", "polyshard", f"polyshard[torch] @ {url}", cwd=tmp_path)
        overrides = (f"data.path={ROOT / 'README.md'}", f"out={name}", "train.steps=12")
        train = (venv / "bin/polyshard", "train", ROOT / "examples/tiny-llama.toml", *overrides)
        run(*train, "--device=cpu", *(["--pp=2"] if name == "wheel" else []), cwd=tmp_path)
        lines = (tmp_path / name / "metrics.jsonl").read_text().splitlines()
        assert json.loads(lines[-1])["loss"] < json.loads(lines[0])["loss"] - 1

    report = run(venv / "bin/polyshard", "doctor", cwd=tmp_path)
    assert "paddle is not installed" in report
    assert "oneflow is not installed" in report
    shutil.rmtree(venv)
