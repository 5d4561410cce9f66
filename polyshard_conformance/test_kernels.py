"""Each of the contract's kernels, fast and plain, in each of the device's types, against fp64."""

import functools

import numpy as np
import pytest

import polyshard
from polyshard.core import nf4
from polyshard.core.backend import KERNELS
from polyshard.core.kernels.declaration import Inputs
from polyshard.core.kernels.paged import PAGE
from polyshard.core.kernels.updates import AdamStep
from polyshard.core.random import addressed
from polyshard.tools.doctor.kernel_checks import TOLERANCES
from polyshard.tools.relative_error import TINY, relative_error
from polyshard_conformance.checks import assert_close, random
from polyshard_conformance.ranks import DEVICE


@functools.cache
def fp64():
    """A backend whose kernels are torch's own functions, or the textbook's, in fp64 on the CPU."""
    import torch
    from torch.nn import functional as F

    def rope(x, cos, sin):
        class Turn(torch.autograd.Function):
            """The contract's gradient is the opposite turn, as it is for tables of real angles."""

            forward = staticmethod(lambda ctx, x: x * cos + x.roll(x.shape[-1] // 2, -1) * sin)
            backward = staticmethod(lambda ctx, g: g * cos - g.roll(g.shape[-1] // 2, -1) * sin)

        return Turn.apply(x)

    def cross_entropy(logits, targets, softmax, with_gradient):
        options = {"label_smoothing": softmax.smoothing, "reduction": "none"}
        x, cap = logits.requires_grad_(), softmax.cap
        losses = F.cross_entropy(cap * (x / cap).tanh() if cap else x, targets, **options)
        return losses[:, None], *torch.autograd.grad(losses.sum(), logits)

    def dequantise(packed, columns, like):
        width = -(-columns // 64) * 32
        rows = packed.numpy().astype(np.uint8)
        indices = np.stack([rows[:, :width] >> 4, rows[:, :width] & 15], 2).reshape(len(rows), -1)
        floats = rows[:, width:].copy().view(np.float32).astype(np.float64)
        shifts = floats[:, -1:] * (floats.shape[1] * 32 > width)
        scales = np.take_along_axis(floats, (shifts.astype(int) + np.arange(columns)) // 64, 1)
        return torch.tensor(nf4.CODES[indices[:, :columns]] * scales)

    def nf4_matmul(x, packed, columns, tb):
        matrix = dequantise(packed, columns, x)
        return x @ (matrix.T if tb else matrix)

    def nf4_grouped_matmul(x, packed, columns, segments, tb):
        return grouped_matmul(x, dequantise(packed, columns, x), segments, tb)

    def logit_moments(logits, cap):
        x = cap * (logits / cap).tanh() if cap else logits
        return torch.stack([x.logsumexp(1), (x.softmax(1) * x).sum(1)], 1)

    def divergence(logits, teachers, options, with_gradient):
        def kl(log_p, log_r):
            return (log_p.exp() * (log_p - log_r)).sum(1, keepdim=True)

        beta, sides = options.beta, [(logits.requires_grad_(), options.cap)]
        sides.append((teachers, options.teacher_cap))
        s, q = ((cap * (x / cap).tanh() if cap else x).log_softmax(1) for x, cap in sides)
        m = (beta * q.exp() + (1 - beta) * s.exp()).log()
        ends = {0: kl(q, s), 1: kl(s, q)}
        losses = ends.get(beta, beta * kl(q, m) + (1 - beta) * kl(s, m))
        return losses, *torch.autograd.grad(losses.sum(), logits)

    def dropout_mask(keys, p, like):
        kept = keys.rows.numpy() * keys.columns.numpy() >= keys.threshold.numpy()
        return lambda x: torch.where(torch.tensor(kept), x / (1 - p), 0)

    def adamw(params, grads, means, squares, step):
        optimizer = torch.optim.AdamW(params, step.lr, step.betas, step.eps, step.weight_decay)
        for p, grad, mean, square in zip(params, grads, means, squares, strict=True):
            p.grad, done = grad * step.grad_scale, torch.tensor(step.count - 1.0)
            optimizer.state[p] = {"step": done, "exp_avg": mean, "exp_avg_sq": square}
        optimizer.step()

    def uniform(streams, count, like):
        bits = addressed.splitmix64(streams[:, None], np.arange(count))
        return torch.tensor([[(int(b) // 2**12 + 0.5) / 2**52 for b in row] for row in bits])

    def scan_logits(logits, with_lse):
        is_finite = logits.isfinite().all(1, keepdim=True).long()
        return logits.argmax(1, keepdim=True), is_finite, logits.logsumexp(1, keepdim=True)

    def gumbel_max(scores, streams, temperature, cutoff):
        numbers = uniform(streams.numpy().view(np.uint64)[:, 0], scores.shape[1], None)
        noisy = scores / temperature - (-numbers.double().log()).log()
        for row, (floor, quota) in enumerate([] if cutoff is None else cutoff):
            ties = (scores[row] == floor).nonzero()[:, 0]
            noisy[row, scores[row] < floor] = -torch.inf
            noisy[row, ties[torch.arange(len(ties)) >= quota]] = -torch.inf
        return noisy.argmax(1, keepdim=True)

    def grouped_matmul(x, stack, segments, tb):
        matrices = stack.view(len(segments), -1, stack.shape[1]).repeat_interleave(
            segments.counts, 0
        )
        return torch.einsum("ri,roi->ro" if tb else "ro,roi->ri", x, matrices)

    def grouped_outer(a, b, segments):
        groups = torch.eye(len(segments), dtype=a.dtype).repeat_interleave(segments.counts, 0)
        return torch.einsum("rg,ro,ri->goi", groups, a, b).flatten(0, 1)

    def paged_attention(
        q, keys, values, pages, scale, window=None, softcap=None, bias=None, sinks=None
    ):
        outputs = []
        for i, count in enumerate(pages.counts.tolist()):
            seen = torch.arange(max(count - (window or count), 0), count)
            rows = pages.table[i, seen // PAGE] * PAGE + seen % PAGE
            k, v = (x[rows].repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (keys, values))
            scores = torch.einsum("hd,khd->hk", q[i], k) * scale
            scores = softcap * (scores / softcap).tanh() if softcap else scores
            scores = scores if bias is None else scores + bias[i][:, seen]
            scores = scores if sinks is None else torch.cat([scores, sinks[:, None]], 1)
            outputs.append(torch.einsum("hk,khd->hd", scores.softmax(1)[:, : len(v)], v))
        return torch.stack(outputs)

    def causal_conv(x, weight, bias, documents):
        def convolve(document):
            padded = F.pad(document.T, (weight.shape[1] - 1, 0))
            return F.silu(F.conv1d(padded, weight[:, None], bias, groups=len(weight))).T

        return torch.cat([convolve(each) for each in x.split(documents.lengths.tolist())])

    def causal_conv_step(x, weight, bias, tails, rows):
        window = torch.cat([tails[rows].view(len(x), -1, x.shape[1]), x[:, None]], 1)
        tails[rows] = window[:, 1:].flatten(1)
        return F.silu(torch.einsum("stc,ct->sc", window, weight) + bias)

    def token_by_token(operands, lengths, states=None, rows=None):
        q, k, v, decay, beta = operands
        q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
        outputs, shape = [], (*k.shape[1:], v.shape[2])
        for i, tokens in enumerate(torch.arange(len(v)).split(list(lengths))):
            state = v.new_zeros(shape) if states is None else states[rows[i]].view(shape)
            for t in tokens:
                state, written = state * decay[t].exp()[:, None, None], v[t]
                if beta is not None:
                    written = beta[t, :, None] * (v[t] - torch.einsum("hk,hkv->hv", k[t], state))
                state = state + torch.einsum("hk,hv->hkv", k[t], written)
                outputs.append(torch.einsum("hk,hkv->hv", q[t], state))
            if states is not None:
                states[rows[i]] = state.flatten()
        return torch.stack(outputs)

    def recurrence(operands, documents, states=None, rows=None):
        return token_by_token(operands, documents.lengths.tolist(), states, rows)

    def recurrence_step(operands, states, rows):
        return token_by_token(operands, [1] * len(rows), states, rows)

    def tensor(values, like=None):
        return torch.tensor(values, dtype=torch.float64 if values.dtype.kind == "f" else None)

    ops = polyshard.init("torch", device="cpu").backend
    kernels = {
        "linear": F.linear,
        "add_linear": lambda total, x, weight: total + x @ weight.T,
        "add_outer": lambda total, a, b: total + a.T @ b,
        "sum_outer": lambda total, a, b: a.T @ b + (0 if total is None else total),
        "rms_norm": lambda x, weight, eps: F.rms_norm(x, weight.shape, weight, eps),
        "swiglu": lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
        "scale": lambda x, factor, like: x * factor,
        "accumulate": torch.add,
        "sum_squares": lambda x: x.square().sum()[None],
        "squared_norms": lambda xs: torch.stack([x.square().sum() for x in xs]),
        "overwrite_all": lambda xs, values: list(map(torch.Tensor.copy_, xs, values)),
    } | {f.__name__: f for f in (rope, cross_entropy, divergence, dropout_mask, adamw, uniform)}
    kernels["paged_attention"] = paged_attention
    kernels |= {"grouped_matmul": grouped_matmul, "grouped_outer": grouped_outer}
    kernels |= {"scan_logits": scan_logits, "gumbel_max": gumbel_max}
    kernels["top_values"] = lambda x, count: x.topk(count).values
    kernels |= {f.__name__: f for f in (logit_moments, dequantise, nf4_matmul, nf4_grouped_matmul)}
    kernels |= {f.__name__: f for f in (causal_conv, causal_conv_step, recurrence, recurrence_step)}
    kernels["recurrence_prefill"] = recurrence
    assert kernels.keys() == KERNELS.keys()
    vars(ops).update(kernels, tensor=tensor)
    return ops


def assert_equals_fp64(ops, name, precision):
    results = KERNELS[name].check(ops, Inputs(ops, precision))
    exact = KERNELS[name].check(fp64(), Inputs(fp64(), "fp32"))
    assert len(results) == (len(exact) if ops.trains else min(len(results), len(exact)))
    for ours, theirs in zip(map(ops.numpy, results), map(fp64().numpy, exact), strict=False):
        assert ours.shape == theirs.shape
        assert relative_error(ours, reference=theirs, floor=TINY) <= TOLERANCES[precision]


@pytest.fixture(scope="session")
def plain(backend):
    return polyshard.init(backend, device=DEVICE, kernels="plain").backend


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.trains if declared.needs_training else ())
        for name, declared in KERNELS.items()
    ],
)
def test_both_forms_equal_fp64(ops, plain, name):
    for precision in ops.precisions():
        assert_equals_fp64(ops, name, precision)
        assert_equals_fp64(plain, name, precision)


@pytest.mark.trains
def test_adamw_rounds_a_value_alike_wherever_it_lies(ops):
    """The copies of a KV head, in shards of different lengths, must not drift apart."""

    def updated(rows):
        tensors = [ops.tensor(abs(random(300, seed=i)[rows])) for i in range(4)]
        with ops.no_grad():
            ops.adamw(*([x] for x in tensors), AdamStep(2, 0.1, (0.9, 0.95), 1e-5, 0.1, 0.7))
        return ops.numpy(tensors[0])

    parts = [updated(slice(start, start + 20)) for start in range(0, 300, 20)]
    assert_close(np.concatenate(parts), updated(slice(None)), 0)


def test_the_noise_of_sampling_is_exact(ops):
    streams = addressed.splitmix64(0, np.arange(5))
    numbers = ops.numpy(ops.uniform(streams, 999, ops.tensor(np.zeros(1))))
    assert_close(
        numbers, addressed.uniform(addressed.splitmix64(streams[:, None], np.arange(999))), 0
    )


def test_rows_are_ranked_and_summed(ops):
    values = np.round(random(3, 300) * 2)  # with ties
    x = ops.tensor(values)
    assert ops.numpy(ops.argmax(x)).tolist() == values.argmax(1)[:, None].tolist()
    assert_close(ops.numpy(ops.sort(x)), np.sort(values, 1)[:, ::-1], 0)
    assert_close(ops.numpy(ops.cumsum(x)), values.cumsum(1))


def test_choices_are_sorted_stably_and_counted(ops):
    ids = np.random.default_rng(0).integers(1, 6, (3, 3000))
    for values in (ids, ids.astype(np.float32)):
        order = ops.numpy(ops.argsort(ops.tensor(values)))
        assert (order.dtype, order.tolist()) == (np.int64, ids.argsort(1, kind="stable").tolist())
    counts = ops.numpy(ops.histogram(ops.tensor(ids[0]), 8))
    assert (counts.dtype, counts.tolist()) == (np.int64, [(ids[0] == i).sum() for i in range(8)])
    assert ops.numpy(ops.rows(ops.tensor(ids), 1, 3) // 2).tolist() == (ids[1:] // 2).tolist()


@pytest.mark.trains
def test_a_sigmoid_keeps_the_digits_of_small_values_and_has_a_finite_gradient(ops):
    x = ops.detach(ops.tensor(np.array([-200, -30, 0, 200], np.float32)), requires_grad=True)
    ops.backward([y := ops.sigmoid(x)], [ops.zeros([4], x) + 1])
    expected = [[0, np.exp(-30), 0.5, 1], [0, np.exp(-30), 0.25, 0]]
    np.testing.assert_allclose([ops.numpy(y), ops.numpy(ops.grad(x))], expected, 1e-5, 1e-30)


@pytest.mark.trains
def test_a_softplus_keeps_the_digits_of_small_values(ops):
    values = np.array([-200, -30, -12, -1, 0, 9, 200], np.float32)
    x = ops.detach(ops.tensor(values), requires_grad=True)
    ops.backward([y := ops.softplus(x)], [ops.zeros([7], x) + 1])
    wide = values.astype(np.float64)
    expected = [np.logaddexp(0, wide), 1 / (1 + np.exp(-wide))]
    np.testing.assert_allclose([ops.numpy(y), ops.numpy(ops.grad(x))], expected, 1e-6, 1e-30)


def test_integers_travel_together_and_keep_their_types(ops):
    arrays = [np.array([2**40, -1]), np.array([[1], [-(2**31)]], np.int32), np.arange(3)]
    tensors = ops.tensors(arrays, like := ops.tensor(random(1)))
    for array, x in zip(arrays, [*tensors[:2], ops.arange(3, like)], strict=True):
        assert (ops.numpy(x).dtype, ops.numpy(x).tolist()) == (array.dtype, array.tolist())


def test_a_snapshot_does_not_see_later_changes(ops):
    x = ops.parameter((3, 2))
    ops.assign(x, random(3, 2))
    wait = ops.snapshot(x)
    ops.assign(x, np.zeros((3, 2), np.float32))
    assert_close(wait(), random(3, 2), 0)
