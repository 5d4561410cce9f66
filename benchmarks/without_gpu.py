"""The torch backend's GPU path on meta tensors, with a count of what an H100 would be asked to do.

A launch is an operator call that is not a view. Its traffic is the bytes that it reads and writes;
that of matmuls and attention is left out. A compiled kernel is generated for sm_90 by the real
compiler, whose scheduler says which kernels it has made of it and what they move. A CUDA graph
is one launch, which repeats the kernels and the traffic that were counted during its capture.
"""

import functools
import math
import re
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from simulated_graphs import simulated
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.graph import GraphLowering
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

import polyshard
from polyshard.backends.torch import divergence, flex, fused, gumbel, nf4, paged

H100 = SimpleNamespace(
    name="H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=1 << 16,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    gcnArchName="",
)
MATMUL = re.compile(r"(add|b|badd?b)?mm_?")
NO_LAUNCH = re.compile(r"(new_)?empty.*|_unsafe_view|lift_fresh|detach_?")
IN_TRITON = {"paged_attention": paged.attention, "gumbel_max": gumbel.draw}
IN_TRITON |= {"dequantise": nf4.dequantise, "nf4_matmul": nf4.multiply}


def mesh(**options):
    """Return a mesh whose backend takes an H100's routes, on meta tensors."""
    made = polyshard.init("torch", device="cpu", **options)
    ops = made.backend
    ops.on_gpu, ops.capability, ops.device = True, (9, 0), "meta"
    ops.peak_memory, ops.free_memory = lambda: 0, lambda: H100.total_memory
    return made


class Costs(ExitStack):
    """A context in which `counts` and `traffic` add up. Any value read from the device is 1."""

    def __enter__(self):
        self.counts, self.traffic = Counter(), Counter()
        self.enter_context(_Functions(self))
        self.enter_context(_Operators(self))
        self.enter_context(mock.patch.object(flex, "has_kernel", return_value=True))
        self.enter_context(mock.patch.object(flex, "run_compiled", _flex_attention))
        self.enter_context(simulated(functools.partial(_Graph, self)))
        return self

    def launch(self, name, nbytes):
        self.counts.update({"launches": 1, "bytes": nbytes})
        self.traffic[name] += nbytes


class _Graph:
    """A stand-in for a CUDA graph, which counts."""

    def __init__(self, costs):
        self.costs = costs

    def capture_begin(self, **options):
        self.outside, self.costs.counts = self.costs.counts, Counter()

    def capture_end(self):
        self.inside, self.costs.counts = self.costs.counts, self.outside
        self.outside["captures"] += 1
        assert not self.inside["blocking copies"] + self.inside["other copies"], self.inside

    def replay(self):
        once = {"launches": 1, "graph launches": 1, "kernels in graphs": self.inside["launches"]}
        self.costs.counts.update(dict(self.inside) | once)

    def pool(self):
        return None

    def reset(self):
        pass


class _Functions(TorchFunctionMode):
    """Stand-ins for functions that choose by the device, and would be composed on meta tensors."""

    def __init__(self, costs):
        super().__init__()
        self.costs = costs

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is F.rms_norm:
            return _RMSNorm.apply(self.costs, args[0], kwargs["weight"])
        if function is F.scaled_dot_product_attention:
            return torch.ops.aten._scaled_dot_product_flash_attention(*args[:3])[0]
        if function in (torch.tensor, torch.as_tensor) and str(kwargs.get("device")) == "meta":
            self.costs.counts["blocking copies"] += 1
        return function(*args, **kwargs)


def _flex_attention(q, k, v, *options):
    """Stand in for FlexAttention, which does not compile for meta tensors.

    Like FlashAttention, it is one call in each pass.
    """
    return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v)[:2]


class _RMSNorm(torch.autograd.Function):
    """A stand-in for CUDA's RMSNorm: one kernel forward, and one for each of the two gradients."""

    @staticmethod
    def forward(ctx, costs, x, weight):
        ctx.costs, ctx.weight = costs, weight
        costs.launch("rms_norm", 2 * x.nbytes)
        return x.new_empty(x.shape)

    @staticmethod
    def backward(ctx, grad):
        ctx.costs.launch("rms_norm_backward", 3 * grad.nbytes)
        ctx.costs.launch("rms_norm_backward", 2 * grad.nbytes)
        return None, grad.new_empty(grad.shape), torch.empty_like(ctx.weight)


