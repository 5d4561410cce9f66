"""The parts of `make gpu`. They import no framework, so that they can report on a broken one."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SITE = ROOT / ".tools" / "site"  # written by `make gpu-packages`
CACHE = ROOT / ".tools" / "gpu-cache"  # compiled kernels, kept from one command to the next
