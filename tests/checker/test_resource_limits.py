"""The limits on time and memory, for programs whose instructions cost far more than their work units."""

import pytest

import planppl
from planppl.checker import fixpoint
from planppl.support import watchdog

LARGE_TABLES = """
def model(rows):
    bits:symbolic = [sample(Bernoulli(0.5)) for _ in range(14)]
    total = sum(bits)
    for index in range(100000):
        total = (total * 3 + 1) % 7 + bits[index % 14]
    observe(Gaussian(total, 1), rows[0])
"""


@pytest.mark.parametrize("limit_name", ["MAX_PROOF_SECONDS", "MAX_ANALYSIS_BYTES"])
def test_an_analysis_past_a_limit_proves_nothing(monkeypatch, limit_name):
    monkeypatch.setattr(watchdog, "POLL_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(fixpoint, limit_name, -1)
    report = planppl.loads(LARGE_TABLES).check()
    assert [diagnostic.code for diagnostic in report.diagnostics] == ["cannot-prove"]
