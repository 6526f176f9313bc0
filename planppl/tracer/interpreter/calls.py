"""Calls: argument binding for functions, built-ins and the model, and the call stack.

A call has one sequence of `arguments`. Its `keywords` are the names of the trailing ones.
"""

from collections.abc import Mapping, Sequence

from planppl.bytecode.instructions import BytecodeFunction
from planppl.tracer.core.dict_keys import format_key
from planppl.tracer.core.errors import ProgramError
from planppl.tracer.core.host import ModelArgument
from planppl.tracer.core.state import CallFrame, MaskedPath
from planppl.tracer.core.trace import Trace
from planppl.tracer.core.traversal import walk_values
from planppl.tracer.core.type_checks import is_list
from planppl.tracer.core.values import UNSET, Function, ListValue, Value
from planppl.tracer.interpreter.builtin_functions import BUILTINS, load_data_value
from planppl.tracer.operations.abstract_lists import copy_folded_frame

# Call frames. The limit turns unbounded recursion into an error.
MAX_CALL_DEPTH = 1000

# The arguments that the caller of inference passes to the model, by parameter name or index.
type ModelArguments = Mapping[str | int, ModelArgument]


def _match_parameters(
    function_name: str, parameter_names: Sequence[str], arguments: Sequence[Value], keywords: Sequence[str]
) -> list[Value]:
    """Return the argument for each of `parameter_names`, or `UNSET` where the call passes none."""
    positional_count = len(arguments) - len(keywords)
    if positional_count > len(parameter_names):
        raise ProgramError(
            f"`{function_name}` takes at most {len(parameter_names)} arguments, "
            f"but is given {positional_count}",
            "wrong-arguments",
        )
    values = [*arguments[:positional_count], *[UNSET] * (len(parameter_names) - positional_count)]
    for keyword, value in zip(keywords, arguments[positional_count:], strict=True):
        if keyword not in parameter_names:
            raise ProgramError(f"`{function_name}` has no parameter `{keyword}`", "wrong-arguments")
        index = parameter_names.index(keyword)
        if values[index] is not UNSET:
            raise ProgramError(f"`{function_name}` is given `{keyword}` twice", "wrong-arguments")
        values[index] = value
    return values


def _apply_defaults(function: BytecodeFunction, callee: Function, values: list[Value]) -> list[Value]:
    """Return `values`, one per parameter of `callee`, with its default in place of each `UNSET`."""
    default_count = len(callee.components) - len(function.captured_names)
    defaults = [*[UNSET] * (len(values) - default_count), *callee.components[:default_count]]
    return [default if value is UNSET else value for value, default in zip(values, defaults, strict=True)]


def _require_arguments(function_name: str, required_names: Sequence[str], values: Sequence[Value]) -> None:
    for name, value in zip(required_names, values, strict=False):
        if value is UNSET:
            raise ProgramError(f"`{function_name}` is missing `{name}`", "wrong-arguments")


def bind_call_arguments(
    function: BytecodeFunction, callee: Function, arguments: Sequence[Value], keywords: Sequence[str]
) -> list[Value]:
    """Return the initial registers for a call of `callee`, whose bytecode is `function`."""
    name = function.name.rpartition(".")[2]
    values = _apply_defaults(
        function, callee, _match_parameters(name, function.parameters, arguments, keywords)
    )
    _require_arguments(name, function.parameters, values)
    values += callee.components[len(callee.components) - len(function.captured_names) :]
    return values + [UNSET] * (len(function.register_names) - len(values))


def push_call_frame(
    trace: Trace, callee: Function, arguments: Sequence[Value], keywords: Sequence[str]
) -> None:
    """Enter `callee` under the caller's mask, and clear the caller's dead registers."""
    frames = trace.state.frames
    function = trace.bytecode.get_function(callee.tag)
    if len(frames) > MAX_CALL_DEPTH:
        raise ProgramError(
            f"calls are limited to a depth of {MAX_CALL_DEPTH:,}: check that this recursion terminates",
            "too-deep",
        )
    registers = bind_call_arguments(function, callee, arguments, keywords)
    caller = frames[-1]
    caller_path = caller.paths[0]
    live_registers = caller.function.get_live_registers(caller_path.pc + 1)
    caller_path.registers = caller.make_registers(
        (register, caller_path.registers[register]) for register in live_registers
    )
    frames.append(CallFrame(function, [MaskedPath(0, caller_path.mask, registers)]))
    trace.decisions.clear()


