"""The static types of the keywords of `Model`'s methods. `call_options` validates them at run time."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, TypedDict

lazy import distributed

type FilePath = str | os.PathLike[str]
type EngineName = Literal["ssi", "ds", "bp", "none"]
type MethodName = Literal["pf", "importance", "rejection", "enumerate", "mh", "pmmh", "hmc", "laplace"]
type ExecutorName = Literal["auto", "arrays", "looped", "native"]
type Scheduler = str | distributed.Client


class SimulateOptions(TypedDict, total=False):
    """The keywords of `Model.simulate`. `None` selects a keyword's default."""

    model: str | None
    """The model function, if no `infer` names one. The default is the program's last function."""
    arg: Mapping[str, object] | None
    """Arguments of the model function by name, such as `{"noise": 0.5}`."""
    seed: int | None
    """The random seed, which determines the result at any thread count. The default is random."""
    index: str | None
    """The column by which to sort and label the rows, or "none". The default is the first column of dates."""
    missing: Iterable[str | float] | str | float | None
    """Further markers of a missing cell, such as -999."""
    encoding: str | None
    """The encoding of a data file, such as "shift_jis"."""
    date_format: str | None
    """The format of the data's dates, in the syntax of `datetime.strptime`, such as "%d/%m/%Y"."""
    input_format: Literal["csv", "jsonl"] | None
    """The format of a text file. The default depends on the file's name."""


class TuneOptions(SimulateOptions, total=False):
    """The keywords of `Model.tune`. `None` selects a keyword's default."""

    engine: EngineName | None
    """The symbolic engine. The default is "ssi"."""
    threads: int | None
    """The number of CPU cores to use. The default is all."""
    progress: Callable[[float], object] | None
    """A function that is called with the completed fraction of the work."""


class EvaluationOptions(TuneOptions, total=False):
    """The keywords of `Model.backtest` and `compare`. `None` selects a keyword's default."""

    plan: Mapping[str, str] | None
    """Overrides of annotations: "symbolic", "sample" or "auto" by variable name."""
    force: bool | None
    """Whether to run a plan that `check` rejects, and report its violations."""
    particles: int | None
    """The number of particles."""


class RunOptions(EvaluationOptions, total=False):
    """The keywords of `Model.run` and `Model.stream`, except `by`. `None` selects a keyword's default."""

    method: MethodName | None
    """The inference method. Without `method` and `particles`, `run` chooses both adaptively."""
    samples: int | None
    """The number of samples, for the methods "rejection", "mh", "pmmh" and "hmc"."""
    resample_below: float | None
    """The effective sample size that triggers resampling, as a fraction of `particles`; 0.5 by default."""
    forecast: int | None
    """The number of rows of missing cells to append to the data."""
    future: object
    """The forecast's rows with their covariates, in place of `forecast`: a path, a frame, rows or columns."""
    quantiles: Iterable[float] | float | None
    """The levels, strictly between 0 and 1, of the quantiles to add to each number's summary."""
    covariance: bool | None
    """Whether to report the covariance of the numbers in the result and in each yield."""
    probabilities: bool | Literal["result"] | None
    """Whether a number with few integer values gets their probabilities. "result" omits series."""
    predictive: bool | None
    """Whether to report the prediction of each observation given the earlier ones."""
    executor: ExecutorName | None
    """The executor of traced steps. The default, "auto", chooses one for each step."""
    save_state: FilePath | None
    """The file in which to save the filter's state after the last row."""
    resume: FilePath | None
    """The saved state to continue from. The data then holds only the new rows."""
    overwrite: bool | None
    """Whether `save_state` may replace a state whose rows this run lacks."""
    allow_repeated_rows: bool | None
    """Whether the data of a resumed run may begin with the rows that the state was last saved with."""
    on_error: Literal["stop", "skip"] | None
    """What a row that fails does. "skip" gives a warning, and goes on from the state before that row."""
    row_diagnostics: bool | None
    """Whether each yield becomes a dict of `yield`, `row`, `log_likelihood` and `ess`."""
    plot: FilePath | None
    """The .png or .svg file in which to plot the result."""
    plot_xy: Sequence[str] | None
    """The names of two series, as a pair or as "X,Y". `plot` then shows their track in the plane."""
    plot_diagnostics: FilePath | None
    """The .png or .svg file in which to plot the diagnostics of the one-step predictions."""
    scheduler: Scheduler | None
    """The Dask scheduler that runs the groups of `by`: an address or a `distributed.Client`."""
    explain: bool | None
    """Whether `run` prints `Posterior.explanation`."""
