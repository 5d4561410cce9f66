"""Generation with a KV cache, under any layout."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from polyshard.core.backend import Array, Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.batch.cache import Cache
from polyshard.core.batch.sample import Sample
from polyshard.core.batch.step import Step
from polyshard.core.errors import InputError, RunError
from polyshard.core.parallel.agreement import check_same
from polyshard.core.parallel.sharding import divide
from polyshard.core.pipeline.forward import join_forward, run_forward
from polyshard.core.random import addressed
from polyshard.generation.sampling import Sampler
from polyshard.generation.settings import Generation as Generation
from polyshard.generation.settings import Sampling
from polyshard.models.encoder_decoder.model import EncoderDecoder
from polyshard.models.interface.model import Model
from polyshard.models.interface.single_stack import check_takes_states


@dataclass(eq=False)
class _Draw:
    text: list[int]
    prompt: Array
    opening: int
    limit: int
    stream: int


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
    given |= settings.model_dump(exclude=set(Sampling.model_fields))  # one rank does the sampling
    check_same([model.mesh.world], given, "give generate the same on every rank")
    model.checks.before_generation(model)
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
    """Yield (a prompt's index, its next token, whether that is its last) as tokens are picked."""
    ops, mesh = model.ops, model.mesh
    if not prompts:
        raise InputError("there are no prompts; give one or more")
    settings.check(model.spec)
    budgets = [settings.budget(model.spec, p, f"prompt {i}") for i, p in enumerate(prompts, 1)]
    ends, sampler = settings.ends(model.spec), Sampler(ops, settings, model.spec)
    texts = [settings.opening(model.spec, prompt) for prompt in prompts]
    limits = [len(text) + budget for text, budget in zip(texts, budgets, strict=True)]
    streams = _streams([prompt.tolist() for prompt in prompts])
    draws = list(map(_Draw, texts, prompts, map(len, texts), limits, streams))
    shares = divide(len(texts), mesh.batch_group.size)
    mine = shares[mesh.batch_group.rank]
    is_cached = not model.traits.against_cache
    cache = Cache(len(mine), max((limits[i] for i in mine), default=1) - 1)
    sources, given = _sources(model, prompts, states, mine)

    switches = {scaling.switch for scaling in model.spec.rope_scalings}
    fed = dict.fromkeys(range(len(texts)), 0)  # tokens in the cache, for each unfinished prompt
    while fed:
        if is_cached:  # a pass gives each prompt its next chunk, or after its prefill one token
            chunk = settings.prefill_chunk
            spans = {i: range(n, min(n + chunk, len(texts[i]))) for i, n in fed.items()}
        else:  # each replica computes one whole text, so no layer can mix two
            firsts = (next((i for i in share if i in fed), None) for share in shares)
            spans = {i: range(len(texts[i])) for i in firsts if i is not None}
            cache.forget()
        fed |= {i: span.stop for i, span in spans.items()}
        passed = [i for i in mine if i in spans]
        slots = [i - mine.start for i in passed]
        samples = [
            _chunk(texts[i], spans[i], sources[slot]) for i, slot in zip(passed, slots, strict=True)
        ]
        logits = _last_logits(model, samples, cache, slots, given)
        given = {"memory": None}  # from now on, cross-attention has it in the cache
        ready = [i for i in spans if fed[i] == len(texts[i])]
        picks = np.zeros(len(texts), np.int64)
        if logits is not None and set(ready) & set(passed):
            inputs = sampler.inputs([draws[i] for i in passed], len(passed))
            picks[passed] = ops.numpy(sampler.pick(logits, *map(ops.tensor, inputs)))[:, 0]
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


def _chunk(text: list[int], span: range, source: Sample | None) -> Sample:
    ids = np.array(text[span.start : span.stop])
    return Sample(0, ids, np.array(span), (len(span),), source=source, extent=len(text))


def _sources(
    model: Model, prompts: Sequence[Array], states: Sequence[Tensor] | None, mine: range
) -> tuple[Sequence[Sample | None], dict[str, Tensor]]:
    """Return the source that each of this replica's slots attends to, and any given states."""
    if states is not None:
        check_takes_states(model.spec)
        width = model.spec.width
        if len(states) != len(prompts) or not all(
            tuple(x.shape[1:]) == (width,) and x.shape[0] for x in states
        ):
            raise InputError(f"encoder_hidden_states must hold a [length, {width}] for each prompt")
        given = {"memory": model.ops.concat([states[i] for i in mine], 0) if mine else None}
        return [Sample.blank(slot, states[i].shape[0]) for slot, i in enumerate(mine)], given
    if not isinstance(model, EncoderDecoder):
        return [None for _ in mine], {}
    model.check_half("encoder")
    model.check_half("decoder")
    sources = []
    for slot, i in enumerate(mine):
        length = len(prompts[i])
        sources.append(Sample(slot, prompts[i], np.arange(length), lengths=(length,)))
    return sources, {}


def _last_logits(
    model: Model,
    samples: Sequence[Sample],
    cache: Cache,
    slots: Sequence[int],
    given: Mapping[str, Tensor],
) -> Tensor | None:
    """Run one pass, and return each sample's last logits on the replica's one rank that picks."""
    if not samples:
        join_forward(model, given)
        return None
    cache_pass = cache.advance(slots, [len(sample.input_ids) for sample in samples])
    step = Step(dropout="off", as_base_model=model.current.is_conversion_off)
    batch = Batch.of(samples, step, cache=cache_pass, given=given)
    executor = run_forward(model, [batch])
    picks = executor.is_last and model.mesh.tp.rank == model.mesh.cp.rank == 0
    return executor.results[0] if picks else None


def _streams(texts: Sequence[list[int]]) -> list[int]:
    """Return each prompt's part of a sampling address. Only repeats of it affect that."""
    seen: Counter[int] = Counter()
    streams = []
    for text in texts:
        content = addressed.key(*text)
        seen[content] += 1
        streams.append(addressed.key(content, seen[content]))
    return streams
