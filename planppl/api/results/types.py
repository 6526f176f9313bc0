"""The types of the values that a run reports.

Each alias is evaluated lazily, so introspecting a signature imports no optional package.
"""

from typing import Any, Literal, NotRequired, TypedDict

lazy import matplotlib.figure
lazy import pandas
lazy import polars
lazy import xarray

# A result tree is a value of the program, made of lists, dicts, strings and None, with a dict of statistics
# or an array of draws in place of each number. Its structure depends on the program, so its type is dynamic.
type ResultTree = Any
type SimulatedRow = Any  # a cell, or a dict of cells by column name, depending on the program

type RunSummary = dict[str, ResultTree]  # the JSON object of `planppl run`
type PredictionSummary = dict[str, ResultTree]  # an item of its key `predictive`
type FrameBackend = Literal["pandas", "polars"]
type PandasFrame = pandas.DataFrame
type PolarsFrame = polars.DataFrame
type DataFrame = PandasFrame | PolarsFrame
type ArvizData = xarray.DataTree
type PlotFigure = matplotlib.figure.Figure


class Timing(TypedDict):
    """The duration of a run in seconds, excluding the loading of data."""

    compile_s: float  # checking, tracing and compilation
    run_s: float  # inference and the construction of summaries


class ViolationSummary(TypedDict):
    """A variable that is annotated `symbolic` but was sampled, and its line."""

    variable: str | None
    line: int | None


class WarningSummary(TypedDict):
    """A warning's diagnostic code, its message, and the variable or the rows that it concerns, if any."""

    code: str
    message: str
    variable: NotRequired[str]
    first_row: NotRequired[int]
    last_row: NotRequired[int]
