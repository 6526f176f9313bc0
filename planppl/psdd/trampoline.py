"""Memoized recursion on an explicit stack, for circuits and formulas deeper than Python's recursion limit."""

from collections.abc import Callable, Generator, Hashable


def run_trampolined[KeyT: Hashable, ResultT](
    function: Callable[[KeyT], Generator[KeyT, ResultT, ResultT]],
    key: KeyT,
    should_reuse: Callable[[], bool] = lambda: True,
    memo: dict[KeyT, ResultT] | None = None,
) -> ResultT:
    """Return the result of `function(key)`, in which `yield argument` is the call `function(argument)`.

    A recursive call returns its memoized result whenever `should_reuse()` is true. Runs may share `memo`.
    """
    memo = {} if memo is None else memo
    stack = [(key, function(key))]
    pending_result: list[ResultT] = []  # empty, or the value to send to the generator on top of the stack
    while stack:
        caller_key, generator = stack[-1]
        try:
            callee_key = generator.send(pending_result.pop()) if pending_result else next(generator)
        except StopIteration as stop:
            stack.pop()
            memo[caller_key] = stop.value
            pending_result.append(stop.value)
            continue
        if callee_key in memo and should_reuse():
            pending_result.append(memo[callee_key])
        else:
            stack.append((callee_key, function(callee_key)))
    return pending_result.pop()
