"""Computing once the prompt that some documents share changes no loss and no gradient."""

import numpy as np
import pytest

import polyshard
from polyshard.core.batch.sample import IGNORE, Sample
from polyshard.objectives.documents import with_shared_prompt
from polyshard_conformance.checks import assert_close
from tests.helpers import merge, one_backend, shards

PROMPT = 14


def group(place, answers):
    rng = np.random.default_rng(place)
    prompt = rng.integers(3, 30, PROMPT)
    ids = np.concatenate([np.r_[prompt, rng.integers(3, 30, length)] for length in answers])
    positions = np.concatenate([np.arange(PROMPT + length) for length in answers])
    targets = np.where(positions < PROMPT - 1, IGNORE, rng.integers(3, 30, len(ids)))
    return Sample.from_positions(place, ids, positions, targets)


# These have a cap on the scores, a window, and values that are wider than keys.
@pytest.mark.parametrize("name", ["gemma2", *map(one_backend, ["mistral", "deepseek-lite"])])
def test_a_long_prompt_with_several_short_answers(mesh, saved, name):
    trainer = polyshard.Trainer(polyshard.load(saved(name), mesh), micro_batch_size=2)
    whole = [group(0, [3, 0, 5, 5]), group(1, [1, 2, 2])]
    shared = [with_shared_prompt(sample, trainer.model.spec) for sample in whole]
    assert [sample.shared for sample in shared] == [PROMPT - 1] * 2

    def results(samples):
        return {"loss": trainer.forward_backward(1, samples)} | merge([shards(trainer.grads)])

    assert_close(results(shared), results(whole))
