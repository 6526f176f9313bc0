"""The exceptions by which an instruction requests an action from the interpreter or from the run."""

from collections.abc import Sequence

from planppl.ir.dataflow import IrValue
from planppl.tracer.core.settings import TraceSettings
from planppl.tracer.core.values import ListValue, Value


class ControlSignal(Exception):
    """Interrupt an instruction that cannot complete yet. It has had no effect, so it may be retried."""


class SplitOnMask(ControlSignal):
    """Request that the running particles be split from those that the mask excludes."""


class SplitOnValue(ControlSignal):
    """Request that the particles be split by `split_value`. The checker explores each of `candidates`."""

    def __init__(self, split_value: IrValue, candidates: Sequence[float]) -> None:
        self.split_value = split_value
        self.candidates = candidates


class EnumerateSupport(ControlSignal):
    """Request that each particle be replaced by one for each integer from `low` to `high` inclusive."""

    def __init__(self, low: IrValue, high: IrValue) -> None:
        self.low = low
        self.high = high


class EndStep(ControlSignal):
    """Request a step boundary before the instruction."""


class AwaitInput(ControlSignal):
    """Suspend the program until the stream has another row."""


class MaterializeHistory(ControlSignal):
    """Request the list items that have been spilled to the tape."""


class UnpadList(ControlSignal):
    """Request that the padded list `container` become an ordinary one, with a literal length."""

    def __init__(self, container: ListValue) -> None:
        self.container = container


class CallPrelude(ControlSignal):
    """Request that the prelude function `function_name` compute the instruction's result from `arguments`."""

    def __init__(self, function_name: str, *arguments: Value) -> None:
        self.function_name = function_name
        self.arguments = arguments


class RestartRun(Exception):
    """Request that the run start again from the beginning, under `settings`."""

    def __init__(self, settings: TraceSettings) -> None:
        self.settings = settings
