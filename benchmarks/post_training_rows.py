"""The rows of `table.py` that take whole steps of GRPO and distillation, on the CPU.

The sides must agree on the number of tokens, on a loss or an entropy, and on the gradient's norm.
"""

import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import numpy as np
import tokenizers
import torch
import transformers
from side import Side, take_turns
from work import MEASURED_STEPS, SMOL_135M, SMOL_360M, TOLERANCES, Work, works

OF_OTHER_SAMPLES = 0.25  # the tolerance between two sides that draw different tokens
OF_NORMS = 5e-3  # PyTorch's own norm of an embedding's gradient is off by 1e-3 on a CPU


@dataclass(frozen=True)
class Row:
    """One comparison: a work, its peer's function, and the options that each side is given."""

    work: Work
    peer: str
    ours: dict = field(default_factory=dict)
    theirs: dict = field(default_factory=dict)
    rounds: int = 2


PROMPTS = 68, 60, 66, 62, 70, 58, 64, 64
GROUPS = Work(SMOL_135M, PROMPTS[:2], new_tokens=64, samples=8)
OFFLINE = Work(SMOL_135M, PROMPTS, new_tokens=64, teacher=SMOL_360M, counts_memory=True)
FOUR = {"micro_batch_size": 4}  # of sequences, with which TRL is fastest
ROWS = {
    "grpo": Row(GROUPS, "post_training_peers.grpo", {"micro_batch_size": 1}, FOUR),
    "distill": Row(OFFLINE, "post_training_peers.offline", FOUR, FOUR),
    "distill-on-policy": Row(
        replace(OFFLINE, samples=1), "post_training_peers.on_policy", FOUR, FOUR
    ),
}
SMALL = works(on_gpu=False)["llama"].model
SMALL_GROUPS = replace(GROUPS, model=SMALL)
SMALL_OFFLINE = Work(SMALL, PROMPTS, new_tokens=64, teacher=SMALL | {"num_hidden_layers": 8})
for backend in ("paddle", "oneflow"):
    ROWS[f"grpo-{backend}"] = Row(SMALL_GROUPS, "ours.grpo", {"backend": backend})
    ROWS[f"distill-{backend}"] = Row(SMALL_OFFLINE, "ours.distill", {"backend": backend})


def save_model(fields, folder):
    """Save a LLaMA with random weights and no end token, and return its number of parameters."""
    config = transformers.LlamaConfig(**fields, eos_token_id=None)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    return model.num_parameters()


def save_tokenizer(size, folder):
    """Save a tokenizer whose words are their own ids, as `text_of` writes them.

    TRL needs an end token, so there is one beyond the model's vocabulary, where it is never drawn.
    """
    words = {"<pad>": 0} | {str(i): i for i in range(1, size)} | {"<end>": size}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<pad>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<end>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special).save_pretrained(folder)


def check(ours, theirs, tokens, tolerance):
    """Check both sides' outcomes, of which each has one for every step."""
    (counts, peer_counts), figures, norms = np.transpose([ours, theirs], (2, 0, 1))
    assert {*counts, *peer_counts} == {tokens}, f"not {tokens} tokens: {counts}, {peer_counts}"
    np.testing.assert_allclose(*figures, tolerance, err_msg="the two did different work")
    means = norms.mean(1)  # since one step's norm moves by a tenth with its samples
    np.testing.assert_allclose(*means, max(tolerance, OF_NORMS), err_msg="their gradients differ")


def measure(row, rounds, precision):
    """Run one row, check that its sides agree, and return its cells of the table."""
    with tempfile.TemporaryDirectory() as folder:
        work = replace(row.work, folder=folder, precision=precision)
        torch.manual_seed(0)
        save_tokenizer(work.model["vocab_size"], folder)
        state = 3 * 4 * save_model(work.model, folder)  # bytes of weights and both moments
        if work.teacher:
            size = 4 if precision == "fp32" else 2
            state += size * save_model(work.teacher, work.teacher_folder)
        maker = "ours.distill" if work.teacher else "ours.grpo"
        setups = [(row.peer, row.theirs), (maker, row.ours)]
        if work.counts_memory:
            setups.append((maker, row.ours | {"recompute": True}))
        warmup = MEASURED_STEPS if work.counts_memory else 1
        with ExitStack() as stack:
            sides = [stack.enter_context(Side(1, work, name, **given)) for name, given in setups]
            steps = take_turns(sides, range(1, warmup + rounds + 1))
    outcomes, seconds, _, peaks = zip(*steps, strict=True)

    tokens = len(work.lengths) * (work.samples or 1) * work.new_tokens
    draw_alike = not work.samples or row.peer.startswith("ours")
    for ours in outcomes[1:]:
        check(ours, outcomes[0], tokens, TOLERANCES[precision] if draw_alike else OF_OTHER_SAMPLES)

    # Each side's fastest step counts, since the peer's heap still grows in one of these few.
    peer_rate, rate, *recomputed_rate = (tokens / min(each[1:]) for each in seconds)
    ratios = np.divide(seconds[0], seconds[1])[1:]
    spread, note = f"{ratios.min():.2f} to {ratios.max():.2f}", ""
    if work.counts_memory:
        theirs, ours, recomputed = ((each[warmup - 1] - state) / 2**20 for each in peaks)
        note = (
            f"{ours:,.0f} of {theirs:,.0f} MiB, or {ours / theirs:.2f}; recomputed, "
            f"{recomputed_rate[0] / peer_rate:.2f}x in {recomputed / theirs:.2f}"
        )
    return f"{rate:,.1f}", f"{peer_rate:,.1f}", f"{rate / peer_rate:.2f}x", spread, note
