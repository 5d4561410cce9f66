"""A block that writes two tensors, another head, and a layer with a decoding state of its own."""

import functools
from dataclasses import replace

import numpy as np
import pytest

import polyshard
from polyshard.core.batch.sample import Sample
from polyshard.core.indices import on_device
from polyshard.core.nn.heads import Head
from polyshard.models.build import build_empty
from polyshard.plugins import Block, Module, Objective, Spec, input_ids
from polyshard.training.config import TrainConfig
from polyshard.training.trainer import Trainer
from polyshard_conformance.checks import assert_close
from tests.helpers import merge, shards

WIDTH, VOCABULARY = 6, 11
RNG = np.random.default_rng(0)
SAMPLES = [
    Sample(i, ids, np.arange(n), (n,), ids, extras={"wanted": RNG.normal(size=n)})
    for i, n in enumerate([5, 2, 4])
    for ids in [RNG.integers(0, VOCABULARY, n)]
]


class Gains(Module):
    def __init__(self, mesh):
        super().__init__(mesh)
        self.a = self.declare_copy("a", (WIDTH,), mean=1, std=0.3)
        self.b = self.declare_copy("b", (WIDTH,), mean=1, std=0.3)


class Writer(Gains):
    def forward(self, x):
        return x * self.a, self.ops.tanh(x * self.b)


class Reader(Gains):
    def forward(self, x, side):
        return x * self.a + side * self.b


class ScoreHead(Head):
    def __init__(self, mesh):
        super().__init__(mesh)
        self.weight = self.declare_copy("weight", (1, WIDTH), std=0.5)

    def predict(self, hidden, batch):
        return self.ops.linear(hidden, self.weight)


class SideSpec(Spec):
    """Every later layer reads a second tensor that the first has written, on whatever stage."""

    model_type = "side"
    vocab_size: int = VOCABULARY
    tie_word_embeddings: bool = False

    @property
    def width(self):
        return WIDTH

    def embedding(self):
        def build(mesh):
            return polyshard.VocabParallelEmbedding(mesh, VOCABULARY, WIDTH, std=0.5)

        return Block("embed", build, (input_ids,), "hidden", self.hidden)

    def blocks(self):
        def both(batch):
            return self.hidden(batch), self.hidden(batch)

        layer = functools.partial(Block, cost=99, is_layer=True)
        return [
            self.embedding(),
            layer("layers.0", Writer, ("hidden",), ("hidden", "side"), both),
            *(
                layer(f"layers.{i}", Reader, ("hidden", "side"), "hidden", self.hidden)
                for i in (1, 2, 3)
            ),
            Block("score", ScoreHead, ("hidden", "batch"), "output", lambda batch: ()),
        ]


class SquaredError(Objective):
    def loss(self, head, hidden, batch):
        ops = head.ops
        is_real = ops.cast(ops.tensor(batch.targets >= 0), hidden).reshape([-1, 1])
        wanted = on_device(ops, batch.packed.extras["wanted"], hidden).reshape([-1, 1])
        return ops.sum_squares((head.predict(hidden, batch) - wanted) * is_real).reshape([])


def _gradients(mesh, zero, recompute, schedule):
    model = build_empty(SideSpec(), replace(mesh, layout=replace(mesh.layout, zero=zero)))
    config = TrainConfig(micro_batch_size=1, recompute=recompute, objective=SquaredError)
    trainer = Trainer.of_run(model, config, schedule)
    for weight in trainer.masters.weights:
        weight.initialise(0)
    return trainer.forward_backward(1, SAMPLES), shards(trainer.grads)


@functools.cache
def in_fp64():
    import torch

    start = merge([shards(polyshard.build(SideSpec(), polyshard.init("torch")).declared())])
    w = {name: torch.tensor(x).double().requires_grad_() for name, x in start.items()}
    x = w["embed.weight"][np.concatenate([sample.input_ids for sample in SAMPLES])]
    x, side = x * w["layers.0.a"], (x * w["layers.0.b"]).tanh()
    for i in (1, 2, 3):
        x = x * w[f"layers.{i}.a"] + side * w[f"layers.{i}.b"]
    wanted = torch.tensor(np.concatenate([sample.extras["wanted"] for sample in SAMPLES]))
    loss = (x @ w["score.weight"][0] - wanted).square().mean()
    loss.backward()
    return loss.item(), {name: x.grad.numpy() for name, x in w.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("axes", "settings"),
    [
        ("tp=1", (0, False, "1f1b")),
        ("pp=4", (0, True, "zero-bubble")),
        ("pp=2,dp=2", (3, False, "1f1b")),
    ],
)
def test_two_tensors_another_head_and_extras_equal_fp64(ranks, axes, settings):
    loss, grads = in_fp64()
    losses, results = zip(*ranks.run(axes, _gradients, *settings), strict=True)
    assert_close(losses, [loss] * len(losses))
    assert_close(merge(results), grads)


class Sums(dict):
    def fork(self, source, target):
        self[target] = self[source]

    def release(self, slot):
        del self[slot]


class RunningSum(Module):
    """A layer that adds up each document's tokens, and while decoding keeps only their sum."""

    def new_state(self, cache):
        return Sums()

    def forward(self, x, batch):
        ops, sums = self.ops, []
        state = batch.cache.state_of(self) if batch.cache else None
        for i, part in enumerate(ops.split(x, list(batch.lengths), 0)):
            ones = np.tri(part.shape[0], dtype=np.float32)
            sums.append(ops.matmul(ops.tensor(ones, x), part))
            if state is not None:
                slot = batch.cache.slots[i]
                sums[-1] = sums[-1] + state.get(slot, 0.0)
                state[slot] = sums[-1][-1:]
        return ops.tanh(ops.concat(sums, 0))


class RecurrentSpec(SideSpec):
    def blocks(self):
        layer = Block("sum", RunningSum, ("hidden", "batch"), "hidden", self.hidden, is_layer=True)
        return [self.embedding(), layer, self.head("embed", std=1.0)]


def test_a_layer_decodes_from_a_state_of_its_own(mesh):
    model, prompts = polyshard.build(RecurrentSpec(), mesh), [[1, 2, 3, 4, 5], [7], [7]]
    generated = polyshard.generate(model, prompts, max_new_tokens=6, prefill_chunk=2)
    for prompt, new in zip(prompts, generated, strict=True):
        logits = mesh.backend.numpy(model([prompt + new[:-1]]).logits)
        assert logits[0, len(prompt) - 1 :].argmax(1).tolist() == new
