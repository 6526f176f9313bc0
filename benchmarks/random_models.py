"""Compare the default run with a grid filter, on random scalar state-space models.

python -m benchmarks.random_models [--mode file|stream|history] [--count 300] [--family NAME] [SEED...]
python -m benchmarks.random_models --export DIRECTORY SEED...

A model's error is the largest error of a mean, in posterior sd, over the rows from the third. The modes
`file` and `stream` score the yields, and `history` scores the smoothed states. The table lists the models
that are outside the tolerance or that warn. The grid posteriors are cached.
"""

import argparse
import inspect
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import joblib
import numpy as np

import planppl
from benchmarks.markdown import print_header, print_row
from tests.inference import grid_filter, random_models
from tests.inference.grid_filter import GridPosterior
from tests.inference.random_models import FAMILIES, FIRST_SCORED_ROW, compute_mean_errors, generate_model

TOLERANCES = frozendict(file=0.25, history=0.25, stream=0.35)  # in posterior sd, by mode
GROSS_ERROR = 1.0  # in posterior sd; a larger error must come with a warning
CACHE_DIRECTORY = Path(tempfile.gettempdir()) / "planppl-grid-posteriors"


class Score(NamedTuple):
    """The errors of one run, and its CPU time. A run that fails has infinite errors and no warning."""

    mean_error: float
    worst_row: int
    sd_error: float  # relative
    evidence_error: float
    cpu_seconds: float
    warning_codes: list[str]


def load_reference(seed: int) -> GridPosterior:
    """Return the grid posterior of the model of `seed`, from the cache if its code has not changed."""
    version = joblib.hash([inspect.getsource(module) for module in (grid_filter, random_models)])
    memory = joblib.Memory(CACHE_DIRECTORY / version, verbose=0)
    return memory.cache(random_models.compute_reference)(generate_model(seed))


def score_model(seed: int, mode: str, run_seed: int = 0, particle_count: int | None = None) -> Score:
    """Run the model of `seed` in `mode` on one thread, and return its `Score`."""
    model, reference = generate_model(seed), load_reference(seed)
    program = planppl.loads(model.build_source(returns_history=mode == "history"))
    options = {"seed": run_seed, "threads": 1, "particles": particle_count}
    start_time = time.process_time()
    try:
        if mode == "stream":
            stream = program.stream(**options)
            summaries = stream.feed(model.rows)
            posterior = stream.finish()
        else:
            posterior = program.run(model.rows, **options)
            summaries = posterior.result if mode == "history" else posterior.yields
    except planppl.Error as error:
        print(f"model {seed}: {error}", file=sys.stderr)
        return Score(np.inf, 0, np.inf, np.inf, time.process_time() - start_time, [])
    cpu_seconds = time.process_time() - start_time

    expected = reference.smoothed if mode == "history" else reference.filtered
    means, sds = np.array([(summary["mean"], summary["sd"]) for summary in summaries], float).T
    mean_errors = compute_mean_errors(means, expected)
    return Score(
        mean_errors.max(),
        int(mean_errors.argmax()),
        np.abs(sds / expected.sds - 1)[FIRST_SCORED_ROW:].max(),
        abs(np.float64(posterior.log_evidence) - reference.log_evidence),
        cpu_seconds,
        sorted({warning["code"] for warning in posterior.warnings}),
    )


def print_summary(scores: dict[int, Score], tolerance: float) -> None:
    """Print the shares of right, silently wrong and needlessly warned runs among `scores`, by seed."""
    right = [seed for seed, score in scores.items() if score.mean_error <= tolerance]
    silent = [
        seed for seed, score in scores.items() if score.mean_error > GROSS_ERROR and not score.warning_codes
    ]
    warned = [seed for seed in right if scores[seed].warning_codes]
    cpu_seconds = [score.cpu_seconds for score in scores.values()]
    print(f"\nWithin {tolerance} sd: {len(right)} of {len(scores)} ({len(right) / len(scores):.1%})")
    print("Outside it:", *sorted(scores.keys() - right) or ["none"])
    print(f"Over {GROSS_ERROR:g} sd with no warning:", *silent or ["none"])
    print(f"Right with a warning ({len(warned) / max(len(right), 1):.1%}):", *warned or ["none"])
    print(f"CPU seconds: median {np.median(cpu_seconds):.2f}, maximum {max(cpu_seconds):.2f}")


def export_model(seed: int, mode: str, directory: Path) -> None:
    """Write the program, the data and the expected moments of the model of `seed` to `directory`."""
    model, reference = generate_model(seed), load_reference(seed)
    directory.mkdir(parents=True, exist_ok=True)
    source = model.build_source(returns_history=mode == "history")
    (directory / f"{seed}.ppl").write_text(f'{source}\ninfer(model, read_csv("{seed}.csv"))\n')
    cells = ("NA" if row is None else repr(row) for row in model.rows)
    (directory / f"{seed}.csv").write_text("\n".join(["y", *cells, ""]))
    expected = np.transpose(reference.smoothed if mode == "history" else reference.filtered)
    np.savetxt(directory / f"{seed}.expected.csv", expected, "%.10g", ",", header="mean,sd", comments="")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("seeds", nargs="*", type=int, metavar="SEED", help="default: COUNT from FIRST")
    parser.add_argument("--mode", choices=TOLERANCES, default="file")
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--family", choices=FAMILIES, help="skip the models of other families")
    parser.add_argument("--run-seed", type=int, default=0)
    parser.add_argument("--particles", type=int, help="score a plain filter in place of the default")
    parser.add_argument("--all", action="store_true", help="list every model")
    parser.add_argument("--export", type=Path, metavar="DIRECTORY", help="write the models, and run none")
    options = parser.parse_args()
    seeds = options.seeds or range(options.first, options.first + options.count)
    seeds = [seed for seed in seeds if options.family in (None, generate_model(seed).family)]
    if options.export:
        for seed in seeds:
            export_model(seed, options.mode, options.export)
        return

    print_header(
        "Seed", "Model", "Error in a mean", "at row", "in an sd", "in the log evidence", "CPU s", "Warnings"
    )
    scores, tolerance = {}, TOLERANCES[options.mode]
    for seed in seeds:
        score = scores[seed] = score_model(seed, options.mode, options.run_seed, options.particles)
        if options.all or score.mean_error > tolerance or score.warning_codes:
            print_row(
                seed,
                generate_model(seed).description,
                f"{score.mean_error:.2f} sd",
                score.worst_row,
                f"{score.sd_error:.0%}",
                f"{score.evidence_error:.2f}",
                f"{score.cpu_seconds:.2f}",
                " ".join(score.warning_codes),
            )
    print_summary(scores, tolerance)


if __name__ == "__main__":
    main()
