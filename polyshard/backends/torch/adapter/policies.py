"""How each architecture is divided: from the end of a dotted path to a rule.

    embedding, head     by vocabulary; the head's logits are gathered
    column UNIT ...     the outputs, with one unit for each fused part
    row UNIT            the inputs
    inside, outside     whether a whole parameter beside a column layer acts on its output
    count UNIT          an attribute that becomes this rank's share of its value
    group               an attribute that becomes this rank's query heads for each KV head

A unit is `heads`, `kv_heads` or `features`.
"""

POLICIES = {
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
    "llama": {
        "embed_tokens": "embedding",
        "lm_head": "head",
        "self_attn.q_proj": "column heads",
        "self_attn.[kv]_proj": "column kv_heads",
        "self_attn.o_proj": "row heads",
        "self_attn.num_key_value_groups": "group",
        "mlp.gate_proj": "column features",
        "mlp.up_proj": "column features",
        "mlp.down_proj": "row features",
    },
}
