"""The tests that every backend must pass.

Run them with: python -m polyshard_conformance BACKEND [pytest's options]
"""
