"""The exception for a program that has no differentiable density."""


class UnsupportedDensityError(Exception):
    """Report why a program has no differentiable density. The message is a clause, to follow "since"."""
