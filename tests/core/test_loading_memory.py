import json
import math
import re
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import polyshard
from polyshard.core.machine import heap
from polyshard.core.shapes.backend import shape_mesh
from polyshard.models.build import build_empty

FIELDS = {
    "hidden_size": 1024,
    "intermediate_size": 2752,  # at tp=2, a rank has 21.5 blocks of each row
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "vocab_size": 64000,  # large beside the 20 MiB at a time that OneFlow takes
    "tie_word_embeddings": True,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    declared = build_empty(polyshard.LlamaSpec(**FIELDS), shape_mesh()).declared()
    values = np.random.default_rng(0).normal(size=1009).astype(ml_dtypes.bfloat16)
    pieces = [piece for p in declared for piece in p.pieces]
    save_file({x.name: np.resize(values, x.shape) for x in pieces}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **FIELDS}))
    yield folder
    (folder / "model.safetensors").unlink()


def _resident(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def _load(mesh, folder, tiny):
    """Return the bytes at the peak and of all weights, and those for each value in NF4."""
    if mesh.layout.dp > 1:
        mesh = replace(mesh, layout=replace(mesh.layout, zero=3))
    polyshard.load(tiny, mesh, lora={"quantize": "nf4"})  # which imports all that is needed
    heap.release()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _resident("VmRSS")
    weights = polyshard.load(folder, mesh, lora={"quantize": "nf4"}).weights()
    peak = _resident("VmHWM") - before
    packed = [p for p in weights if p.sharding.in_nf4]
    in_nf4 = sum(math.prod(p.tensor.shape) for p in packed)
    wide = sum(4 * math.prod(p.tensor.shape) for p in weights if not p.sharding.in_nf4)
    return peak, in_nf4 + wide, in_nf4 / sum(p.tensor.shape[0] * p.shape[1] for p in packed)


@pytest.mark.slow
@pytest.mark.one_backend
@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="it reads Linux's figures")
@pytest.mark.parametrize("layout", ["tp=2", "dp=2"])
def test_loading_in_four_bits_takes_little_more_than_the_weights(ranks, layout, folder, saved):
    for peak, weights, per_value in ranks.run(layout, _load, folder, saved("llama-odd")):
        assert peak < 1.2 * weights
        assert per_value < 0.3 * 2
