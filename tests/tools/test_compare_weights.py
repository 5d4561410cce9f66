"""Weights find their counterparts across names, layouts and fusions, or are reported."""

import numpy as np
import pytest

from polyshard.testing import compare_modules
from tests.ports import INPUTS, framework, mlp, normal

IDS = np.arange(12).reshape(3, 4) % 7


@pytest.fixture
def torch():
    return framework("torch")


@pytest.fixture
def f(backend):
    return framework(backend)


def assert_equal_both_ways(a, b, *inputs):
    for report in (compare_modules(a, b, *inputs), compare_modules(b, a, *inputs)):
        assert report.equal, str(report)
    return str(report)


@pytest.mark.one_backend
def test_other_names_are_matched_in_the_order_of_execution(torch, f):
    def step():
        return f.nn.LeakyReLU(0.2), f.nn.Dropout(0.3)

    body = f.nn.Sequential(f.Linear(8, 8), *step(), f.Linear(8, 8), *step())
    theirs = f.module(lambda self, x: self.last(self.body(x)), last=f.Linear(8, 3), body=body)
    assert "body.3 = fc2" in assert_equal_both_ways(mlp(torch), theirs, INPUTS[mlp])


@pytest.mark.one_backend
def test_the_numbers_of_a_sequential_may_shift(torch, f):
    ours = torch.nn.Sequential(
        *(x for _ in "abc" for x in (torch.Linear(4, 4), torch.nn.Identity()))
    )
    theirs = f.nn.Sequential(*(f.Linear(4, 4) for _ in "abc"))
    assert "1 = 2" in assert_equal_both_ways(ours, theirs, normal(2, 4))


@pytest.mark.one_backend
def test_a_mapping_settles_what_order_gets_wrong(torch, f):
    ours = torch.module(
        lambda m, x: m.a(x).tanh() * m.b(x), a=torch.Linear(4, 4), b=torch.Linear(4, 4)
    )
    theirs = f.module(
        lambda m, x: m.up(x) * m.gate(x).tanh(), up=f.Linear(4, 4), gate=f.Linear(4, 4)
    )
    report = compare_modules(ours, theirs, normal(2, 4))
    assert not report.equal
    assert "Matched by order:\n  a = up" in str(report)
    assert compare_modules(ours, theirs, normal(2, 4), mapping={"a": "gate"}).equal


@pytest.mark.one_backend
def test_a_mapping_that_does_not_fit_is_not_passed_over(torch, f):
    report = compare_modules(mlp(torch), mlp(f), INPUTS[mlp], mapping={"fc1": "out"})
    assert not report.equal
    assert "ignore them):\n  fc1.weight [8, 8]" in str(report)


def test_a_fused_layer_matches_its_parts(torch, f):
    def fused(self, x):
        gate, up = self.gate_up(x).chunk(2, -1)
        return gate.tanh() * up

    ours, x = torch.module(fused, gate_up=torch.Linear(4, 8)), normal(2, 4)
    parts = {"up": f.Linear(4, 4), "gate": f.Linear(4, 4)}
    assert_equal_both_ways(ours, f.module(lambda m, x: m.gate(x).tanh() * m.up(x), **parts), x)
    reordered = f.module(lambda m, x: m.up(x) * m.gate(x).tanh(), **parts)
    assert compare_modules(ours, reordered, x, mapping={"gate_up": "gate+up"}).equal


def test_raw_parameters_are_transposed_by_shape_or_when_told(torch, f):
    def build(f, shape, forward):
        return f.module(forward, w=f.parameter(normal(*shape)))

    x = normal(2, 4)
    ours, theirs = (
        build(torch, (3, 4), lambda m, x: x @ m.w.T),
        build(f, (4, 3), lambda m, x: x @ m.w),
    )
    assert_equal_both_ways(ours, theirs, x)
    ours, theirs = (
        build(torch, (4, 4), lambda m, x: x @ m.w.T),
        build(f, (4, 4), lambda m, x: x @ m.w),
    )
    assert "map it to w.T" in str(compare_modules(ours, theirs, x))
    assert compare_modules(ours, theirs, x, mapping={"w": "w.T"}).equal


