"""The error by which the surrogate smoother declines a model."""


class SurrogateUnsupportedError(Exception):
    """Report that the smoother does not apply to a model, or cannot fit it. Another method must run it."""
