"""A compiled program: its functions, and the tables to which their instructions refer."""

from collections.abc import Callable
from functools import cached_property

from planppl.bytecode.constants import Builtin
from planppl.bytecode.instructions import BytecodeFunction, Site
from planppl.diagnostics import Span
from planppl.frontend import Program


class BytecodeProgram:
    """The bytecode of `program`. It is empty until the compiler fills it.

    `lower_prelude_function` adds the prelude function of a given name to `functions`. Most programs use none,
    so `get_function` calls it on demand.
    """

    def __init__(
        self, program: Program, lower_prelude_function: Callable[[BytecodeProgram, str], None]
    ) -> None:
        self.program = program
        # The keys are `MAIN_FUNCTION_KEY`, "<module prefix><name>:<line>", and the names in the prelude.
        # That of a nested function also ends in ":<column>".
        self.functions: dict[str, BytecodeFunction] = {}
        self.spans: list[Span] = []
        self.sites: list[Site] = []
        # The key is the span of the call, so that the copies which loop fusion makes share one site.
        self.site_index_by_span: dict[Span, int] = {}
        # A global's key is the prefix of its module followed by its name.
        self.module_prefixes = {module: f"{index}." for index, module in enumerate(program.modules)}
        self._lower_prelude_function = lower_prelude_function

    @cached_property
    def builtin_names(self) -> frozenset[str]:
        """The built-ins that the program may call."""
        instructions = (*function.instructions for function in self.functions.values())
        constants = (
            *operand for item in instructions for operand in item.operands if isinstance(operand, tuple)
        )
        return frozenset(constant.tag for constant in constants if isinstance(constant, Builtin))

    @cached_property
    def uses_psdds(self) -> bool:
        """Whether the program may call a built-in that creates a PSDD."""
        return any(name.endswith("_psdd") for name in self.builtin_names)

    def get_function(self, key: str) -> BytecodeFunction:
        """Return the function `key`, lowering it first if it is a prelude function in its first use."""
        if key not in self.functions:
            self._lower_prelude_function(self, key)
        return self.functions[key]
