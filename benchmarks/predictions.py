"""Measure the speed and the accuracy of `--predictive`, as Markdown.

python -m benchmarks.predictions speed [--rows N] [--repeats N]
python -m benchmarks.predictions accuracy

`speed` has the least CPU time of a whole command on an exact local level, on one thread, with its output
discarded. `accuracy` has the worst errors of the default run on simulated rows, against quadrature.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import planppl
from benchmarks.markdown import print_header, print_row
from benchmarks.processes import PLANPPL_COMMAND, run_process
from tests.api.prediction_references import (
    COUNTS,
    KNOWN_LEVEL,
    UNKNOWN_LEVEL,
    measure_errors,
    predict_counts,
    predict_unknown_level,
)

MODEL = """\
def level(readings):
    x = sample(Gaussian(0, 100))
    for reading in readings:
        x = sample(Gaussian(x, 0.01))
        observe(Gaussian(x, 1), reading)
        {statement}
    return x
"""
FORMATS = ("json", "jsonl", "csv")


ACCURACY_ROW_COUNT = 60
# The flag changes nothing, but makes the run sample a state beside the parameter.
FLAGGED_LEVEL = UNKNOWN_LEVEL.replace(" x = ", " x:symbolic = ").replace(
    "Gaussian(x, 1)", "Gaussian(x, 1 if sample(Bernoulli(0.5)) else 1 + 1e-9)"
)


def print_accuracy() -> None:
    cases = {
        "unknown drift": (UNKNOWN_LEVEL, predict_unknown_level),
        "unknown drift, sampled flag": (FLAGGED_LEVEL, predict_unknown_level),
        "unknown drift, sampled level": (
            UNKNOWN_LEVEL.replace(" x = ", " x:sample = "),
            predict_unknown_level,
        ),
        "Poisson counts": (COUNTS, partial(predict_counts, step_variance=0.05)),
    }
    print_header("Model", "Method", "Mean, in sd", "Sd", "`pit`", "`log_likelihood`", "CPU s", "Warnings")
    for name, (source, predict) in cases.items():
        model = planppl.loads(source)
        values = list(
            planppl.loads(COUNTS if source is COUNTS else KNOWN_LEVEL).simulate(ACCURACY_ROW_COUNT, seed=1)
        )
        start_time = time.process_time()
        posterior = model.run(values, predictive=True, forecast=5, seed=1, threads=1)
        seconds = time.process_time() - start_time
        mean, sd, pit, score = measure_errors(posterior.predictive(), predict([*values, *[None] * 5]))
        cells = f"{mean:.3f}", f"{sd:.1%}", f"{pit:.3f}", f"{score:.3f}", f"{seconds:.1f}"
        print_row(name, f"`{posterior.method}`", *cells, len(posterior.warnings))


def print_speed(arguments: argparse.Namespace) -> None:
    rng = np.random.default_rng(0)
    readings = 0.1 * rng.normal(size=arguments.rows).cumsum() + rng.normal(size=arguments.rows)
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        np.savetxt(directory / "data.csv", readings, "%.4f", header="y", comments="")

        def measure_seconds(statement: str, output_format: str, *flags: str) -> float:
            (directory / "model.ppl").write_text(MODEL.format(statement=statement))
            options = "--data", "data.csv", "--threads", "1", "--format", output_format, *flags
            command = [*PLANPPL_COMMAND, "run", "model.ppl", *options]
            runs = (
                run_process(command, working_directory=directory, capture_stdout=False)
                for _ in range(arguments.repeats)
            )
            return min(run.cpu_seconds for run in runs)

        print_header("Format", "`yield`, s", "`--predictive`, s", "Ratio", "Both, s", "Ratio")
        for output_format in FORMATS:
            baseline = measure_seconds("yield x", output_format)
            cells = [f"`{output_format}`", f"{baseline:.2f}"]
            for statement in "pass", "yield x":
                seconds = measure_seconds(statement, output_format, "--predictive")
                cells += f"{seconds:.2f}", f"{seconds / baseline:.2f}"
            print_row(*cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=("speed", "accuracy"))
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.measurement == "speed":
        print_speed(arguments)
    else:
        print_accuracy()


if __name__ == "__main__":
    main()
