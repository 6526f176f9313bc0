"""The input of every inference method."""

from collections.abc import Callable
from typing import NamedTuple

from planppl.checker.variables import VariableTable
from planppl.tracer.core.detached_values import NestedResult
from planppl.tracer.core.settings import TraceSettings
from planppl.tracer.interpreter.calls import ModelArguments


class InferenceProblem(NamedTuple):
    """Specify a model, the plan under which it runs (in `settings`), and its `arguments`."""

    variables: VariableTable
    settings: TraceSettings
    arguments: ModelArguments
    automatic_sites: frozenset[int] = frozenset()  # marked `sample` in `settings` by the automatic plan
    # Infers a nested `infer` from this problem, the inputs, the options and the call. A step needs that
    # while it is traced, but the methods are in a higher layer.
    infer_nested: Callable[..., NestedResult] | None = None
