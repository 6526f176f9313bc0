"""Turns the signals that end a stream into `KeyboardInterrupt`, and defers them while a row is filtered."""

import contextlib
import signal
import threading
from collections.abc import Iterator

# Windows has no SIGHUP.
ENDING_SIGNALS = tuple(
    signal.Signals[name] for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
)


class ForcedInterrupt(KeyboardInterrupt):
    """An interrupt inside a deferring block, after which the filter's state is inconsistent."""


class SignalHandler:
    """Handles `ENDING_SIGNALS`. A deferred one waits for at most `timeout_seconds`."""

    def __init__(self, timeout_seconds: float) -> None:
        self.received_signal: signal.Signals | None = None  # the first
        self._timeout_seconds = timeout_seconds
        self._is_deferring = False
        self._timer: threading.Timer | None = None  # while a signal is deferred

    @contextlib.contextmanager
    def install_handlers(self) -> Iterator[None]:
        """Handle the signals within the block, except any that is ignored, as under `nohup`, or handled."""
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in ENDING_SIGNALS:
                    if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                        stack.callback(signal.signal, number, signal.signal(number, self._handle_signal))
            yield

    def _handle_signal(self, number: int, _frame: object) -> None:
        if self.received_signal and number != signal.SIGINT:
            return  # a closing terminal or a supervisor may send several, and only a user means to abort
        self.received_signal = self.received_signal or signal.Signals(number)
        if not self._is_deferring:
            raise KeyboardInterrupt
        if self._timer:
            raise ForcedInterrupt
        self._timer = threading.Timer(self._timeout_seconds, signal.raise_signal, [signal.SIGINT])
        self._timer.start()

    @contextlib.contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Delay a signal until the block ends. Ctrl-C after it, or the timeout, raises `ForcedInterrupt`."""
        self._is_deferring = True
        try:
            yield
        finally:
            self._is_deferring = False
            timer, self._timer = self._timer, None
            if timer:
                timer.cancel()
        if timer:
            raise KeyboardInterrupt
