"""Time and peak memory of preparing a corpus, in a fresh process, as it grows tenfold. Linux."""

import itertools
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
from polyshard.tokenization import auto_tokenizer

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def prepare(path):
    auto_tokenizer.imports_torch = False  # as in the command
    config, spec = DataConfig(path=path), polyshard.LlamaSpec(vocab_size=49152)
    start = time.perf_counter()
    dataset = DataReader(config, spec, polyshard.load_tokenizer(TOKENIZER)).read(config.path)
    dataset.step(0, 1, 32)[:]
    print(f"{time.perf_counter() - start:6.1f} s {resident('VmHWM') >> 20:5} MiB")


def chats():
    """Yield chats of two questions and two answers, each of 400 characters."""
    text, roles = "\n".join(topics.values()), itertools.cycle(["user", "assistant"])
    for start in range(0, len(text) - 1600, 1600):
        parts = (text[at : at + 400] for at in range(start, start + 1600, 400))
        yield {"messages": [{"role": next(roles), "content": part} for part in parts]}


def main():
    corpora = {
        "text.txt": "\n".join(topics.values()),
        "text.jsonl": "".join(json.dumps({"text": text}) + "\n" for text in topics.values()),
        "chats.jsonl": "".join(json.dumps(row) + "\n" for row in chats()),
    }
    corpora["chats.json"] = corpora["chats.jsonl"].replace("\n", ",")  # an array on one line
    for name, content in corpora.items():
        for megabytes in (20, 200):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, name)
                with path.open("wb") as file:
                    is_array = path.suffix == ".json"
                    if is_array:
                        file.write(b"[")
                    while file.tell() < megabytes * 10**6:
                        file.write(content.encode())
                    if is_array:
                        file.seek(-1, os.SEEK_CUR)  # over the last comma
                        file.write(b"]")
                print(f"{megabytes:4} MB of {name:<12}", end="", flush=True)
                options = {
                    "env": os.environ | {"POLYSHARD_CACHE": folder},
                    "stderr": subprocess.DEVNULL,
                }
                subprocess.run([sys.executable, __file__, path], check=True, **options)


if __name__ == "__main__":
    if sys.argv[1:]:
        prepare(sys.argv[1])
    else:
        main()
