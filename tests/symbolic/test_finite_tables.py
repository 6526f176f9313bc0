"""Hidden Markov models whose probabilities underflow match the forward algorithm in log space."""

import numpy as np
import pytest
from scipy import special, stats

import planppl

HMM_TEMPLATE = """
def model(rows):
    state = 0
    for y in rows:
        state:symbolic = sample(Categorical({transitions}[state]))
        observe(Gaussian(50 * state, 1), y)
        yield state
"""
TRANSITION_MATRICES = {
    "sticky": 0.01 + 0.96 * np.eye(4),
    "dense": np.random.default_rng(1).dirichlet(np.ones(4), 4),
    "large": np.random.default_rng(1).dirichlet(np.ones(13), 13),
    "triangular": np.triu(np.ones((4, 4))) / [[4], [3], [2], [1]],
    "rare": np.eye(4) + 1e-80,
    "very rare": np.eye(4) + 1e-300,
}
ROWS = [0, 150, 150, 0, 0, 0, None, 75.01, 100, -40, 0, 0, 50]


@pytest.mark.parametrize("executor", ["arrays", "looped", "native"])
@pytest.mark.parametrize("name", TRANSITION_MATRICES)
def test_state_probability_recovers_from_underflow(name, executor):
    states = np.arange(len(TRANSITION_MATRICES[name]))
    with np.errstate(divide="ignore"):
        log_transitions = np.log(TRANSITION_MATRICES[name])
        log_joint = np.log(1.0 * (states == 0))
    expected_means = []
    for y in ROWS:
        log_joint = special.logsumexp(log_joint[:, None] + log_transitions, axis=0)
        log_joint += 0 if y is None else stats.norm.logpdf(y, 50 * states)
        expected_means.append(special.softmax(log_joint) @ states)
    model = planppl.loads(HMM_TEMPLATE.format(transitions=TRANSITION_MATRICES[name].tolist()))
    actual = model.run(ROWS, particles=1, executor=executor).to_dict()
    assert actual["log_evidence"] == pytest.approx(special.logsumexp(log_joint), rel=1e-13)
    assert [summary["mean"] for summary in actual["yields"]] == pytest.approx(
        expected_means, rel=1e-9, abs=1e-300
    )
