import logging
from dataclasses import replace

import pytest

from polyshard.core.attention.choice import Attend
from polyshard_conformance.attention_cases import Case


def test_the_choice_is_by_capability_and_is_logged_once(ops, backend, caplog):
    attend, plain = Attend(ops), Case((4,), (4,))
    with caplog.at_level(logging.INFO, "polyshard"):
        for case in [plain, replace(plain, backward=False), replace(plain, p=0.5)] * 2:
            attend(case.call(ops)[0])
    chosen = [message.split()[1] for message in caplog.messages]
    assert chosen == (["sdpa", "blockwise"] if backend == "torch" else ["blockwise"])
    assert "needs a GPU" in caplog.messages[0]


def test_forcing_a_kernel_that_cannot_serve_is_an_error(ops):
    name, call = ops.attention_kernels()[0].name, Case((4,), (4,)).call(ops)[0]
    with pytest.raises(ValueError, match=f"attention is '{name}', which needs a GPU.*use 'auto'"):
        Attend(ops, name)(call)
    with pytest.raises(ValueError, match="has no attention kernel 'fast'; choose from auto, block"):
        Attend(ops, "fast")
    forced = Attend(ops, "blockwise")
    forced(call)
    assert [kernel.name for kernel in forced.chosen.values()] == ["blockwise"]
