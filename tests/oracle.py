"""What is right, according to transformers and torch in fp64.

They are imported inside the functions, so that ranks can import a test module quickly.
"""

import copy
import functools
import json
import re
from pathlib import Path

import numpy as np

_GPT2 = {"vocab_size": 32, "n_embd": 16, "n_layer": 2, "n_head": 4, "n_positions": 16}
_NO_DROPOUT = {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0}
_LLAMA = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 16,
}
_LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 40,
}
_T5 = {"vocab_size": 32, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 4}
_T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 7}
_T5 |= {"dropout_rate": 0.0, "decoder_start_token_id": 0}

# The "odd" ones divide evenly over no number of ranks, and leave every default.
MODELS = {
    "gpt2": ("gpt2", _GPT2 | _NO_DROPOUT),
    "gpt2-odd": (
        "gpt2",
        _GPT2
        | _NO_DROPOUT
        | {"vocab_size": 37, "n_embd": 20, "n_head": 5, "n_inner": 27, "n_layer": 3}
        | {"activation_function": "gelu", "scale_attn_by_inverse_layer_idx": True}
        | {"tie_word_embeddings": False, "layer_norm_epsilon": 1e-3},
    ),
    "gpt2-deep": ("gpt2", _GPT2 | _NO_DROPOUT | {"n_layer": 5}),
    "gpt2-dropout": ("gpt2", _GPT2 | dict.fromkeys(_NO_DROPOUT, 0.5)),
    "llama": ("llama", _LLAMA),
    "llama-odd": (
        "llama",
        _LLAMA
        | {"vocab_size": 37, "intermediate_size": 27, "num_hidden_layers": 3, "hidden_size": 18}
        | {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 8, "pad_token_id": 3}
        | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
        | {"rope_parameters": _LLAMA3, "max_position_embeddings": 320, "rms_norm_eps": 1e-3},
    ),
    "llama-one-kv": (
        "llama",
        _LLAMA
        | {"num_key_value_heads": 1, "attention_bias": True, "hidden_act": "relu"}
        | {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 100.0}},
    ),
    "llama-dropout": ("llama", _LLAMA | {"attention_dropout": 0.5}),
    "gpt2-cross": (
        "gpt2",
        _GPT2
        | _NO_DROPOUT
        | {"add_cross_attention": True, "scale_attn_by_inverse_layer_idx": True},
    ),
    "t5": ("t5", _T5),
    "t5-odd": (
        "t5",
        _T5
        | {"vocab_size": 37, "num_heads": 5, "d_kv": 6, "d_ff": 27, "num_decoder_layers": 3}
        | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    ),
}


def _family(kind, heads, kv_heads, **fields):
    sizes = {"vocab_size": 37, "intermediate_size": 27, "num_hidden_layers": 3, "pad_token_id": 3}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    sizes |= {"hidden_size": 6 * heads, "max_position_embeddings": 48, "rms_norm_eps": 1e-3}
    return kind, sizes | fields


def _rope(kind, **values):
    return {"rope_type": kind, "rope_theta": 50.0, **values}


_SLIDES, _FULL, _ORIGINAL = (
    "sliding_attention",
    "full_attention",
    "original_max_position_embeddings",
)
_YARN = _rope("yarn", factor=4.0, beta_fast=2.0, beta_slow=0.25, **{_ORIGINAL: 12})
_LONGROPE = _rope("longrope", short_factor=[1.1, 1.5, 2], long_factor=[2.0, 5, 9], **{_ORIGINAL: 6})

_DELTA = {"linear_num_key_heads": 3, "linear_num_value_heads": 6, "linear_key_head_dim": 5}
_DELTA |= {"linear_value_head_dim": 7, "linear_conv_kernel_dim": 3, "head_dim": 8}
_DELTA |= {"full_attention_interval": 2, "partial_rotary_factor": 0.5}
_SHARED = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 7}
_SHARED |= {"shared_expert_intermediate_size": 9}
_GEMMA4 = {"head_dim": 8, "global_head_dim": 10, "sliding_window": 3}
_GEMMA4 |= {"final_logit_softcapping": 3.0}
_GEMMA4["rope_parameters"] = {
    _SLIDES: _rope("default", rope_theta=9.0),
    _FULL: _rope("proportional", partial_rotary_factor=0.5),
}

