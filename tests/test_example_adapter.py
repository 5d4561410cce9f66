"""The example of docs/guides/tune-on-preferences.md, on the real model, with fewer steps."""

import json
import sys
from pathlib import Path

import pytest

import polyshard
from polyshard_conformance.checks import assert_close
from tests.helpers import cli_here, column
from tests.test_examples import EXAMPLES, run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("project")]

DATA = Path("runs/orders-data")


def our_logits_and_pefts(ours, exported):
    """In fp64, since 30 layers in fp32 put PEFT's own logits 1e-4 from the right ones."""
    import peft
    import torch
    import transformers

    row = json.loads((DATA / "pairs-held-out.jsonl").read_text().splitlines()[0])
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(exported, dtype=torch.float64).double()
    base = theirs.active_peft_config.base_model_name_or_path
    ids = transformers.AutoTokenizer.from_pretrained(base).apply_chat_template(
        row["prompt"] + row["chosen"], return_tensors="pt"
    )["input_ids"]
    model = polyshard.load(ours, polyshard.init("torch", device="cpu")).double()
    with torch.no_grad():
        return model(ids).logits.numpy(), theirs(ids).logits.numpy()


def test_an_adapter_learns_from_chats_and_then_from_pairs_and_peft_loads_it():
    run(sys.executable, EXAMPLES / "orders.py", DATA)
    for path in DATA.glob("*-held-out.jsonl"):
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:4]))
    brief = "--device=cpu", "train.batch_size=2", "train.eval_every=2"

    cli_here("train", EXAMPLES / "orders-chats.toml", "train.steps=4", *brief)
    first, *_, last = filter(None, column("runs/orders-chats", "val_loss"))
    assert last < first

    cli_here("train", EXAMPLES / "orders-pairs.toml", "train.steps=2", *brief)
    # The reference is the adapter that the chats left, so every pair starts as a tie.
    assert column("runs/orders-pairs", "reward_accuracy")[0] == 0
    assert column("runs/orders-pairs", "val_reward_accuracy")[-1] >= 0.75

    cli_here("export", "runs/orders-pairs", "adapter", "--adapter")
    assert_close(*our_logits_and_pefts("runs/orders-pairs", "adapter"), 1e-4)
