"""Factorizes the covariance of a large `MvGaussian` with LAPACK."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
lazy from scipy.linalg import lapack

from planppl.ir.prng import FloatArray
from planppl.tracer.operations.linear_algebra import COVARIANCE_TOLERANCE

# Fractions of the diagonal that are added in turn, until a numerically singular matrix has a factor.
RELATIVE_JITTERS = (0.0, 1e-14, 1e-12, 1e-10, COVARIANCE_TOLERANCE)


@lru_cache(8)
def _get_lower_triangle(size: int) -> NDArray[np.bool_]:
    return np.tri(size, k=-1, dtype=bool)


@np.errstate(all="ignore")
def factorize_covariance(covariance: FloatArray) -> FloatArray:
    """Return each item's variance given the earlier ones, and then the rows of its coefficients on them.

    All are NaN unless `covariance` is symmetric and positive semi-definite.
    """
    size, variances = len(covariance), covariance.diagonal()
    scales, is_constant = np.sqrt(variances), variances == 0
    asymmetry = np.abs(covariance - covariance.T)
    is_valid = (asymmetry <= np.outer(COVARIANCE_TOLERANCE * scales, scales)).all()
    for jitter in RELATIVE_JITTERS if is_valid and not covariance[is_constant].any() else ():
        matrix = covariance.copy()
        np.fill_diagonal(matrix, np.where(is_constant, 1.0, variances * (1.0 + jitter)))
        # The transpose is in Fortran order, so LAPACK overwrites it with U of `matrix` = U' U.
        factor, failed_minor = lapack.dpotrf(matrix.T, overwrite_a=True)
        if not failed_minor:
            pivots = factor.diagonal().copy()
            coefficients = lapack.dtrtri(factor, overwrite_c=True)[0].T
            coefficients *= -pivots[:, None]
            conditional_variances = np.where(is_constant, 0.0, pivots * pivots)
            return np.concatenate([conditional_variances, coefficients[_get_lower_triangle(size)]])
    return np.full(size * (size + 1) // 2, math.nan)
