"""How often the host waits for the device within a step."""

import pytest

from polyshard.core.pipeline.executor import Executor
from tests.gpu.cases import (
    TUNINGS,
    batch_for,
    never_waiting,
    trainer_of,
)

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("name", "tuning"), [("gemma3", None), *(("llama", tuning) for tuning in [None, *TUNINGS])]
)
def test_micro_batches_and_updates_never_make_the_host_wait(device_mesh, monkeypatch, name, tuning):
    trainer = trainer_of(device_mesh, name, precision="bf16", **TUNINGS.get(tuning, {}))
    first = trainer.take_step(1, batch := batch_for(trainer, name))  # which compiles
    monkeypatch.setattr(Executor, "run", never_waiting(device_mesh, Executor.run))
    monkeypatch.setattr(
        trainer.masters, "update", never_waiting(device_mesh, trainer.masters.update)
    )
    assert trainer.take_step(2, batch).loss < first.loss


def test_the_host_waits_at_most_once_in_a_layer_of_experts(device_mesh, monkeypatch):
    ops, waits, trainer = (
        device_mesh.backend,
        [],
        trainer_of(device_mesh, "mixtral", precision="bf16"),
    )
    numpy = ops.numpy
    monkeypatch.setattr(ops, "numpy", lambda x: waits.append(x) or numpy(x))
    trainer.take_step(1, batch_for(trainer, "mixtral"))
    # Two for the metrics, and without the fused kernel one for each layer and micro-batch.
    assert len(waits) == 2 + 2 * 2 * (ops.capability[0] not in (9, 10))
