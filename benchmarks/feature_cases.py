"""The cases of `benchmarks.features`: each program with its sizes, options, data generator and peer."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
lazy from hmmlearn.hmm import GaussianHMM
lazy from statsmodels.tsa.statespace.kalman_filter import KalmanFilter
lazy from statsmodels.tsa.statespace.sarimax import SARIMAX

from benchmarks.baselines.problems import FloatArray
from benchmarks.processes import BENCHMARK_DIRECTORY, REPOSITORY_ROOT
from benchmarks.siren_data import SIREN_PROGRAMS

MODEL_DIRECTORY = BENCHMARK_DIRECTORY / "models"
EXAMPLE_DIRECTORY = REPOSITORY_ROOT / "examples"

# The published particle counts of the streaming examples that sample. The others are exact with one particle.
STREAMING_PARTICLE_COUNTS = frozendict(gaussian_gaussian=150, outlier=65, slam=800, mtt=60)

type LogLikelihoodFunction = Callable[[], float]


def generate_series(row_count: int) -> FloatArray:
    """Return a noisy random walk of shape (`row_count`, 1)."""
    rng = np.random.default_rng(row_count)
    return (0.1 * rng.normal(size=row_count).cumsum() + rng.normal(size=row_count))[:, None]


def generate_regression_rows(row_count: int) -> FloatArray:
    """Return `row_count` rows of a response followed by 50 predictors."""
    return np.random.default_rng(row_count).normal(size=(row_count, 51))


def generate_grouped_rows(row_count: int, group_count: int = 30) -> FloatArray:
    """Return `row_count` rows of a group index below `group_count` and an observation."""
    group_indices = np.random.default_rng(row_count).integers(group_count, size=row_count)
    return np.column_stack([group_indices, generate_series(row_count)])


def generate_markov_rows(row_count: int) -> FloatArray:
    """Return `row_count` observations in [7, 13], inside the range of the 20 state means."""
    return 10 + 3 * np.sin(generate_series(row_count))


def generate_angles(row_count: int) -> FloatArray:
    """Return `row_count` noisy readings of a heading that starts at pi, wrapped into [-pi, pi)."""
    rng = np.random.default_rng(row_count)
    return (rng.normal(0.1 * rng.normal(size=row_count).cumsum(), 0.3) % (2 * np.pi) - np.pi)[:, None]


def prepare_sarimax_peer(
    observations: FloatArray, params: list[float], **orders: tuple[int, ...]
) -> LogLikelihoodFunction:
    """Return a function that computes the log-likelihood of `observations` with statsmodels' SARIMAX."""
    model = SARIMAX(observations, **orders)
    model.loglikelihood_burn, model.ssm.tolerance = 0, 0
    return partial(model.loglike, params)


prepare_arma_peer = partial(prepare_sarimax_peer, params=[0.5, -0.3, 0.4, 1.7], order=(2, 0, 1))
prepare_airline_peer = partial(
    prepare_sarimax_peer, params=[-0.4, -0.6, 1.7], order=(0, 1, 1), seasonal_order=(0, 1, 1, 12)
)


def prepare_kalman_peer(
    observations: FloatArray,
    design: FloatArray,
    transition: FloatArray,
    *,
    observation_variance: float,
    process_variances: list[float],
    prior_variance: float,
) -> LogLikelihoodFunction:
    """Return a function that computes the log-likelihood of `observations` with statsmodels."""
    state_count = len(transition)
    model = KalmanFilter(k_endog=1, k_states=state_count, tolerance=0)
    model.bind(np.ascontiguousarray(observations))
    model.design = design
    model.transition = transition
    model.obs_cov = [[observation_variance]]
    model.selection = np.eye(state_count)
    model.state_cov = np.diag(process_variances)
    model.initialize_known(np.zeros(state_count), prior_variance * np.eye(state_count))
    return model.loglike


def prepare_regression_peer(rows: FloatArray) -> LogLikelihoodFunction:
    design = rows[:, 1:].T[None]
    return prepare_kalman_peer(
        rows[:, 0],
        design,
        np.eye(50),
        observation_variance=0.25,
        process_variances=[0.0] * 50,
        prior_variance=1,
    )


