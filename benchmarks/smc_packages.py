"""Time the baselines' volatility model in the package `particles` or `cuthbert`, and print one line of JSON.

peers/bin/python -m benchmarks.smc_packages --peer cuthbert --particles 100000

`benchmarks.filters` runs this module in the peers' environment, which benchmarks/README.md creates.
"""

import argparse
import json
import math
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
lazy import jax
lazy from cuthbert.smc.particle_filter import build_filter
lazy from cuthbertlib.resampling import adaptive, systematic
lazy from particles import SMC, state_space_models

from benchmarks.baselines.problems import PROBLEMS, FloatArray
from benchmarks.baselines.run import DEFAULT_ROW_COUNT, parse_positive_integer
from benchmarks.baselines.steps import LOG_2PI, RESAMPLING_THRESHOLD


def prepare_particles_filter(returns: FloatArray, particle_count: int, seed: int) -> Callable[[], float]:
    """Return a function that computes the log evidence of `returns` with `particles`."""

    class Volatility(state_space_models.StochVol):
        def sig0(self) -> float:
            # The first row observes the package's initial state, so the prior includes one transition.
            return math.sqrt(0.95**2 * 0.4 + 0.04)

    def run_filter() -> float:
        np.random.seed(seed)
        model = state_space_models.Bootstrap(ssm=Volatility(mu=-1.0, rho=0.95, sigma=0.2), data=returns)
        smc = SMC(
            fk=model, N=particle_count, resampling="systematic", ESSrmin=RESAMPLING_THRESHOLD, collect="off"
        )
        smc.run()
        return smc.logLt

    return run_filter


def prepare_cuthbert_filter(returns: FloatArray, particle_count: int, seed: int) -> Callable[[], float]:
    """Return a function that computes the log evidence of `returns` with `cuthbert`."""
    jax.config.update("jax_enable_x64", True)
    smc = build_filter(
        lambda key: math.sqrt(0.4) * jax.random.normal(key) - 1,
        lambda key, h, y: 0.95 * h - 0.05 + 0.2 * jax.random.normal(key),
        lambda previous_h, h, y: -0.5 * (LOG_2PI + h + y * y * jax.numpy.exp(-h)),
        particle_count,
        adaptive.ess_decorator(systematic.resampling, RESAMPLING_THRESHOLD),
    )

    def process_row(state, keyed_row):
        y, key = keyed_row
        return smc.filter_combine(state, smc.filter_prepare(y, key=key)), None

    # An explicit scan, because `cuthbert.filter` would also store the particles of every row.
    @jax.jit
    def compute_log_evidence(key, returns):
        keys = jax.random.split(key, len(returns) + 2)
        initial_state = smc.init_prepare(key=keys[0])._replace(key=keys[1], model_inputs=returns[0])
        final_state, _ = jax.lax.scan(process_row, initial_state, (returns, keys[2:]))
        return final_state.log_normalizing_constant

    return lambda: float(compute_log_evidence(jax.random.key(seed), returns))


PEERS = frozendict(particles=prepare_particles_filter, cuthbert=prepare_cuthbert_filter)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer", choices=PEERS, required=True)
    parser.add_argument("--data", type=Path, help="a CSV file with a column `y`; default: simulated rows")
    parser.add_argument("--particles", type=parse_positive_integer, default=1000)
    parser.add_argument(
        "--repeats", type=parse_positive_integer, default=5, help="timed calls after the first"
    )
    parser.add_argument("--seed", type=int, default=0, help="seeds the filter, not the data")
    options = parser.parse_args()
    problem = PROBLEMS["volatility"]
    try:
        rows = (
            problem.read_csv(options.data, None) if options.data else problem.simulate_rows(DEFAULT_ROW_COUNT)
        )
    except (OSError, ValueError) as error:
        parser.error(str(error))
    run_filter = PEERS[options.peer](rows[:, 0], options.particles, options.seed)
    log_evidence = run_filter()
    run_seconds = min(timeit.repeat(run_filter, number=1, repeat=options.repeats))
    print(json.dumps({"run_s": run_seconds, "log_evidence": log_evidence}))


if __name__ == "__main__":
    main()
