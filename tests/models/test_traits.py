"""What a plugin's model allows is found by a probe, so that it is either right or refused."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import polyshard
from polyshard.core.errors import InputError
from polyshard.core.parallel.layout import Layout
from polyshard.core.shapes.backend import shape_mesh
from polyshard.models.build import build_empty
from polyshard.models.traits import traits_of
from polyshard.plugins import (
    Block,
    DecoderLayer,
    DecoderSpec,
    DocumentHead,
    DotProductAttention,
    Head,
    LMHead,
    Module,
    ReplicatedLinear,
    RMSNorm,
    Split,
    enter,
    project_heads,
)
from polyshard_conformance.checks import assert_close
from tests import oracle
from tests.helpers import gradients, merge, read_spec, run_on

SIZES = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 6, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.4}
IDS = np.array([[3, 1, 4, 1], [5, 9, 2, 6]])


def convolved(ops, x, batch, starts="tokens_before"):
    """Add half of the previous token's row, within each document."""
    before = ops.concat([ops.zeros([1, x.shape[1]], x), x[:-1]], 0)
    return x + before * ops.tensor((getattr(batch, starts)[:, None] > 0) * 0.5, x)


def family(change):
    """Return a spec whose layers begin with `change(ops, x, batch)`."""

    class Layer(DecoderLayer):
        def forward(self, x, rotation, batch):
            return super().forward(change(self.ops, x, batch), rotation, batch)

    class Own(DecoderSpec):
        model_type = "own"

        def make_layer(self, mesh, index):
            return Layer(mesh, self, index)

    return Own(**SIZES)


def column(ops, x, values):
    return ops.tensor(np.asarray(values, np.float32)[:, None], x)


MIXERS = {
    "a slice of the tokens": convolved,
    "a slice": lambda ops, x, batch: x[::-1],
    "ops.take_rows": lambda ops, x, batch: ops.take_rows(x, ops.tensor(batch.position_ids, x)),
    "ops.sum": lambda ops, x, batch: x - ops.sum(x, 0),
    "ops.sum or": lambda ops, x, batch: x * ops.cast(ops.argmax(ops.max(x, 0)) > 1, x),
    "ops.matmul": lambda ops, x, batch: ops.matmul(ops.matmul(x, x, tb=True), x),
    "ops.cumsum": lambda ops, x, batch: ops.permute(ops.cumsum(ops.permute(x, [1, 0])), [1, 0]),
    "a reshape": lambda ops, x, batch: ops.permute(x.reshape([8, -1]), [1, 0]),
    "ops.numpy": lambda ops, x, batch: x * float(ops.numpy(x).mean()),
    "a slice of an array": lambda ops, x, batch: x + column(ops, x, np.roll(batch.input_ids, 1)),
    "a running sum": lambda ops, x, batch: x + column(ops, x, np.cumsum(batch.input_ids == 99)),
    "an array": lambda ops, x, batch: x + column(ops, x, np.roll(np.asarray(batch.input_ids), 1)),
    "an array that": lambda ops, x, batch: x + ops.arange(x.shape[0], x).reshape([-1, 1]),
    "more than the backend's operations": lambda ops, x, batch: x.roll(1, 0),
}


@pytest.mark.parametrize("what", MIXERS)
def test_each_way_to_mix_tokens_is_found_and_refused_where_tokens_are_divided(what):
    spec = family(MIXERS[what])
    assert traits_of(spec).against_cache
    for layout in (Layout(cp=2), Layout(tp=2, sequence=True)):
        with pytest.raises(InputError, match=f"model.layers.0 uses {what}"):
            build_empty(spec, shape_mesh(layout))


def test_work_on_each_token_alone_is_allowed():
    def alone(ops, x, batch):
        batch.report("total", ops.sum(ops.sum(x, 0), 1))  # which no token depends on
        a, b = ops.split(ops.softmax(x.reshape([-1, 2, 4])), [1, 3], -1)
        y = ops.concat([b[:, :, ::-1], a - ops.sum(b, 2)], -1).reshape([x.shape[0], -1])
        y = y * ops.cast(y != ops.max(y, 1), y)
        return y[:] * column(ops, x, batch.own(batch.position_ids) % 2)

    traits = traits_of(family(alone))
    assert (traits.against_cp, traits.against_sequence, traits.against_cache) == (None, None, None)


