"""Rules out the smoother for most models, before any of its other modules is imported."""

import os

from planppl.inference.problem import InferenceProblem


def may_apply_smoother(problem: InferenceProblem) -> bool:
    """Return whether there is a native back end, and a loop of `problem` that both samples and observes."""
    loops = (*function.loops for function in problem.variables.bytecode.functions.values())
    return os.name == "posix" and any(loop.may_sample and loop.may_condition for loop in loops)
