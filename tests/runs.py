"""A small run, with dropout, whose 10 samples make an epoch of 2 steps."""

from pathlib import Path

from polyshard.training.config_file import read_values
from polyshard.training.start import start
from polyshard.weights.checkpoints.reading import newest_intact
from tests import chats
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
PAIRS = [{"prompt": f"say {i}", "chosen": f" {i}", "rejected": " no"} for i in range(24)]
DPO = "train.objective=dpo", "data.path=pairs.jsonl"


def write_project(folder):
    (folder / "run.toml").write_text(CONFIG)
    (folder / "text.txt").write_text("the same run, wherever it runs. " * 10)


def write_tuning_project():
    """In the working directory: a small model, pairs, and a run.toml that tunes the model."""
    chats.write_model(
        hidden_size=8, intermediate_size=8, num_hidden_layers=1, initializer_range=0.3
    )
    chats.write_tokenizer("base")
    chats.write_rows("pairs.jsonl", PAIRS)
    Path("run.toml").write_text(
        'device = "cpu"\nout = "run"\n[model]\nfrom = "./base"\n[data]\npath = "text.txt"\n'
        'seq_len = 32\n[train]\nsteps = 4\nbatch_size = 2\nlr = 1e-2\nlr_schedule = "constant"\n'
    )


def train(*overrides):
    """As `polyshard train run.toml` would, in this process. Returns the losses."""
    start(values := read_values(Path("run.toml"), overrides))
    return column(values["out"], "loss")


def stored(folder, kinds=None):
    """Every whole tensor of the newest checkpoint there."""
    checkpoint = newest_intact(Path(folder))
    return {
        f"{kind}:{name}": checkpoint.read(name, tuple(slice(0, n) for n in header.shape), kind)
        for name, header in checkpoint.headers.items()
        for kind in kinds or checkpoint.kinds(name)
    }
