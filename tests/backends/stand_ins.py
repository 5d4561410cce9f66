"""Stand-ins that let a CPU follow a GPU's routes through the torch backend.

Run as a script, this is the `polyshard` command on a CPU that is taken for an H100.
"""

import functools
import itertools
from contextlib import contextmanager
from unittest import mock


def by_their_arguments():
    """Return a mode that emulates the two ragged attention operators, which have no CPU kernel.

    It follows their headers, and checks their arguments.
    """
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
                left = kwargs.get("window_size_left")
                assert kwargs.get("window_size_right") == (None if left is None else 0)
                corner = "bottom" if args[8] else None
                out = attend(*args[:7], corner, kwargs["scale"], None, left)
            else:
                assert args[0].shape[2] == args[1].shape[2]
                assert args[10] == args[0].requires_grad
                inputs = (x[0] for x in args[:3])
                corner = [None, "top", "bottom"][args[9]]
                out = attend(*inputs, *args[4:8], corner, kwargs["scale"], kwargs["seqlen_k"])[None]
            assert out.shape == shape
            return (out,)

    return Mode()


@contextmanager
def decoding_as_on_a_gpu():
    """Simulate CUDA graphs, and give paged attention's operator a form for the CPU."""
    from benchmarks.simulated_graphs import simulated
    from polyshard.backends.torch import paged

    _register_paged_attention()
    with simulated(), mock.patch.object(paged, "takes", return_value=True):
        yield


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
