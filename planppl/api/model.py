"""`Model`, the entry point of the Python interface. Only inference imports NumPy, SciPy and llvmlite."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Unpack, overload

from planppl.api.exceptions import translate_exceptions
from planppl.api.loaded_program import LoadedProgram
from planppl.checker.verdicts import Report
from planppl.diagnostics import Source
from planppl.frontend import read_source
from planppl.frontend.sources import is_python_file
lazy from planppl.api.call_options import (
    EVALUATION_OPTION_NAMES,
    SIMULATE_OPTION_NAMES,
    TUNE_OPTION_NAMES,
    CallOptions,
)
lazy from planppl.api.dispatch import create_stream, run_model
lazy from planppl.api.evaluation.backtest import run_backtest
lazy from planppl.api.evaluation.backtest_results import Backtest
lazy from planppl.api.evaluation.comparison import Comparison, compare_programs
lazy from planppl.api.options import (
    EngineName,
    EvaluationOptions,
    FilePath,
    RunOptions,
    SimulateOptions,
    TuneOptions,
)
lazy from planppl.api.psdd_constraints import build_constraint_formula
lazy from planppl.api.python_files import load_python_file
lazy from planppl.api.results.groups import Groups
lazy from planppl.api.results.posterior import Posterior
lazy from planppl.api.simulation import SimulatedRows, simulate_dataset
lazy from planppl.api.streaming.group_stream import GroupStream
lazy from planppl.api.streaming.stream import Stream
lazy from planppl.api.tuning import TuningResult, tune_model
lazy from planppl.checker.plan_search import Plans
lazy from planppl.data.table import Table
lazy from planppl.psdd.formula import Formula
lazy from planppl.support.option_validation import make_option_error


@translate_exceptions
def load(path: FilePath) -> Model:
    """Return the model in the file at `path`. Its imports and data files are relative to its directory.

    A .py file is not run: its models are its top-level functions with the decorator `model`.
    Raises `Error` if the file cannot be read, or has a syntax error or an undefined name.
    """
    if not isinstance(path, str | os.PathLike):
        raise make_option_error("path", "the path of a program", path)
    if is_python_file(path):
        return Model(load_python_file(os.fspath(path)))
    return Model(LoadedProgram(read_source(path), Path(path).parent))


@translate_exceptions
def loads(text: str, name: str = "<string>", directory: FilePath = ".") -> Model:
    """Return the model whose source code is `text`, as `load` does for a file.

    Diagnostics call the program `name`. Its imports and data files are relative to `directory`.
    """
    if not isinstance(text, str):
        raise make_option_error("text", "a string of source code", text)
    if not isinstance(name, str):
        raise make_option_error("name", "a string", name)
    if not isinstance(directory, str | os.PathLike):
        raise make_option_error("directory", "the path of a directory", directory)
    return Model(LoadedProgram(Source(name, text), Path(directory)))


@translate_exceptions
def compare(
    models: Iterable[Model | FilePath], data: object = None, **options: Unpack[EvaluationOptions]
) -> Comparison:
    """Run each of `models`, a `Model` or the path of one, and rank them by their evidence.

    `data` and the keywords are as in `Model.backtest`, and apply to every model. Raises `Error` unless the
    models observe the same values: the densities of `y` and of `log(y)`, for example, are not comparable.
    """
    items = list(models) if isinstance(models, Iterable) and not isinstance(models, str) else []
    if len(items) < 2 or not all(isinstance(item, Model | str | os.PathLike) for item in items):
        raise make_option_error("models", "at least two models or paths", models)
    call, programs = CallOptions(options, EVALUATION_OPTION_NAMES), []
    for item in items:
        loaded = (item if isinstance(item, Model) else load(item))._loaded
        programs.append((getattr(item, "__name__", loaded.program.main_module.source.name), loaded))
    return compare_programs(programs, data, call)


class Model:
    """A program to check, run, stream, backtest, tune or simulate. `load` and `loads` create one.

    A model holds no state between calls, and can be pickled. Its methods raise `Error` for a problem in the
    program, the data or the call, and `InternalError` for a bug in planppl.
    """

    def __init__(self, loaded: LoadedProgram) -> None:
        self._loaded = loaded

    def __repr__(self) -> str:
        return f"<planppl.Model {self._loaded.program.main_module.source.name}>"

    @translate_exceptions
    def check(
        self, plan: Mapping[str, str] | None = None, engine: EngineName = "ssi", model: str | None = None
    ) -> Report:
        """Prove that no run, on any data, samples a variable that is annotated `symbolic`.

        `plan` overrides annotations, as "symbolic", "sample" or "auto" by variable name. `engine` is the
        symbolic engine. `model` is the model function if no `infer` names one; the default is the last.

        The report has `satisfiable` (None if the program has an error), `diagnostics`, and the inferred
        `plan`: "symbolic", "sample" or "dynamic" by variable name. An unsatisfiable plan raises no exception.
        """
        return self._loaded.create_verdict(plan, engine, model).build_report()

    @translate_exceptions
    def plans(self, engine: EngineName = "ssi", model: str | None = None) -> Plans:
        """Search for the maximal satisfiable plans. `engine` and `model` are as in `check`.

        The result has `plans`, each a valid `plan` option, and `partial`, which is true if the search
        reached its limit.
        """
        return self._loaded.create_verdict(None, engine, model).search_plans()

    @overload
    def run(self, data: object = None, *, by: None = None, **options: Unpack[RunOptions]) -> Posterior: ...

    @overload
    def run(self, data: object = None, *, by: str, **options: Unpack[RunOptions]) -> Groups: ...

    @translate_exceptions
    def run(
        self, data: object = None, *, by: str | None = None, **options: Unpack[RunOptions]
    ) -> Posterior | Groups:
        """Check the plan, run inference, and return the `Posterior`, or with `by` the `Groups`.

        `data` is a path, a list of rows, a NumPy array, or a pandas or polars frame. It replaces the file of
        the program's `read_csv`, or else is the model's first argument. Without it, the program's `infer`
        runs as written. Every keyword is optional, and None selects its default:

            by              a column; inference runs separately on the rows of each of its values
            model           the model function, if no `infer` names one (default: the last function)
            arg             arguments of the model function by name, such as {"noise": 0.5}
            plan            overrides of annotations: "symbolic", "sample" or "auto" by variable name
            engine          the symbolic engine: "ssi" (the default), "ds", "bp" or "none"
            force           whether to run a plan that `check` rejects, and report its violations
            method          "pf", "importance", "rejection", "enumerate", "mh", "pmmh", "hmc" or "laplace"
            particles       the particle count; without it and `method`, both are chosen adaptively
            samples         the sample count of "rejection", "mh", "pmmh" and "hmc"
            seed            the random seed, which determines the result at any thread count
            threads         the number of CPU cores to use (default: all)
            resample_below  the effective sample size that triggers resampling, as a fraction of the
                            particle count (default: 0.5)
            forecast        the number of rows of missing cells to append to the data
            future          those rows with their covariates, in place of `forecast`
            index           the column that sorts and labels the rows, or "none" (default: the first of dates)
            missing         further markers of a missing cell, such as [-999]
            encoding        the encoding of a data file, such as "shift_jis"
            date_format     the format of the data's dates, such as "%d/%m/%Y"
            input_format    "csv" or "jsonl" (default: from the file's name)
            quantiles       the levels of the quantiles to add to each number's summary
            covariance      whether to report the covariance of the numbers in the result and in each yield
            probabilities   whether each number with at most 64 integer values gets their probabilities;
                            "result" leaves out yields and histories, which costs less
            predictive      whether to report the prediction of each observation, as in `Posterior.predictive`
            save_state      the file in which to save the filter's state after the last row
            resume          the saved state to continue from; `data` then holds only the new rows
            overwrite       whether `save_state` may replace a state whose rows this run lacks
            allow_repeated_rows
                            whether `data` may begin with the rows that `resume` was last saved with
            on_error        "stop" (the default), or "skip" to go on from the state before a row that fails
            row_diagnostics whether each yield becomes a dict of `yield`, `row`, `log_likelihood` and `ess`
            plot            the .png or .svg file in which to plot the result
            plot_xy         the names of two series, whose track in the plane `plot` then shows
            plot_diagnostics
                            the .png or .svg file in which to plot the one-step errors and their calibration
            scheduler       the Dask scheduler for the groups of `by`: an address or a `distributed.Client`
            executor        "auto" (the default), "arrays", "looped" or "native"
            progress        a function that is called with the completed fraction of the work
            explain         whether to print the posterior's `explanation`

        `save_state` and `resume` have the restrictions of `stream`. Raises `PlanError` if the checker rejects
        the plan, and `InferenceError` if inference fails, as when every particle has weight zero.
        """
        return run_model(self._loaded, data, CallOptions({**options, "by": by}))

    @overload
    def stream(self, *, by: None = None, **options: Unpack[RunOptions]) -> Stream: ...

    @overload
    def stream(self, *, by: str, **options: Unpack[RunOptions]) -> GroupStream: ...

    @translate_exceptions
    def stream(self, *, by: str | None = None, **options: Unpack[RunOptions]) -> Stream | GroupStream:
        """Return a `Stream`, which filters rows as they arrive, or with `by` a `GroupStream`.

        The model must read its data in one `for` loop. The keywords are those of `run`, except that `method`
        must be "pf", "importance" or "enumerate", `samples` and `scheduler` are invalid, and `explain` has no
        effect. Without `particles` and `method`, the stream adapts its method and its size. `forecast`,
        `save_state` and the plots take effect in `finish`.
        """
        return create_stream(self._loaded, CallOptions({**options, "by": by}))

    @translate_exceptions
    def backtest(
        self,
        data: object = None,
        *,
        horizon: int,
        origins: int,
        stride: int | None = None,
        plot: FilePath | None = None,
        **options: Unpack[EvaluationOptions],
    ) -> Backtest:
        """Forecast `horizon` rows from each of several origins, and score the forecasts against the data.

        There are `origins` origins, `stride` rows apart (by default `horizon`), and the last is `horizon`
        rows before the end. Each sees only the earlier observations, and the later covariates. `plot` is a
        .png or .svg file for the forecasts. `data` and the keywords `model`, `arg`, `plan`, `engine`,
        `force`, `particles`, `seed`, `threads` and `progress`, and those that read the data, are as in `run`.
        """
        call = CallOptions({**options, "plot": plot}, (*EVALUATION_OPTION_NAMES, "plot"))
        return run_backtest(self._loaded, data, call, horizon, origins, stride)

    @translate_exceptions
    def tune(self, data: object = None, budget: float = 1.0, **options: Unpack[TuneOptions]) -> TuningResult:
        """Measure the Monte Carlo error of candidate plans on `data`, and choose a plan and a particle count.

        `budget` is the time that one run may take, in seconds. `data` and the keywords `model`, `arg`,
        `engine`, `seed`, `threads` and `progress` are as in `run`. The result is the JSON of `planppl tune`:
        a dict of the best `plan`, its `particles`, the `budget`, and the `trials` of all plans, best first.
        """
        return tune_model(self._loaded, data, budget, CallOptions(options, TUNE_OPTION_NAMES))

    @translate_exceptions
    def simulate(
        self,
        steps: int = 100,
        data: object = None,
        *,
        replicates: int | None = None,
        truth: FilePath | bool | None = None,
        **options: Unpack[SimulateOptions],
    ) -> SimulatedRows:
        """Sample a data set of `steps` rows from the model, as a list that `run` accepts.

        A row is a plain value if there is one column, and otherwise a dict. Columns that the model reads but
        does not observe come from `data`, or else from the program's data, whose rows repeat if there are too
        few. The keywords `model`, `arg` and `seed` are as in `run`.

        With `replicates`, the list has that many data sets, which the column `replicate` numbers from 0. With
        `truth=True`, its attribute `truth` is the value that the model returned, with an array over the data
        sets for each number. If `truth` is a path, that value is also written there as CSV.
        """
        call = CallOptions(options, SIMULATE_OPTION_NAMES)
        return SimulatedRows(simulate_dataset(self._loaded, steps, data, call, replicates, truth))

    @translate_exceptions
    def simulate_table(
        self,
        steps: int = 100,
        data: object = None,
        *,
        replicates: int | None = None,
        truth: FilePath | None = None,
        **options: Unpack[SimulateOptions],
    ) -> Table:
        """Return the data set of `simulate` as a columnar table, which is faster to write."""
        call = CallOptions(options, SIMULATE_OPTION_NAMES)
        return simulate_dataset(self._loaded, steps, data, call, replicates, truth).table

    @translate_exceptions
    def formula(self, n: int, function: str = "constraint") -> Formula:
        """Return the program's Boolean `function` of a list of `n` bits, as a constraint for `psdd`."""
        return build_constraint_formula(self._loaded.bytecode, n, function)
