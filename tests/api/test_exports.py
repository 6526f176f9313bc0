"""Data frames, ArviZ and the HTML table of a posterior."""

import sys

import pytest
from pytest import approx

import planppl
from tests.api.models import LEVEL

WALK = """
def walk(data):
    p = sample(Beta(2, 6))
    k = sample(Bernoulli(0.25))
    x = sample(Gaussian(0, 1))
    path = []
    for y in data:
        observe(Gaussian(x, 1), y)
        yield {"<b>$a_{&": x}
        path.append((x, 2 * x))
    return path, p, k
"""


@pytest.fixture(scope="module")
def posterior():
    return planppl.loads(WALK).run([1.0] * 15, forecast=5, quantiles=[0.025, 0.975], seed=1)


def test_html_escapes_names(posterior):
    assert "&lt;b&gt;$a_{&amp;" in posterior._repr_html_()
    assert "<td>0.25</td>" in posterior._repr_html_()


@pytest.mark.parametrize("backend", ["pandas", "polars"])
def test_frame_has_a_row_for_each_number(posterior, backend):
    frame = posterior.to_frame(backend)
    assert type(frame).__module__.startswith(backend)
    assert list(frame.columns) == ["part", "name", "step", "mean", "sd", "q0.025", "q0.975"]
    assert list(frame["name"])[19:42] == ["x"] + ["2 * x"] * 20 + ["p", "k"]
    assert list(frame["mean"])[40:44] == approx([0.25, 0.25, 1 / 2, 2 / 3])


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_arviz_draws_are_joint(posterior):
    draws = posterior.to_arviz(2000).posterior
    assert draws["x"].shape == (1, 2000, 20)
    assert draws["2 * x"].values == approx(2 * draws["x"].values)
    assert float(draws["p"].mean()) == approx(0.25, abs=0.02)


@pytest.mark.parametrize(
    ("package", "use_feature"),
    [
        ("matplotlib", lambda model: model.run([1], plot="a.png")),
        ("pandas", lambda model: model.run([1]).to_frame()),
        ("arviz", lambda model: model.run([1]).to_arviz()),
        ("distributed", lambda model: model.run([{"y": 1, "k": 1}], by="k", scheduler="")),
    ],
)
def test_missing_package_error_names_the_package(monkeypatch, package, use_feature):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(planppl.Error, match=f"`pip install {package}`"):
        use_feature(planppl.loads(LEVEL))
