"""The sharding policy of each architecture, which maps the end of a dotted path to a rule.

    embedding, head     by vocabulary; the head's logits are gathered
    column UNIT ...     the outputs, with one unit for each fused part
    row UNIT            the inputs
    norm UNIT           an RMSNorm over all of a column layer's outputs
    inside, outside     whether a whole parameter beside a column layer acts on its output
    count UNIT          an attribute that becomes this rank's share of its value
    group               an attribute that becomes this rank's query heads for each KV head
    config              a config that is to give this rank's num_attention_heads

A unit is `heads`, `kv_heads` or `features`.
"""

_LLAMA = {
    "embed_tokens": "embedding",
    "lm_head": "head",
    "self_attn.q_proj": "column heads",
    "self_attn.[kv]_proj": "column kv_heads",
    "self_attn.o_proj": "row heads",
    "self_attn.num_key_value_groups": "group",
    "mlp.gate_proj": "column features",
    "mlp.up_proj": "column features",
    "mlp.down_proj": "row features",
}
_LIKE_LLAMA = "llama qwen2 mistral ministral gemma2 smollm3 granite ernie4_5"

# The Llama-like families, which `patch` also takes.
DECODERS = dict.fromkeys(_LIKE_LLAMA.split(), _LLAMA) | {
    "qwen3": _LLAMA | {"self_attn.[qk]_norm": "inside"},
    "gemma3_text": _LLAMA | {"self_attn.[qk]_norm": "inside"},
    "olmo2": _LLAMA | {"self_attn.q_norm": "norm heads", "self_attn.k_norm": "norm kv_heads"},
    "phi3": _LLAMA
    | {
        "self_attn.qkv_proj": "column heads kv_heads kv_heads",
        "self_attn.num_key_value_heads": "count kv_heads",
        "self_attn.config": "config",
        "mlp.gate_up_proj": "column features features",
    },
}
POLICIES = DECODERS | {
    "gpt2": {
        "wte": "embedding",
        "lm_head": "head",
        "attn.c_attn": "column heads heads heads",
        "crossattention.q_attn": "column heads",
        "crossattention.c_attn": "column heads heads",
        "*att*n.c_proj": "row heads",
        "*att*n.num_heads": "count heads",
        "*att*n.split_size": "count heads",
        "mlp.c_fc": "column features",
        "mlp.c_proj": "row features",
    },
}
