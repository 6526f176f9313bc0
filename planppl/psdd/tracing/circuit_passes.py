"""Queries on a PSDD in a traced step. Each pass over its circuits is one routine call in the IR."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache

import numpy as np

from planppl.diagnostics import make_error
from planppl.ir.dataflow import INF, IrBuilder, IrNode, IrValue, absolute, div, maximum, sum_terms
from planppl.ir.differentiation import NotDifferentiableError
from planppl.psdd.circuits.circuit import FloatArray, IndexArray
from planppl.psdd.model import Psdd
from planppl.routines import libraries
from planppl.routines.table_layouts import CircuitQuery

type LiteralLogWeights = tuple[IrValue, ...]  # entry 2i + v is the log-weight of variable i having value v

# Estimated costs for the work budget, in floating-point additions.
ELEMENT_COST = 4  # per element and traversal
VARIABLE_COST = 20  # per variable, for the exponentials of its log-weights

# In nats: the step of the central difference of the marginals, whose relative error is then about 1e-10.
DIFFERENCE_STEP = 1e-5


class CircuitPass:
    """The IR routine for one query on `psdd`. `planppl.routines.circuit_native` has its native code.

    That code evaluates one circuit, so the circuits are joined under a root decision with their weights.
    """

    def __init__(self, psdd: Psdd, query: CircuitQuery) -> None:
        self.psdd = psdd
        self.query = query
        traversal_count = 1 if query is CircuitQuery.LOG_MASS else 2
        self.cost = ELEMENT_COST * psdd.elements * traversal_count + VARIABLE_COST * psdd.variables

    @property
    def decision_widths(self) -> IndexArray:
        """Return the number of elements of each decision, with the joining root last."""
        circuits = self.psdd.circuits
        widths = [circuit.widths[circuit.true_node + 1 :] for circuit in circuits]
        return np.concatenate([*widths, [len(circuits)]])

    @cached_property
    def random_number_indices(self) -> IndexArray:
        """Return the index of each decision's random number.

        A sample visits one decision per vtree node, so the decisions of a vtree node share a random number.
        A decision with one element needs none, and is assigned that of the widest decision.
        """
        labels = np.concatenate([*(circuit.vtree_labels for circuit in self.psdd.circuits), [-1]])
        widths = self.decision_widths
        widest_label = labels[widths.argmax()]
        shared_labels = np.where(widths > 1, labels, widest_label)
        return np.unique(shared_labels, return_inverse=True)[1]

    @cached_property
    def table(self) -> FloatArray:
        """Return the 64-bit words that the native code reads, in the layout of `circuit_native`."""
        psdd = self.psdd
        true_node = 2 * psdd.variables
        child_pairs, roots = [], []
        node_offset = 0  # the circuits share literals, and their decisions are numbered consecutively
        for circuit in psdd.circuits:
            pairs = np.column_stack([circuit.primes, circuit.subs])
            child_pairs.append(np.where(pairs > true_node, pairs + node_offset, pairs))
            roots.append(circuit.root + node_offset)
            node_offset += circuit.root - true_node
        child_pairs.append(np.array([(root, true_node) for root in roots]))

        log_theta = np.concatenate([*(circuit.log_theta for circuit in psdd.circuits), psdd.log_weights])
        log2_theta = log_theta / math.log(2)
        exponents = np.floor(log2_theta)
        theta_words = np.column_stack([np.exp2(log2_theta - exponents), exponents]).view(np.int64)
        element_words = np.hstack([np.concatenate(child_pairs), theta_words])

        widths = self.decision_widths
        if self.query is CircuitQuery.SAMPLE:
            argument_indices = true_node + self.random_number_indices
        else:
            argument_indices = np.zeros_like(widths)
        decision_words = np.column_stack([np.cumsum(widths) - widths, widths, argument_indices])

        code_address = libraries.load_circuit_pass(self.query)
        header_words = np.array([code_address, psdd.variables, len(widths), len(log_theta)], np.int64)
        words = np.concatenate([header_words, decision_words.ravel(), element_words.ravel()], dtype=np.int64)
        return words.view(np.float64)

    def __call__(self, arguments: FloatArray) -> FloatArray:
        """Return the results for `arguments` of shape (arguments, cases), with one column per case."""
        if not libraries.HAS_NATIVE_BACKEND:
            return np.column_stack([self.evaluate_with_numpy(column) for column in arguments.T])
        return libraries.call_native_routine(self.table, arguments)

    def count_flows(self, evidence: FloatArray, weights: FloatArray) -> FloatArray:
        """Return the total expected flows of the cases with `weights`. The query must be `FLOWS`.

        `evidence` has shape (literals, cases). The flows are those of the elements, and then of the circuits.
        """
        psdd = self.psdd
        flow_count = psdd.elements + len(psdd.circuits)
        if libraries.HAS_NATIVE_BACKEND:
            return libraries.accumulate_circuit_flows(self.table, np.vstack([evidence, weights]), flow_count)
        total_flows = np.zeros(flow_count)
        for case, weight in zip(evidence.T, weights, strict=True):
            log_scale = math.log(weight) - psdd.compute_log_mass(case)
            element_flows, circuit_flows = [], []
            for circuit, log_weight in zip(psdd.circuits, psdd.log_weights, strict=True):
                posterior, log_mass = circuit.normalize_weights(case)
                theta = np.exp(posterior.log_theta)
                circuit_flows.append(math.exp(log_weight + log_mass + log_scale))
                element_flows.append(
                    circuit_flows[-1] * theta * circuit.compute_node_flows(theta)[circuit.element_owners]
                )
            total_flows += np.concatenate([*element_flows, circuit_flows])
        return total_flows

    def pull_back(self, call: IrNode, adjoints: Mapping[int, IrValue]) -> list[IrValue]:
        """Return the adjoints of the log-weights. The gradient of the log-mass is the literals' marginals."""
        if self.query is CircuitQuery.SAMPLE:
            raise NotDifferentiableError("a sample of a PSDD has no derivative")
        routine, bits = _get_circuit_pass(self.psdd, CircuitQuery.MARGINALS), range(self.psdd.variables)
        mass_adjoint = adjoints.get(0, 0.0)
        true_adjoints = [mass_adjoint * marginal for marginal in _trace_pass(routine, call.args)[1:]]
        if direction := {index - 1: adjoint for index, adjoint in adjoints.items() if index}:
            # The marginals' Jacobian is symmetric, so its transposed product is a directional derivative.
            step = div(DIFFERENCE_STEP, maximum(sum_terms(map(absolute, direction.values())), 1e-300))
            for signed_step in step, -step:
                log_weights = list(call.args)
                for bit, adjoint in direction.items():
                    log_weights[2 * bit + 1] += signed_step * adjoint
                marginals = _trace_pass(routine, tuple(log_weights))[1:]
                for bit in bits:
                    true_adjoints[bit] += marginals[bit] * div(0.5, signed_step)
        return [*(mass_adjoint - adjoint, adjoint) for adjoint in true_adjoints]

    def evaluate_with_numpy(self, arguments: FloatArray) -> FloatArray:
        """Return the log-mass and then one result per variable, for the `arguments` of one case.

        Sampling uses only the last random number, as a seed.
        """
        psdd = self.psdd
        evidence = np.fmax(arguments[: 2 * psdd.variables], -INF)  # replaces NaN by -inf
        log_mass = psdd.compute_log_mass(evidence)
        results = np.zeros(psdd.variables)
        if log_mass > -INF and self.query is CircuitQuery.MARGINALS:
            results = psdd.compute_weighted_marginals(evidence)
        elif log_mass > -INF and self.query is CircuitQuery.SAMPLE:
            results = psdd.sample_weighted_states(evidence, 1, int(arguments[-1] * 2**53))[0].astype(float)
        return np.append(log_mass, results)