@pytest.mark.parametrize("name", [*oracle.FAMILIES, *oracle.MIXTURES, "gpt2", "llama"])
def test_every_family_allows_everything(saved, name):
    traits = traits_of(read_spec(saved(name)))
    assert (traits.against_cp, traits.against_sequence, traits.against_cache) == (None, None, None)
    assert traits.shifts_labels


def _generate(mesh):
    model, prompts = polyshard.build(family(convolved), mesh), [[3, 1, 4], [5], [9, 2], [7]]
    model.eval()
    expected = []
    for text in map(list, prompts):
        for _ in range(6):
            text.append(int(mesh.backend.numpy(model([text]).logits)[0, -1].argmax()))
        expected.append(text[-6:])
    return polyshard.generate(model, prompts, max_new_tokens=6, prefill_chunk=2), expected


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize("layout", ["tp=1", "pp=2", "dp=2", "dp=2,zero=3"])
def test_a_family_with_a_convolution_generates_what_whole_passes_give(ranks, layout):
    for tokens, expected in run_on(ranks, layout, _generate):
        assert tokens == expected
        assert len({tuple(each) for each in tokens}) > 1


class Inside(Module):
    """An MLP that convolves inside its region, and enters with parameters of awkward shapes."""

    def __init__(self, mesh, spec):
        super().__init__(mesh)
        self.up = polyshard.ColumnParallelLinear(mesh, 8, 6, gather_output=False, std=0.4)
        self.down = polyshard.RowParallelLinear(mesh, 6, 8, input_is_parallel=True, std=0.4)
        self.gain = self.declare_copy("gain", (1,), mean=1.5)
        self.table = self.declare_copy(
            "table", (4, 2), std=0.5
        )  # as many rows as a rank has tokens
        self.gate = ReplicatedLinear(mesh, 8, 1, False, std=0.4)

    def forward(self, x, batch):
        ops, mesh = self.ops, self.mesh
        table = ops.sum(enter(mesh, ops.exp(self.table)).reshape([-1]), 0)
        y = convolved(ops, self.up(x), batch) * enter(mesh, self.gain) * enter(mesh, self.gate(x))
        return self.down(y * table * 0.1)


class InsideSpec(DecoderSpec):
    model_type = "inside"

    def make_mlp(self, mesh, index):
        return Inside(mesh, self)

    def mlp_takes_batch(self, index):
        return True


def _loss_and_gradients(mesh, spec, labels, mask):
    model = polyshard.build(spec, mesh)
    for _ in range(2):  # gradients add up
        loss = model(IDS, mask, labels=labels).loss
        loss.backward()
    return mesh.backend.numpy(loss), gradients(model)


def assert_like_one_rank(ranks, layout, spec, labels, mask=None):
    ((loss, grads),) = ranks.run("tp=1", _loss_and_gradients, spec, labels, mask)
    results = run_on(ranks, layout, _loss_and_gradients, spec, labels, mask)
    assert_close(results[-1][0], loss)
    assert_close(merge(each for _, each in results), merge([grads]))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tp=2", "tp=2,sequence"])
def test_parameters_enter_a_region_rightly_and_tokens_may_mix_inside_one(ranks, layout):
    assert_like_one_rank(ranks, layout, InsideSpec(**SIZES), IDS)


class Bidirectional(Module):
    def __init__(self, mesh):
        super().__init__(mesh)
        heads = Split.even(2, mesh.tp.size)
        self.qkv = polyshard.ColumnParallelLinear(
            mesh, 8, [heads * 4] * 3, gather_output=False, std=0.4
        )
        self.attend = DotProductAttention(mesh, heads, 0.5, 0.0, causal=False)
        self.out = polyshard.RowParallelLinear(mesh, heads * 4, 8, input_is_parallel=True, std=0.4)

    def forward(self, x, rotation, batch):
        return self.out(self.attend(*project_heads(self.qkv, x, 4), batch))


class Encoder(DecoderSpec):
    model_type = "encoder"

    def make_attention(self, mesh, index):
        return Bidirectional(mesh)


