"""How the torch backend calls its GPU attention kernels, as far as a CPU can show."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from polyshard.core.attention.call import Call, Sequences
from polyshard_conformance.attention_cases import Case
from tests.helpers import as_if_on_a_gpu, recorded


def by_their_arguments():
    """A mode in which the two ragged operators, which have no CPU kernel, follow their headers."""
    import torch
    from torch.overrides import TorchFunctionMode

    def attend(q, k, v, q_edges, k_edges, most_q, most_k, corner, scale, key_counts, left=None):
        assert {x.dtype for x in (q_edges, k_edges)} == {torch.int32}
        assert (len(q_edges), q_edges[-1]) == (len(k_edges), len(q))
        counts, outputs = k_edges.diff() if key_counts is None else key_counts, []
        assert (q_edges.diff().max(), counts.max()) == (most_q, most_k)
        for (a, b), start, count in zip(itertools.pairwise(q_edges), k_edges, counts, strict=False):
            seen = torch.ones(b - a, count, dtype=torch.bool)
            seen = seen.tril({"top": 0, "bottom": count - b + a}[corner]) if corner else seen
            seen = seen if left is None else seen.tril(count - b + a).triu(count - b + a - left)
            inputs = (x.transpose(0, 1) for x in (q[a:b], k[start:][:count], v[start:][:count]))
            options = {"attn_mask": seen, "scale": scale, "enable_gqa": True}
            outputs.append(torch.nn.functional.scaled_dot_product_attention(*inputs, **options))
        return torch.cat(outputs, 1).transpose(0, 1)

    class Mode(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            aten = torch.ops.aten
            if function not in (aten._flash_attention_forward, aten._efficient_attention_forward):
                return function(*args, **(kwargs or {}))
            on_meta = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.to("meta"), args)
            shape = function(*on_meta, scale=kwargs["scale"])[0].shape  # its own checks
            if function is aten._flash_attention_forward:
                left, options = (
                    kwargs.get("window_size_left"),
                    (kwargs["scale"], kwargs["seqused_k"]),
                )
                assert kwargs.get("window_size_right") == (None if left is None else 0)
                out = attend(*args[:7], args[8] and "bottom", *options, left)
            else:
                assert args[0].shape[2] == args[1].shape[2]
                assert args[10] == args[0].requires_grad
                inputs, corner = (x[0] for x in args[:3]), [None, "top", "bottom"][args[9]]
                out = attend(*inputs, *args[4:8], corner, kwargs["scale"], kwargs["seqlen_k"])[None]
            assert out.shape == shape
            return (out,)

    return Mode()


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"), [("varlen", "float16", 5e-3), ("efficient", "float32", 1e-5)]
)
def test_the_ragged_operators_are_given_the_right_arguments(name, dtype, tolerance):
    import torch

    kernel, dtype = as_if_on_a_gpu("torch").attend.kernels[name], getattr(torch, dtype)
    with by_their_arguments():
        for seed in range(60):
            case = replace(Case.draw(seed, longest=30), bias=None, p=0.0, softcap=None)
            is_served = case.check(kernel, lambda x: x.to(dtype), tolerance)
            assert is_served == (name == "varlen" or not case.window)


def sdpa_calls(note, case, kernel="sdpa"):
    import torch

    mesh = as_if_on_a_gpu("torch", (9, 0))
    call, _ = case.call(mesh.backend, torch.Tensor.bfloat16 if kernel == "auto" else lambda x: x)
    with recorded(torch.nn.functional.scaled_dot_product_attention, note=note) as notes:
        (mesh.attend if kernel == "auto" else mesh.attend.kernels[kernel])(call)
    return notes


@pytest.mark.parametrize(
    ("case", "may"),
    [
        (Case((256, 256), (256, 256)), True),
        (Case((255, 255), (255, 255)), False),
        (Case((256,), (256,), slots=(0,), backward=False), False),
        (Case((1, 1), (256, 256), slots=(0, 1), backward=False), False),
        (Case((256, 512), (256, 512), bias="shared"), False),
    ],
)
def test_only_shapes_that_recur_may_go_to_cudnn(case, may):
    import torch

    assert set(sdpa_calls(lambda *_: torch.backends.cuda.cudnn_sdp_enabled(), case, "auto")) == {
        may
    }


def test_keys_under_a_mask_are_never_views_of_one_head():
    """The last block of this call has one query, which would read another row of the mask."""
    case = Case((65,), (577,), slots=(0,), backward=False)
    (strides,) = sdpa_calls(lambda qkv, _: qkv[1].stride() + qkv[2].stride(), case)
    assert 0 not in strides


def test_plain_kernels_refuse_flash_attn():
    mesh = as_if_on_a_gpu("torch", kernels="plain", attention="flash-attn")
    x = mesh.backend.tensor(np.zeros((4, 1, 8), np.float16))
    with pytest.raises(ValueError, match="not PyTorch's own, and kernels is 'plain'; use 'auto'"):
        mesh.attend(Call(x, x, x, Sequences((4,), (4,)), 1.0))
