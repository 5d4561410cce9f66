"""Kill a random rank at a random moment, again and again, and check that the run is unharmed.

Every step is saved, so many kills fall inside a save. After each one the job must end within 30 s
and leave no process. The next job takes over on another backend or layout, and the whole curve
must equal that of a run which was never disturbed.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LAYOUTS = ["--tp=2", "--pp=2", "--dp=2", "--dp=2 parallel.zero=3", "--tp=2 --pp=2"]
SETTINGS = """
    device=cpu model.hidden_size=32 model.intermediate_size=48 model.num_hidden_layers=2
    model.attention_dropout=0.1 data.seq_len=16 train.batch_size=4 train.steps=100000 train.lr=3e-4
"""


def train(out, *arguments):
    config, text = ROOT / "examples/tiny-llama.toml", f"data.path={ROOT / 'README.md'}"
    command = [sys.executable, "-m", "polyshard", "train", config, text, f"out={out}"]
    with (out.parent / "log").open("w") as log:
        return subprocess.Popen([*command, *SETTINGS.split(), *arguments], stdout=log, stderr=log)


def lines(out):
    path = out / "metrics.jsonl"
    whole = path.read_text().rpartition("\n")[0] if path.exists() else ""
    return [json.loads(line) for line in whole.splitlines()]


def kill_one(out, rng, backend):
    layout, before = rng.choice(LAYOUTS), len(lines(out))
    job = train(out, f"--backend={backend}", "train.save_every=1", *layout.split())
    try:
        if is_early := rng.random() < 0.1:  # while the ranks start, or load
            time.sleep(rng.uniform(1, 3))
        deadline = time.monotonic() + 120
        while not (ranks := children(job)) or (not is_early and len(lines(out)) < before + 2):
            assert job.poll() is None, (out.parent / "log").read_text()
            assert time.monotonic() < deadline, "the job makes no progress"
            time.sleep(0.02)
        time.sleep(rng.uniform(0, 0.2))
        ranks = children(job)
        os.kill(int(rng.choice(ranks)), signal.SIGKILL)
        start = time.monotonic()
        assert job.wait(30) == 1
    finally:
        job.kill()
    assert subprocess.run(["ps", "-p", ",".join(ranks)], capture_output=True).returncode == 1
    saving = "inside a save" if any(out.glob("checkpoints/*.partial")) else "outside a save"
    ended = f"ended in {time.monotonic() - start:.1f} s"
    print(f"{backend:<8}{layout:<24}after step {len(lines(out)):<5}{saving:<16}{ended}", flush=True)


def children(job):
    return subprocess.run(
        ["pgrep", "-P", str(job.pid)], capture_output=True, text=True
    ).stdout.split()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--backends", default="torch,paddle,oneflow")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, backends = random.Random(f"{options.seed} {options.backends}"), options.backends.split(",")
    with tempfile.TemporaryDirectory() as folder:
        broken, unbroken = Path(folder, "broken"), Path(folder, "unbroken")
        for kill in range(options.kills):
            kill_one(broken, rng, backends[kill % len(backends)])
        last = len(lines(broken)) + 2
        for out in (broken, unbroken):
            job = train(out, f"--backend={backends[0]}", f"train.stop_after={last}")
            assert job.wait(600) == 0, Path(folder, "log").read_text()
        assert [line["step"] for line in lines(broken)] == list(range(1, last + 1))
        pairs = zip(lines(broken), lines(unbroken), strict=True)
        worst = max(abs(a["loss"] - b["loss"]) for a, b in pairs)
    print(f"{options.kills} kills, {last} steps: at most {worst:.1e} from the unbroken run's loss")
    sys.exit(worst > 1e-4)


if __name__ == "__main__":
    main()