def prepare_seasonal_peer(rows: FloatArray) -> LogLikelihoodFunction:
    # The state is the level, followed by the last 51 seasonal effects.
    transition = np.eye(52, k=-1)
    transition[0, 0] = 1
    transition[1] = [0, *[-1] * 51]
    design = np.zeros((1, 52))
    design[0, :2] = 1
    variances = [0.1, 0.01, *[0.0] * 50]
    return prepare_kalman_peer(
        rows[:, 0],
        design,
        transition,
        observation_variance=1,
        process_variances=variances,
        prior_variance=100,
    )


def prepare_markov_peer(rows: FloatArray) -> LogLikelihoodFunction:
    model = GaussianHMM(20, implementation="scaling")
    model.startprob_ = np.full(20, 0.05)
    model.transmat_ = 0.01 + 0.8 * np.eye(20)
    model.means_ = np.arange(20.0)[:, None]
    model.covars_ = np.ones((20, 1))
    return lambda: model.score(rows)


class Size(NamedTuple):
    """Give the size of a run. None means all rows of the data file, or the default particle count."""

    row_count: int | None
    particle_count: int | None


class Feature(NamedTuple):
    """Describe one row of the table.

    `data` is a generator of rows, a file, or None for the file that `program` names.
    """

    name: str
    program: Path
    small_size: Size
    large_size: Size
    options: Mapping[str, object] = frozendict()
    data: Callable[[int], FloatArray] | Path | None = generate_series
    prepare_peer: Callable[[FloatArray], LogLikelihoodFunction] | None = None


def make_feature(name: str, model: str, small_size: tuple, large_size: tuple, **fields) -> Feature:
    """Return a feature that runs `models/MODEL.ppl` at two sizes, each a pair of rows and particles."""
    return Feature(name, MODEL_DIRECTORY / f"{model}.ppl", Size(*small_size), Size(*large_size), **fields)


def make_streaming_feature(program: Path) -> Feature:
    small_count = STREAMING_PARTICLE_COUNTS.get(program.stem, 1)
    large_count = 10 * small_count if small_count > 1 else 1
    name = f"streaming {program.stem}"
    return Feature(name, program, Size(None, small_count), Size(None, large_count), data=None)


def make_siren_features(data_directory: Path) -> list[Feature]:
    """Return a feature for each of Siren's programs, on its file in `data_directory`."""
    return [
        Feature(f"siren {name}", program, *FIXED_DATA_SIZES, data=data_directory / f"{name}.csv")
        for name, program in SIREN_PROGRAMS.items()
    ]


EXACT_SIZES = (100, 1), (100_000, 1)
SAMPLED_SIZES = (100, 100), (1000, 10_000)
ADAPTIVE_SIZES = (100, None), (1000, None)
FIXED_DATA_SIZES = Size(None, 100), Size(None, 10_000)
QUANTILE_OPTIONS = frozendict(quantiles=[0.05, 0.95])
MARKOV_FIELDS = frozendict(data=generate_markov_rows, prepare_peer=prepare_markov_peer)

