"""What `parity` records of a step, and how it measures the difference between two records."""

import math
from functools import partial

import numpy as np
import pytest

import polyshard
from polyshard.core.batch.sample import Sample, shift
from polyshard.models.build import build_empty
from polyshard.plugins import Block, Module, Spec, input_ids
from polyshard.tools.compare.arrays import tensor_error
from polyshard.tools.parity.comparison import Comparison, StepTraces
from polyshard.tools.parity.observer import Observer
from polyshard.tools.parity.trace import Trace, TraceWriter
from polyshard.tools.relative_error import relative_error
from polyshard.training.config import TrainConfig
from polyshard.training.trainer import Trainer

WIDTH = 4


class Fork(Module):
    def __init__(self, mesh, factor):
        super().__init__(mesh)
        self.factor = factor

    def forward(self, x):
        return x * 2, x * self.factor


class Join(Module):
    def forward(self, x, side):
        return x + side


class ForkedSpec(Spec):
    """A model whose first layer writes two tensors. `factor` changes only the second of them."""

    model_type = "forked"
    vocab_size: int = 11
    tie_word_embeddings: bool = True
    factor: float = 1e-3

    @property
    def width(self):
        return WIDTH

    def blocks(self):
        def embed(mesh):
            return polyshard.VocabParallelEmbedding(mesh, self.vocab_size, WIDTH, std=0.5)

        def two_shapes(batch):
            return self.hidden(batch), self.hidden(batch)

        fork = partial(Fork, factor=self.factor)
        return [
            Block("embed", embed, (input_ids,), "hidden", self.hidden),
            Block("fork", fork, ("hidden",), ("hidden", "side"), two_shapes, is_layer=True),
            Block("join", Join, ("hidden", "side"), "hidden", self.hidden, is_layer=True),
            self.head("embed", std=0.5),
        ]


def record_a_step(spec, folder):
    model = build_empty(spec, polyshard.init("torch", device="cpu"))
    trainer = Trainer.of_run(model, TrainConfig())
    for weight in trainer.masters.weights:
        weight.initialise(0)
    folder.mkdir()
    writer = TraceWriter(folder, rank=0)
    Observer(trainer, writer).attach()
    rows = [np.arange(3), np.arange(5)]
    samples = [Sample.from_positions(i, ids, ids, shift(ids)) for i, ids in enumerate(rows)]
    metrics = trainer.take_step(1, samples)
    writer.end_step(1, metrics.loss, metrics.grad_norm)
    return model, Trace(folder, 1)


def test_each_tensor_that_a_block_writes_is_compared_under_its_own_label(tmp_path):
    model, right = record_a_step(ForkedSpec(), tmp_path / "right")
    _, wrong = record_a_step(ForkedSpec(factor=1.1e-3), tmp_path / "wrong")
    assert right.read("output", "fork[side]").shape == (8, WIDTH)
    differences = list(StepTraces(1, right, wrong).differences(model, 1e-4))
    errors = {(d.what, d.tensor): d.relative for d in differences if d.layer == "fork"}
    assert errors["output", "fork[hidden]"] == 0
    assert ("input gradient", "fork[hidden]") in errors
    verdict = Comparison("right", 1e-4, {"wrong": differences}).verdict()
    assert verdict.endswith("fork: its output of fork[side] differs by 1.0e-01 at step 1")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("reference", "values", "plain", "in_compare"),
    [
        ([3, 4], [3, 5], 0.2, 0.2),
        ([0, 0], [0, 0], math.nan, 0),
        ([0, 0], [0, 2], math.inf, 1),
        ([1, 2], [1, math.nan], math.nan, math.inf),
        ([1, 2], [1, math.inf], math.inf, math.inf),
        ([math.nan, 2], [math.nan, 3], math.nan, 0.5),
        ([math.inf, 2], [math.inf, 3], math.nan, 0.5),
    ],
)
def test_relative_errors_of_zeros_nans_and_infinities(reference, values, plain, in_compare):
    reference, values = np.float32(reference), np.float32(values)
    assert relative_error(values, reference=reference) == pytest.approx(plain, nan_ok=True)
    assert tensor_error(reference, values) == pytest.approx(in_compare)
