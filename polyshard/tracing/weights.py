"""A model's whole weights, under the paths that they have on one rank."""

from __future__ import annotations

from polyshard.core.backend import DTYPES, Backend, Tensor
from polyshard.core.errors import InputError
from polyshard.core.nn.module import walk
from polyshard.interop.state_dict import gather_state_dict
from polyshard.lora.adapter import adapter_of, matrices
from polyshard.models.interface.model import Model
from polyshard.tracing.recording import Recording

_PRECISIONS = {dtype: precision for precision, dtype in DTYPES.items()}


def check_as_built(model: Model, twin: Model) -> None:
    """Refuse a model in which a user has wrapped, replaced or added a layer or a parameter."""
    ops, changed = model.ops, []
    for block in model.blocks:
        ours, theirs = (
            {path: type(x).__name__ for path, x in walk(m.ops, m.module_of(block), block.path)}
            for m in (model, twin)
        )
        changed += [path for path in theirs | ours if ours.get(path) != theirs.get(path)]
    declared = {id(getattr(x, leaf)) for _, x in walk(ops, model, "") for leaf in x.shardings}
    changed += [name for name, tensor in model.named_parameters() if id(tensor) not in declared]
    if changed:
        raise InputError(
            f"{changed[0]} cannot be traced: it was wrapped, replaced or added after the model was "
            "built, and a graph is made from the spec; make the change in the spec's own layers"
        )


def whole_weights(model: Model, recording: Recording) -> dict[str, Tensor]:
    """Return each weight by the program's name for it: the model's own, or a gathered copy.

    A matrix that is held in NF4 is dequantised, to the model's type.
    """
    layout, adapter = model.mesh.layout, adapter_of(model)
    quantised = set(adapter.quantised if adapter else ())
    paths = {name: paths[0] for name, paths in recording.weights.items()}
    if layout.tp == layout.pp == layout.ep == 1 and layout.zero < 3 and not quantised:
        layers = dict(walk(model.ops, model, ""))
        places = {name: f".{path}".rpartition(".") for name, path in paths.items()}
        return {name: getattr(layers[owner], leaf) for name, (owner, _, leaf) in places.items()}

    state, layers = gather_state_dict(model), dict(walk(recording.twin.ops, recording.twin, ""))
    weights = {}
    for name, path in paths.items():
        owner, _, leaf = f".{path}".rpartition(".")
        whole = state.pop(path)
        sharding = layers[owner].shardings[leaf]
        if sharding.transposed:  # it is one matrix, or those of experts one below another
            rows, columns = sharding.shape
            whole = model.ops.permute(whole.reshape([-1, columns, rows]), [0, 2, 1])
            whole = whole.reshape([-1, columns])
        if leaf == "weight" and quantised.intersection(matrices(layers[owner], owner[1:])):
            whole = model.ops.cast(whole, model.some_weight())
        weights[name] = _as_parameter(model.ops, whole)
    return weights


def _as_parameter(ops: Backend, x: Tensor) -> Tensor:
    precision = _PRECISIONS.get(str(x.dtype).rpartition(".")[2], "fp32")
    parameter = ops.parameter(tuple(x.shape), precision)
    ops.overwrite(parameter, ops.cast(x, parameter))
    return parameter
