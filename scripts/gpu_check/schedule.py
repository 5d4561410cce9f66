"""Running the steps within a budget of time."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from gpu_check import CACHE, ROOT, SITE
from gpu_check.packages import without
from gpu_check.processes import INTERRUPTED, NOT_RUN, RUNNING, Outcome, StartedStep
from gpu_check.steps import CHECKS, Step

LEAST_SECONDS = 5  # with less, a step would end before it had imported torch
REWRITE_SECONDS = 5  # between reports while steps run, in case this process is killed outright


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def expected_seconds(steps: Sequence[Step], lanes: int) -> float:
    """Return how long the steps take if each uses its allowance, with `lanes` checks at a time."""
    checks = [step.seconds for step in steps if step.group == CHECKS]
    alone = sum(step.seconds for step in steps if step.group != CHECKS)
    return alone + max([sum(checks) / lanes, *checks])


def time_limit(step: Step, later: Sequence[Step], left: float, lanes: int) -> float:
    """Return the seconds that a step may take, out of those that are `left`.

    Spare time is shared in proportion to the allowances. Where time is short, an earlier step gets
    its whole allowance, since equal cuts would let no step finish.
    """
    stretch = max(1, left / expected_seconds([step, *later], lanes))
    if step.group == CHECKS:  # the checks that start beside it take none of its time
        waiting = [each for each in later if each.group == CHECKS][lanes - 1 :]
        kept = sum(each.seconds for each in waiting) / lanes
        kept += sum(each.seconds for each in later if each.group != CHECKS)
    else:
        kept = expected_seconds(later, lanes)
    return min(left, max(step.seconds, left - kept * stretch))


def environment(step: Step, links: Path) -> dict[str, str]:
    """Return the environment of a step, which its ranks and other children inherit."""
    defaults = {
        "TORCHINDUCTOR_CACHE_DIR": str(CACHE / "inductor"),
        "TRITON_CACHE_DIR": str(CACHE / "triton"),
    }
    if step.is_pytest:  # or each check, and each of its ranks, would use every core
        defaults |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    given = without(SITE, os.getenv("PYTHONPATH", "").split(os.pathsep))
    variables = defaults | dict(os.environ)
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process would compile torch anew
    return variables | {
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "scripts", links, *given])),
        "POLYSHARD_BACKENDS": "torch",
        "HF_HUB_OFFLINE": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # the machine's plugins may be slow or broken
    }


def run_steps(
    steps: Sequence[Step],
    deadline: float,
    folder: Path,
    publish: Callable[[list[Outcome]], None],
) -> int:
    """Run the steps in order, and return the signal that interrupted them, or 0.

    `publish` gets every step's outcome so far: at the start, after each step, and at the end.
    The borrowed packages are in `folder`/site.
    """
    lanes = max(1, min(cores(), sum(step.group == CHECKS for step in steps)))
    outcomes = {step.name: Outcome(step.name, NOT_RUN) for step in steps}
    waiting = list(steps)
    running: list[StartedStep] = []
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as it is under nohup
            signal.signal(number, lambda number, frame: signals.append(number))

    def can_start(step: Step) -> bool:
        is_shared = all(each.group == CHECKS for each in [step, *(r.step for r in running)])
        return not running or (is_shared and len(running) < lanes)

    def end(verdicts: dict[StartedStep, str]) -> None:
        for started in verdicts:
            started.ask_for_stack()
        for started, verdict in verdicts.items():
            outcomes[started.step.name] = started.end(verdict)
            running.remove(started)
        for started in verdicts:
            outcome = outcomes[started.step.name]
            print(f"{outcome.step}: {outcome.verdict} after {outcome.seconds:.0f} s", flush=True)

    next_rewrite = 0.0
    try:
        while (waiting or running) and not signals:
            while waiting and can_start(waiting[0]):
                step = waiting.pop(0)
                left = deadline - time.monotonic()
                if left >= LEAST_SECONDS:
                    variables = environment(step, folder / "site")
                    limit = time_limit(step, waiting, left, lanes)
                    running.append(StartedStep(step, limit, folder, variables))
            verdicts = {each: each.verdict() for each in running}
            ended = {each: verdict for each, verdict in verdicts.items() if verdict != RUNNING}
            end(ended)
            if ended or time.monotonic() > next_rewrite:
                outcomes |= {each.step.name: each.outcome(RUNNING) for each in running}
                publish(list(outcomes.values()))
                next_rewrite = time.monotonic() + REWRITE_SECONDS
            time.sleep(0.05)
    finally:
        try:
            end(dict.fromkeys(running, INTERRUPTED))
        finally:  # even if the terminal is gone, and printing fails
            publish(list(outcomes.values()))
    return signals[0] if signals else 0
