"""Gather into .tools/site the small packages that `make gpu` needs on a machine with no network.

That machine brings its own torch and transformers. This needs only the standard library and pip.
"""

from __future__ import annotations

import argparse
import re
import shutil
import sys
import tempfile
from pathlib import Path

from gpu_check import ROOT, SITE
from gpu_check.packages import OWN, small_requirements
from make_venv import get_uv, succeeds


def python_version(text: str) -> str:
    if not re.fullmatch(r"3\.[1-9]\d", text):
        raise argparse.ArgumentTypeError(f"is {text!r}; give 3.10 or later, such as 3.12")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--python", type=python_version, default="3.12", help="the target's version"
    )
    parser.add_argument(
        "--platform", default="x86_64-manylinux_2_28", help="the target's platform, as uv names it"
    )
    options = parser.parse_args()
    uv = get_uv()
    target = ["--python-version", options.python, "--python-platform", options.platform]
    target += ["--python", sys.executable, "--only-binary", ":all:", "--quiet"]
    SITE.parent.mkdir(exist_ok=True)
    # Build the new folder beside the old one, which is replaced only once the new one is whole.
    with tempfile.TemporaryDirectory(dir=SITE.parent) as folder:
        wanted, pins, new = (Path(folder, name) for name in ("wanted.in", "pins.txt", "site"))
        wanted.write_text("\n".join(small_requirements()))
        resolve = [wanted, "--constraint", "constraints.txt", "--output-file", pins]
        resolve += [f"--no-emit-package={name}" for name in OWN]
        install = ["--no-deps", "--link-mode=copy", "--target", new, "--requirement", pins]
        for verb, arguments in (("compile", resolve), ("install", install)):
            if not succeeds(uv, "pip", verb, *target, *arguments):
                sys.exit("Gathering failed, as shown above. It needs a package index.")
        shutil.rmtree(new / "bin", ignore_errors=True)  # its scripts name this machine's Python
        if SITE.exists():
            SITE.rename(Path(folder, "old"))
        new.rename(SITE)
    size = sum(path.stat().st_size for path in SITE.rglob("*") if path.is_file())
    print(
        f"{SITE.relative_to(ROOT)} has {len(list(SITE.glob('*.dist-info')))} packages "
        f"({size / 2**20:.0f} MiB) for Python {options.python} on {options.platform}. "
        "Bring it with the checkout, and `make gpu` finds it."
    )


if __name__ == "__main__":
    main()
