"""The known faults of PyTorch's CUDA kernels, replayed on a CPU: each is avoided, or found."""

import pytest

import polyshard
from polyshard.tools.doctor.kernel_checks import check_kernels
from polyshard_conformance.test_kernels import assert_equals_fp64
from tests.helpers import as_if_on_a_gpu


def with_both_silent_faults():
    """Return a mode in which `_foreach_copy_` is torch 2.10's, and `_grouped_mm` Blackwell's."""
    import torch
    from torch.overrides import TorchFunctionMode

    class Mode(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch._foreach_copy_:
                first = args[0][0].dtype
                for x, new in zip(*args, strict=True):
                    x.view(-1).view(first)[: new.numel()].copy_(new.view(-1))
                return None
            result = function(*args, **(kwargs or {}))
            if function is torch._grouped_mm and result.ndim == 3:
                result[args[2].diff(prepend=args[2][:1] * 0) == 0] = torch.nan
            return result

    return Mode()


@pytest.mark.parametrize("name", ["overwrite_all", "grouped_outer"])
def test_neither_silent_fault_reaches_a_result(name):
    with with_both_silent_faults():
        assert_equals_fp64(as_if_on_a_gpu("torch", (10, 0)).backend, name, "bf16")


def test_doctor_finds_both_in_kernels_that_do_not_avoid_them():
    import torch

    def grouped_outer(a, b, segments):
        left, right = (torch.nn.functional.pad(x, (0, -x.shape[1] % 8)) for x in (a, b))
        products = torch._grouped_mm(left.mT, right, segments.counts.cumsum(0, dtype=torch.int32))
        return products[:, : a.shape[1], : b.shape[1]].flatten(0, 1)

    ops, plain = (polyshard.init(device="cpu", kernels=k).backend for k in ("auto", "plain"))
    vars(ops).update(overwrite_all=torch._foreach_copy_, grouped_outer=grouped_outer)
    vars(ops).update(precisions=lambda: ["bf16"], attention_kernels=tuple)
    assert not any(outcome.fault for outcome in check_kernels(ops, plain))
    with with_both_silent_faults():
        faults = {each.kernel: each.fault for each in check_kernels(ops, plain) if each.fault}
    assert faults.keys() == {"overwrite_all", "grouped_outer"}
    assert all(fault.startswith("differs by") for fault in faults.values())


@pytest.mark.parametrize("is_refused", [False, True])
def test_a_product_is_summed_in_fp32_even_where_addmm_refuses_that(is_refused):
    """Torch 2.9's addmm refuses it. A CPU has neither operator, so the tensors are meta ones."""
    import torch
    from torch.overrides import TorchFunctionMode

    class Mode(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.addmm and is_refused:
                raise RuntimeError("self and mat2 must have the same dtype")
            calls.append(function.__name__)
            if function is torch.mm:
                return torch.empty(4, 8, dtype=kwargs["out_dtype"], device="meta")
            return kwargs["out"] if function is torch.addmm else function(*args, **(kwargs or {}))

    ops, calls = as_if_on_a_gpu("torch").backend, []
    a, b = (torch.empty(16, n, dtype=torch.bfloat16, device="meta") for n in (4, 8))
    total = torch.empty(4, 8, device="meta")
    with Mode():
        assert ops.sum_outer(total, a, b) is total
    assert calls[-1] == ("add_" if is_refused else "addmm")


@pytest.mark.only("oneflow")
def test_the_hosts_memory_is_not_reported_as_a_gpus(backend):
    ops = polyshard.init(backend, device="cpu").backend
    assert ops.peak_memory() > 1e8
    ops.on_gpu = True
    assert ops.peak_memory() is None
