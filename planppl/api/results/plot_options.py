"""Validates the options of plots."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from planppl.diagnostics import make_error
from planppl.support.files import require_writable
from planppl.support.option_validation import make_option_error, validate_file_path
lazy from planppl.api.results.plotting.figures import get_image_format

PLOT_OPTION_NAMES = ("plot", "plot_xy", "plot_diagnostics")


class PlotOptions(NamedTuple):
    """The values of `PLOT_OPTION_NAMES`."""

    path: str | None = None
    xy: tuple[str, str] | None = None
    diagnostics_path: str | None = None

    @property
    def has_plot(self) -> bool:
        return self.path is not None or self.diagnostics_path is not None


def validate_plot_options(keywords: Mapping[str, object]) -> PlotOptions:
    """Return the plot options in `keywords`. Raise `Error` now, before inference, if a file would fail."""
    path, diagnostics_path = (validate_plot_path(keywords.get(name), name) for name in PLOT_OPTION_NAMES[::2])
    xy = validate_coordinate_names("plot_xy", keywords.get("plot_xy"))
    if xy and path is None:
        raise make_error("bad-option", "`plot_xy` selects what `plot` shows, so it requires `plot`")
    if path and diagnostics_path and os.path.realpath(path) == os.path.realpath(diagnostics_path):
        raise make_error("bad-option", "`plot` and `plot_diagnostics` must name different files")
    for image_path in path, diagnostics_path:
        if image_path is not None:
            require_writable(image_path)
            get_image_format(image_path)
    return PlotOptions(path, xy, diagnostics_path)


def validate_plot_path(path: object, option_name: str = "path") -> str | None:
    """Return `path`, the option `option_name`, as a string or None."""
    return None if path is None else validate_file_path(option_name, path)


def validate_coordinate_names(option_name: str, value: object) -> tuple[str, str] | None:
    """Return `value`, which is None, a pair of names or the text "X,Y", as None or a pair."""
    names = [name.strip() for name in value.split(",")] if isinstance(value, str) else value
    if names is None:
        return None
    if (
        isinstance(names, Sequence)
        and len(names) == 2
        and all(isinstance(name, str) and name for name in names)
    ):
        return names[0], names[1]
    raise make_option_error(option_name, 'the names of two series, such as "x,y"', value)
