"""Small helpers that many test files share."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import polyshard
from polyshard.cli import app
from polyshard.core.errors import InputError
from polyshard.core.parallel.parameter import Parameter
from polyshard.data.prompt_rows import Form
from polyshard.generation.records import Records
from polyshard.generation.settings import Generation
from polyshard.generation.text import Endings
from polyshard.tools.prompting.printing import print_as_it_grows
from polyshard.weights.loading import open_store
from polyshard_conformance.fixtures import BACKENDS

# For tests in which the backend is beside the point: PyTorch is the slowest to start.
QUICK = "paddle" if "paddle" in BACKENDS else "torch"
# For tests that go through all three frameworks. OneFlow cannot be installed on most machines.
ONEFLOW_OR_TORCH = "oneflow" if "oneflow" in BACKENDS else "torch"


def one_backend(value):
    """Mark a parameter's case to run on one backend only, unless --every-case."""
    return pytest.param(value, marks=pytest.mark.one_backend)


def three_ranks(layout):
    """Mark a layout of three ranks to run on one backend, which starts them for all such tests."""
    return pytest.param(layout, marks=pytest.mark.one_backend("oneflow"))


def long(*values):
    """Mark a case to run only with --every-case."""
    return pytest.param(*values, marks=pytest.mark.long)


def as_if_on_a_gpu(backend, capability=(8, 0), **options):
    """Return a mesh whose backend takes a GPU's routes, though its tensors are on the CPU."""
    mesh = polyshard.init(backend, device="cpu", **options)
    mesh.backend.on_gpu, mesh.backend.capability = True, capability
    mesh.backend.peak_memory, mesh.backend.free_memory = lambda: 0, lambda: 1 << 30
    return mesh


@contextmanager
def recorded(*functions, note=lambda arguments, keywords: (arguments, keywords)):
    """Yield a list that gets a `note` of each call of these torch `functions`."""
    from torch.overrides import TorchFunctionMode

    class Recorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function in functions:
                notes.append(note(args, kwargs or {}))
            return function(*args, **(kwargs or {}))

    notes = []
    with Recorder():
        yield notes


def parameters_of(layer):
    """Return what `model.declared()` would give, for a layer outside a model."""
    return [
        Parameter(layer.mesh, f"layer.{name}", getattr(layer, name), sharding)
        for name, sharding in layer.shardings.items()
    ]


def shards(parameters, gradients=False):
    """Return this rank's blocks of the logical tensors, for `merge`."""
    if gradients:
        parameters = [replace(p, tensor=p.mesh.backend.grad(p.tensor)) for p in parameters]
    return [block for p in parameters for block in p.begin_blocks()()]


def gradients(model):
    """Return the `shards` of the gradients that a model's parameters have."""
    return shards([p for p in model.declared() if model.ops.grad(p.tensor) is not None], True)


def run_on(ranks, layout, function, *arguments):
    """Do `ranks.run` on a layout that may also have "sequence" and a ZeRO level, as "zero=3"."""
    items = layout.split(",")
    options = {"sequence": "sequence" in items}
    options["zero"] = next((int(item[-1]) for item in items if item.startswith("zero")), 0)
    degrees = ",".join(item for item in items if not item.startswith(("sequence", "zero")))
    return ranks.run(degrees, _with_options, options, function, *arguments)


def _with_options(mesh, options, function, *arguments):
    return function(replace(mesh, layout=replace(mesh.layout, **options)), *arguments)


def merge(ranks):
    """Join the ranks' `shards` into whole tensors, by name.

    Every value must be present, and its copies equal to the bit.
    """
    whole = {}
    for piece, block in (pair for blocks in ranks for pair in blocks):
        target = whole.setdefault(piece.name, np.full(piece.shape, np.nan, np.float32))[piece.index]
        assert (np.isnan(target) | (target == block)).all(), f"{piece.name}'s copies differ"
        target[...] = block
    assert all(np.isfinite(values).all() for values in whole.values())
    return whole


def read_spec(source, overrides=None):
    return open_store(source).spec(overrides)


def command(*arguments):
    return [sys.executable, "-m", "polyshard", *map(str, arguments)]


def cli(*arguments, **options):
    """Run a `polyshard` command in a new process, and return that finished process."""
    options = {"capture_output": True, "text": True, "timeout": 240} | options
    return subprocess.run(command(*arguments), **options)


def install(folder, *packages):
    """Install `packages` without their dependencies, into a folder for PYTHONPATH."""
    from uv import find_uv_bin

    words = [
        find_uv_bin(),
        "pip",
        "install",
        "--python",
        sys.executable,
        "--no-deps",
        "--reinstall",
    ]
    subprocess.run([*words, "--target", folder, *packages], check=True, timeout=240)


def cli_here(*arguments):
    """Run a `polyshard` command in this process, which saves starting one."""
    app([*map(str, arguments)], standalone_mode=False)


def refusal(capsys, *arguments):
    """Return the one-line error of a command that must refuse, and print nothing else."""
    capsys.readouterr()
    with pytest.raises(InputError) as caught:
        cli_here(*arguments)
    assert capsys.readouterr() == ("", "")
    (line,) = str(caught.value).splitlines()
    return line


def print_streamed(tokens, tokenizer, is_chat=False):
    """Print the text of `tokens` as `polyshard generate` does, and return the records."""
    spec, forms = polyshard.LlamaSpec(eos_token_id=None), [Form.CHAT if is_chat else Form.IDS] * 2
    endings = Endings(tokenizer, spec, Generation(), forms)
    return list(print_as_it_grows(tokens, Records(Generation(), endings)))


def column(out, key):
    """Return one metric's value at each step of the run in `out`."""
    lines = Path(out, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line).get(key) for line in lines]


def wait_for(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())
