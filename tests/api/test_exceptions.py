"""A bug in planppl becomes an `InternalError`, and an exception from the caller's code propagates."""

import pytest

import planppl
from tests.api.models import LEVEL, PARAMETRIZED_LEVEL


def test_internal_error_names_the_program_line(monkeypatch):
    monkeypatch.delenv("PLANPPL_DEBUG", raising=False)
    monkeypatch.setattr("planppl.tracer.core.trace.Trace.allocate_list", None)
    model = planppl.loads(LEVEL.replace("yield x", "yield [x]").replace("y in", "_, y in"), "m.ppl")
    data = [{"k": 1, "y": 2}]
    for call in model.check, lambda: model.run(data), lambda: model.run(data, by="k")[1]:
        with pytest.raises(planppl.InternalError, match=r"m\.ppl:5: this is a bug in planppl"):
            call()


def test_exception_from_caller_code_propagates():
    model = planppl.loads(PARAMETRIZED_LEVEL)
    with pytest.raises(ZeroDivisionError):
        model.run(1 / y for y in (1, 0))
    with pytest.raises(ZeroDivisionError):
        model.run([{"k": 1, "y": 2}], by="k", progress=lambda fraction: 1 / 0)
