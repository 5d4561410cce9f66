"""The models and batches that both sides of a benchmark are given."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

LR, BETAS, EPS, DECAY, CLIP = 3e-4, (0.9, 0.95), 1e-8, 0.1, 1.0
LORA_RANK, LORA_ALPHA, DPO_BETA = 16, 32, 0.1
MEASURED_STEPS = 2  # of distillation, for its memory. The second has the optimizer's state
REWARD = f"{__file__}:even_share"
TOLERANCES = {"fp32": 1e-4, "bf16": 2e-2}  # of the relative difference between two sides' losses


@dataclass(frozen=True)
class Work:
    """A model, and the shape of the batches that it trains on or continues."""

    model: dict | str  # a config's fields, by default a LLaMA's, or a hub name
    lengths: tuple  # real tokens in each row
    targets: tuple = ()  # of an encoder-decoder's rows
    new_tokens: int = 0  # to generate, or in each answer of GRPO and distillation
    samples: int = 0  # of each prompt, at temperature 1. With none, answers are greedy or given
    end_tokens: tuple = ()
    counts_memory: bool = False
    folder: str = field(default="", compare=False)  # where the model is saved
    device: str = "cpu"
    precision: str = "fp32"  # training keeps fp32 master weights on both sides
    is_packed: bool = False  # with several documents in each row
    has_lora: bool = False  # on every linear layer but the head
    in_nf4: bool = False  # the matrices under LoRA, which makes it QLoRA
    prompt: int = 0  # for DPO: rows 2i and 2i + 1 are a pair, and begin with this many same tokens
    teacher: dict | None = None  # a config's fields

    @property
    def tokens(self):
        return sum(self.lengths) + sum(self.targets)

    @property
    def teacher_folder(self):
        return f"{self.folder}/teacher"

    def positions(self, step):
        rows, length = len(self.lengths), max(self.lengths)
        if self.is_packed:
            return packed_positions(rows, length, step)
        return np.tile(np.arange(length), (rows, 1))

    def batch(self, step, vocab_size):
        """Return a step's token ids, their mask, and labels as transformers takes them."""
        rng = np.random.default_rng(step)
        ids = rng.integers(2, vocab_size, (len(self.lengths), max(self.lengths)))
        mask = np.arange(ids.shape[1]) < np.array(self.lengths)[:, None]
        if self.prompt:
            ids[1::2, : self.prompt] = ids[::2, : self.prompt]
        if not self.targets:
            is_label = mask & (self.positions(step) >= max(self.prompt, 1))
            return ids, mask, np.where(is_label, ids, -100)
        labels = rng.integers(2, vocab_size, (len(ids), max(self.targets)))
        real = np.arange(labels.shape[1]) < np.array(self.targets)[:, None]
        return ids, mask, np.where(real, labels, -100)

    def request(self, step, vocab_size):
        """Return a step's prompts and its limit of new tokens.

        Step -n has the prompts of step n and stops at the first token, so it is their prefill.
        """
        ids, mask, _ = self.batch(abs(step), vocab_size)
        prompts = [row[real].tolist() for row, real in zip(ids, mask, strict=True)]
        return prompts, 1 if step < 0 else self.new_tokens

    def answered(self, step, vocab_size):
        """Return a step's prompts, each with a given answer of `new_tokens` tokens."""
        prompts, count = self.request(step, vocab_size)
        answers = np.random.default_rng([step, 1]).integers(2, vocab_size, (len(prompts), count))
        return list(zip(prompts, answers.tolist(), strict=True))


class Outcome(NamedTuple):
    """The result of a step of GRPO or distillation."""

    targets: int  # the tokens that had a loss
    figure: float  # distillation's loss, or under GRPO, whose loss is 0, the mean entropy
    grad_norm: float


def text_of(ids):
    """Return the text of some ids, for a tokenizer whose words are their own numbers."""
    return " ".join(map(str, ids))


def even_share(completions, **_):
    """Reward each completion with the share of its words that are even numbers."""
    return [np.mean([int(word) % 2 == 0 for word in text.split()]) for text in completions]


