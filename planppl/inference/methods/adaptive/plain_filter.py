"""The strategy `pf`: plain particle filters of growing size, each compared with smaller filters."""

import math
from collections.abc import Sequence
from contextlib import suppress

from planppl.diagnostics import InferenceError
from planppl.inference.budget.estimates import Estimate, EstimateSequence
from planppl.inference.budget.monte_carlo_error import WARNING_ERROR_SD, estimate_monte_carlo_error
from planppl.inference.budget.pass_runner import PassRunner
from planppl.inference.budget.pilot_run import MAX_SHORT_SERIES_CHECKPOINTS, PilotRun
from planppl.inference.smc.particle_filter import ParticleFilter

# Effective samples that give an error of about 0.015 posterior standard deviations.
TARGET_ESS = 4000
# Factors on the pilot's particle count for the first pass.
MIN_INITIAL_GROWTH_FACTOR = 4  # so that the difference between the two passes is mostly the pilot's error
MAX_INITIAL_GROWTH_FACTOR = 8  # for the pilot's ESS alone, since there is no error estimate yet
# Factor on the particle count below which the budget or the memory does not allow a further pass.
MIN_PASS_GROWTH_FACTOR = 1.8
# Replicas are small passes with other seeds. Two passes may keep the same one of several modes by chance.
REPLICA_COUNT = 4
REPLICA_SIZE_DIVISOR = 32  # of the particle count, so that all the replicas cost an eighth of a pass
MIN_REPLICA_PARTICLES = 500  # so that a replica's own degeneracy does not dominate the comparison


def iterate_plain_filter_estimates(runner: PassRunner, pilot: PilotRun) -> EstimateSequence:
    """Yield ever larger passes. The first is the pilot itself if the budget or the memory allows no other."""
    current_pass, is_first = pilot.particle_filter, True
    resample_below = current_pass.options.resample_below
    growth = min(max(TARGET_ESS / current_pass.min_ess, MIN_INITIAL_GROWTH_FACTOR), MAX_INITIAL_GROWTH_FACTOR)
    particle_count = min(
        max(pilot.baseline_particle_count, current_pass.particle_count * growth),
        (runner.remaining_work - pilot.fixed_work) / pilot.work_per_particle,
    )
    while True:
        particle_count = pilot.limit_particle_count(particle_count, resamples=bool(resample_below))
        if particle_count >= MIN_PASS_GROWTH_FACTOR * current_pass.particle_count:
            larger_pass = runner.run_filter(_round_count(particle_count), resample_below=resample_below)
            error_sd = estimate_monte_carlo_error(larger_pass, current_pass)
            current_pass = larger_pass
            if error_sd < WARNING_ERROR_SD and pilot.checkpoint_count > MAX_SHORT_SERIES_CHECKPOINTS:
                replica_size = max(current_pass.particle_count // REPLICA_SIZE_DIVISOR, MIN_REPLICA_PARTICLES)
                error_sd = _estimate_error_by_replicas(runner, current_pass, replica_size, [error_sd])
        elif is_first:
            replica_size = current_pass.particle_count // MIN_INITIAL_GROWTH_FACTOR
            error_sd = _estimate_error_by_replicas(runner, current_pass, replica_size)
        else:
            return
        particle_count, is_first = current_pass.particle_count, False
        particle_count *= yield Estimate(
            "pf",
            f"a plain particle filter with {particle_count:,} particles",
            current_pass,
            error_sd,
            work=pilot.fixed_work + particle_count * pilot.work_per_particle,
        )


def _estimate_error_by_replicas(
    runner: PassRunner, main_pass: ParticleFilter, replica_size: int, earlier_errors: Sequence[float] = ()
) -> float:
    """Return the root mean square of `earlier_errors` and of the errors of `main_pass` against replicas.

    Each replica has `replica_size` particles. With no estimate at all, return one standard deviation.
    """
    errors, resample_below = list(earlier_errors), main_pass.options.resample_below
    for _ in range(REPLICA_COUNT):
        with suppress(InferenceError):
            replica = runner.run_filter(
                replica_size, seed=runner.generate_seed(), resample_below=resample_below
            )
            errors.append(estimate_monte_carlo_error(main_pass, replica))
    return math.hypot(*errors) / math.sqrt(len(errors)) if errors else 1.0


def _round_count(count: float) -> int:
    """Round `count` down to two significant digits."""
    unit = 10 ** max(len(str(int(count))) - 2, 0)
    return int(count // unit * unit)
