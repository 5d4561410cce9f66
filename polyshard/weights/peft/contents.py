"""Reading PEFT's file as the tensors of a model with an adapter."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
from packaging.version import Version

from polyshard.core.errors import InputError
from polyshard.core.paths import leaf, parent, prefixes
from polyshard.lora.adapter import FACTORS, Adapter
from polyshard.lora.targets import Modules, endings
from polyshard.weights.huggingface.tensor_names import StoredNames
from polyshard.weights.peft import experts
from polyshard.weights.peft.classifier import SEQ_CLS, as_classifier
from polyshard.weights.peft.config import MERGE, PeftConfig, Rules
from polyshard.weights.peft.factors import Factors, disagreement
from polyshard.weights.peft.tokens import ROWS, find_rows
from polyshard.weights.peft.views import EMBEDDING_FACTORS, PREFIX, WEIGHTS, View, older_paths
from polyshard.weights.sources.store import Store, Weights
from polyshard.weights.sources.tensor_files import Header
from polyshard.weights.sources.text_names import TextNames

_WRAPPED = re.compile(r"(\.token_adapter)?\.(base_layer|original_module)(?=\.)")
_TIED_BY_PEFT = "embed_tokens", "lm_head"  # the only names that `ensure_weight_tying` acts on
_TIES_FACTORS = Version("0.19.0")  # the first release in which it acts on `target_modules`


class Contents:
    """The adapter in a file of `stored` tensors, and the model that it makes of `base`.

    `document` is its config as it is stored, and `classifier` the content of any `CLASSIFIER`.
    Errors continue a sentence that begins with the adapter's name.
    """

    def __init__(
        self,
        stored: Mapping[str, View],
        config: PeftConfig,
        document: Mapping[str, Any],
        classifier: Mapping[str, Any],
        base: Store,
    ) -> None:
        self.config = config
        self.base = base
        stored = {key.removeprefix(PREFIX): view for key, view in stored.items()}
        self.names = names = TextNames.among(stored, base.source_config)
        self.stored = _of_text_model(stored, names)  # without `PREFIX`
        factors, rows, plain, wrapped = _split_by_kind(self.stored)
        spec = base.spec()
        if document.get("task_type") == SEQ_CLS:
            spec = as_classifier(spec, plain, classifier)
        self.modules = modules = Modules(spec)
        is_transposed = experts.is_transposed(config.version, document)
        self.factors = Factors(factors, Rules(config, names), modules, base, is_transposed)
        whole = self._find_whole(plain)
        plain, wrapped = self._renamed(plain), self._renamed(wrapped)
        # An embedding and its head, if the config asks that they stay tied.
        is_tying = config.ensure_weight_tying and spec.tie_word_embeddings
        self._tied = modules.tieable if is_tying and len(modules.tieable) == 2 else []
        self.factors.check_targets(exempt={*whole, *self._tied})
        self.ties_factors = self._ties_factors()

        held = set(map(parent, plain))
        keeps_tied = self._keeps_tied(whole, plain)
        if missing := [x for x in whole if x not in held and not (keeps_tied and x in self._tied)]:
            raise InputError(
                f"has a config whose modules_to_save has {missing[0]}, which {WEIGHTS} lacks; use "
                "the config that these weights were saved with"
            )
        self.tensors = self._weights(plain, wrapped, set(whole))
        if keeps_tied:
            table, head = (f"{path}.weight" for path in self._tied)
            whole = (table, *(path for path in whole if path not in self._tied))
            self.tensors[table] = plain[table]
            self.tensors.pop(head, None)
        self.tensors |= self.factors.tensors
        self.adapter = Adapter(
            self.factors.ranks,
            self.factors.alphas,
            dropout=config.lora_dropout,
            rslora=config.use_rslora,
            also_train=whole,
        )
        self.rows = find_rows(rows, config, modules, names)
        self.spec = modules.spec_with(self.adapter).model_copy(
            update={"vocab_size": self._vocab_size()}
        )
        if self.rows:
            self._put_rows()
        if keeps_tied or self.rows.keys() & modules.heads:
            self._check_no_bias()

    @property
    def untrainable(self) -> str | None:
        """The feature of this adapter that a run cannot continue to train, if it has one."""
        if self.rows:
            return "trains single rows of a table (trainable_token_indices)"
        if self.ties_factors:
            return "has one pair of factors for the embedding and the head (ensure_weight_tying)"
        if self.factors.partial_stacks:
            return "adapts only one of the experts' gate and up matrices"
        return None

    def _renamed(self, views: Mapping[str, View]) -> dict[str, View]:
        """Give whole weights the model's names, which may join single experts' into stacks."""
        headers = {name: view.header for name, view in views.items()}
        renamed = StoredNames(f"has an {WEIGHTS} that", self.modules.spec.in_files, headers)
        read = partial(renamed.read, read_stored=lambda key, index: views[key].read(index))
        return {name: View(header, partial(read, name)) for name, header in renamed.headers.items()}

    def _find_whole(self, plain: Collection[str]) -> tuple[str, ...]:
        """Return the layers that train whole, which the config lists as `modules_to_save`."""
        modules = self.modules
        given = {self.names.our_ending(name) for name in self.config.modules_to_save}
        # PEFT passes over a name that matches nothing.
        names = [name for name, paths in modules.inside(sorted(given)).items() if paths]
        names += [path for path in modules.task_head if f"{path}.weight" in plain]  # listed or not
        for path in (*modules.routers, *modules.stacks):
            for older in (form.format(0) for form in older_paths(modules.spec, path)):
                if f"{older}.weight" in plain and not given.isdisjoint(endings(prefixes(older))):
                    names.append(path)
        return modules.trained_whole(names, "has a config whose modules_to_save")

    def _keeps_tied(self, whole: Collection[str], plain: Mapping[str, View]) -> bool:
        """Return whether the embedding and the head train whole as one tied table.

        The tensors decide, since some releases of PEFT let the two tables drift apart.
        """
        if not set(self._tied) & set(whole) or set(self._tied) & self.factors.pairs.keys():
            return False
        table, head = (plain.get(f"{path}.weight") for path in self._tied)
        if table and head:
            return table.equals(head)
        return bool(table) and any(leaf(x) in _TIED_BY_PEFT for x in self.config.modules_to_save)

    def _ties_factors(self) -> bool:
        """Return whether the head's factors are the transposes of the embedding's."""
        if not self._tied:
            return False
        table, head = (self.factors.pairs.get(path) for path in self._tied)
        if table and head:
            both = (table.a, head.b), (table.b, head.a)
            return all(np.array_equal(x.whole(), y.whole().T) for x, y in both)
        named = self.config.target_modules
        version = self.config.version
        is_named = isinstance(named, list) and any(leaf(x) in _TIED_BY_PEFT for x in named)
        if is_named and (version is None or version >= _TIES_FACTORS):
            raise disagreement(self._tied[1] if table else self._tied[0])
        return False

    def _weights(
        self, plain: Mapping[str, View], wrapped: Mapping[str, View], whole: set[str]
    ) -> dict[str, View]:
        """Return the layers that train whole, and what the file holds of a resized base."""
        own = {name: view for name, view in plain.items() if parent(name) in whole}
        from_base = {**wrapped, **{name: view for name, view in plain.items() if name not in own}}
        tables = [f"{path}.weight" for path in self.modules.tieable]
        found = [from_base[name] for name in tables if name in from_base]
        if found and self.modules.spec.tie_word_embeddings:  # in the base, one serves for both
            from_base |= dict.fromkeys(tables, found[0])
        return from_base | own

    def _vocab_size(self) -> int:
        """Return the size of the vocabulary, which the adapter may have changed."""
        tables = (self.tensors.get(f"{path}.weight") for path in self.modules.tieable)
        sizes = [view.header.shape[0] for view in tables if view and view.header.shape]
        pairs = (self.factors.pairs.get(path) for path in self.modules.embeddings[:1])
        sizes += [pair.a.header.shape[-1] for pair in pairs if pair and pair.a.header.shape]
        size = max(sizes, default=self.modules.spec.vocab_size)
        tokens = {token for rows in self.rows.values() for token in rows.tokens}
        # New tokens can come without their tables, whose other new rows PEFT draws near the mean.
        last = max(tokens, default=0)
        limit = size if sizes else 2 * size + len(tokens)
        if last >= limit:
            raise InputError(
                f"has the token {last} among its trainable_token_indices, and a vocabulary of "
                f"{size}; check its base, or save it again with save_embedding_layers=True"
            )
        return max(size, last + 1)

    def _put_rows(self) -> None:
        """Make each table that has trained rows a tensor of the adapter's."""
        rows = dict(self.rows)
        first, *others = (rows.get(path) for path in self.modules.tieable)
        if not all(first and other and first.equals(other) for other in others):
            self.spec = self.spec.with_untied_head()
        if self.spec.tie_word_embeddings:
            for head in self.modules.heads:
                self.tensors.pop(f"{head}.weight", None)
                del rows[head]
        from_base = None
        for path, trained in rows.items():
            name = f"{path}.weight"
            table = self.tensors.get(name)
            if not table:
                grown = self.modules.spec.model_copy(update={"vocab_size": self.spec.vocab_size})
                from_base = from_base or Weights(self.base, grown)
                stored = name if name in from_base.pieces else f"{self.modules.tieable[0]}.weight"
                header = Header(from_base.pieces[stored].shape, "F32")
                table = View(header, partial(from_base.block, stored))
            self.tensors[name] = trained.put_into(table)

    def _check_no_bias(self) -> None:
        """Refuse a head with a bias. PEFT drops it when it ties a head or gives it trained rows."""
        if any(f"{head}.bias" in self.base.headers for head in self.modules.heads):
            raise InputError(
                "uses ensure_weight_tying or trainable_token_indices on a head with a bias, which "
                f"is not supported; {MERGE}"
            )


