"""`make gpu`'s timings of QLoRA. Every side starts a new adapter on the same saved model."""

from importlib.util import find_spec

import ours
import torch
from work import BETAS, CLIP, DECAY, EPS, LORA_ALPHA, LORA_RANK, LR

import polyshard
from polyshard.tools.planner.hardware import PRESETS
from polyshard.tools.planner.search import Planner
from polyshard.training.config import RunConfig

PEER = "peft-bitsandbytes"
LORA = {"r": LORA_RANK, "alpha": LORA_ALPHA}
QLORA = LORA | {"quantize": "nf4"}
SMALL_GPU = 12 << 30  # bytes


def sides():
    """Return our QLoRA and our LoRA, and the peer if this machine has its packages."""
    has_peer = find_spec("peft") and find_spec("bitsandbytes")
    return ["polyshard", "polyshard-lora", *([PEER] if has_peer else [])]


def make_step(work, side, micro_batch_size):
    if side == PEER:
        return _peers_step(work, micro_batch_size)
    mesh, lora = polyshard.init("torch", device=work.device), QLORA if side == "polyshard" else LORA
    model = polyshard.load(work.folder, mesh, precision=work.precision, lora=lora)
    settings = {"lr": LR, "betas": BETAS, "eps": EPS, "weight_decay": DECAY, "clip_norm": CLIP}
    settings |= {"lr_schedule": "constant", "micro_batch_size": micro_batch_size}
    return ours.steps(work, polyshard.Trainer(model, precision=work.precision, **settings))


def _peers_step(work, micro_batch_size):
    """Unlike `tuning_peers.qlora`, this needs neither TRL nor a saved adapter."""
    import peft.helpers
    from torch_peers import _load, _steps

    base = _load(work, torch.bfloat16)
    config = peft.LoraConfig(r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules="all-linear")
    model = peft.get_peft_model(base, config).train()
    step = _steps(work, model, model, micro_batch_size=micro_batch_size)
    return peft.helpers.disable_input_dtype_casting(model)(step)


def plan(work):
    """Return the layout that `polyshard plan` puts first for one GPU of 12 GiB."""
    sections = {"out": "-", "model": {"type": "llama", **work.model}, "lora": QLORA}
    sections["data"] = {"path": "-", "seq_len": max(work.lengths)}
    sections["train"] = {"batch_size": len(work.lengths), "precision": work.precision}
    return Planner(RunConfig.parse(sections), PRESETS["h100"], margin=0.1).best(1, SMALL_GPU)[0]
