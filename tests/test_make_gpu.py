"""`make gpu` without a GPU, so that no time on one is lost to a slip in it."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import wait_for

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "scripts"))

import check_gpu  # noqa: E402
from gpu_check import SITE, packages  # noqa: E402
from gpu_check.processes import PASSED, Outcome  # noqa: E402
from gpu_check.progress import read_lines  # noqa: E402
from gpu_check.report import Report  # noqa: E402
from gpu_check.schedule import environment, time_limit  # noqa: E402
from gpu_check.steps import GROUPS, Step, all_steps, choose  # noqa: E402

PLANTED_TESTS = """
import os, pathlib, subprocess, sys, time

def test_passes():
    pass

def test_fails():
    assert 1 + 1 == 3, "the planted message"

def test_hangs():
    sleep = [sys.executable, "-c", "import time; time.sleep(300)"]
    rank = subprocess.Popen(sleep, start_new_session=True)
    pathlib.Path(__file__).with_name("pids").write_text(f"{os.getpid()} {rank.pid}")
    time.sleep(300)
"""
# The real command, with three steps of its own. The last one copies the report as it then is.
PLANTED_COMMAND = """
import sys, check_gpu
from gpu_check.steps import Step, pytest

folder, seconds = sys.argv.pop(1), float(sys.argv.pop(1))
copy = f"import shutil; shutil.copy('{folder}/report.md', '{folder}/earlier.md')"
check_gpu.all_steps = lambda *_: [
    Step("crashes", "headline", 60, "", ("-c", "1 / 0")),
    Step("planted", "checks", seconds, "", pytest(f"{folder}/test_planted.py")),
    Step("copies", "benchmarks", 3600, "", ("-c", copy)),
]
sys.exit(check_gpu.main())
"""


def make_gpu(report, *variables):
    command = ["make", "gpu", f"PYTHON={sys.executable}", "GPU_OPTIONS=--toy", f"REPORT={report}"]
    done = subprocess.run([*command, *variables], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr + (report.read_text() if report.exists() else "")
    return report.read_text()


@pytest.mark.slow
def test_the_first_step_runs_at_toy_size(tmp_path):
    text = make_gpu(tmp_path / "report.md", "STEPS=training", "MINUTES=5")
    assert re.findall(r"^\| ([\w-]+) \| passed", text, re.MULTILINE) == ["training"]
    assert re.search(r"^\| dense \| polyshard \| [1-9]", text, re.MULTILINE)
    assert "## The slowest kernels of a step: dense, polyshard" in text


@pytest.mark.slow
@pytest.mark.long
def test_every_step_runs_at_toy_size(tmp_path):
    text = make_gpu(tmp_path / "report.md", "STEPS=all")
    for step in choose(check_gpu.CATALOGUE, GROUPS, gpus=0):
        assert f"| {step.name} | passed |" in text
    assert "| the sides' losses agree | passed |" in text
    speeds = text.partition("## Speed")[2].partition("##")[0]
    assert len(re.findall(r"\| (polyshard|transformers|peft)[\w-]* \| [1-9]", speeds)) == 30
    assert text.partition("## A decoding step")[2].count("| polyshard-uncaptured |") == 5
    assert re.search(r"^auto +Qwen3.5 +recurrence, long +\d", text, re.MULTILINE)


@pytest.fixture
def planted(tmp_path):
    """A function that starts the command on the planted steps."""

    def start(seconds, minutes):
        command = [sys.executable, "-c", PLANTED_COMMAND, tmp_path, str(seconds), "--toy"]
        command += [f"--minutes={minutes}", f"--report={tmp_path / 'report.md'}"]
        started.append(subprocess.Popen(command, cwd=ROOT / "scripts", preexec_fn=hear_ctrl_c))
        return started[-1]

    def hear_ctrl_c():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it

    started = []
    (tmp_path / "test_planted.py").write_text(PLANTED_TESTS)
    yield start
    for process in started:
        process.terminate()
        process.wait(60)


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


def assert_shows_the_failure_and_the_hang(folder, report="report.md"):
    text = (folder / report).read_text()
    assert "| crashes | FAILED |" in text
    assert "ZeroDivisionError" in text
    assert "1 of 3 passed, 1 failed" in text
    assert re.search(r"::test_fails` failed:\n\n````\n[^`]*the planted message", text)
    assert "::test_hangs` was running when the step ended" in text
    assert re.search(r'test_planted.py", line 14 in test_hangs', text)
    if sys.platform == "linux":
        assert not any(map(is_alive, (folder / "pids").read_text().split()))
    return text


@pytest.mark.slow
def test_a_step_that_times_out_shows_its_failures_and_the_test_that_hung(planted, tmp_path):
    assert planted(seconds=6, minutes=5).wait(120) == 1
    text = assert_shows_the_failure_and_the_hang(tmp_path)
    assert "| planted | TIMED OUT |" in text
    assert "| copies | passed |" in text
    assert_shows_the_failure_and_the_hang(tmp_path, "earlier.md")


@pytest.mark.slow
@pytest.mark.long
def test_a_step_that_gets_no_time_is_reported_as_not_run(planted, tmp_path):
    assert planted(seconds=600, minutes=0.25).wait(20) == 1
    text = assert_shows_the_failure_and_the_hang(tmp_path)
    assert "| copies | NOT RUN |" in text
    assert "`make gpu STEPS=planted,copies GPU_OPTIONS=--toy`" in text


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["sigterm", "ctrl-c"])
def test_an_interrupted_run_writes_its_report(planted, tmp_path, number):
    process, pids = planted(seconds=200, minutes=5), tmp_path / "pids"
    wait_for(lambda: pids.exists() and pids.read_text())
    process.send_signal(number)
    assert process.wait(60) == 128 + number
    text = assert_shows_the_failure_and_the_hang(tmp_path)
    assert "| planted | INTERRUPTED |" in text
    assert "| copies | NOT RUN |" in text


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--steps=training,bf61", "'bf61' is no step; use all, headline"),
        ("--steps=,", "',' is no step"),
        *((f"--minutes={x}", "give a number from 0.25") for x in ("0", "-1", "nan", "inf", "ten")),
        ("--report=absent/report.md", "cannot be written"),
        ("--report=.", "is not a plain file"),
    ],
)
def test_a_bad_option_is_refused_before_any_work(option, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["check_gpu.py", "--toy", option])
    with pytest.raises(SystemExit, match="2"):
        check_gpu.main()
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_every_gpu_test_has_a_step_and_the_manual_names_every_step():
    words = {word for step in check_gpu.CATALOGUE for word in step.arguments}
    assert {str(path.relative_to(ROOT)) for path in ROOT.glob("tests/gpu/test_*.py")} <= words
    manual = (ROOT / "docs/gpu.md").read_text()
    assert [step.name for step in check_gpu.CATALOGUE if f"`{step.name}`" not in manual] == []


def test_steps_keep_their_order_and_nccl_needs_several_gpus():
    def names(chosen, gpus):
        return [step.name for step in choose(all_steps(Path(), False, gpus), chosen, gpus)]

    assert names(["muon", "bf16", "headline"], 1) == ["training", "peer", "bf16", "muon"]
    assert set(names(["checks"], 2)) - set(names(["checks"], 1)) == {"nccl"}


def test_time_is_shared_among_the_steps():
    alone, check = Step("", "benchmarks", 100, "", ()), Step("", "checks", 100, "", ())
    assert time_limit(alone, [alone], left=150, lanes=1) == 100  # the later one goes short
    assert time_limit(alone, [alone], left=40, lanes=1) == 40
    assert time_limit(alone, [alone], left=600, lanes=1) == 300
    assert time_limit(alone, [], left=590, lanes=1) == 590  # what an earlier one has left over
    assert time_limit(check, [check, alone], left=600, lanes=2) == 300  # side by side
    assert time_limit(check, [check, alone], left=600, lanes=1) == 200


def test_steps_share_their_caches_and_see_only_the_borrowed_packages(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{SITE}{os.pathsep}/theirs")
    monkeypatch.setenv("TRITON_CACHE_DIR", "/their-cache")
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    for variables in (environment(step, tmp_path) for step in check_gpu.CATALOGUE):
        assert variables["PYTHONPATH"].split(os.pathsep)[2:] == [str(tmp_path), "/theirs"]
        assert variables["TORCHINDUCTOR_CACHE_DIR"].endswith(".tools/gpu-cache/inductor")
        assert variables["TRITON_CACHE_DIR"] == "/their-cache"


def report_on(mfu, lead, loss=1.0):
    common = {"work": "dense", "flops_per_s": mfu * 989e12, "peak_memory": 0}
    ours = common | {"side": "polyshard", "tokens_per_s": 1000 * lead, "losses": [1.0]}
    peer = common | {"side": "transformers-compiled", "tokens_per_s": 1000, "losses": [loss]}
    return Report("", ["NVIDIA H100 80GB HBM3"], [Outcome("training", PASSED)], [ours, peer]).text()


def test_the_report_sets_the_figures_against_the_targets():
    assert "| MFU | 50.0% | 51.0% | met |" in report_on(0.51, 1.1)
    assert "| 1.20x | 1.10x | MISSED |" in report_on(0.51, 1.1)
    assert "| MFU | 50.0% | 45.0% | MISSED |" in report_on(0.45, 1.3)
    assert "| 1.20x | 1.30x | met |" in report_on(0.45, 1.3)
    assert Report("", ["NVIDIA H100"], [], []).text().count("not measured") == 2


def test_the_report_gives_a_decoding_steps_share_of_the_bandwidth():
    figures = {"work": "decoding", "side": "polyshard", "tokens_per_s": 400, "peak_memory": 0}
    figures |= {"step_seconds": 2e-3, "step_bytes": 3.35e9}
    text = Report("", ["NVIDIA H100 80GB HBM3"], [], [figures]).text()
    assert "| decoding | polyshard | 2.00 | 1,675 | 50.0% |" in text


def test_the_report_sets_a_peak_against_the_planners():
    figures = {"work": "QLoRA", "side": "polyshard", "tokens_per_s": 1}
    figures |= {"peak_memory": 10 << 30, "planned_memory": 9 << 30}
    assert "| QLoRA | 9.00 | 10.00 | -10% |" in Report("", [], [], [figures]).text()


@pytest.mark.parametrize(("loss", "verdict"), [(1.01, "passed"), (1.1, "FAILED")])
def test_sides_whose_losses_differ_did_other_work(loss, verdict):
    assert f"| the sides' losses agree | {verdict} |" in report_on(0.5, 1, loss)


def test_a_line_that_a_killed_step_left_unfinished_is_passed_over(tmp_path):
    (tmp_path / "log").write_text('{"passed": "a"}\n{"fail')
    assert read_lines(tmp_path / "log") == [{"passed": "a"}]


def write_package(folder, name, version, tag="py3-none-any", needs=()):
    (about := folder / f"{name}-{version}.dist-info").mkdir(parents=True)
    fields = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {x}" for x in needs)]
    (about / "METADATA").write_text("\n".join(fields))
    (about / "WHEEL").write_text(f"Tag: {tag}\n")
    (about / "RECORD").write_text(f"{name}.py,,\n{about.name}/METADATA,,\n")
    (folder / f"{name}.py").touch()


@pytest.mark.parametrize(
    ("own_version", "tag", "borrowed"),
    [
        (None, "py3-none-any", ["pydantic 2.12", "pydantic_core 2.41"]),
        ("1.10", "py3-none-any", ["pydantic 2.12", "pydantic_core 2.41"]),
        ("2.11", "py3-none-any", []),
        (None, "cp27-cp27m-win32", []),
    ],
)
def test_only_what_is_lacking_and_can_run_is_borrowed(tmp_path, own_version, tag, borrowed):
    site, own, links = (tmp_path / name for name in ("site", "own", "links"))
    write_package(site, "pydantic", "2.12", needs=["pluggy", "pydantic-core==2.41"])
    write_package(site, "pydantic_core", "2.41", tag)
    write_package(site, "pluggy", "1.6")
    write_package(own, "pluggy", "1.5")
    if own_version:
        write_package(own, "pydantic", own_version)
    assert packages.borrow(site, links, [str(site), str(own)]) == borrowed
    assert sorted(x.stem for x in links.glob("*.py")) == [x.split()[0] for x in borrowed]


@pytest.fixture
def checkout(tmp_path):
    """A copy of the scripts, with a .tools of its own."""
    shutil.copytree(ROOT / "scripts", (copy := tmp_path / "checkout") / "scripts")
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.mark.slow
def test_a_python_that_lacks_a_package_is_told_the_command(checkout, tmp_path):
    for name in {*packages.OWN, *packages.SMALL} - {"pydantic"}:
        write_package(tmp_path / "own", name, "99")
    command = [sys.executable, "-S", checkout / "scripts/check_gpu.py", "--toy"]
    variables = os.environ | {"PYTHONPATH": str(tmp_path / "own")}
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 1
    assert "lacks pydantic; run `make gpu-packages TARGET_PYTHON=3." in done.stderr


@pytest.mark.slow
@pytest.mark.long
def test_the_gathered_folder_is_small_and_built_for_the_target(checkout):
    subprocess.run(["make", "gpu-packages", "TARGET_PYTHON=3.13"], cwd=checkout, check=True)
    site = checkout / ".tools/site"
    assert list(site.glob("pydantic_core/*.cpython-313-x86_64-linux-gnu.so"))
    assert [name for name in packages.SMALL if not (site / name).exists()] == []
    assert [name for name in packages.OWN if (site / name).exists()] == []
    assert sum(path.stat().st_size for path in site.rglob("*")) < 50 * 2**20
