import pytest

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


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working directory, with run.toml and its text."""
    (tmp_path / "run.toml").write_text(CONFIG)
    (tmp_path / "text.txt").write_text("the same run, wherever it runs. " * 20)
    monkeypatch.chdir(tmp_path)
    return tmp_path
