from pathlib import Path

import pytest

from tests.helpers import ONEFLOW_OR_TORCH, QUICK, cli, refusal

ROOT = Path(__file__).parents[2]
BUILDERS = """
import os, sys
from tests.ports import INPUTS, block, framework

def reference():
    return block(framework("{other}")), INPUTS[block]

def candidate():
    assert "{other}" not in sys.modules
    model = block(framework("paddle"))
    model.extra = framework("paddle").Linear(2, 2)
    return model

def no_inputs():
    return block(framework("{quick}"))

def broken():
    return 1 / 0

def dies():
    os._exit(7)
"""


@pytest.fixture(autouse=True)
def builders(tmp_path, monkeypatch):
    (tmp_path / "m.py").write_text(BUILDERS.format(quick=QUICK, other=ONEFLOW_OR_TORCH))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")


@pytest.mark.slow
def test_the_example_with_a_mistake():
    words = "examples/porting/original.py:build", "examples/porting/port.py:build_wrongly"
    done = cli("compare", *words, cwd=ROOT)
    assert done.returncode == 1, done.stderr
    assert done.stdout.startswith("The modules first differ at norm.\n")
    assert "momentum is 0.1 in the reference and 0.9 in the candidate" in done.stdout


@pytest.mark.slow
def test_equal_modules_in_processes_of_their_own():
    options = "--ignore=extra", "--map=attn.q=attn.q", "--tolerance=2e-5"
    done = cli("compare", "m.py:reference", "m.py:candidate", *options)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("The modules are equal within 2e-05")
    assert "3 shared dropout mask(s)" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "status", "message"),
    [
        ("no_inputs", 2, "as in `return model, x`"),
        ("broken", 2, "ZeroDivisionError"),
        ("dies", 1, "m.py:dies exited with status 7"),
    ],
)
def test_a_builder_that_fails(function, status, message):
    done = cli("compare", f"m.py:{function}", "m.py:candidate")
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr
    assert "running the candidate" not in done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["m.py"], "is not FILE.py:FUNCTION"),
        (["absent.py:build"], "absent.py does not exist"),
        (["m.py:candidat"], "did you mean 'candidate'"),
        (["m.py:candidate", "--map=fc"], "as in --map fc=linear"),
        (["m.py:candidate", "--tolerance=nan"], "the tolerance is nan"),
    ],
)
def test_mistakes_are_found_before_any_builder_runs(words, message, capsys):
    assert message in refusal(capsys, "compare", "m.py:reference", *words)