def cross_entropy(logits, labels):
    logits = logits.astype(np.float64).reshape(-1, logits.shape[-1])
    picked = logits[np.arange(len(logits)), np.ravel(labels)]
    return (np.log(np.exp(logits).sum(1)) - picked).mean()


def test_a_bidirectional_model_has_unshifted_labels_and_does_not_generate(mesh):
    ops, model = mesh.backend, polyshard.build(Encoder(**SIZES), mesh)
    expected = cross_entropy(ops.numpy(model(IDS).logits), IDS[::-1])
    assert_close(ops.numpy(model(IDS, labels=IDS[::-1]).loss), expected)
    with pytest.raises(InputError, match="attention is not causal"):
        polyshard.generate(model, [[1, 2]])


class Tagger(Head):
    def __init__(self, mesh):
        super().__init__(mesh)
        self.tags = ReplicatedLinear(mesh, 8, 3, std=0.4)

    def predict(self, hidden, batch):
        return self.tags(hidden)


class MeanHead(DocumentHead):
    """A head with a parallel region of its own."""

    def __init__(self, mesh):
        super().__init__(mesh, "mean")
        self.up = polyshard.ColumnParallelLinear(mesh, 8, 5, gather_output=False, std=0.4)
        self.down = polyshard.RowParallelLinear(mesh, 5, 3, input_is_parallel=True, std=0.4)

    def predict(self, hidden, batch):
        return self.down(self.ops.tanh(self.up(self.pool(hidden, batch))))


class FirstRows(Module):
    def forward(self, hidden, batch):
        return self.ops.take_rows(
            hidden, self.ops.tensor(np.cumsum([0, *batch.lengths[:-1]]), hidden)
        )


class Penalised(Tagger):
    """A head whose loss also has a term for every row."""

    def own_loss(self, hidden, batch):
        squares = self.ops.sum(self.ops.exp(self.predict(hidden, batch)).reshape([-1]), 0)
        return super().own_loss(hidden, batch) + squares.reshape([])


class WithHead(Encoder):
    last: str

    def blocks(self):
        *body, _ = super().blocks()
        build = {"tagger": Tagger, "mean": MeanHead, "rows": FirstRows, "own": Penalised}[self.last]
        return [*body, Block("head", build, ("hidden", "batch"), "output", self.hidden)]


HEADS = {"tagger": IDS % 3, "mean": np.array([2, 0])}


@pytest.mark.parametrize("head", HEADS)
def test_a_plugins_head_has_its_own_loss(mesh, head):
    ops, model = mesh.backend, polyshard.build(WithHead(**SIZES, last=head), mesh)
    logits = ops.numpy(model(IDS).logits)
    assert logits.shape == (*HEADS[head].shape, 3)
    assert_close(ops.numpy(model(IDS, labels=HEADS[head]).loss), cross_entropy(logits, HEADS[head]))


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize("layout", ["tp=2,sequence", "pp=2", "cp=2", "tp=2"])
@pytest.mark.parametrize("head", HEADS)
def test_a_plugins_head_is_the_same_under_every_layout(ranks, head, layout):
    assert_like_one_rank(ranks, layout, WithHead(**SIZES, last=head), HEADS[head])


def _first_rows(mesh):
    model, mask = polyshard.build(WithHead(**SIZES, last="rows"), mesh), IDS != 6
    out = model(IDS, mask, output_hidden_states=True)
    return mesh.backend.numpy(out.logits), mesh.backend.numpy(out.hidden_states[-1])[:, 0]


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize("layout", ["tp=1", "pp=2", "tp=2,sequence"])
def test_a_last_block_with_a_row_for_each_sequence_gives_its_rows(ranks, layout):
    for rows, expected in run_on(ranks, layout, _first_rows):
        assert_close(rows, expected, 0)


@pytest.mark.one_backend
def test_a_last_block_that_is_no_head_is_refused_labels(mesh):
    with pytest.raises(InputError, match=r"subclass of polyshard\.plugins\.Head"):
        polyshard.build(WithHead(**SIZES, last="rows"), mesh)(IDS, labels=[0, 1])


