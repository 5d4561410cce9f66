"""The report of `make gpu`, in Markdown."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpu_check.processes import FAILED, NOT_RUN, PASSED, RUNNING, Outcome
from gpu_check.progress import read_lines

# The measurements of one implementation (its "side") on one workload (its "work"), as
# benchmarks/gpu_training.py writes them.
Figures = dict[str, Any]

MFU_TARGET = 0.5
LEAD_TARGET = 1.2  # Polyshard's speed over that of compiled transformers
LOSS_TOLERANCE = 2e-2
# Dense bf16 FLOP/s, from NVIDIA's data sheets. The first name that matches counts.
PEAKS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H100": 989e12, "H200": 989e12, "A100": 312e12}
# Bytes/s of memory, likewise.
BANDWIDTHS = {"H100 PCIe": 2e12, "H100 NVL": 3.9e12, "H100": 3.35e12, "H200": 4.8e12}
BANDWIDTHS |= {"A100-SXM4-80GB": 2.039e12, "A100 80GB": 1.935e12, "A100": 1.555e12}
_PRINTED = "attention-speed", "recurrence-speed"  # the steps whose output is their result


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = ([str(cell).replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def quoted(text: str, most: int) -> str:
    """Return a code block of at most about `most` characters, from the text's start and end."""
    text = text.strip()
    if len(text) > most:
        text = (
            f"{text[: most // 2]}\n[{len(text) - most} characters left out]\n{text[-most // 2 :]}"
        )
    return f"````\n{text}\n````"


