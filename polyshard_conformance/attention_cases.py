"""Random attention calls with every option, and what they should give in fp64."""

from dataclasses import dataclass

import numpy as np

from polyshard.core.attention.call import Call, Sequences
from polyshard.core.attention.kernel import Needs
from polyshard.core.random.dropout_masks import AttentionDropout
from polyshard_conformance.checks import assert_close, differentiate, leaf


@dataclass(frozen=True)
class Case:
    """The shapes and options of one attention call. `queries` and `keys` are lengths."""

    queries: tuple
    keys: tuple
    causal: bool = True
    kv_heads: int = 2
    group: int = 2  # query heads for each KV head
    dim: int = 16
    bias: str | None = None  # "shared" by the sequences, or one for "each"
    p: float = 0.0  # the rate of dropout
    backward: bool = True
    window: int | None = None
    softcap: float | None = None
    has_sinks: bool = False

    @classmethod
    def draw(cls, seed, longest=300):
        """Return a random case, whose sequences have at most `longest` tokens."""
        rng = np.random.default_rng(seed)

        def pick(*options):
            return options[rng.integers(len(options))]

        count = pick(1, 2, 3, 4)
        top = pick(3, 20, longest)
        keys = rng.choice(rng.integers(1, top + 1, pick(1, 2, 4)), count)
        causal = pick(True, True, False)
        other = rng.integers(1, keys + 1) if causal else rng.integers(1, top + 1, count)
        queries = pick(keys, keys, other, np.ones(count, int), np.full(count, keys.min()))
        return cls(
            tuple(queries.tolist()),
            tuple(keys.tolist()),
            causal,
            kv_heads=pick(1, 2, 3),
            group=pick(1, 2, 3),
            bias=pick(None, None, "shared", "each"),
            p=pick(0.0, 0.0, 0.3),
            backward=pick(True, False),
            window=pick(None, None, 1, 2, top // 2) if causal else None,
            softcap=pick(None, None, None, 0.7),
        )

    @property
    def heads(self):
        return self.kv_heads * self.group

    def arrays(self):
        """Return q, k, v and any bias and sinks, in values that bf16 and fp16 hold exactly."""
        shapes = [(sum(self.queries), self.heads, self.dim)]
        shapes += [(sum(self.keys), self.kv_heads, self.dim)] * 2
        if self.bias:
            count = 1 if self.bias == "shared" else len(self.keys)
            shapes.append((count, self.heads, max(self.queries), max(self.keys)))
        if self.has_sinks:
            shapes.append((self.heads,))
        rng = np.random.default_rng(0)
        return [(np.round(rng.normal(size=shape) * 32) / 64).astype(np.float32) for shape in shapes]

    def dropout(self):
        rng = np.random.default_rng(1)
        shapes = [(sum(self.queries), self.heads), sum(self.keys)]
        hashes = [rng.integers(0, 2**63, shape).astype(np.uint64) for shape in shapes]
        return AttentionDropout(self.p, *hashes, None) if self.p else None

    def reference(self, torch, q, k, v, *others):
        """Compute the case's output with plain torch operations."""
        k, v = (x.repeat_interleave(self.group, 1) for x in (k, v))
        bias, sinks = self._named(others)
        outputs, dropout = [], self.dropout()
        for i, (n_q, n_k) in enumerate(zip(self.queries, self.keys, strict=True)):
            rows = sum(self.queries[:i]) + np.arange(n_q)
            columns = sum(self.keys[:i]) + np.arange(n_k)
            scores = 0.3 * torch.einsum("qhd,khd->hqk", q[rows], k[columns])
            if self.softcap:
                scores = self.softcap * (scores / self.softcap).tanh()
            if bias is not None:
                scores = scores + bias[i % len(bias), :, :n_q, :n_k]
            if self.causal:
                behind = np.arange(n_k - n_q, n_k)[:, None] - np.arange(n_k)
                hidden = (behind < 0) | (behind >= (self.window or n_k))
                scores = scores.masked_fill(torch.tensor(hidden), -torch.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks[:, None, None].expand(-1, n_q, 1)], -1)
            weights = scores.softmax(-1)[:, :, :n_k]
            if dropout:
                a, b = (
                    x.astype(np.int32) | 1 for x in (dropout.queries[rows], dropout.keys[columns])
                )
                kept = a.T[:, :, None] * b >= int(self.p * 2**32) - 2**31
                weights = weights * torch.tensor(kept / (1 - self.p))
            outputs.append(torch.einsum("hqk,khd->qhd", weights, v[columns]))
        return torch.cat(outputs)

    def _named(self, others):
        """Return the bias and the sinks, of the inputs after q, k and v."""
        return others[0] if self.bias else None, others[-1] if self.has_sinks else None

    def call(self, ops, convert=lambda x: x):
        """Return the call, and the leaves that it was made from."""
        arrays = self.arrays()
        sequences = Sequences(self.queries, self.keys, self.causal)
        leaves = [leaf(ops, array) if self.backward else ops.tensor(array) for array in arrays]
        q, k, v, *others = map(convert, leaves)
        bias, sinks = self._named(others)
        options = {"dropout": self.dropout(), "window": self.window, "softcap": self.softcap}
        return Call(q, k, v, sequences, 0.3, bias, sinks=sinks, **options), leaves

    def check(self, kernel, convert=lambda x: x, tolerance=1e-5):
        """Return whether the kernel takes this case, and if it does, assert that it is right."""
        ops = kernel.ops
        call, leaves = self.call(ops, convert)
        if kernel.refusal(Needs.of(ops, call)):
            return False
        expected, upstream, grads = differentiate(self.reference, *self.arrays())
        output = kernel(call)
        assert output.dtype == call.q.dtype
        assert_close({str(self): ops.numpy(output)}, {str(self): expected}, tolerance)
        if self.backward and ops.trains:
            ops.backward([output], [ops.tensor(upstream, output)])
            actual = {f"{self} {i}": ops.numpy(ops.grad(x)) for i, x in enumerate(leaves)}
            assert_close(actual, dict(zip(actual, grads, strict=True)), tolerance)
        return True
