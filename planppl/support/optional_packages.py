"""The check that precedes the first use of a lazily imported optional dependency."""

import importlib

from planppl.diagnostics import make_error


def require_package(package: str, feature: str, extra: str | None = None) -> None:
    """Raise `missing-extra`, naming the `feature` that needs it, unless `package` can be imported.

    The message recommends the `extra` of planppl, if one is given.
    """
    try:
        importlib.import_module(package)  # unlike `find_spec`, this detects a missing dependency of it too
    except ModuleNotFoundError:
        target = package if extra is None else f"'planppl[{extra}]'"
        raise make_error("missing-extra", f"{feature} needs {package}: run `pip install {target}`") from None
