"""Verdicts on programs that need widening, compared with the violations in a run."""

import math
import subprocess
import sys
from pathlib import Path

import pytest

import planppl
from planppl.checker import analysis_passes, fixpoint

ACCEPTED_MODELS = planppl.load(Path(__file__).with_name("accepted.ppl"))
VIOLATING_MODELS = planppl.load(Path(__file__).with_name("late_violations.ppl"))
ROWS = [(0.5, 1.5, 1), (-0.3, 0.2, 0), (1.2, -1, 1), (0.1, 0.4, 0), (0.7, 0.3, 1)]
RUN_OPTIONS = {"particles": 8, "seed": 1, "force": True, "executor": "arrays"}


def get_case_names(model):
    return [name for name in model._loaded.program.main_module.functions if name.startswith("case_")]


@pytest.mark.parametrize("case", get_case_names(ACCEPTED_MODELS))
@pytest.mark.subsampled(2)
def test_satisfied_plan_is_proved(case):
    report = ACCEPTED_MODELS.check(model=case)
    assert report.satisfiable and not report.diagnostics
    assert ACCEPTED_MODELS.run(ROWS, model=case, **RUN_OPTIONS).to_dict()["violations"] == []


@pytest.mark.parametrize("case", get_case_names(VIOLATING_MODELS))
@pytest.mark.subsampled(2)
def test_widening_preserves_violation(case):
    diagnostics = VIOLATING_MODELS.check(model=case).diagnostics
    assert "x" in [diagnostic.variable.rpartition(".")[2] for diagnostic in diagnostics]
    violations = VIOLATING_MODELS.run(ROWS * 26, model=case, **RUN_OPTIONS).to_dict()["violations"]
    assert f"{case}.x" in [f"{case}.{violation['variable']}" for violation in violations]


@pytest.mark.parametrize("engine", ["ssi", "ds", "bp"])
@pytest.mark.parametrize(
    "body",
    [
        "while True:\n        x:symbolic = sample(Gaussian(x, 1))\n        observe(Gaussian(x, 1), 0)",
        "while data:\n        x:symbolic = sample(Gaussian(x, 1))\n        xs = [x, xs]",
        "while data:\n        x:symbolic = sample(Gaussian(0, 1))\n        xs.append(x)\n        xs += xs",
        "x:symbolic = sample(Gaussian(x, 1))\n    return model(data) + model(data) if data else x",
    ],
)
@pytest.mark.subsampled(2)
def test_analysis_terminates_on_unbounded_program(body, engine, monkeypatch):
    monkeypatch.setattr(fixpoint, "MAX_WIDENED_WORK", 10_000)
    report = planppl.loads(f"def model(data):\n    x, xs = 0, []\n    {body}\n").check(engine=engine)
    error_codes = {diagnostic.code for diagnostic in report.diagnostics if diagnostic.severity == "error"}
    assert error_codes <= {"cannot-prove"} and report.satisfiable == (not error_codes)


def test_aborted_analysis_infers_no_symbolic_variable(monkeypatch):
    monkeypatch.setattr(analysis_passes, "MAX_ANALYSIS_WORK", 10)
    source = """
def model(data):
    x:symbolic = sample(Gaussian(0, 1))
    unannotated = sample(Gaussian(0, 1))
    for y in data:
        z:sample = sample(Gaussian(0, 1))
        observe(Gaussian(x + unannotated + z, 1), y)
"""
    report = planppl.loads(source).check()
    assert [diagnostic.code for diagnostic in report.diagnostics] == ["cannot-prove"]
    assert report.plan == {"x": "dynamic", "unannotated": "dynamic", "z": "sample"}


def test_run_without_symbolic_annotation_skips_analysis(monkeypatch):
    monkeypatch.setattr(analysis_passes, "FixpointAnalysis", None)
    source = (
        "def model(data):\n    x = sample(Gaussian(0, 1))\n    observe(Gaussian(x, 1), data[0])\n    return x"
    )
    assert planppl.loads(source).run([2]).to_dict()["result"]["mean"] == pytest.approx(1)


def test_check_imports_no_slow_library():
    program_path = Path(__file__).with_name("rejected") / "tracker.ppl"
    code = "import sys; from planppl.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    process = subprocess.run(
        [sys.executable, "-c", code, "check", program_path], capture_output=True, text=True
    )
    assert "unsatisfiable-plan" in process.stdout
    assert not {"numpy", "scipy", "llvmlite", "oxidd", "rich"} & {*process.stdout.split()}


@pytest.mark.parametrize("engine", ["ssi", "bp"])
def test_masked_random_walk_stays_symbolic(engine):
    source = """
def model(data):
    x = 0
    for y in data:
        moves:sample = sample(Bernoulli(0.5))
        if moves:
            x:symbolic = sample(Gaussian(x, 1))
        observe(Gaussian(x, 1), y)
    return x
"""
    posterior = planppl.loads(source).run([None] * 200, engine=engine, particles=400, seed=1).to_dict()
    assert posterior["violations"] == []
    assert posterior["result"]["sd"] == pytest.approx(10, abs=0.1)


SAMPLED_INDEX_MODEL = """
def model(rows):
    probabilities = []
    for _ in rows:
        p:symbolic = sample(Beta(1, 3))
        probabilities.append(p)
    k:sample = sample(RandInt(0, len(probabilities) - 1))
    observe(Bernoulli(probabilities[k]), 1)
"""


@pytest.mark.parametrize(("engine", "row_count"), [("ssi", 2100), ("ds", 200)])
def test_sampled_index_into_long_list_samples_no_item(engine, row_count):
    posterior = planppl.loads(SAMPLED_INDEX_MODEL).run(
        [0] * row_count, particles=8, engine=engine, executor="arrays"
    )
    assert posterior.to_dict()["violations"] == []
    assert posterior.log_evidence == pytest.approx(math.log(1 / 4))


def test_data_above_size_limit_fails_accepted_plan_unless_forced():
    source = """
def model(rows):
    k:symbolic = sample(Categorical(rows))
    observe(Gaussian(k, 1), 0)
"""
    model = planppl.loads(source)
    oversized_rows = [1 / 200] * 200
    assert model.check().satisfiable and model.run([1 / 100] * 100, particles=1, executor="arrays").exact
    with pytest.raises(planppl.Error, match="`k` is past a limit"):
        model.run(oversized_rows, particles=8, executor="arrays")
    assert model.run(oversized_rows, **RUN_OPTIONS).to_dict()["violations"] == [{"variable": "k", "line": 3}]
    assert model.check({"k": "auto"}).plan == {"k": "dynamic"}
