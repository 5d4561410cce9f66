"""Check and benchmark the torch backend on this machine's GPUs, and write one report.

The check needs no network. It borrows what this Python lacks from `make gpu-packages`' folder.
A step that fails does not stop the others. The exit status is 0 only if every step has passed.
"""

from __future__ import annotations

import argparse
import json
import math
import platform
import signal
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

from gpu_check import SITE, packages
from gpu_check.processes import PASSED, Outcome
from gpu_check.report import Report, read_figures, write_atomically
from gpu_check.schedule import run_steps
from gpu_check.steps import DEFAULT_GROUPS, GROUPS, all_steps, choose

MINUTES, TOY_MINUTES = 9.5, 60.0
CLOSING_SECONDS = 5  # kept for ending the last step and writing the report
FIND_GPUS = """
import json, torch
print(json.dumps([torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]))
"""
CATALOGUE = all_steps(Path(), is_toy=False, gpus=1)


def step_names(text: str) -> list[str]:
    """Parse --steps into the names of steps and groups."""
    names = text.replace(",", " ").split()
    known = ["all", *GROUPS, *(step.name for step in CATALOGUE)]
    if unknown := [name for name in names or [text] if name not in known]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is no step; use {', '.join(known)}")
    return [*names, *GROUPS] if "all" in names else names


def minutes(text: str) -> float:
    try:
        if 0.25 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"is {text!r}; give a number from 0.25 up, such as {MINUTES}")


def report_path(text: str) -> Path:
    path = Path(text).resolve()
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
        if path.is_file() or not path.exists():
            return path
        why = "is not a plain file"
    except OSError as error:
        why = f"cannot be written ({error.strerror})"
    raise argparse.ArgumentTypeError(f"{text!r} {why}; give a file in a folder that you can write")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--report", type=report_path, default="gpu-report.md", help="default: gpu-report.md")
    add("--steps", type=step_names, default=DEFAULT_GROUPS, help="steps or groups, or all")
    add(
        "--minutes", type=minutes, help=f"in all; default: {MINUTES}, or {TOY_MINUTES:g} with --toy"
    )
    add("--list", action="store_true", help="show the steps and their groups, and run none")
    add("--toy", action="store_true", help="run the steps small and on the CPU")
    return parser.parse_args()


def find_gpus(seconds: float) -> list[str]:
    """Return the GPUs' names, from another process, so that this one holds no memory on them."""
    command = [sys.executable, "-c", FIND_GPUS]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        sys.exit(f"torch did not list the GPUs within {seconds:.0f} s; check with nvidia-smi")
    if done.returncode:
        sys.exit(f"{done.stderr}torch fails in {sys.executable}, as shown above; set PYTHON")
    gpus: list[str] = json.loads(done.stdout.splitlines()[-1])
    if not gpus:
        sys.exit(
            f"{done.stderr}torch {metadata.version('torch')} sees no GPU; to try the steps on the "
            "CPU, add GPU_OPTIONS=--toy"
        )
    return gpus


def describe(gpus: list[str], borrowed: list[str]) -> str:
    """Return the report's line on the machine and its packages."""
    versions = [f"Python {platform.python_version()}"]
    for name in ("torch", "triton", "transformers", "flash-attn", "fla-core"):
        versions += [f"{name} {x.version}" for x in metadata.distributions(name=name)][:1]
    text = f"{', '.join(gpus) or 'A toy run on the CPU'}; {', '.join(versions)}."
    return f"{text} From .tools/site: {', '.join(borrowed)}." if borrowed else text


def check(options: argparse.Namespace, folder: Path) -> int:
    """Run the chosen steps, and return the exit status."""
    seconds = 60 * (options.minutes or (TOY_MINUTES if options.toy else MINUTES))
    deadline = time.monotonic() + seconds - CLOSING_SECONDS
    borrowed = packages.borrow(SITE, folder / "site", sys.path)
    if message := packages.lack(SITE, folder / "site"):
        sys.exit(message)
    gpus = [] if options.toy else find_gpus(min(seconds, 120))
    steps = choose(all_steps(folder, options.toy, len(gpus)), options.steps, len(gpus))
    if unfit := [step for step in steps if step.gpus > len(gpus)]:
        sys.exit(
            f"step {unfit[0].name} needs {unfit[0].gpus} GPUs and has {len(gpus)}; leave it out"
        )
    machine = describe(gpus, borrowed)
    report = Report(machine, gpus, [], [])

    def publish(outcomes: list[Outcome]) -> None:
        nonlocal report
        report = Report(machine, gpus, outcomes, read_figures(folder / "figures.jsonl"))
        write_atomically(options.report, report.text())

    interruption = run_steps(steps, deadline, folder, publish)
    print(f"\n{report.summary()}\n\nThe whole report is in {options.report}")
    if interruption:
        return 128 + interruption
    return int(any(each.verdict != PASSED for each in report.outcomes))


def main() -> int:
    options = parse()
    if options.list:
        for step in CATALOGUE:
            print(f"{step.name:<17}{step.group:<12}{step.about}")
        return 0
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # until steps run
    try:
        with tempfile.TemporaryDirectory(prefix="polyshard-", ignore_cleanup_errors=True) as folder:
            return check(options, Path(folder))
    except KeyboardInterrupt:  # before the first step
        return 128 + signal.SIGINT


if __name__ == "__main__":
    sys.exit(main())
