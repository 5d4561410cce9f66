"""Finding the layouts and the cache that a model allows, by running it without values.

Context parallelism, sequence parallelism and a decoding cache are right only if tokens meet nowhere
but in our attention and recurrences. No author has to declare that: each is used where this probe
has shown it.
"""

from dataclasses import replace

from polyshard.models.spec import Spec
from polyshard.models.traits.probing import Probe, sees_ahead
from polyshard.models.traits.record import Traits

__all__ = ["Traits", "sees_ahead", "traits_of"]

_known: dict[tuple[type[Spec], str], Traits] = {}


def traits_of(spec: Spec) -> Traits:
    """Return a model's traits. Each spec is probed once."""
    key = type(spec), spec.model_dump_json()  # a spec with a list among its fields has no hash
    if key not in _known:
        _known[key] = _find_traits(spec)
    return _known[key]


def _find_traits(spec: Spec) -> Traits:
    if spec.has_encoder:  # all of whose layers are our own
        return Traits(
            spec.vocab_size,
            sees_ahead=getattr(spec, "decoder_mask_type", "causal") != "causal",
            against_cp=f"a {spec.model_type} is an encoder-decoder",
        )
    traits = Probe(spec).traits()
    if not spec.takes_cp and not traits.against_cp:
        return replace(traits, against_cp="its spec sets takes_cp to False")
    return traits
