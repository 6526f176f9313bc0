"""The statsmodels baseline: its compiled Kalman filter, with no stored history."""

import numpy as np
from statsmodels.tsa.statespace.kalman_filter import MEMORY_CONSERVE, KalmanFilter

from benchmarks.baselines.problems import FilterResult, FloatArray, PreparedFilter


def prepare_filter(rows: FloatArray) -> PreparedFilter:
    """Return a function that filters `rows` under the `kalman` model."""
    identity = np.eye(1)
    kalman = KalmanFilter(
        1, 1, design=identity, obs_cov=identity, transition=identity, selection=identity, state_cov=identity
    )
    kalman.bind(rows)
    kalman.initialize_known(np.zeros(1), identity)  # the prediction for the first row

    def run_filter() -> FilterResult:
        result = kalman.filter(conserve_memory=MEMORY_CONSERVE)
        return float(result.llf), [float(result.filtered_state[0, -1])]

    return run_filter
