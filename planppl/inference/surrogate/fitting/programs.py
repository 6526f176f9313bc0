"""Builds the scan programs of a stage, which are the passes of the smoother.

A *path* is a value of every noise, with the states that follow. The backward pass is an information filter on
the factors, linearized along the path. It gives the *policy*: each noise's Gaussian posterior, given the
state and the earlier noises of its stage. The forward passes follow the policy.
"""

from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum, auto
from functools import reduce
from itertools import combinations_with_replacement
from typing import NamedTuple

from planppl.inference.surrogate.fitting import quadrature
from planppl.inference.surrogate.model.factors import Expansion
from planppl.inference.surrogate.model.recording import PARAMETER_TABLE
from planppl.inference.surrogate.model.stages import ANCHOR_TABLE, INPUT_TABLE, Gradient, Stage
from planppl.ir.dataflow import (
    INF,
    IrNode,
    IrValue,
    and_,
    div,
    log,
    maximum,
    minimum,
    mul,
    select,
    sqrt,
    sum_terms,
)
from planppl.ir.rewriting import replace_nodes
from planppl.runtime.scan import FieldKey, read_field

# Tables with a row for each stage.
STATE_TABLE = "state"  # the slots on the path, before the stage
NOISE_TABLE = "noise"
FACTOR_TABLE = "factors"  # the fields of each factor's `Expansion`
POLICY_TABLE = "policy"  # the fields of each noise's `_Policy`
PROPOSAL_TABLE = "proposal"  # the coefficients of the stage's `Proposal`
MARGINAL_TABLE = "marginals"  # the least weight of a residual, and the moments of each next latent slot
YIELD_TABLE = "yields"  # the moments of each yielded number
ROW_TABLE = "row"  # the index of the row
# Tables with one row.
CONTROL_TABLE = "controls"
TOTAL_TABLE = "totals"
CARRY_TABLE = "carry"  # the slots or their means, then a triangle; backwards, the information form
DRAW_TABLE = "draws"  # the log weight, the slots, and then the slots and noises of the last stage

TABLE_NAMES = (
    *(CONTROL_TABLE, TOTAL_TABLE, CARRY_TABLE, DRAW_TABLE, ANCHOR_TABLE, PARAMETER_TABLE, INPUT_TABLE),
    *(STATE_TABLE, NOISE_TABLE, FACTOR_TABLE, POLICY_TABLE, PROPOSAL_TABLE, MARGINAL_TABLE, YIELD_TABLE),
    ROW_TABLE,
)

type Stores = dict[FieldKey, IrValue]
type SymmetricMatrix = dict[tuple[int, int], IrValue]  # by (i, j) with i <= j


class Control(IntEnum):
    """The fields of `CONTROL_TABLE`."""

    LAST_ROW = 0  # later stages are ignored
    STEP_SIZE = auto()  # the fraction of an update to apply; 0 leaves the lane unchanged
    WEIGHTED_ROW_COUNT = auto()  # the last rows, whose factors the weight of a draw corrects
    FIRST_CHANGED_ROW = auto()  # from which a start replaces the heavy-tailed factors
    FIRST_TRUSTED_ROW = auto()  # of the range whose residuals it sets to zero; it ignores the others
    LAST_TRUSTED_ROW = auto()


class Total(IntEnum):
    """The fields of `TOTAL_TABLE`, which a pass accumulates over the rows."""

    LOG_DENSITY = 0  # of the path; backwards, the log evidence of the surrogate
    CHANGE = auto()  # half the squared size of the update, in posterior standard deviations


class Proposal(NamedTuple):
    """Draws a stage's noises from their policy. It reads the slots, new draws and `PROPOSAL_TABLE`."""

    noises: list[IrValue]  # each given the earlier ones, which it reads as the stage's noises
    log_weight: IrValue  # of the model over the surrogate, given the stage's noises


class _Policy(NamedTuple):
    """A noise is its path's value, plus `step`, plus `gains` times the deviations of earlier variables."""

    step: IrValue
    sd: IrValue
    gains: Sequence[IrValue]


def _list_pairs(size: int) -> list[tuple[int, int]]:
    return list(combinations_with_replacement(range(size), 2))


def _get_entry(matrix: SymmetricMatrix, i: int, j: int) -> IrValue:
    return matrix.get((min(i, j), max(i, j)), 0.0)


def _dot(gradient: Gradient, values: Sequence[IrValue]) -> IrValue:
    return sum_terms(mul(partial, values[index]) for index, partial in gradient.items())


