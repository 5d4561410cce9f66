"""What every backend must pass: python -m polyshard_conformance BACKEND [pytest's options]."""
