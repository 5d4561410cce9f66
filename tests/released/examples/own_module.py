"""The parallel layers inside a PyTorch module of your own, in a process group of your own.

polyshard launch --nproc 2 examples/own_module.py
torchrun --nproc-per-node 2 examples/own_module.py
"""

from pydoc_data.topics import topics

import torch
import torch.distributed as dist

import polyshard


class NextByte(torch.nn.Module):
    """Predicts a byte from the four before it."""

    def __init__(self, mesh):
        super().__init__()
        self.embed = polyshard.VocabParallelEmbedding(mesh, 256, 16, std=1.0)
        self.norm = torch.nn.LayerNorm(64)  # whole on every rank
        self.up = polyshard.ColumnParallelLinear(mesh, 64, [171, 171], gather_output=False)
        self.down = polyshard.RowParallelLinear(mesh, 171, 64, input_is_parallel=True)
        self.head = polyshard.ColumnParallelLinear(mesh, 64, 256, gather_output=False)
        self.loss = polyshard.ParallelCrossEntropy(mesh)

    def forward(self, context, target):
        x = self.embed(context).flatten(1)
        gate, value = self.up.split(self.up(self.norm(x)))
        return self.loss(self.head(x + self.down(gate.relu() * value)), target)


dist.init_process_group("gloo")
mesh = polyshard.init("torch", tp=dist.get_world_size(), device="cpu")  # adopts that group
model = NextByte(mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
windows = torch.tensor(list("\n".join(topics.values()).encode())).unfold(0, 5, 1)

for step, rows in enumerate(windows[: 20 * 256].split(256), 1):
    loss = model(rows[:, :4], rows[:, 4])
    loss.backward()
    norm = polyshard.clip_grad_norm(model, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if mesh.rank == 0:
        print(f"step {step} loss {loss.item():.6f} norm {norm:.4f}")

whole = polyshard.gather_state_dict(model)
if mesh.rank == 0:
    print({name: tuple(tensor.shape) for name, tensor in whole.items()})
dist.destroy_process_group()
