"""`model.config`, through which code that was written for transformers reads a model's spec."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from polyshard.core.errors import InputError
from polyshard.models.spec import Spec
from polyshard.models.spelling.labels import spelled_labels

_TOKEN_IDS = "bos_token_id", "eos_token_id", "pad_token_id"


class Config:
    """A spec's fields as attributes, under transformers' names. Only its token ids can be set.

    `replace_spec` gives the model a spec with other token ids.
    """

    def __init__(self, spec: Callable[[], Spec], replace_spec: Callable[[Spec], None]) -> None:
        vars(self).update(_spec=spec, _replace_spec=replace_spec)

    def to_dict(self) -> dict[str, Any]:
        spec = self._spec()
        values = {
            "model_type": spec.model_type,
            "hidden_size": spec.width,
            "is_encoder_decoder": spec.has_encoder,
            "use_cache": False,
            **spec.model_dump(),
        }
        derived = {"head_dim": "head_width", "num_key_value_heads": "kv_heads"}
        for key, name in derived.items():
            if values.get(key) is None and hasattr(spec, name):
                values[key] = getattr(spec, name)
        if labels := spelled_labels(spec):
            values |= labels | {"id2label": dict(enumerate(labels["id2label"].values()))}
        return {alias: values[key] for alias, key in spec.aliases.items() if key in values} | values

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in (values := self.to_dict()):
            raise AttributeError(f"this model's config has no {name!r}")
        return values[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "use_cache" or self.to_dict().get(name, self) == value:
            return  # a call keeps no cache in any case
        if name not in _TOKEN_IDS:
            raise InputError(
                f"config.{name} cannot change once the model is built; set it in the spec or the "
                "config.json that the model is made from"
            )
        spec = self._spec()
        self._replace_spec(type(spec).parse(dict(spec) | {name: value}, "config"))

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy or pickle the values, without the model."""
        return SimpleNamespace, (), self.to_dict()

    def __repr__(self) -> str:
        return f"Config({self.to_dict()})"
