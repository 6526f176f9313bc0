"""The standard library's module `logic`, for functions that `planppl.model` decorates."""

# Generated from stdlib/logic.ppl by `python -m planppl.frontend.python.stub_generator`.
# ruff: noqa: B006, E501, RUF100
# fmt: off

from planppl.language.values import Value, make_call_error


def exactly(k: Value, x: Value) -> Value:
    """Return whether exactly `k` elements of `x` are true."""
    raise make_call_error('exactly')


def at_most(k: Value, x: Value) -> Value:
    """Return whether at most `k` elements of `x` are true."""
    raise make_call_error('at_most')


def at_least(k: Value, x: Value) -> Value:
    """Return whether at least `k` elements of `x` are true."""
    raise make_call_error('at_least')


def implies(a: Value, b: Value) -> Value:
    """Return whether `a` is false or `b` is true."""
    raise make_call_error('implies')


def permutation(x: Value) -> Value:
    """Return whether `x` is a square matrix in row-major order with one true entry in each row and column."""
    raise make_call_error('permutation')