def _transform_matrix(matrix: SymmetricMatrix, size: int, rows: Sequence[Gradient]) -> SymmetricMatrix:
    """Return `A @ matrix @ A.T`, where A has the sparse `rows` and `size` columns."""
    columns = [[_get_entry(matrix, i, j) for i in range(size)] for j in range(size)]
    products = [[_dot(row, column) for column in columns] for row in rows]
    return {(i, j): _dot(rows[j], products[i]) for i, j in _list_pairs(len(rows))}


def _compute_variance(covariance: SymmetricMatrix, gradient: Gradient) -> IrValue:
    return sum_terms(
        mul(partial, sum_terms(mul(other, _get_entry(covariance, i, j)) for j, other in gradient.items()))
        for i, partial in gradient.items()
    )


def _index_fields(table_name: str, values: Iterable[IrValue], first_field: int = 0) -> Stores:
    return {(table_name, field): value for field, value in enumerate(values, first_field)}


def _replace_in_stores(stores: Stores, replacements: Mapping[IrNode, IrValue]) -> Stores:
    return dict(zip(stores, replace_nodes(stores.values(), replacements), strict=True))


class ProgramBuilder:
    """Builds the stores of each pass over `stage`."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self._row = read_field(stage.builder, ROW_TABLE, 0, is_uniform=True)
        self._is_active = self._row <= self._read(CONTROL_TABLE, Control.LAST_ROW)
        self._step_size = self._read(CONTROL_TABLE, Control.STEP_SIZE)
        self._path_noises = [self._read(NOISE_TABLE, index) for index in range(len(stage.noises))]
        self._path_state = [self._read(STATE_TABLE, slot) for slot in stage.source_slots]
        self._expansions = [
            Expansion(*(self._read(FACTOR_TABLE, 4 * index + field) for field in range(4)))
            for index in range(len(stage.factors))
        ]
        self._policies: list[_Policy] = []
        self._policy_width = 0
        for variable_count in range(len(stage.source_slots), len(stage.variables)):
            step, sd, *gains = (
                self._read(POLICY_TABLE, self._policy_width + field) for field in range(2 + variable_count)
            )
            self._policies.append(_Policy(step, sd, gains))
            self._policy_width += 2 + variable_count
        self.proposal_coefficients: dict[IrValue, IrNode] = {}
        self._backward_stores, self.proposal = self._build_backward_pass()

    @property
    def table_widths(self) -> dict[str, int]:
        """Return the number of fields that the passes use, for each table that has lanes."""
        stage = self.stage
        slot_count = max(len(stage.source_kinds), len(stage.target_kinds))
        latent_count = max(len(stage.source_slots), len(stage.target_slots))
        return {
            CONTROL_TABLE: len(Control),
            TOTAL_TABLE: len(Total),
            CARRY_TABLE: slot_count + len(_list_pairs(latent_count)),
            DRAW_TABLE: 1 + 2 * slot_count + len(stage.noises),
            ANCHOR_TABLE: slot_count + latent_count**2,
            STATE_TABLE: slot_count,
            NOISE_TABLE: len(stage.noises),
            FACTOR_TABLE: 4 * len(stage.factors),
            POLICY_TABLE: self._policy_width,
            PROPOSAL_TABLE: len(self.proposal_coefficients),
            MARGINAL_TABLE: 1 + 2 * latent_count,
            YIELD_TABLE: sum(2 * len(output.moments or ()) for output in stage.yields),
        }

    def _read(self, table_name: str, field: int) -> IrNode:
        return read_field(self.stage.builder, table_name, field)

    def _accumulate(self, total: Total, term: IrValue) -> Stores:
        return {(TOTAL_TABLE, total): self._read(TOTAL_TABLE, total) + select(self._is_active, term, 0.0)}

    def _bind_stores(self, stores: Stores, state_table: str, noises: Iterable[IrValue]) -> Stores:
        """Return `stores` with the slots read from `state_table`, and with the given `noises`."""
        stage = self.stage
        state = [self._read(state_table, slot) for slot in range(len(stage.source_kinds))]
        return _replace_in_stores(
            stores, stage.map_slots(state) | dict(zip(stage.noises, noises, strict=True))
        )

    def _store_expansions(self, expansions: Iterable[Expansion], condition: IrValue = True) -> Stores:
        """Return stores of `expansions`, in the lanes with a positive step size where `condition` holds."""
        is_stored = and_(self._step_size > 0.0, condition)
        new_fields = (*expansion for expansion in expansions)
        old_fields = (*expansion for expansion in self._expansions)
        pairs = zip(new_fields, old_fields, strict=True)
        return _index_fields(FACTOR_TABLE, (select(is_stored, new, old) for new, old in pairs))

    # The backward pass.

    def get_backward_pass(self) -> Stores:
        """Return the pass that computes the policies, the proposal and the surrogate's log evidence."""
        return self._backward_stores

    def _build_backward_pass(self) -> tuple[Stores, Proposal]:
        """Return the stores of the information filter, and the proposal whose coefficients they include."""
        stage = self.stage
        state_count, next_count = len(stage.source_slots), len(stage.target_slots)
        # The later stages' log likelihood is `slopes . d - d . curvatures . d / 2` in the next deviation d.
        next_slopes = [self._read(CARRY_TABLE, index) for index in range(next_count)]
        next_curvatures: SymmetricMatrix = {
            pair: self._read(CARRY_TABLE, field)
            for field, pair in enumerate(_list_pairs(next_count), next_count)
        }
        columns: list[Gradient] = [{} for _ in stage.variables]
        for row, gradient in enumerate(stage.transition_gradients):
            for index, partial in gradient.items():
                columns[index][row] = partial
        slopes = [_dot(column, next_slopes) for column in columns]
        curvatures = _transform_matrix(next_curvatures, next_count, columns)

        log_evidence = stage.constant_term
        for factor, gradient, stored in zip(
            stage.factors, stage.predictor_gradients, self._expansions, strict=True
        ):
            expansion = stored.move_to(factor.predictor)
            log_evidence += expansion.value
            for i, partial in gradient.items():
                slopes[i] += mul(expansion.slope, partial)
                for j in gradient.keys() - range(i):
                    curvatures[i, j] += mul(mul(expansion.curvature, partial), gradient[j])

        policies: list[_Policy] = []
        pivots: list[IrValue] = []
        change: IrValue = 0.0
        for index, noise in reversed(list(enumerate(stage.noises, state_count))):
            pivots.append(curvatures[index, index] + 1.0)
            slope, variance = slopes[index] - noise, div(1.0, pivots[-1])
            gains = [mul(curvatures[i, index], -variance) for i in range(index)]
            policies.insert(0, _Policy(slope * variance, sqrt(variance), gains))
            change += 0.5 * slope * policies[0].step
            log_evidence -= 0.5 * noise * noise
            for i, j in _list_pairs(index):
                curvatures[i, j] += mul(gains[i], curvatures[j, index])
            slopes = [slopes[i] + mul(gains[i], slope) for i in range(index)]
        # A negative pivot, which means that the surrogate is improper, gives NaN.
        log_evidence += change + log(reduce(mul, [1.0, *(policy.sd for policy in policies)]))

        proposal = self._build_proposal(policies, next_slopes, next_curvatures)
        carried = [*slopes, *(curvatures[pair] for pair in _list_pairs(state_count))]
        stores = (
            _index_fields(CARRY_TABLE, (select(self._is_active, value, 0.0) for value in carried))
            | _index_fields(POLICY_TABLE, (*(step, sd, *gains) for step, sd, gains in policies))
            | _index_fields(PROPOSAL_TABLE, self.proposal_coefficients)
            | self._accumulate(Total.LOG_DENSITY, log_evidence)
            | self._accumulate(Total.CHANGE, change)
        )
        return self._bind_stores(stores, STATE_TABLE, self._path_noises), proposal

    def _export(self, value: IrValue) -> IrValue:
        """Return the field of `PROPOSAL_TABLE` to which the backward pass writes `value` on the path."""
        if not isinstance(value, IrNode):
            return value
        new_field = self._read(PROPOSAL_TABLE, len(self.proposal_coefficients))
        return self.proposal_coefficients.setdefault(value, new_field)

    def _export_affine(self, value: IrValue, gradient: Gradient) -> IrValue:
        """Return the function of the variables that has `value` and `gradient` on the path."""
        variables = self.stage.variables
        intercept = self._export(value - _dot(gradient, variables))
        return intercept + _dot({index: self._export(item) for index, item in gradient.items()}, variables)

    def _linearize(self, value: IrValue, gradient: Gradient) -> IrValue:
        return value if self.stage.dependence.is_affine(value) else self._export_affine(value, gradient)

    def _build_proposal(
        self, policies: Sequence[_Policy], next_slopes: Sequence[IrValue], next_curvatures: SymmetricMatrix
    ) -> Proposal:
        stage = self.stage
        noises = [
            self._export_affine(noise + step, dict(enumerate(gains)))
            + self._export(sd) * stage.builder.random_normal()
            for noise, (step, sd, gains) in zip(stage.noises, policies, strict=True)
        ]
        log_weight = sum_terms(term for term in stage.terms if term in stage.dependence.nodes)
        for factor, gradient, stored in zip(
            stage.factors, stage.predictor_gradients, self._expansions, strict=True
        ):
            expansion = Expansion(*map(self._export, stored))
            log_weight -= expansion.move_to(self._linearize(factor.predictor, gradient)).value

        # A nonlinear transition reaches a state whose surrogate likelihood differs from the expected one.
        values = stage.next_latent_values
        for i, value in enumerate(values):
            if not stage.dependence.is_affine(value):
                linear_values = list(map(self._linearize, values, stage.transition_gradients, strict=True))
                slope = self._export(next_slopes[i]) - sum_terms(
                    self._export(_get_entry(next_curvatures, i, j))
                    * (0.5 * (other + linear_values[j]) - self._export(other))
                    for j, other in enumerate(values)
                )
                log_weight += slope * (value - linear_values[i])
        return Proposal(noises, log_weight)

    # The forward passes.

    def _follow_policy(self, step_size: IrValue) -> list[IrValue]:
        """Return the deviation of each variable from the path, starting from the carried slots."""
        carried_state = (self._read(CARRY_TABLE, slot) for slot in self.stage.source_slots)
        deviations = [new - old for new, old in zip(carried_state, self._path_state, strict=True)]
        for policy in self._policies:
            deviations.append(mul(step_size, policy.step) + _dot(dict(enumerate(policy.gains)), deviations))
        return deviations

    def _build_rollout(self, stores: Stores) -> Stores:
        """Return `stores` with the next state and the log density, on the path after a step."""
        stage = self.stage
        deviations = self._follow_policy(self._step_size)[len(stage.source_slots) :]
        noises = [
            select(self._step_size > 0.0, noise + deviation, noise)
            for noise, deviation in zip(self._path_noises, deviations, strict=True)
        ]
        log_density = sum_terms([*stage.terms, *(-0.5 * noise * noise for noise in stage.noises)])
        stores = stores | {(CARRY_TABLE, slot): value for slot, value in stage.next_values.items()}
        return self._bind_stores(
            stores | self._accumulate(Total.LOG_DENSITY, log_density), CARRY_TABLE, noises
        )

    def build_trial(self) -> Stores:
        """Return the pass that computes the log density of the path after a step."""
        return self._build_rollout({})

    def build_update(self) -> Stores:
        """Return the pass that takes a step, and expands the factors for the search on the new path."""
        stage = self.stage
        expansions = (*factor.expand_for_search() for factor in stage.factors)
        state = (self._read(CARRY_TABLE, slot) for slot in range(len(stage.source_kinds)))
        return self._build_rollout(
            _index_fields(STATE_TABLE, state)
            | _index_fields(NOISE_TABLE, stage.noises)
            | _index_fields(FACTOR_TABLE, expansions)
        )

    def build_start(self) -> Stores:
        """Return the pass that trusts the heavy-tailed residuals in a range of rows, and no others."""
        is_trusted = and_(
            self._row >= self._read(CONTROL_TABLE, Control.FIRST_TRUSTED_ROW),
            self._row <= self._read(CONTROL_TABLE, Control.LAST_TRUSTED_ROW),
        )
        expansions = [
            Expansion(0.0, 0.0, 0.0, select(is_trusted, factor.expand_at_peak().curvature, 0.0))
            if factor.has_heavy_tails
            else stored
            for factor, stored in zip(self.stage.factors, self._expansions, strict=True)
        ]
        is_changed = self._row >= self._read(CONTROL_TABLE, Control.FIRST_CHANGED_ROW)
        return self._bind_stores(
            self._store_expansions(expansions, is_changed), STATE_TABLE, self._path_noises
        )

    def _propagate_moments(self) -> tuple[list[IrValue], SymmetricMatrix, Stores]:
        """Return the variables' mean deviations and covariance, and the stores of the next state's."""
        stage = self.stage
        deviations = self._follow_policy(1.0)
        covariance: SymmetricMatrix = {
            pair: self._read(CARRY_TABLE, field)
            for field, pair in enumerate(_list_pairs(len(stage.source_slots)), len(stage.source_kinds))
        }
        for index, policy in enumerate(self._policies, len(stage.source_slots)):
            gains = dict(enumerate(policy.gains))
            column = [_dot(gains, [_get_entry(covariance, i, j) for j in gains]) for i in gains]
            covariance |= {(i, index): entry for i, entry in enumerate(column)}
            covariance[index, index] = policy.sd * policy.sd + _dot(gains, column)
        stores: Stores = {(CARRY_TABLE, slot): value for slot, value in stage.next_values.items()}
        for slot, gradient in zip(stage.target_slots, stage.transition_gradients, strict=True):
            stores[CARRY_TABLE, slot] += _dot(gradient, deviations)
        next_covariance = _transform_matrix(covariance, len(deviations), stage.transition_gradients)
        stores |= _index_fields(CARRY_TABLE, next_covariance.values(), len(stage.target_kinds))
        return deviations, covariance, stores

    def build_refinement(self) -> Stores:
        """Return one parallel sweep of expectation propagation, damped by the step size."""
        stage = self.stage
        deviations, covariance, stores = self._propagate_moments()
        expansions = list(self._expansions)
        change: IrValue = 0.0
        for index, (factor, gradient) in enumerate(
            zip(stage.factors, stage.predictor_gradients, strict=True)
        ):
            if factor.is_refined:
                old = expansions[index].move_to(factor.predictor + _dot(gradient, deviations))
                variance = _compute_variance(covariance, gradient)
                expansions[index], size = quadrature.match_moments(factor, old, variance, self._step_size)
                change += size
        stores |= self._store_expansions(expansions) | self._accumulate(Total.CHANGE, change)
        return self._bind_stores(stores, STATE_TABLE, self._path_noises)

    def build_summary(self) -> Stores:
        """Return the pass that stores the surrogate's moments of each state, and of the smooth yields."""
        stage = self.stage
        deviations, covariance, stores = self._propagate_moments()

        def compute_moments(value: IrValue) -> tuple[IrValue, IrValue]:
            gradient = stage.compute_gradient(value)
            return value + _dot(gradient, deviations), _compute_variance(covariance, gradient)

        # The weight that reweighted least squares gives a residual, relative to one of zero.
        weights = [
            div(factor.expand_for_search().curvature, factor.expand_at_peak().curvature)
            for factor in stage.factors
            if factor.has_heavy_tails
        ]
        least_weight: IrValue = 1.0
        for weight in weights:
            least_weight = minimum(weight, least_weight)  # a missing reading has the weight NaN
        stores |= _index_fields(
            MARGINAL_TABLE, [least_weight, *(*compute_moments(value) for value in stage.next_latent_values)]
        )
        stores |= _index_fields(YIELD_TABLE, quadrature.compute_yield_moments(stage, compute_moments) or ())
        return self._bind_stores(stores, STATE_TABLE, self._path_noises)

    def draw_noises(self, replacements: Mapping[IrNode, IrValue]) -> dict[IrNode, IrValue]:
        """Return `replacements` of the proposal's inputs, extended with a draw of each noise."""
        draws = dict(replacements)
        for noise, draw in zip(self.stage.noises, self.proposal.noises, strict=True):
            [draws[noise]] = replace_nodes([draw], draws)
        return draws

    def build_sampler(self) -> Stores:
        """Return the pass that draws a path from the surrogate, and weights it."""
        stage = self.stage
        last_row, row_count = (
            self._read(CONTROL_TABLE, field) for field in (Control.LAST_ROW, Control.WEIGHTED_ROW_COUNT)
        )
        is_recent = self._row > last_row - row_count
        log_weight = maximum(self.proposal.log_weight, -INF)
        state = [self._read(DRAW_TABLE, 1 + slot) for slot in range(len(stage.source_kinds))]
        stores: Stores = {(DRAW_TABLE, 1 + slot): value for slot, value in stage.next_values.items()}
        stores[DRAW_TABLE, 0] = self._read(DRAW_TABLE, 0) + select(
            and_(self._is_active, is_recent), log_weight, 0.0
        )
        if stage.yields:
            stores |= _index_fields(DRAW_TABLE, [*state, *stage.noises], 1 + len(stage.target_kinds))
        return _replace_in_stores(stores, self.draw_noises(stage.map_slots(state)))
