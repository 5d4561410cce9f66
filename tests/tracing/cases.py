"""Small models of every kind with random weights, and padded inputs for them."""

import functools
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np

import polyshard
from polyshard import LlamaSpec
from polyshard.models import find_model
from polyshard.plugins import Block, DocumentHead, HeadChoice, Module, token_input
from tests import oracle
from tests.models.test_encoder_decoder import SPECS

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = oracle.MODELS["llama"][1]
BERT = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
BERT |= {"num_hidden_layers": 2, "max_position_embeddings": 16}


@functools.cache
def example(path):
    return runpy.run_path(EXAMPLES / path)


def bert(**fields):
    return example("bert_plugin/polyshard_bert.py")["BertSpec"](**BERT | fields)


def with_layer(function, *reads, **fields):
    """Return a LLaMA with `function(layer, x, *reads)` after its first layer, as "model.own"."""

    class Own(Module):
        def __init__(self, mesh):
            super().__init__(mesh)
            self.weight = self.declare_copy("weight", (3, 16), std=0.5)

        forward = function

    class OwnSpec(LlamaSpec):
        def blocks(self):
            blocks = super().blocks()
            blocks.insert(3, Block("model.own", Own, ("hidden", *reads), "hidden", self.hidden))
            return blocks

    return OwnSpec(**SMALL | {"num_hidden_layers": 1} | fields)


def convolution(self, x, batch):
    """A causal convolution, which keeps documents apart by their positions."""
    ops, y = self.ops, x * self.weight[0]
    for back in (1, 2):
        earlier = ops.concat([ops.zeros([back, x.shape[1]], x), x], 0)[: x.shape[0]]
        is_inside = (batch.tokens_before >= back).astype(np.float32)[:, None]
        y = y + earlier * ops.tensor(is_inside, x) * self.weight[back]
    return y


def every_operation(self, x, gains, batch):
    """The operations of the contract, and of NumPy, that no built-in layer has."""
    ops, positions = self.ops, batch.position_ids
    is_chosen = (positions % 2 == 1) & ~(positions > 5) | (np.int64(0) == positions)
    factors = np.where(is_chosen, np.minimum(positions, 3) / 2, np.maximum(gains, 0.25))
    y = ops.log(ops.exp(-x) + 2) * ops.tensor(factors.reshape(-1, 1), x) + ops.max(x, 1) ** 2
    y = y + ops.cumsum(ops.sort(x)) * 0.1 + ops.cast(ops.argmax(x), x) * 0.1
    rows = ops.put_rows(self.weight * 1, ops.tensor(np.array([1])), ops.sigmoid(self.weight[:1]))
    counts = ops.cast(ops.histogram(ops.tensor(np.array([0, 2, 2])), 3), x).reshape([1, 3])
    # Paddle's predictor would get each of the rest wrong, but for the backend's forms of them.
    positive = ops.sigmoid(y) * 2 * 3 + 1
    y = (
        ops.log(positive)
        + ops.rsqrt(positive)
        + positive / (x * x + 1)
        + ops.cumsum(positive) * 0.1
    )
    numbers = ops.tensor(positions)
    y = y + ops.cast((-(numbers + numbers) * 3 * numbers)[:, None], x) * 0.01
    pairs = ops.permute(ops.concat([numbers[None], numbers[None] + 1], 0), [1, 0]).reshape(
        [-1, 2, 1]
    )
    y = y + ops.cast(pairs[:, 1], x) * 0.1
    return ops.take_rows(y, ops.arange(x.shape[0], x)) + ops.matmul(counts, rows)


class MeanHead(DocumentHead):
    def __init__(self, mesh):
        super().__init__(mesh, "mean")
        self.weight = self.declare_copy("weight", (3, 16), std=0.5)

    def predict(self, hidden, batch):
        return self.ops.linear(self.pool(hidden, batch), self.weight)


class Mean(HeadChoice):
    path, class_endings = "mean", ()

    def block(self, body):
        def shape(batch):
            return batch.per_document.tokens, 3

        return Block(self.path, MeanHead, ("hidden", "batch"), "output", shape)


class MeanSpec(LlamaSpec):
    @property
    def head_choice(self):
        return Mean()


OWN = {
    "bert": bert,
    "bert-classifier": lambda: bert(num_labels=3),
    "classifier": lambda: LlamaSpec(**SMALL, num_labels=3, pad_token_id=3),
    "mean-pooling": lambda: MeanSpec(**SMALL),
    "convolution": lambda: with_layer(convolution, "batch"),
    "every-operation": lambda: with_layer(every_operation, token_input("gains", 0.5), "batch"),
    "side-by-side": lambda: example("model_plugin/polyshard_side_by_side.py")["SideBySideSpec"](
        vocab_size=32
    ),
}
_RECURRENT = "qwen3_5", "qwen3_next", "nemotron_h"  # which are refused
NAMES = [name for name in (*oracle.MODELS, *SPECS, *OWN) if not name.startswith(_RECURRENT)]


def spec_of(name, **fields):
    if name in OWN or name in SPECS:
        spec = OWN[name]() if name in OWN else SPECS[name]
        return spec.model_copy(update=fields)
    kind, values = oracle.MODELS[name]
    return find_model(kind).parse(values | fields)


def build(mesh, spec, **options):
    """Return a model in evaluation mode, whose biases and norms hide no mistake."""
    return randomised(polyshard.build(spec, mesh, **options))


def randomised(model):
    for parameter in model.weights():
        replace(parameter, sharding=replace(parameter.sharding, std=0.2)).initialise(seed=1)
    model.checks.record_initial_shards(model)
    model.eval()
    return model


def padded(model, rows, length, seed):
    """Return a call's arrays. The rows have left padding, right padding, gaps and none in turn."""
    rng, inputs = np.random.default_rng(seed), {}
    halves = (
        {"": length, "decoder_": max(length - 2, 1)} if model.spec.has_encoder else {"": length}
    )
    for prefix, count in halves.items():
        columns, cut = np.arange(count), count // 3
        kinds = [columns >= cut, columns < count - cut, columns % 3 != 1, columns >= 0]
        mask = np.array([kinds[(row + seed) % 4] for row in range(rows)], np.int64)
        ids = np.where(mask, rng.integers(32, size=mask.shape), -100)
        inputs |= {f"{prefix}input_ids": ids, f"{prefix}attention_mask": mask}
    for name, default in model.token_inputs.items():
        inputs[name] = rng.integers(2, size=(rows, length)).astype(
            np.float32 if isinstance(default, float) else np.int64
        )
    return inputs


def logits(model, inputs):
    return model.ops.numpy(model(**inputs).logits)


def call(module, ops, inputs):
    return ops.numpy(module(**{name: ops.tensor(x) for name, x in inputs.items()}))
