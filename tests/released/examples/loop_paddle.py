"""A training loop of your own in PaddlePaddle, under any layout.

polyshard launch --nproc 2 examples/loop_paddle.py --pp 2
python -m paddle.distributed.launch --nproc_per_node 2 examples/loop_paddle.py --dp 2
"""

import argparse
from pydoc_data.topics import topics

import paddle
from paddle.io import DataLoader, DistributedBatchSampler, TensorDataset

import polyshard

parser = argparse.ArgumentParser()
for axis in ("tp", "pp", "dp"):
    parser.add_argument(f"--{axis}", type=int, default=1)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--device", default="auto")
parser.add_argument("--save", help="a new folder for the trained model")
args = parser.parse_args()

mesh = polyshard.init("paddle", tp=args.tp, pp=args.pp, dp=args.dp, device=args.device)
spec = polyshard.LlamaSpec(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=176,
    num_hidden_layers=4,
    num_attention_heads=4,
)
model = polyshard.build(spec, mesh, seed=0)

tokenizer = polyshard.load_tokenizer("bytes")
text = tokenizer.encode("\n".join(topics.values()))
dataset = TensorDataset([paddle.to_tensor(text[: args.steps * 8 * 64]).reshape([-1, 64])])
# Replicas read different rows. The ranks of one replica read the same.
sampler = DistributedBatchSampler(dataset, 8 // mesh.dp.size, mesh.dp.size, mesh.dp.rank)
loader = DataLoader(dataset, batch_sampler=sampler)
optimizer = paddle.optimizer.AdamW(
    3e-3, epsilon=1e-6, parameters=model.parameters(), weight_decay=0.01
)

for step, (ids,) in enumerate(loader, 1):
    loss = polyshard.forward_backward(model, input_ids=ids, labels=ids, micro_batch_size=2)
    norm = polyshard.clip_grad_norm(model, 1.0)
    optimizer.step()
    optimizer.clear_grad()
    if mesh.rank == 0:
        print(f"step {step} loss {loss:.6f} norm {norm:.4f}", flush=True)

if args.save:
    polyshard.save(model, args.save, tokenizer)
