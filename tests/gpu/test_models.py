"""Every model on the device in fp32, against the CPU."""

import pytest

import polyshard
from polyshard.testing import compare_modules
from polyshard_conformance.checks import assert_close
from tests import ports
from tests.gpu.cases import (
    SPECS,
    cpu_mesh,
    merged,
    on_the_cpu,
    on_the_device,
    train,
)

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("kernels", ["auto", "plain"])
def test_training_equals_the_cpus(name, kernels):
    with on_the_device(kernels) as mesh:
        assert_close(merged([train(mesh, name)]), on_the_cpu(name))


def test_native_dropout_repeats(device_mesh):
    assert_close(
        *(merged([train(device_mesh, "gpt2", None, {"dropout": "native"})]) for _ in range(2))
    )


def test_a_state_dict_from_the_cpu_loads_on_the_device(device_mesh):
    cpus = polyshard.build(SPECS["llama"], cpu_mesh(), seed=1)
    polyshard.load_state_dict(
        model := polyshard.build(SPECS["llama"], device_mesh), cpus.state_dict()
    )
    for name, x in polyshard.gather_state_dict(model).items():
        assert x.cpu().equal(cpus.state_dict()[name])


@pytest.mark.parametrize(("fault", "first"), [("", None), ("no residual", "block")])
def test_a_port_on_the_device_is_compared_with_the_cpus(device_mesh, monkeypatch, fault, first):
    f = ports.framework("torch")
    monkeypatch.setattr(f.top.backends.cudnn, "allow_tf32", False)
    port = ports.convnet(f, fault).to(device_mesh.device)
    assert compare_modules(ports.convnet(f), port, ports.INPUTS[ports.convnet]).first == first
