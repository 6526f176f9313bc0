"""Updates a `DegeneracyMonitor` from Python, as `codegen.cpu.alarms` does in native code."""

from planppl.codegen.abi import MAX_STEP_SURPRISE, MAX_TOTAL_SURPRISE, SURPRISE_ALLOWANCE, DegeneracyMonitor


def update_monitor(monitor: DegeneracyMonitor, ess: float, surprise: float) -> None:
    """Record a step that left `ess`, and whose weight was `surprise` nats below its expectation."""
    total = max(monitor.total_surprise + min(surprise, MAX_STEP_SURPRISE) - SURPRISE_ALLOWANCE, 0.0)
    monitor.lowest_ess = min(monitor.lowest_ess, ess)
    if ess < monitor.min_ess or total > MAX_TOTAL_SURPRISE:
        row = monitor.current_row
        monitor.first_row = min(monitor.first_row, row) if monitor.alarm_count else row
        monitor.last_row = max(monitor.last_row, row) if monitor.alarm_count else row
        monitor.low_ess_count += ess < monitor.min_ess
        monitor.alarm_count += 1
    monitor.total_surprise = min(total, MAX_TOTAL_SURPRISE)
