"""What a rank does on the host for a step does not grow with the number of replicas."""

import sys
import tracemalloc
from pathlib import Path

import pytest

from polyshard.core.shapes.backend import shape_mesh
from polyshard.training.config_file import read_config
from polyshard.training.run import Run
from polyshard.training.validation import measure

pytestmark = pytest.mark.usefixtures("project")


def prepared(dp, zero=0):
    settings = [f"parallel.dp={dp}", f"parallel.zero={zero}", f"train.batch_size={4 * dp}"]
    run = Run.read(read_config(Path("run.toml"), settings))
    read, sample = [], run.dataset.sample
    run.dataset.sample = lambda index, number: read.append(number) or sample(index, number)
    return run, run.trainer(shape_mesh(run.config.parallel.layout, dp - 1)), read


def work(dp, zero):
    """The second step's function calls and peak bytes."""
    (run, trainer, read), calls = prepared(dp, zero), [0]
    trainer.take_step(1, run.dataset.step(0, 1, 4 * dp))
    assert read == list(range(4 * dp - 4, 4 * dp))

    def count(*event):
        calls[0] += 1

    tracemalloc.start()
    sys.setprofile(count)
    try:
        trainer.take_step(2, run.dataset.step(0, 2, 4 * dp))
        return calls[0], tracemalloc.get_traced_memory()[1]
    finally:
        sys.setprofile(None)
        tracemalloc.stop()


@pytest.mark.parametrize("zero", [0, 3])
def test_a_step_costs_as_much_at_1024_replicas_as_at_few(zero):
    few, many = work(7, zero), work(1024, zero)  # neither divides the rows, so both pad them
    assert many[0] < 1.1 * few[0]
    assert many[1] < 1.1 * few[1]


def test_validation_reads_only_the_ranks_own_samples():
    run, trainer, read = prepared(5)
    measure(trainer.objective, trainer.preparation, run.dataset)
    assert read == [8, 9]
