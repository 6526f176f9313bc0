"""Solves a `GaussianSystem` for a block of parameter values at a time, in the same memory.

The forward pass eliminates each variable after its last use, and gives the likelihood. It can store each
variable's distribution given those that were still live. In reverse order these are a system with no
observations, whose own elimination answers the smoothed queries.
"""

import ctypes
import math
from functools import cached_property

import numpy as np

from planppl.codegen.abi import VECTOR_WIDTH
from planppl.inference.deferred.backward import BackwardBuilder, find_group_ends
from planppl.inference.deferred.covariances import factorize_covariance
from planppl.inference.deferred.system import (
    OBSERVATION_WORDS,
    GaussianSystem,
    Operations,
    TermArray,
)
from planppl.inference.density.errors import UnsupportedDensityError
from planppl.ir.prng import FloatArray
from planppl.routines import libraries
from planppl.routines.elimination_layout import HEADER_FIELDS, STORED_HEADER_WORDS, OperationKind
from planppl.runtime.particle_batch import allocate_aligned

MAX_ARRAY_WORDS = 1 << 26  # of the rows, and of the stored distributions: 512 MB each
OPERATIONS_PER_CHUNK = 1024  # whose terms are listed at once, which bounds the temporary arrays
# Work for one lane, in the units of `cost_model`.
UPDATE_COST = 4  # of one entry of a row
OPERATION_COST = 100
FACTORIZATION_BASE_COST = 5e5  # of its calls into NumPy
FACTORIZATION_COST = 0.5  # times the cube of the size

_ROUTINE_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_int64)


def _allocate_numbers(entry_count: int, lane_count: int) -> FloatArray:
    """Return zeros of shape (`entry_count`, `lane_count`), or raise if they exceed `MAX_ARRAY_WORDS`."""
    if entry_count * lane_count > MAX_ARRAY_WORDS:
        raise UnsupportedDensityError("its Gaussian state needs too much memory")
    numbers = allocate_aligned(entry_count * lane_count, np.float64).reshape(entry_count, lane_count)
    numbers.fill(0.0)
    return numbers


class _Pass:
    """Holds the order of elimination for `operations`, and the working memory of the native routines."""

    def __init__(self, operations: Operations, variable_count: int, lane_count: int) -> None:
        self.lane_count = lane_count
        table = operations.table
        is_definition = table["kind"] == OperationKind.DEFINE
        births = np.flatnonzero(is_definition)
        variables = table["target"][births]
        last_uses = np.zeros(variable_count, np.int64)
        last_uses[variables] = births
        group_ends = find_group_ends(table)
        for start in range(0, len(table), OPERATIONS_PER_CHUNK):
            owners, terms = operations._replace(
                table=table[start : start + OPERATIONS_PER_CHUNK]
            ).list_terms()
            np.maximum.at(last_uses, operations.term_variables[terms], group_ends[start + owners])
        # Among those that die together, a later variable goes first, which saves swaps with its parents.
        self.ordered_variables = variables[np.lexsort((-births, last_uses[variables]))]
        self.positions = np.zeros(variable_count, np.int64)
        self.positions[self.ordered_variables] = np.arange(len(variables))
        birth_counts = np.cumsum(is_definition)[last_uses[self.ordered_variables]]
        self.parent_counts = birth_counts - np.arange(1, len(variables) + 1)  # by position
        self.max_live_count = int(self.parent_counts.max(initial=0)) + 1
        row_stride = (self.max_live_count + STORED_HEADER_WORDS) | 1  # odd, to spread rows over the cache
        self._initial_slots = np.arange(row_stride)
        self._arrays = {
            "operations": table,
            "term_variables": operations.term_variables,
            "term_operands": operations.term_operands,
            "positions": self.positions,
            "elimination_counts": np.bincount(last_uses[variables], minlength=len(table)),
            "rows": _allocate_numbers(row_stride * self.max_live_count, lane_count),
            "sums": _allocate_numbers(
                row_stride * (1 + int(table["group_index"].max(initial=0))), lane_count
            ),
            "slots": np.zeros(variable_count, np.int64),
            "slot_variables": np.zeros(row_stride, np.int64),
            "constant_flags": np.zeros(row_stride, np.int64),
            "ordered_slots": self._initial_slots.copy(),
        }
        self._fields = dict.fromkeys(HEADER_FIELDS, 0)
        self._fields |= {name: array.ctypes.data for name, array in self._arrays.items()}
        self._fields |= {"operation_count": len(table), "row_stride": row_stride}
        self._fields["first_stored_position"] = variable_count

    def run_routine(self, name: str, operands: FloatArray, results: FloatArray, **fields: int) -> int:
        """Run the routine `name`, with `fields` in its header. Return its work for one lane."""
        self._arrays["ordered_slots"][:] = self._initial_slots
        fields |= {"operands": operands.ctypes.data, "results": results.ctypes.data}
        header = np.array(list((self._fields | fields).values()), np.int64)
        _ROUTINE_TYPE(libraries.load_function(libraries.ELIMINATION, name, self.lane_count))(
            header.ctypes.data
        )
        update_count = int(header[HEADER_FIELDS.index("update_count")])
        return UPDATE_COST * update_count + OPERATION_COST * self._fields["operation_count"]


