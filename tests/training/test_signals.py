"""SIGUSR1, which Slurm sends before a time limit, stops a run as SIGTERM does."""

import faulthandler
import os
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

import polyshard
from polyshard.core.job import Job
from polyshard.launch import launcher
from polyshard.launch.failure import Stopped
from polyshard.launch.rank_guards import StopRequest
from tests import runs
from tests.helpers import column, command, wait_for

pytestmark = pytest.mark.usefixtures("project")

STATUS = 128 + signal.SIGUSR1


@pytest.fixture
def handled():
    """The checkpoints that existed at each call of the program's own handler for SIGUSR1."""
    calls = []

    def handler(number, frame):
        calls.append([path.name for path in Path("run").glob("checkpoints/*")])

    previous = signal.signal(signal.SIGUSR1, handler)
    yield calls
    signal.signal(signal.SIGUSR1, previous)


def test_sigusr1_saves_the_step_and_then_reaches_the_programs_handler(handled):
    def on_step(metrics):
        if metrics["step"] == 3:
            signal.raise_signal(signal.SIGUSR1)

    with pytest.raises(SystemExit) as stopped:
        polyshard.train("run.toml", on_step)
    assert stopped.value.code == STATUS
    assert handled == [["step-00000003"]]
    assert runs.train() == runs.train("out=unbroken")
    assert len(handled) == 1
    signal.raise_signal(signal.SIGUSR1)
    assert len(handled) == 2


def test_a_handler_that_was_set_in_c_is_put_back(handled):
    with Path("stack").open("w") as file:
        faulthandler.register(signal.SIGUSR1, file, all_threads=False)
        try:
            with StopRequest():
                pass
            signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
    assert "test_signals.py" in Path("stack").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("receivers", ["os.getppid()", "os.getppid(), os.getpid()"])
def test_sigusr1_before_the_first_step_is_a_stop_and_not_a_dead_rank(handled, receivers):
    Path("starting.py").write_text(
        "import os, signal, time\n"
        f"for pid in [{receivers}]: os.kill(pid, signal.SIGUSR1)\n"
        "time.sleep(60)\n"
    )
    with pytest.raises(Stopped) as stopped:
        launcher.launch(["starting.py"], 1, saves=True)
    assert stopped.value.code == STATUS


@pytest.fixture
def start(backend):
    """A function that starts a long run in a process group of its own."""

    def start_run(*arguments, variables=None):
        words = command("train", "run.toml", "train.steps=99999", "--backend", backend, *arguments)
        with Path("output").open("a") as output:
            options = {"stdout": output, "stderr": output, "start_new_session": True}
            process = subprocess.Popen(words, env=os.environ | (variables or {}), **options)
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    with ExitStack() as stack:
        yield start_run


def wait_for_steps():
    metrics = Path("run/metrics.jsonl")
    wait_for(lambda: metrics.exists() and metrics.read_text().count("\n") > 3)


def check_saved(*processes):
    statuses = [process.wait(60) for process in processes]
    output = Path("output").read_text()
    assert statuses == [STATUS] * len(processes), output
    assert "error" not in output
    last = column("run", "step")[-1]
    assert [path.name for path in Path("run/checkpoints").iterdir()] == [f"step-{last:08}"]


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("layout", ["--dp=1", "--dp=2"])
def test_sigusr1_to_the_commands_process_group(start, layout):
    process = start(layout)
    wait_for_steps()
    os.killpg(process.pid, signal.SIGUSR1)
    check_saved(process)


@pytest.mark.slow
@pytest.mark.long
def test_sigusr1_to_the_launcher_and_all_of_its_ranks(start):
    process = start("--pp=2")
    wait_for_steps()
    ranks = subprocess.check_output(["pgrep", "-P", str(process.pid)]).split()
    for pid in [*map(int, ranks), process.pid]:
        os.kill(pid, signal.SIGUSR1)
    check_saved(process)


@pytest.mark.slow
@pytest.mark.long
def test_sigusr1_to_every_task_of_another_launcher(start):
    port = launcher._free_ports()
    jobs = [Job(rank, 2, rank, 2, port=port) for rank in range(2)]
    tasks = [start("--tp=2", variables=job.variables()) for job in jobs]
    wait_for_steps()
    for task in tasks:
        task.send_signal(signal.SIGUSR1)
    check_saved(*tasks)
