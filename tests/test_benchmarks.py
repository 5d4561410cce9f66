"""The rows of `make bench` for LoRA and DPO, at toy size. Each fails if the losses differ."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import long

SCRIPT = """
import dataclasses, sys, table, work
row = table.ROWS[sys.argv[1]]
model = work.llama(32, 48, 1, 2, 1, 101) | {"initializer_range": 0.2}
real = work.works(on_gpu=False)[row.work]
toy = dataclasses.replace(real, model=model, lengths=(24, 17, 12, 20), prompt=min(real.prompt, 8))
print(*table.measure(row, toy, rounds=2, rate=1e9))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")
@pytest.mark.parametrize("row", [long("lora-chunked-memory"), "dpo"])
def test_both_sides_do_the_same_work(row):
    command, folder = [sys.executable, "-c", SCRIPT, row], Path(__file__).parents[1] / "benchmarks"
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    assert ("tensors" if "memory" in row else "GFLOP/s") in done.stdout
