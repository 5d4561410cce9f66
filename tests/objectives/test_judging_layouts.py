"""A classifier trains as in transformers, and a reward model as in TRL, under every layout."""

import functools

import pytest

from tests import chats
from tests.objectives import judging

EVERY = pytest.mark.layouts(*judging.LAYOUTS)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    root = tmp_path_factory.mktemp("classifiers")
    return functools.cache(lambda outputs: judging.write_classifier(root / str(outputs), outputs))


@EVERY
@pytest.mark.parametrize("problem", judging.LABELS)
@pytest.mark.sampled
def test_a_classifier_trains_as_in_transformers(ranks, layout, classifier, tmp_path, problem):
    outputs, labels = judging.LABELS[problem]
    data = chats.write_rows(tmp_path / "rows.jsonl", judging.labelled(labels))
    source = classifier(outputs)
    expected = judging.by_transformers(source, problem)
    judging.assert_trains_like(expected, ranks, layout, source, data, {"objective": "classify"})


@EVERY
@pytest.mark.one_backend
def test_a_reward_model_trains_as_in_trl(ranks, layout, classifier, tmp_path):
    data = chats.write_rows(tmp_path / "pairs.jsonl", judging.PAIRS)
    train = {"objective": "reward", "center_rewards_coefficient": 0.05}
    expected = judging.by_trl(classifier(1), 0.05)
    judging.assert_trains_like(expected, ranks, layout, classifier(1), data, train)
