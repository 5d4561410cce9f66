"""A training loop of your own in OneFlow, under any layout.

polyshard launch --nproc 2 examples/loop_oneflow.py --pp 2
python -m oneflow.distributed.launch --nproc_per_node 2 examples/loop_oneflow.py --dp 2 --zero 3
"""

import argparse
from pydoc_data.topics import topics

import oneflow as flow
from oneflow.utils.data import DataLoader, DistributedSampler, TensorDataset

import polyshard

parser = argparse.ArgumentParser()
for axis in ("tp", "pp", "dp", "cp"):
    parser.add_argument(f"--{axis}", type=int, default=1)
parser.add_argument("--zero", type=int, default=0, help="the ZeRO level")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--device", default="auto")
parser.add_argument("--save", help="a new folder for the trained model")
args = parser.parse_args()

mesh = polyshard.init(
    "oneflow", tp=args.tp, pp=args.pp, dp=args.dp, cp=args.cp, zero=args.zero, device=args.device
)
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
dataset = TensorDataset(flow.tensor(text[: args.steps * 8 * 64]).reshape(-1, 64))
# Replicas read different rows. The ranks of one replica read the same.
sampler = DistributedSampler(dataset, mesh.dp.size, mesh.dp.rank, shuffle=False)
loader = DataLoader(dataset, batch_size=8 // mesh.dp.size, sampler=sampler)
trainer = polyshard.Trainer(model, lr=3e-3, eps=1e-6, micro_batch_size=2)

for (ids,) in loader:
    metrics = trainer.step(input_ids=ids, labels=ids)
    if mesh.rank == 0:
        print("step {step} loss {loss:.6f} norm {grad_norm:.4f}".format(**metrics), flush=True)

if args.save:
    trainer.save(args.save, tokenizer)
