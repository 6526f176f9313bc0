"""Structure and parameter learning, by each method."""

import itertools
import math

import numpy as np
import pytest
from pytest import approx
from scipy.sparse.csgraph import minimum_spanning_tree

from planppl.diagnostics import Error
from planppl.psdd import learn
from planppl.psdd.learning import ensembles, learner, sample_psdd, training_set
from planppl.psdd.learning.options import WEIGHTING_METHODS
from tests.psdd.brute_force import (
    build_formula,
    encode_states,
    enumerate_states,
    generate_problem,
    is_permutation_matrix,
    make_cardinality_predicate,
    make_cnf_predicate,
    sample_rows,
    tabulate_circuit,
    tabulate_psdd,
)

EXACT_OPTIONS = [
    {},
    {"method": "bdd"},
    {"method": "mixture", "circuits": 3},
    {"method": "chow-liu"},
    {"method": "chow-liu", "circuits": 2},
    {"method": "strudel"},
    {"method": "strudel", "circuits": 3, "splits": 20},
    {"method": "strudel", "circuits": 2, "weights": "em"},
    {"method": "sample", "circuits": 2, "primes": 2, "exact": True},
    {"method": "sample", "circuits": 2, "exact": True, "defer": True, "reuse": True, "lean": 0.8},
    *({"weights": weights, "circuits": 3} for weights in WEIGHTING_METHODS),
]
RELAXED_OPTIONS = [{}, {"defer": True}, {"reuse": True}, {"split_free": True}, {"lean": 1.0}, {"lean": 0.0}]


@pytest.mark.parametrize("options", EXACT_OPTIONS, ids=str)
@pytest.mark.parametrize(("variable_count", "row_count"), [(1, 5), (4, 1), (7, 80)])
def test_exact_learner_support_equals_constraint(options, variable_count, row_count):
    rows, formula, support = generate_problem(variable_count, len(str(options)), row_count)
    assert ((tabulate_psdd(learn(rows, formula, **options)) > 0) == support).all()


@pytest.mark.parametrize("options", [{"method": "bdd"}, {"method": "chow-liu"}, {"circuits": 2}], ids=str)
def test_support_and_likelihoods_are_correct_for_16_variables(options):
    states = enumerate_states(16)
    support = states.sum(axis=1) == 2
    psdd = learn(
        sample_rows(16, support, 100, 1), build_formula(16, make_cardinality_predicate(2)), **options
    )
    table = tabulate_psdd(psdd)
    assert ((table > 0) == support).all()
    assert np.allclose(np.exp(psdd.log_likelihood(states)), table, atol=0)


@pytest.mark.parametrize("options", RELAXED_OPTIONS, ids=str)
@pytest.mark.parametrize("seed", range(4))
def test_sampled_circuit_support_contains_constraint(options, seed):
    rows, formula, support = generate_problem(6 + seed, seed)
    psdd = learn(rows, formula, method="sample", circuits=3, primes=1 + 2 * seed, seed=seed, **options)
    assert all(tabulate_circuit(circuit)[support].all() for circuit in psdd.circuits)


def test_prime_count_controls_relaxation():
    rows, formula, support = generate_problem(8, 3)
    relaxed, exact = (learn(rows, formula, method="sample", circuits=1, primes=primes) for primes in (1, 256))
    assert relaxed.model_count() > exact.model_count() == support.sum()


def test_element_budget_lowers_only_default_prime_count_and_reports_it(monkeypatch):
    rows = np.random.default_rng(0).integers(0, 2, (20, 14))
    expected = learn(rows, method="sample", circuits=1, primes=16)
    monkeypatch.setattr(sample_psdd, "ENSEMBLE_ELEMENT_BUDGET", 300)
    assert learn(rows, method="sample", circuits=1, primes=16).elements == expected.elements > 300
    assert expected.learned["primes"] == 16
    psdd = learn(rows, method="sample", circuits=1)
    assert psdd.learned["primes"] < 16
    assert psdd.elements == learn(rows, method="sample", circuits=1, primes=psdd.learned["primes"]).elements
    monkeypatch.setattr(sample_psdd, "MAX_SAMPLED_ELEMENTS", 300)
    with pytest.raises(Error, match="300 elements with 16 primes"):
        learn(rows, method="sample", circuits=1, primes=16)


