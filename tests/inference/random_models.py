"""A seeded generator of scalar state-space models, with their data and their grid posteriors.

The observation family, the transition and every scale are random. The data also has level shifts, spikes and
gaps, which the model does not expect. It imports nothing of planppl, so that the baselines can use it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.special import expit

from tests.inference.grid_filter import MAX_SPACING, build_grid, compute_grid_posterior

FIRST_SCORED_ROW = 2  # earlier rows have no gap, and their heavy tails may extend past the grid
MAX_NOISE = 50  # additive noise is clipped to this many scales, which bounds the grid
OUTLIER_SD_RATIO = 10


class OutlierMixture(NamedTuple):
    """The distribution of `observe_with_outliers`, with the methods of a frozen SciPy distribution."""

    mean: np.ndarray
    sd: float
    chance: float

    def logpdf(self, value):
        return np.logaddexp(
            np.log1p(-self.chance) + stats.norm.logpdf(value, self.mean, self.sd),
            np.log(self.chance) + stats.norm.logpdf(value, self.mean, OUTLIER_SD_RATIO * self.sd),
        )

    def rvs(self, random_state):
        is_outlier = random_state.random(len(self.mean)) < self.chance
        return random_state.normal(self.mean, self.sd * np.where(is_outlier, OUTLIER_SD_RATIO, 1))


class Family(NamedTuple):
    """An observation of the state `x`, with a `scale` and one further `parameter`."""

    statement: str  # a format string
    build_distribution: Callable  # of (x, scale, parameter)
    parameter_range: tuple[float, float] = (1, 1)  # sampled log-uniformly
    # A family on the log or logit scale has these two. Any other has a random unit, its `scale`.
    centre_range: tuple[float, float] | None = None
    compute_resolution: Callable | None = None  # of (x, parameter): 1 / sqrt(Fisher information)


FAMILIES = {
    "gaussian": Family("observe(Gaussian(x, sd={scale}), y)", lambda x, scale, _: stats.norm(x, scale)),
    "student_t": Family(
        "observe(StudentT({parameter}, x, {scale}), y)", lambda x, scale, df: stats.t(df, x, scale), (2, 10)
    ),
    "cauchy": Family("observe(Cauchy(x, {scale}), y)", lambda x, scale, _: stats.cauchy(x, scale)),
    "laplace": Family("observe(Laplace(x, {scale}), y)", lambda x, scale, _: stats.laplace(x, scale)),
    "outliers": Family("observe_with_outliers(x, {scale} ** 2, y, {parameter})", OutlierMixture, (0.01, 0.2)),
    "range": Family(
        "observe(Gaussian(sqrt(x * x + ({parameter} * {scale}) ** 2), sd={scale}), y)",
        lambda x, scale, height: stats.norm(np.hypot(x, height * scale), scale),
        (2, 10),
    ),
    "bearing": Family(
        "observe(Gaussian(atan2(x, {parameter} * {scale}), sd=1 / {parameter}), y)",
        lambda x, scale, distance: stats.norm(np.arctan2(x, distance * scale), 1 / distance),
        (30, 300),
    ),
    "poisson": Family(
        "observe(Poisson(exp(x)), y)",
        lambda x, *_: stats.poisson(np.exp(x)),
        centre_range=(-1, 7),
        compute_resolution=lambda x, _: np.exp(-x / 2),
    ),
    "negative_binomial": Family(
        "observe(NegativeBinomial({parameter}, {parameter} / ({parameter} + exp(x))), y)",
        lambda x, _, size: stats.nbinom(size, size / (size + np.exp(x))),
        (1, 100),
        (0, 8),
        lambda x, size: np.sqrt(1 / size + np.exp(-x)),
    ),
    "binomial": Family(
        "observe(Binomial({parameter}, 1 / (1 + exp(-x))), y)",
        lambda x, _, count: stats.binom(count, expit(x)),
        (1, 500),
        (-3, 3),
        lambda x, count: 1 / np.sqrt(count * expit(x) * expit(-x)),
    ),
    "gamma": Family(
        "observe(Gamma({parameter}, {parameter} * exp(-x)), y)",
        lambda x, _, shape: stats.gamma(shape, scale=np.exp(x) / shape),
        (1, 50),
        (-6, 10),
        lambda x, shape: np.full_like(x, shape**-0.5),
    ),
    "volatility": Family(
        "observe(Gaussian(0, exp(x)), y)",
        lambda x, *_: stats.norm(0, np.exp(x / 2)),
        centre_range=(-10, 4),
        compute_resolution=lambda x, _: np.full_like(x, 2**0.5),
    ),
}

# Each is an expression both in planppl and under NumPy. `reversion` is the slope's deficit at the centre.
TRANSITIONS = {
    "random_walk": "x",
    "autoregressive": "x - {reversion} * (x - {centre})",
    "saturating": "x - {reversion} * {width} * tanh((x - {centre}) / {width})",
}


class RandomModel(NamedTuple):
    """A model and its `readings`, in which NaN is a gap."""

    family: str
    scale: float
    parameter: float
    centre: float  # the prior mean
    prior_sd: float
    transition: str
    transition_expression: str
    transition_sd: float
    disturbances: tuple[str, ...]  # among "shift", "spike" and "gap"
    readings: np.ndarray
    grid_range: tuple[float, float, float]  # the lower bound, the upper bound and the spacing

    @property
    def description(self):
        return " ".join([self.family, self.transition, *self.disturbances])

    @property
    def rows(self):
        """The readings as data for planppl."""
        return [None if np.isnan(reading) else reading for reading in self.readings.tolist()]

    def build_source(self, returns_history=False):
        """Return the program, which yields the state at each row, or else returns the list of states."""
        statement = FAMILIES[self.family].statement.format(scale=self.scale, parameter=self.parameter)
        lines = [
            *["from tracking import observe_with_outliers"] * (self.family == "outliers"),
            "def model(readings):",
            f"    x = sample(Gaussian({self.centre}, sd={self.prior_sd}))",
            *["    states = []"] * returns_history,
            "    for y in readings:",
            f"        x = sample(Gaussian({self.transition_expression}, sd={self.transition_sd}))",
            f"        {statement}",
            "        states.append(x)" if returns_history else "        yield x",
            "    return states" if returns_history else "    return x",
        ]
        return "\n".join(lines) + "\n"


def compile_transition(expression):
    """Return the NumPy function of `x` that `expression` denotes."""
    return eval(f"lambda x: {expression}", {"tanh": np.tanh})


def sample_log_uniform(rng, low, high):
    """Return a log-uniform number in about [`low`, `high`], rounded to three digits."""
    return float(f"{np.exp(rng.uniform(np.log(low), np.log(high))):.3g}")


def sample_disturbances(rng, row_count, resolution, max_offset):
    """Return the names of random disturbances, each row's offset of the state, and the mask of the gaps."""
    names = tuple(name for name in ("shift", "spike", "gap") if rng.random() < 0.4)
    offsets, is_gap = np.zeros(row_count), np.zeros(row_count, bool)

    def sample_offset(low, high):
        return rng.choice([-1, 1]) * min(resolution * sample_log_uniform(rng, low, high), max_offset)

    if "shift" in names:
        offsets[rng.integers(3, row_count - 3) :] += sample_offset(3, 25)
    if "spike" in names:
        for row in rng.integers(row_count, size=rng.integers(1, 4)):
            offsets[row] += sample_offset(5, 40)
    if "gap" in names:
        start = rng.integers(row_count)
        is_gap[start : start + rng.integers(2, 16)] = True
        is_gap |= rng.random(row_count) < 0.1
        is_gap[: FIRST_SCORED_ROW + 1] = False
    return names, offsets, is_gap


