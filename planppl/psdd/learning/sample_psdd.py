"""SamplePSDD (Geh and Mauá, UAI 2021): random circuit structures from partial partitions of a constraint.

A partial partition applies Shannon expansion to a formula on only some of the variables of the left subtree,
and forgets (existentially quantifies) the remaining ones. That bounds the number of primes and relaxes the
formula, so the circuit's support is a superset of the constraint's models.
"""

import math
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from random import Random
from typing import NamedTuple

from oxidd.bdd import BDDFunction
from oxidd.util import DDMemoryError
lazy from joblib import Parallel, delayed

from planppl.diagnostics import Error, make_error
from planppl.psdd.circuits.bdd import BddManager
from planppl.psdd.circuits.circuit import Circuit, CircuitBuilder, encode_literal
from planppl.psdd.circuits.vtree import Vtree
from planppl.psdd.constraints.compilation import CompiledConstraint
from planppl.psdd.learning.options import LearningOptions
from planppl.psdd.trampoline import run_trampolined

type BuildTask = tuple[BDDFunction, int, bool]  # a formula, a vtree node, and whether it must stay exact

DEFAULT_PRIME_COUNT = 16  # per partition; trades circuit size against fidelity to the constraint

# Soft limits, in elements.
NODE_REUSE_THRESHOLD = 30_000  # a larger circuit shares nodes, as under `reuse`
# Without the option `primes`, a circuit above its budget is sampled again with half as many primes.
ENSEMBLE_ELEMENT_BUDGET = 2_000_000  # divided equally among the circuits
MAX_CIRCUIT_ELEMENT_BUDGET = 200_000

# Hard limits per circuit, because an exact partition can be exponentially large.
MAX_SAMPLED_ELEMENTS = 1_000_000
MAX_PRIMES_PER_NODE = 20_000
MAX_COFACTOR_STEPS = 3_000_000

MIN_MULTIPROCESS_ELEMENTS = 60_000  # sampled serially first, so that a small job starts no processes


class _SampledStructure(NamedTuple):
    """An unnormalized circuit, and the settings that it was sampled with."""

    circuit: Circuit
    prime_count: int
    has_reused_nodes: bool


class _BudgetExceededError(Exception):
    """Aborts the sampling of a circuit that is above its element budget."""


