"""Small models and batches that are large enough to take every GPU kernel's route."""

import functools
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np

import polyshard
from polyshard.core.batch.sample import IGNORE, Sample, shift, within_documents
from polyshard.data.row_kinds import Rows
from polyshard.generation.steps import Steps
from polyshard.lora.config import LoraConfig
from polyshard.objectives.preparation import Beginning
from polyshard.training.config import RunConfig
from polyshard.training.other_models import OtherModels
from polyshard.training.run import Run
from polyshard_conformance.ranks import DEVICE
from tests.backends.stand_ins import decoding_as_on_a_gpu
from tests.helpers import as_if_on_a_gpu, merge, shards

ROOT = Path(__file__).parents[2]
WHERE = f"--device={DEVICE}"
TRAIN = "train", ROOT / "examples/tiny-llama.toml", f"data.path={ROOT / 'LICENSE'}", WHERE
SETTINGS = "train.steps=6", "train.batch_size=4", "data.seq_len=64", "train.precision=bf16"

SIZES = {"vocab_size": 101, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
HALVES = SIZES | {"d_ff": 96, "d_kv": 16}
DECODER = SIZES | {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 16}
DECODER |= {"initializer_range": 0.1}
# Scores and logits are as large as their caps, or leaving a cap out would change little.
CAPS = {"query_pre_attn_scalar": 4, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 2.0}
ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 27}
SPECS = {
    "llama": polyshard.LlamaSpec(**DECODER),
    "gemma2": polyshard.Gemma2Spec(**DECODER, sliding_window=40, **CAPS),
    "gemma3": polyshard.Gemma3TextSpec(**DECODER, sliding_window=40, sliding_window_pattern=2),
    "olmo2": polyshard.Olmo2Spec(**DECODER),
    "phi3": polyshard.Phi3Spec(**DECODER, partial_rotary_factor=0.5, sliding_window=40),
    "ernie4_5": polyshard.Ernie4_5Spec(**DECODER),
    "mixtral": polyshard.MixtralSpec(**DECODER, num_local_experts=7),
    "deepseek": polyshard.DeepseekV3Spec(
        **SIZES | {"initializer_range": 0.1, "intermediate_size": 96, "first_k_dense_replace": 1},
        q_lora_rank=24,
        kv_lora_rank=16,
        qk_nope_head_dim=16,
        qk_rope_head_dim=8,
        n_routed_experts=8,
        n_group=2,
        topk_group=1,
        num_experts_per_tok=2,
        v_head_dim=16,
        moe_intermediate_size=27,
    ),
    "qwen3_5": polyshard.Qwen3_5TextSpec(
        **DECODER,
        rms_norm_eps=1e-3,  # or the norm of a head's output magnifies rounding where q k is near 0
        full_attention_interval=2,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=32,
        linear_value_head_dim=48,
    ),
    "nemotron_h": polyshard.NemotronHSpec(
        **DECODER | {"num_hidden_layers": 3},
        hybrid_override_pattern="M*-",
        mamba_num_heads=4,
        mamba_head_dim=48,
        n_groups=2,
        ssm_state_size=32,
    ),
    "gemma4": polyshard.Gemma4TextSpec(
        **DECODER | {"num_hidden_layers": 3},
        layer_types=["sliding_attention", "full_attention", "full_attention"],
        sliding_window=40,
        rms_norm_eps=0.5,  # nothing else scales its scores, and large ones magnify rounding
        global_head_dim=32,
        num_kv_shared_layers=1,
        hidden_size_per_layer_input=8,
        vocab_size_per_layer_input=101,
    ),
    "gpt_oss": polyshard.GptOssSpec(**DECODER, num_local_experts=7, sliding_window=40),
    "glm4_moe": polyshard.Glm4MoeSpec(**DECODER, **ROUTED, use_qk_norm=True),
    "ministral3": polyshard.Ministral3Spec(**DECODER),
    "muse_glimmer": polyshard.MuseGlimmerTextSpec(**DECODER, sliding_window=40),
    "gpt2": polyshard.GPT2Spec(**SIZES, initializer_range=0.1),
    "t5": polyshard.T5Spec(**HALVES, feed_forward_proj="gated-gelu", tie_word_embeddings=False),
    "seq2seq": polyshard.Seq2SeqSpec(**HALVES, dropout_rate=0.0),
    "perceiver": polyshard.Seq2SeqSpec(**HALVES, encoder_type="perceiver", hidden_steps=8),
}
RECURRENT = ["qwen3_5", "nemotron_h"]
# The head's matmuls are misaligned at GPT-2's size of vocabulary.
ALL_SPECS = SPECS | {"odd-vocabulary": polyshard.LlamaSpec(**DECODER | {"vocab_size": 50257})}
ROWS = [np.random.default_rng(n).integers(0, 101, n) for n in (150, 33, 70, 7)]
TUNINGS = {  # options of `train`
    "lora": {"lora": {"r": 5, "dropout": 0.1}},
    "qlora": {"lora": {"r": 5, "dropout": 0.1, "quantize": "nf4"}},
    "dpo": {"objective": "dpo", "lr": 3e-4},  # at 1e-3 it overshoots, which magnifies rounding
    "orpo": {"objective": "dpo", "loss_type": "orpo", "lr": 3e-4},
    "muon": {"optimizer": "muon"},
    "reward": {"objective": "reward", "center_rewards_coefficient": 0.01, "lr": 3e-4},
    "classify": {"objective": "classify", "lr": 3e-4},
    "all-three": {"lora": {"r": 5}, "objective": "dpo", "optimizer": "muon"},
}


