"""Validates the keywords of a call to `Model`, and separates them by the layer that consumes them."""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, Literal

lazy import numpy as np

from planppl.api.results.plot_options import PLOT_OPTION_NAMES, validate_plot_options
from planppl.data.options import ReadOptions, validate_read_options
from planppl.diagnostics import make_error
from planppl.frontend.program import Program, is_call_to
from planppl.frontend.suggestions import suggest_similar_name
from planppl.inference.options import InferenceOptions
from planppl.support.files import require_writable
from planppl.support.option_validation import make_option_error, require_choice, validate_file_path

CHECKER_OPTION_NAMES = ("plan", "engine", "model", "arg", "force")  # validated by `prepare_run`
INFERENCE_OPTION_NAMES = tuple(field.name for field in fields(InferenceOptions))
STREAM_OPTION_NAMES = (
    "save_state",
    "resume",
    "overwrite",
    "allow_repeated_rows",
    "on_error",
    "row_diagnostics",
)
API_OPTION_NAMES = (
    *STREAM_OPTION_NAMES,
    *PLOT_OPTION_NAMES,
    "by",
    "scheduler",
    "explain",
    "future",
    "predictive",
)

READ_OPTION_NAMES = ReadOptions._fields
RUN_OPTION_NAMES = (*CHECKER_OPTION_NAMES, *INFERENCE_OPTION_NAMES, *READ_OPTION_NAMES, *API_OPTION_NAMES)
TUNE_OPTION_NAMES = ("arg", "seed", "threads", "engine", "model", "progress", *READ_OPTION_NAMES)
EVALUATION_OPTION_NAMES = (*TUNE_OPTION_NAMES, "plan", "force", "particles")
SIMULATE_OPTION_NAMES = ("arg", "seed", "model", *READ_OPTION_NAMES)


class CallOptions:
    """The keywords of one call. Each of `API_OPTION_NAMES` has its own attribute.

    `explicit_options` holds the other keywords that were given and are not None. `inference_options` holds
    those that concern inference, with defaults for the rest.
    """

    def __init__(
        self, keywords: Mapping[str, object], accepted_names: Sequence[str] = RUN_OPTION_NAMES
    ) -> None:
        """Raise `bad-option` if one of `keywords` is not in `accepted_names`, or has an invalid value."""
        _require_accepted_names(keywords, accepted_names)
        self.save_state_path = _get_path_option(keywords, "save_state")
        self.resume_path = _get_path_option(keywords, "resume")
        self.should_overwrite = _get_flag_option(keywords, "overwrite")
        self.allows_repeated_rows = _get_flag_option(keywords, "allow_repeated_rows")
        self.has_row_diagnostics = _get_flag_option(keywords, "row_diagnostics")
        if (on_error := keywords.get("on_error")) is not None:
            require_choice("on_error", on_error, ("stop", "skip"))
        self.skips_failed_rows = on_error == "skip"
        self.has_predictive = _get_flag_option(keywords, "predictive")
        self.should_explain = keywords.get("explain") is True

        self.read_options = validate_read_options(keywords)
        self.future = keywords.get("future")
        if self.future is not None and keywords.get("forecast"):
            raise make_error("bad-option", "`future` gives the forecast's rows, so it replaces `forecast`")

        group_column = keywords.get("by")
        if not isinstance(group_column, str | None):
            raise make_option_error("by", "the name of a column", group_column)
        self.group_column = group_column
        self.scheduler = keywords.get("scheduler")
        if self.scheduler is not None and group_column is None:
            raise make_error("bad-option", "`scheduler` runs groups, so it requires `by`")

        self.explicit_options: dict[str, Any] = {  # their consumers validate the values
            name: value
            for name, value in keywords.items()
            if value is not None and name not in API_OPTION_NAMES
        }
        self.inference_options = InferenceOptions(
            **{name: value for name, value in self.explicit_options.items() if name in INFERENCE_OPTION_NAMES}
        )

        # An output that cannot be written is reported before inference, whose work would be lost.
        if self.save_state_path is not None:
            require_writable(self.save_state_path)
        self.plots = validate_plot_options(keywords)

    def request_plot_statistics(self, program: Program) -> None:
        """Add the options that the figure of `plot` needs for `program`, so that one run suffices."""
        if self.plots.path is None:
            return
        nodes = [*ast.walk(module.tree) for module in program.modules]
        statistics: dict[str, Any] = {}
        if self.plots.xy:
            statistics = {"covariance": True} if any(isinstance(node, ast.Yield) for node in nodes) else {}
        elif any(is_call_to(node, name) for node in nodes for name in ("Categorical", "RandInt")):
            statistics = {"probabilities": True}
        self.explicit_options |= statistics
        self.inference_options = replace(self.inference_options, **statistics)

    @property
    def has_forecast(self) -> bool:
        return self.future is not None or self.inference_options.forecast > 0

    @property
    def prediction_detail(self) -> Literal["summaries", "fans"]:
        """What a stream records of each prediction. Those that it reports have the caller's quantiles."""
        return "fans" if self.has_forecast and not self.has_predictive else "summaries"

    @property
    def needs_stream(self) -> bool:
        """Whether a run on a file must be a stream, which alone has a state between rows."""
        return bool(
            self.save_state_path or self.resume_path or self.skips_failed_rows or self.has_row_diagnostics
        )


def _require_accepted_names(keywords: Mapping[str, object], accepted_names: Sequence[str]) -> None:
    for name in keywords:
        if name not in accepted_names:
            argument_hint = f': pass an argument of the model as `arg={{"{name}": ...}}`'
            hint = suggest_similar_name(name, accepted_names) or argument_hint
            raise make_error("bad-option", f"there is no option `{name}`{hint}")


def _get_flag_option(keywords: Mapping[str, object], name: str) -> bool:
    if not isinstance(value := keywords.get(name), bool | None) and not isinstance(value, np.bool_):
        raise make_option_error(name, "True or False", value)
    return bool(value)


def _get_path_option(keywords: Mapping[str, object], name: str) -> str | None:
    value = keywords.get(name)
    return None if value is None else validate_file_path(name, value)
