"""Settings of the test process that shorten the suite."""

import gc
import os
from collections import Counter

# Each xdist worker has one core, on which the idle threads of OpenBLAS would busy-wait.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# The tracer allocates many objects, which the collector would scan repeatedly at its default threshold.
gc.set_threshold(200_000)


def pytest_addoption(parser):
    parser.addoption("--all-cases", action="store_true", help="also run the cases that `subsampled` omits")


def pytest_collection_modifyitems(config, items):
    """Keep every `stride`-th case of each test that is marked `subsampled(stride)`.

    The tests that run mypy go last, by when the mypy of `.ci/run` has filled its cache.
    """
    items.sort(key=lambda item: item.get_closest_marker("runs_mypy") is not None)
    if config.getoption("--all-cases"):
        return
    case_counts, selected, deselected = Counter(), [], []
    for item in items:
        marker = item.get_closest_marker("subsampled")
        is_selected = marker is None or case_counts[item.function] % marker.args[0] == 0
        case_counts[item.function] += 1
        (selected if is_selected else deselected).append(item)
    config.hook.pytest_deselected(items=deselected)
    items[:] = selected
