"""Every axis of parallelism on the device, against one process on the CPU."""

import pytest

from polyshard_conformance.checks import assert_close
from polyshard_conformance.ranks import degrees
from tests.gpu.cases import TUNINGS, counted_steps, cpu_mesh, merged, on_the_cpu, sampled, train

pytestmark = pytest.mark.gpu


def check(ranks, layout, name, **parallel):
    results = ranks.run(layout, train, name, degrees(layout) | parallel, {"micro_batch_size": 1})
    assert_close(merged(results), on_the_cpu(name))


@pytest.mark.parametrize(
    ("layout", "name", "parallel"),
    [
        ("tp=2", "llama", {"sequence": True}),
        ("tp=2", "olmo2", {"sequence": True}),
        ("pp=2", "llama", {"schedule": "interleaved"}),
        ("pp=2", "seq2seq", {}),
        ("pp=2", "llama", {"schedule": "zero-bubble"}),
        ("pp=2", "mixtral", {"schedule": "zero-bubble"}),
        ("cp=2", "llama", {"zero": 3}),
        ("cp=2", "deepseek", {"ep": 2}),
        *(("dp=2", "llama", {"zero": zero}) for zero in range(4)),
        ("dp=2", "mixtral", {"ep": 2}),
        ("dp=2", "deepseek", {"ep": 2, "zero": 3}),
        ("tp=2", "deepseek", {"sequence": True}),
        ("tp=2", "qwen3_5", {"sequence": True}),
        ("cp=2", "qwen3_5", {}),
    ],
)
def test_two_ranks(ranks, layout, name, parallel):
    check(ranks, layout, name, **parallel)


@pytest.mark.parametrize("layout", ["cp=3", "tp=2,pp=2", "tp=2,dp=2", "tp=2,cp=2"])
def test_up_to_four_ranks(ranks, layout):
    check(ranks, layout, "llama", sequence=True, zero=3 * ("dp" in layout))


@pytest.mark.parametrize("tuning", ["lora", "all-three", "reward", "classify"])
@pytest.mark.parametrize(
    ("layout", "parallel"),
    [("tp=2", {"sequence": True}), ("pp=2", {}), ("dp=2", {"zero": 3}), ("cp=2", {})],
)
def test_tuning_on_two_ranks(ranks, layout, parallel, tuning):
    options = TUNINGS[tuning] | {"micro_batch_size": 1}
    results = ranks.run(layout, train, "llama", degrees(layout) | parallel, options)
    assert_close(merged(results), on_the_cpu("llama", tuning))


@pytest.mark.parametrize(
    ("layout", "name", "parallel"),
    [
        ("tp=2", "llama", {"sequence": True}),  # whose shards cut blocks
        ("dp=2", "llama", {"zero": 3}),
        ("dp=2", "mixtral", {"ep": 2, "zero": 3}),
    ],
)
def test_tuning_a_4_bit_base_on_two_ranks(ranks, layout, name, parallel):
    options = TUNINGS["qlora"] | {"micro_batch_size": 1}
    results = ranks.run(layout, train, name, degrees(layout) | parallel, options)
    assert_close(merged(results), on_the_cpu(name, "qlora"))


@pytest.mark.parametrize("layout", ["pp=2", "dp=2"])
def test_frozen_weights_on_two_ranks(ranks, layout):
    options = {"micro_batch_size": 1, "freeze": ["model.embed_tokens", "model.layers.0"]}
    results = ranks.run(
        layout, train, "llama", degrees(layout) | {"zero": 3 * ("dp" in layout)}, options
    )
    assert_close(
        merged(results),
        merged([train(cpu_mesh(), "llama", None, options)]),
    )


def _generate(mesh):
    with counted_steps() as steps:
        samples = sampled(mesh, "llama", {"top_p": 0.9, "n": 2})
    return [x.ids for x in samples], steps["replayed"] > 0, mesh.backend.through_host


@pytest.mark.parametrize("layout", ["tp=2", "pp=2", "dp=2", "cp=2"])
def test_generation_on_two_ranks(ranks, layout):
    """A graph holds NCCL's collectives, but none that goes through the host."""
    expected, *_ = _generate(cpu_mesh())
    for ids, is_captured, through_host in ranks.run(layout, _generate):
        assert ids == expected
        assert is_captured == (layout in ("pp=2", "dp=2") or not through_host)
