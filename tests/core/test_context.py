"""How context parallelism divides attention, without any rank running."""

import itertools

import numpy as np
import pytest

from polyshard.core.parallel.context import shares_of, teams_of


def test_every_head_is_in_one_team_beside_its_kv_head():
    for kv_heads, group, ranks in itertools.product(range(1, 9), range(1, 7), range(1, 10)):
        teams = teams_of(kv_heads * group, kv_heads, ranks)
        assert ranks % len(teams) == 0
        assert [head for team in teams for head in team.heads] == list(range(kv_heads * group))
        for heads, listed in teams:
            read = np.repeat(listed, len(heads) // len(listed))
            assert read.tolist() == [head // group for head in heads]


@pytest.mark.parametrize("window", [None, 512, 5000])
@pytest.mark.parametrize(
    "lengths", [[16384], [4096] * 4, [9000, 30, 7000, 354], [*[16] * 512, 8192], [2] * 8192]
)
@pytest.mark.parametrize("members", [3, 4, 16])
def test_a_team_has_equal_work_however_documents_are_packed(lengths, window, members):
    seen = np.concatenate([np.minimum(np.arange(n) + 1, window or n) for n in lengths])
    shares = shares_of(lengths, np.arange(16384), window, members)
    assert [i for share in shares for i in share.queries] == list(range(16384))
    work = [seen[share.queries].sum() for share in shares]
    assert max(work) < 1.01 * min(work)
    for queries, keys, *_ in shares:
        assert (keys.start, keys.stop) == (min(queries - seen[queries] + 1), queries.stop)


def test_every_rank_has_a_query():
    for lengths, ranks in itertools.product([[5], [1, 1, 1, 1, 2], [4, 1], [1, 4]], range(1, 6)):
        shares = shares_of(lengths, np.arange(sum(lengths)), None, ranks)
        assert len(shares) == ranks
        assert all(share.queries for share in shares)
