"""A plugin's layers, MLPs and head fit into the shared decoder."""

import numpy as np
import pytest

import polyshard
from polyshard.core.nn.heads import Head
from polyshard.models.heads import HeadChoice
from polyshard.plugins import Block, DecoderLayer, DecoderSpec, Module
from polyshard_conformance.checks import assert_close

IDS = np.array([[3, 1, 4, 1, 5]])
SIZES = {
    "vocab_size": 11,
    "hidden_size": 8,
    "intermediate_size": 6,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.3,
}


class Plain(DecoderSpec):
    model_type = "plain"


def logits(kind, mesh):
    model = polyshard.build(kind(**SIZES), mesh)
    return model.ops.numpy(model(IDS).logits)


class Doubling(Module):
    def forward(self, x):
        return x * 2


class DoublingWithBatch(Module):
    def forward(self, x, batch):
        assert batch.lengths[0] == IDS.size
        return x * 2


class DoublingWithOption(Module):
    def forward(self, x, batch=None):
        assert batch is None
        return x * 2


@pytest.mark.parametrize("mlp", [DoublingWithBatch, DoublingWithOption])
def test_an_mlp_gets_the_batch_only_if_its_spec_says_so(mesh, mlp):
    def with_mlp(kind):
        class Own(Plain):
            def make_mlp(self, mesh, index):
                return kind(mesh)

            def mlp_takes_batch(self, index):
                return kind is DoublingWithBatch or super().mlp_takes_batch(index)

        return Own

    assert_close(logits(with_mlp(mlp), mesh), logits(with_mlp(Doubling), mesh), 0)


@pytest.mark.parametrize("gives_batch", [False, True])
def test_a_derived_layer_calls_the_mlp_with_or_without_the_batch(mesh, gives_batch):
    class Layer(DecoderLayer):
        def forward(self, x, rotation, batch):
            x = x + self.self_attn(self.input_layernorm(x), rotation, batch)
            y = self.post_attention_layernorm(x)
            return x + (self.mlp(y, batch) if gives_batch else self.mlp(y))

    class Own(Plain):
        def make_layer(self, mesh, index):
            return Layer(mesh, self, index)

    assert_close(logits(Own, mesh), logits(Plain, mesh), 0)


def test_a_derived_layer_may_make_its_modules_itself_and_inherit_the_forward_pass(mesh):
    class Layer(DecoderLayer):
        def __init__(self, mesh, spec, index):
            Module.__init__(self, mesh)
            self.input_layernorm = spec.make_norm(mesh)
            self.self_attn = spec.make_attention(mesh, index)
            self.post_attention_layernorm = spec.make_norm(mesh)
            self.mlp = spec.make_mlp(mesh, index)

    class Own(Plain):
        def make_layer(self, mesh, index):
            return Layer(mesh, self, index)

    assert_close(logits(Own, mesh), logits(Plain, mesh), 0)


def test_a_family_ends_in_the_head_that_its_spec_chooses(mesh):
    class Score(Head):
        def __init__(self, mesh):
            super().__init__(mesh)
            self.weight = self.declare_copy("weight", (1, SIZES["hidden_size"]), std=1)

        def predict(self, hidden, batch):
            return self.ops.linear(hidden, self.weight)

    class Choice(HeadChoice):
        path = "score"

        def block(self, body):
            reads = "hidden", "batch"
            return Block(self.path, Score, reads, "output", lambda batch: (batch.tokens, 1))

    class Own(Plain):
        @property
        def head_choice(self):
            return Choice()

    assert logits(Own, mesh).shape == (*IDS.shape, 1)
