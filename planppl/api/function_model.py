"""`planppl.model`, the decorator that makes a `Model` from the source code of a Python function."""

from collections.abc import Callable
from functools import update_wrapper
from types import FunctionType
from typing import override

from planppl.api.exceptions import translate_exceptions
from planppl.api.loaded_program import LoadedProgram
from planppl.api.model import Model
from planppl.diagnostics import make_error
from planppl.frontend.python.bindings import UnsupportedValueError
from planppl.frontend.python.linker import link_functions
from planppl.frontend.python.live_objects import FunctionWrapper, define_function
from planppl.tracer.interpreter.builtin_functions import get_builtin_signatures
lazy from planppl.language.values import Value
lazy from planppl.support.option_validation import make_option_error


class FunctionModel[**Parameters](Model, FunctionWrapper):
    """The `Model` of a Python function. Another such function may call it, but Python cannot.

    As in a call by Python, each method uses the present values of the function's global names. A stream and
    a pickle keep those from when they were made.
    """

    def __init__(self, function: FunctionType) -> None:
        update_wrapper(self, function, ("__module__", "__name__", "__qualname__", "__doc__"), ())

    @property
    def _loaded(self) -> LoadedProgram:  # type: ignore[override]  # it is computed, so it cannot be assigned
        function: FunctionType = vars(self)["__wrapped__"]  # mypy takes the attribute for a method
        linked = link_functions([define_function(function)], get_builtin_signatures())
        return LoadedProgram.from_fragments(linked.fragments)

    @override
    def __repr__(self) -> str:
        return f"<planppl.Model {self.__wrapped__.__qualname__}>"

    @override
    def __reduce__(self) -> tuple[type[Model], tuple[LoadedProgram]]:
        return Model, (self._loaded,)

    def __call__(self, *arguments: Parameters.args, **keywords: Parameters.kwargs) -> Value:
        name = self.__wrapped__.__name__
        message = f"only another model can call `{name}`: write `{name}.run(data, arg={{...}})`"
        raise make_error("called-from-python", message)


@translate_exceptions
def model[**Parameters](function: Callable[Parameters, object]) -> FunctionModel[Parameters]:
    """Return the `Model` of `function`, whose source code must be in a file or a notebook cell.

    Python never calls `function`. It may use the names of `planppl.language`, other models, plain functions
    in the language's subset, and global numbers, lists and arrays. Its first parameter takes the data.
    """
    if not isinstance(function, FunctionType):
        raise make_option_error("function", "a Python function", function)
    try:
        define_function(function)  # reads the source now, before its file can change
    except UnsupportedValueError as error:
        raise make_error("unsupported-value", f"`{function.__name__}` {error}") from None
    return FunctionModel(function)
