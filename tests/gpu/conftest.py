import pytest

from tests.gpu.cases import on_the_device


@pytest.fixture
def device_mesh():
    with on_the_device() as mesh:
        yield mesh