def test_forced_splits_count_toward_primes():
    """The first split on a left variable is forced, and uses up the one split that two primes allow."""
    formula = build_formula(6, make_cnf_predicate([[variable] for variable in range(1, 7)]))
    psdd = learn([[1] * 6], formula, method="sample", circuits=1, primes=2, lean=0.0)
    assert psdd.model_count() == 2**4  # of the five left variables, the prime fixes one


def test_partitions_ignore_variables_that_the_constraint_does_not_mention():
    formula = build_formula(8, make_cnf_predicate([[1]]))
    psdd = learn([[1] * 8], formula, method="sample", circuits=8, weights="uniform")
    assert {circuit.element_count for circuit in psdd.circuits} == {7 + 2 * 7}  # products and Bernoullis


def test_model_combination_selects_best_of_new_circuits(monkeypatch):
    rows, scores = sample_rows(6, np.ones(64), 500, 0), []

    class RecordingFit(ensembles.CrossValidatedFit):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            scores.append(np.log(tabulate_circuit(self.circuit)[encode_states(rows)]).sum())

    monkeypatch.setattr(ensembles, "CrossValidatedFit", RecordingFit)
    psdd = learn(rows, method="sample", circuits=1, primes=2, weights="bmc")
    assert len(set(scores)) == ensembles.BMC_ITERATION_COUNT * ensembles.BMC_CANDIDATE_COUNT
    assert psdd.log_likelihood(rows).sum() == approx(max(scores))


def test_multiprocess_sampling_matches_serial_sampling(monkeypatch):
    monkeypatch.setattr(sample_psdd, "MIN_MULTIPROCESS_ELEMENTS", 1)
    rows, formula, _ = generate_problem(7, 2)
    serial, parallel = (
        learn(rows, formula, method="sample", circuits=4, primes=4, threads=threads) for threads in (1, 2)
    )
    assert (tabulate_psdd(serial) == tabulate_psdd(parallel)).all()


def test_exact_sampling_above_prime_limit_raises(monkeypatch):
    monkeypatch.setattr(sample_psdd, "MAX_PRIMES_PER_NODE", 100)
    with pytest.raises(Error, match="100 primes in a node"):
        learn(np.eye(8).reshape(1, -1), build_formula(64, is_permutation_matrix), method="sample", exact=True)


def test_parameters_are_smoothed_toward_uniform():
    """Under a one-hot constraint on 3 bits, the root splits the models 1:2, and the next node 1:1."""
    rows = [[1, 0, 0]] * 5 + [[0, 1, 0]] * 2
    psdd = learn(rows, build_formula(3, make_cardinality_predicate(1)), method="bdd", smoothing=3)
    assert psdd.marginals() == approx([6 / 10, 4 / 10 * 3.5 / 5, 4 / 10 * 1.5 / 5])


@pytest.mark.parametrize("seed", range(4))
def test_chow_liu_tree_has_maximum_likelihood(seed):
    rows = sample_rows(6, np.ones(64), 400, seed)

    def compute_entropy(*columns):
        p = np.unique(rows[:, columns], axis=0, return_counts=True)[1] / len(rows)
        return -p @ np.log(p)

    costs = np.zeros((6, 6))
    for i, j in itertools.combinations(range(6), 2):
        costs[i, j] = compute_entropy(i, j) - compute_entropy(i) - compute_entropy(j)
    expected = -minimum_spanning_tree(costs).sum() - sum(map(compute_entropy, range(6)))
    assert learn(rows, method="chow-liu", smoothing=1e-9).log_likelihood(rows).mean() == approx(expected)


def test_weighting_methods_return_expected_weights():
    """Two circuits each explain one row, so the optimal weights are the frequencies of those rows."""
    log_likelihoods, row_counts = np.log([[0.9, 1e-12], [1e-12, 0.9], [1e-3, 1e-3]]), np.array([300.0, 100.0])
    weights = {
        method: ensembles.compute_ensemble_weights(method, log_likelihoods, row_counts)
        for method in ("uniform", "likelihood", "em")
    }
    assert weights["uniform"] == approx([1 / 3] * 3)
    assert weights["likelihood"] == approx([0, 0, 1], abs=1e-9)  # -2,763 against -2,795 and -8,300
    assert weights["em"] == approx([0.75, 0.25, 0], abs=1e-6)


