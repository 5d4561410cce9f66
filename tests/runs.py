"""A small run, with dropout, whose 10 samples make an epoch of 2 steps."""

from pathlib import Path

from polyshard.training import loop
from polyshard.training.config import read_config
from polyshard.training.records.folder import RunFolder
from polyshard.training.run import Run
from polyshard.weights.checkpoint import checkpoints_in, newest_intact
from tests.helpers import column

CONFIG = """
device = "cpu"
out = "run"

[model]
type = "gpt2"
n_embd = 16
n_layer = 2
n_head = 4
n_positions = 32

[data]
path = "text.txt"
tokenizer = "bytes"

[train]
steps = 8
batch_size = 5
micro_batch_size = 2
lr = 1e-2
"""


def write_project(folder):
    (folder / "run.toml").write_text(CONFIG)
    (folder / "text.txt").write_text("the same run, wherever it runs. " * 10)


def train(*overrides):
    """As `polyshard train run.toml` would, in this process. Returns the losses."""
    run = Run.prepare(read_config(Path("run.toml"), overrides))
    RunFolder(run).check()
    loop.train(run)
    return column(run.config.out, "loss")


def stored(folder, kinds=None):
    """Every whole tensor of the newest checkpoint there."""
    checkpoint = newest_intact(checkpoints_in(Path(folder)))
    return {
        f"{kind}:{name}": checkpoint.read(name, tuple(slice(0, n) for n in header.shape), kind)
        for name, header in checkpoint.headers.items()
        for kind in kinds or checkpoint.kinds(name)
    }
