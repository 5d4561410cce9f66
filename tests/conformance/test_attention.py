import numpy as np
import pytest

from polyshard.core.attention import attend
from polyshard.core.dropout import AttentionDropout
from tests.helpers import assert_differentiates_like, random


@pytest.mark.parametrize("p", [0, 0.4])
@pytest.mark.parametrize("lengths", [[1], [5, 5, 3, 5], [300, 129]])
def test_attention_equals_fp64(ops, lengths, p):
    tokens, rng = sum(lengths), np.random.default_rng(0)
    rows, columns = (rng.integers(0, 2**63, s).astype(np.uint64) for s in [(tokens, 4), tokens])
    products = (rows.T[:, :, None].astype(np.int32) | 1) * (columns.astype(np.int32) | 1)
    keep = (products >= int(p * 2**32) - 2**31) / (1 - p)
    owner = np.repeat(np.arange(len(lengths)), lengths)
    visible = np.tril(owner[:, None] == owner)

    def reference(t, q, k, v):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        scores = t.einsum("qhd,khd->hqk", q, k).masked_fill(t.tensor(~visible), -t.inf) * 0.3
        return t.einsum("hqk,khd->qhd", scores.softmax(-1) * t.tensor(keep), v).flatten(1)

    dropout = AttentionDropout(p, rows, columns, None) if p else None
    arrays = random(tokens, 4, 8), random(tokens, 2, 8), random(tokens, 2, 8, seed=1)
    assert_differentiates_like(
        ops, lambda *x: attend(ops, *x, lengths, 0.3, dropout), reference, *arrays
    )
