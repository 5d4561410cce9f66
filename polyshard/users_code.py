"""Finding the classes and functions that a config names as `file.py:name`."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, TypeAlias

from polyshard.core.errors import InputError, suggest

# The annotation of a setting that holds functions: each a `file.py:name`, or from Python the
# function itself. The setting gets their names, from which `function_of` gets the functions.
Functions: TypeAlias = Annotated[list[str], "functions"]


class Function(str):
    """The name under which a run records a function that Python has given, with that function."""

    given: Callable[..., Any]

    def __deepcopy__(self, memo: Any) -> Function:
        return self  # since a callable object may hold a model, or a connection


class Recorded(str):
    """A name that only a stored run has given. A run is data, so this is never imported."""

    refusal: str  # the message for whoever asks for its function


class ModelName(str):
    """An entry among `Functions` that is taken for a stored model, and may be a slip."""

    @property
    def advice(self) -> str:
        """The end of the error if there is no such model."""
        parts = re.fullmatch(r"(?:([\w./-]+):|(\w+)\.)?(\w+)", self)
        if not parts:
            return ""
        file = parts[1] or parts[2] or "rewards"
        return f'; a function is named with its file, as in "{file}.py:{parts[3]}"'


def named(key: str, given: Any) -> list[str]:
    """Return the names for a setting of `Functions`, which may be given one in place of a list."""
    names: list[str] = []
    for each in given if isinstance(given, list | tuple) else [given]:
        if isinstance(each, str):
            names.append(each)
        elif callable(each) and not isinstance(each, type):
            names.append(function := Function(name_in_module(each)))
            function.given = each
        else:
            raise InputError(
                f'{key} has {each!r}; give a name such as "my.py:my_function", or from Python a '
                "function, or an object that can be called"
            )
    return names


def as_recorded(
    settings: Mapping[str, Any], refusal: Callable[[dict[str, list[str]]], str]
) -> dict[str, Any]:
    """Return a stored run's settings, with each `file.py:name` in them as `Recorded`.

    `refusal` makes their message from the settings that have any.
    """

    def is_code(value: Any) -> bool:
        return isinstance(value, str) and is_function(value)

    def marked(value: Any) -> Any:
        if not is_code(value):
            return list(map(marked, value)) if isinstance(value, list) else value
        name = Recorded(value)
        name.refusal = refusal(with_code)
        return name

    listed = {key: x if isinstance(x, list) else [x] for key, x in settings.items()}
    with_code = {key: list(map(str, x)) for key, x in listed.items() if any(map(is_code, x))}
    return {key: marked(value) for key, value in settings.items()}


def refuse_recorded(settings: Mapping[str, Any]) -> None:
    """Refuse to go on with a function that only a stored run has named."""
    for names in settings.values():
        for name in names if isinstance(names, list) else ():
            if isinstance(name, Recorded):
                raise InputError(name.refusal)


def name_in_module(code: Any) -> str:
    """Return a class's or a function's `file.py:name`.

    It must be the same on launched ranks, to which a script's code comes without its module.
    """
    while isinstance(code, functools.partial):
        code = code.func
    module = getattr(code, "__module__", None) or type(code).__module__
    return f"{module.rpartition('.')[2]}.py:{getattr(code, '__name__', type(code).__name__)}"


def is_function(name: str) -> bool:
    """Whether a name is meant as a `file.py:name`, and not as that of a folder or a model."""
    return ".py:" in name or name.endswith(".py")


def function_of(name: str, key: str = "the config") -> Callable[..., Any]:
    """Return the function behind one of the names in a setting of `Functions`."""
    if isinstance(name, Function):
        return name.given
    if isinstance(name, Recorded):
        raise InputError(name.refusal)
    function: Callable[..., Any] = member_of_file(name, f"{key} has {name!r}", "function")
    if not callable(function) or isinstance(function, type):
        raise InputError(
            f"{key} has {name!r}, which is of type {type(function).__name__}; name a function, "
            "or an object that can be called"
        )
    return function


def member_of_file(name: str, subject: str, kind: str) -> Any:
    """Import a `file.py:name`, whose `kind` is "class" or "function". `subject` begins an error."""
    file, _, member = name.rpartition(":")
    is_kind = inspect.isclass if kind == "class" else inspect.isfunction
    if not (file.endswith(".py") and member.isidentifier()):
        example = "MyClass" if kind == "class" else "my_function"
        raise InputError(f'{subject}; name a file and its {kind}, as in "my.py:{example}"')
    path = Path(os.path.expanduser(file)).resolve()  # noqa: PTH111
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(
            f"{subject}, and {path} cannot be read ({error.strerror}); give its path from the "
            "working directory"
        ) from None
    module = _import_file(path, source)
    if not hasattr(module, member):
        known = [key for key, value in vars(module).items() if is_kind(value)]
        fix = suggest(member, known) if known else "define it there"
        raise InputError(f"{subject}, and {file} has no {kind} {member}; {fix}")
    return getattr(module, member)


@functools.cache
def _import_file(path: Path, source: bytes) -> ModuleType:
    """Run a user's file as a module, once for each content. It can import the files beside it."""
    name = f"polyshard_user_{hashlib.sha256(os.fsencode(path) + source).hexdigest()[:16]}"
    if name in sys.modules:
        raise InputError(
            f"importing {path} starts a run that imports it again; put that call under "
            '`if __name__ == "__main__":`, or give the code itself in place of its name'
        )
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    module = ModuleType(path.stem if _is_importable(path) else name)
    module.__file__ = str(path)
    sys.modules[name] = sys.modules[module.__name__] = module
    try:
        exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        for key in {name, module.__name__}:
            del sys.modules[key]
        raise InputError(
            f"{path} fails when it is imported ({type(error).__name__}: {error}); correct that file"
        ) from error
    return module


def _is_importable(path: Path) -> bool:
    """Whether `import` would load this file by its own name, as a process that it spawns must."""
    if not path.stem.isidentifier() or path.stem in sys.modules:
        return False
    found = importlib.util.find_spec(path.stem)
    return bool(found and found.origin and Path(found.origin).resolve() == path)
