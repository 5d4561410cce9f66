"""Distillation's loss and gradients, against its definition in fp64 and against TRL."""

import pytest

from polyshard_conformance.checks import assert_close
from tests.helpers import merge
from tests.objectives import distilling

# A student, a teacher, and the settings. Vocabularies have 32 ids, or in most families 37.
CASES = {
    "forward": ("llama", "gpt2", {}),
    "reverse, wider teacher": ("gpt2", "qwen2", {"distill_beta": 1.0, "temperature": 0.7}),
    "between, wider student": ("llama-odd", "llama", {"distill_beta": 0.3, "temperature": 2.0}),
    "capped student": ("gemma2", "granite", {"distill_beta": 0.9, "temperature": 0.5}),
    "capped teacher": ("granite", "gemma2", {"temperature": 1.5}),
    "encoder-decoders": ("t5", "t5-odd", {"distill_beta": 0.5}),
}


def assert_exact(results, student, teacher, train):
    loss, gradients = distilling.exact_gradients(student, teacher, train)
    losses, pieces = zip(*results, strict=True)
    assert len(set(losses)) == 1
    assert_close(losses[0], loss, 1e-5)
    assert_close(merge(pieces), gradients, 1e-5)


@pytest.mark.sampled
@pytest.mark.parametrize("layout", ["tp=1", "tp=2"])
@pytest.mark.parametrize("case", CASES)
def test_the_loss_and_every_gradient_equal_fp64_in_several_chunks(ranks, saved, case, layout):
    student, teacher, train = CASES[case]
    student, teacher = saved(student), saved(teacher)
    results = ranks.run(layout, distilling.our_gradients, student, teacher, {}, train, 2)
    assert_exact(results, student, teacher, train)
