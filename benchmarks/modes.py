"""Compare the default run with quadrature, on multimodal posteriors and on long series.

python -m benchmarks.modes [--seeds 5] [CASE...]

Each error is the maximum over the seeds and over the reported values.
"""

import argparse
import time

import numpy as np

import planppl
from benchmarks.markdown import print_header, print_row
from tests.inference.modes import CASES, make_case


def print_case_errors(name: str, seed_count: int) -> None:
    """Run the case `name` with `seed_count` seeds, and print its table row."""
    source, data, expected_moments, expected_log_evidence = make_case(name)
    model = planppl.loads(source)
    expected_means, expected_sds = np.transpose(expected_moments)
    errors, cpu_seconds, warning_count = [], [], 0
    for seed in range(seed_count):
        start_time = time.process_time()
        posterior = model.run(data, seed=seed, threads=1)
        cpu_seconds.append(time.process_time() - start_time)
        warning_count += bool(posterior.warnings)
        means, sds = np.transpose([(summary["mean"], summary["sd"]) for summary in posterior.result])
        mean_error = np.abs((means - expected_means) / expected_sds).max()
        sd_error = np.abs(sds / expected_sds - 1).max()
        errors.append((mean_error, sd_error, abs(posterior.log_evidence - expected_log_evidence)))
    max_mean_error, max_sd_error, max_evidence_error = np.max(errors, axis=0)
    print_row(
        f"`{name}`",
        f"`{posterior.to_dict()['effort']['method']}`",
        f"{max_mean_error:.2f} sd",
        f"{max_sd_error:.0%}",
        f"{max_evidence_error:.2f}",
        f"{np.median(cpu_seconds):.1f}",
        warning_count,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", choices=CASES, metavar="CASE", help="default: all")
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    print_header(
        "Case", "Method", "Error in a mean", "in an sd", "in the log evidence", "Median CPU s", "Warned"
    )
    for name in options.cases or CASES:
        print_case_errors(name, options.seeds)


if __name__ == "__main__":
    main()
