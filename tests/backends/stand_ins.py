"""Stand-ins that let a CPU follow a GPU's routes through the torch backend.

Run as a script, this is the `polyshard` command on a CPU that is taken for an H100.
"""

import functools
import itertools
from contextlib import contextmanager
from unittest import mock

_CORNERS = None, "top", "bottom"  # of a causal mask, by the memory-efficient operator's number


def by_their_arguments():
    """Return a mode that emulates the two ragged attention operators, which have no CPU kernel.

    It follows their headers, and checks their arguments.
    """
    import torch
    from torch.overrides import TorchFunctionMode

    _register_backward_operators()

    def attend(q, k, v, *layout):
        scores = _scores(q, k, *layout)
        v = v.repeat_interleave(q.shape[1] // v.shape[1], 1)
        out = torch.einsum("hqk,khd->qhd", scores.softmax(2), v.float())
        return out.to(q.dtype), scores.detach().logsumexp(2)

    class Mode(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            aten = torch.ops.aten
            if function not in (aten._flash_attention_forward, aten._efficient_attention_forward):
                return function(*args, **(kwargs or {}))
            on_meta = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.to("meta"), args)
            shapes = function(*on_meta, scale=kwargs["scale"])  # its own checks
            if function is aten._flash_attention_forward:
                out, lse = attend(*args[:7], *_flash_mask(args[8], **kwargs))
            else:
                assert args[0].shape[2] == args[1].shape[2]
                assert args[10] or not args[0].requires_grad
                options = _CORNERS[args[9]], kwargs["scale"], kwargs.get("seqlen_k")
                out, each = attend(*(x[0] for x in args[:3]), *args[4:8], *options)
                out, lse = out[None], torch.full(shapes[1].shape, torch.inf)
                for i, (a, b) in enumerate(itertools.pairwise(args[4]) if args[10] else ()):
                    lse[i, :, : b - a] = each[:, a:b]
            assert (out.shape, lse.shape) == (shapes[0].shape, shapes[1].shape)
            return out, lse, *(torch.zeros(()) for _ in shapes[2:])

    return Mode()


def _flash_mask(causal, scale, window_size_left=None, window_size_right=None):
    """Turn the flash operators' options into the last arguments of `_scores`."""
    assert window_size_right == (None if window_size_left is None else 0)
    return "bottom" if causal else None, scale, None, window_size_left


def _scores(q, k, q_edges, k_edges, most_q, most_k, corner, scale, key_counts, left=None):
    """Return [heads, queries, keys] in fp32, with -inf at each key that a query does not see."""
    import torch

    assert {x.dtype for x in (q_edges, k_edges)} == {torch.int32}
    assert (len(q_edges), q_edges[-1]) == (len(k_edges), len(q))
    counts = k_edges.diff() if key_counts is None else key_counts
    assert (q_edges.diff().max(), counts.max()) == (most_q, most_k)
    is_seen = torch.zeros(len(q), len(k), dtype=torch.bool)
    for (a, b), start, count in zip(itertools.pairwise(q_edges), k_edges, counts, strict=False):
        seen = torch.ones(b - a, count, dtype=torch.bool)
        seen = seen.tril({"top": 0, "bottom": count - b + a}[corner]) if corner else seen
        seen = seen if left is None else seen.tril(count - b + a).triu(count - b + a - left)
        is_seen[a:b, start : start + count] = seen
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    return (scale * torch.einsum("qhd,khd->hqk", q.float(), k.float())).where(is_seen, -torch.inf)


@functools.cache
def _register_backward_operators():
    """Give the CPU their algorithm, which trusts the output and log-sum-exp that it is given."""
    import torch

    def gradients(grad, q, k, v, out, lse, *layout):
        weights, group = (_scores(q, k, *layout) - lse[:, :, None]).exp(), q.shape[1] // k.shape[1]
        like, scale, grad, q = q, layout[5], grad.float(), q.float()
        k, v = (x.float().repeat_interleave(group, 1) for x in (k, v))
        mean = (grad * out).sum(2).T[:, :, None]
        d_scores = scale * weights * (torch.einsum("qhd,khd->hqk", grad, v) - mean)
        dk, dv = (
            torch.einsum("hqk,qhd->khd", *pair).unflatten(1, (-1, group)).sum(2)
            for pair in ((d_scores, q), (weights, grad))
        )
        return tuple(x.to(like) for x in (torch.einsum("hqk,khd->qhd", d_scores, k), dk, dv))

    def flash(*args, **options):
        assert args[5].is_contiguous()
        return gradients(*args[:10], *_flash_mask(args[11], **options))

    def efficient(grad, q, k, v, bias, out, *args, scale):
        bounds, padded, corner = args[:4], args[4], _CORNERS[args[8]]
        lse = torch.cat([x[:, :n] for x, n in zip(padded, bounds[0].diff(), strict=True)], 1)
        grads = gradients(*(x[0] for x in (grad, q, k, v, out)), lse, *bounds, corner, scale, None)
        return *(x[None] for x in grads), None

    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_backward", flash, "CPU")
    library.impl("_efficient_attention_backward", efficient, "CPU")
    return library  # which the cache keeps alive


@contextmanager
def decoding_as_on_a_gpu():
    """Simulate CUDA graphs, and give the operators of attention and NF4 forms for the CPU."""
    from benchmarks.simulated_graphs import simulated
    from polyshard.backends.torch import nf4, paged

    _register_paged_attention()
    _register_nf4()
    with (
        simulated(),
        mock.patch.object(paged, "takes", return_value=True),
        mock.patch.object(nf4, "takes", return_value=True),
    ):
        yield


@functools.cache
def _register_nf4():
    import torch

    from polyshard.backends.torch import nf4
    from polyshard.core.nf4 import unpack

    @nf4.dequantise.register_kernel("cpu")
    def dequantise(packed, columns, dtype):
        return torch.tensor(unpack(packed.numpy(), columns), dtype=dtype).contiguous()

    @nf4.multiply.register_kernel("cpu")
    def multiply(x, packed, counts):
        sizes = [len(x)] if counts is None else counts.tolist()
        matrices = nf4.dequantise(packed, x.shape[1], x.dtype).chunk(len(sizes))
        return torch.cat([rows @ m.T for rows, m in zip(x.split(sizes), matrices, strict=True)])


@functools.cache
def _register_paged_attention():
    import numpy as np
    import torch

    from polyshard.backends.torch import paged
    from polyshard.core.kernels.paged import PAGE

    @paged.attention.register_kernel("cpu")
    def attention(q, keys, values, table, counts, scale, window, softcap, bias, sinks):
        outputs = []
        for i, count in enumerate(counts.tolist()):
            places = np.arange(count)[-(window or 0) :]
            rows = table[i, places // PAGE] * PAGE + torch.tensor(places % PAGE)
            pools = keys, keys if values is None else values
            k, v = (x[rows].float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in pools)
            scores = scale * torch.einsum("hd,khd->hk", q[i].float(), k)
            scores = softcap * (scores / softcap).tanh() if softcap else scores
            scores = scores if bias is None else scores + bias[i][:, places]
            scores = scores if sinks is None else torch.cat([scores, sinks[:, None].float()], 1)
            outputs.append(torch.einsum("hk,khd->hd", scores.softmax(1)[:, : len(v)], v))
        return torch.stack(outputs).to(q.dtype)


def main():
    import torch

    from polyshard import cli
    from polyshard.backends.torch.backend import TorchBackend

    def start(ops, job, device, on_the_cpu=TorchBackend.__init__):
        on_the_cpu(ops, job, "cpu")
        ops.on_gpu, ops.capability, ops.peak_memory = True, (9, 0), lambda: None
        ops.free_memory = lambda: 1 << 30

    TorchBackend.__init__ = start
    # The fused kernels run without being compiled, which test_fused.py does.
    with by_their_arguments(), decoding_as_on_a_gpu(), torch.compiler.set_stance("force_eager"):
        cli.main()


if __name__ == "__main__":
    main()