class GaussianSolver:
    """Solves `system` for `lane_count` sets of values of its cells at a time."""

    def __init__(self, system: GaussianSystem, lane_count: int) -> None:
        self.system = system
        self.lane_count = lane_count
        self.used_work = 0.0  # for one lane
        table = system.operations.table
        is_smoothed = table["kind"] == OperationKind.QUERY_SMOOTHED
        self._queries = system.operations._replace(table=table[is_smoothed])
        is_sampled = table["kind"] == OperationKind.QUERY_SAMPLED
        forward_operations = system.operations._replace(table=table[~(is_smoothed | is_sampled)])
        self._forward = _Pass(forward_operations, system.variable_count, lane_count)
        self.max_live_count = self._forward.max_live_count
        self.sampled_variables = system.operations._replace(table=table[is_sampled]).list_variables()
        self.queried_variables = np.union1d(self._queries.list_variables(), self.sampled_variables)
        self._first_position = int(
            self._forward.positions[self.queried_variables].min(initial=system.variable_count)
        )
        self._stored_sizes = self._forward.parent_counts[self._first_position :] + STORED_HEADER_WORDS
        self._stored_variables = np.zeros(self._stored_sizes.sum(), np.int32)
        self._operands = _allocate_numbers(system.operand_count + len(self._stored_variables), lane_count)
        self._operands[len(system.cells) :][: len(system.literals)] = system.literals[:, None]

        is_observation = np.isin(table["kind"], (OperationKind.OBSERVE, OperationKind.OBSERVE_WITH_FLOOR))
        self._mask_operands = table["mask"][is_observation]
        self._variance_operands = np.unique(table["variance"])
        result_count = system.answer_count + OBSERVATION_WORDS * len(self._mask_operands)
        self._results = _allocate_numbers(result_count, lane_count)
        self._has_factorizations = False
        # Roughly, with the terms and the rows of both passes.
        self.word_count = 2 * (self._operands.size + lane_count * self.max_live_count**2)

    def _factorize_covariances(self) -> None:
        """Fill the operands of each factorization, unless it has only literals and is already there."""
        for entry_operands, first_operand, answer_rows in self.system.covariances:
            is_constant = entry_operands.min() >= len(self.system.cells)
            if is_constant and self._has_factorizations:
                continue
            entries = self._operands.take(entry_operands, axis=0)[..., : 1 if is_constant else None]
            factors = np.array(list(map(factorize_covariance, np.moveaxis(entries, -1, 0).copy()))).T
            self._operands[first_operand : first_operand + len(factors)] = factors
            self._results[answer_rows] = np.isnan(factors[0])
            if not is_constant:
                self.used_work += FACTORIZATION_BASE_COST + FACTORIZATION_COST * len(entry_operands) ** 3
        self._has_factorizations = True

    def compute_log_likelihoods(self, cells: FloatArray, prepares_smoothing: bool = False) -> FloatArray:
        """Return the log-likelihood in each lane of `cells`, which is not finite where they are invalid."""
        system = self.system
        self._operands[: len(cells)] = cells
        self._factorize_covariances()
        self.used_work += self._forward.run_routine(
            "eliminate_variables",
            self._operands,
            self._results,
            first_stored_position=self._first_position if prepares_smoothing else system.variable_count,
            first_stored_operand=system.operand_count,
            stored_variables=self._stored_variables.ctypes.data,
        )
        observations = self._results[system.answer_count :]
        residuals, variances = observations[::OBSERVATION_WORDS], observations[1::OBSERVATION_WORDS]
        with np.errstate(all="ignore"):
            deviances = np.log(math.tau * variances)
            deviances += residuals * residuals / variances
        log_densities = np.where(self._operands[self._mask_operands] != 0, -0.5 * deviances, 0.0)
        if len(system.weight_rows):
            self._results[system.weight_rows] = log_densities
        is_valid = (self._operands[self._variance_operands] >= 0).all(axis=0)
        return np.where(is_valid, log_densities.sum(axis=0), math.nan)

    @cached_property
    def _backward(self) -> _Pass:
        """The pass over the stored distributions, whose variables a forward pass must have filled in."""
        builder = BackwardBuilder(self.system, self._forward.positions)
        stored_variables = self._forward.ordered_variables[self._first_position :]
        builder.add_definitions(stored_variables, self._stored_sizes, self._stored_variables)
        builder.add_queries(self._queries, self.max_live_count)
        return _Pass(builder.build_operations(), builder.variable_count, self.lane_count)

    def answer_queries(self) -> FloatArray:
        """Return a view of the results of all queries, after a pass that `prepares_smoothing`."""
        if len(self._queries.table):
            self.used_work += self._backward.run_routine("eliminate_variables", self._operands, self._results)
        return self._results[: self.system.answer_count]

    def sample_variables(self, variables: TermArray, rng: np.random.Generator) -> FloatArray:
        """Return `VECTOR_WIDTH` joint samples of `variables`, after a pass that `prepares_smoothing`."""
        values = rng.standard_normal((len(self._backward.positions), VECTOR_WIDTH))
        self._backward.run_routine("sample_variables", self._operands, values)
        return values[variables]
