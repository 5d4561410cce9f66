import functools
import re
import subprocess
import sys
from pathlib import Path

import pytest

import polyshard
from polyshard.training.launcher import _free_ports
from polyshard_conformance.checks import assert_close
from tests.helpers import command

EXAMPLES = Path(__file__).parents[1] / "examples"
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("project")]


def own_launcher(backend):
    port = _free_ports()
    flags = {
        "torch": f"torch.distributed.run --master-addr=127.0.0.1 --master-port={port}",
        "paddle": f"paddle.distributed.launch --host=127.0.0.1 --master=127.0.0.1:{port}",
        "oneflow": f"oneflow.distributed.launch --master_addr=127.0.0.1 --master_port={port}",
    }
    return [sys.executable, "-m", *flags[backend].split(), "--nproc_per_node=2"]


def run(*words):
    done = subprocess.run(words, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def curve(*words):
    found = re.findall(r"loss (\S+) norm (\S+)", run(*words))
    assert len(found) == 20
    return [float(loss) for loss, _ in found]


@functools.cache
def alone():
    return curve(sys.executable, EXAMPLES / "loop_torch.py", "--device=cpu")


def test_the_loops_reach_the_same_losses_under_either_launcher(backend):
    script = EXAMPLES / f"loop_{backend}.py"
    assert len(script.read_text().splitlines()) < 80
    assert alone()[-1] < alone()[0] - 2
    divided = "--tp=2" if backend == "paddle" else "--pp=2"
    ours = [*command("launch", "--nproc=2"), script, divided, "--save=saved"]
    assert_close(curve(*ours, "--device=cpu"), alone(), 1e-4)
    assert_close(curve(*own_launcher(backend), script, "--dp=2", "--device=cpu"), alone(), 1e-4)
    assert polyshard.load("saved", polyshard.init(backend, device="cpu")).spec.hidden_size == 64


def test_the_users_own_module_in_their_own_process_group():
    script = EXAMPLES / "own_module.py"
    whole = curve(*command("launch", "--nproc=1"), script)
    assert whole[-1] < whole[0] - 2
    assert_close(curve(*own_launcher("torch"), script), whole, 1e-4)


def test_dates_are_learned():
    score = re.search(r"exact match: (\S+)%", run(sys.executable, EXAMPLES / "dates.py"))
    assert float(score[1]) >= 95
