"""What to write for a name or a symbol of Python, mathematics or another probabilistic language.

Each suggestion has the same meaning as the original, so it names the parameters where conventions differ.
"""

_USE_GAUSSIAN = (
    "write `Gaussian(mean, var)` for a variance, or `Gaussian(mean, sd=s)` for a standard deviation"
)
_RUN_WITH = "write `infer(model, data)` alone at the top level, and run with `{}`"

# By the name of a class of mu-ppl.
INFERENCE_METHOD_SUGGESTIONS = frozendict(
    ImportanceSampling=_RUN_WITH.format("--method importance --particles N"),
    RejectionSampling=_RUN_WITH.format("--method rejection --samples N"),
    Enumeration=_RUN_WITH.format("--method enumerate"),
    MetropolisHastings=_RUN_WITH.format("--method mh --samples N"),
    SimpleMetropolis=_RUN_WITH.format("--method mh --samples N"),
    SMC="write the steps as a `for` loop that yields, and run with `--method pf --particles N`",
)

# For undefined names, by the names that share a suggestion.
_SUGGESTIONS_BY_NAMES = frozendict(
    {
        "Normal normal norm gauss dnorm": _USE_GAUSSIAN,
        "MvNormal MultivariateNormal multi_normal multivariate_normal": "write `MvGaussian(mean, cov)`",
        "InverseGamma inv_gamma": "write `InvGamma(shape, scale)`",
        "TruncatedNormal truncnorm": "write `Truncated(Gaussian(mean, sd=s), low, high)`",
        "HalfStudentT": "write `Truncated(StudentT(df, 0, scale), low=0)`",
        "ChiSquared Chi2 chi_square": "write `Gamma(df / 2, 0.5)`",
        "Geometric": "write `NegativeBinomial(1, p)`, which counts the failures before the first success",
        "NegativeBinomial2 neg_binomial_2": "write `NegativeBinomial(mean=mu, dispersion=phi)`",
        "bernoulli_logit": "write `Bernoulli(logits=x)`",
        "poisson_log": "write `Poisson(exp(x))`",
        "double_exponential": "write `Laplace(loc, scale)`",
        "DiscreteUniform": "write `RandInt(low, high)`, which includes both ends",
        "randint": "write `sample(RandInt(low, high))`, which includes both ends",
        "Dirac": "write `Delta(v)`",
        "flip": "write `sample(Bernoulli(p))`",
        "choice uniformDraw": "write `xs[sample(RandInt(0, len(xs) - 1))]`",
        "Discrete": "write `values[sample(Categorical(probs))]`",
        "condition": "write `assume(c)`",
        "target": "write `factor(w)` to add `w` to the log density",
        "Infer": "write `infer(f, args...)`",
        "expectation": "write `mean(D)`",
        "viz plot": "`return` the value from the model, and run with `--plot FILE`",
        "print": "to see a value, `return` it, or `yield` it at each step",
        "open input": "read data with `read_csv(path)`",
        "nan null NA": "a missing value is `None`",
        "isnan": "a missing cell is `None`, so write `x is None`",
        "set": "write a list, or `unique(xs)` for the distinct values of data",
        "bool": "write a comparison, such as `x != 0`",
        "reduce": "write a `for` loop that updates one variable",
        "partial": "write a `lambda`",
        "pow power": "write `x ** y`",
        "square": "write `x ** 2`",
        "ceil": "write `-floor(-x)`",
        "fabs": "write `abs(x)`",
        "ln": "write `log(x)`",
        "log10": "write `log(x) / log(10)`",
        "log2": "write `log(x) / log(2)`",
        "sinh": "write `(exp(x) - exp(-x)) / 2`",
        "cosh": "write `(exp(x) + exp(-x)) / 2`",
        "erfc": "write `2 * cdf(Gaussian(0, 0.5), -x)`",
        "Phi": "write `cdf(Gaussian(0, 1), x)`",
        "expit inv_logit invlogit": "write `sigmoid(x)`",
        "softmax": "write `exp(array(xs) - logsumexp(xs))`",
        "log_sum_exp": "write `logsumexp(xs)`",
        "gammaln": "write `lgamma(x)`",
        "gamma": "write `Gamma(shape, rate)` for the distribution, or `exp(lgamma(x))` for the function",
        "arcsin": "write `asin(x)`",
        "arccos": "write `acos(x)`",
        "arctan": "write `atan(x)`",
        "arctan2": "write `atan2(y, x)`",
        "deg2rad": "write `radians(x)`",
        "rad2deg": "write `degrees(x)`",
        "clip": "write `min(max(x, low), high)`",
        "average": "write `sum(xs) / len(xs)`",
        "var": "write `variance(D)` for a distribution, or sum the squared deviations of a list",
        "dot matmul": "write `a @ b`",
        "transpose": "write `a.T`",
        "identity": "write `eye(n)`",
        "ones": "write `array([1] * n)`",
        "argmax": "write `max(range(len(xs)), key=lambda i: xs[i])`",
        "argmin": "write `min(range(len(xs)), key=lambda i: xs[i])`",
    }
)
NAME_SUGGESTIONS = INFERENCE_METHOD_SUGGESTIONS | {
    name: suggestion for names, suggestion in _SUGGESTIONS_BY_NAMES.items() for name in names.split()
}

# For unknown methods.
METHOD_SUGGESTIONS = frozendict(
    sample="write `sample(D)`",
    log_prob="write `log_density(D, x)`",
    logpdf="write `log_density(D, x)`",
    stats="write `mean(D)` and `sqrt(variance(D))`",
    sort="write `xs = sorted(xs)`",
    reverse="write `xs = xs[::-1]`",
    count="write `sum(x == value for x in xs)`",
    mean="write `sum(xs) / len(xs)`, or `mean(D)` for a distribution",
    sum="write `sum(xs)`",
)

_SAMPLE_OR_OBSERVE = "write `x = sample(D)` for an unknown, or `observe(D, y)` for data"

SYMBOL_SUGGESTIONS = frozendict(
    {
        "~": _SAMPLE_OR_OBSERVE,
        "\N{TILDE OPERATOR}": _SAMPLE_OR_OBSERVE,
        "\N{RIGHTWARDS ARROW}": "write `->` before the type that a function returns, or leave the type out",
        "\N{LEFTWARDS ARROW}": "write `=`, as in `x = sample(D)`",
        "\N{LESS-THAN OR EQUAL TO}": "write `<=`",
        "\N{GREATER-THAN OR EQUAL TO}": "write `>=`",
        "\N{NOT EQUAL TO}": "write `!=`",
        "\N{MINUS SIGN}": "write `-`",
        "\N{MULTIPLICATION SIGN}": "write `*`",
        "\N{INFINITY}": "write `inf`",
        "\N{SUPERSCRIPT TWO}": "write `** 2`",
        "\N{LOGICAL AND}": "write `and`",
        "\N{LOGICAL OR}": "write `or`",
        "\N{NOT SIGN}": "write `not`",
    }
)
