"""The peak resident memory of whole runs at dp=4, for each ZeRO level.

A run loads a model, saves a checkpoint while it goes on training, and stops. A second process
resumes it and saves again. Nothing is subtracted, and the allocator is as users have it.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from side import QUIET, resident
from work import llama

import polyshard

RANKS = 4
SIZES = llama(768, 2048, 12, 12, 4, 4096)
# Of a parameter's 16 bytes in fp32, those that each level divides among the ranks.
DIVIDED = 0, 8, 12, 16


def on_rank(config):
    polyshard.train(config)
    Path(config["out"] + f"-{os.environ['RANK']}.peak").write_text(str(resident("VmHWM")))


def measure(folder, backend, zero):
    """Return the peak bytes of the fullest rank, over a run and its resumption."""
    peaks = []
    for stop in (5, 7):
        train = {"steps": 7, "stop_after": stop, "save_every": 3, "keep": 1}
        config = {
            "backend": backend,
            "device": "cpu",
            "out": f"{folder}/{backend}-{zero}",
            "model": {"from": f"{folder}/model"},
            "data": {"path": f"{folder}/text.txt", "tokenizer": "bytes", "seq_len": 16},
            "parallel": {"dp": RANKS, "zero": zero},
            "train": train | {"batch_size": 2 * RANKS, "micro_batch_size": 1},
        }
        command = [sys.executable, "-m", "polyshard", "launch", f"--nproc={RANKS}", __file__]
        options = {"env": os.environ | QUIET, "capture_output": True, "timeout": 1800}
        done = subprocess.run([*command, json.dumps(config)], text=True, **options)
        assert done.returncode == 0, done.stderr
        peaks += [int(path.read_text()) for path in Path(folder).glob(f"{backend}-{zero}-*.peak")]
    return max(peaks)


def main(backends):
    with tempfile.TemporaryDirectory() as folder:
        model = polyshard.build(polyshard.LlamaSpec(**SIZES), polyshard.init(device="cpu"))
        polyshard.save(model, f"{folder}/model")
        count = sum(p.size for p in model.declared())
        Path(folder, "text.txt").write_text("the same run, wherever it runs. " * 100)
        for backend in backends:
            peaks = []
            for zero, divided in enumerate(DIVIDED):
                peaks.append(measure(folder, backend, zero))
                line = f"{backend}, {count:,} parameters, zero={zero}: {peaks[-1] / 2**20:.0f} MiB"
                if promised := count * divided * (1 - 1 / RANKS):
                    line += f", which saves {(peaks[0] - peaks[-1]) / promised:.0%} of the promise"
                print(line, flush=True)


if __name__ == "__main__":
    if "RANK" in os.environ:
        on_rank(json.loads(sys.argv[1]))
    else:
        main(sys.argv[1:] or ["torch", "paddle", "oneflow"])
