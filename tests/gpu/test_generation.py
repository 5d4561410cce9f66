"""Generation on the device, against the CPU."""

import pytest

import polyshard
from tests.gpu.cases import (
    ROWS,
    SPECS,
    cpu_mesh,
)

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["llama", "gemma3", "gpt2", "t5", "deepseek"])
@pytest.mark.parametrize("sampling", [{}, {"top_k": 20, "top_p": 0.9, "temperature": 0.8}])
def test_generation_equals_the_cpus(device_mesh, name, sampling):
    meshes = device_mesh, cpu_mesh()
    options = {"max_new_tokens": 8, "prefill_chunk": 64} | sampling
    ours, cpus = (
        polyshard.generate(polyshard.build(SPECS[name], m), ROWS, **options) for m in meshes
    )
    assert ours == cpus
    assert len({tuple(ids) for ids in cpus}) > 1