def cpu_mesh():
    return polyshard.init("torch", device="cpu")


@contextmanager
def on_the_device(kernels="auto"):
    """A mesh on the GPU, or at toy size one that takes an H100's routes on the CPU.

    An ordinary mesh on the CPU would only be compared with itself. The fused kernels run there
    without being compiled, graphs are simulated, and attention is left to the two kernels that
    need no CUDA.
    """
    import torch

    if DEVICE != "cpu":
        yield polyshard.init("torch", device=DEVICE, kernels=kernels)
        return
    mesh = as_if_on_a_gpu("torch", (9, 0), kernels=kernels)
    mesh.attend.kernels = {name: mesh.attend.kernels[name] for name in ("sdpa", "blockwise")}
    with torch.compiler.set_stance("force_eager"), decoding_as_on_a_gpu():
        yield mesh


@contextmanager
def counted_steps(captures=True):
    """Count the decoding steps that are "replayed" and "plain", until a capture is "refused"."""
    counts = Counter()

    def replay(steps, *arguments, real=Steps._replay):
        outputs = real(steps, *arguments) if captures else None
        counts.update(["replayed" if outputs else "plain"])
        if steps.refusal:
            counts.update(["refused"])
        return outputs

    with mock.patch.object(Steps, "_replay", replay):
        yield counts


def never_waiting(mesh, function):
    """Return `function`, which now fails if it makes the host wait for the device."""
    import torch

    watch = torch.cuda.set_sync_debug_mode if DEVICE != "cpu" else lambda mode: None
    waits = AssertionError("it waits")

    def call(*arguments):
        watch("error")
        try:
            with mock.patch.object(mesh.backend, "numpy", side_effect=waits):  # at toy size too
                function(*arguments)
        finally:
            watch("default")

    return call


def built(mesh, name, lora=None):
    """A model whose adapter and 4-bit base, if it has them, are made from weights in fp32."""
    model = polyshard.build(SPECS[name], mesh)
    if lora:
        exact = polyshard.add_lora(polyshard.build(SPECS[name], cpu_mesh()), **lora)
        polyshard.add_lora(model, **lora)
        polyshard.load_state_dict(model, polyshard.gather_state_dict(exact))
    return model


def sampled(mesh, name, options, precision="fp32", lora=None):
    """Samples of 20 tokens for each of the rows, whose longer ones are prefilled in chunks."""
    model = built(replace(mesh, precision=precision), name, lora)
    limits = {"max_new_tokens": 20, "end_tokens": [], "prefill_chunk": 64}
    return polyshard.sample(model, ROWS, seed=0, logprobs=True, **limits | options)


def likelihood_error(name, completions, lora=None):
    """The mean distance of the sampler's log-probabilities from the CPU's in fp32."""
    exact = built(cpu_mesh(), name, lora).eval()
    errors = []
    for x in completions:
        expected = polyshard.log_probs(exact, [[*ROWS[x.row], *x.ids]])[0, -len(x.ids) :]
        errors += (expected.detach() - expected.new(x.logprobs)).abs().tolist()
    return sum(errors) / len(errors)


