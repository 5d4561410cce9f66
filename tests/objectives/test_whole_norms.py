"""An optimizer gets whole tensors' norms under any layout, and may not take a shard's instead."""

import functools

import numpy as np
import pytest

from polyshard.core.parallel import buckets
from polyshard.plugins import InputError, Optimizer
from polyshard_conformance.checks import assert_close
from tests import oracle, tuning
from tests.helpers import long, merge

RATE, EPS = 0.1, 1e-2


class LARS(Optimizer):
    def state_names(self, parameter):
        return ("velocity",)

    def norms(self, slots, tensors):
        return self.whole_norms(slots, tensors)

    def update(self, slots, update):
        grads = [slot.grad * update.grad_scale for slot in slots]
        sizes = self.norms(slots, [slot.weight for slot in slots])
        # The constant reaches ZeRO's padding too, which must not count.
        slopes = self.norms(slots, [grad + EPS for grad in grads])
        for slot, grad, size, slope in zip(slots, grads, sizes, slopes, strict=True):
            ops, velocity = slot.parameter.mesh.backend, slot.state["velocity"]
            ops.overwrite(velocity, velocity * 0.9 + grad * size / (slope + EPS))
            ops.overwrite(slot.weight, slot.weight - velocity * update.lr)


class Raised(LARS):
    """It also moves a tensor that starts at zero, as an adapter's second factor does."""

    def norms(self, slots, tensors):
        return [x + 0.1 for x in self.whole_norms(slots, tensors)]


class ShardLARS(LARS):
    def norms(self, slots, tensors):
        return [(x * x).sum() ** 0.5 for x in tensors]


class Normalised(LARS):
    """It divides by one norm over all the slots of a call."""

    def norms(self, slots, tensors):
        return [sum(x.sum() for x in self.whole_norms(slots, tensors))] * len(slots)


class Noisy(Optimizer):
    def state_names(self, parameter):
        return ()

    def update(self, slots, update):
        for p, weight, _, _ in slots:
            noise = np.random.default_rng().normal(size=tuple(weight.shape))
            p.mesh.backend.overwrite(weight, weight + p.mesh.backend.tensor(noise * 1e-3, weight))


class Counting(Noisy):
    calls = 0

    def update(self, slots, update):
        self.calls += 1
        for p, weight, grad, _ in slots:
            p.mesh.backend.overwrite(weight, weight - grad * (update.lr / self.calls))


def _train(mesh, source, optimizer, zero, steps=2, lora=None):
    train = {"optimizer": optimizer, "lr": RATE, "clip_norm": 0}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buckets, "SIZE", 700)  # so that unequal shards would fill buckets unequally
        patch.setattr(tuning, "TRAIN", {"lr_schedule": "constant"})
        return tuning.ours(mesh, source, {"zero": zero}, lora, train=train, steps=steps)[1]


@functools.cache
def _in_fp64(source):
    import torch

    from polyshard.tools.parity.oracle.weights import weights_of

    model = oracle.load(source)
    velocities = {p: torch.zeros_like(p) for p in model.parameters()}
    for number in (1, 2):
        documents = [document for _, (document,) in tuning.examples(number, False, False)]
        logits = torch.cat([model(torch.tensor(ids)[None]).logits[0] for ids, _ in documents])
        targets = torch.tensor(np.concatenate([targets for _, targets in documents]))
        model.zero_grad()
        torch.nn.functional.cross_entropy(logits, targets).backward()
        for p, velocity in velocities.items():
            velocity.mul_(0.9).add_(p.grad * p.data.norm() / ((p.grad + EPS).norm() + EPS))
            p.data -= RATE * velocity
    return {name: weight.values() for name, weight in weights_of(model).items()}


@pytest.mark.slow
@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("name", "layout", "zero"),
    [
        ("llama-odd", "tp=1", 0),
        ("llama-odd", "tp=2,dp=2", 1),
        ("llama-odd", "pp=2,dp=2", 3),
        ("llama-one-kv", "tp=2,dp=2", 2),
        ("gpt2", "tp=2,pp=2", 0),
        ("mixtral", "tp=2,dp=2,ep=2", 0),
        ("mixtral", "dp=4,ep=2", 3),
        long("gpt2-odd", "cp=2,tp=2", 1),
        long("mixtral", "dp=2,ep=2", 1),
    ],
)
def test_lars_equals_fp64(ranks, saved, name, layout, zero):
    found = merge(ranks.run(layout, _train, saved(name), LARS, zero))
    assert_close(found, _in_fp64(saved(name)))


@pytest.mark.slow
@pytest.mark.one_backend
@pytest.mark.parametrize("name", ["llama-odd", long("deepseek_v3")])
def test_lars_on_an_adapter_equals_one_rank(ranks, saved, name):
    lora = {"r": 3}
    alone, divided = (
        merge(ranks.run(layout, _train, saved(name), Raised, zero, 2, lora))
        for layout, zero in (("tp=1", 0), ("tp=2,dp=2", 1))
    )
    assert all(x.any() for x in alone.values())
    assert_close(divided, alone)


def _refusal(mesh, source, optimizer, zero):
    try:
        _train(mesh, source, optimizer, zero, steps=0)
    except InputError as error:
        return str(error)
    return ""


@pytest.mark.slow
@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("optimizer", "layout", "zero", "cause"),
    [
        (ShardLARS, "tp=2", 0, "tp=2"),
        (ShardLARS, "dp=2", 3, "zero=3"),
        (ShardLARS, "dp=2,ep=2", 0, "ep=2"),
        (ShardLARS, "pp=2", 0, None),
        (ShardLARS, "dp=2", 0, None),
        (Normalised, "pp=2", 0, "pp=2"),
        (Normalised, "dp=2", 1, "zero=1"),
        (Normalised, "tp=2", 0, None),
        (Noisy, "dp=2", 3, None),
        (Counting, "tp=2", 0, None),
    ],
)
def test_an_update_that_depends_on_the_layout_is_refused(
    ranks, saved, optimizer, layout, zero, cause
):
    first, second = ranks.run(layout, _refusal, saved("mixtral"), optimizer, zero)
    assert first == second
    assert first.startswith(f"under {cause}, the optimizer") if cause else not first
