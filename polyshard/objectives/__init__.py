"""The losses that training minimises. No code outside this folder tells one from another.

Such code uses only `objective.py`, `preparation.py`, `built_in.py`, `head_check.py` and
`definitions.py`.
"""
