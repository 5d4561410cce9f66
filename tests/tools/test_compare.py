"""Right ports pass, and a planted fault is found where it is."""

import random
from itertools import product

import numpy as np
import pytest

from polyshard.testing import compare_modules
from polyshard_conformance.fixtures import BACKENDS
from tests.ports import INPUTS, block, convnet, framework, mlp, normal


@pytest.fixture
def f(backend):
    return framework(backend)


@pytest.fixture
def g(backend):
    """The next framework, so that each is once the reference and once the candidate."""
    return framework(BACKENDS[(BACKENDS.index(backend) + 1) % len(BACKENDS)])


@pytest.mark.parametrize(("ours", "theirs"), list(product(BACKENDS, repeat=2)))
@pytest.mark.parametrize(("model", "masks"), [(mlp, 2), (convnet, 1), (block, 3)])
@pytest.mark.sampled
def test_right_ports_are_equal_with_dropout_on(model, masks, ours, theirs):
    report = compare_modules(model(framework(ours)), model(framework(theirs)), INPUTS[model])
    assert (report.equal, report.first) == (True, None), str(report)
    assert f"{masks} shared dropout mask(s)" in str(report)
    assert "random" not in str(report)


@pytest.mark.one_backend
def test_a_gradient_that_is_all_rounding_is_no_difference(f, g):
    """That of a bias before batch norm is a long sum whose true value is zero."""
    ours, theirs = (h.nn.Sequential(h.Conv(1, 2, 3), h.BatchNorm(2)) for h in (f, g))
    report = compare_modules(ours, theirs, normal(8, 1, 64, 64))
    assert report.equal, str(report)


