"""A probabilistic language for tracking and time series, with checked inference plans.

`load`, `loads` and the decorator `model` return a `Model`, whose methods do all that the command line
does:

    model = planppl.load("tracker.ppl")
    assert model.check().satisfiable
    posterior = model.run(particles=2000, seed=1)

Each name is imported on first use, so `import planppl` loads neither the compiler nor NumPy.
"""

from planppl.diagnostics import Error, InferenceError, PlanError
lazy from planppl import psdd
lazy from planppl.api.evaluation.backtest_results import Backtest
lazy from planppl.api.evaluation.comparison import Comparison
lazy from planppl.api.exceptions import InternalError
lazy from planppl.api.function_model import FunctionModel, model
lazy from planppl.api.model import Model, compare, load, loads
lazy from planppl.api.options import EvaluationOptions, RunOptions, SimulateOptions, TuneOptions
lazy from planppl.api.results.groups import Groups
lazy from planppl.api.results.posterior import Posterior
lazy from planppl.api.streaming.group_stream import GroupStream
lazy from planppl.api.streaming.stream import Stream
lazy from planppl.checker.plan_search import Plans
lazy from planppl.checker.verdicts import Report

__version__ = "0.1.0"
__all__ = [
    "Backtest",
    "Comparison",
    "Error",
    "EvaluationOptions",
    "FunctionModel",
    "GroupStream",
    "Groups",
    "InferenceError",
    "InternalError",
    "Model",
    "PlanError",
    "Plans",
    "Posterior",
    "Report",
    "RunOptions",
    "SimulateOptions",
    "Stream",
    "TuneOptions",
    "compare",
    "load",
    "loads",
    "model",
    "psdd",
]


def __dir__() -> list[str]:
    """Return the public names, without the internal subpackages that have been imported."""
    return __all__
