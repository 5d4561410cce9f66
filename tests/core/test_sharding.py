import numpy as np
import pytest
from hypothesis import strategies as st

from polyshard.core.parallel.sharding import Sharding, Split, split_heads
from polyshard.core.random import addressed
from polyshard_conformance.seeded import given


@given(st.integers(1, 8), st.integers(1, 8), st.data())
def test_every_query_head_sits_once_beside_its_kv_head(kv_heads, group, data):
    ranks = data.draw(st.integers(1, kv_heads * group))
    queries, kvs = split_heads(kv_heads * group, kv_heads, ranks)
    assert [head for held in queries.ranges for head in held] == list(range(kv_heads * group))
    for mine, kv in zip(queries.ranges, kvs.ranges, strict=True):
        assert [head // group for head in mine] == np.repeat(kv, len(mine) // len(kv)).tolist()


def test_nine_heads_and_three_kv_heads_over_two_ranks():
    queries, kvs = split_heads(9, 3, 2)
    assert (queries.widths, kvs.widths) == ([6, 3], [2, 1])
    assert Split.even(50257, 2).widths == [25129, 25128]


def test_more_ranks_than_heads_is_refused():
    with pytest.raises(ValueError, match=r"tp is 5, more than the 4 attention heads.*tp <= 4"):
        split_heads(4, 2, 5)


def test_fused_parts_are_each_split():
    whole = np.arange(14.0).reshape(2, 7)  # as stored: transposed
    sharding = Sharding((7, 2), 0, (Split.even(4, 2), Split.even(3, 2)), transposed=True)
    held = [np.vstack([whole[p.index].T for p in sharding.pieces("w", rank)]) for rank in (0, 1)]
    assert [values[:, 0].tolist() for values in held] == [[0, 1, 4, 5], [2, 3, 6]]


@given(st.integers(1, 300), st.integers(1, 700), st.data())
def test_a_block_of_initial_values_is_that_block_of_the_whole(rows, columns, data):
    index = tuple(slice(data.draw(st.integers(0, n - 1)), n) for n in (rows, columns))
    whole = addressed.normal(7, (rows, columns), (slice(None),) * 2)
    assert np.array_equal(addressed.normal(7, (rows, columns), index), whole[index])


def test_initial_values_are_standard_normal_and_uncorrelated():
    a, b = (
        addressed.normal(addressed.key(0, name), (500, 500), (slice(None),) * 2) for name in "ab"
    )
    moments = [a.mean(), a.std(), (a**4).mean() / 3, (a * b).mean(), (a[1:] * a[:-1]).mean()]
    assert moments == pytest.approx([0, 1, 1, 0, 0], abs=0.015)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("shape", [(70_001,), (300, 257), (3, 40_000), (40, 50, 60)])
def test_initial_values_are_box_muller_of_their_places_on_any_number_of_threads(shape, threads):
    stream = addressed.key(0, "weight")
    bits = addressed.splitmix64(stream, np.arange(np.prod(shape))).reshape(shape)
    high, low = (x.astype(np.float64) for x in divmod(bits, np.uint64(2**32)))
    expected = np.sqrt(-2 * np.log((high + 0.5) / 2**32)) * np.cos(low * (2 * np.pi / 2**32))
    drawn = addressed.normal(stream, shape, (slice(None),) * len(shape), threads)
    assert np.array_equal(drawn, expected.astype(np.float32))


def test_the_hash_is_splitmix64():
    """Its published first outputs for seed 0. A change here would change every user's runs."""
    assert addressed.splitmix64(0, np.arange(2)).tolist() == [
        0xE220A8397B1DCDAF,
        0x6E789E6AA1B965F4,
    ]
