"""A task: one function call, which the launcher pickles into a folder and every rank runs."""

from __future__ import annotations

import io
import marshal
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import Any

from polyshard.core.errors import InputError

_CALL, _RESULT = "call.pickle", "result.pickle"


def write_task(folder: Path, call: Callable[[], object], import_path: list[str]) -> None:
    """Pickle `call`, after the `import_path` on which the ranks are to find its modules.

    cloudpickle stores by value whatever a script or a notebook defines, so the ranks need not run
    that script again. Whatever can be imported is stored by name.
    """
    try:
        pickled = _cloudpickled(call)
    except Exception as error:  # an object's own `__reduce__` may raise anything
        raise InputError(
            f"a value cannot be sent to the ranks ({error}); create open files, locks and "
            "connections inside the function or method that uses them, or move your class or "
            "function into a module that can be imported"
        ) from None
    (folder / _CALL).write_bytes(pickle.dumps(import_path) + pickled)


def run_task(folder: Path, *, keep_result: bool) -> None:
    """Make the call that `write_task` has stored, and keep its result for `read_result`."""
    result = _read_call(folder)()
    if keep_result:
        (folder / _RESULT).write_bytes(pickle.dumps(result))


def read_result(folder: Path) -> Any:
    return pickle.loads((folder / _RESULT).read_bytes())


def _cloudpickled(value: object) -> bytes:
    import cloudpickle  # type: ignore[import-untyped]

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, item: object) -> Any:
            # cloudpickle drops a function's file name, which a rank's traceback should show.
            if isinstance(item, CodeType):
                return marshal.loads, (marshal.dumps(item),)
            return super().reducer_override(item)

    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()


def _read_call(folder: Path) -> Any:
    """Unpickle the call, with each of its modules taken from where the launcher found it.

    Afterwards the launcher's folders come last in `sys.path`: a function can still import its
    neighbours, but a folder named `torch` beside the user's script does not shadow the framework.
    """
    own_path = list(sys.path)
    with (folder / _CALL).open("rb") as file:
        sys.path[:0] = pickle.load(file)
        try:
            call = pickle.load(file)
        except ModuleNotFoundError as error:
            raise InputError(
                f"the ranks cannot import {error.name}; install it, or add its folder to sys.path"
            ) from None
    sys.path[:] = own_path + [entry for entry in sys.path if entry not in own_path]
    return call