# Windows and longrope's original length are shorter than the samples, and longer than some.
FAMILIES = {
    "qwen2": _family(
        "qwen2", 3, 1, use_sliding_window=True, sliding_window=3, max_window_layers=1,
        rope_parameters=_YARN, tie_word_embeddings=True,
    ),
    "qwen3": _family(
        "qwen3", 6, 3, head_dim=8, attention_bias=True, use_sliding_window=True, sliding_window=4,
        layer_types=[_SLIDES, _FULL, _SLIDES], hidden_act="gelu",
        rope_parameters=_YARN | {"truncate": False, "mscale": 0.7, "mscale_all_dim": 1.3},
    ),
    "mistral": _family("mistral", 5, 1, head_dim=4, sliding_window=2),
    "ministral3": _family(
        "ministral3", 4, 2, head_dim=6, sliding_window=7, num_hidden_layers=2,
        rope_parameters=_YARN | {"factor": 16.0, _ORIGINAL: 3, "llama_4_scaling_beta": 0.4}
        | {"mscale": 1.0, "mscale_all_dim": 1.0},
    ),
    "muse_glimmer_text": _family(
        "muse_glimmer_text", 3, 1, head_dim=8, sliding_window=3, layer_rope_theta=[0, 50.0, 50.0],
        post_norm_eps=0.02, qk_scale_factor=1.3, output_multiplier=0.7, final_logit_softcapping=2.5,
        rope_parameters=_rope("default"),
    ),
    "ministral": _family(
        "ministral", 4, 2, head_dim=6, sliding_window=2, layer_types=[_FULL, _SLIDES, _FULL]
    ),
    "gemma2": _family(
        "gemma2", 3, 3, head_dim=10, sliding_window=4, query_pre_attn_scalar=7,
        attn_logit_softcapping=1.5, final_logit_softcapping=2.5, attention_bias=True,
    ),
    "gemma3_text": _family(
        "gemma3_text", 3, 1, head_dim=8, sliding_window=3, sliding_window_pattern=2,
        query_pre_attn_scalar=40, final_logit_softcapping=3.0, hidden_activation="silu",
        rope_parameters={_FULL: _rope("linear", factor=3.0), _SLIDES: _YARN | {"rope_theta": 9.0}},
    ),
    "phi3": _family(
        "phi3", 3, 1, hidden_size=30, sliding_window=5, **{_ORIGINAL: 6},
        rope_parameters=_LONGROPE | {"partial_rotary_factor": 0.6},
    ),
    "olmo2": _family("olmo2", 6, 3, attention_bias=True, rope_parameters=_rope("default")),
    "olmo2-one-kv": _family("olmo2", 3, 1, tie_word_embeddings=True, rope_parameters=_LONGROPE),
    "smollm3": _family(
        "smollm3", 3, 3, no_rope_layers=[0, 1, 0], use_sliding_window=True, sliding_window=3,
        mlp_bias=True,
    ),
    "granite": _family(
        "granite", 3, 1, embedding_multiplier=3.3, attention_multiplier=0.21, logits_scaling=1.7,
        residual_multiplier=0.6, attention_bias=True, tie_word_embeddings=True,
    ),
    "ernie4_5": _family(
        "ernie4_5", 4, 2, head_dim=10, use_bias=True, rope_parameters=_rope("linear", factor=2.0)
    ),
    "qwen3_5_text": _family(
        "qwen3_5_text", 4, 2, **_DELTA, attention_bias=True, tie_word_embeddings=True
    ),
    "gemma4_text": _family(
        "gemma4_text", 4, 1, **_GEMMA4, num_hidden_layers=4, layer_types=[_SLIDES, _FULL] * 2,
        hidden_size_per_layer_input=7, vocab_size_per_layer_input=37, num_kv_shared_layers=2,
        use_double_wide_mlp=True, attention_bias=True,
        rms_norm_eps=0.3,  # at 1e-3, its many norms take transformers' own fp32 1e-5 from fp64
    ),
}  # fmt: skip
MIXTURES = {
    "mixtral": _family("mixtral", 3, 1, num_local_experts=7, sliding_window=4),
    "qwen3_moe": _family(
        "qwen3_moe", 4, 2, head_dim=8, num_experts=5, num_experts_per_tok=3, mlp_only_layers=[1],
        moe_intermediate_size=7, use_sliding_window=True, sliding_window=3, hidden_act="gelu",
    ),
    "granitemoe": _family(
        "granitemoe", 3, 3, num_local_experts=7, num_experts_per_tok=1, intermediate_size=11,
        embedding_multiplier=3.3, attention_multiplier=0.21, logits_scaling=1.7,
        residual_multiplier=0.6, attention_bias=True, tie_word_embeddings=True,
    ),
    "ernie4_5_moe": _family(
        "ernie4_5_moe", 4, 2, moe_num_experts=7, moe_k=2, moe_intermediate_size=5, use_bias=True,
        moe_norm_min=0.5,
    ),
    "deepseek_v3": _family(
        "deepseek_v3", 3, 3, n_routed_experts=9, n_group=3, topk_group=2, num_experts_per_tok=3,
        moe_intermediate_size=5, first_k_dense_replace=1, attention_bias=True, q_lora_rank=7,
        kv_lora_rank=9, qk_nope_head_dim=5, qk_rope_head_dim=4, v_head_dim=7,
        rope_parameters=_YARN | {"mscale": 0.7, "mscale_all_dim": 1.3},
    ),
    "glm4_moe": _family(
        "glm4_moe", 4, 2, n_routed_experts=5, num_experts_per_tok=2, moe_intermediate_size=7,
        head_dim=8, use_qk_norm=True, attention_bias=True, routed_scaling_factor=1.5,
        num_hidden_layers=2,
    ),
    "glm4_moe_lite": _family(
        "glm4_moe_lite", 3, 3, n_routed_experts=5, num_experts_per_tok=2, moe_intermediate_size=7,
        q_lora_rank=7, kv_lora_rank=5, qk_nope_head_dim=3, qk_rope_head_dim=4, v_head_dim=7,
        mlp_layer_types=["sparse", "dense"], num_hidden_layers=2,
    ),
    "deepseek-lite": _family(
        "deepseek_v3", 4, 4, n_routed_experts=6, n_group=1, topk_group=1, num_experts_per_tok=2,
        moe_intermediate_size=5, first_k_dense_replace=0, n_shared_experts=2, q_lora_rank=None,
        kv_lora_rank=5, qk_nope_head_dim=3, qk_rope_head_dim=2, v_head_dim=9, hidden_size=19,
        rope_interleave=False, norm_topk_prob=False, num_hidden_layers=2,
    ),
    "gpt_oss": _family(
        "gpt_oss", 6, 3, head_dim=8, hidden_size=19, intermediate_size=11, num_hidden_layers=2,
        num_local_experts=5, num_experts_per_tok=2, sliding_window=3, swiglu_limit=0.7,
        swiglu_alpha=1.3, rope_parameters=_YARN | {"truncate": False},
    ),
    "qwen3_5_moe_text": _family(
        "qwen3_5_moe_text", 4, 1, **_DELTA | _SHARED | {"linear_num_key_heads": 1},
        num_hidden_layers=2,
    ),
    "qwen3_next": _family(
        "qwen3_next", 4, 2, **_DELTA | _SHARED | {"linear_conv_kernel_dim": 4},
        mlp_only_layers=[1], norm_topk_prob=False,
        layer_types=[_FULL, "linear_attention", "linear_attention"],
    ),
    "gemma4-moe": _family(
        "gemma4_text", 6, 3, **_GEMMA4, num_hidden_layers=2, hidden_size_per_layer_input=0,
        attention_k_eq_v=True, num_global_key_value_heads=1, enable_moe_block=True, num_experts=5,
        top_k_experts=2, moe_intermediate_size=7,
    ),
    # transformers floors each time step at time_step_min, and NVIDIA does not.
    "nemotron_h": _family(
        "nemotron_h", 4, 2, hybrid_override_pattern="M*E-", num_hidden_layers=4, head_dim=6,
        mamba_num_heads=6, mamba_head_dim=5, n_groups=3, ssm_state_size=7, conv_kernel=3,
        use_bias=True, mlp_bias=True, time_step_min=1e-12, layer_norm_epsilon=1e-3,
        n_routed_experts=6, n_group=3, topk_group=2, routed_scaling_factor=1.5, moe_latent_size=11,
        moe_intermediate_size=7, moe_shared_expert_intermediate_size=9,
    ),
}  # fmt: skip
del MIXTURES["nemotron_h"][1]["rms_norm_eps"]
del MIXTURES["qwen3_5_moe_text"][1]["intermediate_size"]
MODELS |= FAMILIES | MIXTURES
# These multiply by 1 + weight.
_ZERO_CENTRED = "(MuseGlimmerTextCentered|Gemma2|Gemma3|Qwen3_5|Qwen3_5Moe|Qwen3Next)RMSNorm"


