"""Emits elementary functions on vectors, to float64 accuracy. LLVM would call libm once per lane."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache
from math import factorial
from typing import NamedTuple

from planppl.codegen.llvm.builder import (
    FLOAT64,
    INT64,
    LlvmValue,
    StackVariable,
    call_intrinsic,
    fma,
    maximum,
    minimum,
    select,
)
from planppl.codegen.llvm.control_flow import emit_for_loop, emit_if, native_function

ROUNDING_MAGIC = 1.5 * 2.0**52  # adding it leaves the nearest integer in the low bits
SIGN_MASK = 1 << 63
EXPONENT_BIAS = 1023
MANTISSA_MASK = (1 << 52) - 1
SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
LN_2 = Fraction("0.693147180559945309417232121458176568075500134360255254")
HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910")
PI = 2 * HALF_PI
STIRLING_COEFFICIENTS = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
APPROXIMATE_EXP_ERROR = 0.008  # the maximum relative error of `approximate_exp`


class _Series(NamedTuple):
    """Specify a power series, to be approximated on [`low`, `high`] by `term_count` terms."""

    get_coefficient: Callable[[int], Fraction]
    low: float
    high: float
    term_count: int


# What remains of each function after the leading terms that its emitter adds. All but the first are in x**2.
_EXP_SERIES = _Series(lambda k: Fraction(1, factorial(k + 2)), -0.347, 0.347, 10)
_ATANH_SERIES = _Series(lambda k: Fraction(2, 2 * k + 3), 0, 0.0295, 7)
_SIN_SERIES = _Series(lambda k: Fraction((-1) ** (k + 1), factorial(2 * k + 3)), 0, 0.617, 6)
_COS_SERIES = _Series(lambda k: Fraction((-1) ** (k + 1), factorial(2 * k + 2)), 0, 0.617, 7)
_SIN_PI_SERIES = _Series(lambda k: (-1) ** k * PI ** (2 * k + 1) / factorial(2 * k + 1), 0, 0.25, 8)
_COS_PI_SERIES = _Series(lambda k: (-1) ** k * PI ** (2 * k) / factorial(2 * k), 0, 0.25, 9)
_ATAN_SERIES = _Series(lambda k: Fraction((-1) ** (k + 1), 2 * k + 3), 0, 0.04, 8)


@cache
def _economize_series(series: _Series) -> list[float]:
    """Return the coefficients of `series` after Chebyshev economization of four higher terms."""
    coefficients = [series.get_coefficient(k) for k in range(series.term_count + 4)]
    slope = 2 / (Fraction(series.high) - Fraction(series.low))
    shift = -1 - slope * Fraction(series.low)
    zero = Fraction(0)
    chebyshev = [[Fraction(1)], [shift, slope]]
    while len(chebyshev) < len(coefficients):
        previous, last = chebyshev[-2:]
        terms = zip([*last, zero], [zero, *last], [*previous, zero, zero], strict=True)
        chebyshev.append([2 * (shift * a + slope * b) - c for a, b, c in terms])
    while len(coefficients) > series.term_count:
        polynomial = chebyshev[len(coefficients) - 1]
        ratio = coefficients[-1] / polynomial[-1]
        coefficients = [a - ratio * b for a, b in zip(coefficients[:-1], polynomial[:-1], strict=True)]
    return [float(coefficient) for coefficient in coefficients]


def _split_constant(constant: Fraction, count: int) -> list[float]:
    """Return `count` floats that sum to `constant`. All but the last have 32 bits, for exact products."""
    if count == 1:
        return [float(constant)]
    mantissa, exponent = math.frexp(constant)
    head = math.ldexp(round(mantissa * 2**32), exponent - 32)
    return [head, *_split_constant(constant - Fraction(head), count - 1)]


def evaluate_polynomial(x: LlvmValue, coefficients: Sequence[float]) -> LlvmValue:
    """Return the polynomial in `x` with `coefficients` in ascending order, by Horner's rule."""
    total = x.coerce_operand(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = fma(total, x, coefficient)
    return total


def _evaluate_series(x: LlvmValue, series: _Series) -> LlvmValue:
    return evaluate_polynomial(x, _economize_series(series))


def call_libm(name: str, *arguments: LlvmValue) -> LlvmValue:
    """Return the C library's function `name` of `arguments`, with one call per lane."""
    builder, width = arguments[0].builder, arguments[0].width
    if width == 1:
        return builder.emit_call(name, FLOAT64, *arguments)
    arrays = [builder.allocate_array(FLOAT64, width) for _ in arguments]
    for array, argument in zip(arrays, arguments, strict=True):
        array.store(argument)
    with emit_for_loop(builder.make_constant(width, INT64)) as lane:
        arrays[0][lane] = builder.emit_call(name, FLOAT64, *(array[lane] for array in arrays))
    return arrays[0].load(width)


def _apply_slow_path(
    fast_result: LlvmValue, needs_slow_path: LlvmValue, emit_slow_path: Callable[[], LlvmValue]
) -> LlvmValue:
    """Return `fast_result`, with `emit_slow_path()` in the lanes of `needs_slow_path`, if there are any."""
    result = StackVariable(fast_result)
    with emit_if(needs_slow_path.reduce_any(), is_unlikely=True):
        result.value = select(needs_slow_path, emit_slow_path(), fast_result)
    return result.value


def _reduce_exp(x: LlvmValue, bias: int = 0) -> tuple[LlvmValue, LlvmValue]:
    """Return `m` and an integer with `k + bias` in its low bits, where exp(`x`) = (1 + m) * 2**k."""
    rounded = fma(x, float(1 / LN_2), ROUNDING_MAGIC + bias)
    for term in _split_constant(LN_2, 2):
        x = fma(rounded - (ROUNDING_MAGIC + bias), -term, x)
    return fma(x * x, _evaluate_series(x, _EXP_SERIES), x), rounded.bitcast()


@native_function(inline=True)
def exp(x: LlvmValue) -> LlvmValue:
    """Return exp(`x`). The power of two is applied as two factors, each of which is a normal float."""
    clamped = maximum(x.coerce_operand(-746.0), minimum(x.coerce_operand(710.0), x))
    fraction, exponent = _reduce_exp(clamped, 2 * EXPONENT_BIAS)
    half = exponent >> 1
    first_scale, second_scale = ((k << 52).bitcast() for k in (half, exponent - half))
    return fma(fraction, first_scale, first_scale) * second_scale


def _invalidate_beyond_512(x: LlvmValue, value: LlvmValue) -> LlvmValue:
    """Return `value` where the magnitude of `x` is below 512. Elsewhere a product overflows, to yield NaN."""
    return fma(x * 2.0**1015, 0.0, value)


@native_function(inline=True)
def bounded_exp(x: LlvmValue) -> LlvmValue:
    """Return exp(`x`) where the magnitude of `x` is below 512, else NaN."""
    fraction, exponent = _reduce_exp(x, EXPONENT_BIAS)
    scale = (exponent << 52).bitcast()
    return fma(fraction, scale, _invalidate_beyond_512(x, scale))


@native_function(inline=True)
def exp_nonpositive(x: LlvmValue) -> LlvmValue:
    """Return exp(`x`) for `x` <= 0. It is zero for NaN, and where it would be a slow subnormal."""
    fraction, exponent = _reduce_exp(x)
    return select(x > -700.0, ((fraction + 1.0).bitcast() + (exponent << 52)).bitcast(), 0.0)


def approximate_exp(x: LlvmValue) -> LlvmValue:
    """Return exp(`x`) as a `FLOAT32` vector, within `APPROXIMATE_EXP_ERROR` on [-40, 0].

    It is exp(-40) below that and for NaN, so its square is never subnormal. A fixed-point base-2 logarithm,
    read as the bits of a float, is exact at each power of two and linear between them. Two such
    interpolants, half an octave apart, cancel most of each other's error. The lanes are permuted.
    """
    bias = 127 - 1.05396  # that of a `FLOAT32`, less the mean base-2 logarithm of the excess of the sum
    bits = fma(maximum(x, -40.0), float(1 / LN_2), 1.5 * 2.0**29 + bias).extract_low_words()
    return fma((bits + (1 << 22)).bitcast(), math.sqrt(0.5), bits.bitcast())


def _reduce_log(x: LlvmValue) -> tuple[LlvmValue, LlvmValue, LlvmValue, LlvmValue]:
    """Return `k`, `f`, `s` and `z`, where `x` = (1 + f) * 2**k, log(1 + f) = 2 atanh(s) and z = s * s."""
    bits = x.bitcast() + ((EXPONENT_BIAS << 52) - SQRT_HALF_BITS)
    f = ((bits & MANTISSA_MASK) + SQRT_HALF_BITS).bitcast() - 1.0
    s = f / (f + 2.0)
    k = (bits >> 52 | EXPONENT_BIAS + 52 << 52).bitcast() - (2.0**52 + EXPONENT_BIAS)
    return k, f, s, s * s


def _is_positive_normal(x: LlvmValue) -> LlvmValue:
    return (x.bitcast() - (1 << 52)).is_below_unsigned(2046 << 52)


def _sum_log_series(k: LlvmValue, f: LlvmValue, s: LlvmValue, z: LlvmValue) -> LlvmValue:
    return fma(k, float(LN_2), fma(s, fma(z, _evaluate_series(z, _ATANH_SERIES), -f), f))  # 2s = f - fs


@native_function(inline=True)
def unchecked_log(x: LlvmValue) -> LlvmValue:
    """Return log(`x`) for a positive, normal and finite `x`."""
    return _sum_log_series(*_reduce_log(x))


@native_function(inline=True)
def bounded_log(x: LlvmValue) -> LlvmValue:
    """Return log(`x`) where `x` is positive and its binary exponent is between -512 and 512, else NaN."""
    k, f, s, z = _reduce_log(x)  # the sign bit adds 2048 to `k`, modulo 4096
    return _sum_log_series(_invalidate_beyond_512(k, k), f, s, z)


@native_function(inline=True)
def log(x: LlvmValue) -> LlvmValue:
    """Return log(`x`) for any `x`."""

    def emit_special_cases() -> LlvmValue:
        if_subnormal = unchecked_log(x * 2.0**64) - float(64 * LN_2)
        if_positive = select(x < 1.0, if_subnormal, x)
        return select(x > 0.0, if_positive, select(x.eq(0.0), -math.inf, math.nan))

    return _apply_slow_path(unchecked_log(x), ~_is_positive_normal(x), emit_special_cases)


@native_function(inline=True)
def log1p(x: LlvmValue) -> LlvmValue:
    """Return log(1 + `x`), corrected for the rounding of the sum."""
    u = x + 1.0
    return log(u) + select(u < 2.0, (x - (u - 1.0)) * (2.0 - u), 0.0)  # near 1, 2 - u approximates 1 / u


@native_function(inline=False)
def lgamma(x: LlvmValue) -> LlvmValue:
    """Return log|gamma(`x`)| by Stirling's series. An argument below 10 is first shifted up by 10."""
    is_small = x < 10.0
    y = select(is_small, x + 10.0, x)
    inverse = 1.0 / y
    series = evaluate_polynomial(inverse * inverse, STIRLING_COEFFICIENTS)
    correction = fma(inverse, series, 0.5 * math.log(2 * math.pi) - 0.5)
    stirling = fma(y - 0.5, log(y) - 1.0, correction)

    def emit_recurrence() -> LlvmValue:
        outer = x * (x + 9.0)  # (x + k) * (x + 9 - k) = outer + k * (9 - k)
        product = (outer * (outer + 8.0)) * ((outer + 14.0) * (outer + 18.0)) * (outer + 20.0)
        result = select(x.eq(1.0) | x.eq(2.0), 0.0, stirling - log(select(is_small, product, 1.0)))
        return _apply_slow_path(result, x < 0.0, lambda: call_libm("lgamma", x))

    return _apply_slow_path(stirling, is_small, emit_recurrence)


def _flip_sign(x: LlvmValue, bits: LlvmValue) -> LlvmValue:
    """Return `x`, negated where the top bit of `bits` is set."""
    return (x.bitcast() ^ (bits & SIGN_MASK)).bitcast()


def _compute_sin_cos(x: LlvmValue) -> tuple[LlvmValue, LlvmValue]:
    """Return the sine and cosine of `x` = r + quadrant * pi / 2, where |r| <= pi / 4."""
    rounded = fma(x, float(1 / HALF_PI), ROUNDING_MAGIC)
    r = x
    for term in _split_constant(HALF_PI, 3):
        r = fma(rounded - ROUNDING_MAGIC, -term, r)
    quadrant = rounded.bitcast()
    z = r * r
    sine = fma(r * z, _evaluate_series(z, _SIN_SERIES), r)
    cosine = fma(z, _evaluate_series(z, _COS_SERIES), 1.0)
    is_odd = (quadrant & 1).ne(0)
    sine, cosine = select(is_odd, cosine, sine), select(is_odd, sine, cosine)
    return _flip_sign(sine, quadrant << 62), _flip_sign(cosine, (quadrant + 1) << 62)


def _handle_large_angles(name: str, x: LlvmValue, fast_result: LlvmValue) -> LlvmValue:
    """Return `fast_result`, or libm's function `name` where `x` is too large for the range reduction."""
    return _apply_slow_path(fast_result, abs(x) > 1e6, lambda: call_libm(name, x))


@native_function(inline=False)
def sin(x: LlvmValue) -> LlvmValue:
    """Return sin(`x`)."""
    return _handle_large_angles("sin", x, _compute_sin_cos(x)[0])


@native_function(inline=False)
def cos(x: LlvmValue) -> LlvmValue:
    """Return cos(`x`)."""
    return _handle_large_angles("cos", x, _compute_sin_cos(x)[1])


@native_function(inline=False)
def tan(x: LlvmValue) -> LlvmValue:
    """Return tan(`x`)."""
    sine, cosine = _compute_sin_cos(x)
    return _handle_large_angles("tan", x, sine / cosine)


def polar_to_cartesian(radius: LlvmValue, revolutions: LlvmValue) -> tuple[LlvmValue, LlvmValue]:
    """Return (x, y) at `radius` and the angle 2 pi * `revolutions`, for |`revolutions`| <= 0.5.

    It applies the double-angle formulas to half the angle, which needs no range reduction.
    """
    z = revolutions * revolutions
    sine = revolutions * _evaluate_series(z, _SIN_PI_SERIES)
    cosine = _evaluate_series(z, _COS_PI_SERIES)
    chord = radius * (sine + sine)
    return fma(-chord, sine, radius), chord * cosine


@native_function(inline=False)
def tanh(x: LlvmValue) -> LlvmValue:
    """Return tanh(`x`)."""
    fraction, exponent = _reduce_exp(2.0 * select(abs(x) > 20.0, 20.0, abs(x)), EXPONENT_BIAS)
    scale = (exponent << 52).bitcast()
    expm1 = fma(fraction, scale, scale - 1.0)  # exp(2|x|) - 1
    return call_intrinsic("copysign", expm1 / (expm1 + 2.0), x)


@native_function(inline=False)
def atan2(y: LlvmValue, x: LlvmValue) -> LlvmValue:
    """Return the angle of the point (`x`, `y`), in [-pi, pi]."""
    is_steep = abs(y) > abs(x)
    low, high = select(is_steep, abs(x), abs(y)), select(is_steep, abs(y), abs(x))
    # Rotate back by the nearest multiple of pi / 8.
    slope, angle = x.coerce_operand(0.0), x.coerce_operand(0.0)
    for k in 1, 2:
        is_beyond = low > high * math.tan((2 * k - 1) * math.pi / 16)
        tangent = math.tan(k * math.pi / 8)
        slope, angle = select(is_beyond, tangent, slope), select(is_beyond, math.atan(tangent), angle)
    t = fma(-slope, high, low) / fma(slope, low, high)
    angle = angle + fma(t * t * t, _evaluate_series(t * t, _ATAN_SERIES), t)
    angle = select(is_steep, math.pi / 2 - angle, angle)
    angle = call_intrinsic("copysign", select(x < 0.0, math.pi - angle, angle), y)
    return _apply_slow_path(angle, (high < 1e-290) | (high > 1e290), lambda: call_libm("atan2", y, x))


def _truncate_mantissa(x: LlvmValue) -> LlvmValue:
    """Return the leading 26 bits of `x`. The product of two such floats is exact."""
    return (x.bitcast() & -(1 << 27)).bitcast()


@native_function(inline=False)
def power(x: LlvmValue, y: LlvmValue) -> LlvmValue:
    """Return exp(`y` log `x`), with the exponent held as a head and a tail.

    Operands with short mantissas, such as small integers, go to libm so that exact results stay exact.
    """
    k, f, s, z = _reduce_log(x)
    ln_2_head, ln_2_tail = _split_constant(LN_2, 2)
    s_head, divisor = _truncate_mantissa(s), _truncate_mantissa(f + 2.0)
    s_tail = ((f - s_head * divisor) - s_head * (f - (divisor - 2.0))) / (f + 2.0)
    remainder = fma(k, ln_2_tail, fma(s * z, _evaluate_series(z, _ATANH_SERIES), 2.0 * s_tail))
    log_head = _truncate_mantissa(k * ln_2_head + 2.0 * s_head + remainder)
    log_tail = (k * ln_2_head - log_head) + 2.0 * s_head + remainder
    head = _truncate_mantissa(y) * log_head
    tail = fma(y - _truncate_mantissa(y), log_head, y * log_tail)
    exponent = head + tail
    estimate = exp(exponent)
    are_short = _truncate_mantissa(x).eq(x) & _truncate_mantissa(y).eq(y)
    is_regular = _is_positive_normal(x) & (abs(y) <= 32.0) & (abs(exponent) < 700.0) & ~are_short
    result = fma(estimate, (head - exponent) + tail, estimate)
    return _apply_slow_path(result, ~is_regular, lambda: call_libm("pow", x, y))


@native_function(inline=True)
def modulo(a: LlvmValue, b: LlvmValue) -> LlvmValue:
    """Return `a % b`, with the sign of `b` as in Python. A fused multiply-add keeps the remainder exact."""
    quotient = call_intrinsic("floor", a / b)  # rounding can make it too large by 1
    is_regular = (abs(quotient) < 2.0**52) & (abs(b) < math.inf)
    remainder = call_intrinsic("fma", -quotient, b, a)
    remainder = _apply_slow_path(remainder, ~is_regular, lambda: call_libm("fmod", a, b))
    has_wrong_sign = remainder.ne(0.0) & ((remainder < 0.0) ^ (b < 0.0))
    return call_intrinsic("copysign", select(has_wrong_sign, remainder + b, remainder), b)