def samples(name):
    """Ragged rows, and for a decoder also a packed one."""
    made = []
    for i, ids in enumerate(ROWS):
        source = Sample.from_positions(i, ROWS[i - 1], np.arange(len(ROWS[i - 1])), None)
        source = source if hasattr(ALL_SPECS[name], "d_model") else None
        positions = np.arange(len(ids)) % (len(ids) if source else 61)
        made.append(
            Sample.from_positions(
                i, ids, positions, within_documents(shift(ids), positions), source
            )
        )
    return made


def pairs():
    """Each row is an answer to a prompt of 40 tokens, and is preferred to the row before it."""
    made = []
    for i, chosen in enumerate(ROWS):
        both = [np.append(ROWS[0][i : i + 40], answer) for answer in (chosen, ROWS[i - 1])]
        positions = np.concatenate([np.arange(len(ids)) for ids in both])
        targets = np.where(positions < 39, IGNORE, np.concatenate(list(map(shift, both))))
        made.append(Sample.from_positions(i, np.concatenate(both), positions, targets))
    return made


def whole_documents(per_sample):
    """The rows, or each with the one before it reversed, with labels in place of targets."""
    made = []
    for i in range(len(ROWS)):
        documents = [ROWS[i], ROWS[i - 1][::-1]][:per_sample]
        positions = np.concatenate([np.arange(len(ids)) for ids in documents])
        fields = {"targets": np.full(len(positions), IGNORE)}
        fields["document_extras"] = {"labels": np.full(per_sample, i % 3)}
        made.append(Sample.from_positions(i, np.concatenate(documents), positions, **fields))
    return made


def batch_for(trainer, name):
    """Under DPO, this also makes the reference pass."""
    if trainer.objective.rows.per_document:
        return whole_documents(trainer.objective.rows.documents)
    if trainer.objective.rows is not Rows.PAIRS:
        return samples(name)
    trainer.preparation.begin(Beginning(upcoming=[pairs()]))
    return pairs()


def trainer_of(mesh, name, parallel=None, lora=None, **train):
    train = {"lr": 1e-3, "eps": 1e-5, "micro_batch_size": 2, "precision": "fp32"} | train
    train |= {"balance_loss": 0.1} if name in ("mixtral", "deepseek") else {}
    train |= {"balance_bias_rate": 0.01} if name == "deepseek" and not lora else {}
    sections = {"out": "-", "model": {}, "data": {"path": "-"}, "parallel": parallel or {}}
    config = RunConfig.parse(sections | {"train": train})
    labels = {"reward": 1, "classify": 3}.get(config.train.objective)
    spec = ALL_SPECS[name].model_copy(update={"num_labels": labels})
    adapter = LoraConfig(**lora).resolve(spec) if lora else None
    others = OtherModels().resolve(config.train.make_objective().other_models)
    return Run(config, spec, None, None, None, None, adapter=adapter, others=others).trainer(mesh)


def train(mesh, name, parallel=None, options=None):
    """Each step's loss and gradient norm, and this rank's weights after them."""
    trainer = trainer_of(mesh, name, parallel, **(options or {}))
    if trainer.objective.rows.per_document:  # a mean of so few losses would overflow fp16 at first
        trainer.scaler.scale = min(trainer.scaler.scale, 1024)
    batch = batch_for(trainer, name)
    metrics = [trainer.take_step(number, batch) for number in (1, 2, 3)]
    return [(m.loss, m.grad_norm) for m in metrics], shards(trainer.masters.weights)


def gradients(trainer, name):
    trainer.forward_backward(1, samples(name))
    return merge([shards(trainer.grads)])


def gradient_errors(mesh, name, precision="bf16"):
    """The relative distance of each gradient from the CPU's in fp32."""
    trainer = trainer_of(mesh, name, precision=precision)
    trainer.scaler.scale = 1.0
    ours = gradients(trainer, name)
    exact = gradients(trainer_of(cpu_mesh(), name), name)
    assert ours.keys() == exact.keys()
    return {key: np.linalg.norm(ours[key] - x) / np.linalg.norm(x) for key, x in exact.items()}


def merged(ranks):
    metrics, weights = zip(*ranks, strict=True)
    return {"metrics": metrics[0]} | merge(weights)


@functools.cache
def on_the_cpu(name, tuning=None):
    return merged([train(cpu_mesh(), name, None, TUNINGS.get(tuning))])
