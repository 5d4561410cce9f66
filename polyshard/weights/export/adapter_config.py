"""Writing PEFT's adapter_config.json, so that readers who skip some of its keys are right too."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection
from typing import Any

from polyshard.core.paths import leaf, parent
from polyshard.lora.adapter import Adapter
from polyshard.lora.targets import Modules
from polyshard.models import Spec
from polyshard.models.encoder_decoder.spec import EncoderDecoderSpec
from polyshard.models.heads import LanguageModelling
from polyshard.weights.export.base_name import BaseName
from polyshard.weights.peft import PeftAdapter
from polyshard.weights.peft.classifier import SEQ_CLS
from polyshard.weights.peft.config import PeftConfig
from polyshard.weights.peft.experts import LAYOUT_VERSION
from polyshard.weights.sources.text_names import TextNames

_EXPERT_MATRICES = "gate_up_proj", "gate_proj", "up_proj", "down_proj"
_SECRET = re.compile(
    r"((.*_)?(hf|hub|auth|access|api)_)?token|.*(api_?key|secret|password).*", re.IGNORECASE
)


def with_one_scale(adapter: Adapter, modules: Modules) -> Adapter:
    """Return the adapter as it is exported: plain LoRA, with one rank and one alpha.

    llama.cpp divides `lora_alpha` by each tensor's rank, and vLLM by `r`. Neither reads the
    patterns, and llama.cpp ignores `use_rslora`. Stacked experts keep their own rank, since padding
    would make them many times larger, but they get the common scale.
    """
    ranks = adapter.ranks
    dense = [rank for path, rank in ranks.items() if path not in modules.stacks]
    r = max(dense or ranks.values())
    padded = {path: rank if path in modules.stacks else r for path, rank in ranks.items()}
    scale = Counter(map(adapter.scale, ranks)).most_common(1)[0][0]
    usual = next(path for path in ranks if adapter.scale(path) == scale)
    alpha = adapter.alphas[usual] * (math.sqrt(ranks[usual]) if adapter.rslora else 1)
    alphas = {path: alpha * (rank / ranks[usual]) for path, rank in padded.items()}
    return Adapter(padded, alphas, adapter.dropout, rslora=False, also_train=adapter.also_train)


def adapter_config(
    adapter: Adapter, modules: Modules, whole: Collection[str], base: BaseName, names: TextNames
) -> dict[str, Any]:
    """Return the config of an adapter from `with_one_scale`. `whole` are layers saved whole.

    `names` are those of the model that PEFT will adapt.
    """

    def listed(paths: Collection[str], *, by_letters: bool = False) -> list[str]:
        if names.is_alone:
            return modules.short_names(paths, by_letters)
        return sorted(map(names.theirs, paths))  # a shorter name may match a vision tower's layers

    dense = [path for path in adapter.ranks if path not in modules.stacks]
    usual = max(dense or adapter.ranks, key=adapter.ranks.__getitem__)
    r, alpha = adapter.ranks[usual], adapter.alphas[usual]
    # In an MoE model, PEFT mistakes any module with the name of an expert's matrix for an expert's.
    # If the config names the module's weight instead, PEFT finds it and gives it the same keys.
    routers = set(modules.routers)
    as_parameters = {}
    if modules.stacks:
        for path in adapter.ranks:
            if path in routers or leaf(path) in _EXPERT_MATRICES:
                as_parameters[path] = path if path in modules.stacks else f"{path}.weight"
    unusual = [path for path, rank in adapter.ranks.items() if rank != r]
    if modules.task_head and set(modules.task_head) <= set(whole):  # PEFT wraps it as one module
        whole = {*whole, modules.spec.head_choice.path}
    outermost = {path for path in whole if parent(path) not in whole}
    to_save = listed(outermost - modules.stacks.keys(), by_letters=True)
    to_save += sorted({names.theirs(parent(path)) for path in whole if path in modules.stacks})
    config = {
        "peft_type": "LORA",
        "peft_version": str(LAYOUT_VERSION),
        "task_type": _task_type(modules.spec),
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "inference_mode": True,
        "fan_in_fan_out": not modules.transposed.isdisjoint(dense),
        "r": r,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": 0.0 if as_parameters else adapter.dropout,  # or PEFT would refuse it
        "use_rslora": False,
        "rank_pattern": names.keyed({path: adapter.ranks[path] for path in unusual}),
        "alpha_pattern": names.keyed({path: adapter.alphas[path] for path in unusual}),
        "target_modules": listed(adapter.ranks.keys() - as_parameters.keys()),
        "modules_to_save": to_save or None,
    }
    if as_parameters:
        config["target_parameters"] = list(map(names.theirs, as_parameters.values()))
    if modules.keeps_tied(adapter):
        config["ensure_weight_tying"] = True
    return config


def _task_type(spec: Spec) -> str | None:
    """Return PEFT's name for the spec's head. With None, PEFT wraps whatever model it is given."""
    endings = spec.head_choice.class_endings
    if endings == LanguageModelling.class_endings:
        return "SEQ_2_SEQ_LM" if isinstance(spec, EncoderDecoderSpec) else "CAUSAL_LM"
    return SEQ_CLS if "ForSequenceClassification" in endings else None


def with_source_keys(source: PeftAdapter, config: dict[str, Any]) -> dict[str, Any]:
    """Add the source's other keys to `config`. Those that `config` has made needless are unset."""
    carried: dict[str, Any] = _without_private(source.document)
    carried |= dict.fromkeys(carried.keys() & PeftConfig.model_fields)
    if "ensure_weight_tying" in carried:
        carried["ensure_weight_tying"] = False
    if source.contents.rows:
        carried["trainable_token_indices"] = source.config.trainable_token_indices
    if source.config.version and source.config.version > LAYOUT_VERSION:
        config = config | {"peft_version": source.config.peft_version}
    return carried | config


def _without_private(value: Any) -> Any:
    """Return a JSON value without the secrets and the absolute paths in it."""
    if isinstance(value, list):
        return [_without_private(item) for item in value if not _is_private("", item)]
    if isinstance(value, dict):
        return {
            key: _without_private(item) for key, item in value.items() if not _is_private(key, item)
        }
    return value


def _is_private(key: str, value: Any) -> bool:
    return isinstance(value, str) and (value.startswith("/") or bool(_SECRET.fullmatch(key)))
