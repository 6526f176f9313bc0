"""The interface of the strategies among which an adaptive series chooses."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import suppress

from planppl.diagnostics import Error
from planppl.inference.budget.pass_runner import PassRunner
from planppl.inference.budget.pilot_run import PilotRun
from planppl.inference.execution.degeneracy import Alarms
from planppl.inference.smc.online_filter import OnlineFilter
from planppl.inference.smc.particle_filter import ParticleFilter
from planppl.inference.streaming.series_filter import StreamSettings

TARGET_ESS = 300.0  # before resampling, below which a row is filtered again; a mean's error is then 0.06 sd
PILOT_PARTICLE_COUNT = 256

# Makes the rows so far the pending batch of the series, and returns a runner for passes over them.
type RowLoader = Callable[[], PassRunner]


def run_pilot(runner: PassRunner) -> PilotRun:
    """Return the analysis of a small filter over the rows of `runner`, as far as it gets without an error."""
    pilot_pass = ParticleFilter(runner.problem, runner.inputs, runner.make_pass_options(PILOT_PARTICLE_COUNT))
    with suppress(Error):
        runner.run_pass(pilot_pass)
    return PilotRun(pilot_pass, is_adaptive=True)


class Strategy(ABC):
    """Creates the filter of one series, judges its accuracy, and changes its own settings to improve that."""

    checkpoint_interval = 32  # in rows; the checkpoints are at its multiples, however the rows arrive
    has_static_parameters = False  # so that the series keeps all its rows
    replays_all_rows = False  # after `try_improve`; otherwise the series reruns only the recent ones

    @property
    @abstractmethod
    def identity(self) -> Hashable:
        """Return a value that is equal for strategies that treat the variables of the model alike."""

    @abstractmethod
    def create_filter(self, settings: StreamSettings, stream_index: int) -> OnlineFilter:
        """Return a filter at the start of the program, which has not run."""

    @abstractmethod
    def is_inaccurate(self, online_filter: OnlineFilter) -> bool:
        """Return whether the rows that `online_filter` has just read call for `try_improve`, and allow it."""

    @abstractmethod
    def try_improve(
        self, online_filter: OnlineFilter, row: int, load_rows: RowLoader, has_failed: bool
    ) -> bool:
        """Prepare a better filter for `row`, and return whether there is one. If not, change nothing.

        `online_filter` has read that row or, if `has_failed`, every particle had weight zero after it.
        """

    def adjust_filter(self, online_filter: OnlineFilter) -> None:  # noqa: B027
        """Apply the latest `try_improve` to `online_filter`, which is back at an earlier checkpoint."""

    def accept_rows(self, online_filter: OnlineFilter) -> None:  # noqa: B027
        """Record that the rows which `online_filter` has just read are final."""

    def end_interval(self, online_filter: OnlineFilter) -> None:  # noqa: B027
        """Make `online_filter` cheaper if the rows since the last checkpoint allow that."""

    def select_alarms(self, alarms: Alarms) -> Alarms | None:
        """Return those of the filter's `alarms` that show a failure of this strategy."""
        return alarms

    def needs_file_run(self, online_filter: OnlineFilter) -> bool:
        """Return whether a default run on all the rows is needed for an accurate result."""
        return False
