"""The controller's decisions on scripted strategies, its warnings, and its limits on memory."""

from types import SimpleNamespace

import numpy as np
import pytest

import planppl
from planppl.diagnostics import make_error
from planppl.inference.budget.estimates import Estimate
from planppl.inference.budget.pass_runner import PassRunner
from planppl.inference.execution import cost_model, memory
from planppl.inference.methods.adaptive.controller import Controller
from tests.inference.references import get_warning_codes

BUDGET = cost_model.DEFAULT_WORK_BUDGET


@pytest.fixture
def controller():
    return Controller(PassRunner(None, SimpleNamespace(load_seconds=0.0), None))


def iterate_scripted_estimates(controller, name, error_sd, work, log_evidence=0.0):
    """Yield estimates whose error falls with the square root of their size."""
    while True:
        controller.runner.used_work += work
        growth = yield Estimate(name, "", SimpleNamespace(log_evidence=log_evidence), error_sd, work)
        error_sd, work = error_sd / growth**0.5, work * growth


def fail_if_started():
    raise AssertionError("the controller started a strategy that it did not need")
    yield


def test_cheap_strategy_is_refined_to_lowest_tolerance_and_ends_the_run(controller):
    controller.run_strategies([iterate_scripted_estimates(controller, "a", 0.3, 1e5), fail_if_started()])
    assert 0.015 < controller.error_sd <= 0.035


def test_budget_is_extended_only_for_recoverable_error(controller):
    controller.run_strategies([iterate_scripted_estimates(controller, "a", 3.0, 0.4 * BUDGET)])
    assert controller.runner.used_work <= BUDGET
    controller.run_strategies([iterate_scripted_estimates(controller, "b", 0.15, 0.4 * BUDGET)])
    assert BUDGET < controller.runner.used_work <= cost_model.EXTENSION_FACTOR * BUDGET
    assert (controller.best_estimate.method, controller.error_sd < 0.1) == ("b", True)


def test_precise_estimate_loses_to_one_with_far_more_evidence(controller):
    controller.run_strategies(
        [
            iterate_scripted_estimates(controller, "found", 0.8, 0.9 * BUDGET),
            iterate_scripted_estimates(controller, "lost", 0.01, 0.9 * BUDGET, log_evidence=-20.0),
        ]
    )
    assert controller.best_estimate.method == "found"


def test_strategy_that_runs_out_of_memory_is_skipped_unless_it_is_the_last(controller):
    def iterate_oversized_estimates():
        raise make_error("too-large", "no memory")
        yield

    with pytest.raises(planppl.Error, match="no memory"):
        controller.run_strategies([iterate_oversized_estimates()])
    controller.run_strategies(
        [iterate_oversized_estimates(), iterate_scripted_estimates(controller, "b", 0.01, 1)]
    )
    assert controller.best_estimate.method == "b"


WALK_SOURCE = """
def m(ys):
    position, path = 0, []
    for y in ys:
        position = position + sample(Poisson(1)) - 1
        observe(Gaussian(position, 1), y)
        path.append(position)
    return path
"""


def test_particle_count_fits_available_memory(monkeypatch):
    model, ys = planppl.loads(WALK_SOURCE), np.zeros(20)
    unlimited_count = model.run(ys, seed=1, threads=1).particles
    monkeypatch.setattr(memory, "MAX_UNCHECKED_BYTES", 0)
    monkeypatch.setattr(memory, "get_available_bytes", lambda: 4_000_000)
    posterior = model.run(ys, seed=1, threads=1)
    assert 1000 < posterior.particles < unlimited_count / 4


def test_lost_state_gives_large_error_and_names_its_rows(monkeypatch):
    monkeypatch.setattr(cost_model, "DEFAULT_WORK_BUDGET", 1e9)
    posterior = planppl.loads(WALK_SOURCE).run([0.0] * 10 + [40.0] * 3, seed=1, threads=1)
    assert {"unsteady", "degenerate"} <= set(get_warning_codes(posterior))
    [degenerate] = [warning for warning in posterior.warnings if warning["code"] == "degenerate"]
    assert degenerate["first_row"] == 10
    assert "check the data" in degenerate["message"]
    assert posterior.to_dict()["effort"]["error"] > 3
    assert posterior.effective_draws == 1


def test_exhausted_budget_advises_removing_annotation_of_state(monkeypatch):
    source = """
def m(ys):
    state, path = False, []
    for y in ys:
        state:sample = sample(Bernoulli(0.9 if state else 0.1))
        observe(Gaussian(3 * state, 1), y)
        path.append(state)
    return path
"""
    monkeypatch.setattr(cost_model, "DEFAULT_WORK_BUDGET", 1e6)
    posterior = planppl.loads(source).run(np.random.default_rng(0).normal(1.5, 2, 300), seed=1, threads=1)
    assert posterior.warnings[0]["code"] == "unsteady"
    assert "remove the annotation `sample` from `state`" in posterior.warnings[0]["message"]
