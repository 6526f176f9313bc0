"""Any argument gives a result or a `planppl.Error`, and the option types match the accepted keywords."""

import contextlib
import math
import pickle
from types import SimpleNamespace
from typing import get_args

import numpy as np
import pytest

import planppl
from planppl.api.call_options import RUN_OPTION_NAMES, SIMULATE_OPTION_NAMES, TUNE_OPTION_NAMES
from planppl.api.options import EngineName, ExecutorName, MethodName
from planppl.inference.options import METHODS
from planppl.symbolic.engines import ENGINES
from tests.api.models import PARAMETRIZED_LEVEL, compute_level_posterior

UNUSUAL_ARGUMENTS = [
    True,
    -1,
    0.5,
    math.nan,
    "",
    "a\0",
    b"a",
    [],
    [[None]],
    ["a"],
    {},
    {1: 2},
    {"x": []},
    {"n": {1}},
    1j,
    object(),
]
UNUSUAL_OPTION_VALUES = [*UNUSUAL_ARGUMENTS, np.zeros((2, 2)), {"n": 10**400}, {"n": (object(),)}]


@pytest.fixture(scope="module")
def model():
    return planppl.loads(PARAMETRIZED_LEVEL)


@pytest.mark.parametrize("name", [name for name in RUN_OPTION_NAMES if name != "explain"])
def test_unusual_option_values_raise_only_user_errors(model, name):
    rejected_count = 0
    for value in UNUSUAL_OPTION_VALUES:
        try:
            model.run([1.0], **{name: value}).to_dict()
        except planppl.Error:
            rejected_count += 1
    assert rejected_count > len(UNUSUAL_OPTION_VALUES) / 2


def test_unusual_positional_arguments_raise_only_user_errors(model):
    posterior = model.run([1.0])
    functions = [
        planppl.load,
        planppl.loads,
        model.run,
        model.check,
        model.plans,
        model.simulate,
        posterior.draws,
        posterior.to_frame,
        posterior.plot,
        lambda budget: model.tune([1.0], budget if budget != 0.5 else 0),  # 0.5 s is valid, and slow
        lambda row: model.stream().step(row),
        lambda rows: model.stream().feed(rows),
        lambda data: model.simulate(2, data),
    ]
    for function in functions:
        for value in UNUSUAL_ARGUMENTS:
            with contextlib.suppress(planppl.Error):
                function(value)


def is_keyword_accepted(method, name):
    """Return whether `method` accepts the keyword `name`. A later, unknown keyword prevents a run."""
    with pytest.raises(planppl.Error, match="there is no option") as raised:
        method(**{name: None, "unknown_keyword": None})
    return "`unknown_keyword`" in str(raised.value)


@pytest.mark.parametrize(
    ("method_name", "typed_names"),
    [
        ("run", {*planppl.RunOptions.__optional_keys__, "by"}),  # `by` selects the overload
        ("stream", {*planppl.RunOptions.__optional_keys__, "by"}),
        ("tune", planppl.TuneOptions.__optional_keys__),
        ("simulate", planppl.SimulateOptions.__optional_keys__),
        ("simulate_table", planppl.SimulateOptions.__optional_keys__),
    ],
)
def test_typed_keywords_equal_accepted_keywords(model, method_name, typed_names):
    candidates = {*typed_names, *RUN_OPTION_NAMES, *TUNE_OPTION_NAMES, *SIMULATE_OPTION_NAMES}
    method = getattr(model, method_name)
    assert {name for name in candidates if is_keyword_accepted(method, name)} == typed_names


def test_literal_types_equal_accepted_choices(model):
    assert set(get_args(MethodName.__value__)) == set(METHODS)
    assert set(get_args(EngineName.__value__)) == set(ENGINES)
    with pytest.raises(planppl.Error, match=f"one of {', '.join(get_args(ExecutorName.__value__))},"):
        model.run([1.0], executor="unknown")


def test_run_docstring_describes_every_keyword():
    described_names = {line.split()[0] for line in planppl.Model.run.__doc__.splitlines() if line.strip()}
    assert described_names >= set(RUN_OPTION_NAMES)


def test_integral_float_and_explain_are_accepted(model, capsys):
    posterior = model.run([2, 4], particles=1e2, explain=True)
    assert posterior.particles == 100
    assert "`x` stayed exact" in capsys.readouterr().out
    assert pickle.loads(pickle.dumps(posterior)).result == pytest.approx(compute_level_posterior([2, 4]))


@pytest.mark.parametrize(
    ("call", "expected_message"),
    [
        (lambda model: model.run([1.0], particle=3), "did you mean `particles`"),
        (lambda model: model.run([1], n=2), r'arg={"n"'),
        (lambda model: model.run([1], arg={"data": [2]}), "given twice"),
        (lambda model: model.run([1], particles=0), "`particles` must be an integer >= 1, got 0"),
        (lambda model: model.check(force=True), "unexpected keyword"),
        (lambda model: model.run([2, 4], particles=100).draws(10**14), "draws need about"),
    ],
)
def test_invalid_call_explains_the_mistake(model, call, expected_message):
    with pytest.raises(planppl.Error, match=expected_message):
        call(model)


def test_memory_check_uses_container_limit(model, monkeypatch):
    monkeypatch.setattr("proclimits.get_memory_budget", lambda: SimpleNamespace(available=2 * 10**8))
    with pytest.raises(planppl.Error, match=r"0\.2 GB is available"):
        model.run([1], particles=10**7)
