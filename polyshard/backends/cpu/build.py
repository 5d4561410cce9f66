"""Compiling the C kernels for this processor at their first use, and loading them."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import itertools
import os
import shlex
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from polyshard.core.job import environment
from polyshard.storage.memo import PRIVATE_FILE, PRIVATE_FOLDER, digest, private_cache

_SOURCES = Path(__file__).with_name("c")
_FLAGS = ["-std=gnu11", "-O2", "-march=native", "-ffp-contract=fast", "-fno-math-errno", "-fPIC"]
_SECONDS = 120  # for the compiler, which needs about 3
# Paddle's runtime, torch's and Clang's. Each of them has GCC's entry points.
_OPENMP = ["libiomp5.so", "libgomp.so.1", "libomp.so", "libomp.dylib"]


class _Unavailable(Exception):
    """The reason why this machine cannot run the kernels."""


@functools.cache
def obstacle() -> str | None:
    """Return the reason why this machine cannot run the C kernels, or None if it can."""
    try:
        library()
        parallel()
    except (_Unavailable, OSError) as error:
        return str(error)
    return None


@functools.cache
def library() -> ctypes.CDLL:
    """Return the kernels, from the cache folder if they have been compiled before."""
    sources = {path.name: path.read_text() for path in sorted(_SOURCES.glob("*.[ch]"))}
    # The compiler's macros tell its version, and all that it will use of this processor.
    macros = sorted(_compile(["-E", "-dM"], "").splitlines())
    name = digest({"sources": sources, "command": _command(), "macros": macros})[:32] + ".so"
    # The cache may be read-only, or on a file system that has no locks or runs no programs.
    with suppress(OSError, NotImplementedError):
        folder = private_cache() / "kernels"
        folder.mkdir(PRIVATE_FOLDER, exist_ok=True)
        status = folder.lstat()
        if status.st_uid == os.geteuid() and not status.st_mode & 0o022:  # only we put code there
            with FileLock(folder / "lock", _SECONDS, mode=PRIVATE_FILE):
                return _load(folder / name)
    with tempfile.TemporaryDirectory() as temporary:
        return _load(Path(temporary, name))


@functools.cache
def parallel() -> ctypes.c_void_p:
    """Return the function that starts a parallel region, from the framework's OpenMP if it has one.

    A runtime's threads spin for a while after their work, so a second one would fight for cores.
    """
    # One that is loaded only now must not spin against the framework's own threads either.
    policy = os.environ.get("OMP_WAIT_POLICY", "passive")
    for mode, name in itertools.product([os.RTLD_NOLOAD, os.RTLD_LOCAL], _OPENMP):
        with environment(OMP_WAIT_POLICY=policy), suppress(OSError, AttributeError):
            return ctypes.cast(ctypes.CDLL(name, mode).GOMP_parallel, ctypes.c_void_p)
    raise _Unavailable("there is no OpenMP library, such as the one in libgomp1")


def _load(path: Path) -> ctypes.CDLL:
    """Load the library at `path`, after building it if it is missing or damaged."""
    with suppress(OSError):
        if path.with_suffix(".sha256").read_bytes() == _checksum(path):
            return ctypes.CDLL(str(path))
    # As one unit, the files parse their headers once.
    unit = "".join(f'#include "{source.name}"\n' for source in sorted(_SOURCES.glob("*.c")))
    with tempfile.TemporaryDirectory(dir=path.parent) as drafts:
        draft = Path(drafts, path.name)
        _compile(["-I", str(_SOURCES), "-shared", "-o", str(draft), "-lm"], unit)
        draft.chmod(PRIVATE_FILE)
        draft.replace(path)
    path.with_suffix(".sha256").touch(PRIVATE_FILE)
    path.with_suffix(".sha256").write_bytes(_checksum(path))
    return ctypes.CDLL(str(path))


def _checksum(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


def _command() -> list[str]:
    """Return the compiler with its flags. A processor that CC names, as by -march, wins."""
    try:
        compiler, *words = shlex.split(os.environ.get("CC", "")) or ["cc"]
    except ValueError as error:
        raise _Unavailable(f"CC is no command ({error}); correct it, or unset it") from None
    flags = [word for word in words if word.startswith("-m")]
    return [compiler, *words, *_FLAGS, *flags]


def _compile(arguments: list[str], source: str) -> str:
    command = [*_command(), "-x", "c", "-", *arguments]
    fix = "install GCC or Clang, or name one in CC"
    try:
        done = subprocess.run(
            command, input=source, capture_output=True, errors="replace", timeout=_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _Unavailable(f"the C compiler {command[0]} does not run ({error}); {fix}") from None
    if done.returncode:
        lines = done.stderr.splitlines() or [f"status {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[-1])
        raise _Unavailable(f"the C compiler {command[0]} failed ({cause}); {fix}")
    return done.stdout
