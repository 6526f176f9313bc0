"""The export to ArviZ, against leave-one-out densities in closed form."""

import arviz
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats

import planppl

WALK = """
def walk(rows):
    x = sample(Gaussian(0, 4))
    path = []
    for row in rows:
        x = sample(Gaussian(x, 0.05))
        observe({observation})
        path.append(x)
    draw, chain = x, 2 * x
    return path, draw, chain
"""
ROW_COUNT = 14
DATA = pd.DataFrame(
    np.random.default_rng(0).normal(size=(ROW_COUNT, 2)),
    pd.date_range("2024-01-01", periods=ROW_COUNT),
    ["a", "b"],
)
DATA.iloc[3, 0] = np.nan
STATE_COVARIANCE = 4 + 0.05 * (1 + np.minimum.outer(np.arange(ROW_COUNT), np.arange(ROW_COUNT)))


def compute_loo_log_densities(values, covariance):
    """Return the log density of each present one of `values` given the others, with NaN for the rest."""
    is_present = ~np.isnan(values)
    precision = np.linalg.inv(covariance[np.ix_(is_present, is_present)])
    log_densities, diagonal = np.full(len(values), np.nan), np.diag(precision)
    log_densities[is_present] = stats.norm.logpdf(
        precision @ values[is_present] / diagonal, 0, diagonal**-0.5
    )
    return log_densities


@pytest.fixture(scope="module")
def exported():
    model = planppl.loads(WALK.format(observation="Gaussian(x, 1), row.a"))
    return model.run(DATA, forecast=2, seed=1).to_arviz(4000)


def test_loo_gives_the_leave_one_out_densities(exported):
    expected = compute_loo_log_densities(DATA["a"].to_numpy(), STATE_COVARIANCE + np.eye(ROW_COUNT))
    assert arviz.loo(exported, pointwise=True).elpd_i.values == approx(
        expected[~np.isnan(expected)], abs=0.06
    )


def test_items_of_a_vector_are_left_out_singly():
    model = planppl.loads(WALK.format(observation="MvGaussian([x, x], [[2, 1], [1, 3]]), [row.a, row.b]"))
    covariance = np.kron(STATE_COVARIANCE, np.ones((2, 2))) + np.kron(np.eye(ROW_COUNT), [[2, 1], [1, 3]])
    expected = compute_loo_log_densities(DATA.to_numpy().ravel(), covariance)[1::2]
    data = model.run(DATA, seed=1).to_arviz(4000)
    assert arviz.loo(data, pointwise=True, var_name="b").elpd_i.values == approx(expected, abs=0.06)


def test_groups_are_joint_and_share_the_index(exported):
    observed = exported.observed_data["a"]
    assert observed.to_series().to_dict() == DATA["a"].dropna().to_dict()
    states = exported.posterior["path"].sel(index=observed["index"])
    assert exported.log_likelihood["a"].values == approx(stats.norm.logpdf(observed, states))
    assert float((exported.posterior_predictive["a"] - states).std()) == approx(1, abs=0.02)
    assert list(exported.predictions["index"].dt.day) == [4, 15, 16]
    assert exported.posterior["chain_"].values == approx(2 * exported.posterior["draw_"].values)


def test_predictive_check_plot_accepts_the_export(exported):
    collection = arviz.plot_ppc_interval(exported.sel(draw=slice(100)), backend="matplotlib")
    assert collection.viz["figure"].item().axes
    plt.close("all")


def test_point_mass_has_replicates_but_no_log_likelihood():
    source = "def f(ys):\n    p = sample(Beta(1, 1))\n    for y in ys:\n"
    source += "        observe(Poisson(3) if sample(Bernoulli(p)) else Delta(0), y)\n    return p"
    with pytest.warns(RuntimeWarning, match="no `log_likelihood`"):
        data = planppl.loads(source).run([0, 4, 2], particles=2000, seed=1).to_arviz()
    assert "log_likelihood" not in data and data.posterior_predictive["y"].dtype == np.int64
    assert float(data.posterior_predictive["y"][0, :, 1].mean()) == approx(3, abs=0.2)


def test_degenerate_run_carries_its_warnings():
    source = "def f(ys):\n    x:sample = sample(Gaussian(0, 100))\n    for y in ys:\n"
    posterior = planppl.loads(source + "        observe(Gaussian(x, 0.001), y)\n    return x").run(
        [1.0, 1.0], particles=500, seed=1
    )
    with pytest.warns(RuntimeWarning) as caught:
        data = posterior.to_arviz(10, observations=False)
    assert list(data.children) == ["posterior"] and len(caught) == len(posterior.warnings) > 0
    assert all(warning["message"] in data.attrs["warnings"] for warning in posterior.warnings)
