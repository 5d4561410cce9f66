import json
import sys
from pathlib import Path

import pytest

from polyshard.testing import assert_parity
from tests.helpers import ONEFLOW_OR_TORCH, cli, long

pytestmark = pytest.mark.usefixtures("project")


@pytest.mark.slow
def test_equal_targets_with_dropout_on():
    Path("python").write_text(f'#!/bin/sh\ntouch used; exec "{sys.executable}" "$@"')
    Path("python").chmod(0o755)
    targets = ["torch", "paddle:pp=2,layers=[1,1],python=./python"]
    targets += [f"{ONEFLOW_OR_TORCH}:dp=2,zero=2"]
    done = cli("parity", "run.toml", *(f"--on={target}" for target in targets), "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert (report["equal"], list(report["targets"])) == (True, targets[1:])
    for target in report["targets"].values():
        seen = {(d["step"], d["what"], d["tensor"]) for d in target["differences"]}
        assert {(3, "output", "transformer.h.1"), (3, "gradient", "transformer.wte.weight")} < seen
        assert 0 < max(d["relative"] for d in target["differences"]) < 1e-4
    assert Path("used").exists()
    assert not Path("run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        long(
            '{type="llama", hidden_size=16, intermediate_size=9, num_hidden_layers=2, '
            "num_attention_heads=2}"
        ),
        '{type="gemma2", hidden_size=16, intermediate_size=9, num_hidden_layers=2, head_dim=4, '
        "sliding_window=5, attn_logit_softcapping=0.1, initializer_range=0.3}",
        long('{type="t5", d_model=16, d_kv=4, d_ff=9, num_layers=2}'),
    ],
    ids=["llama", "gemma2", "t5"],
)
def test_against_transformers(model):
    Path("a.csv").write_text("source,target\none,eins\nseventeen,siebzehn\nsix,sechs")
    settings = [f"model={model}", "data.path=a.csv", f"data.pack={str('t5' not in model).lower()}"]
    settings += ["train.freeze=*.1.*norm"]
    done = cli("parity", "run.toml", *settings, "--on=transformers", f"--on={ONEFLOW_OR_TORCH}")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith("all targets equal transformers within 0.0001\n")
    assert max(line.count("e-0") for line in done.stdout.splitlines()) == 3  # and both gradients


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        (["torch"], "two or more different targets"),
        (["torch", "jax"], "unknown backend 'jax'"),
        (["torch", "torch:tpp=2"], "did you mean 'tp'"),
        (["torch", "torch:tp=5"], "use tp <= 4"),
        (["torch", "transformers:tp=2"], "takes only python="),
        (["torch", "torch:python=/absent"], "is not a Python with polyshard"),
    ],
)
def test_mistakes_are_found_before_any_target_runs(targets, message, capsys):
    with pytest.raises(ValueError, match=message):
        assert_parity("run.toml", *targets)
    assert "running" not in capsys.readouterr().err
