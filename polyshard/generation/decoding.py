"""Generation under any layout: the replicas' schedulers and pipelines, as one stream of tokens."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing

import numpy as np

from polyshard.core.backend import Array, Tensor
from polyshard.core.errors import InputError, RunError
from polyshard.core.parallel.agreement import check_same
from polyshard.generation.prompts import requests, share_of
from polyshard.generation.sampling import Sampler
from polyshard.generation.scheduler import Kind, Scheduler, Token
from polyshard.generation.settings import Generation
from polyshard.generation.sources import Sources
from polyshard.generation.stages import Stages
from polyshard.models.interface.model import Model

__all__ = ["Token", "stream"]

_BATCH_SIZE, _BATCH_SIZE_ON_GPU = 128, 256  # for each stage, by default
_TICKS_APART = 16  # that replicas which need not keep in step run between two exchanges


def generate(
    model: Model,
    prompts: Iterable[Sequence[int] | Tensor],
    *,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    end_tokens: Iterable[int] | None = None,
    prefill_chunk: int = 512,
    on_token: Callable[[int, int], None] | None = None,
    encoder_hidden_states: Sequence[Tensor] | None = None,
) -> list[list[int]]:
    """Return the new ids of each prompt, up to and with its end token. It is greedy by default.

    Every rank passes the same prompts, unpadded, and gets all the results; replicas divide the
    work. `on_token(prompt's index, id)` is called as each token is picked. An encoder-decoder's
    prompts are its sources. A GPT-2 with cross-attention may get [length, width] states for each.
    """
    if not isinstance(model, Model):
        raise InputError("generate takes a model from polyshard.load or build; use this one's own")
    settings = Generation.parse(
        {
            "max_new_tokens": max_new_tokens,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "seed": seed,
            "end_tokens": list(end_tokens) if isinstance(end_tokens, Iterable) else end_tokens,
            "prefill_chunk": prefill_chunk,
        }
    )
    settings = settings.with_stored(model.generation_defaults, model.spec)
    arrays = [np.asarray(p) if np.isscalar(p) else model.ops.host(p) for p in prompts]
    given = {f"prompt {i}": prompt for i, prompt in enumerate(arrays, 1)}
    given |= settings.model_dump(exclude={"seed"})
    check_same([model.mesh.world], given, "give generate the same on every rank")
    model.checks.before_generation(model)
    results: list[list[int]] = [[] for _ in arrays]
    if not arrays:
        raise InputError("there are no prompts; give one or more")
    settings.check(model.spec)
    for i, prompt in enumerate(arrays, 1):
        settings.budget(model.spec, prompt, f"prompt {i}")
    states, in_step = encoder_hidden_states, on_token is not None
    for token in stream(model, arrays, settings, states=states, in_step=in_step):
        results[token.row].append(token.id)
        if on_token:
            on_token(token.row, token.id)
    return results


def stream(
    model: Model,
    prompts: Iterable[Array],
    settings: Generation,
    *,
    stops: Callable[[Token], bool] | None = None,
    states: Sequence[Tensor] | None = None,
    in_step: bool = False,
) -> Iterator[Token]:
    """Yield every sample's tokens as they are picked, on every rank.

    All ranks give the same prompts, which `settings.budget` has checked, and the same settings.
    `stops` is shown each token of this replica's samples, and may end one. `states` has a source
    for each prompt. `in_step` says that the caller may use or change the model between two tokens.
    """
    replicas = model.mesh.batch_group
    rows = len(prompts) if isinstance(prompts, Sequence) else None
    sources = Sources(model, states, rows)
    stages = Stages(model, Sampler(model.ops, settings, model.spec), sources, is_watched=in_step)
    asked = requests(prompts, settings.n, merges=states is None)
    default_size = (_BATCH_SIZE_ON_GPU if model.ops.on_gpu else _BATCH_SIZE) * stages.depth
    scheduler = Scheduler(
        model.spec,
        settings,
        share_of(asked, replicas.rank, replicas.size, rows and rows * settings.n),
        batch_size=settings.batch_size or default_size,
        lanes=stages.depth,
        source_length=sources.length,
        stops=stops,
    )
    ticks = 1 if replicas.size == 1 or stages.is_coupled or in_step else _TICKS_APART
    tokens: list[Token] = []
    with closing(stages):
        while True:
            mine = tokens, scheduler.wish(), scheduler.unfinished
            told = replicas.exchange(mine) if replicas.size > 1 else [mine]
            theirs, wishes, unfinished = zip(*told, strict=True)
            tokens = [Token(*token) for each in theirs for token in each]
            if any(token.id < 0 for token in tokens):  # here, so that every rank raises
                raise RunError(
                    "the model's logits are not finite; check its weights, or use a wider type"
                )
            yield from tokens
            if not any(unfinished):
                return
            agreed = Kind(max(wishes)) if stages.is_coupled else None
            tokens = [token for _ in range(ticks) for token in _tick(scheduler, stages, agreed)]


def _tick(scheduler: Scheduler, stages: Stages, agreed: Kind | None) -> list[Token]:
    """Start a pass of the `agreed` kind or the scheduler's own, and return any that has ended."""
    done, picks = stages.tick(scheduler.next_pass(agreed or scheduler.wish()))
    if scheduler.budget is None and not done.is_empty:
        scheduler.budget = stages.affordable_pages()
    return scheduler.take(done, picks.tolist())
