"""Measure each PSDD learner's test log-likelihood and CPU time on one thread, as in Geh and Mauá's table.

python -m benchmarks.psdd_learning DIRECTORY [NAME...]
"""

import argparse
import itertools
import math
import resource
import time
from pathlib import Path

import numpy as np

from benchmarks.markdown import print_header, print_row
from benchmarks.psdd_data import DATA_SETS, build_constraint, find_data_file, read_bits
from benchmarks.psdd_learnspn import learn_spn
from planppl import psdd

WEIGHTING_METHODS = ("likelihood", "uniform", "em", "stacking", "bmc")
LEARNERS = (*WEIGHTING_METHODS, "strudel", "mixstrudel", "learnspn", "bdd", "default")
MIXSTRUDEL_CIRCUIT_COUNT = 10

# The options of SamplePSDD for each data set. The wide ones have smaller ensembles.
SAMPLING_OPTIONS = frozendict(
    dublin_top5={"circuits": 100, "primes": 32},
    dublin_ranking={"circuits": 10, "primes": 4, "reuse": True},
    led={"circuits": 100, "primes": 32},
    dota={"circuits": 10, "primes": 4, "reuse": True},
    nltcs={"circuits": 30, "primes": 8},
    plants={"circuits": 10, "primes": 4, "reuse": True},
    dna={"circuits": 10, "primes": 4, "reuse": True},
)
RANKED_ITEM_COUNT = 7  # few enough to enumerate every ranking
RANKING_SAMPLE_COUNT = 4_000


def get_learner_options(learner: str, name: str) -> dict[str, object]:
    """Return the keywords of `psdd.learn` for the table column `learner` on the data set `name`."""
    match learner:
        case "default":
            return {}
        case "bdd" | "strudel":
            return {"method": learner}
        case "mixstrudel":
            return {"method": "strudel", "circuits": MIXSTRUDEL_CIRCUIT_COUNT}
        case _:
            return {"method": "sample", "weights": learner, **SAMPLING_OPTIONS[name]}


def print_data_set_rows(
    name: str,
    train_path: Path,
    test_path: Path,
    percentages: list[int],
    learners: list[str],
    missing_fraction: float,
) -> None:
    """Print a table row for each of `percentages` of the training rows of the data set `name`."""
    all_train_rows, test_rows = read_bits(train_path), read_bits(test_path)
    constraint = build_constraint(DATA_SETS[name].constraint_name, test_rows.shape[1])
    for percentage in percentages:
        train_rows = all_train_rows[: len(all_train_rows) * percentage // 100]
        if missing_fraction:
            is_missing = np.random.default_rng(0).random(train_rows.shape) < missing_fraction
            train_rows = np.where(is_missing, np.nan, train_rows)
        cells = []
        for learner in learners:
            start_time = time.process_time()
            if learner == "learnspn":
                model = learn_spn(train_rows)
            else:
                model = psdd.learn(train_rows, constraint, threads=1, **get_learner_options(learner, name))
            seconds = time.process_time() - start_time
            cells.append(f"{model.log_likelihood(test_rows).mean():.3f} ({seconds:.1f})")
        print_row(name, f"{len(train_rows):,}", *cells)


def measure_plackett_luce_fit(max_log_worth: float) -> float:
    """Return the fraction of the log-likelihood gap from uniform to truth that the default learner closes.

    The truth is a Plackett-Luce distribution whose log-worths are evenly spaced from 0 to `max_log_worth`.
    """
    rng = np.random.default_rng(0)
    rankings = np.array(list(itertools.permutations(range(RANKED_ITEM_COUNT))))
    worths = rng.permutation(np.exp(np.linspace(0, max_log_worth, RANKED_ITEM_COUNT)))[rankings]
    remaining_worths = worths[:, ::-1].cumsum(axis=1)[:, ::-1]
    probabilities = (worths / remaining_worths).prod(axis=1)
    matrices = np.eye(RANKED_ITEM_COUNT, dtype=int)[rankings].transpose(0, 2, 1).reshape(len(rankings), -1)
    train_rows = matrices[rng.choice(len(rankings), RANKING_SAMPLE_COUNT, p=probabilities)]
    model = psdd.learn(train_rows, build_constraint("is_permutation", RANKED_ITEM_COUNT**2))
    uniform_score = -math.log(len(rankings))
    learned_score = probabilities @ model.log_likelihood(matrices)
    true_score = probabilities @ np.log(probabilities)
    return (learned_score - uniform_score) / (true_score - uniform_score)


def main() -> None:
    sources = "".join(f"\n  {name}: {data_set.source}" for name, data_set in DATA_SETS.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"Sources of the data, whose format benchmarks/README.md gives:{sources}",
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("directory", type=Path, help="has NAME.train.csv and NAME.test.csv, or .csv.gz")
    parser.add_argument("names", nargs="*", choices=DATA_SETS, metavar="NAME", help="default: all")
    parser.add_argument("--percents", type=int, nargs="+", default=[1, 10, 100], help="of the training rows")
    parser.add_argument("--learners", nargs="+", choices=LEARNERS, default=LEARNERS, help="default: all")
    parser.add_argument("--missing", type=float, default=0, help="the fraction of training bits to erase")
    parser.add_argument("--rankings", action="store_true", help="also learn Plackett-Luce distributions")
    options = parser.parse_args()
    if options.missing and "learnspn" in options.learners:
        parser.error("`learnspn` needs complete rows: select other --learners with --missing")
    try:
        paths = {
            name: [find_data_file(options.directory, name, split) for split in ("train", "test")]
            for name in options.names or DATA_SETS
        }
    except FileNotFoundError as error:
        parser.error(str(error))

    print_header("Data", "Rows", *options.learners)
    for name, (train_path, test_path) in paths.items():
        print_data_set_rows(name, train_path, test_path, options.percents, options.learners, options.missing)
    print(f"\npeak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024} MiB")
    for max_log_worth in (1, 2, 4) if options.rankings else ():
        fraction = measure_plackett_luce_fit(max_log_worth)
        print(f"Plackett-Luce, log-worths from 0 to {max_log_worth}: {fraction:.1%} of the gap")


if __name__ == "__main__":
    main()
