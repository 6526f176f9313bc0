"""The plan checker on programs that sample a PSDD."""

import subprocess
import sys

import pytest

from tests.psdd.programs import LOGIC_IMPORT, SENSOR_LOOP, build_source, load_with_prior


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("observe(Gaussian(s[0] + s[1], 1), 1)", "several bits"),
        ("observe(Gaussian(sum(s), 1), 1)", "several bits"),
        ("if s[0]:\n factor(1)", "a branch"),
        ("observe(D, s)", "an observed value"),
        ("t:symbolic = sample(D)\nassume(s[0] or t[0])", "own bits"),
        ("for row in rows:\n observe(Bernoulli(0.9 if s[row[0]] and s[row[1]] else 0.1), 1)", "several bits"),
    ],
)
def test_rejected_plan_has_cause(body, cause, tmp_path):
    report = load_with_prior(build_source(body), tmp_path).check()
    assert report.satisfiable is False and cause in report.diagnostics[0].cause


def test_check_imports_no_numerical_library():
    body = "assume(s[0] or s[1])\n" + SENSOR_LOOP + " assume(implies(s[1], not s[3]))\nreturn s"
    source = LOGIC_IMPORT + 'D = learn_psdd(read_csv("absent.csv"), permutation)\n' + build_source(body)
    script = f"import sys, planppl\nassert planppl.loads({source!r}).check().satisfiable\nprint(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "oxidd", "scipy", "llvmlite"} & set(module_names)
