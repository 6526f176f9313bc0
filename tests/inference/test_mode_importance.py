"""The mode search, the importance sampler around the modes, and the method `laplace`."""

import numpy as np
import pytest
from scipy import optimize, stats
from scipy.special import logsumexp

import planppl
from planppl.inference.proposals.mixture_adaptation import adapt_mixture
from planppl.inference.proposals.modes import ModeSearch
from planppl.inference.proposals.student_t import MultivariateStudentT
from planppl.inference.proposals.target import Target
from tests.inference.references import assert_moments_close, compute_moments, get_warning_codes


class FunctionTarget(Target):
    """Has the log-density `function`, and a standard Gaussian prior scaled by `prior_sd`."""

    def __init__(self, function, dimension_count, prior_sd):
        self.function, self.dimension_count, self.prior_sd = function, dimension_count, prior_sd
        self.rng = np.random.default_rng(0)

    def compute_log_densities(self, points):
        with np.errstate(all="ignore"):
            return np.fmax(self.function(points), -np.inf)

    def sample_prior(self, count):
        points = self.prior_sd * self.rng.normal(size=(self.dimension_count, count))
        levels = self.compute_log_densities(points)
        return points[:, levels > -np.inf], levels[levels > -np.inf]

    def search_modes(self):
        search = ModeSearch(self, *self.sample_prior(64), start_count=16)
        search.extend_search(6, 3, lambda: True)
        return search


@pytest.mark.parametrize("seed", range(6))
def test_search_finds_mean_covariance_and_mass_of_ill_conditioned_gaussian(seed):
    rng = np.random.default_rng(seed)
    size = 2 + 2 * seed
    factor = 10 ** rng.uniform(-3, 1, (size, 1)) * (np.eye(size) + np.tril(rng.normal(size=(size, size)), -1))
    mean = rng.normal(0, 30, size)
    target = FunctionTarget(
        lambda points: -0.5 * np.square(np.linalg.solve(factor, points - mean[:, None])).sum(axis=0), size, 10
    )
    search = target.search_modes()
    [basis] = np.linalg.solve(factor, search.searches.bases)
    assert np.linalg.norm(np.linalg.solve(factor, search.searches.points[:, 0] - mean)) < 0.2
    assert basis @ basis.T == pytest.approx(np.eye(size), abs=0.01)
    expected_log_mass = np.log(np.diag(factor)).sum() + 0.5 * size * np.log(2 * np.pi)
    assert search.log_masses == pytest.approx([expected_log_mass], abs=0.03)


def test_search_weights_modes_by_mass_rather_than_height():
    centers, sds, masses = np.array([[-8.0, 0.0, 9.0], [0.1, 1.0, 0.4], [0.2, 0.5, 0.3]])[..., None]
    target = FunctionTarget(
        lambda points: logsumexp(stats.norm(centers, sds).logpdf(points), 0, masses), 1, 10
    )
    search = target.search_modes()
    order = np.argsort(search.searches.points[0])
    assert np.exp(search.log_masses[order]) == pytest.approx(masses.ravel(), rel=0.03)
    assert not search.may_have_missed_modes


@pytest.mark.parametrize("symmetric_count", range(4))
def test_single_start_finds_total_mass_of_modes_that_differ_in_sign(symmetric_count):
    def compute_log_density(points):
        folded_points = np.vstack([np.abs(points[:symmetric_count]), points[symmetric_count:]])
        return stats.norm([[2], [1], [3], [0.01]], 0.2).logpdf(folded_points).sum(axis=0)

    target = FunctionTarget(compute_log_density, 4, 2)
    search = ModeSearch(target, *target.sample_prior(64), start_count=1)
    search.add_reflected_modes()
    assert np.exp(search.log_masses) == pytest.approx([1] * 2**symmetric_count, rel=0.05)
    assert search.min_start_count == 1


def test_search_ignores_overestimated_levels_of_prior_samples():
    target = FunctionTarget(lambda points: -0.5 * np.square(points - 1).sum(axis=0), 2, 3)
    points, levels = target.sample_prior(256)
    assert ModeSearch(target, points, levels + 5, start_count=16).searches.start_counts.tolist() == [16]


def test_search_reaches_log_variance_far_outside_its_prior():
    target = FunctionTarget(lambda points: -50 * points[0] - 50 * np.exp(40 - points[0]), 1, 1)
    assert target.search_modes().searches.points[0] == pytest.approx([40], abs=0.03)


