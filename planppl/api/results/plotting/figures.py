"""Creates figures in planppl's style, keeps the user's text in them literal, and writes their files."""

import io
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
lazy from matplotlib import font_manager, rc_context
lazy from matplotlib.artist import Artist
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure
lazy from matplotlib.gridspec import SubplotSpec
lazy from matplotlib.text import Text
lazy from matplotlib.typing import RcKeyType

from planppl.diagnostics import make_error
from planppl.diagnostics.escaping import escape_unprintable
from planppl.support.files import write_atomically
from planppl.support.optional_packages import require_package

POSTERIOR_COLOR = "#1f5fa8"
FORECAST_COLOR = "#d9730d"
OBSERVATION_COLOR = "#222222"
GUIDE_COLOR = "grey"
MAX_PLOTTED_MAGNITUDE = 1e300  # larger numbers are dropped, so that differences do not overflow
MAX_TITLE_LENGTH = 80  # characters, from which a text is truncated
LONG_LEGEND_COLUMNS = 3  # of a legend that does not fit in one line
FIGURE_WIDTH_INCHES = 8.5
ROW_HEIGHT_INCHES = 2.4
MARGIN_HEIGHT_INCHES = 0.3
IMAGE_DPI = 130
DEFAULT_FONT = "DejaVu Sans"  # which matplotlib ships
MATPLOTLIB_STYLE: dict[RcKeyType, object] = {
    "text.parse_math": False,  # names are source code or data, not TeX
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "planppl",  # so that equal figures produce identical files
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "font.family": DEFAULT_FONT,
    "font.size": 9,
}


def get_image_format(path: str) -> str:
    """Return "png" or "svg" from the extension of `path`. Raise for another, or if matplotlib is missing."""
    require_package("matplotlib", "a plot")
    extension = os.path.splitext(path)[1].lower()
    if extension not in (".png", ".svg"):
        raise make_error("bad-option", f"the path of a plot must end in .png or .svg, got {path}")
    return extension[1:]


def render_figure(build_figure: Callable[[], Figure], path: str | None) -> Figure:
    """Return the result of `build_figure` in planppl's style, and save it to `path` unless that is None."""
    require_package("matplotlib", "a plot")
    image_format = get_image_format(path) if path else None
    with _apply_style():
        figure = build_figure()
    if path and image_format:
        write_atomically(path, _encode_image(figure, image_format))
    # Without this hook, a notebook displays a figure only after it has imported pyplot.
    vars(figure)["_repr_png_"] = lambda: _encode_image(figure, "png")
    return figure


@contextmanager
def _apply_style() -> Iterator[None]:
    with rc_context(MATPLOTLIB_STYLE), warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def _encode_image(figure: Figure, image_format: str) -> bytes:
    """Return the file of `figure`. An SVG file holds text, for which its viewer finds the fonts."""
    buffer = io.BytesIO()
    original_texts = {text: text.get_text() for text in figure.findobj(Text) if not text.get_text().isascii()}
    with _apply_style():
        for text in original_texts if image_format == "png" else ():
            _select_fonts(text)
        figure.savefig(buffer, format=image_format, dpi=IMAGE_DPI, metadata={"Date": None})
    for text, content in original_texts.items():
        text.set_text(content)
    return buffer.getvalue()


def _select_fonts(text: Text) -> None:
    """Give `text` installed fonts that have its characters, and replace any other by its Python escape."""
    missing, families = set(text.get_text()), []
    for entry in sorted(font_manager.fontManager.ttflist, key=lambda entry: entry.name != DEFAULT_FONT):
        if missing and entry.style == "normal" and entry.weight == 400 and "Last Resort" not in entry.name:
            font = font_manager.get_font(font_manager.FontPath(entry.fname, entry.index))
            if covered := {character for character in missing if font.get_char_index(ord(character))}:
                missing -= covered
                families.append(entry.name)
    text.set_fontfamily(families or [DEFAULT_FONT])
    text.set_text(
        text.get_text().translate({ord(character): ascii(character)[1:-1] for character in missing})
    )


def escape_label(text: str, max_length: int = MAX_TITLE_LENGTH) -> str:
    """Return `text` in fewer than `max_length` characters, with an escape for each that XML cannot hold."""
    if len(text) >= max_length:
        text = text[: max_length - len("...")] + "..."
    return re.sub("[\ufffe\uffff]", lambda match: ascii(match[0])[1:-1], escape_unprintable(text))


def create_figure(row_count: float) -> Figure:
    """Return an empty figure that is high enough for `row_count` rows of panels."""
    height_inches = MARGIN_HEIGHT_INCHES + ROW_HEIGHT_INCHES * row_count
    return Figure((FIGURE_WIDTH_INCHES, height_inches), layout="constrained")


def add_axes(figure: Figure, position: SubplotSpec, title: str) -> Axes:
    """Return new axes at `position`, which may span several columns, under the literal `title`."""
    axes = figure.add_subplot(position)
    column_fraction = len(position.colspan) / position.get_gridspec().ncols
    axes.set_title(escape_label(title, round(MAX_TITLE_LENGTH * max(column_fraction, 0.5))))
    return axes


def add_legend(axes: Axes, artists_by_label: Mapping[str, Artist]) -> None:
    """Add a legend between the title and `axes`. Each label is literal, even if it starts with `_`."""
    labels = [escape_label(label, MAX_TITLE_LENGTH // 2) for label in artists_by_label]
    if not labels:
        return
    column_count = len(labels) if sum(map(len, labels)) < MAX_TITLE_LENGTH else LONG_LEGEND_COLUMNS
    axes.legend(
        artists_by_label.values(),
        labels,
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=column_count,
        borderaxespad=0,
        columnspacing=1.2,
        handlelength=1.4,
        handletextpad=0.5,
    )
    row_count = -(-len(labels) // column_count)
    axes.set_title(axes.get_title("left"), pad=7 + 12 * row_count)  # points
