"""Time and peak memory of `polyshard generate --data`, as a file grows or gains a long prompt.

Each file is answered in a fresh process. Linux only.
"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
from side import resident
from work import llama

import polyshard
from polyshard.cli import app

MODEL = llama(256, 512, 4, 4, 4, 256) | {"max_position_embeddings": 8192}
NEW_TOKENS, LONG = 16, 4096
TOKEN_BYTES = 2 * MODEL["num_hidden_layers"] * MODEL["hidden_size"] * 4  # keys and values in fp32


def answer(folder, lengths):
    """Run the command here on prompts of those lengths, and return its seconds."""
    data, out, rng = folder / "prompts.jsonl", folder / "out.jsonl", np.random.default_rng(0)
    with data.open("w") as file:
        for length in lengths:
            print(json.dumps({"text": "".join(map(chr, rng.integers(97, 123, length)))}), file=file)
    arguments = ["generate", f"{folder}/model", f"--data={data}", "--tokenizer=bytes", "--json"]
    arguments += [f"--max-new-tokens={NEW_TOKENS}", "--temperature=1", "--device=cpu"]
    start = time.perf_counter()
    with out.open("w") as file, redirect_stdout(file):
        app(arguments, standalone_mode=False)
    seconds = time.perf_counter() - start
    with out.open() as file:
        assert sum(len(json.loads(line)["ids"]) for line in file) == len(lengths) * NEW_TOKENS
    return seconds


def measure_here(folder, short, long):
    lengths = np.random.default_rng(0).integers(8, 57, short).tolist()
    lengths[short // 2 : short // 2] = [LONG] * long
    answer(folder, [8])  # imports what the command needs
    opening = answer(folder, [8])  # what any run costs, such as loading the model
    print(answer(folder, lengths) - opening, (resident("VmHWM") - resident("RssFile")) / 2**20)


def measure(folder, short, long=0):
    """Print and return the seconds without start-up, and the peak MiB, of a fresh process."""
    command = [sys.executable, __file__, folder, str(short), str(long)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    seconds, peak = map(float, done.stdout.split())
    print(f"{short:6,} short prompts, {long} long {seconds:6.1f} s {peak:6.0f} MiB", flush=True)
    return np.array([seconds, peak])


def main():
    with tempfile.TemporaryDirectory() as folder:
        model = polyshard.build(polyshard.LlamaSpec(**MODEL), polyshard.init("torch", device="cpu"))
        polyshard.save(model, f"{folder}/model")
        few, many = measure(folder, 1_000), measure(folder, 10_000)
        print(
            "Ten times the prompts take {:.1f}x the time and {:.2f}x the memory.".format(
                *many / few
            )
        )
        without, with_long = measure(folder, 500), measure(folder, 500, long=1)
        own = (LONG + NEW_TOKENS) * TOKEN_BYTES / 2**20
        added = with_long[1] - without[1]
        print(f"The long prompt adds {added:.0f} MiB, and its keys and values are {own:.0f} MiB.")


if __name__ == "__main__":
    if sys.argv[1:]:
        measure_here(Path(sys.argv[1]), *map(int, sys.argv[2:]))
    else:
        main()