def make(name, **sizes):
    """With random biases and norm weights: their usual 0 and 1 hide mistakes."""
    import torch
    import transformers

    kind, fields = copy.deepcopy(MODELS[name])  # transformers writes into its RoPE parameters
    config = transformers.AutoConfig.for_model(
        kind, **{"bos_token_id": 0, "eos_token_id": 1} | fields | sizes
    )
    model = auto_class(config).from_config(config)
    if kind == "t5" and not config.scale_decoder_outputs:  # transformers 5 ties every new one
        model.lm_head.weight = torch.nn.Parameter(model.shared.weight.detach().clone())
    return randomised(model)


def randomised(model):
    import torch

    generator = torch.Generator().manual_seed(0)
    for key, parameter in model.named_parameters():
        parameter.data.normal_(_mean_of(model, key, parameter), 0.2, generator=generator)
    for buffer in selection_biases(model).values():
        buffer.data.normal_(0, 0.1, generator=generator)
    for buffer in layer_scalars(model).values():
        buffer.data.normal_(0.8, 0.1, generator=generator)
    return model


def _mean_of(model, key, parameter):
    """A norm multiplies by about 1. Decays are weak, or transformers' own sums lose digits."""
    if key.endswith("A_log"):
        return -1.5
    if key.endswith(("router.scale", "per_expert_scale")):
        return 1.0
    if parameter.ndim > 1 or not key.endswith("weight"):
        return 0.0
    owner = type(model.get_submodule(key.rpartition(".")[0])).__name__
    if owner.startswith("Gemma4") and key.endswith("k_norm.weight"):  # nothing else scales scores
        return 0.4
    return 0.0 if re.fullmatch(_ZERO_CENTRED, owner) else 1.0


