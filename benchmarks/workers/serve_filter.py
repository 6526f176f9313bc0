"""Time one filter on request: for each seed on standard input, print its seconds and its log evidence.

python -m benchmarks.workers.serve_filter IMPLEMENTATION MODEL DATA PARTICLES

IMPLEMENTATION is `planppl` or a baseline peer. The first call with each seed may include compilation.
"""

import sys
from functools import cache
from pathlib import Path

from benchmarks.baselines import run
from benchmarks.baselines.problems import PROBLEMS
lazy import planppl

implementation, model, data, particle_count = sys.argv[1:]
prepare_filter = cache(
    lambda seed: run.prepare_filter(
        implementation, model, PROBLEMS[model].read_csv(Path(data), None), int(particle_count), seed
    )
)
for line in sys.stdin:
    if implementation == "planppl":
        program = planppl.load(Path(run.__file__).parent / "models" / f"{model}.ppl")
        posterior = program.run(data, particles=int(particle_count), seed=int(line))
        seconds, log_evidence = posterior.timing["run_s"], posterior.log_evidence
    else:
        seconds, (log_evidence, _) = run.time_filter(prepare_filter(int(line)))
    print(seconds, log_evidence, flush=True)
