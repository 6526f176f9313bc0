"""The public model class: a mixture of circuits, and its queries.

`evidence` is an array of shape (2 * variables,). Entry 2i + v is the log-weight of variable i having value v,
and -inf excludes that value.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from oxidd.util import DDMemoryError

from planppl.data.table import find_column_index
from planppl.diagnostics import make_error
from planppl.psdd.circuits import algebra, flows, queries
from planppl.psdd.circuits.bdd import BddManager
from planppl.psdd.circuits.circuit import BitArray, Circuit, FloatArray, encode_literal
from planppl.psdd.circuits.vtree import Vtree
from planppl.psdd.constraints.compilation import ConstraintLike, resolve_constraint
from planppl.psdd.dimacs import FilePath
from planppl.psdd.formats.bit_table import find_unique_rows, read_bit_table
from planppl.psdd.formats.model_file import ModelRecord, write_model_file
from planppl.support.option_validation import validate_integer

type PartialAssignment = Mapping[int, int] | Mapping[str, int] | Mapping[int | str, int] | None

# Above either limit, an ensemble's entropy and most probable state are estimated from samples.
MAX_ENUMERATED_STATES = 1 << 20  # bounds memory
MAX_ENUMERATED_CELLS = 1_000_000_000  # states * variables * circuits; bounds time
ESTIMATE_SAMPLE_COUNT = 20_000  # states per estimate; trades time against standard error
MAX_SAMPLED_BITS = 500_000_000  # per call of `sample`, at one byte each


class Estimate(NamedTuple):
    """A value and its Monte Carlo standard error, which is zero if the value is exact."""

    value: float
    standard_error: float = 0.0


class MpeResult(NamedTuple):
    """A most probable state and its probability given the evidence; unless `exact`, the best state found."""

    state: list[int]
    probability: float
    exact: bool


@dataclass(frozen=True, eq=False, repr=False)
class Psdd:
    """One circuit, or an ensemble: the mixture Σ wᵢ·pᵢ(x) of circuits that may have different vtrees.

    The argument `given` maps variables to 0 or 1. A variable is a column name, or an index that starts at 1.
    """

    circuits: tuple[Circuit, ...]
    log_weights: FloatArray  # (circuits,), normalized
    names: tuple[str, ...] | None = None  # the column name of each variable
    has_shared_support: bool = True  # whether all circuits have the same support
    learned: Mapping[str, object] = field(default_factory=dict)  # the settings that the learner selected

    @staticmethod
    def from_circuit(circuit: Circuit) -> Psdd:
        """Return the model that consists of `circuit` alone."""
        return Psdd((circuit,), np.zeros(1))

    @staticmethod
    def from_record(record: ModelRecord) -> Psdd:
        """Return the model that `record` describes."""
        return Psdd(
            record.circuits, record.log_weights, record.names, record.has_shared_support, record.learned
        )

    def to_record(self) -> ModelRecord:
        """Return the content of this model's file."""
        return ModelRecord(self.circuits, self.log_weights, self.names, self.has_shared_support, self.learned)

    def save(self, path: FilePath) -> None:
        """Write the model to `path`: as `.psdd` text if it has that suffix and one circuit, else as JSON."""
        write_model_file(self.to_record(), path)

    def __repr__(self) -> str:
        return f"Psdd(variables={self.variables}, circuits={len(self.circuits)})"

    @property
    def variables(self) -> int:
        """Return the number of variables."""
        return self.circuits[0].variable_count

    @property
    def elements(self) -> int:
        """Return the total number of elements in all circuits."""
        return sum(circuit.element_count for circuit in self.circuits)

    @property
    def vtree(self) -> Vtree:
        """Return the vtree of the only circuit. Raise for an ensemble."""
        return self._get_single_circuit("vtree").vtree

    def log_likelihood(self, rows: object) -> FloatArray:
        """Return the log-probability of each of `rows`, with missing bits marginalized out.

        `rows` is a path, a list of rows, an array or a data frame. Named columns may be in any order.
        """
        return self.compute_log_likelihoods(read_bit_table(rows, self.variables, self.names).bits)

    def log_probability(self, given: PartialAssignment) -> float:
        """Return the log-probability of the partial assignment `given`."""
        return min(0.0, self.compute_log_mass(self._build_evidence(given)))

    def probability(self, given: PartialAssignment) -> float:
        """Return the probability of the partial assignment `given`."""
        return math.exp(self.log_probability(given))

    def marginals(self, given: PartialAssignment = None) -> FloatArray:
        """Return each variable's probability of being true, conditioned on `given`."""
        return self.compute_weighted_marginals(self._build_evidence(given))

    def sample(self, count: int, given: PartialAssignment = None, seed: int | None = None) -> BitArray:
        """Return `count` independent samples conditioned on `given`, with shape (count, variables)."""
        count = validate_integer("samples", count, 0, MAX_SAMPLED_BITS // self.variables)
        evidence = self._build_evidence(given)
        if seed is not None:
            seed = validate_integer("seed", seed, 0)
        return self.sample_weighted_states(evidence, count, seed)

    def mpe(self, given: PartialAssignment = None) -> MpeResult:
        """Return the most probable state conditioned on `given`.

        For an ensemble with too many states to enumerate, return the best among samples and the most
        probable states of its circuits.
        """
        evidence = self._build_evidence(given)
        circuits, _ = self._compute_component_posterior(evidence)
        candidates = None if len(circuits) == 1 else self._enumerate_states(evidence)
        is_exact = len(circuits) == 1 or candidates is not None
        if candidates is None:
            candidates = np.array(
                [queries.find_most_probable_state(circuit, evidence) for circuit in circuits]
            )
        if not is_exact:
            samples = self.sample_weighted_states(evidence, ESTIMATE_SAMPLE_COUNT, seed=0)
            candidates = np.concatenate([candidates, samples])
        log_likelihoods = self.compute_log_likelihoods(candidates)
        probability = math.exp(min(0.0, log_likelihoods.max() - self.log_probability(given)))
        return MpeResult(candidates[log_likelihoods.argmax()].tolist(), probability, is_exact)

    def model_count(self) -> int:
        """Return the number of states with non-zero probability."""
        circuits = self.circuits[:1] if self.has_shared_support else self.circuits
        model_counts = [queries.count_models(circuit) for circuit in circuits]
        if len(model_counts) == 1 or max(model_counts) == 1 << self.variables:
            return max(model_counts)
        manager = BddManager(range(self.variables))
        try:
            return manager.build_disjunction(map(manager.compute_support, circuits)).sat_count(self.variables)
        except DDMemoryError:
            message = "the union of the circuits' supports is too large to count"
            raise make_error("too-large", message) from None

    def entropy(self) -> Estimate:
        """Return the entropy in nats, estimated from samples if an ensemble is too large to enumerate."""
        if len(self.circuits) == 1:
            return Estimate(queries.compute_entropy(self.circuits[0]))
        no_evidence = self._build_evidence(None)
        if (states := self._enumerate_states(no_evidence)) is not None:
            log_likelihoods = self.compute_log_likelihoods(states)
            return Estimate(abs(float(np.exp(log_likelihoods) @ log_likelihoods)))
        samples = self.sample_weighted_states(no_evidence, ESTIMATE_SAMPLE_COUNT, seed=0)
        log_likelihoods = self.compute_log_likelihoods(samples)
        standard_error = float(log_likelihoods.std(ddof=1)) / math.sqrt(len(samples))
        return Estimate(-float(log_likelihoods.mean()), standard_error)

    def kl(self, other: Psdd) -> float:
        """Return KL(self ‖ `other`) in nats. Both must be single circuits with the same vtree."""
        return algebra.compute_kl_divergence(self._get_single_circuit("kl"), other._get_single_circuit("kl"))

    def multiply(self, other: Psdd) -> tuple[Psdd | None, float]:
        """Return the normalized product with `other` and log Σ self(x)·other(x), or (None, -inf) if it is 0.

        Both must be single circuits with the same vtree.
        """
        left, right = self._get_single_circuit("multiply"), other._get_single_circuit("multiply")
        return self._replace_components([algebra.multiply_circuits(left, right)])

    def conjoin(self, constraint: ConstraintLike) -> tuple[Psdd | None, float]:
        """Return the model conditioned on `constraint`, and the constraint's log-probability.

        If that probability is 0, return (None, -inf).
        """
        manager, root = resolve_constraint(constraint, self.variables).compile_bdd()
        return self._replace_components(
            [algebra.conjoin_circuit(circuit, manager, root) for circuit in self.circuits]
        )

    def compute_log_likelihoods(self, bits: BitArray) -> FloatArray:
        """Return `log_likelihood` of `bits`, an already validated array of shape (rows, variables)."""
        total = np.full(len(bits), -np.inf)
        evaluator = flows.RowEvaluator(bits)
        for circuit, log_weight in zip(self.circuits, self.log_weights, strict=True):
            total = np.logaddexp(total, log_weight + evaluator.compute_log_likelihoods(circuit))
        return total

    def compute_log_mass(self, evidence: FloatArray) -> float:
        """Return log Σₓ p(x)·exp(Σᵢ `evidence`[2i + xᵢ])."""
        return float(np.logaddexp.reduce(self._compute_component_log_masses(evidence)))

    def compute_weighted_marginals(self, evidence: FloatArray) -> FloatArray:
        """Return each variable's probability of being true, given `evidence`."""
        circuits, weights = self._compute_component_posterior(evidence)
        terms = [
            weight * queries.compute_literal_marginals(circuit, evidence)
            for circuit, weight in zip(circuits, weights, strict=True)
        ]
        literal_masses = np.sum(terms, axis=0)
        return np.asarray(literal_masses[1::2] / (literal_masses[::2] + literal_masses[1::2]))

    def sample_weighted_states(self, evidence: FloatArray, count: int, seed: int | None) -> BitArray:
        """Return `count` samples given `evidence`, with shape (count, variables)."""
        rng = np.random.default_rng(seed)
        circuits, weights = self._compute_component_posterior(evidence)
        component_indices = rng.choice(len(circuits), count, p=weights / weights.sum())
        states = np.empty((count, self.variables), np.int8)
        for index in np.unique(component_indices):
            row_mask = component_indices == index
            states[row_mask] = queries.sample_states(circuits[index], evidence, int(row_mask.sum()), rng)
        return states

    def enumerate_states(self, max_count: int | None = None) -> BitArray | None:
        """Return every state with non-zero probability, one per row, or None if there are too many.

        `max_count` replaces `MAX_ENUMERATED_STATES`.
        """
        return self._enumerate_states(self._build_evidence(None), max_count)

    def _enumerate_states(self, evidence: FloatArray, max_count: int | None = None) -> BitArray | None:
        """Return every state with non-zero probability given `evidence`, or None if there are too many."""
        circuits, _ = self._compute_component_posterior(evidence)
        max_states = min(
            max_count or MAX_ENUMERATED_STATES, MAX_ENUMERATED_CELLS // (self.variables * len(self.circuits))
        )
        free_variable_count = int((evidence > -np.inf).sum() - self.variables)
        states = np.empty((0, self.variables), np.int8)
        for circuit in circuits[:1] if self.has_shared_support else circuits:
            if max(len(states), queries.count_models(circuit, evidence)) > max_states:
                return None
            states, _ = find_unique_rows(
                np.concatenate([states, queries.enumerate_models(circuit, evidence)])
            )
            if len(states) == 2**free_variable_count:  # no other circuit can add a state
                break
        return states

    def _get_single_circuit(self, member_name: str) -> Circuit:
        if len(self.circuits) > 1:
            message = f"`{member_name}` requires a single circuit, got an ensemble of {len(self.circuits)}"
            raise make_error("needs-one-circuit", message)
        return self.circuits[0]

    def _resolve_variable(self, key: int | str) -> int:
        """Return the zero-based variable for `key`, a column name or an index that starts at 1."""
        if isinstance(key, str) and (index := find_column_index(self.names or (), key)) >= 0:
            return index
        digits = str(key)
        if digits.isdecimal() and len(digits) < 10 and 1 <= int(digits) <= self.variables:
            return int(digits) - 1
        message = f"no variable `{key}`: variables are numbered from 1 to {self.variables}"
        if self.names:
            message += f", or named {', '.join(self.names[:20])}"
        raise make_error("bad-argument", message)

    def _build_evidence(self, given: PartialAssignment) -> FloatArray:
        evidence = np.zeros(2 * self.variables)
        for key, value in (given or {}).items():
            if value not in (0, 1):
                raise make_error("bad-argument", f"variable {key} in `given` must be 0 or 1, got {value!r}")
            evidence[encode_literal(self._resolve_variable(key), int(not value))] = -np.inf
        return evidence

    def _compute_component_log_masses(self, evidence: FloatArray) -> FloatArray:
        """Return each circuit's log-mass under `evidence`, plus its log-weight."""
        log_masses = np.array([circuit.compute_log_values(evidence)[-1] for circuit in self.circuits])
        return log_masses + self.log_weights

    def _compute_component_posterior(self, evidence: FloatArray) -> tuple[list[Circuit], FloatArray]:
        """Return the circuits in which `evidence` has non-zero mass, and their weights given it."""
        log_masses = self._compute_component_log_masses(evidence)
        if log_masses.max() == -np.inf:
            raise make_error("impossible-evidence", "the given assignment has probability zero")
        weights = np.exp(log_masses - np.logaddexp.reduce(log_masses))
        indices = np.flatnonzero(log_masses > -np.inf)
        return [self.circuits[index] for index in indices], weights[indices]

    def _replace_components(
        self, components: Sequence[tuple[Circuit, float] | None]
    ) -> tuple[Psdd | None, float]:
        """Return the renormalized mixture of `components`, and its log-mass.

        Each circuit has one entry: its replacement and that one's log-mass, or None if the mass is 0.
        """
        circuits, log_masses = [], []
        for component, log_weight in zip(components, self.log_weights, strict=True):
            if component is not None:
                circuit, log_mass = component
                circuits.append(circuit)
                log_masses.append(log_mass + log_weight)
        if not circuits:
            return None, -math.inf
        log_total = float(np.logaddexp.reduce(log_masses))
        log_weights = np.array(log_masses) - log_total
        return replace(self, circuits=tuple(circuits), log_weights=log_weights, learned={}), log_total


def uniform(constraint: ConstraintLike, variables: int | None = None) -> Psdd:
    """Return the uniform distribution over the states of `variables` bits that satisfy `constraint`.

    `variables` may be omitted if `constraint` is a file or a `Formula`.
    """
    return Psdd.from_circuit(resolve_constraint(constraint, variables).build_uniform_circuit())