def llama(hidden, mlp, layers, heads, kv_heads, vocab_size):
    return {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab_size,
    }


def qwen3_5(hidden):
    """Return a Qwen3.5 with the proportions and the head widths of the 0.8B, whose size is 1024."""
    heads = {"linear_num_key_heads": hidden // 64, "linear_num_value_heads": hidden // 64}
    sizes = llama(hidden, hidden * 7 // 2, 24, hidden // 128, hidden // 512, 248320)
    return sizes | heads | {"model_type": "qwen3_5_text", "tie_word_embeddings": True}


SMOL_135M = llama(576, 1536, 30, 9, 3, 49152) | {"tie_word_embeddings": True}
SMOL_360M = llama(960, 2560, 32, 15, 5, 49152) | {"tie_word_embeddings": True}
LLAMA_1B = llama(2048, 8192, 16, 32, 8, 128256) | {
    "tie_word_embeddings": True,
    "max_position_embeddings": 131072,
}
LLAMA_8B = llama(4096, 14336, 32, 32, 8, 128256) | {"max_position_embeddings": 8192}
# Four of Qwen3-30B-A3B's 48 layers, with a smaller vocabulary so that the head does not dominate.
QWEN3_MOE = llama(2048, 6144, 4, 32, 4, 32768) | {
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}


def packed_positions(rows, length, seed=0):
    """Return the positions of rows full of documents, whose lengths vary as real ones do."""
    rng, positions = np.random.default_rng(seed), []
    for _ in range(rows):
        sizes = rng.lognormal(np.log(length / 8), 1, length).astype(int) + 2
        sizes = sizes[: np.searchsorted(sizes.cumsum(), length) + 1]
        positions.append(np.concatenate([np.arange(size) for size in sizes])[:length])
    return np.array(positions)


def works(on_gpu):
    """Return the table's works by name, at a size for a GPU or for a CPU."""
    model = llama(2048, 5632, 8, 16, 8, 32768) if on_gpu else llama(512, 1408, 4, 8, 4, 16384)
    length = 2048 if on_gpu else 512
    times = 8 if on_gpu else 1
    width = model["hidden_size"] // model["num_attention_heads"]
    gemma = {"model_type": "gemma3_text", "head_dim": width, "query_pre_attn_scalar": width}
    gemma |= {"sliding_window": length // 4, "sliding_window_pattern": 4}
    experts = {"model_type": "qwen3_moe", "head_dim": width, "num_experts": 32}
    experts |= {"num_experts_per_tok": 4, "moe_intermediate_size": model["intermediate_size"] // 4}
    hybrid = qwen3_5(model["hidden_size"]) | {"num_hidden_layers": model["num_hidden_layers"]}
    return {
        "qwen3_5": Work(hybrid | {"vocab_size": model["vocab_size"]}, (length,) * 4),
        "experts": Work(model | experts | {"num_hidden_layers": 4}, (length,) * 4),
        "llama": Work(model, (length,) * 4),
        "qwen3": Work(model | {"model_type": "qwen3", "head_dim": width}, (length,) * 4),
        "gemma3_text": Work(model | gemma, (length,) * 4),
        "padded": Work(model, tuple(length * n // 16 for n in (16, 9, 5, 2))),
        "narrow": Work(llama(256, 704, 8, 4, 4, 4096), (128,) * 16 * times),
        "wide": Work(llama(1024, 2816, 2, 16, 4, 8192), (1024,) * times),
        "vocabulary": Work(model | {"vocab_size": 49152}, (length,) * 4),
        "lora": Work(model, (length,) * 4, has_lora=True),
        "qlora": Work(model, (length,) * 4, has_lora=True, in_nf4=True),
        "dpo": Work(model, (length,) * 4, prompt=length // 2),
        "t5": Work(
            "google-t5/t5-small",
            (128, 97, 74, 60, 45, 33, 24, 17) * times,
            (64, 41, 50, 27, 30, 16, 12, 9) * times,
        ),
    }
