"""Build .venv from constraints.txt, with every framework that this machine can run.

Needs only the standard library and pip. Writes the installed backends to .venv/backends.
"""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV, TOOLS = ROOT / ".venv", ROOT / ".tools"
FLASH_ATTN = "flash-attn==2.8.3"


def succeeds(*command, **options):
    return subprocess.run([str(word) for word in command], cwd=ROOT, **options).returncode == 0


def get_uv():
    """Return the pinned uv, installed if need be. One on PATH may not know dependency groups."""
    uv = TOOLS / "bin" / "uv"
    if uv.exists():
        return uv
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pin = next(line for line in lines if line.startswith("uv=="))
    found = shutil.which("uv")
    if found and succeeds(found, "pip", "install", "--target", TOOLS, pin):
        return uv
    print(f"Installing {pin} into {TOOLS.name}")
    pip = ("-m", "pip", "install", "--quiet", pin)
    if succeeds(sys.executable, *pip, "--target", TOOLS) or (
        succeeds(sys.executable, "-m", "venv", TOOLS) and succeeds(TOOLS / "bin" / "python", *pip)
    ):
        return uv
    sys.exit("Could not install uv. Install it, or pip for python3, and run make setup again.")


def make_venv(uv):
    """Create the environment, and return why OneFlow cannot go into it, if it cannot."""

    def create(version, *flags, **variables):
        command = (uv, "venv", "--quiet", "--allow-existing", "--python", version, *flags, VENV)
        return succeeds(*command, env={**os.environ, **variables}, capture_output=True)

    reason = "it is built for Linux on x86-64 only"
    if (sys.platform, platform.machine()) == ("linux", "x86_64"):
        # pyenv hides the versions that are not selected. As a last resort uv downloads one.
        installed = ("3.10", "--no-python-downloads")
        if create(*installed) or create(*installed, PYENV_VERSION="3.10") or create("3.10"):
            return None
        reason = "its wheels stop at Python 3.10, which is not installed and could not be fetched"
    if not create(">=3.10,<3.14"):
        sys.exit("Found no Python from 3.10 to 3.13. Install one, and run make setup again.")
    return reason


def add_flash_attn(uv):
    """Install flash-attn's Python and Triton sources, uncompiled, for the tests to interpret."""
    variables = {"FLASH_ATTENTION_SKIP_CUDA_BUILD": "TRUE", "FLASH_ATTENTION_FORCE_BUILD": "TRUE"}
    # Uncached, or uv would hand this build to a later request for the real one.
    options = ("--python", VENV, "--no-build-isolation", "--no-deps", "--no-cache")
    if not succeeds(uv, "pip", "install", *options, FLASH_ATTN, env={**os.environ, **variables}):
        print("Going on without flash-attn, whose tests will fail.")


def main():
    uv = get_uv()
    reason = make_venv(uv)

    def install(backends):
        options = ("--python", VENV, "--compile-bytecode", "--constraint", "constraints.txt")
        extras = f".[{','.join(backends)}]"
        return succeeds(uv, "pip", "install", *options, "--group", "dev", "--editable", extras)

    backends = ["torch", "paddle"]
    if reason is None and install([*backends, "oneflow"]):
        backends.append("oneflow")
    elif install(backends):
        print(f"Going on without OneFlow: {reason or 'its installation failed, as shown above'}.")
    else:
        sys.exit("The installation failed, as shown above.")
    if sys.platform == "linux":
        add_flash_attn(uv)
    (VENV / "backends").write_text(",".join(backends) + "\n")
    print(f"Ready: {VENV.name} with {', '.join(backends)}")


if __name__ == "__main__":
    main()
