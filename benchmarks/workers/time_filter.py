"""Run a particle filter repeatedly, and print its minimum `run_s` and its log evidence as JSON.

python time_filter.py PROGRAM DATA PARTICLES REPEATS
"""

import json
import sys

import planppl

program, data, particle_count, repeat_count = sys.argv[1:]
model = planppl.load(program)
summaries = [
    model.run(data, particles=int(particle_count), seed=1).to_dict() for _ in range(1 + int(repeat_count))
]
run_seconds = min(summary["timing"]["run_s"] for summary in summaries)
print(json.dumps({"run_s": run_seconds, "log_evidence": summaries[0]["log_evidence"]}))