class EnsembleSampler:
    """A sampler of `circuit_count` circuits at a time, whose supports contain `constraint`."""

    def __init__(
        self, constraint: CompiledConstraint, options: LearningOptions, circuit_count: int, rng: Random
    ) -> None:
        self.constraint = constraint
        self.options = options
        self.circuit_count = circuit_count
        self.rng = rng
        self.min_prime_count = options.primes or DEFAULT_PRIME_COUNT
        self.has_reused_nodes = False

    def get_settings(self) -> dict[str, object]:
        """Return the fewest primes of any circuit so far, and whether any shares nodes as under `reuse`."""
        return {"primes": self.min_prime_count, "reuse": self.has_reused_nodes}

    def sample_structures(self) -> Iterator[Circuit]:
        """Yield the unnormalized circuits of a new ensemble."""
        for structure in self._sample_in_workers():
            self.min_prime_count = min(self.min_prime_count, structure.prime_count)
            self.has_reused_nodes |= structure.has_reused_nodes
            yield structure.circuit

    def _sample_in_workers(self) -> Iterator[_SampledStructure]:
        """Yield the structures of a new ensemble.

        Sampling holds the global interpreter lock, so a long job moves to processes. Each circuit has its own
        seed, so the result does not depend on that.
        """
        constraint, options = self.constraint, self.options
        element_budget = min(ENSEMBLE_ELEMENT_BUDGET // self.circuit_count, MAX_CIRCUIT_ELEMENT_BUDGET)
        seeds = deque(self.rng.getrandbits(64) for _ in range(self.circuit_count))
        element_count = 0
        while seeds and (element_count < MIN_MULTIPROCESS_ELEMENTS or options.worker_count == 1):
            structure = _sample_structure(constraint, options, element_budget, seeds.popleft())
            element_count += structure.circuit.element_count
            yield structure
        if seeds:
            variable_order = constraint.manager.variable_order
            uniform_circuit = constraint.manager.build_uniform_circuit(constraint.root)
            run_in_processes = Parallel(options.worker_count, return_as="generator", max_nbytes=None)
            yield from run_in_processes(
                delayed(_sample_structure_in_process)(
                    variable_order, uniform_circuit, options, element_budget, seed
                )
                for seed in seeds
            )


def _sample_structure_in_process(
    variable_order: Sequence[int],
    uniform_circuit: Circuit,
    options: LearningOptions,
    element_budget: int,
    seed: int,
) -> _SampledStructure:
    """Run `_sample_structure` on the support of `uniform_circuit`, because a BDD cannot be pickled."""
    manager = BddManager(variable_order)
    constraint = CompiledConstraint(manager, manager.compute_support(uniform_circuit))
    return _sample_structure(constraint, options, element_budget, seed)


def _sample_structure(
    constraint: CompiledConstraint, options: LearningOptions, element_budget: int, seed: int
) -> _SampledStructure:
    """Return one structure. `element_budget` applies only if the number of primes is the learner's choice."""
    prime_count = options.primes or DEFAULT_PRIME_COUNT
    while True:
        has_budget = options.primes is None and prime_count > 1 and not options.exact
        max_elements = element_budget if has_budget else MAX_SAMPLED_ELEMENTS
        sampler = _StructureSampler(constraint, options, prime_count, max_elements, Random(seed))
        root_task = (constraint.root, sampler.vtree.root, bool(options.exact))
        try:
            root = run_trampolined(sampler.build_node, root_task, sampler.should_reuse_nodes)
            return _SampledStructure(
                sampler.builder.build_circuit(root), prime_count, sampler.should_reuse_nodes()
            )
        except DDMemoryError:
            raise _make_limit_error(f"{constraint.manager.node_capacity:,} BDD nodes") from None
        except _BudgetExceededError:
            if not has_budget:
                raise _make_limit_error(f"{max_elements:,} elements with {prime_count} primes") from None
            prime_count //= 2


def _make_limit_error(limit: str) -> Error:
    advice = "reduce `primes`, omit `exact`, or use the default method"
    return make_error("too-large", f"a sampled circuit exceeds the limit of {limit}: {advice}")


class _StructureSampler:
    """The state of sampling one circuit on a random vtree. `build_node` runs under `run_trampolined`."""

    def __init__(
        self,
        constraint: CompiledConstraint,
        options: LearningOptions,
        prime_count: int,
        max_elements: int,
        rng: Random,
    ) -> None:
        self.manager = constraint.manager
        self.options = options
        self.prime_count = prime_count
        self.max_elements = max_elements
        self.rng = rng
        self.should_split_free = constraint.root.valid() if options.split_free is None else options.split_free
        self.vtree = Vtree.generate_random(len(self.manager.variable_order), rng, options.lean)
        self.builder = CircuitBuilder(self.vtree.variable_count)
        self.scope_cubes: dict[int, BDDFunction] = {}  # the conjunction of each vtree node's variables
        self.step_count = 0

    def should_reuse_nodes(self) -> bool:
        """Return whether a repeated task returns its earlier node instead of sampling another."""
        return bool(self.options.reuse) or self.builder.element_count > NODE_REUSE_THRESHOLD

    def build_node(self, task: BuildTask) -> Generator[BuildTask, int, int]:
        """Return a circuit node for `task`, yielding the task of each child to receive its node."""
        formula, vtree_node, is_exact = task
        if vtree_node < self.vtree.variable_count:
            return self.build_leaf(formula, vtree_node)
        if self.builder.element_count > self.max_elements:
            raise _BudgetExceededError
        self.manager.collect_garbage()
        left, right = self.vtree.get_children(vtree_node)
        if formula.valid() and not self.should_split_free:
            primes_by_sub = {formula: [formula]}
        else:
            primes_by_sub = self.sample_partition(formula, left, is_exact)
        elements = []
        for sub, primes in primes_by_sub.items():
            # Compression replaces a random subset of the primes by their disjunction. Merging makes a random
            # subset share one sub node, and so its parameters.
            compressed_primes, uncompressed_primes = self.split_primes_randomly(primes)
            disjunction = self.manager.build_disjunction(compressed_primes)
            merged_primes, unmerged_primes = self.split_primes_randomly([disjunction, *uncompressed_primes])
            for prime_group in [merged_primes, *([prime] for prime in unmerged_primes)]:
                sub_node = yield sub, right, is_exact
                for prime in prime_group:
                    prime_node = yield prime, left, True  # relaxed primes could overlap
                    elements.append((prime_node, sub_node, 0.0))
        return self.builder.add_decision(elements)

    def build_leaf(self, formula: BDDFunction, variable: int) -> int:
        """Return a literal if `formula` allows only one value of `variable`, and else a Bernoulli node."""
        cofactors = self.compute_cofactors(formula, variable)
        values = [value for value, cofactor in enumerate(cofactors) if cofactor.satisfiable()]
        if len(values) == 1:
            return encode_literal(variable, values[0])
        return self.builder.add_bernoulli(variable)

    def sample_partition(
        self, formula: BDDFunction, left: int, is_exact: bool
    ) -> dict[BDDFunction, list[BDDFunction]]:
        """Return disjoint primes of `formula` over the scope of the vtree node `left`, grouped by their sub.

        The expansion is breadth-first, in a random order of the variables that `formula` depends on, or of
        all variables if it is true. Unless `is_exact`, it stops after `prime_count` - 1 splits. A split
        counts even if one of its cofactors is unsatisfiable.
        """
        is_free = formula.valid()
        scope = self.vtree.scopes[left]
        variables = self.rng.sample(scope, len(scope))  # the loop skips those that `formula` does not mention
        max_splits = math.inf if is_exact and not is_free else self.prime_count - 1
        split_count = finished_count = 0
        primes_by_sub: dict[BDDFunction, list[BDDFunction]] = {}
        queue = deque([(formula, self.manager.true, 0)])
        while queue:
            sub, prime, depth = queue.popleft()
            if depth == len(variables) or split_count >= max_splits:
                if not is_free and depth < len(variables) and not self.options.defer:
                    sub = self.forget_variables(sub, left)
                primes_by_sub.setdefault(sub, []).append(prime)
                finished_count += 1
                continue
            cofactors = self.compute_cofactors(sub, variables[depth])
            if not is_free and cofactors[0] == cofactors[1]:
                queue.append((sub, prime, depth + 1))
                continue
            split_count += 1
            for value, cofactor in enumerate(cofactors):
                if cofactor.satisfiable():
                    literal = self.manager.literal_bdds[encode_literal(variables[depth], value)]
                    queue.append((cofactor, prime & literal, depth + 1))
            if finished_count + len(queue) > MAX_PRIMES_PER_NODE:
                raise _make_limit_error(f"{MAX_PRIMES_PER_NODE:,} primes in a node")
        return primes_by_sub

    def split_primes_randomly(self, primes: list[BDDFunction]) -> tuple[list[BDDFunction], list[BDDFunction]]:
        """Shuffle the n `primes`, and return the first max(1, Binomial(n, ½)) of them and the remainder."""
        subset_size = max(1, self.rng.getrandbits(len(primes)).bit_count())
        self.rng.shuffle(primes)
        return primes[:subset_size], primes[subset_size:]

    def compute_cofactors(self, formula: BDDFunction, variable: int) -> list[BDDFunction]:
        """Return `formula` with `variable` set to 0 and to 1."""
        self.step_count += 1
        if self.step_count > MAX_COFACTOR_STEPS:
            raise _make_limit_error(f"{MAX_COFACTOR_STEPS:,} steps")
        return [
            self.manager.restrict_to_literal(formula, encode_literal(variable, value)) for value in (0, 1)
        ]

    def forget_variables(self, formula: BDDFunction, vtree_node: int) -> BDDFunction:
        """Return `formula` with the variables under `vtree_node` existentially quantified."""
        if vtree_node not in self.scope_cubes:
            self.scope_cubes[vtree_node] = self.manager.build_conjunction(
                self.manager.variable_bdds[variable] for variable in self.vtree.scopes[vtree_node]
            )
        return formula.exists(self.scope_cubes[vtree_node])
