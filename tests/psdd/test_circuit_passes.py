"""Traced circuit passes in each executor, against enumeration of all states."""

import numpy as np
import pytest
from pytest import approx
from scipy.special import logsumexp

from planppl.ir.dataflow import IrBuilder
from planppl.ir.numpy_evaluator import evaluate_ir_values
from planppl.ir.step import Step
from planppl.psdd.tracing.circuit_passes import trace_bit_marginals, trace_log_mass, trace_state_sample
from planppl.routines import libraries
from planppl.runtime.particle_batch import ParticleBatch
from planppl.runtime.state_machine import Runtime
from tests.psdd.brute_force import (
    STRUDEL_SEEDS,
    encode_states,
    enumerate_states,
    generate_psdd,
    tabulate_psdd,
)


def generate_log_weights(variable_count, seed):
    """Return log-weights of shape (cases, variables, 2), including -inf and values whose exp overflows."""
    rng = np.random.default_rng(seed)
    log_weights = rng.normal(size=(21, variable_count, 2)) * np.resize([1, 30, 5_000], 21)[:, None, None]
    return np.where(rng.random(log_weights.shape) < 0.15, -np.inf, log_weights)


def compute_log_joint(psdd, log_weights):
    with np.errstate(divide="ignore"):
        log_prior = np.log(tabulate_psdd(psdd))
    return log_prior + log_weights[np.arange(psdd.variables), enumerate_states(psdd.variables)].sum(axis=1)


def assert_matches_enumeration(psdd, log_weights, log_mass, *marginals):
    log_joint = compute_log_joint(psdd, log_weights)
    assert log_mass == approx(logsumexp(log_joint))
    assert all(0 <= marginal <= 1 for marginal in marginals)
    if log_mass > -np.inf:
        expected = np.exp(log_joint - logsumexp(log_joint)) @ enumerate_states(psdd.variables)
        assert marginals == approx(expected, abs=1e-9)


def trace_mass_and_marginals(psdd, log_weights):
    return [trace_log_mass(psdd, log_weights), *trace_bit_marginals(psdd, log_weights)]


@pytest.mark.parametrize("seed", [*range(40), *STRUDEL_SEEDS])
@pytest.mark.subsampled(3)
def test_passes_match_enumeration_at_any_scale(seed, monkeypatch):
    if seed % 7 == 6:
        monkeypatch.setattr(libraries, "HAS_NATIVE_BACKEND", False)  # selects the NumPy fallback
    psdd, builder = generate_psdd(seed), IrBuilder()
    cases = generate_log_weights(psdd.variables, seed)
    slots = tuple(builder.read_slot(index, False) for index in range(2 * psdd.variables))
    slot_values = cases.reshape(len(cases), -1).T

    def evaluate_per_case(values):
        return np.array(evaluate_ir_values(values, len(cases), varying_slots=slot_values)).T

    case_results = evaluate_per_case(trace_mass_and_marginals(psdd, slots))
    sampled_states = evaluate_per_case(trace_state_sample(psdd, slots, builder))
    for log_weights, results, state in zip(cases, case_results, sampled_states, strict=True):
        assert_matches_enumeration(psdd, log_weights, *results)
        folded_results = trace_mass_and_marginals(psdd, tuple(log_weights.ravel().tolist()))
        assert_matches_enumeration(psdd, log_weights, *folded_results)
        is_possible = compute_log_joint(psdd, log_weights)[encode_states(state)] > -np.inf
        assert is_possible == (results[0] > -np.inf)


@pytest.mark.parametrize("executor", ["arrays", "looped", "native"])
@pytest.mark.parametrize("is_uniform", [False, True])
def test_pass_matches_enumeration_in_each_executor(executor, is_uniform):
    psdd, builder = generate_psdd(13), IrBuilder()
    cases = generate_log_weights(psdd.variables, 0)
    literal_count = 2 * psdd.variables
    offset = 0.0 if is_uniform else literal_count * builder.get_particle_index()
    loads = tuple(builder.load_entry("weights", offset + index) for index in range(literal_count))
    exports = tuple(trace_mass_and_marginals(psdd, loads))
    runtime = Runtime(lambda name: cases.ravel(), 0, 1, 0.5, executor)
    runtime.add_step(Step(exports=exports, should_pause=True))
    runtime.advance_batch(ParticleBatch(0, [], [], np.zeros(len(cases))))
    for log_weights, results in zip(cases, np.array(runtime.exports).T, strict=False):
        assert_matches_enumeration(psdd, log_weights, *results)
