"""Threads respect the CPU quota, and do not affect results."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from planppl.runtime.executors import thread_pool
from tests.runtime.state_machines import run_random_step


@pytest.mark.parametrize(("cpu_quota", "expected"), [(None, 48), (3.5, 4), (200, 48)])
def test_thread_count_is_limited_by_container_quota(monkeypatch, cpu_quota, expected):
    monkeypatch.setattr("proclimits.get_cpu_limit", lambda: cpu_quota)
    monkeypatch.setattr(
        thread_pool, "_get_container_cpu_limit", thread_pool._get_container_cpu_limit.__wrapped__
    )
    assert thread_pool.limit_thread_count(48) == expected


@pytest.mark.parametrize("seed", [0, 1, 4])
def test_result_is_independent_of_thread_count(seed):
    expected = run_random_step(seed, 20_003, "auto", max_threads=1)
    for max_threads in 2, 3, 7:
        np.testing.assert_array_equal(
            run_random_step(seed, 20_003, "auto", max_threads=max_threads), expected
        )


def test_concurrent_runs_do_not_interfere():
    with ThreadPoolExecutor(3) as executor:
        results = list(executor.map(lambda _: run_random_step(1, 20_003, "looped", max_threads=2), range(4)))
    expected = run_random_step(1, 20_003, "looped")
    for actual in results:
        np.testing.assert_array_equal(actual, expected)
