"""Traces the probabilistic primitives: distribution constructors, `sample`, and conditioning."""
