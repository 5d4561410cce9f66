"""`make gpu`, at toy size on the CPU, so that no time on a GPU is lost to a slip in it."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_every_step_runs(tmp_path):
    report = tmp_path / "report.md"
    command = ["make", "gpu", f"PYTHON={sys.executable}", "GPU_OPTIONS=--toy", f"REPORT={report}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=2900)
    text = report.read_text() if report.exists() else ""
    assert done.returncode == 0, done.stdout + done.stderr + text
    assert text.count("| passed |") == 12
    assert len(re.findall(r"^\| (dense|packed) \| [\w-]+ \| [1-9]", text, re.MULTILINE)) == 6
    assert re.search(r"^\| LoRA on Llama 3 8B .*12,473.* \| polyshard \| [1-9]", text, re.MULTILINE)
    assert "## The dearest kernels of a packed step" in text


@pytest.mark.slow
def test_a_step_that_fails_or_hangs_is_reported_with_the_others():
    spec = importlib.util.spec_from_file_location("check_gpu", ROOT / "scripts/check_gpu.py")
    spec.loader.exec_module(script := importlib.util.module_from_spec(spec))
    programs = {
        "fails": ("1 / 0", 60),
        "hangs": ("import time; time.sleep(99)", 1),
        "ends": ("", 60),
    }
    outcomes = [script.run(name, ["-c", c], limit, "cpu") for name, (c, limit) in programs.items()]
    figures = {"rows": "dense", "tokens_per_s": 1, "flops_per_s": 494.5e12, "peak_memory": 0}
    sides = [figures | {"side": "transformers", "losses": [1.0]}]
    text = script.report("", ["NVIDIA H100 80GB HBM3"], outcomes, sides)
    for expected in (
        "fails | FAILED",
        "hangs | TIMED OUT",
        "ends | passed",
        "ZeroDivision",
        "50.0%",
    ):
        assert expected in text
    assert not script.disagreements([*sides, figures | {"side": "polyshard", "losses": [1.01]}])
    assert script.disagreements([*sides, figures | {"side": "polyshard", "losses": [1.1]}])
    assert "layouts over NCCL" in script.checks("cuda", ["a", "b"]).keys() - script.checks(
        "cuda", ["a"]
    )
