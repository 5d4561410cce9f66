"""Generation with a KV cache, under any layout."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from polyshard.core.attention.cache import Cache
from polyshard.core.backend import Array, Tensor
from polyshard.core.batch.batch import Batch, Sample, Step
from polyshard.core.errors import InputError, RunError
from polyshard.core.nn.layers import check_ids
from polyshard.core.parallel.agreement import check_same
from polyshard.core.parallel.sharding import part_of
from polyshard.core.pipeline import schedules
from polyshard.core.pipeline.executor import Executor
from polyshard.core.random import addressed
from polyshard.generation.sampling import Sampling
from polyshard.models.interface.model import Model
from polyshard.models.spec import Spec

DEFAULT_NEW_TOKENS = 64


class Generation(Sampling):
    max_new_tokens: PositiveInt | None = None
    end_tokens: list[NonNegativeInt] | None = None
    prefill_chunk: PositiveInt = 512

    def ends(self, spec: Spec) -> list[int]:
        return spec.end_tokens if self.end_tokens is None else self.end_tokens

    def budgets(self, spec: Spec, prompts: Sequence[Array]) -> list[int]:
        """The most new tokens for each prompt. Refuses what the model cannot do."""
        if not prompts:
            raise InputError("there are no prompts; give one or more")
        check_ids(np.array(self.end_tokens or [0]), spec.vocab_size, "end token")
        spec.check_generates()
        budgets = []
        for number, prompt in enumerate(prompts, 1):
            if prompt.ndim != 1:
                raise InputError(
                    "prompts must be a list of lists of token ids, such as [[1, 2, 3]]"
                )
            if len(prompt) == 0:
                raise InputError(f"prompt {number} is empty; give it at least one token")
            check_ids(prompt, spec.vocab_size, "token id")
            spec.check_length(len(prompt), f"the length of prompt {number}")
            taken = len(spec.opening(prompt))
            room = spec.longest - taken + 1  # the last new token is never fed back
            budgets.append(self.max_new_tokens or min(DEFAULT_NEW_TOKENS, room))
            if budgets[-1] > room:
                raise InputError(
                    f"max_new_tokens is {budgets[-1]}, but prompt {number} takes {taken} of "
                    f"the model's {spec.longest} positions; use {room} or fewer"
                )
        return budgets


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
    """The new ids of each prompt, up to and with its end token. Greedy by default.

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
    arrays = [np.asarray(p) if np.isscalar(p) else model.ops.host(p) for p in prompts]
    given = {f"prompt {i}": prompt for i, prompt in enumerate(arrays, 1)}
    given |= settings.model_dump(exclude=set(Sampling.model_fields))  # one rank does the sampling
    check_same([model.mesh.world], given, "give generate the same on every rank")
    results: list[list[int]] = [[] for _ in arrays]
    for index, token, _ in stream(model, arrays, settings, encoder_hidden_states):
        results[index].append(token)
        if on_token:
            on_token(index, token)
    return results


def stream(
    model: Model,
    prompts: Sequence[Array],
    settings: Generation,
    states: Sequence[Tensor] | None = None,
) -> Iterator[tuple[int, int, bool]]:
    """(A prompt's index, its next token, whether that is its last), as tokens are picked."""
    ops, mesh = model.ops, model.mesh
    budgets, ends = settings.budgets(model.spec, prompts), settings.ends(model.spec)
    texts = [model.spec.opening(prompt) for prompt in prompts]
    limits = [len(text) + budget for text, budget in zip(texts, budgets, strict=True)]
    streams = _streams([prompt.tolist() for prompt in prompts])
    mine = part_of(len(texts), mesh.batch_group.size, mesh.batch_group.rank)
    cache = Cache(ops, len(mine), max((limits[i] for i in mine), default=1) - 1)
    sources, given = _sources(model, prompts, states, mine)

    switches = {scaling.switch for scaling in model.spec.rope_scalings}
    fed = dict.fromkeys(range(len(texts)), 0)  # tokens in the cache, for each unfinished prompt
    while fed:
        # A pass gives each prompt its next chunk, which after its prefill is one token.
        spans = {
            i: range(n, min(n + settings.prefill_chunk, len(texts[i]))) for i, n in fed.items()
        }
        fed = {i: span.stop for i, span in spans.items()}
        samples = [
            _chunk(slot, texts[i], at, sources[slot])
            for slot, i in enumerate(mine)
            if (at := spans.get(i))
        ]
        batch = Batch(samples, Step(dropout="off"), cache, given) if samples else None
        logits = _last_logits(model, batch) if batch else None
        if not batch and mesh.ep.size > 1:  # its experts still serve the other replicas' tokens
            _last_logits(model, Batch([Sample.blank(-1, 1)], Step(dropout="off")))
        given = {"memory": None}  # from now on, cross-attention has it in the cache
        ready = [i for i in fed if fed[i] == len(texts[i])]
        picks, passed = np.zeros(len(texts), np.int64), [mine.start + s.number for s in samples]
        if logits is not None and set(ready) & set(passed):
            picks[passed] = settings.pick_rows(ops, logits, [(streams[i], fed[i]) for i in passed])
        if ready and mesh.size > 1:  # one rank of each replica has picked; the rest hold zeros
            picks = ops.numpy(mesh.all_reduce(ops.tensor(picks)))
        if (picks[ready] < 0).any():  # here, so that every rank raises
            raise RunError(
                "the model's logits are not finite; check its weights, or use a wider type"
            )
        for i in ready:
            texts[i].append(int(picks[i]))
            if is_last := texts[i][-1] in ends or len(texts[i]) == limits[i]:
                del fed[i]
            elif fed[i] in switches:  # from here on RoPE turns all its keys by other angles
                fed[i] = 0
                if i in mine:
                    cache.filled[i - mine.start] = 0
            yield i, texts[i][-1], is_last


def _chunk(slot: int, text: list[int], at: range, source: Sample | None) -> Sample:
    ids = np.array(text[at.start : at.stop])
    return Sample(slot, ids, np.array(at), None, source, extent=len(text))


def _sources(
    model: Model, prompts: Sequence[Array], states: Sequence[Tensor] | None, mine: range
) -> tuple[Sequence[Sample | None], dict[str, Tensor]]:
    """What each of this replica's slots attends to, and the states of those, if given."""
    if states is not None:
        model.spec.check_takes_states()
        width = model.spec.width
        if len(states) != len(prompts) or not all(
            tuple(x.shape[1:]) == (width,) and x.shape[0] for x in states
        ):
            raise InputError(f"encoder_hidden_states must hold a [length, {width}] for each prompt")
        given = {"memory": model.ops.concat([states[i] for i in mine], 0)} if mine else {}
        return [Sample.blank(slot, states[i].shape[0]) for slot, i in enumerate(mine)], given
    model.check_half("encoder")
    model.check_half("decoder")
    return [model.spec.source(slot, prompts[i]) for slot, i in enumerate(mine)], {}


def _last_logits(model: Model, batch: Batch) -> Tensor | None:
    """Each sample's logits after its last token, on the replica's one rank that picks."""
    executor = Executor(model, [batch])
    with model.ops.no_grad():
        executor.run(schedules.forward_only)
    picks = executor.is_last and model.mesh.tp.rank == model.mesh.cp.rank == 0
    return executor.results[0] if picks else None


def _streams(texts: Sequence[list[int]]) -> list[int]:
    """Each prompt's part of a sampling address. Neighbours do not matter, and repeats differ."""
    seen: Counter[int] = Counter()
    streams = []
    for text in texts:
        seen[content := addressed.key(*text)] += 1
        streams.append(addressed.key(content, seen[content]))
    return streams
