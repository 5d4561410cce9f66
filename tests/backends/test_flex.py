"""FlexAttention's masks and scores, against fp64."""

from dataclasses import replace

import pytest

from polyshard.core.attention.kernel import Needs
from polyshard_conformance.attention_cases import Case
from tests.helpers import as_if_on_a_gpu

EVERYTHING = Case((300, 40, 200), (300, 40, 260), p=0.3, softcap=0.7, window=150)


@pytest.fixture
def flex(monkeypatch):
    """Return the `flex` module, patched to take a CPU's tensors too."""
    from polyshard.backends.torch import flex

    monkeypatch.setattr(flex, "has_kernel", lambda x: True)
    return flex


def kernel():
    return as_if_on_a_gpu("torch").attend.kernels["flex"]


def test_the_listed_blocks_and_the_mask_show_each_query_exactly_its_keys(flex):
    """The kernel skips a block that is in neither list, and masks none that is listed as full."""
    import torch
    from torch.nn.attention.flex_attention import BlockMask

    ops, full_blocks = kernel().ops, 0
    for seed in range(25):
        case, copies = Case.draw(seed, longest=600), 1 + seed % 2
        sequences = case.call(ops)[0].sequences
        mask = flex._block_mask(ops, sequences, case.window, copies, torch.device("cpu"))
        queries, keys = (torch.arange(length) for length in mask.seq_lengths)
        partly, fully = (
            BlockMask.from_kv_blocks(*lists).to_dense()[0, 0, queries // 128][:, keys // 128].bool()
            for lists in (
                (mask.kv_num_blocks, mask.kv_indices),
                (mask.full_kv_num_blocks, mask.full_kv_indices),
            )
        )
        seen = fully | (partly & mask.mask_mod(0, 0, queries[:, None], keys))

        expected = []
        for n_q, n_k in zip(case.queries, case.keys, strict=True):
            behind = torch.arange(n_k - n_q, n_k)[:, None] - torch.arange(n_k)
            expected.append((behind >= 0) & (behind < (case.window or n_k)) | (not case.causal))
        expected = torch.block_diag(*expected).repeat_interleave(copies, 1)
        rows, columns = expected.shape
        assert torch.equal(seen[:rows, :columns], expected)
        assert not seen[:rows, columns:].any()
        assert seen[rows:].any(1).all()
        assert not (partly & fully).any()
        full_blocks += fully.any()
    assert full_blocks > 3


@pytest.mark.slow
def test_both_passes_equal_fp64_and_other_lengths_compile_nothing(flex, monkeypatch):
    """PyTorch's unfused form has a backward pass on a CPU, which only its check rules out."""
    import torch
    from torch.nn.attention import flex_attention

    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    counts, graphs = torch._dynamo.utils.counters["stats"], []
    traced = torch.compile(flex.attend, backend="aot_eager", fullgraph=True, dynamic=False)
    monkeypatch.setattr(flex.fused, "compiled", lambda function: traced)
    for case in (EVERYTHING, Case((30, 140), (90, 7), causal=False, p=0.3, softcap=0.7)):
        case = replace(case, has_sinks=True)  # which a CPU's compiled form cannot serve
        assert case.check(kernel(), torch.Tensor.half, 5e-3)
        graphs.append(counts["unique_graphs"])
    assert graphs[0] == graphs[1]

    call, (q, *_) = case.call(kernel().ops, torch.Tensor.half)
    total = kernel()(call).square().sum()
    assert torch.equal(*(torch.autograd.grad(total, q, retain_graph=True)[0] for _ in range(2)))


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("case", [EVERYTHING, Case((300, 40), (100, 400), False, softcap=0.7)])
def test_the_compiled_forward_pass_equals_fp64(flex, case):
    import torch

    assert replace(case, backward=False).check(kernel(), torch.Tensor.bfloat16, 2e-2)


@pytest.mark.parametrize(
    ("options", "capability", "dtype", "first"),
    [
        ({"softcap": 2.0, "dim": 256}, (9, 0), "bfloat16", "flex"),
        ({"p": 0.1, "dim": 64}, (8, 0), "float16", "flex"),
        ({"softcap": 2.0, "dim": 256}, (8, 9), "bfloat16", "blockwise"),
        ({"p": 0.1, "dim": 192}, (8, 0), "bfloat16", "blockwise"),
        ({"p": 0.1}, (9, 0), "float32", "blockwise"),
        ({"p": 0.1}, (7, 5), "float16", "blockwise"),
    ],
)
def test_flex_is_the_choice_for_caps_and_portable_dropout(options, capability, dtype, first):
    import torch

    mesh = as_if_on_a_gpu("torch", capability)
    call, _ = Case((9, 5), (9, 5), **options).call(
        mesh.backend, lambda x: x.to(getattr(torch, dtype))
    )
    needs, kernels = Needs.of(mesh.backend, call), mesh.attend.kernels
    able = [name for name in kernels if name != "flash-attn" and not kernels[name].refusal(needs)]
    assert able[0] == first
