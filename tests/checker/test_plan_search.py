"""The searches for maximal plans and minimal fixes, compared with exhaustive enumeration."""

from itertools import product

import pytest

import planppl
from planppl.checker import plan_search
from tests.properties.programs import generate_annotated_program

SWITCHING_MODEL = """
def model(data):
    persistence = sample(Beta(1, 1))
    low_variance = sample(InvGamma(1, 1))
    high_variance = sample(InvGamma(1, 1))
    regime, x = False, 0
    for y in data:
        regime = sample(Bernoulli(persistence if regime else 0.5))
        small_step = sample(Gaussian(x, 0.1))
        large_step = sample(Gaussian(x, 10))
        x = large_step if regime else small_step
        observe(Gaussian(x, high_variance if regime else low_variance), y)
"""


def get_symbolic_names(plan):
    return frozenset(name for name, annotation in plan.items() if annotation == "symbolic")


def enumerate_maximal_plans(model, engine):
    """Return the `symbolic` names of each maximal satisfiable plan, by checking every plan."""
    names = list(model.check(engine=engine).plan)
    plans = [
        dict(zip(names, annotations, strict=True))
        for annotations in product(("symbolic", "sample"), repeat=len(names))
    ]
    satisfiable = [get_symbolic_names(plan) for plan in plans if model.check(plan, engine).satisfiable]
    return {candidate for candidate in satisfiable if not any(candidate < other for other in satisfiable)}


def build_sensor_model(variable_count, product_count):
    """Return a model that observes each variable, and products of pairs, of which one must be sampled."""
    means = [f"x{index} * x{index + 1}" for index in range(0, 2 * product_count, 2)]
    means += [f"x{index}" for index in range(variable_count)]
    lines = [f"x{index}:symbolic = sample(Gaussian(0, 1))" for index in range(variable_count)]
    lines.append("for y in data:")
    lines += [f"    observe(Gaussian({mean}, 1), y)" for mean in means]
    return planppl.loads("def model(data):\n" + "".join(f"    {line}\n" for line in lines))


@pytest.mark.parametrize("engine", ["ssi", "ds", "bp", "none"])
@pytest.mark.subsampled(4)
def test_plans_of_switching_model_match_enumeration(engine):
    model = planppl.loads(SWITCHING_MODEL)
    result = model.plans(engine)
    assert not result.partial
    expected = sorted(enumerate_maximal_plans(model, engine), key=sorted)
    assert sorted(map(get_symbolic_names, result.plans), key=sorted) == expected


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.subsampled(2)
def test_plans_of_random_program_match_enumeration(seed):
    sources = (generate_annotated_program(f"{seed}.{attempt}", is_extended=False) for attempt in range(1000))
    source = next(
        source
        for source in sources
        if source.count("= sample(") == 3 and "xs" not in source.split("rows)")[-1]
    )
    model = planppl.loads(source)
    engine = ("ssi", "ds", "bp")[seed % 3]
    assert set(map(get_symbolic_names, model.plans(engine).plans)) == enumerate_maximal_plans(model, engine)


def test_plans_are_complete_for_twenty_variables():
    result = build_sensor_model(20, 4).plans()
    all_names = frozenset(f"x{index}" for index in range(20))
    pairs = [(f"x{index}", f"x{index + 1}") for index in range(0, 8, 2)]
    expected = {all_names.difference(sampled_names) for sampled_names in product(*pairs)}
    assert not result.partial
    assert set(map(get_symbolic_names, result.plans)) == expected


def test_plans_are_partial_but_maximal_above_work_limit(monkeypatch):
    monkeypatch.setattr(plan_search, "MAX_PLAN_SEARCH_WORK", 20_000)
    result = build_sensor_model(20, 10).plans()
    assert result.partial and result.plans
    assert all(len(get_symbolic_names(plan)) == 10 for plan in result.plans)


def test_independent_violations_share_one_minimal_fix():
    model = build_sensor_model(20, 10)
    diagnostics = model.check().diagnostics
    assert len(diagnostics) == 10
    assert len(diagnostics[0].fix.plan) == 10
    assert model.check(diagnostics[0].fix.plan).satisfiable


def test_one_change_fixes_several_violations():
    source = """
def model(data):
    gain:symbolic = sample(Gaussian(1, 1))
    a:symbolic = sample(Gaussian(0, 1))
    b:symbolic = sample(Gaussian(0, 1))
    observe(Gaussian(gain * a, 1), data[0])
    observe(Gaussian(gain * b, 1), data[1])
"""
    diagnostics = planppl.loads(source).check().diagnostics
    actual = [(diagnostic.variable, diagnostic.fix.plan) for diagnostic in diagnostics]
    assert actual == [("a", {"gain": "sample"}), ("b", {"gain": "sample"})]
