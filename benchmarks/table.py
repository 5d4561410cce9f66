"""Polyshard against what its users run today. Linux only.

Product and peer each get fresh processes with the same threads, weights and batches. They take
turns step by step, so both meet the same load on the machine, and their losses must agree.
"""

import argparse
import tempfile
import time
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from importlib.util import find_spec

import generation_rows
import llama_cpp_peer
import numpy as np
import paddleformers_peer
import post_training_rows
import torch
import transformers
import tuning_peers
from side import Side, take_turns
from work import TOLERANCES, works

from polyshard.core.backend import DTYPES
from polyshard.core.machine.heap import reuse_memory


@dataclass(frozen=True)
class Row:
    """One comparison: a work, its peer's function, and the options that each side is given."""

    work: str
    peer: str = "torch_peers.train"
    ours: dict = field(default_factory=dict)
    theirs: dict = field(default_factory=dict)
    ranks: int = 1
    warmup: int = 2
    rounds: int = 7
    counts_memory: bool = False


PADDLE, ONEFLOW, MICRO = {"backend": "paddle"}, {"backend": "oneflow"}, {"micro_batch_size": 1}
PP, FOUR = {"pp": 2} | MICRO, {"micro_batch_size": 4}
ZERO_BUBBLE = PP | {"schedule": "zero-bubble"}
SLOW = {"warmup": 1, "rounds": 3}
MEMORY, CHUNKED = SLOW | {"counts_memory": True}, {"chunked": True}
ROWS = {
    "torch": Row("llama"),
    "qwen3": Row("qwen3"),
    "qwen3_5": Row("qwen3_5"),
    "gemma3_text": Row("gemma3_text"),
    "experts": Row("experts", theirs={"experts": "grouped_mm"}, rounds=15),
    "experts-eager": Row("experts", theirs={"experts": "eager"}),
    "narrow": Row("narrow"),
    "wide": Row("wide"),
    "padded": Row("padded"),
    "compile": Row("llama", ours={"compile": True}, theirs={"compile": True}),
    "tp": Row("llama", "torch_peers.tensor_parallel", {"tp": 2}, ranks=2),
    "dp": Row("llama", "torch_peers.data_parallel", {"dp": 2}, ranks=2),
    "pp": Row("llama", "torch_peers.pipeline", PP, MICRO, ranks=2),
    "zero-bubble": Row("llama", "ours.train", ZERO_BUBBLE, PP, ranks=2, rounds=21),
    "zero-bubble-narrow": Row(
        "narrow", "ours.train", ZERO_BUBBLE | FOUR, PP | FOUR, ranks=2, rounds=21
    ),
    "t5": Row("t5"),
    "memory": Row("vocabulary", **MEMORY),
    "lora": Row("lora", "tuning_peers.lora"),
    "lora-compile": Row("lora", "tuning_peers.lora", {"compile": True}, {"compile": True}),
    "lora-chunked": Row("lora", "tuning_peers.lora", theirs=CHUNKED),
    "qlora": Row("qlora", "tuning_peers.qlora"),
    "qlora-compile": Row("qlora", "tuning_peers.qlora", {"compile": True}, {"compile": True}),
    "qlora-paddle": Row("qlora", "ours.train", PADDLE),
    "qlora-oneflow": Row("qlora", "ours.train", ONEFLOW, **SLOW),
    "dpo": Row("dpo", "tuning_peers.dpo"),
    "dpo-chunked": Row("dpo", "tuning_peers.dpo", theirs=CHUNKED),
    "lora-memory": Row("lora", "tuning_peers.lora", **MEMORY),
    "lora-chunked-memory": Row("lora", "tuning_peers.lora", theirs=CHUNKED, **MEMORY),
    "dpo-memory": Row("dpo", "tuning_peers.dpo", **MEMORY),
    "dpo-chunked-memory": Row("dpo", "tuning_peers.dpo", theirs=CHUNKED, **MEMORY),
    "paddle": Row("llama", "paddleformers_peer.train", PADDLE, **SLOW),
    "paddle-defaults": Row("llama", "paddleformers_peer.train", PADDLE, {"tuned": False}, **SLOW),
    "paddle-plain": Row("llama", "plain_peers.paddle", PADDLE, **SLOW),
    "paddle-torch": Row("llama", "ours.train", PADDLE),
    "oneflow": Row("llama", "plain_peers.oneflow", ONEFLOW, **SLOW),
    "oneflow-blas": Row("llama", "plain_peers.oneflow", ONEFLOW, {"tuned": "blas"}, **SLOW),
    "oneflow-defaults": Row("llama", "plain_peers.oneflow", ONEFLOW, {"tuned": False}, **SLOW),
}


def matmul_rate(device, precision):
    """Return the best FLOP/s of any routine that PyTorch has here, over a few shapes."""
    shapes = [(2048, 512, 2816), (1536,) * 3] if device == "cpu" else [(8192,) * 3]
    routines = [torch.nn.functional.linear]
    best = 0
    dtype = getattr(torch, DTYPES[precision])
    if (device, precision) == ("cpu", "fp32") and torch.backends.mkldnn.is_available():
        routines.append(lambda a, b: torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], ""))
    for rows, inner, columns in shapes:
        a, b = (torch.randn(n, inner, dtype=dtype, device=device) for n in (rows, columns))
        for routine in routines * 8:
            start = time.perf_counter()
            routine(a, b)[0, 0].item()
            best = max(best, 2 * rows * inner * columns / (time.perf_counter() - start))
    return best


