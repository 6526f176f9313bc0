"""The data of a diagnostic, and the exceptions that carry diagnostics to the caller."""

from typing import NamedTuple

NO_SPAN = -1  # the span index of something that has no source location


class Source(NamedTuple):
    """A file: its `name` as the user gave it, and its `text`, or "" if that is not available."""

    name: str
    text: str = ""


class Span(NamedTuple):
    """A range of `source`, with an exclusive end. Lines and columns count from 1, and columns in characters.

    A `column` of 0 denotes the whole line, and a `line` of 0 the whole file.
    """

    source: Source
    line: int
    column: int = 0
    end_line: int = 0
    end_column: int = 0

    @property
    def location(self) -> str:
        """Return "name:line", or the name alone if the span is the whole file."""
        return f"{self.source.name}:{self.line}" if self.line else self.source.name

    @property
    def text(self) -> str:
        """Return the source text that the span covers, joined into one line."""
        lines = self.source.text.split("\n")[self.line - 1 : self.end_line]
        if not lines:
            return ""
        lines[-1] = lines[-1][: self.end_column - 1]
        lines[0] = lines[0][self.column - 1 :]
        return " ".join(line.strip() for line in lines)


class Label(NamedTuple):
    """A secondary location of a diagnostic, with a `message` that explains its relevance."""

    span: Span
    message: str


class Edit(NamedTuple):
    """The replacement of the text of `span`."""

    span: Span
    replacement: str


class Fix(NamedTuple):
    """A change of plan annotations that the checker has verified."""

    message: str
    plan: dict[str, str]  # the new choice for each variable that changes
    edits: tuple[Edit, ...]


class Diagnostic(NamedTuple):
    """An error or a warning."""

    code: str  # a stable identifier, listed in docs/diagnostics.md
    message: str
    span: Span | None = None
    severity: str = "error"  # "error", "warning" or "note"
    label: str = ""  # shown under the span
    related: tuple[Label, ...] = ()
    cause: str = ""
    variable: str | None = None  # the name of the random variable that it concerns
    fix: Fix | None = None
    rows: tuple[int, int] | None = None  # the first and the last data row that it concerns, from 0

    def __str__(self) -> str:
        return f"{self.span.location}: {self.message}" if self.span else self.message


class Error(Exception):
    """A program, its data or the arguments of a call are invalid. `diagnostics` has the details."""

    exit_status = 2

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.diagnostics = diagnostics

    def __str__(self) -> str:
        return "\n".join(map(str, self.diagnostics))


class PlanError(Error):
    """The inference plan is not satisfiable."""

    exit_status = 1


class InferenceError(Error):
    """Inference failed, for example because every particle has weight zero."""

    exit_status = 3


def make_error(code: str, message: str, span: Span | None = None) -> Error:
    """Return an `Error` with one diagnostic, which has `code`, `message` and `span`."""
    return Error(Diagnostic(code, message, span))