_get_circuit_pass = lru_cache(maxsize=64)(CircuitPass)


def _trace_pass(
    routine: CircuitPass, log_weights: LiteralLogWeights, random_numbers: Sequence[IrNode] = ()
) -> list[IrValue]:
    """Return the results of a call of `routine`, the log-mass first. Constant arguments are folded."""
    variable_count = routine.psdd.variables
    # A corrupt saved state could otherwise make the native code read out of bounds.
    if len(log_weights) != 2 * variable_count:
        raise make_error("wrong-width", f"the PSDD has {variable_count} bits, not {len(log_weights) // 2}")
    arguments = [*log_weights, *random_numbers]
    for argument in arguments:
        if isinstance(argument, IrNode):
            result_count = 1 if routine.query is CircuitQuery.LOG_MASS else 1 + variable_count
            get_results = argument.builder.call_routine(routine, arguments)
            return get_results(range(result_count))
    return [*routine.evaluate_with_numpy(np.array(arguments, float)).tolist()]


@lru_cache(maxsize=8)
def _get_cached_marginal_pass(psdd: Psdd, log_weights: LiteralLogWeights) -> list[IrValue]:
    """Return the list, initially empty, that caches the results of the marginal pass for these arguments.

    A step that reports marginals also needs the log-mass, which then takes no second pass.
    """
    return []


def trace_log_mass(psdd: Psdd, log_weights: LiteralLogWeights) -> IrValue:
    """Return log Σₓ p(x)·exp(Σᵢ `log_weights`[2i + xᵢ]), where p is `psdd`."""
    if cached_results := _get_cached_marginal_pass(psdd, log_weights):
        return cached_results[0]
    return _trace_pass(_get_circuit_pass(psdd, CircuitQuery.LOG_MASS), log_weights)[0]


def trace_bit_marginals(psdd: Psdd, log_weights: LiteralLogWeights) -> list[IrValue]:
    """Return each bit's probability of being true given `log_weights`; in [0, 1] even if their mass is 0."""
    results = _get_cached_marginal_pass(psdd, log_weights)
    if not results:
        results += _trace_pass(_get_circuit_pass(psdd, CircuitQuery.MARGINALS), log_weights)
    return results[1:]


def trace_state_sample(psdd: Psdd, log_weights: LiteralLogWeights, builder: IrBuilder) -> list[IrValue]:
    """Return the bits of one sample per particle from `psdd` given `log_weights`, as nodes of `builder`."""
    routine = _get_circuit_pass(psdd, CircuitQuery.SAMPLE)
    random_numbers = [builder.random_uniform() for _ in range(routine.random_number_indices.max() + 1)]
    return [bit > 0.0 for bit in _trace_pass(routine, log_weights, random_numbers)[1:]]
