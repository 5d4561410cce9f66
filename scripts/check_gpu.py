"""Check and benchmark the torch backend on this machine's GPUs, and write one report.

It needs no network and no installed package, and ends within 8 minutes. The checks run side by
side, and then the benchmarks one at a time. A step that fails does not stop the others.
"""

import argparse
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NEEDS = "torch transformers pytest hypothesis pydantic ml_dtypes pluggy rich typer jinja2"
# A step may use all the time that is left, less these seconds, which are kept for those after it.
BENCHMARK_SECONDS = {"polyshard": 80, "transformers": 60, "transformers-compiled": 90}
ATTENTION_SECONDS, TOTAL_SECONDS = 20, 465
LOSS_TOLERANCE = 2e-2
# Dense bf16 FLOP/s, from NVIDIA's data sheets. The first name that matches counts.
PEAKS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H100": 989e12, "H200": 989e12, "A100": 312e12}
MACHINE = """
import json, torch, transformers
gpus = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
print(json.dumps([gpus, f"torch {torch.__version__}, transformers {transformers.__version__}"]))
"""


@dataclass(frozen=True)
class Outcome:
    step: str
    verdict: str
    seconds: float
    output: str


def run(step, arguments, limit, device):
    variables = {"POLYSHARD_BACKENDS": "torch", "POLYSHARD_DEVICE": device, "HF_HUB_OFFLINE": "1"}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
    start, command = time.monotonic(), [sys.executable, "-u", *map(str, arguments)]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            verdict = "FAILED" if process.wait(max(limit, 1)) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "TIMED OUT"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        outcome = Outcome(step, verdict, time.monotonic() - start, log.read())
    print(f"{step}: {verdict} after {outcome.seconds:.0f} s", flush=True)
    return outcome


def checks(device, gpus):
    """Each one's arguments, and the device that its tests use."""

    def pytest(*arguments):
        return ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *arguments]

    def of(name, *options):
        return pytest("-m", "gpu", f"tests/gpu/test_{name}.py", *options)

    shared = "cuda:0" if device == "cuda" else device
    steps = {
        "kernels against fp64": (pytest("polyshard_conformance/test_kernels.py"), device),
        "attention against fp64": (of("attention"), device),
        "models against the CPU": (of("models", "-k", "equals_the_cpus"), device),
        "models in bf16": (of("models", "-k", "not equals_the_cpus"), device),
        "layouts on one GPU": (of("layouts"), shared),
        "resuming and generation": (of("commands"), shared),
    }
    if device == "cuda" and len(gpus) > 1:
        fitting = [] if len(gpus) > 3 else ["-k", "two_ranks"]
        steps["layouts over NCCL"] = of("layouts", *fitting), device
    return steps


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def disagreements(figures):
    """The sides whose losses are not Polyshard's, and so did other work."""
    ours = {f["rows"]: f["losses"] for f in figures if f["side"] == "polyshard"}
    return [
        f"{f['side']} has losses {f['losses']} on {f['rows']} rows, and polyshard {ours[f['rows']]}"
        for f in figures
        if f["rows"] in ours
        and not all(
            math.isclose(a, b, rel_tol=LOSS_TOLERANCE)
            for a, b in zip(f["losses"], ours[f["rows"]], strict=True)
        )
    ]


