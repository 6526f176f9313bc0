"""Compare the speed of per-row likelihoods with KLay on one core, and measure how it scales.

python -m benchmarks.psdd_speed nltcs.psdd nltcs.test.csv

The peer needs `pip install --group benchmarks-klay`.
"""

import argparse
import json
import math
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
lazy import klay
lazy import torch

from benchmarks.psdd_data import CIRCUIT_SOURCE, DENSITY_ESTIMATION_SOURCE, read_bits
from planppl import psdd

REPEAT_COUNT = 5
KLAY_BATCH_SIZES = (16, 64, 256, 1024)  # rows; the fastest is reported
SCALE_FACTOR = 10  # of the rows and of the circuits, in the two scaling measurements
CIRCUIT_HELP = f"a PSDD file, such as nltcs.psdd (beside nltcs.vtree) from {CIRCUIT_SOURCE}"
DATA_HELP = f"a CSV file of 0 and 1 with no header, such as NLTCS from {DENSITY_ESTIMATION_SOURCE}"


def time_call(function: Callable[..., object], *arguments: object) -> float:
    """Return the minimum seconds of `function` applied to `arguments`."""
    return min(timeit.repeat(partial(function, *arguments), number=1, repeat=REPEAT_COUNT))


def convert_to_document(model: psdd.Psdd) -> dict:
    """Return `model` in the JSON format that docs/psdd.md specifies."""
    with tempfile.TemporaryDirectory() as directory:
        model.save(path := Path(directory, "model.json"))
        return json.loads(path.read_text())


def replicate_circuits(document: dict, copy_count: int) -> psdd.Psdd:
    """Return an ensemble of `copy_count` copies of the circuits in `document`, with the same distribution."""
    log_weights = [log_weight - math.log(copy_count) for log_weight in document["log_weights"]]
    ensemble = document | {
        "circuits": document["circuits"] * copy_count,
        "log_weights": log_weights * copy_count,
    }
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "ensemble.json")).write_text(json.dumps(ensemble))
        return psdd.load(path)


def build_klay_scorer(document: dict) -> Callable[[np.ndarray, int], np.ndarray]:
    """Return a function of (rows, batch size) that evaluates the first circuit of `document` with KLay.

    Each parameter other than 1 becomes an extra input of KLay's arithmetic circuit.
    """
    variable_count, circuit = document["variables"], document["circuits"][0]
    klay_circuit, log_parameters = klay.Circuit(), []
    nodes = [klay_circuit.literal_node(sign * (i + 1)) for i in range(variable_count) for sign in (-1, 1)]
    true_index = len(nodes)
    nodes.append(None)  # the constant 1, which products omit
    elements = zip(circuit["primes"], circuit["subs"], circuit["log_theta"], strict=True)
    for element_count in circuit["widths"]:
        terms = []
        for prime, sub, log_parameter in islice(elements, element_count):
            factors = [nodes[child] for child in (prime, sub) if child != true_index]
            if log_parameter != 0:
                log_parameters.append(log_parameter)
                factors.append(klay_circuit.literal_node(variable_count + len(log_parameters)))
            terms.append(klay_circuit.and_node(factors))
        nodes.append(klay_circuit.or_node(terms) if len(terms) > 1 else terms[0])
    klay_circuit.set_root(nodes[-1])
    module = klay_circuit.to_torch_module("real", compile=False)
    parameters = torch.tensor(log_parameters).exp()

    @torch.no_grad()
    def compute_log_likelihoods(rows: np.ndarray, batch_size: int) -> np.ndarray:
        likelihoods = []
        for bits in torch.tensor(rows, dtype=torch.float32).split(batch_size):
            weights = parameters.expand(len(bits), -1)
            likelihoods.append(module(torch.cat([bits, weights], 1), torch.cat([1 - bits, weights], 1)))
        return torch.cat(likelihoods).log().ravel().numpy()

    return compute_log_likelihoods


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("circuit", type=Path, help=CIRCUIT_HELP)
    parser.add_argument("data", type=Path, help=DATA_HELP)
    options = parser.parse_args()
    for path, description in (options.circuit, CIRCUIT_HELP), (options.data, DATA_HELP):
        if not path.is_file():
            parser.error(f"{path} is not a file; expected {description}")
    torch.set_num_threads(1)
    model, rows = psdd.load(options.circuit), read_bits(options.data)
    document = convert_to_document(model)
    score_with_klay = build_klay_scorer(document)
    np.testing.assert_allclose(score_with_klay(rows, 64), model.log_likelihood(rows), rtol=1e-4)

    planppl_seconds = time_call(model.log_likelihood, rows)
    print(f"planppl: {len(rows) / planppl_seconds:,.0f} rows/s")
    incomplete_rows = np.where(np.arange(rows.shape[1]) == 0, np.nan, rows)
    incomplete_seconds = time_call(model.log_likelihood, incomplete_rows)
    print(f"planppl, with a missing bit: {len(rows) / incomplete_seconds:,.0f} rows/s")
    klay_seconds, batch_size = min(
        (time_call(score_with_klay, rows, size), size) for size in KLAY_BATCH_SIZES
    )
    print(f"KLay, float32, at its best batch size of {batch_size}: {len(rows) / klay_seconds:,.0f} rows/s")
    print(f"ratio: {klay_seconds / planppl_seconds:.0f}")
    tiled_seconds = time_call(model.log_likelihood, np.tile(rows, (SCALE_FACTOR, 1)))
    print(f"{SCALE_FACTOR} times the rows: {tiled_seconds / planppl_seconds:.1f}x")
    ensemble_seconds = time_call(replicate_circuits(document, SCALE_FACTOR).log_likelihood, rows)
    print(f"{SCALE_FACTOR} times the circuits: {ensemble_seconds / planppl_seconds:.1f}x")


if __name__ == "__main__":
    main()
