"""The description of a function's scope that the passes on its loops need."""

import ast
from collections.abc import Callable, Sequence, Set
from typing import NamedTuple

from planppl.compiler.analysis.effects import EffectQuery


class FunctionScope(NamedTuple):
    """Describe the names that one function's body can use."""

    parameters: Sequence[str]  # and the captured variables
    local_names: Set[str]
    is_builtin: Callable[[str], bool]
    find_helper: Callable[[str], ast.FunctionDef | None]  # the function that a call of a name may inline
    compute_effects: EffectQuery