def _of_text_model(stored: Mapping[str, View], names: TextNames) -> dict[str, View]:
    """Return the text model's tensors, and refuse an adapter that changes another part.

    Training on text leaves B at zero in a vision tower, and such factors change nothing.
    """
    for key in sorted(key for key in stored if names.ours(key) is None):
        if not key.endswith(FACTORS) or (key.endswith(FACTORS[1]) and stored[key].whole().any()):
            raise InputError(
                f"changes {key}, which is outside the text model of its multimodal base; {MERGE}"
            )
    return {name: view for key, view in stored.items() if (name := names.ours(key))}


def _split_by_kind(stored: Mapping[str, View]) -> tuple[dict[str, View], ...]:
    """Return the factors, the trained rows, the whole weights, and those that a wrapper holds."""
    factors, rows, plain, wrapped = (dict[str, View]() for _ in range(4))
    for key, view in stored.items():
        name = key.replace(".modules_to_save.", ".")
        for theirs, ours in zip(EMBEDDING_FACTORS, FACTORS, strict=True):
            name = name.replace(theirs, ours)
        if name.endswith(FACTORS):
            factors[name] = view
        elif name.endswith(ROWS):
            rows[name.removesuffix(ROWS)] = view
        elif _WRAPPED.search(name):
            wrapped[_WRAPPED.sub("", name)] = view
        else:
            plain[name] = view
    return factors, rows, plain, wrapped