def pop_call_frame(trace: Trace) -> None:
    """Leave the innermost function, so that its caller's frame is the last.

    In the checker, folded frames stand for any number of recursive calls. The checker then explores a return
    to a copy of each folded frame, and a return to the outermost of those calls.
    """
    frames = trace.state.frames
    folded_count = frames[-2].folded_frame_count
    if folded_count:
        distance = int(trace.specialize_on(trace.make_unknown(), range(folded_count + 1)))
        if distance:
            frames[-1] = copy_folded_frame(trace, trace.state, frames[-1 - distance])
            return
    del frames[-max(folded_count, 1) :]
    frames[-1].folded_frame_count = 0


def call_builtin(trace: Trace, name: str, arguments: Sequence[Value], keywords: Sequence[str]) -> Value:
    """Return the result of the built-in `name`."""
    signature, function = BUILTINS[name]
    if keywords and set(keywords) <= set(signature.keyword_only_names):
        options = dict(zip(keywords, arguments[-len(keywords) :], strict=True))
        return function(trace, *bind_builtin_arguments(name, arguments[: -len(keywords)], ()), **options)
    return function(trace, *bind_builtin_arguments(name, arguments, keywords))


def bind_builtin_arguments(name: str, arguments: Sequence[Value], keywords: Sequence[str]) -> Sequence[Value]:
    """Return `arguments` by position for the built-in `name`, with None for a skipped optional one."""
    parameter_names, required_count, is_variadic, _ = BUILTINS[name].signature
    has_too_many = len(arguments) > len(parameter_names) and not is_variadic
    if keywords or len(arguments) < required_count or has_too_many:
        values = _match_parameters(name, parameter_names, arguments, keywords)
        _require_arguments(name, parameter_names[:required_count], values)
        while values[-1] is UNSET:
            values.pop()
        arguments = [None if value is UNSET else value for value in values]
    return arguments


def _convert_to_python(value: Value) -> object:
    """Return `value`, which contains only literals, with Python's lists and dicts."""
    if isinstance(value, ListValue):
        items = list(map(_convert_to_python, value.items))
        return items if value.keys is None else dict(zip(map(format_key, value.keys), items, strict=True))
    return tuple(map(_convert_to_python, value)) if isinstance(value, tuple) else value


def _convert_from_python(trace: Trace, value: object) -> Value:
    """Return the Python literal `value` as a value of the program."""
    if isinstance(value, dict):
        return trace.allocate_list(
            (_convert_from_python(trace, item) for item in value.values()), keys=list(map(str, value))
        )
    if isinstance(value, (list, tuple)):
        items = [_convert_from_python(trace, item) for item in value]
        return trace.allocate_list(items) if isinstance(value, list) else tuple(items)
    assert value is None or isinstance(value, (int, float, str))
    return value


def _contains_only_literals(root: Value) -> bool:
    """Return whether `root` consists of literals in tuples, dicts and lists whose items are all resident."""
    return all(
        value is None
        or isinstance(value, (int, float, str, tuple))
        or (isinstance(value, ListValue) and not value.is_array and value.prefix_length is None)
        for value in walk_values([root])
    )


def bind_model_arguments(
    trace: Trace, model: Function, arguments: Sequence[Value], keywords: Sequence[str]
) -> list[Value]:
    """Return a value for each parameter of `model`: the host's, else that in `infer`, else the default.

    A list of literals becomes data, and so does a tuple or a float as the first argument, so that no verdict
    of the checker depends on its contents.
    """
    function = trace.bytecode.get_function(model.tag)
    values = _match_parameters(function.name, function.parameters, arguments, keywords)
    defaults = _apply_defaults(function, model, [UNSET] * len(values))
    for index, name in enumerate(function.parameters):
        is_required = values[index] is UNSET and defaults[index] is UNSET
        argument_kind, source = trace.host.get_argument(index, name, is_required) or ("absent", None)
        value = _convert_from_python(trace, source) if argument_kind == "value" else values[index]
        may_be_data = is_list(value) or (index == 0 and isinstance(value, (tuple, float)))
        if argument_kind == "data":
            value = load_data_value(trace, index, source)
        elif may_be_data and _contains_only_literals(value) and not trace.settings.copies_data:
            value = load_data_value(trace, index, _convert_to_python(value))
        elif value is UNSET and defaults[index] is UNSET:
            option = "--data FILE" if index == 0 else f"--arg {name}=VALUE"
            raise ProgramError(
                f"the model `{function.name}` needs `{name}`: pass it in `infer`, or with {option}",
                "missing-argument",
            )
        values[index] = value
    return _apply_defaults(function, model, values)