def report(machine, gpus, outcomes, figures):
    peak = next((rate for name, rate in PEAKS.items() if gpus and name in gpus[0]), None)
    ours = {f["rows"]: f for f in figures if f["side"] == "polyshard"}
    speeds = [
        [
            *(f["rows"], f["side"], f"{f['tokens_per_s']:,.0f}", f"{f['flops_per_s'] / 1e12:.1f}"),
            f"{f['flops_per_s'] / peak:.1%}" if peak else "unknown peak",
            f"{f['peak_memory'] / 2**30:.1f}",
            f"{ours[f['rows']]['tokens_per_s'] / f['tokens_per_s']:.2f}x"
            if f["rows"] in ours
            else "",
        ]
        for f in sorted(figures, key=lambda f: f["rows"])
    ]
    header = ["Rows", "Side", "Tokens/s", "TFLOP/s", "MFU", "Peak GiB", "Polyshard's lead"]
    steps = [[each.step, each.verdict, f"{each.seconds:.0f}"] for each in outcomes]
    parts = ["# GPU report", machine, table(["Step", "Outcome", "Seconds"], steps)]
    parts += ["## Training", table(header, speeds)]
    for rows, each in ours.items():
        total = sum(ms for _, _, ms in each["profile"])
        kernels = [
            [f"`{name[:100]}`", calls, f"{ms:.1f}", f"{ms / total:.1%}"]
            for name, calls, ms in each["profile"][:20]
        ]
        parts += [f"## The dearest kernels of a {rows} step"]
        parts += [table(["Kernel", "Calls", "ms", "Share"], kernels)]
    for each in outcomes:
        if each.verdict != "passed" or each.step == "attention kernels' speed":
            parts += [f"## Output of {each.step}", f"````\n{each.output[-20000:].strip()}\n````"]
    return "\n\n".join(parts) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--toy", action="store_true", help="every step, small and on the CPU")
    options = parser.parse_args()
    if missing := [name for name in NEEDS.split() if not find_spec(name)]:
        python = "{}.{}".format(*sys.version_info)
        sys.exit(
            f"{sys.executable} lacks {', '.join(missing)}; install them, or set PYTHON. With no "
            f"network here, run `pip install --target DIR --python-version {python} "
            f"--only-binary :all: {' '.join(missing)}` on a like machine that has one, bring DIR, "
            "and put it on PYTHONPATH"
        )
    patience = 6 if options.toy else 1  # two cores take longer over the same steps
    deadline, device = time.monotonic() + TOTAL_SECONDS * patience, "cpu" if options.toy else "cuda"
    gpus, versions = json.loads(
        subprocess.check_output([sys.executable, "-c", MACHINE], timeout=90)
    )
    if not gpus and not options.toy:
        sys.exit(f"{versions} sees no GPU; to try every step on the CPU, add GPU_OPTIONS=--toy")
    gpus = [] if options.toy else gpus
    options.report.write_text("")  # a path that cannot be written fails now, and not at the end

    def step(name, arguments, kept, on=device):
        return run(name, arguments, deadline - time.monotonic() - kept * patience, on)

    with tempfile.TemporaryDirectory(prefix="polyshard-") as folder:
        small = ["--device=cpu", "--toy"] if options.toy else []

        def training(side):
            return ["benchmarks/gpu_training.py", side, folder, *small]

        first = checks(device, gpus) | {"preparing the benchmark": (training("prepare"), device)}
        kept = sum(BENCHMARK_SECONDS.values()) + ATTENTION_SECONDS
        with ThreadPoolExecutor(2 if options.toy else len(first)) as pool:
            begun = [pool.submit(step, n, a, kept, on) for n, (a, on) in first.items()]
        outcomes = [each.result() for each in begun]
        for side, seconds in BENCHMARK_SECONDS.items():
            kept -= seconds
            outcomes.append(step(f"training with {side}", training(side), kept))
        attention = ["benchmarks/attention_speed.py", f"--device={device}"]
        attention += ["--unit=2"] * options.toy
        outcomes.append(step("attention kernels' speed", attention, 0))
        path = Path(folder, "figures.jsonl")
        figures = list(map(json.loads, path.read_text().splitlines())) if path.exists() else []
    wrong = disagreements(figures)
    verdict = "FAILED" if wrong or not figures else "passed"
    outcomes.append(Outcome("the sides' losses agree", verdict, 0, "\n".join(wrong)))
    machine = f"{', '.join(gpus) or 'A toy run on the CPU'}; {versions}."
    options.report.write_text(report(machine, gpus, outcomes, figures))
    print(f"The report is in {options.report}")
    sys.exit(any(each.verdict != "passed" for each in outcomes))


if __name__ == "__main__":
    main()
