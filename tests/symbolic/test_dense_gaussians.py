"""Large, densely linked Gaussian states match dense linear algebra on their independent noise terms."""

import numpy as np
import pytest
from scipy import stats

import planppl
from planppl.routines import linear_gaussian

STATE_SIZE = 44
ROW_COUNT = 30
VECTOR_SIZE = 400  # the mean, and more noise terms than any program creates
EXECUTORS = ["arrays", "looped", "native"]


class GaussianOracle:
    """Represent each Gaussian as a vector: its mean, then its coefficient on each standard normal noise."""

    def __init__(self):
        self.noise_vectors = iter(np.eye(VECTOR_SIZE)[1:])
        self.observed_vectors = []
        self.observed_values = []

    def create_variable(self, mean, variance):
        mean = mean * np.eye(VECTOR_SIZE)[0] if np.isscalar(mean) else mean
        return mean + np.sqrt(variance) * next(self.noise_vectors)

    def observe_value(self, mean, variance, value):
        if value is not None:
            self.observed_vectors.append(self.create_variable(mean, variance))
            self.observed_values.append(value)

    def compute_moments(self, queries):
        """Return the posterior means and variances of `queries`, and the observations' prior moments."""
        observed, queries = np.array(self.observed_vectors), np.array(queries)
        covariance = observed[:, 1:] @ observed[:, 1:].T
        cross_covariance = queries[:, 1:] @ observed[:, 1:].T
        gain = np.linalg.solve(covariance, cross_covariance.T).T
        means = queries[:, 0] + gain @ (self.observed_values - observed[:, 0])
        variances = (queries[:, 1:] ** 2).sum(axis=1) - (gain * cross_covariance).sum(axis=1)
        return means, variances, observed[:, 0], covariance


def run_oracle(source, rows, **fixed_families):
    """Run `source` as Python on `rows`, and return the observed values and the oracle's moments.

    Each of `fixed_families` replaces a distribution by a function that returns the sampled value.
    """
    oracle = GaussianOracle()
    namespace = {
        "Gaussian": lambda *params: params,
        "sample": lambda prior: oracle.create_variable(*prior) if isinstance(prior, tuple) else prior,
        "observe": lambda params, value: oracle.observe_value(*params, value),
        **fixed_families,
    }
    exec(source, namespace)
    return oracle.observed_values, *oracle.compute_moments(namespace["model"](rows))


def compute_expected(source, rows, **fixed_families):
    """Return the exact posterior means, variances and log-evidence of `source` on `rows`."""
    values, means, variances, prior_mean, covariance = run_oracle(source, rows, **fixed_families)
    return means, variances, stats.multivariate_normal.logpdf(values, prior_mean, covariance)


def assert_posterior_matches(posterior, means, variances, log_evidence):
    assert [summary["mean"] for summary in posterior.result] == pytest.approx(means, abs=1e-8)
    assert [summary["sd"] ** 2 for summary in posterior.result] == pytest.approx(variances, abs=1e-8)
    assert posterior.log_evidence == pytest.approx(log_evidence, abs=1e-8)


@pytest.fixture
def routine_names(monkeypatch):
    """Return the set to which each Gaussian routine adds its symbol name when it is created."""
    names = set()
    original_init = linear_gaussian._GaussianRoutine.__init__

    def record_init(self, *arguments):
        names.add(self.function_name)
        original_init(self, *arguments)

    monkeypatch.setattr(linear_gaussian._GaussianRoutine, "__init__", record_init)
    return names


def make_rows(has_missing_values=True):
    """Return rows of two distinct state indices and an observation."""
    rng = np.random.default_rng(0)
    rows = []
    for t in range(ROW_COUNT):
        i, j = map(int, rng.choice(STATE_SIZE, 2, replace=False))
        rows.append([i, j, None if has_missing_values and t % 7 == 3 else 3 * rng.normal()])
    return rows


def make_program(body, result="e", preamble="", variance="1 + k % 3"):
    """Return the source of a model that runs `body`, whose lines are separated by "; ", on each row."""
    body_lines = body.replace("; ", "\n        ")
    return f"""
def model(rows):
    {preamble}
    e = [sample(Gaussian(k / 10, {variance})) for k in range({STATE_SIZE})]
    x = sample(Gaussian(0, {variance.replace("k", "1")}))
    xs = []
    t = 0
    for i, j, y in rows:
        {body_lines}
        t += 1
    return {result}
"""