def measure(row, work, rounds, rate):
    """Run one row, check that its sides agree, and return its cells of the table."""
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(work.model, dict):
            torch.manual_seed(0)
            config = transformers.AutoConfig.for_model(**{"model_type": "llama"} | work.model)
            model = transformers.AutoModelForCausalLM.from_config(config)
            model.save_pretrained(folder)
            state = 3 * 4 * model.num_parameters()  # bytes of weights and both moments
            if work.has_lora:
                adapter = tuning_peers.save_adapter(folder)
                state = state // (3 if work.precision == "fp32" else 6) + 3 * 4 * adapter
            del model
        work = replace(work, folder=folder if isinstance(work.model, dict) else work.model)
        work = replace(work, counts_memory=row.counts_memory)
        with (
            Side(row.ranks, work, "ours.train", **row.ours) as ours,
            Side(row.ranks, work, row.peer, **row.theirs) as theirs,
            Side(row.ranks, replace(work, in_nf4=False), "ours.train", **row.ours)
            if work.in_nf4
            else nullcontext() as unquantised,
        ):
            numbers = range(1, row.warmup + rounds + 1)
            passes = take_turns([ours, theirs], [-n for n in numbers]) if work.prompt else None
            steps = take_turns(list(filter(None, [ours, theirs, unquantised])), numbers)
            if work.counts_memory:
                tensors = [side.tensor_peak(numbers[-1]) / 2**20 for side in (ours, theirs)]
    (results, seconds, flops, peaks), (expected, peer_seconds, _, peer_peaks) = steps[:2]
    if passes:  # each step pays for its own pairs' reference
        seconds, peer_seconds = np.add([seconds, peer_seconds], [each[1] for each in passes])
    tolerance = TOLERANCES[work.precision]
    np.testing.assert_allclose(results, expected, tolerance, err_msg="the two did different work")
    if work.counts_memory:
        a, b = ((each[-1] - state) / 2**20 for each in (peaks, peer_peaks))
        alone = "tensors: {:,.0f} / {:,.0f}".format(*tensors)
        return f"{a:,.0f} MiB", f"{b:,.0f} MiB", f"{a / b:.2f}x", "", alone
    ratios = np.divide(peer_seconds, seconds)[row.warmup :]
    a, b = (np.median(each[row.warmup :]) for each in (seconds, peer_seconds))
    share = f"{flops[-1] / a / rate:.0%} of {rate / 1e9:,.0f} GFLOP/s" if flops[-1] else ""
    if unquantised:
        cost = np.median(np.divide(seconds, steps[2][1])[row.warmup :])
        share += f"; {cost:.2f}x the time of our LoRA"
    spread = f"{ratios.min():.2f} to {ratios.max():.2f}"
    return (
        f"{work.tokens / a:,.1f}",
        f"{work.tokens / b:,.1f}",
        f"{np.median(ratios):.2f}x",
        spread,
        share,
    )


def main():
    rows = ROWS | post_training_rows.ROWS | generation_rows.ROWS
    groups = {"post-training": post_training_rows.ROWS, "generation": generation_rows.ROWS}
    choices = [*rows, *groups]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(choices)}; by default all")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--precision", choices=list(TOLERANCES), default="fp32")
    parser.add_argument("--rounds", type=int, help="by default 7, for most rows")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(choices):
        parser.error(f"there is no row {unknown.pop()!r}; choose from {', '.join(choices)}")
    reuse_memory()  # or page faults would count against the matmul rate
    transformers.logging.disable_progress_bar()
    on_gpu = options.device == "cuda"
    names = [name for given in options.rows or rows for name in groups.get(given, [given])]
    line = "{:<20}{:>12}{:>12}{:>9}{:>16}   {}".format
    print(
        line("row", "tokens/s", "the peer's", "ratio", "range", "of the machine's best"), flush=True
    )
    for name in names:
        row = rows[name]
        backend = row.ours.get("backend", "torch")
        if not find_spec(backend):
            print(f"{name:<20}needs {backend}")
        elif name in generation_rows.ROWS:
            if row.setups is generation_rows.LLAMA_CPP and not llama_cpp_peer.LIBRARY.exists():
                print(f"{name:<20}needs llama.cpp, which make bench builds")
            else:
                cells = generation_rows.measure(row, options.rounds or row.rounds)
                print(line(name, *cells), flush=True)
        elif backend != "torch" and options.precision != "fp32":
            print(f"{name:<20}has a peer in fp32 only")
        elif name in post_training_rows.ROWS:
            cells = post_training_rows.measure(row, options.rounds or row.rounds, options.precision)
            print(line(name, *cells), flush=True)
        elif row.peer.startswith("paddleformers") and not paddleformers_peer.FOLDER.exists():
            print(f"{name:<20}needs PaddleFormers, which make bench installs")
        elif name.startswith("dpo-chunked") and not tuning_peers.LIGER.exists():
            print(f"{name:<20}needs liger-kernel, which make bench installs")
        elif on_gpu and torch.cuda.device_count() < row.ranks:
            print(f"{name:<20}needs {row.ranks} GPUs")
        else:
            where = {"device": options.device, "precision": options.precision}
            work = replace(works(on_gpu)[row.work], **where)
            best = matmul_rate(**where) * (row.ranks if on_gpu else 1)
            print(line(name, *measure(row, work, options.rounds or row.rounds, best)), flush=True)


if __name__ == "__main__":
    main()
