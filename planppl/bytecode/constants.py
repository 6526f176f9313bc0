"""The values that instructions hold as constant operands."""

import math
from collections.abc import Hashable
from typing import Never

BUILTIN_CONSTANTS = frozendict(pi=math.pi, inf=math.inf)
UNSET = sentinel("UNSET")  # the content of an unassigned register or box


class CompoundValue[Component]:
    """An immutable value with a hashable `tag` and a tuple of `components`, which are values themselves."""

    __slots__ = ("components", "tag")

    def __init__(self, tag: Hashable, *components: Component) -> None:
        self.tag = tag
        self.components = components


class Builtin(CompoundValue[Never]):
    """A built-in function, whose name is the `tag`."""

    __slots__ = ()
    tag: str


type Constant = bool | int | float | str | Builtin | UNSET | None
