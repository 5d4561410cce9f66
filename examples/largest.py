"""The prompts and the reward of docs/guides/train-with-rewards.md."""

import argparse
import json
import random
import re
from pathlib import Path


def correct(completions, answer, **kwargs):
    """Give 1 to a completion that ends with the right number and names no other."""
    return [
        float(bool(re.fullmatch(rf"[^\d-]*{number}\.?", completion[-1]["content"])))
        for completion, number in zip(completions, answer, strict=True)
    ]


def row(numbers):
    prompt = [
        {"role": "system", "content": "Reply with one number."},
        {"role": "user", "content": f"Pick the largest number: {', '.join(map(str, numbers))}"},
    ]
    return {"prompt": prompt, "answer": max(numbers)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)

    rng = random.Random(0)
    lists = (rng.sample(range(10, 100), 4) for _ in range(2000))
    unique = list({frozenset(numbers): numbers for numbers in lists}.values())  # in any order
    for name, size in [("train", 1000), ("validation", 50), ("test", 200)]:
        path = folder / f"{name}.jsonl"
        path.write_text("".join(json.dumps(row(unique.pop())) + "\n" for _ in range(size)))
        print(f"{path}: {size} rows")


if __name__ == "__main__":
    main()
