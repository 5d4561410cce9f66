"""Encoder-decoders in fp64, from weights by name. Masks are [batch, queries, keys], 1 to see."""

import numpy as np

from polyshard.core.shapes.backend import shape_mesh
from polyshard.models.build import build_empty


def random_weights(spec):
    rng, weights = np.random.default_rng(0), {}
    for piece in (piece for p in build_empty(spec, shape_mesh()).declared() for piece in p.pieces):
        is_norm = len(piece.shape) == 1 and piece.name.endswith("weight")
        weights[piece.name] = rng.normal(is_norm, 0.2, piece.shape).astype(np.float32)
    return weights


def logits(spec, w, ids, decoder_ids, seen, decoder_seen, crossed):
    import torch

    if spec.encoder_type == "perceiver":
        memory = _perceiver(torch, spec, w, _embed(torch, spec, w, "encoder", ids), seen)
        crossed = np.ones([*decoder_ids.shape, spec.hidden_steps])
    elif (spec.encoder_type or spec.model_type) == "t5":
        memory = _t5(torch, spec, w, "encoder", _lookup(spec, w, ids), attention_mask=seen[:, 0])
    else:
        x = _embed(torch, spec, w, "encoder", ids)
        seen = np.tril(seen) if spec.encoder_mask_type == "causal" else seen
        memory = _classic(torch, spec, w, "encoder", x, _hidden(torch, spec, seen))

    if spec.model_type == "t5":
        masks = {"attention_mask": decoder_seen[:, 0], "encoder_attention_mask": crossed[:, 0]}
        x = _t5(torch, spec, w, "decoder", _lookup(spec, w, decoder_ids), memory, **masks)
        return x * spec.d_model**-0.5 @ w["shared.weight"].T
    decoder_seen = np.tril(decoder_seen) if spec.decoder_mask_type == "causal" else decoder_seen
    masks = (_hidden(torch, spec, mask) for mask in (decoder_seen, crossed))
    x = _embed(torch, spec, w, "decoder", decoder_ids)
    x = _classic(torch, spec, w, "decoder", x, memory, *masks)
    return x @ w.get("lm_head.weight", w["shared.weight"]).T


def _lookup(spec, w, ids):
    return w["shared.weight"][ids] * (spec.d_model**0.5 if spec.model_type == "seq2seq" else 1)


def _embed(torch, spec, w, half, ids):
    table = w.get(f"{half}.embed_positions.weight")
    if table is None:
        angles = np.arange(ids.shape[1])[:, None] / 1e4 ** (
            np.arange(0, spec.d_model, 2) / spec.d_model
        )
        table = torch.tensor(np.stack([np.sin(angles), np.cos(angles)], -1)).flatten(1)
    return _lookup(spec, w, ids) + table[: ids.shape[1]]


def _hidden(torch, spec, seen):
    """Finite, so that a padded query which sees nothing does not spread NaN."""
    return torch.tensor(np.where(seen, 0, -1e9).repeat(spec.num_heads, 0))


def _classic(torch, spec, w, half, *inputs):
    """Through `torch.nn.Transformer`'s own encoder or decoder."""
    whole = torch.nn.Transformer(
        *(
            spec.d_model,
            spec.num_heads,
            spec.num_layers,
            spec.num_decoder_layers or spec.num_layers,
        ),
        *(spec.d_ff, 0.0, getattr(spec, "activation_function", "relu")),
        layer_norm_eps=spec.layer_norm_epsilon,
        batch_first=True,
        norm_first=getattr(spec, "norm_first", False),
    )
    module, theirs = getattr(whole, half), {}
    parts = ["self_attn", "cross_attn", "mlp"] if half == "decoder" else ["self_attn", "mlp"]
    for leaf in ("weight", "bias"):
        theirs[f"norm.{leaf}"] = w[f"{half}.norm.{leaf}"]
        for at in (f"layers.{i}" for i in range(module.num_layers)):
            for number, part in enumerate(parts, 1):
                theirs[f"{at}.norm{number}.{leaf}"] = w[f"{half}.{at}.{part}.norm.{leaf}"]
                ours = f"{half}.{at}.{part}.sublayer"
                if part == "mlp":
                    theirs |= {
                        f"{at}.linear{n}.{leaf}": w[f"{ours}.linear{n}.{leaf}"] for n in "12"
                    }
                else:
                    name = f"{at}.{part.replace('cross', 'multihead')}"
                    theirs[f"{name}.in_proj_{leaf}"] = torch.cat(
                        [w[f"{ours}.{x}.{leaf}"] for x in "qkv"]
                    )
                    theirs[f"{name}.out_proj.{leaf}"] = w[f"{ours}.o.{leaf}"]
    return torch.func.functional_call(module, theirs, inputs, strict=True)


def _t5(torch, spec, w, half, x, memory=None, **masks):
    """Through one of transformers' stacks."""
    import transformers

    fields = {key: value for key, value in spec if value is not None} | {"d_kv": spec.head_width}
    stack = getattr(transformers.T5Model(transformers.T5Config(**fields)).double(), half)
    theirs = {k.removeprefix(f"{half}."): v for k, v in w.items() if k.startswith(f"{half}.")}
    inputs = {name: torch.tensor(mask) for name, mask in masks.items()}
    inputs |= {"inputs_embeds": x, "encoder_hidden_states": memory, "use_cache": False}
    return torch.func.functional_call(stack, theirs, (), inputs).last_hidden_state


def _perceiver(torch, spec, w, x, seen):
    def norm(name, x):
        centred = x - x.mean(-1, keepdim=True)
        normed = (
            centred / (centred.square().mean(-1, keepdim=True) + spec.layer_norm_epsilon).sqrt()
        )
        return normed * w[f"encoder.{name}.weight"] + w[f"encoder.{name}.bias"]

    def linear(name, x):
        return x @ w[f"encoder.{name}.weight"].T + w[f"encoder.{name}.bias"]

    def attend(name, x, keys=None, seen=1.0):
        x = norm(f"{name}.norm", x)
        q, k, v = (
            linear(f"{name}.sublayer.{part}", t).unflatten(-1, (spec.num_heads, -1))
            for part, t in zip("qkv", [x, *[x if keys is None else keys] * 2], strict=True)
        )
        powers = (torch.einsum("bqhd,bkhd->hbqk", q, k) / q.shape[-1] ** 0.5).exp() * seen
        mixed = torch.einsum("hbqk,bkhd->bqhd", powers / powers.sum(-1, keepdim=True), v)
        return linear(f"{name}.sublayer.o", mixed.flatten(2))

    x, z = norm("input_norm", x), w["encoder.latents.weight"].expand(len(x), -1, -1)
    for at in (f"layers.{i}" for i in range(spec.num_layers)):
        z = z + attend(f"{at}.self_attn", z)
        z = z + attend(f"{at}.cross_attn", z, x, torch.tensor(seen[:, :1]))
        inner = linear(f"{at}.mlp.sublayer.linear1", norm(f"{at}.mlp.norm", z))
        z = z + linear(f"{at}.mlp.sublayer.linear2", inner.relu())
    return norm("norm", z)
