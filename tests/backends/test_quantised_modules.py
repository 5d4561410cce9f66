"""A model with a 4-bit base under the frameworks' own compiler, autocast and conversions."""

import copy
import importlib

import numpy as np
import pytest

import polyshard
from polyshard.core.backend import is_bytes
from polyshard_conformance.checks import assert_close
from tests.gpu.cases import SPECS, cpu_mesh, samples, trainer_of
from tests.helpers import as_if_on_a_gpu, long

IDS = np.arange(14).reshape(2, 7)
QLORA = {"r": 3, "quantize": "nf4"}


def quantised(mesh):
    return polyshard.add_lora(polyshard.build(SPECS["llama"], mesh), **QLORA)


def gradients(model, ops, call=None):
    (call or model)(ops.tensor(IDS), labels=ops.tensor(IDS)).loss.backward()
    trained = [p for p in model.declared() if p.trainable]
    return {p.name: ops.numpy(ops.take_grad(p.tensor)) for p in trained}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kernels", "compiler"),
    [
        ("llama", "auto", "partitioner"),
        long("llama", "plain", "partitioner"),
        long("mixtral", "auto", "partitioner"),
        long("llama", "auto", "inductor"),
    ],
)
def test_compiled_layers_save_no_dequantised_matrix(name, kernels, compiler):
    """What a forward graph saves is among its outputs. Hooks do not see all of that."""
    import torch
    from functorch.compile import make_boxed_func
    from functorch.compile import min_cut_rematerialization_partition as partition
    from torch._dynamo.backends.common import aot_autograd

    def note(graph):
        outputs = (node.meta["val"] for node in graph.output_node().all_input_nodes)
        saved.update((x.dtype, x.numel()) for x in outputs if isinstance(x, torch.Tensor))

    def as_it_is(module, inputs):
        note(module.graph)
        return make_boxed_func(module)

    mesh, saved = polyshard.init("torch", device="cpu", kernels=kernels), set()
    options = {"backend": aot_autograd(fw_compiler=as_it_is, partition_fn=partition)}
    if compiler == "inductor":
        options = {"options": {"post_grad_custom_post_pass": note}}
    is_whole = (name, kernels) == ("llama", "auto")  # the others break without a 4-bit base too
    mesh.backend.compile = lambda layer: layer.compile(fullgraph=is_whole, dynamic=False, **options)
    torch.compiler.reset()
    ours, theirs = (trainer_of(mesh, name, lora=QLORA, compile=on) for on in (True, False))
    metrics = [trainer.take_step(1, samples(name)[1:2]) for trainer in (ours, theirs)]
    assert_close(*([each.loss, each.grad_norm] for each in metrics))
    matrices = [p for p in ours.model.declared() if p.sharding.in_nf4]
    assert not any((torch.float32, p.size) in saved for p in matrices)
    assert any((torch.uint8, p.tensor.numel()) in saved for p in matrices)


def test_autocast_and_copies_compute_with_the_same_matrices():
    import torch

    model = quantised(cpu_mesh())
    wide = polyshard.add_lora(polyshard.build(SPECS["llama"], model.mesh), r=3)
    polyshard.load_state_dict(wide, polyshard.gather_state_dict(model))
    ours, theirs = (
        gradients(each, each.ops, torch.autocast("cpu", torch.bfloat16)(each.__call__))
        for each in (copy.deepcopy(model), wide)
    )
    assert_close(ours, theirs, 0.01)


CONVERSIONS = {
    "torch": lambda framework, model: model.type(framework.float64).to(framework.float64),
    "paddle": lambda framework, model: model.to(dtype="float64"),
    "oneflow": lambda framework, model: model.to(framework.float64),
}


def test_copies_and_conversions_leave_the_bytes_as_they_are(mesh):
    model, framework = quantised(mesh), importlib.import_module(mesh.backend.name)
    expected, converted = gradients(model, mesh.backend), copy.deepcopy(model)
    CONVERSIONS[mesh.backend.name](framework, framework.nn.Sequential(converted)).double().float()
    model.half()
    for each in (converted, model):
        assert all(is_bytes(p.tensor) == p.sharding.in_nf4 for p in each.declared())
    assert_close(gradients(converted, mesh.backend), expected)


def test_the_plain_form_follows_a_matrix_to_another_device():
    import torch
    from torch._subclasses import FakeTensorMode

    ops = polyshard.init("torch", device="cpu", kernels="plain").backend
    for device in ("cpu", "meta"):
        packed = torch.zeros(3, 44, dtype=torch.uint8, device=device)
        with FakeTensorMode(allow_non_fake_inputs=True):  # which refuses a mixture of devices
            assert ops.dequantise(packed, 5, packed.float()).device == packed.device


def test_a_parameter_without_memory_is_written(mesh):
    with mesh.backend.writing(mesh.backend.parameter((0, 4))) as values:
        assert values.shape == (0, 4)


@pytest.mark.parametrize(("rows", "operator"), [(16, "nf4_matmul"), (17, "dequantise")])
def test_on_a_gpu_a_product_is_one_kernel_or_two_and_copies_nothing(rows, operator):
    import torch
    from torch._subclasses import FakeTensorMode

    from tests.backends.test_fused import operators

    ops = as_if_on_a_gpu("torch").backend
    ops.is_fused = True
    with FakeTensorMode():
        x = torch.empty(rows, 128, dtype=torch.bfloat16, device="cuda:0")
        packed = torch.empty(40, 72, dtype=torch.uint8, device="cuda:0")
        called = operators(lambda: ops.nf4_matmul(x, packed, 128, True))
    assert called - {"t", "mm", "device"} == {operator}
