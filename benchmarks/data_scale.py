"""Time and peak memory of preparing a corpus, in a fresh process, as it grows tenfold. Linux."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from side import resident

import polyshard
from polyshard.data.config import DataConfig
from polyshard.data.reading import DataReader

TOKENIZER = "HuggingFaceTB/SmolLM2-135M"


def prepare(path):
    tokenizer, config = polyshard.load_tokenizer(TOKENIZER), DataConfig(path=path)
    start = time.perf_counter()
    dataset = DataReader(config, polyshard.LlamaSpec(vocab_size=49152), tokenizer).read(config.path)
    dataset.step(0, 1, 32)[:]
    print(f"{time.perf_counter() - start:6.1f} s {resident('VmHWM') >> 20:5} MiB")


def main():
    rows = "".join(json.dumps({"text": text}) + "\n" for text in topics.values())
    for extension, content in {".txt": "\n".join(topics.values()), ".jsonl": rows}.items():
        for megabytes in (20, 200):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"corpus{extension}")
                with path.open("wb") as file:
                    while file.tell() < megabytes * 10**6:
                        file.write(content.encode())
                print(f"{megabytes:4} MB of {extension:<7}", end="", flush=True)
                options = {
                    "env": os.environ | {"POLYSHARD_CACHE": folder},
                    "stderr": subprocess.DEVNULL,
                }
                subprocess.run([sys.executable, __file__, path], check=True, **options)


if __name__ == "__main__":
    prepare(sys.argv[1]) if sys.argv[1:] else main()
