"""The standard library's module `timeseries`, for functions that `planppl.model` decorates."""

# Generated from stdlib/timeseries.ppl by `python -m planppl.frontend.python.stub_generator`.
# ruff: noqa: B006, E501, RUF100
# fmt: off

from planppl.language.values import Value, make_call_error


def local_level(level: Value, var: Value) -> Value:
    """Return the value after `level` in a random walk whose increments have variance `var`."""
    raise make_call_error('local_level')


def local_linear_trend(level: Value, slope: Value, level_var: Value, slope_var: Value) -> Value:
    """Return the next (level, slope): `level` gains `slope`, and each gains noise of `level_var` or `slope_var`."""
    raise make_call_error('local_linear_trend')


def seasonal_start(period: Value, var: Value) -> Value:
    """Return an initial state for `seasonal`: `period - 1` Gaussian effects with mean zero and variance `var`."""
    raise make_call_error('seasonal_start')


def seasonal(effects: Value, var: Value) -> Value:
    """Return the next state of a seasonal pattern, whose effects over one period sum to noise of variance `var`.

    `effects` holds the last `period - 1` effects, newest first. Entry 0 of the result is the current effect.
    """
    raise make_call_error('seasonal')


def autoregressive(lags: Value, coefficients: Value, var: Value) -> Value:
    """Return the next state of a zero-mean AR(p) process, with innovations of variance `var`.

    `lags` holds the last p values, newest first, and `coefficients` is in the same order.
    Entry 0 of the result is the current value.
    """
    raise make_call_error('autoregressive')


def damped_trend(level: Value, slope: Value, level_var: Value, slope_var: Value, damping: Value) -> Value:
    """Return the next (level, slope) of a local linear trend whose slope shrinks by the factor `damping`."""
    raise make_call_error('damped_trend')


def cycle_start(var: Value, damping: Value) -> Value:
    """Return an initial state for `cycle` with the same `var` and `damping`, from its stationary distribution."""
    raise make_call_error('cycle_start')


def cycle(state: Value, period: Value, var: Value, damping: Value=1) -> Value:
    """Return the next state of a stochastic cycle: a pair, whose entry 0 is the current value.

    The pair rotates once in `period` steps and shrinks by `damping`, and each entry gains noise of variance `var`.
    """
    raise make_call_error('cycle')


def trigonometric_start(harmonics: Value, var: Value) -> Value:
    """Return an initial state for `trigonometric_season`: `harmonics` pairs of mean zero and variance `var`."""
    raise make_call_error('trigonometric_start')


def trigonometric_season(state: Value, period: Value, var: Value) -> Value:
    """Return the current effect and the next state of a season of any real `period`.

    The effect is a sum of undamped cycles, whose periods are `period`, `period / 2` and so on.
    """
    raise make_call_error('trigonometric_season')


def stationary_coefficients(order: Value) -> Value:
    """Return `order` coefficients of an AR process, drawn uniformly from those that are stationary.

    The variables are the partial autocorrelations, whose distributions are those of Jones (1987).
    """
    raise make_call_error('stationary_coefficients')


def invertible_coefficients(order: Value) -> Value:
    """Return `order` coefficients of an MA process, drawn uniformly from those that are invertible."""
    raise make_call_error('invertible_coefficients')


def weigh_lags(coefficients: Value, lags: Value) -> Value:
    """Return the sum of the products of `coefficients` and the first of `lags`."""
    raise make_call_error('weigh_lags')


def compute_predictors(coefficients: Value, var: Value) -> Value:
    """Return the best predictor of an AR process from each number of lags, as (coefficients, error variance).

    This is the Levinson recursion in reverse.
    """
    raise make_call_error('compute_predictors')


def extend_stationary_lags(lags: Value, predictors: Value) -> Value:
    """Return `lags`, newest first, after one more value of the stationary process that has `predictors`."""
    raise make_call_error('extend_stationary_lags')


def autoregressive_start(coefficients: Value, var: Value) -> Value:
    """Return an initial state for `autoregressive`, from its stationary distribution."""
    raise make_call_error('autoregressive_start')


def multiply_lag_polynomials(coefficients: Value, seasonal_coefficients: Value, period: Value, sign: Value) -> Value:
    """Return the coefficients of the product of two lag polynomials, the second in steps of `period`.

    Each polynomial is 1 plus `sign` times its coefficients: `sign` is -1 for AR, and 1 for MA.
    """
    raise make_call_error('multiply_lag_polynomials')


def arima_start(ar: Value, ma: Value, var: Value, d: Value=0, seasonal_ar: Value=[], seasonal_ma: Value=[], seasonal_d: Value=0, period: Value=1, start_var: Value=None) -> Value:
    """Return an initial state for `arima`. The series is differenced `d` times, and `seasonal_d` times at `period`.

    What remains is a stationary, zero-mean ARMA process, whose innovations have variance `var`. The coefficients
    start at lag 1. The level and the differences before the start have mean zero and variance `start_var`,
    which a differenced series needs.
    """
    raise make_call_error('arima_start')


def arima(state: Value) -> Value:
    """Return the next value and the next state of a seasonal ARIMA process: a moving average of an AR process."""
    raise make_call_error('arima')


def arma_start(ar: Value, ma: Value, var: Value) -> Value:
    """Return an initial state for `arma`, from the stationary distribution of that zero-mean process."""
    raise make_call_error('arma_start')


def arma(state: Value) -> Value:
    """Return the next value and the next state of an ARMA process."""
    raise make_call_error('arma')
