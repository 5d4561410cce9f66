"""Classifiers as transformers and PEFT make and read them."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import polyshard
from tests import oracle

PAD = 3
NAMES = {"id2label": {0: "no", 1: "maybe", 2: "yes"}}
# The last row ends in the pad id, which its mask does not hide.
IDS = np.array([[5, 9, 4, 7, 11, 6], [8, PAD, 12, 10, PAD, PAD], [13, 14, 15, 16, 17, PAD]])
MASK = np.array([[1] * 6, [1] * 4 + [0] * 2, [1] * 6])


def load(source, **options):
    return polyshard.load(source, polyshard.init("torch", device="cpu"), **options)


def theirs(source, **keys):
    """Return transformers' classifier, with a new head if `source` has none."""
    import torch
    from transformers import AutoConfig, AutoModelForSequenceClassification

    torch.manual_seed(0)
    options = {"attn_implementation": "eager", "dtype": "float32"}
    if AutoConfig.from_pretrained(source).model_type in oracle.MIXTURES:
        options["experts_implementation"] = "eager"
    return AutoModelForSequenceClassification.from_pretrained(source, **options | keys).eval()


def exactly(folder):
    """Return transformers' classifier, which must have no missing or unexpected tensor."""
    from transformers import AutoModelForSequenceClassification

    _, report = AutoModelForSequenceClassification.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return theirs(folder)


def save_classifier(source, folder="classifier", **keys):
    model = theirs(source, **{"pad_token_id": PAD} | keys)
    model.save_pretrained(folder)
    return model


def their_logits(model, padding=PAD):
    ids = np.where(MASK, IDS, padding)
    return oracle.call(model, input_ids=ids, attention_mask=MASK).logits.detach().numpy()


def logits_of(model):
    ops = model.ops
    return ops.numpy(model(ops.tensor(IDS), attention_mask=ops.tensor(MASK)).logits)


def read(folder, name="config.json"):
    return json.loads(Path(folder, name).read_text())


def change(folder, name="config.json", **keys):
    Path(folder, name).write_text(json.dumps(read(folder, name) | keys))


def tensors_in(folder):
    return load_file(next(Path(folder).glob("*.safetensors")))
