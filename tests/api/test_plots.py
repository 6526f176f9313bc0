"""The figures of a posterior. Their artists are compared with closed forms; only a few are rendered."""

import math
from datetime import date, timedelta
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.dates import date2num
from pytest import approx
from scipy import stats

import planppl
from planppl.api.results.plotting import figures
from planppl.api.results.plotting.residuals import compute_autocorrelation

# The steps are so large that the state is the latest reading, with the variance of the noise.
WALK = """
def walk(rows):
    p = sample(Beta(2, 6))
    x = 0
    path = [(0, 0)]
    for row in rows:
        x = sample(Gaussian(x, 1e8))
        observe(Gaussian(x, 4), row.y)
        other = sample(Gaussian(-x, 12))
        path.append((x, other))
        yield {"now": x, "later": other}
    return path, p
"""
REGIMES = """
def regimes(rows):
    for row in rows:
        state = sample(Categorical([0.5, 0.3, 0.2]))
        observe(Bernoulli([0.2, 0.5, 1][state]), row)
        yield state
"""
DAYS = [date(2024, 2, 20) + timedelta(day) for day in range(18)]
READINGS = [None if row == 4 else 10.0 * row for row in range(15)]
ROWS = [{"day": day.isoformat(), "y": reading} for day, reading in zip(DAYS, READINGS, strict=False)]


@pytest.fixture(scope="module")
def posterior():
    return planppl.loads(WALK).run(ROWS, forecast=3, seed=1)


def index_by_title(figure):
    return {axes.get_title("left"): axes for axes in figure.axes}


def get_vertical_range(collection, position):
    x, y = np.concatenate([path.vertices for path in collection.get_paths()]).T
    return y[x == position].min(), y[x == position].max()


def test_observations_lie_over_the_fit_and_the_fan_follows_them(posterior):
    panels = index_by_title(posterior.plot())
    assert list(panels) == ["x", "other", "now (filtered)", "later (filtered)", "p"]
    points = next(line for line in panels["x"].lines if line.get_marker() == "o")
    expected = [(date2num(day), y) for day, y in zip(DAYS, READINGS, strict=False) if y is not None]
    assert points.get_xydata() == approx(np.array(expected))
    band, *fan = panels["x"].collections
    assert get_vertical_range(band, date2num(DAYS[14])) == approx((136, 144), abs=1e-3)
    for collection, level in zip(fan, (0.95, 0.8, 0.5), strict=True):
        interval = stats.norm(140, math.sqrt(3e8 + 8)).interval(level)
        assert get_vertical_range(collection, date2num(DAYS[17])) == approx(interval)
    assert not any(line.get_marker() == "o" for line in panels["other"].lines)
    heights, edges, _ = panels["p"].patches[0].get_data()
    assert heights @ np.diff(edges**2 / 2) == approx(0.25, abs=0.01)


def test_forecast_of_irregular_dates_continues_their_mean_spacing():
    rows = [{"day": f"2024-01-{day:02}", "y": 1.0} for day in (1, 2, 7, 9, 17)]
    axes = planppl.loads(WALK).run(rows, forecast=2).plot().axes[0]
    assert axes.get_xlabel() == "day (estimated where a row has none)"
    assert axes.dataLim.xmax == date2num(date(2024, 1, 25))


def test_fan_of_counts_has_their_quantiles():
    text = "def model(rows):\n    for y in rows:\n        observe(Poisson(1.5), y)\n"
    [axes] = planppl.loads(text).run([0, 2, 1], forecast=2).plot().axes
    assert get_vertical_range(axes.collections[1], 4) == stats.poisson(1.5).interval(0.95)


def test_discrete_state_is_a_stack_of_its_probabilities():
    axes = index_by_title(planppl.loads(REGIMES).run([1, 0]).plot())["state (filtered)"]
    heights = [patch.get_data().values - patch.get_data().baseline for patch in axes.patches]
    joint = np.array([[0.1, 0.4], [0.15, 0.15], [0.2, 0]])
    assert np.array(heights) == approx(joint / joint.sum(axis=0))