def test_default_method_recovers_latent_classes(monkeypatch):
    monkeypatch.setattr(learner, "MIXTURE_SIZES", (1, 2, 4))
    rng, states = np.random.default_rng(0), enumerate_states(12)
    bit_probabilities = rng.choice([0.2, 0.8], (3, 1, 12))
    true_table = np.where(states, bit_probabilities, 1 - bit_probabilities).prod(axis=2).mean(axis=0)
    rows = states[rng.choice(len(true_table), 8_000, p=true_table)]

    def compute_kl_divergence(rows):
        return true_table @ (np.log(true_table) - learn(rows).log_likelihood(states))

    assert compute_kl_divergence(rows) < 0.03
    monkeypatch.setattr(
        training_set, "MAX_SEARCH_CELLS", 12_000
    )  # the search uses 1,000 rows, and the refit all
    assert compute_kl_divergence(rows) < 0.6 * compute_kl_divergence(rows[:1_000])


def test_default_method_approximates_plackett_luce():
    item_weights, orders = np.exp(np.linspace(1.5, -1.5, 5)), np.array(list(itertools.permutations(range(5))))
    true_table = (item_weights[orders] / item_weights[orders][:, ::-1].cumsum(axis=1)[:, ::-1]).prod(axis=1)
    matrices = np.eye(5, dtype=int)[orders].transpose(0, 2, 1).reshape(-1, 25)
    rows = matrices[np.random.default_rng(0).choice(120, 3_000, p=true_table)]
    log_likelihoods = learn(rows, build_formula(25, is_permutation_matrix)).log_likelihood(matrices)
    assert np.exp(log_likelihoods).sum() == approx(1)
    gain_over_uniform = true_table @ log_likelihoods + math.log(120)
    max_gain = true_table @ np.log(true_table) + math.log(120)
    assert gain_over_uniform / max_gain > 0.96


def test_model_is_independent_of_thread_count():
    rows, formula, _ = generate_problem(7, 1)
    fractions = []
    serial, parallel = (
        learn(rows, formula, circuits=3, seed=5, threads=threads, progress=fractions.append)
        for threads in (1, 3)
    )
    assert (tabulate_psdd(serial) == tabulate_psdd(parallel)).all()
    assert fractions == 2 * sorted(fractions[: len(fractions) // 2]) and fractions[-1] == 1


def test_columns_are_matched_by_name():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"rain": [1, 1, 1, 0], "wind": [False, False, False, False]})
    psdd = learn(frame, method="bdd", smoothing=2)
    assert psdd.probability({"Rain": 1, 2: 0}) == approx(4 / 6 * 5 / 6)
    reordered = pandas.DataFrame({"id": [7], "wind": [np.nan], "rain": [0]})
    assert psdd.log_likelihood(reordered) == approx([math.log(2 / 6)])
    with pytest.raises(Error, match="no column `wind`"):
        psdd.log_likelihood(reordered[["rain", "id"]])


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([[1, 0], [1, 1], [0, 0]], {}, "row 2 violates the constraint, as do 1 more"),
        ([[1, 0], [0, 2]], {}, "row 2 has 2 in column 2"),
        (np.array([[1, 0], [257, 0]]), {}, "row 2 has 257 in column 1"),
        ([[1, 0], [0, "yes"]], {}, "row 2 has 'yes'"),
        ([[1, 0], [0, 1, 0]], {}, "row 2 has 3 cells"),
        ([[1, 0, 0]], {}, "the constraint has 2 variables"),
        ([], {}, "no rows"),
        (3, {}, "expected a path"),
        ([[1, 0]], {"method": "best"}, "`method` must be one of"),
        ([[1, 0]], {"primes": 4}, "only to the method `sample`"),
        ([[1, 0]], {"splits": 4}, "only to the method `strudel`"),
        ([[1, 0]], {"method": "strudel", "splits": -1}, "`splits` must be"),
        ([[1, 0]], {"circuits": 10**9}, "`circuits` must be"),
        ([[1, 0]], {"smoothing": math.nan}, "`smoothing` must be"),
        ([[1, 0]], {"circuit": 1}, "no option `circuit`"),
    ],
)
def test_invalid_rows_or_options_raise(rows, options, message):
    with pytest.raises(Error, match=message):
        learn(rows, build_formula(2, make_cardinality_predicate(1)), **options)
