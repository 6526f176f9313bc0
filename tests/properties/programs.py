"""A grammar-based generator of valid programs with branches, loops, calls, lists, missing values and plans.

Each model takes rows `(y, u, flag)`: an observation or None, a covariate, and 0 or 1. Its state is the reals
`x` and `z`, the Boolean `b`, the integer `k` in 0..2, and the list of reals `xs`.

Any change to a grammar, including the order of its productions, changes the program of every seed.
"""

import random
import re

# Maps each nonterminal to its productions; repeating a production raises its probability. In a production,
# `{symbol}` is a nonterminal, `{block}` an indented block, `{new}` a fresh variable with a random annotation,
# and `{last}` the name of the latest `{new}` of that production.
TRACTABLE_GRAMMAR = {
    "real": [
        *[
            "x",
            "z",
            "x",
            "z",
            "{literal}",
            "xs[-1]",
            "xs[0]",
            "{count}",
            "({real} + {real})",
            "({real} - {real})",
        ],
        *["{literal} * {real}", "{real} / 2", "-{real}", "u * {real}", "{count} * {real} / 2"],
        *["({real} if {condition} else {real})", "[{real}, {real}, {real}][k]", "sum(xs) / len(xs)"],
        *["xs[k % len(xs)]", "blend({real}, {real})", "sum([w * v for w, v in zip([0.5, -1], xs)])"],
    ],
    "literal": ["0.5", "-0.7", "1", "0", "1.25"],
    "count": [
        "k",
        "k",
        "1",
        "2",
        "0",
        "int(b)",
        "((k + b) % 3)",
        "min(k, 1)",
        "({count} if {condition} else {count})",
    ],
    "condition": [
        *["b", "b", "(not b)", "(k == 1)", "(k > 0)", "(flag == 1)", "(u > 0)", "(y is None)", "(t == 1)"],
        *[
            "({condition} and {condition})",
            "({condition} or {condition})",
            "(len(xs) > 2)",
            "({count} < {count})",
        ],
    ],
    "variance": [
        "1",
        "0.5",
        "2",
        "{scale}",
        "{scale}",
        "2 * {scale}",
        "({variance} if {condition} else {variance})",
    ],
    "probability": [
        "0.3",
        "0.6",
        "p",
        "p",
        "(0.8 if {condition} else 0.25)",
        "[0.2, 0.5, 0.7][k]",
        "(p if {condition} else 0.5)",
    ],
    "rate": ["1.5", "r", "2 * r", "(1 + k)", "({rate} if {condition} else {rate})"],
    "scale": ["s", "1 / r"],
    "target": ["x", "z", "x", "z", "xs[0]", "xs[-1]"],
    "simple_statement": [
        *["{new} = sample(Gaussian({real}, {variance}))\n{target} = {last}"] * 5,
        *["observe(Gaussian({real}, 2 * {variance}), y)"] * 4,
        "{new} = sample(Bernoulli({probability}))\nb = {last}",
        "{new} = sample(Bernoulli({probability}))\nb = {last}",
        "{new} = sample(Categorical([[0.2, 0.3, 0.5], [0.6, 0, 0.4], [0.1, 0.8, 0.1]][k]))\nk = {last}",
        "{new} = sample(RandInt(0, 2))\nk = {last}",
        "{new} = sample(Binomial(2, {probability}))\nk = {last}",
        "observe(Bernoulli({probability}), flag)",
        "observe(Poisson({rate}), flag)",
        "observe(Gaussian({count}, 2), u)",
        "assume({condition} or {condition} or k < 2)",
        "factor(-0.3 * {count})",
        *["{target} = {real}", "x += {real} / 2", "x, z = z, x", "b = {condition}", "k = {count}"],
        *["xs.append({real})", "xs = xs[1:] + [{real}]", "push(xs, {real})", "xs[k % len(xs)] = {real}"],
        *["alias = xs\nalias[0] = {real}", "if len(xs) > 2:\n    z = xs.pop()"],
        *[
            "{target} = step({real}, {variance})",
            "x = walk({count}, {real})",
            "sense({real}, y, {condition})",
        ],
        "resample()",
    ],
    "statement": [
        *["{simple_statement}"] * 14,
        *["if {condition}:\n{block}", "if {condition}:\n{block}\nelse:\n{block}"] * 2,
        *["for _ in range(2):\n{block}", "for _ in range({count}):\n{block}"],
        "for _ in range(2):\n{block}\n    if {condition}:\n        break",
        "for _ in range(2):\n    if {condition}:\n        continue\n{block}",
        "while k > 0:\n    k -= 1\n    x = step(x, 1)",
    ],
    "exit": ["pass"] * 7
    + ["if {condition}:\n    break", "if {condition}:\n    continue", "if {condition}:\n    return {result}"],
    "result": ["x, z, b, k, xs[-1], sum(xs), len(xs), p, s", "x, z", "x + z, k", "xs[0], b, r", "sum(xs), x"],
}
# Additional productions with no closed-form posterior, used only to test the checker's soundness.
INTRACTABLE_GRAMMAR = {
    "real": [
        *["sin({real})", "tanh({real}) * {real}", "max({real}, 0)", "p", "xs[t % len(xs)]"],
        *[
            "xs[len(xs) // 2]",
            "sum(xs[-3:])",
            "{track}[-1]",
            "{track}[0]",
            'box["at"]',
            "spread({count}, {real})",
        ],
        *[
            "array([x, z]) @ array([u, 1])",
            "array(xs) @ array([u] * len(xs))",
            "(2 * array(xs))[t % len(xs)]",
        ],
        *["sum(eye(len(xs)) @ xs)", "rows[0][1 + b]"],
    ],
    "track": ["tracks[-1]", "tracks[0]", "tracks[t % len(tracks)]", "tracks[k % len(tracks)]"],
    "condition": [
        "({real} > 0)",
        "(t == 7)",
        "(t > 3)",
        "(p < 0.5)",
        "bits[t % len(bits)]",
        "any(bits[-2:])",
        "(len(array(xs)) > 4)",
        "(xs == [x, z])",
    ],
    "count": ["(sum(bits) % 3)"],
    "variance": [
        "s",
        "(s + 1)",
        "s * (1 + k)",
        "sqrt(s) ** 2",
        "exp(tanh({real}))",
        "scales[t % len(scales)]",
    ],
    "probability": ["p", "p / 2", "(1 - p)"],
    "target": ["xs[t % len(xs)]", "{track}[0]", 'box["at"]'],
    "simple_statement": [
        "{new} = sample(InvGamma(3, 2))\ns = {last}",
        "{new} = sample(InvGamma(3, 2))\nscales.append({last})",
        "{new} = sample(Beta(2, 3))\np = {last}",
        "{new} = sample(Gamma(3, 2))\nr = {last}",
        "{new} = sample(Poisson({rate}))\nk = {last} % 3",
        "{new} = sample(Bernoulli({probability}))\nbits.append({last})",
        "{new} = sample(Dirichlet([1, 2, 3]))\nobserve(Categorical({last}), {count})",
        "{new} = sample(MvGaussian(array([x, z]), eye(2)))\nx, z = {last}[0], {last}[1]",
        "observe(MvGaussian(array([{real}, z]), array([[2, 1], [1, 2]]) * {variance}), [y, u])",
        "{new} = sample(MvGaussian(xs, eye(len(xs))))\nxs = [each for each in {last}]",
        "{new} = sample(Dirichlet([1] * len(xs)))\nobserve(Categorical({last}), 0)\nx = {last}[0]",
        "observe(Laplace(0, 1) if {condition} else Gaussian({real}, 1), y)",
        "{new} = sample(RandInt(0, len(rows)))\nb = {last} > 4",
        "{new} = sample(Bernoulli(0.7 if bits[t % len(bits)] else 0.2))\nbits.append({last})",
        "bits[t % len(bits)] = {condition}",
        "observe(StudentT(3, {real}, 1), y)",
        "observe(Exponential({rate}), 0.5)",
        *["tracks.append([{real}])", "tracks.append(xs)", "{track}.append({real})", "xs = [x, {real}]"],
        "past.append((x, p, r, b))",
        "if len(xs) > 3:\n    x = xs.pop(0)",
    ],
    "statement": [
        "for _ in rows[:4]:\n{block}",
        "for item in xs[:4]:\n    observe(Gaussian(item, 2 * {variance}), y)",
        "for track in tracks:\n    track[0] = {real}",
        "going = True\nwhile going:\n    {new} = sample(Bernoulli(0.2))\n"
        "    going = {last}\n    x = step(x, 1)",
    ],
}
# Additional productions with closures, sequence built-ins, keyed dicts, imputation and nested inference.
FUNCTIONAL_GRAMMAR = {
    "real": [
        *["(lambda v: v + {real})({real})", "sum(map(lambda v: v * u, xs))", "read()", "scale_by(u)({real})"],
        *["sorted(xs)[0]", "sorted([x, z], key=lambda v: k * u)[0]", "max(xs, key=abs)", "round({real})"],
        *["list(reversed(xs))[0]", "tuple(xs)[-1]", "sum(filter(lambda v: {condition}, xs))"],
        *["effects[flag]", "effects.get(k, z)", "sum(effects.values())", "memo.get(u, x)"],
        *["mean(infer(located, u, {count}))", "variance(infer(guess, {count}))"],
    ],
    "condition": ["(flag in memo)", "(len(memo) > 2)"],
    "probability": ["mean(infer(bias, flag))", "mean(infer(agree, {condition}))"],
    "target": ["effects[flag]", "memo[u]", "memo[k]", "memo[flag]"],
    "simple_statement": [
        *["{new} = sample(infer(located, u, {count}))\n{target} = {last}"] * 2,
        *["{new} = sample(infer(guess, {count}))\nk = {last}"] * 2,
        "{new} = sample(infer(agree, {condition}))\nb = {last}",
        "{new} = sample(infer(bias, {count} % 2))\np = {last}",
        "{new} = sample(infer(pair, flag))\nx, z = {last}[0], {last}[1]",
        "{new} = sample(infer(robust, flag))\n{target} = {last}",
        *["observe(infer(guess, {count}), k)", "observe(infer(agree, b), flag)"],
        "observe(infer(lambda m: sample(Gaussian(m, 2)), {count}), y)",
        *["{new} = observe(Gaussian({real}, 2 * {variance}), y)\n{target} = {last}"] * 2,
        "{new} = observe(MvGaussian([x, z], [[2, 1], [1, 2]]), [y, u])\nx = {last}[0]",
        "{new} = [sample(Gaussian(v, {variance})) for v in xs]\nxs = {last}",
        "{new} = {key: sample(Gaussian({real}, 1)) for key in unique(row[2] for row in rows) + [0, 1]}\n"
        "effects = {last}",
        *["xs = list(map(lambda v: step(v, {variance}), xs))", "advance({real})", "read = lambda: {real}"],
    ],
}
# Additional productions with the mathematical built-ins, the queries and the other families.
MATHEMATICAL_GRAMMAR = {
    "real": [
        *[
            "hypot({real}, 1)",
            "wrap_angle({real})",
            "radians({real})",
            "erf({real})",
            "logsumexp([x, {real}])",
        ],
        *["mean(Gaussian({real}, {variance}))", "variance(Poisson({rate}))", "cdf(Gaussian({real}, 1), u)"],
        *["solve([[2, 1], [1, 2 + k]], [x, z])[0]", "cholesky(diag([{variance}, 1]))[0, 0]"],
        *["mean(predictive(Gaussian({real}, {variance})))", "tanh(log_density(Laplace({real}, 1), u))"],
    ],
    "probability": ["sigmoid(tanh({real}))"],
    "simple_statement": [
        *["{new} = sample(WrappedGaussian({real}, {variance}))\n{target} = {last}"] * 2,
        *["observe(WrappedGaussian({real}, {variance}), y)"] * 2,
        "{new} = sample(VonMises({real}, 2))\nobserve(VonMises({last}, 1), y)",
        "{new} = sample(Truncated(Gaussian({count}, {variance}), low=-1))\n{target} = {last}",
        "{new} = sample(HalfNormal({variance}))\ns = 0.1 + {last}",
        "{new} = sample(Bernoulli(logits={real}))\nb = {last}",
        "observe(Bernoulli(logits=tanh({real})), flag)",
        "observe(NegativeBinomial(mean={rate}, dispersion=2), {count})",
        "{new} = sample(Dirichlet([1, 2]))\nobserve(Multinomial(2, {last}), [flag, 2 - flag])",
        "{new} = sample(Multinomial(2, [0.3, 0.7]))\nk = {last}[0]",
        "{new} = sample(LKJ(2, 2))\nobserve(MvGaussian([x, z], {last}), [y, u])",
    ],
}
# Definitions that follow the prologue of a program that calls them.
CLOSURES = {
    "read": "read = lambda: x",
    "advance": "def advance(shift):\n    nonlocal z\n"
    "    {new} = sample(Gaussian(z + shift, 1))\n    z = {last}",
}
# Initial values of the variables that a program declares only if it uses them.
OPTIONAL_VARIABLES = {
    "past": "[]",
    "tracks": "[[0.5]]",
    "bits": "[False]",
    "scales": "[s]",
    "box": '{"at": 0}',
    "effects": "{0: 0.5, 1: -0.5}",
    "memo": "{}",
}
HELPER_FUNCTIONS = {
    "blend": "def blend(a, c, share=0.25):\n    return share * a + (1 - share) * c",
    "push": "def push(items, item):\n    items.append(item)",
    "step": "def step(mean, var):\n    {new} = sample(Gaussian(mean, var))\n    return {last}",
    "walk": "def walk(n, at):\n    if n == 0:\n        return at\n"
    "    {new} = sample(Gaussian(at, 1))\n    return walk(n - 1, {last})",
    "spread": "def spread(n, at):\n    if n == 0:\n        return at\n"
    "    {new} = sample(Gaussian(at, 1))\n    return spread(n - 1, {last}) - spread(n - 1, at)",
    "sense": "def sense(mean, y, skip):\n    if skip:\n        return\n    observe(Gaussian(mean, 3), y)",
    "scale_by": "def scale_by(weight):\n    return lambda value: weight * value",
}
# The models of nested `infer`. Each is defined if the program names it.
NESTED_MODELS = {
    "located": "def located(y, count):\n    {new} = sample(Gaussian(count, 1))\n"
    "    observe(Gaussian({last}, 1), y)\n    return {last}",
    "guess": "def guess(count):\n    {new} = sample(RandInt(0, 2))\n"
    "    factor(-abs({last} - count))\n    return {last}",
    "agree": "def agree(other):\n    {new} = sample(Bernoulli(0.5))\n"
    "    observe(Bernoulli(0.8 if {last} else 0.3), other)\n    return {last}",
    "bias": "def bias(heads):\n    {new} = sample(Beta(2, 2))\n"
    "    observe(Bernoulli({last}), heads)\n    return {last}",
    "pair": "def pair(y):\n    {new} = sample(Gaussian(y, 1))\n"
    "    return {last}, sample(Gaussian({last}, 1))",
    "robust": "def robust(y):\n    {new} = sample(Laplace(0, 1))\n"
    "    observe(Gaussian({last}, 1), y)\n    return {last}",
}
PRIORS = {"p": "Beta(2, 3)", "s": "InvGamma(6, 5)", "r": "Gamma(6, 5)"}
PROLOGUE = """\
y, u, flag, t, b, k = 0.5, 1, 0, -1, False, 1
{new} = sample(Gaussian(0, {variance}))
x, z = {last}, 0.5
xs = [x, z]"""