def selection_biases(model):
    return {key: x for key, x in model.state_dict().items() if key.endswith("correction_bias")}


def layer_scalars(model):
    return {key: x for key, x in model.state_dict().items() if key.endswith("layer_scalar")}


def our_name(name):
    name = re.sub(r"(experts\.\w+_proj)_bias$", r"\1.bias", name)
    return re.sub(r"(experts\.\w+_proj)$", r"\1.weight", name)


def load(source, dtype="float64", **given):
    import transformers

    if (adapter := Path(source, "adapter_config.json")).exists():
        import peft

        name = json.loads(adapter.read_text())["base_model_name_or_path"]
        base = load(Path(source, name).resolve() if Path(source, name).exists() else name, dtype)
        options = {"is_trainable": True, "autocast_adapter_dtype": False}
        return peft.PeftModel.from_pretrained(base, source, **options).eval()
    config = transformers.AutoConfig.from_pretrained(source)
    # Only eager attention has every family's features: SDPA leaves out a cap on the scores.
    kernel = "eager" if config.model_type in FAMILIES else None
    has_experts = any(config.model_type == kind for kind, _ in MIXTURES.values())
    options = given | {"experts_implementation": "eager"} if has_experts else given
    model = auto_class(config).from_pretrained(
        source, dtype=dtype, attn_implementation=kernel, **options
    )
    return model.double() if options and dtype == "float64" else model  # its routers too


