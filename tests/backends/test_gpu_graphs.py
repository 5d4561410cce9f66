"""The torch backend's capture on a GPU, with a stand-in for CUDA's graphs."""

import gc
import threading

import numpy as np
import pytest

from polyshard.core.errors import RunError, Uncapturable
from polyshard.tools.doctor.kernel_checks import check_kernels
from polyshard_conformance import test_decoding as conformance
from tests.backends.stand_ins import decoding_as_on_a_gpu
from tests.helpers import as_if_on_a_gpu, recorded

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def ops():
    with decoding_as_on_a_gpu():
        yield as_if_on_a_gpu("torch").backend


def doubled(x):
    return [x * 2]


@pytest.mark.parametrize(
    "test",
    [
        conformance.test_a_replay_reads_its_inputs_and_held_memory_anew_and_runs_no_python,
        conformance.test_outputs_outlast_the_calls_of_other_replays,
        conformance.test_an_input_may_change_as_soon_as_a_replay_has_returned,
        conformance.test_host_work_is_refused_and_spoils_no_later_capture,
    ],
)
def test_it_conforms(ops, monkeypatch, test):
    monkeypatch.setattr(pytest, "skip", pytest.fail)
    test(ops)


def test_arrays_of_every_type_go_in_one_copy_and_lie_aligned(ops):
    import torch

    def arrays(n):
        kinds = np.int32, np.float64, np.float32, np.int64
        return [np.array(n, np.int32), *((X.T + n).astype(kind)[:, :1] for kind in kinds)]

    replay = ops.capture(lambda *xs: xs, arrays(0), [])
    with recorded(torch.Tensor.copy_) as copies:
        outputs = replay(*arrays(7))
    assert [options for _, options in copies if options] == [{"non_blocking": True}]
    for output, array in zip(outputs, arrays(7), strict=True):
        np.testing.assert_array_equal(output.numpy(), array, strict=True)
    assert not any(x.data_ptr() % 16 for x in replay.inputs.tensors)


def test_graphs_share_a_pool_only_while_one_of_them_lives(ops):
    first, second = (ops.capture(doubled, [X], []) for _ in range(2))
    pool = first.graph.pool()
    assert second.graph.pool() == pool
    del first, second
    assert ops.capture(doubled, [X], []).graph.pool() != pool


def test_host_work_is_found_in_a_warm_up_that_runs_to_its_end(ops):
    """A rank that left out its later collectives would make the others hang."""
    ends = []

    def step(x):
        ops.move(x, "cpu")
        ends.append(gc.isenabled())
        return [x]

    with pytest.raises(Uncapturable, match="passes tensors through the host"):
        ops.capture(step, [X], [])
    assert ends == [True]


def test_another_thread_may_read_tensors_during_a_capture(ops):
    def step(x):
        writer = threading.Thread(target=ops.numpy, args=[x])
        writer.start()
        writer.join()
        return [x * 2]

    assert ops.capture(step, [X], []).graph.mode == "thread_local"


def test_nothing_is_compiled_or_collected_during_a_capture(ops):
    import torch

    compilations, collects = [], []
    layer = torch.compile(
        lambda x, n: x * n, dynamic=False, backend=lambda g, _: compilations.append(g) or g
    )

    def step(x):
        collects.append(gc.isenabled())
        return [layer(x, len(collects))]  # which would be compiled for each call

    ops.capture(step, [X], [])
    assert (len(compilations), collects, gc.isenabled()) == (1, [True, False], True)


def test_plain_kernels_and_autocasts_copies_of_weights_are_refused(ops):
    import torch

    with pytest.raises(Uncapturable, match="kernels is 'plain'"):
        as_if_on_a_gpu("torch", kernels="plain").backend.capture(doubled, [X], [])
    torch.set_autocast_enabled("cuda", True)
    try:
        with pytest.raises(Uncapturable, match="autocast"):
            ops.capture(doubled, [X], [])
    finally:
        torch.set_autocast_enabled("cuda", False)


def test_a_graph_that_finds_no_memory_is_refused(ops):
    import torch

    def step(x):
        if not gc.isenabled():
            raise torch.OutOfMemoryError("CUDA out of memory")
        return [x]

    with pytest.raises(Uncapturable, match="out of memory"):
        ops.capture(step, [X], [])
    assert ops.capture(doubled, [X], [])(X)[0].sum() == 30


def test_a_capture_that_cuda_invalidates_names_the_way_out(ops):
    with pytest.raises(RunError, match=r"not permitted .*; set kernels to 'plain'"):
        ops.capture(lambda x: [x * x.sum().item()], [X], [])


def test_doctor_finds_a_fused_nf4_kernel_that_differs(ops, monkeypatch):
    from polyshard.backends.torch import nf4
    from polyshard.tools.doctor import kernel_checks

    def faulty():
        return {each.kernel for each in check_kernels(ops, plain) if each.fault}

    plain = as_if_on_a_gpu("torch", kernels="plain").backend
    names = {"dequantise", "nf4_matmul", "nf4_grouped_matmul"}
    monkeypatch.setattr(kernel_checks, "KERNELS", {x: kernel_checks.KERNELS[x] for x in names})
    monkeypatch.setattr(ops, "attention_kernels", tuple)
    monkeypatch.setattr(ops, "precisions", lambda: ["fp32"])
    assert not faulty()
    monkeypatch.setattr(nf4, "multiply", lambda *xs, real=nf4.multiply: real(*xs) * 1.001)
    assert faulty() == names - {"dequantise"}
    monkeypatch.setattr(nf4, "dequantise", lambda *xs, real=nf4.dequantise: real(*xs) * 1.001)
    assert faulty() == names


def test_doctor_finds_a_graph_that_repeats_stale_inputs(ops, monkeypatch):
    from polyshard.backends.torch.cuda_graphs import _Replay

    def faults():
        return [each.fault for each in check_kernels(ops, plain) if each.kernel == "capture"]

    plain = as_if_on_a_gpu("torch", kernels="plain").backend
    monkeypatch.setattr("polyshard.tools.doctor.kernel_checks.KERNELS", {})
    monkeypatch.setattr(ops, "attention_kernels", tuple)
    assert faults() == [None] * 3
    monkeypatch.setattr(_Replay, "__call__", lambda replay, *_: replay.outputs)
    assert [fault[:10] for fault in faults()] == ["differs by"] * 3
