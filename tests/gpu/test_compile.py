"""`train.compile` on the device, in bf16, against the same run without it."""

import numpy as np
import pytest

from tests.gpu.cases import SETTINGS, TRAIN
from tests.helpers import cli_here, column

pytestmark = pytest.mark.gpu

ADAPTERS = {
    "whole": (),
    "lora": ("lora.r=4",),
    "qlora": ("lora.r=4", "lora.quantize=nf4"),
    # At this rate another mask, or none, moves the gradient's norm by more than the tolerance.
    "lora-dropout": ("lora.r=4", "lora.dropout=0.5"),
}


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_compiled_layers_change_nothing(tmp_path, monkeypatch, adapter):
    import torch

    torch.compiler.reset()  # or earlier cases would count towards the limit on recompiling
    monkeypatch.chdir(tmp_path)
    short = "train.steps=2", "model.num_hidden_layers=1", "data.seq_len=256", *ADAPTERS[adapter]
    cli_here(*TRAIN, *SETTINGS, *short, "out=eager")
    cli_here(*TRAIN, *SETTINGS, *short, "out=compiled", "train.compile=true")
    for name in ("loss", "grad_norm"):
        np.testing.assert_allclose(column("compiled", name), column("eager", name), 0.01)
