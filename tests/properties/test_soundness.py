"""No run violates a plan that the checker accepts. benchmarks/soundness.py tries many more programs."""

import pytest

from planppl.checker import fixpoint
from tests.properties.soundness import run_trial

BATCH_SIZE = 25


@pytest.mark.parametrize("first_seed", range(0, 100, BATCH_SIZE))
@pytest.mark.subsampled(2)
def test_accepted_plan_is_not_violated(first_seed):
    trials = [run_trial(seed) for seed in range(first_seed, first_seed + BATCH_SIZE)]
    for trial in trials:
        assert not trial.unsound_variables, f"engine {trial.engine}:\n{trial.source}"
    # The batch is not vacuous: it has both an accepted annotation and a violated one.
    assert any(trial.has_symbolic_annotation and trial.is_accepted for trial in trials)
    assert any(trial.is_violated for trial in trials)


def test_constant_folded_table_is_an_integer_index():
    assert not run_trial(7474).unsound_variables


def test_growing_choice_samples_a_vector_variable():
    assert not run_trial(3375).unsound_variables


def test_trials_detect_checker_that_stops_after_one_iteration(monkeypatch):
    get_successor_shapes = fixpoint._get_successor_shapes
    visited_locations = set()

    def get_successors_on_first_visit(transition):
        location = (transition.trace.host, transition.program_counters)
        if location in visited_locations:
            return []
        visited_locations.add(location)
        return get_successor_shapes(transition)

    monkeypatch.setattr(fixpoint, "_get_successor_shapes", get_successors_on_first_visit)
    assert any(run_trial(seed).unsound_variables for seed in range(200))
