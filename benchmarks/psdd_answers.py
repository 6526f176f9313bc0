"""Compare planppl's queries on circuit files from other tools with independently computed answers.

python -m benchmarks.psdd_answers DIRECTORY
"""

import argparse
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

import planppl
from benchmarks.psdd_data import CIRCUIT_SOURCE, DENSITY_ESTIMATION_SOURCE
from planppl import psdd

DIRECTORY_HELP = f"""a directory with expected.json, and with the circuits and the data that it names.
benchmarks/README.md gives the layout. The circuits are from {CIRCUIT_SOURCE}
and https://github.com/art-ai/pypsdd, and the data from {DENSITY_ESTIMATION_SOURCE}"""
FILE_METADATA_KEYS = ("vtree", "nodes", "elements", "clauses")  # these describe a file and are not queries
NOISY_OBSERVATIONS = "for bit, y in zip(s, readings):\n        observe(Bernoulli(0.9 if bit else 0.1), y)"


def condition_in_program(
    path: Path, statement: str, readings: Sequence[int] = ()
) -> tuple[float, list[float]]:
    """Return the log evidence and the marginals of `s`, whose prior is in `path`, after `statement`."""
    body = [f"s:symbolic = sample(load_psdd({str(path)!r}))", statement, "return s"]
    source = "\n    ".join(["def model(readings):", *body])
    report = planppl.loads(source).run(list(readings), particles=1).to_dict()
    assert report["exact"]
    return report["log_evidence"], [bit["mean"] for bit in report["result"]]


def compute_answers(directory: Path, name: str, expected: Mapping) -> dict[str, object]:
    """Return planppl's answers for the circuit file `name`, under the keys that `expected` has."""
    path = directory / "circuits" / name
    model = psdd.load(path)
    answers = {"variables": model.variables, "model_count": model.model_count()}
    answers["marginals"] = answers["uniform_marginals"] = model.marginals()
    if "mpe" not in expected:  # a constraint file, which has no parameters
        return answers

    answers["entropy"] = model.entropy().value
    mpe = model.mpe()
    answers["mpe"] = {"state": mpe.state, "probability": mpe.probability}
    given = {1: 1, 3: 0}
    answers["given_x1_true_x3_false"] = {
        "probability": model.probability(given),
        "marginals": model.marginals(given),
    }
    log_probability, marginals = condition_in_program(path, "assume(sum(s) == 2)")
    answers["given_exactly_two_true"] = {"probability": np.exp(log_probability), "marginals": marginals}
    readings = expected["given_noisy_bits"]["readings"]
    log_evidence, marginals = condition_in_program(path, NOISY_OBSERVATIONS, readings)
    answers["given_noisy_bits"] = {"readings": readings, "log_evidence": log_evidence, "marginals": marginals}
    answers["mean_log_likelihood"] = {
        data_name: model.log_likelihood(directory / data_name).mean()
        for data_name in expected.get("mean_log_likelihood", ())
    }
    for key in expected:
        if key.startswith("against_"):
            other_model = psdd.load(path.with_name(key.removeprefix("against_")))
            _, log_mass = model.multiply(other_model)
            answers[key] = {"kl": model.kl(other_model), "log_sum_of_products": log_mass}
    return answers


def compute_absolute_errors(expected: object, actual: object) -> list[float]:
    """Return the absolute difference between each number in `expected` and its counterpart in `actual`."""
    if isinstance(expected, dict):
        return [*compute_absolute_errors(expected[key], actual[key]) for key in expected]
    return np.abs(np.subtract(expected, actual)).ravel().tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path, help=DIRECTORY_HELP)
    directory = parser.parse_args().directory.resolve()
    if not (expected_path := directory / "expected.json").is_file():
        parser.error(f"{expected_path} does not exist; expected {DIRECTORY_HELP}")
    for name, entry in json.loads(expected_path.read_text()).items():
        if not (circuit_path := directory / "circuits" / name).is_file():
            parser.error(f"{circuit_path} does not exist; expected {DIRECTORY_HELP}")
        expected = {key: value for key, value in entry.items() if key not in FILE_METADATA_KEYS}
        errors = compute_absolute_errors(expected, compute_answers(directory, name, expected))
        print(f"{name}: {len(errors)} numbers, largest error {max(errors):.1e}")


if __name__ == "__main__":
    main()
