"""Hypothesis, with the same few examples on every run."""

import hypothesis


def given(*strategies, examples=40):
    settings = hypothesis.settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=examples,
        suppress_health_check=[hypothesis.HealthCheck.too_slow],
    )
    return lambda test: settings(hypothesis.given(*strategies)(test))
