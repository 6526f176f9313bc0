"""The package's lazy public names, the static types of `Model`, and the lifetime of a run's memory."""

import gc
import pickle
import re
import subprocess
import sys
import weakref
from pathlib import Path

import pytest

import planppl
from planppl.data.stream_heap import StreamHeap
from tests.api.models import LEVEL, VOLATILITY, compute_level_posterior, generate_rows

ROOT = Path(__file__).parents[2]

# Under `--strict`, an unused `type: ignore` is an error, so each one asserts that mypy rejects its line.
TYPE_ASSERTIONS = """
from pathlib import Path
from typing import assert_type

import matplotlib.figure
import polars

import planppl

model = planppl.load(Path("model.ppl"))
assert_type(model.check(plan=model.plans().plans[0], engine="ds").satisfiable, bool | None)
assert_type(model.run([1.0], particles=10, quantiles=[0.5]), planppl.Posterior)
assert_type(model.run(by="shop")["a"], planppl.Posterior)
assert_type(model.stream(resume="state").finish(), planppl.Posterior)
assert_type(model.stream(by="shop").finish(), planppl.Groups)
assert_type(model.tune(budget=0.1, seed=1)["trials"][0]["error"], float)
options: planppl.RunOptions = {"method": "pf", "progress": print}
posterior = model.run(model.simulate(10, seed=1), **options)
print(posterior.result["mean"], posterior.yields[0][1]["sd"], posterior.draws(5).mean())
assert_type(posterior.timing["run_s"], float)
assert_type(posterior.warnings[0]["code"], str)
assert_type(posterior.to_frame("polars"), polars.DataFrame)
assert_type(posterior.plot(), matplotlib.figure.Figure)

model.run(particle=10)  # type: ignore[call-overload]
model.run(method="gibbs")  # type: ignore[call-overload]
model.tune(particles=10)  # type: ignore[call-arg]
model.simulate(seed="1")  # type: ignore[arg-type]
"""


def run_python(code):
    """Return the standard output of `code` in a new interpreter."""
    completed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert completed.returncode == 0, completed.stderr
    return completed.stdout


def test_import_loads_neither_compiler_nor_numpy():
    modules = run_python("import sys, planppl; dir(planppl); print(*sys.modules)").split()
    assert not {"numpy", "planppl.api", "planppl.compiler", "planppl.psdd"} & {*modules}


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("from planppl import Posterior; print(Posterior.__name__)", "Posterior"),
        ("import planppl; print(planppl.psdd.learn.__name__)", "learn"),
        ("from planppl import *; print(Stream.__name__, psdd.__name__)", "Stream planppl.psdd"),
        ("import planppl; print(dir(planppl) == sorted(planppl.__all__))", "True"),
        ("import planppl; help(planppl)", "class Posterior"),
    ],
)
@pytest.mark.subsampled(2)
def test_lazy_names_resolve_on_first_use(code, expected):
    assert expected in run_python(code)


def test_signatures_import_no_optional_package():
    code = """
import inspect, sys, planppl
for owner in planppl.Model, planppl.Posterior, planppl.Groups, planppl.Stream, planppl.GroupStream:
    for _, method in inspect.getmembers(owner, inspect.isfunction):
        inspect.signature(method)
print(*sys.modules)
"""
    assert not {"matplotlib", "pandas", "polars", "xarray", "distributed"} & {*run_python(code).split()}


def test_unpickled_model_runs():
    model = pickle.loads(pickle.dumps(planppl.loads(LEVEL)))
    assert model.run([2, 4]).result == pytest.approx(compute_level_posterior([2, 4]))


@pytest.mark.runs_mypy
def test_user_scripts_pass_strict_type_checking(tmp_path):
    manual = (ROOT / "docs/python.md").read_text()
    documented_code = "\n".join(re.findall(r"^```python\n(.*?)^```$", manual, re.MULTILINE | re.DOTALL))
    (tmp_path / "documented.py").write_text(documented_code)
    (tmp_path / "assertions.py").write_text(TYPE_ASSERTIONS)
    command = [sys.executable, "-m", "mypy", "--strict", *tmp_path.iterdir()]
    completed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stdout + completed.stderr


@pytest.mark.parametrize(
    "options", [{}, {"particles": 10}, {"method": "pmmh"}, {"by": "tag", "particles": 10}]
)
def test_finished_run_is_freed_without_cyclic_collection(options, monkeypatch):
    live_heaps = weakref.WeakSet()
    original_init = StreamHeap.__init__

    def register_heap(heap):
        live_heaps.add(heap)
        original_init(heap)

    monkeypatch.setattr(StreamHeap, "__init__", register_heap)
    gc.disable()
    try:
        result = planppl.loads(VOLATILITY).run(generate_rows(3), seed=1, **options)
        assert result.to_dict() and live_heaps
        del result
        assert not live_heaps
    finally:
        gc.enable()