# Nesting depth from which no production that matches `RECURSIVE_SYMBOL` is chosen. At a smaller depth, such
# productions are excluded with probability depth / MAX_DEPTH.
MAX_DEPTH = 4
RECURSIVE_SYMBOL = re.compile(r"\{(real|count|condition|block)\}")
# Each program uses a random subset of the productions, so that those in the subset interact often.
PRODUCTION_PROBABILITY = 0.6
# Small programs are faster to check and run, and their plans are more often satisfiable.
SMALL_PROGRAM_PROBABILITY = 0.97
MISSING_VALUE_PROBABILITY = 0.2


def indent_lines(source):
    return "\n".join("    " + line for line in source.split("\n"))


class ProgramGenerator:
    """Generates one program from `rng`, annotating each random variable with an element of `annotations`."""

    def __init__(
        self, rng, annotations, *, is_tractable, is_small=False, is_functional=False, is_mathematical=False
    ):
        self.rng = rng
        self.annotations = annotations
        self.is_small = is_small
        self.variable_count = 0
        extension = {} if is_tractable else INTRACTABLE_GRAMMAR
        if is_functional:
            extension = {
                symbol: extension.get(symbol, []) + FUNCTIONAL_GRAMMAR.get(symbol, []) for symbol in extension
            }
        if is_mathematical:
            extension = {
                symbol: extension[symbol] + MATHEMATICAL_GRAMMAR.get(symbol, []) for symbol in extension
            }
        self.grammar = {}
        for symbol in TRACTABLE_GRAMMAR | extension:
            first, *optional = TRACTABLE_GRAMMAR.get(symbol, []) + extension.get(symbol, [])
            selected = [production for production in optional if rng.random() < PRODUCTION_PROBABILITY]
            self.grammar[symbol] = [first, *selected]
        parameter_count = rng.choice([0, 0, 1] if is_tractable else [0, 1, 2, 3])
        self.random_parameters = rng.sample(sorted(PRIORS), parameter_count)

    def expand_production(self, production, depth=0):
        """Return `production` with its placeholders expanded from left to right, at nesting `depth`."""
        last_name = None

        def expand_placeholder(placeholder):
            nonlocal last_name
            match placeholder[1]:
                case "new":
                    self.variable_count += 1
                    last_name = f"v{self.variable_count}"
                    return last_name + self.rng.choice(self.annotations)
                case "last":
                    return last_name
                case "block":
                    return indent_lines(self.generate_statements(1, 2, depth + 2))
                case symbol:
                    return self.expand_symbol(symbol, depth)

        return re.sub(r"\{(\w+)\}", expand_placeholder, production)

    def expand_symbol(self, symbol, depth):
        """Return the expansion of a random production of the nonterminal `symbol`, at nesting `depth`."""
        productions = self.grammar[symbol]
        if symbol == "statement" and self.is_small and self.rng.random() < 0.5:
            return self.expand_symbol("simple_statement", depth)
        if symbol == "simple_statement":
            return self.expand_production(self.rng.choice(productions), 2 if self.is_small else 1)
        if self.rng.random() * MAX_DEPTH < depth:
            productions = [
                production for production in productions if not RECURSIVE_SYMBOL.search(production)
            ]
        return self.expand_production(self.rng.choice(productions), depth + 1)

    def generate_statements(self, min_count, max_count, depth=0):
        """Return `min_count` to `max_count` statements; in a small program, `min_count` shallower ones."""
        if self.is_small:
            max_count = min_count
            depth += 2
        count = self.rng.randint(min_count, max_count)
        return "\n".join(self.expand_symbol("statement", depth) for _ in range(count))

    def generate_program(self):
        """Return the source of `model(rows)` and of the helper functions that it calls."""
        parameters = [
            self.expand_production(f"{{new}} = sample({prior})\n{name} = {{last}}")
            if name in self.random_parameters
            else f"{name} = 0.75"
            for name, prior in PRIORS.items()
        ]
        result = self.expand_symbol("result", 0)
        self.grammar["result"] = [result]  # An early return uses the same expression as the final one.

        loop_body = [
            self.generate_statements(1, 3),
            self.expand_symbol("exit", 0),
            self.generate_statements(1, 2),
        ]
        if self.is_small:
            loop_body.append(self.generate_statements(1, 1))
        loop = "for t, (y, u, flag) in enumerate(rows):\n" + indent_lines("\n".join(loop_body))

        prologue = self.expand_production(PROLOGUE, MAX_DEPTH)
        # A small program discards these statements, but generating them still advances `rng`.
        before_loop = self.generate_statements(1, 2)
        after_loop = self.generate_statements(1, 1)
        statements = [loop, after_loop] if self.is_small else [before_loop, loop, after_loop]
        closures = [
            self.expand_production(source)
            for name, source in CLOSURES.items()
            if f"{name}(" in "".join(statements)
        ]
        statements = [prologue, *closures, *statements]

        declarations = [
            f"{name} = {value}" for name, value in OPTIONAL_VARIABLES.items() if name in "".join(statements)
        ]
        if "past" in loop:
            result += ", past"
        body = [*parameters, *declarations, *statements, f"return {result}"]
        model = "def model(rows):\n" + indent_lines("\n".join(body))
        helpers = [
            self.expand_production(source) for name, source in HELPER_FUNCTIONS.items() if f"{name}(" in model
        ]
        helpers += [
            self.expand_production(source)
            for name, source in NESTED_MODELS.items()
            if f"infer({name}" in model
        ]
        return "\n\n".join([*helpers, model]) + "\n"