@pytest.mark.slow
@pytest.mark.one_backend
def test_a_heads_own_loss_sees_no_filler_and_is_refused_cp(ranks):
    spec = WithHead(**SIZES, last="own")
    assert_like_one_rank(ranks, "tp=2,sequence", spec, IDS % 3, IDS != 6)
    with pytest.raises(InputError, match="a loss of its own"):
        build_empty(spec, shape_mesh(Layout(cp=2)))


@pytest.mark.one_backend
def test_a_trainer_uses_a_heads_own_loss(mesh):
    model = polyshard.build(WithHead(**SIZES, last="own"), mesh)
    expected = mesh.backend.numpy(model(IDS, labels=IDS % 3).loss)
    assert_close(polyshard.Trainer(model).step(input_ids=IDS, labels=IDS % 3)["loss"], expected)


class Gained(LMHead):
    def __init__(self, mesh):
        super().__init__(mesh, 8, 11, 0.4)
        self.gain = self.declare_copy("gain", (8,), mean=1, std=0.3)

    def features(self, hidden):
        return hidden * self.gain


class WithGainedHead(DecoderSpec):
    model_type = "gained"

    def blocks(self):
        *body, head = super().blocks()
        return [*body, replace(head, build=Gained)]


@pytest.mark.slow
@pytest.mark.one_backend
def test_a_tied_head_may_have_weights_of_its_own(ranks):
    assert_like_one_rank(ranks, "pp=2", WithGainedHead(**SIZES, tie_word_embeddings=True), IDS)


@pytest.mark.parametrize("has_norm", [False, True])
def test_a_weight_after_a_gathering_layer_is_refused_sequence_parallelism(has_norm):
    class Gathering(Module):
        def __init__(self, mesh):
            super().__init__(mesh)
            self.up = polyshard.ColumnParallelLinear(mesh, 8, 6)
            self.norm = RMSNorm(mesh, 6, 1e-6) if has_norm else self.ops.relu
            self.down = polyshard.RowParallelLinear(mesh, 6, 8)

        def forward(self, x):
            return self.down(self.norm(self.up(x)))

    class Own(DecoderSpec):
        model_type = "gathering"

        def make_mlp(self, mesh, index):
            return Gathering(mesh)

    assert bool(traits_of(Own(**SIZES)).against_sequence) == has_norm


@pytest.mark.one_backend
@pytest.mark.parametrize("starts", ["tokens_before", "position_ids"])
def test_a_convolution_keeps_left_padded_rows_apart(mesh, starts):
    ops, mask = mesh.backend, np.array([[1] * 4, [0, 0, 1, 1]])
    model = polyshard.build(family(partial(convolved, starts=starts)), mesh)
    both, alone = (ops.numpy(model(IDS[i:], mask[i:]).logits)[-1] for i in (0, 1))
    assert_close(both, alone)
    assert_close(
        ops.numpy(polyshard.traceable(model)(ops.tensor(IDS), ops.tensor(mask)))[-1], alone
    )


@pytest.mark.one_backend
def test_embeddings_are_refused_if_a_layer_reads_the_ids(mesh):
    spec = family(lambda ops, x, batch: x + column(ops, x, batch.input_ids))
    with pytest.raises(InputError, match="reads input_ids"):
        polyshard.build(spec, mesh)(inputs_embeds=mesh.backend.tensor(np.ones([1, 2, 8], "f4")))


@pytest.mark.only("torch")
def test_layers_that_only_a_framework_can_build_keep_the_models_head_and_labels(mesh):
    class Native(Bidirectional):
        def __init__(self, mesh):
            super().__init__(mesh)
            self.register_buffer("unused", None)

    class Own(WithHead):
        def make_attention(self, mesh, index):
            return Native(mesh)

    model = polyshard.build(Own(**SIZES, last="mean"), mesh)
    assert model(IDS, labels=[2, 0]).logits.shape == (2, 3)
    assert model.traits.sees_ahead
    assert "register_buffer" in model.traits.against_cp


def test_a_replicated_linear_layer_starts_as_the_others_do(mesh):
    make = partial(ReplicatedLinear, replace(mesh), 64, 32, False)
    first, second = (mesh.backend.numpy(make().weight) for _ in range(2))
    assert first.std() == pytest.approx(0.02, rel=0.1)
    assert not np.array_equal(first, second)