@pytest.mark.parametrize(("names", "tolerance"), [("now,later", 1e-4), (("x", "other"), 0.06)])
def test_ellipse_holds_95_percent_of_the_pair(posterior, names, tolerance):
    [axes] = posterior.plot(xy=names).axes
    ellipse = next(patch for patch in axes.patches if patch.center == approx((100, -100), abs=1e-3))
    boundary = (
        ellipse.get_patch_transform().transform([(1, 0), (0, 1), (0.6, 0.8), (0.6, -0.8)]) - ellipse.center
    )
    distances = np.diag(boundary @ np.linalg.inv([[4, -4], [-4, 16]]) @ boundary.T)
    assert distances == approx(stats.chi2(2).ppf(0.95), rel=tolerance)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"plot": "a.png", "plot_xy": "x,z"}, "the model has `x`, `other`, `now`, `later`"),
        ({"plot": "a.png", "plot_xy": "x"}, "the names of two series"),
        ({"plot_xy": "x,other"}, "requires `plot`"),
        ({"plot": "a.png", "plot_diagnostics": "./a.png"}, "different files"),
        ({"plot_diagnostics": "a.pdf"}, "must end in .png or .svg"),
    ],
)
def test_bad_plot_option_is_an_error(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(planppl.Error, match=message):
        planppl.loads(WALK).run(ROWS[:2], **options)


def test_diagnostics_show_the_standardized_errors():
    text = "def model(rows):\n    for y in rows:\n        observe(Gaussian(1, 4), y)\n"
    errors = np.random.default_rng(0).normal(size=40)
    error_axes, lag_axes, pit_axes = planppl.loads(text).run(1 + 2 * errors).plot_diagnostics().axes
    assert error_axes.lines[0].get_ydata() == approx(errors)
    deviations = errors - errors.mean()
    correlations = np.correlate(deviations, deviations, "full")[40:60] / (deviations @ deviations)
    assert [bar.get_height() for bar in lag_axes.patches] == approx(correlations)
    densities = np.histogram(stats.norm.cdf(errors), 10, (0, 1), density=True)[0]
    assert pit_axes.patches[0].get_data().values == approx(densities)
    assert compute_autocorrelation(np.array([1, math.nan, -1, math.nan]), 2) == approx([0, -0.5])


def test_text_of_the_user_stays_text(tmp_path):
    keys = ["_$a^{$", "[bold]<&\\frac", "\x1b\n\uffff", "売上"]
    column, index_column = "_$y$", "$\\day$ 日"
    text = f"""
def model(rows):
    x = 0
    for row in rows:
        x = sample(Gaussian(x, 100))
        observe(Gaussian(x, 1), row[{column!r}])
        yield {{"$x$": x, "_y": -x}}
"""
    rows = [{index_column: day.isoformat(), "g": key, column: day.day} for key in keys for day in DAYS[:2]]
    path = tmp_path / "a.svg"
    groups = planppl.loads(text).run(rows, by="g", threads=1, plot=path, plot_xy=("$x$", "_y"))
    expected_keys = [*keys[:2], "\\x1b\\n\\uffff", keys[3]]
    assert {*expected_keys, "$x$", "_y"} <= set(ElementTree.parse(path).getroot().itertext())
    groups[keys[0]].plot(path)
    expected = {"$x$ (filtered)", f"observed {column}", index_column}
    assert expected <= set(ElementTree.parse(path).getroot().itertext())


def test_character_that_no_font_has_becomes_its_escape():
    figure = figures.create_figure(1)
    text = figure.text(0, 0, "é\U0010fffd")
    figures._select_fonts(text)
    assert text.get_text() == "é\\U0010fffd"


def test_stream_writes_both_figures(tmp_path):
    paths = {"plot": tmp_path / "a.svg", "plot_diagnostics": tmp_path / "b.svg"}
    stream = planppl.loads(REGIMES).stream(forecast=2, **paths)
    stream.feed([1, 0, None, 1])
    stream.finish()
    assert {"forecast: 50, 80, 95%", "probability"} <= set(
        ElementTree.parse(paths["plot"]).getroot().itertext()
    )
    assert "histogram of pit (midpoints)" in paths["plot_diagnostics"].read_text()


@pytest.mark.parametrize("value", ["3", "[1, None, 'a']", "sample(Cauchy(0, 1))", "inf", "[[1, 2], [3]]"])
def test_plot_accepts_any_numeric_result(value, tmp_path):
    planppl.loads(f"def model():\n    return {value}").run(plot=tmp_path / "a.png", particles=10)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
