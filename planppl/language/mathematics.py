"""Mathematical functions, arrays and linear algebra. A function of one number also maps over an array."""

from planppl.language.values import Value, make_call_error


def exp(x: Value) -> Value:
    """Return e to the power `x`."""
    raise make_call_error("exp")


def expm1(x: Value) -> Value:
    """Return `exp(x) - 1`, accurately for a small `x`."""
    raise make_call_error("expm1")


def log(x: Value) -> Value:
    """Return the natural logarithm of `x`."""
    raise make_call_error("log")


def log1p(x: Value) -> Value:
    """Return `log(1 + x)`, accurately for a small `x`."""
    raise make_call_error("log1p")


def logsumexp(items: Value) -> Value:
    """Return the logarithm of the sum of the exponentials of `items`, without overflow."""
    raise make_call_error("logsumexp")


def sqrt(x: Value) -> Value:
    """Return the square root of `x`."""
    raise make_call_error("sqrt")


def hypot(x: Value, *coordinates: Value) -> Value:
    """Return the Euclidean norm of the vector of all the arguments."""
    raise make_call_error("hypot")


def floor(x: Value) -> Value:
    """Return the greatest integer that is at most `x`."""
    raise make_call_error("floor")


def erf(x: Value) -> Value:
    """Return the error function at `x`."""
    raise make_call_error("erf")


def lgamma(x: Value) -> Value:
    """Return the logarithm of the gamma function at `x`."""
    raise make_call_error("lgamma")


def sigmoid(x: Value) -> Value:
    """Return `1 / (1 + exp(-x))`, the probability whose log odds are `x`."""
    raise make_call_error("sigmoid")


def logit(x: Value) -> Value:
    """Return `log(x / (1 - x))`, the log odds of the probability `x`."""
    raise make_call_error("logit")


def sin(x: Value) -> Value:
    """Return the sine of `x` radians."""
    raise make_call_error("sin")


def cos(x: Value) -> Value:
    """Return the cosine of `x` radians."""
    raise make_call_error("cos")


def tan(x: Value) -> Value:
    """Return the tangent of `x` radians."""
    raise make_call_error("tan")


def asin(x: Value) -> Value:
    """Return the arc sine of `x`, in radians."""
    raise make_call_error("asin")


def acos(x: Value) -> Value:
    """Return the arc cosine of `x`, in radians."""
    raise make_call_error("acos")


def atan(x: Value) -> Value:
    """Return the arc tangent of `x`, in radians."""
    raise make_call_error("atan")


def atan2(y: Value, x: Value) -> Value:
    """Return the angle from the x axis to the point (`x`, `y`), in radians."""
    raise make_call_error("atan2")


def tanh(x: Value) -> Value:
    """Return the hyperbolic tangent of `x`."""
    raise make_call_error("tanh")


def radians(x: Value) -> Value:
    """Return `x` degrees in radians."""
    raise make_call_error("radians")


def degrees(x: Value) -> Value:
    """Return `x` radians in degrees."""
    raise make_call_error("degrees")


def wrap_angle(x: Value) -> Value:
    """Return the angle of `x` radians, from -pi up to pi. Its report has circular statistics."""
    raise make_call_error("wrap_angle")


def array(items: Value) -> Value:
    """Return the vector of the list `items`, or the matrix of a list of rows."""
    raise make_call_error("array")


def eye(n: Value) -> Value:
    """Return the identity matrix of `n` rows."""
    raise make_call_error("eye")


def zeros(shape: Value, columns: Value = None) -> Value:
    """Return a vector of `shape` zeros, or a matrix if `shape` is a pair or `columns` is given."""
    raise make_call_error("zeros")


def diag(items: Value) -> Value:
    """Return the diagonal matrix of the vector `items`, or the diagonal of a matrix."""
    raise make_call_error("diag")


def solve(matrix: Value, right_side: Value) -> Value:
    """Return the `x` for which `matrix @ x` equals `right_side`."""
    raise make_call_error("solve")


def inv(matrix: Value) -> Value:
    """Return the inverse of `matrix`."""
    raise make_call_error("inv")


def cholesky(matrix: Value) -> Value:
    """Return the lower triangular `factor` for which `factor @ factor.T` equals `matrix`."""
    raise make_call_error("cholesky")