def read_figures(path: Path) -> list[Figures]:
    """Read the figures, merging the lines that have the same work and side, such as a profile."""
    merged: dict[tuple[str, str], Figures] = {}
    for line in read_lines(path):
        merged.setdefault((line["work"], line["side"]), {}).update(line)
    return list(merged.values())


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_text(text, encoding="utf-8", errors="replace")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@dataclass(frozen=True)
class Report:
    """The outcomes and figures so far, and their rendering in Markdown."""

    machine: str
    gpus: Sequence[str]  # none in a toy run
    steps: Sequence[Outcome]
    figures: Sequence[Figures]

    @property
    def peak(self) -> float | None:
        """The first GPU's peak FLOP/s, if it is known."""
        return self._look_up(PEAKS)

    def _look_up(self, rates: dict[str, float]) -> float | None:
        return next((x for name, x in rates.items() if self.gpus and name in self.gpus[0]), None)

    @property
    def outcomes(self) -> list[Outcome]:
        """The steps' outcomes, and whether the sides agree if two have trained on the same work."""
        pairs = []
        for theirs in self.figures:
            ours = self.find(theirs["work"])
            if "losses" in theirs and ours and ours is not theirs:
                pairs.append((theirs, ours))
        wrong = [
            f"{theirs['side']} has losses {theirs['losses']} on {theirs['work']} rows, and "
            f"polyshard {ours['losses']}"
            for theirs, ours in pairs
            if not all(
                math.isclose(a, b, rel_tol=LOSS_TOLERANCE)
                for a, b in zip(theirs["losses"], ours["losses"], strict=True)
            )
        ]
        agreement = Outcome(
            "the sides' losses agree", FAILED if wrong else PASSED, 0, "\n".join(wrong)
        )
        return [*self.steps, agreement] if pairs else list(self.steps)

    def find(self, work: str, side: str = "polyshard") -> Figures | None:
        return next((f for f in self.figures if (f["work"], f["side"]) == (work, side)), None)

    def summary(self) -> str:
        """Return the report's opening: the tables of steps, targets and speeds."""
        parts = ["# GPU report", self.machine, self._steps()]
        left = [each.step for each in self.steps if each.verdict not in (PASSED, FAILED)]
        if left:
            toy = "" if self.gpus else " GPU_OPTIONS=--toy"
            parts += [f"To run the unfinished steps: `make gpu STEPS={','.join(left)}{toy}`"]
        parts += ["## Targets", self._targets()]
        if self.figures:
            parts += ["## Speed", self._speeds()]
        if decoding := [each for each in self.figures if "step_seconds" in each]:
            parts += ["## A decoding step", self._decoding(decoding)]
        if planned := [each for each in self.figures if "planned_memory" in each]:
            parts += ["## Memory against the planner", self._memory(planned)]
        return "\n\n".join(parts)

    def text(self) -> str:
        """Return the whole report: the summary, the failures and the profiles."""
        parts = [self.summary()]
        for outcome in self.outcomes:
            parts += details(outcome)
        for each in self.figures:
            if "profile" in each:
                title = f"## The slowest kernels of a step: {each['work']}, {each['side']}"
                parts += [title, kernels(each["profile"])]
        return "\n\n".join(parts) + "\n"

    def _steps(self) -> str:
        def tests(outcome: Outcome) -> str:
            done = outcome.progress
            text = f"{done.passed} of {done.collected} passed" if done.collected else ""
            return f"{text}, {len(done.failures)} failed" if text and done.failures else text

        rows = [[x.step, x.verdict, f"{x.seconds:.0f}", tests(x)] for x in self.outcomes]
        return table(["Step", "Outcome", "Seconds", "Tests"], rows)

    def _targets(self) -> str:
        def row(name: str, value: float | None, target: float, form: str) -> list[str]:
            if value is None:
                return [name, form.format(target), "", "not measured"]
            if not self.gpus:
                verdict = "not judged at toy size"
            elif value >= target:
                verdict = "met"
            else:
                verdict = "MISSED"
            return [name, form.format(target), form.format(value), verdict]

        ours, peer = self.find("dense"), self.find("dense", "transformers-compiled")
        mfu = ours["flops_per_s"] / self.peak if ours and self.peak else None
        lead = ours["tokens_per_s"] / peer["tokens_per_s"] if ours and peer else None
        rows = [
            row("MFU", mfu, MFU_TARGET, "{:.1%}"),
            row("Lead over compiled transformers", lead, LEAD_TARGET, "{:.2f}x"),
        ]
        if ours and not self.peak:
            rows[0][-1] = "unknown peak"
        return table(["Training on dense rows", "Target", "Measured", "Outcome"], rows)

    def _speeds(self) -> str:
        def row(each: Figures) -> list[str]:
            flops = each.get("flops_per_s")
            ours = self.find(each["work"])
            is_other = ours is not each
            return [
                each["work"],
                each["side"],
                f"{each['tokens_per_s']:,.0f}",
                f"{flops / 1e12:.1f}" if flops else "",
                f"{flops / self.peak:.1%}" if flops and self.peak else "",
                f"{each['peak_memory'] / 2**30:.1f}",
                f"{ours['tokens_per_s'] / each['tokens_per_s']:.2f}x" if ours and is_other else "",
            ]

        works = [each["work"] for each in self.figures]
        ordered = sorted(self.figures, key=lambda each: works.index(each["work"]))
        header = ["Work", "Side", "Tokens/s", "TFLOP/s", "MFU", "Peak GiB", "Polyshard's lead"]
        return table(header, list(map(row, ordered)))

    def _memory(self, figures: Sequence[Figures]) -> str:
        def row(each: Figures) -> list[str]:
            planned, peak = each["planned_memory"], each["peak_memory"]
            error = f"{planned / peak - 1:+.0%}" if peak else "not measured"
            return [each["work"], f"{planned / 2**30:.2f}", f"{peak / 2**30:.2f}", error]

        header = ["Work", "Planned GiB", "Peak GiB", "The planner's error"]
        return table(header, list(map(row, figures)))

    def _decoding(self, figures: Sequence[Figures]) -> str:
        def row(each: Figures) -> list[str]:
            seconds = each["step_seconds"]
            rate = each["step_bytes"] / seconds
            share = f"{rate / bandwidth:.1%}" if bandwidth else ""
            return [each["work"], each["side"], f"{seconds * 1e3:.2f}", f"{rate / 1e9:,.0f}", share]

        bandwidth = self._look_up(BANDWIDTHS)
        header = ["Work", "Side", "ms", "GB/s of weights and cache", "Share of bandwidth"]
        return table(header, list(map(row, figures)))


def details(outcome: Outcome) -> list[str]:
    """Return paragraphs on each failure, the test that did not end, and any telling output."""
    progress = outcome.progress
    parts = []
    is_worth_reading = outcome.verdict != PASSED or outcome.step in _PRINTED
    if outcome.verdict == NOT_RUN or not is_worth_reading:
        return []
    for test, message in progress.failures.items():
        parts += [f"`{test}` failed:", quoted(message, 6000)]
    if progress.running:
        state = "is running" if outcome.verdict == RUNNING else "was running when the step ended"
        parts += [f"`{progress.running}` {state}."]
    # Where pytest came to its end, its output only repeats the failures.
    is_repeat = outcome.verdict == FAILED and progress.failures and not progress.running
    if outcome.output.strip() and not is_repeat:
        parts += ["Its output:", quoted(outcome.output, 20000)]
    return [f"## {outcome.step}: {outcome.verdict}", *parts] if parts else []


def kernels(profile: Sequence[tuple[str, int, float]]) -> str:
    """Return a table of a profile's first 20 kernels, each given as name, calls and time."""
    total = sum(ms for _, _, ms in profile) or 1
    rows = [
        [f"`{name[:100]}`", n, f"{ms:.1f}", f"{ms / total:.1%}"] for name, n, ms in profile[:20]
    ]
    return table(["Kernel", "Calls", "ms", "Share"], rows)
