"""The strategy for Gaussian states under other observations: the sliding window of the surrogate smoother."""

from collections.abc import Hashable
from copy import copy
from typing import override

from planppl.diagnostics import Error
from planppl.inference.budget.pass_runner import PassRunner
from planppl.inference.execution.degeneracy import create_monitor
from planppl.inference.reporting.trees import SummaryTree
from planppl.inference.smc.online_filter import OnlineFilter
from planppl.inference.streaming.particle_strategy import ParticleStrategy
from planppl.inference.streaming.series_filter import StreamSettings
from planppl.inference.streaming.strategy import RowLoader, Strategy
lazy from planppl.inference.surrogate.window.online_filter import WindowFilter

# A nonlinear model under a vague prior may have more modes than the window keeps, as on a map. So a particle
# filter checks the window's evidence after these numbers of rows, for as long as it is reliable itself.
CHECKED_ROW_COUNTS = (1, 2, 4, 8, 16, 32)
CHECK_PARTICLE_COUNT = 32_768
MIN_CHECK_ESS = 100.0
# Nats by which the window's evidence may fall short: a constant for its approximation, plus standard errors.
MAX_EVIDENCE_DEFICIT = 0.1
MAX_DEFICIT_ERRORS = 4.0
MAX_UNCONFIRMED_DEFICIT = 0.7  # without a yield to compare; the window then has half of the mass
# Relative to the window's sd of a yielded number: the error of its mean, and the particles' sd.
MAX_MEAN_ERROR = 0.5
MAX_SD_RATIO = 1.3


def _differs_from(checked: SummaryTree, estimate: SummaryTree) -> bool:
    """Return whether a number in `checked` is wider than in the window's `estimate`, or lies elsewhere."""
    match checked, estimate:
        case {"mean": float(checked_mean), "sd": float(checked_sd)}, {"mean": float(mean), "sd": float(sd)}:
            is_random = checked_sd > 0.0
            return is_random and (
                checked_sd > MAX_SD_RATIO * sd or abs(checked_mean - mean) > MAX_MEAN_ERROR * sd
            )
        case list(checked_items), list(items):
            return any(map(_differs_from, checked_items, items, strict=False))
        case dict(checked_fields), dict(fields):
            return any(map(_differs_from, checked_fields.values(), fields.values(), strict=False))
    return False


class WindowStrategy(Strategy):
    """Runs a `WindowFilter`, which checks and corrects its own rows. `draws_all` is as in that class."""

    checkpoint_interval = 256  # each push has the fixed cost of about 16 rows

    def __init__(self, draws_all: bool = False) -> None:
        self.draws_all = draws_all
        self._can_check = True

    @property
    @override
    def identity(self) -> Hashable:
        return "window"

    @override
    def create_filter(self, settings: StreamSettings, stream_index: int) -> OnlineFilter:
        return WindowFilter(settings.problem, settings.inputs, settings.options, stream_index, self.draws_all)

    @override
    def is_inaccurate(self, online_filter: OnlineFilter) -> bool:
        return False

    @override
    def try_improve(
        self, online_filter: OnlineFilter, row: int, load_rows: RowLoader, has_failed: bool
    ) -> bool:
        return False

    def find_next_checked_row_count(self, online_filter: OnlineFilter, row_count: int) -> int | None:
        """Return the first row count above `row_count` at which `has_missed_mode` is due, if there is one."""
        assert isinstance(online_filter, WindowFilter) and online_filter.window
        if not self._can_check or online_filter.window.catalog.is_linear:
            return None
        return next((count for count in CHECKED_ROW_COUNTS if count > row_count), None)

    def has_missed_mode(self, log_evidence: float, yields: list[SummaryTree], runner: PassRunner) -> bool:
        """Return whether a particle filter on the rows of `runner` contradicts the window.

        It must find more than the window's `log_evidence`, and differ from the last of its `yields`, if any.
        """
        try:
            check_pass = runner.run_filter(CHECK_PARTICLE_COUNT)
        except Error:
            self._can_check = False
            return False
        monitor = check_pass.population.monitor
        assert monitor is not None
        self._can_check = monitor.lowest_ess >= MIN_CHECK_ESS
        standard_error: float = monitor.lowest_ess**-0.5
        deficit = check_pass.log_evidence - log_evidence - MAX_DEFICIT_ERRORS * standard_error
        if not self._can_check or deficit <= MAX_EVIDENCE_DEFICIT:
            return False
        if yields and check_pass.yields:
            return _differs_from(check_pass.yields[-1], yields[-1])
        return deficit > MAX_UNCONFIRMED_DEFICIT

    @override
    def accept_rows(self, online_filter: OnlineFilter) -> None:
        assert isinstance(online_filter, WindowFilter)
        self.draws_all = online_filter.draws_all


def convert_to_particles(window_filter: OnlineFilter) -> tuple[ParticleStrategy, OnlineFilter]:
    """Return a particle filter from the state of `window_filter`, which stays usable, and its strategy."""
    assert isinstance(window_filter, WindowFilter)
    converted = copy(window_filter)
    converted.convert_to_particles()
    converted.population.monitor = create_monitor(converted.particle_count)
    strategy = ParticleStrategy(has_static_parameters=False, draws_all=converted.draws_all)
    strategy.particle_count = converted.particle_count
    return strategy, converted
