"""Runs groups on a Dask cluster. A task contains its rows, so it can be rerun if its worker is lost."""

import contextlib
import logging
import pickle
import pkgutil
from collections.abc import Generator, Iterator
from functools import partial
from typing import Any

import cloudpickle
import distributed

from planppl import __version__
from planppl.api.grouped.runner import GroupBatch, GroupJob, run_batch, split_into_batches
from planppl.api.results.groups import GroupResults
from planppl.diagnostics import Diagnostic, InferenceError, make_error
from planppl.support.option_validation import make_option_error

_dask: Any = distributed  # its client has no annotations, so `mypy --strict` would reject each call

CONNECT_TIMEOUT_SECONDS = 10
MIN_ASSUMED_WORKERS = 4  # batches are sized for at least this many worker threads, since more may join

# The version, and then a name whose module imports the dependencies of a task.
_PROBED_ATTRIBUTES = frozendict(
    {"planppl:__version__": __version__, f"{run_batch.__module__}:__name__": run_batch.__module__}
)


def run_groups_on_cluster(scheduler: object, job: GroupJob, groups: GroupBatch) -> Generator[GroupResults]:
    """Yield the results of `groups` by batch, as they complete. `scheduler` is an address or a client."""
    batches_by_future: dict[distributed.Future[GroupResults], GroupBatch] = {}

    # A worker shuts down if it cannot unpickle a task. Dask pickles a local function by value, so this one
    # needs no planppl, and a worker that has joined without it only fails the task.
    def run_pickled_call(payload: bytes) -> object:
        return pickle.loads(payload)()

    def cancel_tasks() -> None:
        if batches_by_future and client.status == "running":
            client.cancel(list(batches_by_future))

    with _open_client(scheduler) as client, contextlib.ExitStack() as stack:
        _require_same_installation(client)
        stack.callback(cancel_tasks)  # after an interrupt
        completed_futures = _dask.as_completed(loop=client.loop)

        def submit_batch(batch: GroupBatch) -> None:
            payload = cloudpickle.dumps(partial(run_batch, job, batch))
            future = client.submit(partial(run_pickled_call, payload), pure=False)
            batches_by_future[future] = batch
            completed_futures.add(future)

        worker_count = max(sum(client.nthreads().values()), MIN_ASSUMED_WORKERS)
        for batch in split_into_batches(groups, worker_count):
            submit_batch(batch)
        for future in completed_futures:
            batch = batches_by_future.pop(future)
            try:
                results = future.result()
            except Exception as exception:
                if len(batch) > 1 and client.status == "running" and not future.cancelled():
                    for group in batch:  # retry separately, so that only the faulty group fails
                        submit_batch([group])
                    continue
                diagnostic = Diagnostic(
                    "cluster-failure", f"the cluster could not run this group: {exception!r}"
                )
                results = {key: InferenceError(diagnostic) for key, _ in batch}
            yield results


def _require_same_installation(client: Any) -> None:
    """Raise `cluster-mismatch` unless the scheduler and each worker have this version of planppl."""
    # The standard library resolves these names, since any function of planppl would need the package.
    for name, expected in _PROBED_ATTRIBUTES.items():
        results = client.run(pkgutil.resolve_name, name, on_error="return")
        results = {f"the worker {address}": result for address, result in sorted(results.items())}
        try:
            results["the scheduler"] = client.run_on_scheduler(pkgutil.resolve_name, name)
        except (ImportError, AttributeError) as error:
            results["the scheduler"] = error
        for process, result in results.items():
            if isinstance(result, ImportError | AttributeError):
                problem = f"cannot import planppl ({result})"
            elif isinstance(result, str) and result != expected:
                problem = f"has planppl {result}"
            else:
                continue  # this includes a worker that has just been lost, whose tasks Dask moves
            message = (
                f"{process} {problem}: install planppl {__version__} on the scheduler and on every worker"
            )
            raise make_error("cluster-mismatch", message)


@contextlib.contextmanager
def _open_client(scheduler: object) -> Iterator[Any]:
    """Provide `scheduler` itself if it is a client, or else a temporary client for that address."""
    if isinstance(scheduler, distributed.Client):
        if scheduler.status != "running":
            raise make_error(
                "no-scheduler", f"the Dask client is {scheduler.status}: pass one that is running"
            )
        yield scheduler
        return
    if not isinstance(scheduler, str) or not scheduler:
        raise make_option_error("scheduler", "the address of a Dask scheduler, or a client", scheduler)
    with contextlib.ExitStack() as stack:
        logger = logging.getLogger("distributed.client")  # its tracebacks duplicate our diagnostics
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        try:
            client = _dask.Client(scheduler, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, ValueError, AssertionError) as error:
            message = f"cannot reach a Dask scheduler at {scheduler}: {error}"
            raise make_error("no-scheduler", message) from None
        stack.callback(client.close)
        yield client
