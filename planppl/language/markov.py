"""The standard library's module `markov`, for functions that `planppl.model` decorates."""

# Generated from stdlib/markov.ppl by `python -m planppl.frontend.python.stub_generator`.
# ruff: noqa: B006, E501, RUF100
# fmt: off

from planppl.language.values import Value, make_call_error


def markov_step(state: Value, transitions: Value) -> Value:
    """Return the successor of `state`, an index from 0. `transitions[i][j]` is the probability of j after i."""
    raise make_call_error('markov_step')
