"""Write the made-up chats and preference pairs of docs/guides/tune-on-preferences.md."""

import argparse
import json
import random
from pathlib import Path

PARTS = ["bolts", "nuts", "washers", "hinges", "springs", "rivets", "screws", "clamps", "hooks"]
ORDERS = [
    "Send {count} {part} to bay {bay}.",
    "Bay {bay} needs {count} {part}.",
    "Can bay {bay} have {count} {part}?",
    "Please bring {count} {part} to bay {bay}.",
]
FIELDS = "part={part} count={count} bay={bay}"
SENTENCE = "I will send {count} {part} to bay {bay}."


def turn(role, content):
    return [{"role": role, "content": content}]


def chat(rng, **order):
    """Most chats answer with a sentence, so the preferences have a habit to change."""
    (answer,) = rng.choices([SENTENCE, FIELDS], weights=[2, 1])
    question = rng.choice(ORDERS).format(**order)
    return {"messages": turn("user", question) + turn("assistant", answer.format(**order))}


def pair(rng, **order):
    return {
        "prompt": turn("user", rng.choice(ORDERS).format(**order)),
        "chosen": turn("assistant", FIELDS.format(**order)),
        "rejected": turn("assistant", SENTENCE.format(**order)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)

    rng = random.Random(0)
    orders = [
        {"part": part, "count": count, "bay": bay}
        for part in PARTS
        for count in range(2, 100)
        for bay in "ABCDEF"
    ]
    rng.shuffle(orders)  # each is used once, so no held-out answer is trained on
    for name, make, size in [
        ("chats", chat, 64),
        ("chats-held-out", chat, 16),
        ("pairs", pair, 32),
        ("pairs-held-out", pair, 16),
    ]:
        path = folder / f"{name}.jsonl"
        path.write_text("".join(json.dumps(make(rng, **orders.pop())) + "\n" for _ in range(size)))
        print(f"{path}: {size} rows")


if __name__ == "__main__":
    main()
