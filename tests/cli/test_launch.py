"""However a job ends, every rank ends, and the cause is told once."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from polyshard.core.errors import InputError, RunError
from polyshard.launch import launcher
from tests.helpers import cli, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("project")]

STEPS = """
import os, signal, sys, numpy, polyshard
mesh = polyshard.init(sys.argv[1], tp=2, device="cpu")
open(f"{mesh.rank}.pid", "w").write(str(os.getpid()))
for step in range(1, 4):
    if (mesh.rank, step) == (1, 2):
        exec(sys.argv[2])
    mesh.backend.numpy(mesh.tp.all_reduce(mesh.backend.tensor(numpy.ones(4, "f"))))
"""
STUCK = """
import os, signal
open(f"{os.environ['RANK']}.pid", "w").write(str(os.getpid()))
signal.pause()
"""
# Rank 0 lingers after its framework's C++ statics are gone, and rank 1 leaves meanwhile.
LINGERS = """
import ctypes, gc, os, sys, time, polyshard
if os.environ["RANK"] == "0":
    ctypes.CDLL(None).__cxa_atexit(ctypes.CDLL(None).sleep, 4, None)
time.sleep(2 * polyshard.init(sys.argv[1], tp=2, device="cpu").rank)
gc.freeze()
"""


def start(*arguments, code=STEPS):
    Path("steps.py").write_text(code)
    command = [sys.executable, "-m", "polyshard", "launch", "--nproc=2", "steps.py", *arguments]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def ranks_are_gone():
    pids = ",".join(Path(f"{rank}.pid").read_text() for rank in (0, 1))
    states = subprocess.run(["ps", "-o", "stat=", "-p", pids], capture_output=True, text=True)
    return all(state.startswith("Z") for state in states.stdout.split())


def test_an_exception_on_one_rank(backend):
    process = start(backend, "raise KeyError('the real cause')")
    wait_for(lambda: Path("1.pid").exists() or process.poll())
    stderr = process.communicate(timeout=30)[1]
    assert process.returncode == 1
    assert stderr.startswith(
        'error: rank 1 failed\nTraceback (most recent call last):\n  File "steps'
    )
    assert stderr.endswith("KeyError: 'the real cause'\n")
    assert stderr.count("Traceback") == 1
    assert ranks_are_gone()


@pytest.mark.one_backend
def test_a_rank_that_is_killed(backend):
    process = start(backend, "os.kill(os.getpid(), signal.SIGKILL)")
    wait_for(lambda: Path("1.pid").exists() or process.poll())
    stderr = process.communicate(timeout=30)[1]
    assert process.returncode == 1
    assert stderr.splitlines()[-1].startswith("error: rank 1 was ended by signal 9"), stderr
    assert ranks_are_gone()


@pytest.mark.one_backend("paddle")  # whose first rank would abort
def test_a_rank_leaves_while_another_is_exiting(backend):
    process = start(backend, code=LINGERS)
    assert (process.communicate(timeout=120)[1], process.returncode) == ("", 0)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_launcher(number):
    process = start(code=STUCK)
    wait_for(lambda: sum(bool(path.read_text()) for path in Path().glob("*.pid")) == 2)
    process.send_signal(number)
    assert process.communicate(timeout=30)[1].strip() == ""
    assert process.returncode == (-number if number == signal.SIGKILL else 128 + number)
    wait_for(ranks_are_gone)


def test_a_script_runs_as_python_would_run_it(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    Path("code").mkdir()
    Path("code/beside.py").write_text("")
    words = "os.environ['RANK'], os.environ['OMP_NUM_THREADS'], __name__, *sys.argv"
    Path("code/a.py").write_text(
        f"import os, sys, beside; os.write(1, ' '.join([{words}, '\\n']).encode())"
    )
    done = cli("launch", "--nproc", 2, "code/a.py", "--nproc", "--help")
    threads = max(1, len(os.sched_getaffinity(0)) // 2)
    lines = [f"{rank} {threads} __main__ code/a.py --nproc --help " for rank in (0, 1)]
    assert (done.returncode, sorted(done.stdout.splitlines())) == (0, lines)


@pytest.mark.parametrize(
    ("code", "status", "message"),
    [
        ("import polyshard; polyshard.init(tp=4)", 2, "needs 4 rank(s) and this job has 2"),
        ("raise SystemExit(3)", 1, "exited with status 3"),
        (None, 2, "a.py is not a file"),
    ],
)
def test_other_endings_are_one_line(code, status, message):
    if code:
        Path("a.py").write_text(code)
    done = cli("launch", "--nproc", 2, "a.py")
    assert (done.returncode, len(done.stderr.splitlines())) == (status, 1)
    assert message in done.stderr


UNGUARDED = """
import os, stat, sys
from pathlib import Path
from beside import Base
from polyshard.launch.launcher import run_on_ranks

print("the script runs")
FACTOR = 3

class Scaler(Base):
    def scale(self, x):
        from imported_late import OFFSET
        return FACTOR * x + OFFSET

def work(kind, callback):
    rank = int(os.environ["RANK"])
    Path(f"{rank}.txt").write_text(f"{kind.__name__} {kind.origin} {kind().scale(rank)}")
    assert not {"torch", "transformers"} & sys.modules.keys()
    return callback(kind().scale(10)) if rank == 0 else None

def in_launcher(value):
    (task,) = Path(os.environ["TMPDIR"]).glob("*/call.pickle")
    return [value, os.getpid(), stat.filemode(task.parent.stat().st_mode)]

assert run_on_ranks(work, Scaler, ranks=2, callback=in_launcher) == [31, os.getpid(), "drwx------"]
"""


def test_a_class_from_a_script_without_a_main_guard_reaches_two_ranks():
    for folder in ("code", "installed", "temporary"):
        Path(folder).mkdir()
    Path("code/a.py").write_text(UNGUARDED)
    Path("code/beside.py").write_text("class Base: origin = 'beside'")
    Path("code/imported_late.py").write_text("OFFSET = 1")
    Path("installed/beside.py").write_text("class Base: origin = 'installed'")
    variables = {
        "PYTHONPATH": os.pathsep.join(["installed", *sys.path]),
        "TMPDIR": str(Path("temporary").resolve()),
    }
    command = [sys.executable, "code/a.py"]
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stdout) == (0, "the script runs\n"), done.stderr
    assert Path("0.txt").read_text() == "Scaler beside 1"
    assert Path("1.txt").read_text() == "Scaler beside 4"
    assert not list(Path("temporary").iterdir())


def test_a_traceback_shows_the_source_of_a_function_that_was_sent_by_value():
    with pytest.raises(RunError, match=r"test_launch\.py.*\n.*lambda: 1 / 0"):
        launcher.run_on_ranks(lambda: 1 / 0, ranks=1)


def test_a_value_that_cannot_be_pickled_is_refused_before_any_rank_starts(monkeypatch):
    monkeypatch.setattr(launcher, "launch", lambda *_, **__: pytest.fail("ranks were started"))
    with pytest.raises(InputError, match=r"cannot be sent to the ranks \(.*lock.*\); create"):
        launcher.run_on_ranks(print, threading.Lock(), ranks=2)


def test_a_module_that_the_ranks_cannot_import_is_named(monkeypatch):
    module = type(sys)("only_in_memory")
    exec("def work(): pass", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with pytest.raises(InputError, match="the ranks cannot import only_in_memory; install it"):
        launcher.run_on_ranks(module.work, ranks=1)
