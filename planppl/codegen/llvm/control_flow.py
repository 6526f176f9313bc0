"""Structured control flow for emitted code: conditionals, loops, switches and functions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps

from planppl.codegen.llvm.builder import (
    INT64,
    FunctionBuilder,
    LlvmValue,
    Operand,
    StackVariable,
)


@contextmanager
def emit_if(condition: LlvmValue, is_unlikely: bool = False) -> Iterator[None]:
    """Run the code emitted in the `with` block only if the scalar `condition` is nonzero."""
    builder = condition.builder
    end_label = builder.generate_name()
    builder.branch_unless(condition, end_label, is_unlikely)
    yield
    builder.start_block(end_label)


@contextmanager
def emit_while_loop(
    builder: FunctionBuilder, emit_condition: Callable[[], LlvmValue] | None = None
) -> Iterator[None]:
    """Repeat the code emitted in the `with` block while `emit_condition()` is nonzero, or indefinitely."""
    header_label = builder.start_block(builder.generate_name())
    end_label = builder.generate_name()
    if emit_condition:
        builder.branch_unless(emit_condition(), end_label)
    yield
    builder.emit_jump(header_label)
    builder.start_block(end_label)


@contextmanager
def emit_for_loop(stop: LlvmValue, stride: int = 1, start: Operand = 0) -> Iterator[LlvmValue]:
    """Repeat the code emitted in the `with` block for each index in `range(start, stop, stride)`."""
    builder = stop.builder
    counter = StackVariable(start if isinstance(start, LlvmValue) else builder.make_constant(start, INT64))
    with emit_while_loop(builder, lambda: counter.value < stop):
        index = counter.value
        yield index
        counter.value = index + stride


def emit_switch(selector: LlvmValue, case_count: int) -> Iterator[int]:
    """Yield each case in `range(case_count)` while its code is emitted. `selector` must be in that range."""
    builder = selector.builder
    labels = [builder.generate_name() for _ in range(case_count)]
    end_label, default_label = builder.generate_name(), builder.generate_name()
    targets = " ".join(f"{selector.llvm_type} {case}, label %{label}" for case, label in enumerate(labels))
    builder.body_lines.append(f"switch {selector}, label %{default_label} [{targets}]")
    builder.emit_label(default_label)
    builder.body_lines.append("unreachable")
    for case, label in enumerate(labels):
        builder.emit_label(label)
        yield case
        builder.body_lines.append(f"br label %{end_label}")
    builder.emit_label(end_label)


def native_function(inline: bool) -> Callable[[Callable[..., LlvmValue | None]], Callable[..., LlvmValue]]:
    """Return a decorator that turns an emitter into an internal LLVM function, which each use then calls.

    The function is defined once per module and combination of argument widths. `inline` forces or forbids
    its inlining.
    """

    def decorate_emitter(emit_body: Callable[..., LlvmValue | None]) -> Callable[..., LlvmValue]:
        @wraps(emit_body)
        def emit_call(*arguments: LlvmValue) -> LlvmValue:
            caller = arguments[0].builder
            name = ".".join(["planppl", emit_body.__name__, *(str(argument.width) for argument in arguments)])
            callee = caller.module.functions.get(name)
            if callee is None:
                parameter_types = [(argument.element_type, argument.width) for argument in arguments]
                attribute = "alwaysinline" if inline else "noinline"
                callee = FunctionBuilder(caller.module, name, parameter_types, "internal", attribute)
                callee.emit_return(emit_body(*callee.parameters))
            return_type, width = callee.return_type
            return caller.emit_call(name, return_type, *arguments, width=width)

        return emit_call

    return decorate_emitter