def generate_tractable_program(seed):
    """Return a program that is linear-Gaussian given its discrete variables and at most one parameter."""
    generator = ProgramGenerator(random.Random(seed), ["", "", "", ":sample"], is_tractable=True)
    return generator.generate_program()


def generate_annotated_program(seed, is_extended=True):
    """Return a program with random `sample` and `symbolic` annotations.

    If `is_extended`, the integer `seed` also selects among the functional and the mathematical grammar.
    """
    rng = random.Random(seed)
    is_small = rng.random() < SMALL_PROGRAM_PROBABILITY
    generator = ProgramGenerator(
        rng,
        ["", ":sample", ":symbolic"],
        is_tractable=False,
        is_small=is_small,
        is_functional=is_extended and seed % 5 < 4,
        is_mathematical=is_extended and seed % 2 == 1,
    )
    return generator.generate_program()


def generate_rows(seed, row_count):
    """Return `row_count` random rows `(y, u, flag)` for a generated model."""
    rng = random.Random(seed)
    rows = []
    for _ in range(row_count):
        observation = None if rng.random() < MISSING_VALUE_PROBABILITY else round(rng.gauss(0, 1), 2)
        covariate = round(rng.uniform(-1, 1), 2)
        rows.append((observation, covariate, rng.randrange(2)))
    return rows