class _Operators(TorchDispatchMode):
    """A mode that counts each operator's launches, copies and traffic."""

    def __init__(self, costs):
        super().__init__()
        self.costs = costs

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = op.overloadpacket.__name__
        counts = self.costs.counts
        inputs = _tensors(args, kwargs)
        is_from_device = any(x.is_meta for x in inputs)
        if name == "_local_scalar_dense" and is_from_device:
            counts["blocking copies"] += 1
            return 1
        if name == "_to_copy" and is_from_device and str(kwargs.get("device")) == "cpu":
            counts["blocking copies"] += 1
            return torch.ones(args[0].shape, dtype=args[0].dtype)

        if op.namespace == "polyshard" and name in IN_TRITON:
            return self._count_triton(name, args)

        # Not every version of torch has these three for meta tensors.
        if name == "_fused_adamw_" or (name == "addmm" and "out" in kwargs):
            result = kwargs.get("out")
        elif op is torch.ops.aten.mm.dtype:
            result = torch.empty(len(args[0]), args[1].shape[1], dtype=args[2], device="meta")
        else:
            result = op(*args, **kwargs)
        outputs = _tensors(result)
        is_to_device = any(x.is_meta for x in outputs)
        if name in ("_to_copy", "copy_") and is_to_device and inputs[-1].is_cpu:
            is_async = kwargs.get("non_blocking") or True in args[2:]
            counts["other copies" if is_async else "blocking copies"] += 1
        elif op.is_view or NO_LAUNCH.fullmatch(name) or not (is_from_device or is_to_device):
            pass
        elif op.namespace == "polyshard":
            described = tuple(map(_describe, args))
            for nbytes in compile_for_h100(name, described).traffic:
                self.costs.launch(name, nbytes)
        elif "attention" in name or MATMUL.fullmatch(name):
            self.costs.launch(name, 0)
            if "attention" in name and "backward" not in name:
                counts["attention calls"] += 1
        else:
            self.costs.launch(name, _traffic(op, args, inputs, outputs))
            counts["written"] += sum(x.nbytes for x in outputs)
        return result

    def _count_triton(self, name, args):
        """Run an operator's own Python, and count its launches of Triton kernels too."""
        is_attention = "attention" in name

        def launch(kernel, first, *arguments, **options):
            self.costs.launch(name, 0 if is_attention else first.nbytes)

        self.costs.counts["attention calls"] += is_attention
        with self, mock.patch.object(triton.JITFunction, "run", launch):
            return IN_TRITON[name]._init_fn(*args)


def _tensors(*trees):
    return [x for x in tree_leaves(trees) if isinstance(x, torch.Tensor)]


def _traffic(op, args, inputs, outputs):
    """Return the bytes that one call of an operator reads and writes."""
    name = op.overloadpacket.__name__
    if name in ("embedding", "index_copy_"):  # which touch only the rows that they are given
        moved = [outputs[0] if name == "embedding" else args[-1]] * 2
    elif name.startswith("new_") or name.endswith("_like"):
        moved = outputs
    elif name in ("copy_", "_foreach_copy_"):
        moved = inputs
    else:
        schema = zip(op._schema.arguments, args, strict=False)
        written = [x for about, x in schema if about.alias_info and about.alias_info.is_write]
        moved = inputs + (outputs or _tensors(written))
    sizes = ([n for n, step in zip(x.shape, x.stride(), strict=True) if step] for x in moved)
    return sum(math.prod(size) * x.itemsize for size, x in zip(sizes, moved, strict=True))


def _describe(x):
    return (tuple(x.shape), x.stride(), x.dtype) if isinstance(x, torch.Tensor) else x


class Generated(BaseException):
    """The exception that ends a compilation once its Triton source exists, before it is built."""

    def __init__(self, graph):
        self.source = graph.codegen()[0].value
        sizes = (node.get_read_write_buffers_sizes() for node in graph.scheduler.nodes)
        self.traffic = [int(size) for size in sizes if size]


def _generate(graph):
    raise Generated(graph)


@functools.cache
def compile_for_h100(name, described):
    """Compile one of our operators, and return its `Generated` source and traffic.

    A tensor is described by its shape, strides and type.
    """
    answers = {
        "torch.cuda.get_device_properties": H100,
        "torch._inductor.scheduler.has_triton": True,
        "torch._inductor.compile_fx._check_triton_bf16_support": None,
        "torch.utils._triton.triton_hash_with_backend": "",
        "torch._inductor.fx_passes.fuse_attention._sfdp_init": None,
    }
    with ExitStack() as stack:
        stack.enter_context(_disable_current_modes())
        stack.enter_context(torch._C.DisableTorchFunction())
        for target, answer in answers.items():
            stack.enter_context(mock.patch(target, lambda *_, answer=answer: answer))
        for owner, method, replacement in [
            (CudaInterface, "get_device_properties", lambda *_: H100),
            (CudaInterface.Worker, "get_device_properties", lambda *_: H100),
            (CudaInterface, "get_compute_capability", lambda *_: 90),
            (GraphLowering, "compile_to_module", _generate),
        ]:
            stack.enter_context(mock.patch.object(owner, method, replacement))
        settings = {"fx_graph_cache": False, "joint_graph_constant_folding": False}
        stack.enter_context(torch._inductor.config.patch(settings | {"compile_threads": 1}))
        stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
        stack.enter_context(FakeTensorMode())
        arguments = [
            torch.empty_strided(*x[:2], dtype=x[2], device="cuda:0") if isinstance(x, tuple) else x
            for x in described
        ]
        try:
            (vars(fused) | vars(divergence))[name]._init_fn(*arguments)
        except Generated as generated:
            return generated
    raise AssertionError(f"{name} was not compiled")
