"""NF4's codes and scales are those of bitsandbytes, however a matrix is divided."""

from dataclasses import replace

import numpy as np
import pytest

from polyshard.core import nf4
from polyshard.core.parallel import nf4_shards
from polyshard.core.parallel.sharding import Sharding, Split
from tests import four_bits


def awkward(count):
    """Return values with blocks of zeros, of ties, of huge values and of subnormal ones."""
    values = np.random.default_rng(count).normal(size=count).astype(np.float32)
    ties = (nf4.CODES[:-1] + nf4.CODES[1:]) / 2
    near = np.concatenate([[1], ties, np.nextafter(ties, 2), np.nextafter(ties, -2)])
    if count > 400:
        values[:64], values[64:128] = 0, np.resize(near, 64)
        values[128:192] *= 1e30
        values[192:256] *= 1e-39
        values[-46:] = near * 0.3
    return values


@pytest.mark.parametrize("count", [1, 63, 64, 431, 64 * 300, 64 * 300 + 50])
def test_codes_and_scales_equal_bitsandbytes_to_the_bit(count):
    codes, scales, _ = four_bits.quantised(values := awkward(count))
    indices, ours = nf4.quantise(values)
    assert np.array_equal(indices, np.stack([codes >> 4, codes & 15], 1).ravel()[:count])
    assert ours.tobytes() == scales.tobytes()


def test_quantised_values_stay_as_they_are_even_under_a_negative_scale():
    *_, values = four_bits.quantised(np.random.default_rng(0).normal(size=999).astype(np.float32))
    values[64:128] *= -1
    values[-39:] *= -1
    indices, scales = nf4.quantise(values)
    assert np.array_equal(nf4.CODES[indices] * np.repeat(scales, 64)[:999], values)


@pytest.mark.parametrize("shape", [(14, 37), (6, 192), (10, 256), (26, 3)])
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_shard_has_the_values_of_the_whole_matrix(shape, dim, transposed, monkeypatch):
    monkeypatch.setattr(nf4_shards, "_SLAB", 100)
    stack = awkward(3 * shape[0] * shape[1]).reshape(3, *shape)
    halves = 2 if dim == 0 and not transposed else 1  # as gate and up are
    matrices = stack.reshape(3 * halves, -1, shape[1])
    expected = np.stack([four_bits.quantised(x)[2] for x in matrices]).reshape(stack.shape)
    if transposed:
        stack, expected = stack.swapaxes(1, 2), expected.swapaxes(1, 2)
    parts = (Split.even(shape[dim] // halves, 3),) * halves
    sharding = Sharding(shape, dim, parts, stack=Split.even(3, 2), transposed=transposed)
    pieces = [x for tp in range(3) for ep in range(2) for x in sharding.pieces("w", tp, ep)]
    whole = replace(pieces[0], index=tuple(slice(0, size) for size in stack.shape))
    for piece in [*pieces, whole]:
        found = nf4_shards.rounded(sharding, piece, lambda piece: stack[piece.index])
        assert np.array_equal(found, expected[piece.index])
