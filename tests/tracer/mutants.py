"""A mutation fuzzer for the conformance programs. Most mutants are invalid, but none may crash planppl."""

import ast
import json
import random
from functools import cache
from pathlib import Path

import planppl

CASE_DIRECTORY = Path(__file__).parents[1] / "conformance" / "cases"
CASE_GROUPS = ("core", "exact", "general", "edges")
MUTABLE_NODE_TYPES = (ast.Name, ast.Constant, ast.Call, ast.BinOp, ast.List, ast.Compare, ast.IfExp)
EDGE_CASE_EXPRESSIONS = [
    "0",
    "-1",
    "2",
    "0.5",
    "1e308",
    "inf",
    "None",
    "True",
    "'a'",
    "[]",
    "()",
    "{}",
    "[1, 2]",
    "(0.5, None)",
    "{'a': 1}",
    "eye(2)",
    "array([])",
    "range(3)",
    "sum",
]
# `{0}` is the expression to replace, and `{1}` is a second operand.
WRAPPER_TEMPLATES = [
    "[{0}]",
    "({0}, {0})",
    "{0}[0]",
    "{0}[1:]",
    "{0}[-1]",
    "{0}.T",
    "{0}.y",
    "-{0}",
    "not {0}",
    "len({0})",
    "sum({0})",
    "array({0})",
    "int({0})",
    "exp({0})",
    "sample({0})",
    "Delta({0})",
    "{0} * {1}",
    "{0} + {1}",
    "{0} @ {1}",
    "{0} ** {1}",
    "{0} // {1}",
    "{0} == {1}",
    "{0} < {1}",
    "{0} in {1}",
    "{0}[{1}]",
    "{0} or {1}",
    "max({0}, {1})",
    "zip({0}, {1})",
    "{0} if {1} else 0",
    "[{1} for _ in {0}]",
    "{0}.pop()",
    "{0}.append({1})",
    "{0} if sample(Bernoulli(0.5)) else {1}",
    "Categorical({0})",
    "MvGaussian({0}, {1})",
    "{0} is None",
]
RUN_OPTIONS = [{}, {}, {"engine": "ds"}, {"engine": "none"}, {"quantiles": [0.1]}]


@cache
def load_corpus():
    """Return the sources of the conformance programs that read no file and have no `while` loop."""
    paths = sorted([*CASE_DIRECTORY.glob(f"{group}/*.ppl") for group in CASE_GROUPS])
    sources = [path.read_text() for path in paths]
    return [source for source in sources if "read_csv" not in source and "while" not in source]


def find_mutable_expressions(function):
    """Return the expressions in `function`'s body, except callees, annotations and assignment targets."""
    nodes = [*ast.walk(statement) for statement in function.body]
    excluded_nodes = {getattr(node, field, None) for node in nodes for field in ("func", "annotation")}
    return [
        node
        for node in nodes
        if isinstance(node, MUTABLE_NODE_TYPES)
        and node not in excluded_nodes
        and not isinstance(getattr(node, "ctx", None), ast.Store)
    ]


def generate_mutant(seed):
    """Return the source of a random corpus program with one or two expressions replaced."""
    rng = random.Random(seed)
    source = rng.choice(load_corpus())
    for _ in range(rng.choice([1, 1, 2])):
        tree = ast.parse(source)
        function = rng.choice([node for node in tree.body if isinstance(node, ast.FunctionDef)])
        expressions = find_mutable_expressions(function)
        target = rng.choice(expressions)
        operand = rng.choice([rng.choice(EDGE_CASE_EXPRESSIONS), ast.unparse(rng.choice(expressions))])
        wrapped_target = rng.choice(WRAPPER_TEMPLATES).format(f"({ast.unparse(target)})", f"({operand})")
        replacement = ast.parse(rng.choice([operand, wrapped_target, wrapped_target]), mode="eval").body
        # AST nodes have no reference to their parent, so overwrite `target` in place.
        target.__class__ = type(replacement)
        target.__dict__ = replacement.__dict__
        source = ast.unparse(tree)
    return source


def run_mutant(seed):
    """Run the mutant of `seed` and return whether it succeeds. Assert that any error has a line number."""
    options = random.Random(seed).choice(RUN_OPTIONS)
    try:
        model = planppl.loads(generate_mutant(seed))
        model.check(engine=options.get("engine", "ssi"))
        posterior = model.run(particles=8, seed=seed, force=True, **options)
        json.dumps(posterior.to_dict(), allow_nan=False)
        posterior.draws(2)
    except planppl.Error as error:
        assert error.diagnostics[0].span.line, error
        return False
    return True