FAULTS = {
    "activation": (mlp, "act", ".nn.ReLU at act"),
    "slope": (mlp, "act", "negative_slope is 0.2 in the reference and 0.01 in the candidate"),
    "dropout rate": (mlp, "drop", "p is 0.3 in the reference and 0.5"),
    "no bias": (mlp, "fc2", "no weight that matches fc2.bias [8]"),
    "frozen": (mlp, "fc2", "the candidate gives it none"),
    "padding": (convnet, "stem.0", "padding is 1 in the reference and 0"),
    "momentum": (convnet, "block.bn", "momentum is 0.1 in the reference and 0.9"),
    "left in eval": (convnet, "block.bn", "training is True in the reference and False"),
    "no residual": (convnet, "block", "before block.relu"),
    "pool's padding": (convnet, "pool", "count_include_pad is True in the reference and False"),
    "epsilon": (block, "norm1", "eps is 1e-05 in the reference and 1e-06"),
    "tanh GELU": (block, "mlp.1", "approximate is none in the reference and tanh"),
    "scale": (block, "attn", "before attn.softmax"),
    "softmax's dim": (block, "attn.softmax", "dim is 3 in the reference and 2"),
    "detached keys": (block, "attn", "backward pass"),
    "detached norm": (block, "norm2", "backward pass, the gradient of its input differs"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.sampled
def test_a_fault_is_named(f, g, fault):
    model, path, text = FAULTS[fault]
    report = compare_modules(model(f), model(g, fault), INPUTS[model])
    assert (report.equal, bool(report), report.first) == (False, False, path), str(report)
    assert text in str(report)


def test_an_in_place_activation_that_spoils_a_residual(f, g):
    def build(f, relu):
        inner = f.module(lambda self, x: self.fc(self.relu(x)) + x, relu=relu, fc=f.Linear(4, 4))
        return f.module(lambda self, x: self.inner(x * 2), inner=inner)

    x = normal(3, 4)
    assert compare_modules(build(f, f.relu_()), build(g, g.relu_()), x).equal
    assert compare_modules(build(f, f.nn.ReLU()), build(g, g.relu_()), x).first == "inner"


def test_an_activation_or_a_dropout_may_be_a_function_on_one_side(f, g):
    def forward(self, x):
        x = g.F.dropout(g.F.leaky_relu(self.fc1(x), 0.2), 0.3, training=self.training)
        return self.out(self.drop(g.F.leaky_relu(self.fc2(x), 0.2)))

    layers = {"fc1": g.Linear(8, 8), "fc2": g.Linear(8, 8), "out": g.Linear(8, 3)}
    report = compare_modules(
        mlp(f), g.module(forward, drop=g.nn.Dropout(0.3), **layers), INPUTS[mlp]
    )
    assert report.equal, str(report)
    assert "the model's own forward (except in eval mode)" in str(report)


NOISES = {
    "dropout": lambda f: lambda self, x: f.F.dropout(x, 0.5, training=self.training),
    "randn": lambda f: lambda self, x: x * f.top.randn(tuple(x.shape)),
    "seldom": lambda f: lambda self, x: x * (2 if f.top.rand((1,)).item() > 0.999 else 1),
    "python": lambda f: lambda self, x: x * random.random(),
    "own generator": lambda f: lambda self, x: x * np.random.default_rng().random(),
}


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.sampled
def test_randomness_is_named_and_hides_no_fault_around_it(f, g, noise):
    def build(f, before=lambda _, x: x * x, after=lambda _, x: x * x):
        parts = f.module(before), f.module(NOISES[noise](f)), f.Linear(8, 8), f.module(after)
        return f.nn.Sequential(*parts)

    x = normal(6, 8)
    report = compare_modules(build(f), build(g), x)
    assert (report.equal, report.first) == (True, None), str(report)
    assert "cannot be controlled, so their own code was not compared:\n  1" in str(report)
    assert compare_modules(build(f), build(g, after=lambda _, x: x * x * 1.01), x).first == "3"
    assert compare_modules(build(f), build(g, before=lambda _, x: x * x.detach()), x).first == "0"


def test_dropout_that_stays_on_in_eval_mode_is_a_difference(f, g):
    ours = f.module(lambda self, x: self.drop(x), drop=f.nn.Dropout(0.5))
    report = compare_modules(ours, g.module(lambda self, x: g.F.dropout(x, 0.5)), normal(4, 8))
    assert report.first == ""
    assert "in eval mode only" in str(report)
    assert "Only the candidate is random" in str(report)


def test_a_missing_layer_is_listed_at_its_caller(f, g):
    ours = f.nn.Sequential(f.Linear(4, 4), f.nn.Tanh(), f.Linear(4, 4))
    report = compare_modules(ours, g.nn.Sequential(g.Linear(4, 4), g.Linear(4, 4)), normal(2, 4))
    assert report.first == ""
    assert "The reference calls layers that have no counterpart: 1 (" in str(report)


def test_a_candidate_that_raises_is_a_difference(f, g):
    theirs = mlp(g)
    theirs.act = g.module(lambda self, x: x.missing)
    report = compare_modules(mlp(f), theirs, INPUTS[mlp])
    assert report.first == "act"
    assert "raises AttributeError" in str(report)


def test_work_may_move_between_a_layer_and_its_caller(f, g):
    def build(f, inside, outside):
        inner = f.module(lambda self, x: self.fc(x) + inside * x, fc=f.Linear(4, 4))
        return f.module(lambda self, x: self.inner(x) + outside * x, inner=inner)

    report = compare_modules(build(f, 1, 0), build(g, 0, 1), normal(2, 4))
    assert report.equal, str(report)
    assert "their callers make up for it:\n  inner" in str(report)


@pytest.mark.one_backend
def test_every_output_counts(f, g):
    def build(f, results):
        return f.module(lambda self, x: results(self.fc(x)), fc=f.Linear(4, 4))

    ours, x = build(f, lambda y: {"a": y, "b": (y * 2, None)}), normal(4, 4)
    assert compare_modules(ours, build(g, lambda y: {"b": [y * 2], "a": y}), x).equal
    assert compare_modules(ours, build(g, lambda y: (y, y * 2)), x).equal
    for wrong in (lambda y: (y, y * 3), lambda y: y, lambda y: (y, y.T * 2), lambda y: (y, y / 0)):
        assert compare_modules(ours, build(g, wrong), x).first == ""


@pytest.mark.parametrize("plain", [lambda y: y.sum().item(), lambda y: y.detach().numpy()])
def test_numbers_and_arrays_among_the_results_count(f, g, plain):
    def build(f, scale):
        return f.module(lambda _, x: (x * x, plain(x * scale), "text"))

    assert compare_modules(build(f, 1), build(g, 1), normal(2, 4)).equal
    assert compare_modules(build(f, 1), build(g, 2), normal(2, 4)).first == ""


@pytest.mark.parametrize("dtype", ["uint16", "uint32", ">i8"])
def test_inputs_of_types_that_a_framework_lacks(f, g, dtype):
    def build(f):
        return f.module(lambda m, ids, scale: m.embed(ids) * scale, embed=f.nn.Embedding(7, 4))

    report = compare_modules(build(f), build(g), np.arange(7).astype(dtype), np.float32(2))
    assert report.equal, str(report)


def test_only_a_mask_or_a_target_may_lack_its_gradient(f, g):
    ours, theirs = f.module(lambda _, x, y: x * y), g.module(lambda _, x, y: x * y.detach())
    x = normal(3, 4)
    assert "input 1 is missing in the candidate" in str(compare_modules(ours, theirs, x, x * 2))
    assert compare_modules(ours, theirs, x, (x > 0) * 0.9).equal


@pytest.mark.one_backend
def test_a_shared_layer_may_be_called_in_another_order(f, g):
    def build(eps, forward):
        return g.module(forward, norm=g.nn.LayerNorm(4, eps))

    ours, x = f.module(lambda m, x: m.norm(x) * m.norm(x * x), norm=f.nn.LayerNorm(4)), normal(3, 4)
    for forward in (
        lambda m, x: m.norm(x * x) * m.norm(x),
        lambda m, x: m.norm(g.top.stack([x, x * x])).prod(0),
    ):
        assert compare_modules(ours, build(1e-5, forward), x).equal
        assert compare_modules(ours, build(1.01e-5, forward), x).first == "norm"
    theirs = build(1e-5, lambda m, x: m.norm(x * x) * m.norm(x))
    theirs.norm = g.module(
        lambda m, x: x * m.weight + m.bias, **dict(theirs.norm.named_parameters())
    )
    assert compare_modules(ours, theirs, x).first == "norm"


def test_a_dropout_of_nothing_may_be_left_out(f, g):
    ours = f.nn.Sequential(f.nn.Dropout(0.0), f.nn.Dropout(0.3))
    report = compare_modules(
        ours, g.module(lambda m, x: m.drop(x), drop=g.nn.Dropout(0.3)), normal(4, 8)
    )
    assert report.equal, str(report)


def test_tensors_that_a_pass_changes_are_put_back(f):
    def forward(self, x):
        self.count.add_(f.top.ones((1,)))
        self.cache[0].add_(f.top.ones((1,)))
        self.seen.data = x.detach()
        return x * self.count

    def build():
        model = f.module(forward, count=f.top.zeros((1,)), cache=[f.top.zeros((1,))])
        model.register_buffer("seen", f.top.zeros((1,)))
        return model

    model = build()
    report = compare_modules(model, build(), normal(2, 4))
    assert report.equal, str(report)
    assert "random" not in str(report)
    assert [x.numpy().tolist() for x in (model.count, *model.cache, model.seen)] == [[0]] * 3


def test_a_candidate_that_holds_the_references_layers_does_not_change_them(f):
    a, b = f.Linear(4, 4), f.Linear(4, 4)
    before = b.weight.detach().numpy().tolist()
    compare_modules(f.nn.Sequential(a, b), f.nn.Sequential(b, a), normal(2, 4))
    assert b.weight.detach().numpy().tolist() == before


@pytest.mark.one_backend
def test_layers_of_different_types_that_agree_are_listed(f, g):
    def compare(layer):
        report = compare_modules(
            f.nn.Sequential(f.nn.ReLU6()), g.nn.Sequential(layer), normal(2, 4)
        )
        assert report.equal, str(report)
        return str(report)

    types = f"{f.top.__name__}.nn.ReLU6 and {g.top.__name__}.nn.ReLU"
    assert f"different types, and agree on these inputs:\n  0: {types}" in compare(g.nn.ReLU())
    assert "ReLU6 and Custom" in compare(g.module(lambda _, x: g.F.relu(x) * 1.00001))
    assert "different types" not in compare(g.module(lambda _, x: g.F.relu6(x)))
    assert "different types" not in compare(g.nn.ReLU6())


@pytest.mark.parametrize("pair", list(product(BACKENDS, repeat=2)))
def test_paddles_momentum_is_explained_wherever_it_is_shown(pair):
    f, g = map(framework, pair)
    text = str(compare_modules(f.BatchNorm(2), g.BatchNorm(2, 0.5), normal(2, 2, 3, 3)))
    assert ("Paddle's argument" in text) == ("paddle" in pair)


def test_a_buffer_that_is_replaced_is_compared_too(f, g):
    def build(f, share, is_replaced):
        def forward(self, x):
            step = share * x.detach().mean(0)
            setattr(self, "mean", self.mean + step) if is_replaced else self.mean.add_(step)
            return x * x

        model = f.module(forward)
        model.register_buffer("mean", f.top.zeros((4,)))
        return model

    ours, x = build(f, 0.1, True), normal(2, 4)
    assert compare_modules(ours, build(g, 0.1, False), x).equal
    assert "leaves mean different" in str(compare_modules(ours, build(g, 0.9, True), x))


def test_a_random_layer_does_not_swallow_its_callers_fault(f, g):
    def build(f, shift):
        noise = f.module(lambda _, x: x + f.top.randn(tuple(x.shape)))
        return f.module(lambda self, x: self.noise(x + shift), noise=noise)

    assert compare_modules(build(f, 0), build(g, 0), normal(2, 4)).equal
    report = compare_modules(build(f, 0), build(g, 1), normal(2, 4))
    assert report.first == ""
    assert "begins before noise" in str(report)


def _vit(f, by_columns=False):
    """The class token's row is all that the head reads, and only attention mixes others into it."""

    def attend(self, x):
        weights = f.F.softmax(self.q(x) @ f.permute(x, 0, 2, 1), -1)
        return f.F.dropout(weights, 0.1, training=self.training) @ self.v(x)

    def forward(self, image):
        x = self.patches(image)
        x = f.permute((f.permute(x, 0, 1, 3, 2) if by_columns else x).flatten(2), 0, 2, 1)
        x = f.top.concat([self.token, x], 1) + self.positions
        return self.head(self.block(x)[:, 0])

    attention = f.module(attend, q=f.Linear(8, 8), v=f.Linear(8, 8))
    return f.module(
        forward,
        patches=f.Conv(3, 8, 2, stride=2),
        token=f.parameter(normal(2, 1, 8)),
        positions=f.parameter(normal(1, 10, 8)),
        block=f.module(lambda m, x: x + m.attn(m.norm(x)), norm=f.nn.LayerNorm(8), attn=attention),
        head=f.Linear(8, 3),
    )


def test_attention_dropout_does_not_move_the_blame_for_patches_out_of_order(f, g):
    image = normal(2, 3, 6, 6)
    assert compare_modules(_vit(f), _vit(g), image).equal
    report = compare_modules(_vit(f), _vit(g, by_columns=True), image)
    assert str(report).startswith("The modules first differ at the model's own forward.\n")
    assert "begins before block" in str(report)
    assert "backward" not in str(report)


def test_pre_norm_against_post_norm_names_the_setting():
    torch, paddle = framework("torch").nn, framework("paddle").nn
    ours = torch.TransformerEncoderLayer(8, 2, 16, 0.1, "gelu", batch_first=True, norm_first=True)
    theirs = paddle.TransformerEncoderLayer(8, 2, 16, 0.1, "gelu")
    text = str(compare_modules(ours, theirs, normal(2, 5, 8)))
    assert "norm_first is True in the reference and False in the candidate" in text
    assert "gelu" not in text


def test_the_reference_is_left_as_it_was(f, g):
    def state():
        tensors = [*model.state_dict().values(), model.head.weight.grad]
        return (
            [x.detach().numpy().tolist() for x in tensors],
            [(layer.training, sorted(vars(layer))) for layer in (model, model.stem, model.pool)],
            (model.head.bias.grad is None, model.calls),
        )

    def count(self, x):
        self.calls += 1
        # OneFlow has no way to put its generator back.
        noise = x if f.top.__name__ == "oneflow" else f.F.dropout(x, 0.5)
        return forward(self, x) + random.random() * np.random.rand() * noise.sum() * 0

    def draws():
        dropped = f.F.dropout(f.tensor(normal(32)), 0.5).numpy().tolist()
        return dropped, f.top.randn((3,)).numpy().tolist(), random.random(), np.random.rand()

    def seed():
        (getattr(f.top, "manual_seed", None) or f.top.seed)(0)
        random.seed(0)
        np.random.seed(0)
        draws()

    model, candidate = convnet(f), convnet(g)
    forward, type(model).forward, model.calls = type(model).forward, count, 0
    model.pool.eval()
    model.head.weight.sum().backward()
    before = state()
    seed()
    expected = draws()
    seed()
    compare_modules(model, candidate, INPUTS[convnet])
    assert state() == before
    assert draws() == expected


def test_the_candidate_keeps_the_weights_and_runs_in_the_references_mode(f, g):
    ours, theirs, x = convnet(f), convnet(g), INPUTS[convnet]
    ours(f.tensor(x * 3 + 1))  # for running statistics
    ours.eval()
    with f.top.no_grad(), g.top.no_grad():
        report = compare_modules(ours, theirs, x.astype(np.float64))
    assert report.equal, str(report)
    assert theirs.training
    theirs.eval()
    a, b = ours(f.tensor(x)).detach().numpy(), theirs(g.tensor(x)).detach().numpy()
    np.testing.assert_allclose(a, b, atol=1e-5)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([], {}, "no inputs"),
        ([[1.0]], {}, "input 0 is a list; give a NumPy array"),
        ([normal(2, 7)], {}, "the reference's fc1 raises"),
        ([normal(2, 8) * np.nan], {}, "returns NaN"),
        ([normal(2, 8)], {"tolerance": -1}, "the tolerance is -1"),
        ([normal(2, 8)], {"mapping": {"fc11": "fc1"}}, "reference has no .* did you mean 'fc1'"),
        ([normal(2, 8)], {"mapping": {"fc1": "outt"}}, "candidate has no .* did you mean 'out'"),
        ([normal(2, 8)], {"mapping": {"fc1.weight": "out.weight"}}, r"\[8, 8\] and \[3, 8\]"),
        ([normal(2, 8)], {"ignore": ["head"]}, "neither module has"),
        ([normal(2, 8)], {"ignore": "fc1"}, "give a list"),
    ],
)
def test_bad_input_is_refused(inputs, options, message):
    f = framework(BACKENDS[0])
    with pytest.raises(ValueError, match=message):
        compare_modules(mlp(f), mlp(f), *inputs, **options)


def test_only_modules_are_compared(f):
    with pytest.raises(ValueError, match="the candidate is the class Linear, not a module"):
        compare_modules(mlp(f), f.nn.Linear, INPUTS[mlp])
