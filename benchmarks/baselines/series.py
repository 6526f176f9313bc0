"""Polynomial coefficients for log, exp and sin, which a compiler can vectorize, unlike calls to libm.

Coefficients are ordered from the highest power down. Truncation errors are near 1e-16.
"""

import math

LN_2 = math.log(2)
SQRT_HALF_BITS = 0x3FE6A09E667F3BCD  # the float64 bit pattern of sqrt(1/2)

# log(m) = s * polynomial(s * s) with s = (m - 1) / (m + 1), for m in [sqrt(1/2), sqrt(2))
LOG_COEFFICIENTS = tuple(2 / (2 * k + 1) for k in range(9, -1, -1))
# exp(r) = polynomial(r), for |r| <= log(2) / 2
EXP_COEFFICIENTS = tuple(1 / math.factorial(k) for k in range(12, -1, -1))
# sin(x) = x * polynomial(x * x), for |x| <= pi / 2
SIN_COEFFICIENTS = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(9, -1, -1))
