"""Count the random plans that the checker accepts, and those of them that a run violates.

python -m benchmarks.soundness [--programs 20000]

The exit status is 1 if a verdict is unsound or a trial raises an exception.
"""

import argparse
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.properties.soundness import run_trial


def classify_program(seed: int) -> list[str]:
    """Check and run the random program of `seed`, and return the labels of the counts that it increments."""
    try:
        result = run_trial(seed)
    except Exception as error:
        print(f"seed {seed}: {error!r:.300}", flush=True)
        return ["programs", "crashed"]
    labels = ["programs"]
    if result.is_accepted:
        labels.append(f"accepted, with {'a' if result.has_symbolic_annotation else 'no'} symbolic annotation")
    else:
        code = "unsatisfiable-plan" if result.is_unsatisfiable else "cannot-prove"
        outcome = "violated" if result.is_violated else "kept"
        labels.append(f"rejected as {code}, and the run {outcome} the plan")
    if result.unsound_variables:
        names = sorted(result.unsound_variables)
        print(f"seed {seed}, {result.engine}: {names} sampled\n{result.source}", flush=True)
        labels.append("unsound")
    return labels


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--programs", type=int, default=20_000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--workers", type=int, help="processes; default: one per core")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.programs)
    counts = Counter(unsound=0, crashed=0)
    with ProcessPoolExecutor(options.workers) as pool:
        for labels in pool.map(classify_program, seeds, chunksize=10):
            counts.update(labels)
    for label, count in sorted(counts.items()):
        print(f"{count:7,} {label}")
    return 1 if counts["unsound"] or counts["crashed"] else 0


if __name__ == "__main__":
    sys.exit(main())
