"""Write Python's own copy of its reference manual as the data of docs/guides/distil-a-model.md."""

import argparse
import json
import random
from pathlib import Path
from pydoc_data.topics import topics

PARAGRAPHS = 10  # in a document


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)

    # Topics repeat each other. Each paragraph is kept once, so none that is held out is trained on.
    every = (" ".join(x.split()) for topic in topics.values() for x in topic.split("\n\n"))
    unique = list(dict.fromkeys(every))
    texts = ["\n".join(unique[i : i + PARAGRAPHS]) for i in range(0, len(unique), PARAGRAPHS)]
    random.Random(0).shuffle(texts)
    for name, part in [("train", texts[20:]), ("held-out", texts[:20])]:
        path = folder / f"{name}.jsonl"
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in part))
        print(f"{path}: {len(part)} rows")


if __name__ == "__main__":
    main()
