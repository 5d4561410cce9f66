"""The torch backend's calls of its GPU attention kernels, as far as a CPU can show them."""

from dataclasses import replace

import numpy as np
import pytest

import polyshard
from polyshard.core.attention.call import Call, Sequences
from polyshard.core.attention.kernel import Needs
from polyshard_conformance.attention_cases import Case
from polyshard_conformance.checks import assert_close, random
from tests.backends.stand_ins import by_their_arguments
from tests.helpers import as_if_on_a_gpu, recorded


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"), [("varlen", "float16", 5e-3), ("efficient", "float32", 1e-5)]
)
def test_the_ragged_operators_are_given_the_right_arguments(name, dtype, tolerance):
    import torch

    kernel, dtype = as_if_on_a_gpu("torch").attend.kernels[name], getattr(torch, dtype)
    with by_their_arguments():
        for seed in range(60):
            case = replace(Case.draw(seed, longest=30), bias=None, p=0.0, softcap=None)
            case = replace(case, has_sinks=seed % 2 == 1)
            is_served = case.check(kernel, lambda x: x.to(dtype), tolerance)
            assert is_served == (name == "varlen" or not case.window)


@pytest.mark.parametrize(
    ("options", "dtype", "first"),
    [
        ({"has_sinks": True}, "bfloat16", "varlen"),
        ({"has_sinks": True, "window": 128}, "bfloat16", "varlen"),
        ({"has_sinks": True}, "float32", "efficient"),
        ({"has_sinks": True, "p": 0.1}, "bfloat16", "flex"),
        ({"dim": 512}, "bfloat16", "efficient"),
    ],
)
def test_a_fused_kernel_serves_sinks_and_the_widest_heads(options, dtype, first):
    import torch

    mesh = as_if_on_a_gpu("torch", (9, 0))
    case = Case((256,), (256,), **options)
    needs = Needs.of(
        mesh.backend, case.call(mesh.backend, lambda x: x.to(getattr(torch, dtype)))[0]
    )
    able = [name for name, kernel in mesh.attend.kernels.items() if not kernel.refusal(needs)]
    assert next(name for name in able if name != "flash-attn") == first


def sdpa_calls(note, case, kernel="sdpa"):
    """Return a `note` of each call of SDPA that `kernel` makes for the case."""
    import torch

    mesh = as_if_on_a_gpu("torch", (9, 0))
    call, _ = case.call(mesh.backend, torch.Tensor.bfloat16 if kernel == "auto" else lambda x: x)
    with recorded(torch.nn.functional.scaled_dot_product_attention, note=note) as notes:
        (mesh.attend if kernel == "auto" else mesh.attend.kernels[kernel])(call)
    return notes


@pytest.mark.parametrize(
    ("case", "may_use_cudnn"),
    [
        (Case((256, 256), (256, 256)), True),
        (Case((255, 255), (255, 255)), False),
        (Case((1, 1), (256, 256), backward=False), False),
        (Case((256, 512), (256, 512), bias="shared"), False),
    ],
)
def test_only_shapes_that_recur_may_go_to_cudnn(case, may_use_cudnn):
    import torch

    allowed = sdpa_calls(lambda *_: torch.backends.cuda.cudnn_sdp_enabled(), case, "auto")
    assert set(allowed) == {may_use_cudnn}


def test_keys_under_a_mask_are_never_views_of_one_head():
    """The last block of this call has one query, which would read another row of the mask."""
    case = Case((65,), (577,), backward=False)
    (strides,) = sdpa_calls(lambda qkv, _: qkv[1].stride() + qkv[2].stride(), case)
    assert 0 not in strides


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("kv_heads", "group"), [(2, 3), (1, 16), (2, 16)])
@pytest.mark.parametrize(
    ("queries", "keys"), [((9, 1, 4), (30, 12, 4)), ((6, 6, 6), (9, 9, 9)), ((1, 1), (9, 5))]
)
def test_a_chunk_of_a_prompt_reads_its_keys_where_they_lie(queries, keys, kv_heads, group, causal):
    import torch

    kernel = as_if_on_a_gpu("torch").attend.kernels["efficient"]
    case = Case(queries, keys, causal, kv_heads, group, backward=False)
    with by_their_arguments():
        assert case.check(kernel)
        call, _ = case.call(kernel.ops)
        functions = (
            torch.ops.aten._efficient_attention_forward,
            torch._C._nn.scaled_dot_product_attention,
        )
        with recorded(
            *functions, note=lambda qkv, _: (qkv[1].data_ptr(), qkv[2].data_ptr())
        ) as seen:
            kernel(call)
    assert set(seen) == {(call.k.data_ptr(), call.v.data_ptr())}


@pytest.mark.parametrize("bias", [None, "each"])
def test_sdpa_under_a_mask_does_not_copy_earlier_keys_for_each_head(bias):
    case = Case((5,), (40,), bias=bias, backward=False)
    assert sdpa_calls(lambda qkv, _: (qkv[0].shape[1], qkv[1].shape[1]), case) == [(2, 2)]


@pytest.mark.parametrize("shape", [(1, 4, 1, 9), (1, 1, 3, 9), (1, 1, 1, 9)])
def test_a_bias_may_broadcast_where_heads_become_rows(shape):
    ops = as_if_on_a_gpu("torch").backend
    call, _ = Case((3,), (9,), causal=False, backward=False).call(ops)
    call = replace(call, bias=ops.tensor(random(*shape)))
    on_a_cpu = polyshard.init("torch", device="cpu").attend(call)
    assert_close(ops.numpy(as_if_on_a_gpu("torch").attend(call)), ops.numpy(on_a_cpu))


@pytest.mark.parametrize(
    ("capability", "dtype", "dim", "is_grouped"),
    [
        ((8, 0), "float16", 64, True),
        ((7, 5), "float16", 64, False),
        ((9, 0), "float32", 64, False),
        ((9, 0), "bfloat16", 256, True),
        ((8, 9), "bfloat16", 224, False),
        ((9, 0), "bfloat16", 576, False),
    ],
)
def test_only_flash_attention_is_given_grouped_heads(capability, dtype, dim, is_grouped):
    """The memory-efficient kernel would refuse them, and the math kernel holds all scores."""
    import torch

    mesh = as_if_on_a_gpu("torch", capability)
    call, _ = Case((9, 9), (9, 9), dim=dim).call(
        mesh.backend, lambda x: x.to(getattr(torch, dtype))
    )
    sdpa = torch.nn.functional.scaled_dot_product_attention
    with recorded(sdpa, note=lambda qkv, _: qkv[0].shape[1] > qkv[1].shape[1]) as grouped:
        mesh.attend(call)
    assert grouped == [is_grouped]


def test_plain_kernels_refuse_flash_attn():
    mesh = as_if_on_a_gpu("torch", kernels="plain", attention="flash-attn")
    x = mesh.backend.tensor(np.zeros((4, 1, 8), np.float16))
    with pytest.raises(ValueError, match="not PyTorch's own, and kernels is 'plain'; use 'auto'"):
        mesh.attend(Call(x, x, x, Sequences((4,), (4,)), 1.0))