@pytest.mark.one_backend
def test_an_unused_weight_without_a_counterpart_is_never_passed_over(torch, f):
    plain, extended, x = mlp(torch), mlp(f), INPUTS[mlp]
    extended.pooler = f.Linear(3, 2)
    for pair in ((plain, extended), (extended, plain)):
        report = compare_modules(*pair, x)
        assert (report.equal, report.first) == (False, "pooler")
        assert "pooler.weight [2, 3]\n  pooler.bias [2]" in str(report)
        assert compare_modules(*pair, x, ignore=["pooler"]).equal


def test_tied_weights(torch, f):
    def build(f):
        layers = {"embed": f.nn.Embedding(7, 4), "head": f.Linear(4, 7, bias=False)}
        return f.module(lambda self, ids: self.head(self.embed(ids).tanh()), **layers)

    ours = build(torch)
    ours.head.weight = ours.embed.weight
    tied = f.module(
        lambda m, ids: m.embed(ids).tanh() @ m.embed.weight.T, embed=f.nn.Embedding(7, 4)
    )
    assert_equal_both_ways(ours, tied, IDS)
    report = compare_modules(ours, build(f), IDS)
    assert report.first == "embed"
    assert "the reference ties embed.weight and head.weight" in str(report)
    report = compare_modules(build(f), ours, IDS)
    assert report.first == "head"
    assert "the candidate ties embed.weight and head.weight" in str(report)


def test_a_table_that_no_checkpoint_holds_is_not_copied(torch, f):
    def build(f, base):
        scale = f.module(lambda self, x: x * self.table)
        scale.register_buffer("table", f.tensor(base ** -np.arange(4, dtype=np.float32)), False)
        return f.nn.Sequential(scale)

    assert compare_modules(build(torch, 10), build(f, 10), normal(2, 4)).equal
    assert compare_modules(build(torch, 10), build(f, 50), normal(2, 4)).first == "0"


def test_gradients_are_compared_inside_inference_mode(torch, f):
    ours, theirs = mlp(torch), mlp(f)
    with torch.top.inference_mode():
        assert_equal_both_ways(ours, theirs, INPUTS[mlp])


def test_an_epsilon_counts_however_it_is_given(torch, f):
    def build(eps):
        return f.module(
            lambda m, x: x * ((x * x).mean(-1, keepdim=True) + float(m.eps)).rsqrt(), eps=eps
        )

    ours, x = torch.nn.RMSNorm(8, elementwise_affine=False), normal(2, 8)
    assert compare_modules(ours, build(np.finfo(np.float32).eps), x).equal
    assert "eps is 1e-07" in str(compare_modules(build(np.float32(1e-7)), build(1e-6), x))
    ours = torch.nn.RMSNorm(8)
    theirs = f.module(
        lambda m, x: build(m.eps)(x) * m.weight, weight=f.parameter(normal(8)), eps=1e-6
    )
    assert "eps is 1.19209e-07 in the reference" in str(compare_modules(ours, theirs, x))


def test_an_observer_may_resize_its_buffers_then_and_later(torch):
    ours, theirs = (torch.top.ao.quantization.PerChannelMinMaxObserver() for _ in "ab")
    ours.template = torch.top.empty(2, device="meta")
    assert compare_modules(ours, theirs, normal(3, 4)).equal
    assert ours.min_val.shape == (0,)
    ours(torch.tensor(normal(3, 4)))


def test_transformers_conv1d(f):
    from transformers.pytorch_utils import Conv1D

    assert_equal_both_ways(Conv1D(4, 4), f.Linear(4, 4), normal(2, 4))


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_recurrent_layers(torch, f, kind):
    ours = getattr(torch.nn, kind)(4, 3, 2, dropout=0.5, batch_first=True, bidirectional=True)
    if f.top.__name__ == "paddle":
        theirs = getattr(f.nn, kind)(4, 3, 2, dropout=0.5, direction="bidirect")
    else:
        theirs = getattr(f.nn, kind)(4, 3, 2, dropout=0.5, batch_first=True, bidirectional=True)
    assert "(except in eval mode)" in assert_equal_both_ways(ours, theirs, normal(2, 5, 4))


def test_checkpointed_dropout_is_recomputed_with_its_mask(torch, f):
    from torch.utils.checkpoint import checkpoint

    ours = torch.module(lambda m, x: checkpoint(m.mlp, x, use_reentrant=False), mlp=mlp(torch))
    assert_equal_both_ways(ours, f.module(lambda m, x: m.mlp(x), mlp=mlp(f)), INPUTS[mlp])