REGRESSION = f"sum(e[k] * ((k * i + j) % 5 - 2) for k in range({STATE_SIZE}))"
PROGRAMS = {
    "regression": make_program(f"observe(Gaussian({REGRESSION}, 2), y)", "e + [e[0] - 2 * e[9], e[1] + x]"),
    "season by index": make_program(
        f"x = sample(Gaussian(0.9 * x, 1)); observe(Gaussian(x + e[5 * t % {STATE_SIZE}], 1), y)", "e + [x]"
    ),
    "rotating season": make_program(
        "e = [sample(Gaussian(-sum(e), 0.1))] + e[:-1]; x = sample(Gaussian(x, 1)); "
        "observe(Gaussian(x + e[0], 1), y)"
    ),
    "drifting ratings": make_program(
        "e[i] = sample(Gaussian(e[i], 0.3)); observe(Gaussian(e[i] - e[j], 1), y)",
    ),
    "zero variances": make_program(
        f"x = sample(Gaussian({REGRESSION}, t % 2)); observe(Gaussian(x, 1), y)", "e + [x]", variance="k % 3"
    ),
    "under a condition": make_program(f"if i < j:;     observe(Gaussian({REGRESSION}, 2), y)"),
    "history": make_program(
        f"x = sample(Gaussian(x, 1)); xs.append(x); observe(Gaussian(x + {REGRESSION}, 1), y)", "xs"
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_dense_state_posterior_is_exact(name, routine_names):
    posterior = planppl.loads(PROGRAMS[name]).run(make_rows(), particles=1)
    assert posterior.exact and routine_names == {"apply_swaps", "compute_moments"}
    assert_posterior_matches(posterior, *compute_expected(PROGRAMS[name], make_rows()))


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize(
    "body",
    [
        f"observe(Gaussian({REGRESSION}, 1 + 3 * z), y)",
        f"observe(Gaussian({REGRESSION}, 2), y if y is None else y - z)",
        f"if z or i < j:;     observe(Gaussian({REGRESSION} * (1 + z), 900), y)",
    ],
    ids=["variance", "value", "mask"],
)
@pytest.mark.subsampled(2)
def test_dense_routines_accept_per_particle_operands(body, executor, routine_names):
    source = make_program(body, "[z * e[0]] + e", "z:sample = sample(Bernoulli(0.5))")
    rows, python_source = make_rows()[:6], source.replace(":sample", "")
    posterior = planppl.loads(source).run(rows, particles=21, seed=1, executor=executor, resample_below=0)
    means_0, variances_0, log_evidence_0 = compute_expected(python_source, rows, Bernoulli=lambda p: 0)
    means_1, variances_1, log_evidence_1 = compute_expected(python_source, rows, Bernoulli=lambda p: 1)
    # The evidence determines the number of particles that sampled z = 1.
    log_evidences = [
        np.logaddexp(np.log(count) + log_evidence_1, np.log(21 - count) + log_evidence_0) - np.log(21)
        for count in range(1, 21)
    ]
    count = 1 + np.abs(np.array(log_evidences) - posterior.log_evidence).argmin()
    weight = count / 21 * np.exp(log_evidence_1 - log_evidences[count - 1])
    means = weight * means_1 + (1 - weight) * means_0
    between_variances = weight * (1 - weight) * (means_1 - means_0) ** 2
    variances = weight * variances_1 + (1 - weight) * variances_0 + between_variances
    assert routine_names == {"apply_swaps", "compute_moments"}
    assert_posterior_matches(posterior, means, variances, log_evidences[count - 1])


@pytest.mark.parametrize("executor", EXECUTORS)
def test_dense_state_with_inverse_gamma_scale_is_exact(executor, routine_names):
    body = f"x = sample(Gaussian(x, s)); observe(Gaussian(x + {REGRESSION}, 2 * s), y)"
    source = make_program(body, preamble="s = sample(InvGamma(3, 5))", variance="(1 + k % 3) * s")
    values, means, variances, prior_mean, covariance = run_oracle(
        source, make_rows(), InvGamma=lambda *params: 1.0
    )
    residuals = values - prior_mean
    scale = (5 + residuals @ np.linalg.solve(covariance, residuals) / 2) / (3 + len(values) / 2 - 1)
    log_evidence = stats.multivariate_t.logpdf(values, prior_mean, covariance * 5 / 3, df=6)
    posterior = planppl.loads(source).run(make_rows(), executor=executor)
    assert posterior.exact and routine_names == {"apply_swaps", "compute_moments"}
    assert_posterior_matches(posterior, means, scale * variances, log_evidence)


def test_quantiles_match_exact_gaussian():
    means, variances, _ = compute_expected(PROGRAMS["regression"], make_rows(has_missing_values=False))
    posterior = planppl.loads(PROGRAMS["regression"]).run(
        make_rows(has_missing_values=False), particles=1, quantiles=[0.9]
    )
    actual = [summary["quantiles"]["0.9"] for summary in posterior.result]
    assert actual == pytest.approx(stats.norm.ppf(0.9, means, np.sqrt(variances)))


@pytest.mark.parametrize("executor", ["arrays", "looped"])
def test_indexed_replacement_with_per_particle_variance_is_exact(executor):
    body = "e[i] = sample(Gaussian(e[i], 0.3 * q)); observe(Gaussian(e[i] - e[j], 1), y)"
    source = make_program(body, preamble="q:sample = sample(Bernoulli(1.0))")
    posterior = planppl.loads(source).run(make_rows()[:5], particles=9, seed=1, executor=executor)
    assert_posterior_matches(
        posterior, *compute_expected(source.replace(":sample", ""), make_rows()[:5], Bernoulli=lambda p: 1)
    )


def test_exponential_of_dense_variable_has_lognormal_moments():
    means, variances, log_evidence = compute_expected(PROGRAMS["regression"], make_rows())
    source = PROGRAMS["regression"].replace("return e +", "return [exp(e[3])] + e +")
    lognormal = stats.lognorm(np.sqrt(variances[3]), scale=np.exp(means[3]))
    posterior = planppl.loads(source).run(make_rows(), particles=1)
    assert_posterior_matches(
        posterior, [lognormal.mean(), *means], [lognormal.var(), *variances], log_evidence
    )


def test_resumed_dense_state_is_exact(tmp_path):
    model = planppl.loads(PROGRAMS["rotating season"])
    model.run(make_rows()[:10], save_state=tmp_path / "state")
    resumed = model.run(make_rows()[10:], resume=tmp_path / "state")
    assert_posterior_matches(resumed, *compute_expected(PROGRAMS["rotating season"], make_rows()))


def test_small_state_uses_no_dense_routine(routine_names):
    source = PROGRAMS["regression"].replace(str(STATE_SIZE), "20")
    assert_posterior_matches(
        planppl.loads(source).run(make_rows(), particles=1), *compute_expected(source, make_rows())
    )
    assert not routine_names
