"""The losses that the example scripts should print, from transformers and plain torch in fp64.

Only the initial weights come from Polyshard.
"""

import functools
from pydoc_data.topics import topics

import polyshard
from tests.helpers import merge, shards

TEXT = "\n".join(topics.values()).encode()  # the examples' data, which varies with Python's version
STEPS = 20


def _train(parameters, loss_of, batches, groups=None, **options):
    import torch

    optimizer, losses = torch.optim.AdamW(groups or parameters, **options), []
    for batch in batches:
        (loss := loss_of(batch)).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@functools.cache
def loop_losses(by_trainer=False):
    """The losses of loop_torch.py and its twins. The released ones use their framework's AdamW."""
    import torch
    import transformers

    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 176}
    sizes |= {"num_hidden_layers": 4, "num_attention_heads": 4}
    ours = polyshard.build(polyshard.LlamaSpec(**sizes), polyshard.init("torch", device="cpu"))
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).double()
    model.load_state_dict({k: torch.tensor(x) for k, x in merge([shards(ours.declared())]).items()})
    batches = torch.tensor(list(TEXT[: STEPS * 8 * 64])).reshape(STEPS, 8, 64)
    parameters = list(model.parameters())
    groups, options = None, {"lr": 3e-3, "eps": 1e-6}
    if by_trainer:
        groups = [{"params": [p], "weight_decay": 0.1 if p.ndim > 1 else 0.0} for p in parameters]
        options["betas"] = 0.9, 0.95
    return _train(parameters, lambda ids: model(ids, labels=ids).loss, batches, groups, **options)


@functools.cache
def own_module_losses():
    """The losses of own_module.py."""
    import torch
    from torch import nn

    mesh = polyshard.init("torch", device="cpu")
    twins = [  # in the script's order, which decides their initial weights
        (embed := nn.Embedding(256, 16), polyshard.VocabParallelEmbedding(mesh, 256, 16, std=1.0)),
        (up := nn.Linear(64, 2 * 171), polyshard.ColumnParallelLinear(mesh, 64, [171, 171])),
        (down := nn.Linear(171, 64), polyshard.RowParallelLinear(mesh, 171, 64)),
        (head := nn.Linear(64, 256), polyshard.ColumnParallelLinear(mesh, 64, 256)),
    ]
    for plain, ours in twins:
        plain.load_state_dict(ours.state_dict())
    layers = nn.ModuleList([embed, norm := nn.LayerNorm(64), up, down, head]).double()

    def loss_of(rows):
        x = embed(rows[:, :4]).flatten(1)
        gate, value = up(norm(x)).chunk(2, -1)
        return nn.functional.cross_entropy(head(x + down(gate.relu() * value)), rows[:, 4])

    batches = torch.tensor(list(TEXT[: STEPS * 256 + 4])).unfold(0, 5, 1).split(256)
    return _train(list(layers.parameters()), loss_of, batches, lr=1e-2)
