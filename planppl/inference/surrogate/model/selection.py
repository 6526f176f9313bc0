"""Chooses how to trace a model for the smoother: which variables to draw, and which are static parameters."""

from dataclasses import replace

import numpy as np

from planppl.inference.execution.inputs import InputTables
from planppl.inference.execution.step_cache import INITIAL_SHAPE_ID
from planppl.inference.options import InferenceOptions
from planppl.inference.problem import InferenceProblem
from planppl.inference.surrogate.errors import SurrogateUnsupportedError
from planppl.inference.surrogate.model.recording import InputLoggingStepCache
from planppl.ir.dataflow import IrNode, IrValue, sort_topologically
from planppl.ir.operations import OPERATIONS, Opcode
from planppl.runtime.particle_batch import ParticleBatch
from planppl.tracer.core.signals import RestartRun
lazy from planppl.inference.surrogate.model.factors import is_affine_operation


def _record_steps(
    problem: InferenceProblem,
    inputs: InputTables,
    options: InferenceOptions,
    parameter_sites: frozenset[int] = frozenset(),
) -> InputLoggingStepCache:
    step_cache = InputLoggingStepCache(problem, inputs, replace(options, resample_below=0.0), parameter_sites)
    try:
        step_cache.record_rows(ParticleBatch(INITIAL_SHAPE_ID, [], [], np.zeros(1)))
    except RestartRun as restart:
        return _record_steps(problem._replace(settings=restart.settings), inputs, options, parameter_sites)
    return step_cache


def record_model(
    problem: InferenceProblem, inputs: InputTables, options: InferenceOptions
) -> InputLoggingStepCache:
    """Return a step cache that has recorded a whole run, in the form that the smoother needs."""
    problem = problem._replace(settings=options.apply_statistics(problem.settings))
    step_cache = _record_steps(problem, inputs, options)
    if step_cache.draws_flags:
        step_cache = _record_steps(draw_all_variables(step_cache.problem), inputs, options)
    if not step_cache.draws_states:
        raise SurrogateUnsupportedError("no continuous time-varying variable is drawn")
    if parameter_sites := find_parameter_sites(step_cache):
        return _record_steps(step_cache.problem, inputs, options, parameter_sites)
    return step_cache


def draw_all_variables(problem: InferenceProblem) -> InferenceProblem:
    """Return `problem` with every unannotated variable drawn.

    A model with flags needs this: a state that stayed symbolic would depend on them, so that they could not
    be summed out.
    """
    plan = {**dict.fromkeys(range(len(problem.variables.bytecode.sites)), "sample"), **problem.settings.plan}
    return problem._replace(settings=problem.settings._replace(plan=plan))


def _is_gaussian_draw(value: IrValue) -> bool:
    """Return whether `value` has the form `mean + sd * noise`, in which the noise is the newest draw."""
    if not isinstance(value, IrNode) or value.opcode not in (Opcode.ADD, Opcode.MUL):
        return isinstance(value, IrNode) and value.opcode is Opcode.RANDOM_NORMAL
    return any(map(_is_gaussian_draw, value.args))


def find_parameter_sites(step_cache: InputLoggingStepCache) -> frozenset[int]:
    """Return the drawn static sites that cannot join the Gaussian state.

    Those are the sites that are not Gaussian, and those that a recurring step uses in a nonlinear way.
    """
    provenance = step_cache.provenance
    static_sites = provenance.static_sites - provenance.time_varying_sites
    parameter_sites: set[int] = set()
    for cached, visit_count in step_cache.get_visited_steps():
        trace = cached.transition.trace
        for value, sites in trace.origin_sites.items():
            if sites <= static_sites and value.opcode is not Opcode.SLOT and not _is_gaussian_draw(value):
                parameter_sites |= sites
        if visit_count < 2:
            continue
        slot_sites = provenance.export_state(step_cache.shapes[cached.step.source_shape]).static_slots
        sites_by_node: dict[IrValue, frozenset[int]] = {}  # for the functions of static draws alone
        roots = [*(update.log_weight for update in trace.weight_updates), *cached.transition.varying_values]
        for node in sort_topologically(roots, include_uniform=False):
            is_varying = [isinstance(arg, IrNode) and not arg.is_uniform for arg in node.args]
            if node.opcode is Opcode.SLOT and node.index in slot_sites:
                sites_by_node[node] = slot_sites[node.index]
            elif node.opcode in OPERATIONS:
                operand_sites = [sites_by_node[arg] for arg in node.args if arg in sites_by_node]
                if len(operand_sites) == sum(is_varying):
                    sites_by_node[node] = frozenset[int]().union(*operand_sites)
                if operand_sites and not is_affine_operation(node.opcode, is_varying):
                    parameter_sites |= min(operand_sites, key=lambda sites: len(sites - parameter_sites))
    return frozenset(parameter_sites)
