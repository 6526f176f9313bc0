"""The properties that a run must share with the saved state from which it resumes."""

import ast
from collections.abc import Iterator

from planppl.data.stream_heap import StreamHeap
from planppl.frontend import Program
from planppl.inference.problem import InferenceProblem
from planppl.persistence.envelope import compute_digest
from planppl.persistence.json_values import Json, decode_object


def _describe_nodes(tree: ast.AST) -> Iterator[Json]:
    """Yield a description of each node of `tree` that omits source positions and docstrings.

    The class names and field names are those of Python's `ast` module, so no rename here affects them.
    """
    pending = [tree]
    while pending:
        node = pending.pop()
        children = [
            child
            for child in ast.iter_child_nodes(node)
            if not (isinstance(child, ast.Expr) and isinstance(child.value, ast.Constant))
        ]
        child_fields = [name for name, value in ast.iter_fields(node) if isinstance(value, ast.AST)]
        scalars = [repr(value) for _, value in ast.iter_fields(node) if isinstance(value, str | int | float)]
        else_length = len(node.orelse) if isinstance(node, ast.If) else 0
        yield type(node).__name__, len(children), else_length, child_fields, scalars
        pending += children


def compute_program_fingerprint(program: Program) -> str:
    """Return a digest of the modules of `program` that comments, docstrings and formatting do not change."""
    return compute_digest([list(_describe_nodes(module.tree)) for module in program.modules])


def get_saved_fingerprint(saved_identity: object) -> object:
    """Return the program fingerprint in `saved_identity`, a result of `encode_identity`."""
    return decode_object(saved_identity)["program"]


def encode_identity(problem: InferenceProblem, group_column: str | None) -> dict[str, Json]:
    """Return the JSON object that identifies a run of `problem`, grouped by `group_column`."""
    variables, settings, cells = problem.variables, problem.settings, StreamHeap()
    arguments = {str(name): value for name, (_, value) in problem.arguments.items() if name != 0}
    return {
        "program": compute_program_fingerprint(variables.bytecode.program),
        "model": settings.model_name,
        "engine": settings.engine,
        "plan": _encode_annotations(problem),
        "set of arguments": compute_digest(
            {name: cells.to_python(cells.add_data(arguments[name])) for name in sorted(arguments)}
        ),
        "grouping": "no groups" if group_column is None else f"--by {group_column}",
    }


def _encode_annotations(problem: InferenceProblem) -> dict[str, Json]:
    """Return the user's annotation of each variable, by name. An anonymous one is omitted if it has none."""
    annotations: dict[str, Json] = {}
    for name, (site, *_) in problem.variables.sites_by_name.items():
        annotation = "auto" if site in problem.automatic_sites else problem.settings.plan.get(site, "auto")
        if annotation != "auto" or not problem.variables.is_anonymous(site):
            annotations[name] = annotation
    return annotations


def describe_identity_mismatch(saved_identity: object, identity: dict[str, Json]) -> str | None:
    """Return the first difference of `saved_identity` from `identity`, such as "another model", or None."""
    saved_fields = decode_object(saved_identity)
    for name, value in identity.items():
        if (saved_value := saved_fields[name]) == value:
            continue
        if name in ("program", "set of arguments"):  # these are digests
            return f"another {name}"
        if name == "plan":
            plan = decode_object(value)
            saved_value = ",".join(
                f"{variable_name}={choice}"
                for variable_name, choice in decode_object(saved_value).items()
                if choice != plan.get(variable_name)
            )
        return f"another {name}: it had `{saved_value}`"
    return None
