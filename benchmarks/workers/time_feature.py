"""Time `load`, `run` and `to_dict` once, and print the measurements as JSON.

python time_feature.py PROGRAM OPTIONS_JSON [DATA]
"""

import json
import sys
import time

import numpy  # noqa: F401 (imported here to exclude it from the timing)

import planppl
from planppl.api import dispatch  # noqa: F401 (as above, for the inference modules)
from planppl.ir.dataflow import sort_topologically


def count_operations(posterior: planppl.Posterior) -> float:
    """Return the number of IR operations that the filter executed, summed over its particles.

    The public API has no such count, so this reads the step cache.
    """
    result = posterior._inference_result
    population = result.population
    mean_batch_size = min(population.advanced_particle_count / population.pause_count, posterior.particles)
    operation_count = 0.0
    for cached_step, visit_count in result.step_cache.get_visited_steps():
        step = cached_step.step
        moments = [*pair for pair in step.moments]
        nodes = sort_topologically([step.log_weight, *step.uniform_slots, *step.varying_slots, *moments])
        operation_count += visit_count * sum(1 if node.is_uniform else mean_batch_size for node in nodes)
    return operation_count


def main() -> None:
    program, options = sys.argv[1], json.loads(sys.argv[2])
    data = sys.argv[3] if len(sys.argv) > 3 else None
    start_time = time.perf_counter()
    posterior = planppl.load(program).run(data, seed=1, threads=1, **options)
    summary = posterior.to_dict()
    call_seconds = time.perf_counter() - start_time
    is_single_pass = options.get("method", "pf") == "pf" and "particles" in options
    measurements = {
        "call_seconds": call_seconds,
        "run_seconds": summary["timing"]["run_s"],
        "operation_count": count_operations(posterior) if is_single_pass else 0,
        "log_evidence": summary["log_evidence"],
    }
    print(json.dumps(measurements))


if __name__ == "__main__":
    main()
