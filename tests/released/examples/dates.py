"""Teach a seq2seq model to write dates in ISO form, and score it on dates that it has not seen."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from datetime import date, timedelta
from pathlib import Path

import polyshard

FORMS = ["%d %B %Y", "%B %d, %Y", "%d.%m.%Y", "%a %d %b %Y", "%m/%d/%Y", "%Y %b %d"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="torch")
    options, passed_on = parser.parse_known_args()

    rng = random.Random(0)
    days = [date(1950, 1, 1) + timedelta(n) for n in rng.sample(range(36500), 20_300)]
    rows = [{"source": day.strftime(rng.choice(FORMS)), "target": day.isoformat()} for day in days]
    held_out, training = rows[:300], rows[300:]

    with tempfile.TemporaryDirectory() as folder:
        data, out = Path(folder, "dates.jsonl"), Path(folder, "run")
        data.write_text("".join(json.dumps(row) + "\n" for row in training))
        train = [sys.executable, "-m", "polyshard", "train", Path(__file__).with_suffix(".toml")]
        settings = [f"data.path={data}", f"out={out}", f"--backend={options.backend}", *passed_on]
        if status := subprocess.run([*train, *settings]).returncode:
            sys.exit(status)
        model = polyshard.load(out, polyshard.init(options.backend))
        tokenizer = polyshard.load_tokenizer(out)

    sources = [tokenizer.encode(row["source"]) for row in held_out]
    answers = [
        tokenizer.decode(ids[:-1]) for ids in polyshard.generate(model, sources, max_new_tokens=12)
    ]
    for row, answer in zip(held_out[:5], answers, strict=False):
        print(f"{row['source']:<20} {answer}")
    right = sum(row["target"] == answer for row, answer in zip(held_out, answers, strict=True))
    print(f"exact match: {right / len(held_out):.1%}")


if __name__ == "__main__":
    main()
