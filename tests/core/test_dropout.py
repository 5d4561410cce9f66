import numpy as np
import pytest

from polyshard.core.batch.batch import Batch
from polyshard.core.batch.sample import Sample
from polyshard.core.batch.step import Step
from polyshard.core.nn.dropout import Dropout


def mask(mesh, site="a", seed=0, step=1, samples=(0, 1), p=0.3):
    ids = np.arange(150)
    batch = Batch.of(
        [Sample.from_positions(number, ids, ids, None) for number in samples],
        Step(seed=seed, number=step),
    )
    layer = Dropout(mesh, p)
    layer.bound_path = site
    ones = mesh.backend.tensor(np.ones((batch.tokens, 256), np.float32))
    return mesh.backend.numpy(layer(ones, batch))


@pytest.mark.parametrize("p", [0.01, 0.3, 0.9])
def test_the_rate_is_p_and_the_mean_is_kept(mesh, p):
    values = mask(mesh, p=p)
    assert np.unique(values) == pytest.approx([0, 1 / (1 - p)])
    assert (values == 0).mean() == pytest.approx(p, abs=0.005)


def test_rows_and_columns_are_as_unrelated_as_independent_draws(mesh):
    for kept in (mask(mesh) > 0, mask(mesh).T > 0):
        scores = np.corrcoef(kept)[np.triu_indices(len(kept), 1)] * kept.shape[1] ** 0.5
        assert scores.std() == pytest.approx(1, abs=0.03)
        assert np.abs(scores).max() < 5.5


@pytest.mark.parametrize("change", [{"site": "b"}, {"seed": 1}, {"step": 2}, {"samples": (2, 3)}])
def test_every_part_of_the_address_matters(mesh, change):
    assert abs(np.corrcoef(mask(mesh).ravel(), mask(mesh, **change).ravel())[0, 1]) < 0.015


def test_a_samples_mask_does_not_depend_on_its_neighbours(mesh):
    assert np.array_equal(mask(mesh)[150:], mask(mesh, samples=[1]))