FEATURES = (
    make_feature(
        "regression, 50 coefficients (statsmodels)",
        "regression",
        (100, 1),
        (20_000, 1),
        data=generate_regression_rows,
        prepare_peer=prepare_regression_peer,
    ),
    make_feature(
        "52-week season (statsmodels)", "seasonal", (104, 1), (20_000, 1), prepare_peer=prepare_seasonal_peer
    ),
    make_feature("365-day season, by index", "daily", (365, 1), (3650, 1)),
    make_feature("20 hidden states (hmmlearn)", "markov_evidence", *EXACT_SIZES, **MARKOV_FIELDS),
    make_feature("20 hidden states, with yields (hmmlearn)", "hidden_markov", *EXACT_SIZES, **MARKOV_FIELDS),
    make_feature("ARMA(2, 1) (statsmodels)", "arma", *EXACT_SIZES, prepare_peer=prepare_arma_peer),
    make_feature(
        "airline ARIMA (statsmodels)", "airline", (144, 1), (20_000, 1), prepare_peer=prepare_airline_peer
    ),
    make_feature("damped trend, harmonics and cycle", "harmonics", *EXACT_SIZES),
    make_feature("mathematical functions", "functions", *SAMPLED_SIZES),
    make_feature("eight families of observations", "families", *SAMPLED_SIZES),
    make_feature("truncations and cdf", "truncations", (100, 100), (1000, 1000)),
    make_feature("LKJ samples", "correlations", (100, 100), (1000, 1000)),
    make_feature("heading, with yields", "heading", *SAMPLED_SIZES, data=generate_angles),
    *(
        Feature(f"{name} example", EXAMPLE_DIRECTORY / f"{name}.ppl", *FIXED_DATA_SIZES, data=None)
        for name in ("radar", "clutter")
    ),
    make_feature("smoothed history", "smoothed", *EXACT_SIZES),
    make_feature("history filled by index", "indexed", *EXACT_SIZES),
    make_feature("producer and consumer loops", "two_loops", *EXACT_SIZES),
    make_feature("sum of a history", "summed_history", (100, 1), (3000, 1)),
    make_feature("list computed from the data", "differences", (100, 100), (100_000, 100)),
    make_feature("read and print every row", "level", (100, 1), (1_000_000, 1)),
    make_feature("quantiles on each row, exact", "level", *EXACT_SIZES, options=QUANTILE_OPTIONS),
    make_feature("quantiles on each row, sampled", "volatility", *SAMPLED_SIZES, options=QUANTILE_OPTIONS),
    make_feature("30 pooled groups", "groups", (100, 100), (1000, 1000), data=generate_grouped_rows),
    make_feature(
        "1,000 pooled groups",
        "many_groups",
        *EXACT_SIZES,
        data=partial(generate_grouped_rows, group_count=1000),
    ),
    make_feature("30 groups keyed by cells", "keyed_groups", *EXACT_SIZES, data=generate_grouped_rows),
    make_feature("closures", "closures", *SAMPLED_SIZES),
    make_feature("map, filter, reversed and round", "mapped", *EXACT_SIZES),
    make_feature("sorted data", "sorted_data", *EXACT_SIZES),
    make_feature("sorted samples", "sorted_samples", *SAMPLED_SIZES),
    make_feature("result of observe", "imputed", *EXACT_SIZES),
    make_feature("nested infer on each row", "nested_rows", *EXACT_SIZES),
    make_feature("nested infer, sampled", "nested_sample", *SAMPLED_SIZES),
    make_feature("mixture", "mixture", *SAMPLED_SIZES),
    make_feature("change point", "changepoint", *SAMPLED_SIZES),
    make_feature("subpopulations", "subpopulations", (100, 100), (300, 10_000)),
    make_feature("recursion", "recursion", (100, 100), (300, 10_000)),
    make_feature("unbounded state", "running_peak", (30, 1), (200, 1)),
    *(
        make_feature(
            f"engine {engine}", "noisy_level", *SAMPLED_SIZES, options={"engine": engine, "force": True}
        )
        for engine in ("ssi", "ds", "bp", "none")
    ),
    make_feature("importance", "noisy_level", *SAMPLED_SIZES, options={"method": "importance"}),
    make_feature("rejection", "dice", (3, 100), (100, 100_000), options={"method": "rejection"}),
    make_feature("enumerate", "dice", (3, None), (100, None), options={"method": "enumerate"}),
    make_feature("mh", "noisy_level", (100, 1000), (1000, 10_000), options={"method": "mh"}),
    make_feature("pmmh", "noisy_level", *ADAPTIVE_SIZES, options={"method": "pmmh"}),
    make_feature("default run, static parameters", "noisy_level", *ADAPTIVE_SIZES),
    make_feature("default run, no static parameters", "volatility", *ADAPTIVE_SIZES),
    Feature("PSDD learned and filtered", EXAMPLE_DIRECTORY / "pumps.ppl", *FIXED_DATA_SIZES, data=None),
    *map(make_streaming_feature, sorted(EXAMPLE_DIRECTORY.glob("streaming/*.ppl"))),
)