@pytest.mark.only("paddle")
class TestPaddle:
    @pytest.mark.parametrize("width", [8, 6])
    def test_built_in_attention(self, torch, f, width):
        ours = torch.nn.MultiheadAttention(8, 2, kdim=width, vdim=width, batch_first=True)
        theirs = f.nn.MultiHeadAttention(8, 2, kdim=width, vdim=width)
        assert_equal_both_ways(ours, theirs, normal(2, 5, 8), *[normal(2, 3, width)] * 2)

    def test_built_in_transformer_with_the_sequence_first(self, torch, f):
        ours = torch.module(
            lambda self, x: self.layer(x.transpose(0, 1)).transpose(0, 1),
            layer=torch.nn.TransformerEncoderLayer(8, 2, 16),
        )
        theirs = f.module(lambda m, x: m.layer(x), layer=f.nn.TransformerEncoderLayer(8, 2, 16))
        text = assert_equal_both_ways(ours, theirs, normal(2, 5, 8))
        assert "3 shared dropout mask(s)" in text
        assert "layer.self_attn (except in eval mode)" in text
        theirs.layer = f.nn.TransformerEncoderLayer(8, 4, 16)
        report = compare_modules(ours, theirs, normal(2, 5, 8))
        assert report.first == "layer.self_attn"
        assert "num_heads is 2 in the reference and 4" in str(report)

    def test_dropout_that_scales_in_eval_mode(self, torch, f):
        theirs = f.nn.Dropout(0.5, mode="downscale_in_infer")
        report = compare_modules(torch.nn.Dropout(0.5), theirs, normal(4, 8))
        assert not report.equal
        assert "mode is upscale_in_train in the reference and downscale_in_infer" in str(report)

    def test_dropout_of_channels_that_come_last(self, torch, f):
        def forward(self, x):
            return self.drop(x.transpose([0, 2, 3, 1])).transpose([0, 3, 1, 2])

        ours, x = (
            torch.module(lambda m, x: m.drop(x), drop=torch.nn.Dropout2d()),
            normal(2, 4, 4, 4),
        )
        assert_equal_both_ways(ours, f.module(forward, drop=f.nn.Dropout2D(data_format="NHWC")), x)
        assert compare_modules(ours, f.module(forward, drop=f.nn.Dropout()), x).first == "drop"

    def test_built_in_decoder_with_other_names(self, torch, f):
        ours = torch.nn.TransformerDecoderLayer(8, 2, 16, batch_first=True)
        theirs = f.nn.TransformerDecoderLayer(8, 2, 16)
        assert_equal_both_ways(ours, theirs, normal(2, 5, 8), normal(2, 3, 8))

    def test_sparse_embeddings_and_their_padding(self, torch, f):
        theirs = f.nn.Embedding(7, 4, sparse=True)
        assert_equal_both_ways(torch.nn.Embedding(7, 4, sparse=True), theirs, IDS)
        report = compare_modules(torch.nn.Embedding(7, 4, padding_idx=0), theirs, IDS)
        assert "padding_idx is 0 in the reference and None in the candidate" in str(report)

    @pytest.mark.parametrize("kind", ["LSTMCell", "GRUCell"])
    def test_recurrent_cells(self, torch, f, kind):
        assert_equal_both_ways(
            getattr(torch.nn, kind)(4, 3), getattr(f.nn, kind)(4, 3), normal(2, 4)
        )

    def test_a_mask_in_another_convention_does_not_take_the_blame(self, torch, f):
        def build(activation):
            layer = f.nn.TransformerEncoderLayer(8, 2, 16, activation=activation)
            return f.module(lambda m, x, pad: m.layer(x, (~pad).unsqueeze([1, 2])), layer=layer)

        ours = torch.module(
            lambda m, x, pad: m.layer(x, src_key_padding_mask=pad),
            layer=torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
        )
        inputs = normal(2, 5, 8), np.arange(10).reshape(2, 5) > 7
        assert_equal_both_ways(ours, build("relu"), *inputs)
        report = compare_modules(ours, build("gelu"), *inputs)
        assert report.first == "layer"
        assert "begins before layer.dropout:" in str(report)

    def test_attention_with_the_sequence_first_on_one_side(self, torch, f):
        ours, theirs = torch.nn.MultiheadAttention(8, 2), f.nn.MultiHeadAttention(8, 2)
        report = compare_modules(ours, theirs, *[normal(2, 5, 8)] * 3)
        assert "batch_first is False in the reference and True" in str(report)
