"""Model definitions. None knows a framework or has a variant for a layout."""

from polyshard.console import warn_once
from polyshard.core.errors import InputError
from polyshard.core.registry import Plugins, discover
from polyshard.models import built_in
from polyshard.models.spec import Spec

__all__ = ["Spec"]

SPECS: dict[str, type[Spec]] = {
    spec.model_type: spec for name, spec in vars(built_in).items() if name.endswith("Spec")
}
# No plugin has ever been able to take these types. It may take any other, since it may be older
# than our model of that type, and its users' checkpoints hold its own fields.
_RESERVED = "gpt2", "llama", "seq2seq", "t5"


def find_plugins() -> Plugins:
    """Discover the plugins, and count as broken each model that is no spec or is reserved."""
    plugins = discover()
    for name, spec in list(plugins.models.items()):
        is_spec = isinstance(spec, type) and issubclass(spec, Spec)
        if name in _RESERVED or not is_spec:
            del plugins.models[name]
            plugins.broken[name] = "a plugin's model must be a Spec, with a model_type of its own"
    return plugins


def find_model(model_type: object, where: str = "") -> type[Spec]:
    """Return the spec class of a type: a plugin's, or else ours. `where` begins any error."""
    if model_type in _RESERVED:
        return SPECS[str(model_type)]
    plugins = find_plugins()
    known: dict[str, type[Spec]] = SPECS | plugins.models
    if not isinstance(model_type, str) or model_type not in known:
        error = plugins.unknown("unsupported model type", model_type, known, lists_all=True)
        raise InputError(f"{where}: {error}") if where else error
    if model_type in SPECS and model_type in plugins.models:
        warn_once(f"a plugin provides {model_type!r}; uninstall it to use Polyshard's own")
    return known[model_type]