def generate_model(seed):
    """Return the `RandomModel` of `seed`. Consecutive seeds cycle through the families."""
    rng = np.random.default_rng(seed)
    name = list(FAMILIES)[seed % len(FAMILIES)]
    family = FAMILIES[name]
    parameter = sample_log_uniform(rng, *family.parameter_range)
    parameter = round(parameter) if name == "binomial" else parameter
    if family.centre_range:
        scale, max_offset = 1.0, 4.0 if name == "volatility" else 2.0
        centre = round(rng.uniform(*family.centre_range), 2)
        resolution = float(family.compute_resolution(np.float64(centre), parameter))
        prior_sd = sample_log_uniform(rng, 0.3, 2)
        transition_sd = sample_log_uniform(rng, min(0.05 * resolution, 0.05), min(resolution, 0.25))
    else:
        resolution = scale = sample_log_uniform(rng, 1e-3, 1e4)
        max_offset = np.inf
        centre_range = {"range": (10, 30), "bearing": (-20, 20)}.get(name, (-1000, 1000))
        centre = float(f"{scale * rng.uniform(*centre_range):.4g}")
        prior_sd = sample_log_uniform(rng, 2 * scale, (20 if name in ("range", "bearing") else 1000) * scale)
        transition_sd = sample_log_uniform(rng, 0.05 * scale, scale)

    transition = str(rng.choice(list(TRANSITIONS), p=[0.5, 0.35, 0.15]))
    expression = TRANSITIONS[transition].format(
        reversion=sample_log_uniform(rng, 0.01, 0.2), centre=centre, width=f"{5 * transition_sd:.3g}"
    )
    compute_transition_mean = compile_transition(expression)
    row_count = int(rng.integers(30, 121))
    state, states = centre + min(prior_sd, 10 * resolution) * rng.normal(), np.empty(row_count)
    for row in range(row_count):
        states[row] = state = compute_transition_mean(state) + transition_sd * rng.normal()

    disturbances, offsets, is_gap = sample_disturbances(rng, row_count, resolution, max_offset)
    states += offsets
    readings = family.build_distribution(states, scale, parameter).rvs(random_state=rng).astype(float)

    covered = [states, [centre]]  # the states that some posterior may be near
    if family.centre_range:
        spacing = family.compute_resolution(states, parameter).min() / 2
    else:
        spacing = scale / (16 if name == "laplace" else 4)  # quadrature converges slowly at a kink
        if name == "range":
            covered.append(-states)
        elif name != "bearing":
            readings = readings.clip(states - MAX_NOISE * scale, states + MAX_NOISE * scale)
            covered.append(readings.copy())
    readings[is_gap] = np.nan
    margin = min(8 * prior_sd, 25 * resolution) + 40 * transition_sd
    covered = np.concatenate(covered)
    grid_range = covered.min() - margin, covered.max() + margin, min(spacing, transition_sd * MAX_SPACING)
    return RandomModel(
        *(name, scale, parameter, centre, prior_sd),
        *(transition, expression, transition_sd),
        *(disturbances, readings, grid_range),
    )


def compute_reference(model):
    """Return the `GridPosterior` of `model`."""
    grid = build_grid(*model.grid_range)
    distribution = FAMILIES[model.family].build_distribution(grid, model.scale, model.parameter)
    compute_log_density = getattr(distribution, "logpmf", None) or distribution.logpdf
    is_observed = ~np.isnan(model.readings)
    log_likelihoods = np.zeros((len(model.readings), len(grid)))
    log_likelihoods[is_observed] = compute_log_density(model.readings[is_observed, None])
    return compute_grid_posterior(
        grid,
        stats.norm.logpdf(grid, model.centre, model.prior_sd),
        compile_transition(model.transition_expression)(grid),
        model.transition_sd,
        log_likelihoods,
    )


def compute_mean_errors(means, expected):
    """Return each row's error of `means` in sd of the `Moments` `expected`, and 0 for an unscored row."""
    errors = np.nan_to_num(np.abs(np.asarray(means, float) - expected.means) / expected.sds, nan=np.inf)
    errors[:FIRST_SCORED_ROW] = 0
    return errors