@functools.cache
def _muse_glimmer():
    """transformers has this head only beside a vision tower. This is a model without one."""
    import torch
    import transformers
    from transformers.modeling_outputs import CausalLMOutputWithPast

    class MuseGlimmerForCausalLM(
        transformers.MuseGlimmerPreTrainedModel, transformers.GenerationMixin
    ):
        config_class = transformers.MuseGlimmerTextConfig
        from_config = classmethod(lambda cls, config: cls._from_config(config))

        def __init__(self, config):
            super().__init__(config)
            self.model = transformers.MuseGlimmerTextModel(config)
            self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)
            self.post_init()

        def forward(self, input_ids=None, attention_mask=None, labels=None, **inputs):
            config, body = self.config, self.model(input_ids, attention_mask, **inputs)
            logits = self.lm_head(body.last_hidden_state) * config.output_multiplier
            cap = config.final_logit_softcapping
            logits = torch.tanh(logits / cap) * cap
            loss = None if labels is None else self.loss_function(logits, labels, config.vocab_size)
            return CausalLMOutputWithPast(loss, logits, body.past_key_values, body.hidden_states)

    return MuseGlimmerForCausalLM


def auto_class(config):
    from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

    if config.model_type == "muse_glimmer_text":
        return _muse_glimmer()
    return AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM


def call(model, **inputs):
    import torch

    return model(**{key: torch.tensor(value) for key, value in inputs.items()})


def greedy(model, prompts, count):
    """The new ids of each prompt, generated alone."""
    import torch

    options = {"max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
    options["use_cache"] = False  # its cache is too short for a decoder deeper than its encoder
    rows = [torch.tensor([prompt]) for prompt in prompts]
    whole = [model.generate(ids, attention_mask=torch.ones_like(ids), **options) for ids in rows]
    starts = [1 if model.config.is_encoder_decoder else len(prompt) for prompt in prompts]
    return [ids[0, start:].tolist() for ids, start in zip(whole, starts, strict=True)]


def gradients(model):
    return {
        our_name(name): p.grad.numpy().copy()
        for name, p in model.named_parameters()
        if p.grad is not None
    }


def train(source, steps, config, frozen=None):
    """Each step's loss and gradient norm, the first step's gradients, and the last weights."""
    import torch

    model = load(source)
    for name, p in model.named_parameters():
        p.requires_grad_(not (frozen and re.search(frozen, name)))
    decays = {p: p.ndim > 1 and not name.endswith("bias") for name, p in model.named_parameters()}
    groups = [
        {"params": [p for p in decays if decays[p]]},
        {"params": [p for p in decays if not decays[p]], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, config.lr, config.betas, config.eps, config.weight_decay)
    result = {"losses": [], "norms": []}
    for rows in steps:
        logits = torch.cat([call(model, input_ids=ids[None]).logits[0, :-1] for ids, _ in rows])
        targets = torch.tensor(np.concatenate([labels[1:] for _, labels in rows]))
        smoothing = config.label_smoothing
        loss = torch.nn.functional.cross_entropy(logits, targets, label_smoothing=smoothing)
        loss.backward()
        result.setdefault("gradients", gradients(model))
        result["losses"].append(loss.item())
        result["norms"].append(
            torch.nn.utils.clip_grad_norm_(model.parameters(), config.clip_norm).item()
        )
        optimizer.step()
        optimizer.zero_grad()
    weights = dict(model.named_parameters()) | selection_biases(model) | layer_scalars(model)
    return result | {"weights": {our_name(name): p.detach().numpy() for name, p in weights.items()}}