@pytest.mark.parametrize(
    "function",
    [
        lambda points: np.where(points > 0, -30 * points, -np.inf).sum(axis=0),
        lambda points: -0.5 * points[0] ** 2 - 2 * (points[1] - points[0] ** 2) ** 2,
        lambda points: -(points**4).sum(axis=0),
    ],
    ids=["corner", "curved", "flat"],
)
def test_adapted_mixture_fits_target_with_misleading_hessian(function):
    target = FunctionTarget(function, 2, 2)
    _, efficiency = adapt_mixture(target, target.search_modes().fit_mixture(), target.rng, 2000, 12)
    assert efficiency > 0.25


def test_interpolation_matches_product_of_gaussians():
    rng = np.random.default_rng(0)
    fits = [MultivariateStudentT(rng.normal(size=3), rng.normal(size=(3, 3))) for _ in range(2)]
    precisions = [np.linalg.inv(fit.scale_factor @ fit.scale_factor.T) for fit in fits]
    covariance = np.linalg.inv(0.7 * precisions[0] + 0.3 * precisions[1])
    actual = fits[0].interpolate_towards(fits[1], 0.3)
    assert actual.scale_factor @ actual.scale_factor.T == pytest.approx(covariance)
    shift = 0.7 * precisions[0] @ fits[0].mean + 0.3 * precisions[1] @ fits[1].mean
    assert actual.mean == pytest.approx(covariance @ shift)


SCALE_SOURCE = """
def m(ys):
    location = sample(Gaussian(0, 100))
    scale = sample(Gamma(2, 1))
    for y in ys:
        observe(StudentT(4, location, scale), y)
    return {"location": location, "scales": [scale, scale ** 2]}
"""


def test_laplace_reports_mode_on_natural_scale_with_posterior_and_evidence():
    ys = np.random.default_rng(0).normal(3, 2, 12)

    def compute_log_density(location, scale):
        log_prior = stats.norm.logpdf(location, 0, 10) + stats.gamma.logpdf(scale, 2)
        return log_prior + stats.t.logpdf(ys[:, None], 4, location, scale).sum(axis=0)

    posterior = planppl.loads(SCALE_SOURCE).run(ys, method="laplace", particles=4000, seed=1, threads=1)
    location, scale = optimize.fmin(
        lambda x: -compute_log_density(*x), [3, 1], xtol=1e-7, ftol=1e-12, disp=False
    )
    assert posterior.to_dict()["mode"] == {
        "location": pytest.approx(location, abs=1e-5),
        "scales": pytest.approx([scale, scale**2], abs=1e-5),
    }
    locations, scales = (axis.ravel() for axis in np.mgrid[-1:7:0.05, 0.05:6:0.05])
    log_weights = compute_log_density(locations, scales) + 2 * np.log(0.05)
    assert_moments_close(posterior.result["scales"][0], compute_moments(log_weights, scales))
    assert posterior.log_evidence == pytest.approx(logsumexp(log_weights), abs=0.05)
    assert (posterior.particles, posterior.warnings) == (4000, [])


def test_laplace_reports_no_mode_for_unbounded_density():
    source = """
def m(ys):
    spread = sample(Exponential(1))
    effects = [sample(Gaussian(0, sd=spread)) for _ in range(3)]
    for index, y in enumerate(ys):
        observe(Gaussian(effects[index], 1), y)
    return spread
"""
    posterior = planppl.loads(source).run(
        [0.3, -0.2, 0.1], method="laplace", particles=2000, seed=1, threads=1
    )
    assert posterior.to_dict()["mode"] is None
    assert "no-mode" in get_warning_codes(posterior)


def test_laplace_refuses_sampled_discrete_parameter():
    source = "def m(ys):\n count = sample(Poisson(30))\n for y in ys:\n  observe(Cauchy(count, 1), y)"
    with pytest.raises(planppl.Error, match="`count` has to be sampled"):
        planppl.loads(source).run([20.0, 21.0], method="laplace")


def test_default_run_reports_invalid_parameter_that_the_density_would_reject():
    source = "def m(ys):\n scale = sample(Gaussian(1, 1))\n for y in ys:\n  observe(Gaussian(0, sd=scale), y)"
    with pytest.raises(planppl.Error, match="sd"):
        planppl.loads(source).run([1.0, -1.0] * 5, seed=1)
