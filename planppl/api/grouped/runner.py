"""Runs inference on groups, in this process or in a pool of local processes."""

import contextlib
import math
import threading
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import NamedTuple
lazy from concurrent.futures import BrokenExecutor

lazy import joblib

from planppl.api.call_options import CallOptions
from planppl.api.data_source import create_inputs
from planppl.api.exceptions import convert_exception
from planppl.api.loaded_program import LoadedProgram
from planppl.api.prediction_runs import PredictionRunner
from planppl.api.preparation import prepare_run
from planppl.api.results.groups import GroupResult, GroupResults
from planppl.api.results.posterior import Posterior
from planppl.data.table import Table
from planppl.diagnostics import Error
from planppl.inference.execution.inputs import InputTables
from planppl.inference.methods.dispatch import run_inference
from planppl.inference.options import InferenceOptions
from planppl.inference.result import InferenceResult
from planppl.support.garbage_collection import reduce_gc_frequency
from planppl.tracer.interpreter.builtin_functions import CsvFile

MIN_PARALLEL_WORK_SECONDS = 2.0  # estimated remaining work that justifies the start-up time of processes
MIN_MEASUREMENT_SECONDS = 0.1  # completed work from which that estimate is trusted
# From this particle count, one run keeps every core busy, and several runs might not fit in memory.
MAX_MULTIPROCESS_PARTICLES = 200_000
BATCHES_PER_WORKER = 8  # more batches balance the load better, and cost more messages

type GroupBatch = Sequence[tuple[str, Table]]  # the key and the rows of each group


class GroupJob(NamedTuple):
    """Everything that a worker process needs, except the rows of the groups."""

    job_id: str
    loaded: LoadedProgram
    keyword_options: Mapping[str, object]
    loaded_files: dict[CsvFile, Table]  # the program's tables other than the main data


class GroupRunner:
    """Runs the groups of a job, which share one plan check and the traced and compiled steps."""

    def __init__(self, job: GroupJob) -> None:
        call = self._call = CallOptions(job.keyword_options)
        self.job = job
        self.options = call.inference_options
        self.prepared_run = prepare_run(job.loaded, call.explicit_options, has_data=True)
        self.prediction_runner = PredictionRunner(job.loaded, call, self.prepared_run)
        self._inputs = self._create_inputs()

    def _create_inputs(self) -> InputTables:
        inputs = create_inputs(self.job.loaded, None, self._call)
        inputs.loaded_files = self.job.loaded_files
        return inputs

    def load_rows(self, rows: Table) -> InputTables:
        """Return new inputs with `rows` as the main data."""
        inputs = self._create_inputs()
        inputs.replace_main_data(rows)
        return inputs

    def run_isolated(self, rows: Table, options: InferenceOptions | None = None) -> InferenceResult:
        """Run inference on `rows` with new inputs, so that later groups do not invalidate the result."""
        return run_inference(self.prepared_run.problem, self.load_rows(rows), options or self.options)

    def run_group(self, rows: Table) -> GroupResult:
        """Return the posterior of `rows` without its particles, or the error that the run raised."""
        try:
            self._inputs.replace_main_data(rows)
            inference_result = run_inference(self.prepared_run.problem, self._inputs, self.options)
            posterior = Posterior(
                inference_result, self.prepared_run, self.options, self._inputs.summarize_data()
            )
            self.prepared_run = self.prepared_run._replace(check_seconds=0.0)  # only one group reports it
            posterior.release_particles()
            if self._call.has_predictive:
                self.prediction_runner.attach_to_posterior(posterior, lambda: self._inputs)
                posterior.enable_predictive()
            return posterior
        except Error as error:
            return type(error)(*error.diagnostics)  # a copy has no traceback, which would retain the run
        except Exception as exception:
            self._inputs = self._create_inputs()  # the cached steps may be inconsistent
            return convert_exception(exception)


class _WorkerState(threading.local):
    """The runner of a worker thread's latest job, which later batches of that job reuse."""

    runner: GroupRunner | None = None


_worker_state = _WorkerState()


@reduce_gc_frequency()
def run_batch(job: GroupJob, batch: GroupBatch) -> GroupResults:
    """Return the result of each group in `batch`. This is the task that a worker executes."""
    runner = _worker_state.runner
    if runner is None or runner.job.job_id != job.job_id:
        runner = _worker_state.runner = GroupRunner(job)
    return {key: runner.run_group(rows) for key, rows in batch}


def split_into_batches(groups: GroupBatch, worker_count: int) -> list[GroupBatch]:
    """Split `groups` into at most `BATCHES_PER_WORKER * worker_count` consecutive batches."""
    batch_size = max(1, math.ceil(len(groups) / (BATCHES_PER_WORKER * worker_count)))
    return [groups[start : start + batch_size] for start in range(0, len(groups), batch_size)]


def run_groups_locally(runner: GroupRunner, groups: GroupBatch) -> Generator[GroupResults]:
    """Yield the results of `groups` as they complete.

    The first groups run in this process. The rest go to a process pool if those predict enough work.
    """
    core_count = runner.options.threads
    pool_result_keys = set[str]()
    completed_row_count = 0
    remaining_row_count = sum(len(rows) for _, rows in groups)
    work_seconds = 0.0  # excludes compilation, which later groups do not repeat
    for index, (key, rows) in enumerate(groups):
        if key in pool_result_keys:
            continue
        start_time = time.perf_counter()
        result = runner.run_group(rows)
        work_seconds += time.perf_counter() - start_time
        yield {key: result}

        completed_row_count += len(rows)
        remaining_row_count -= len(rows)
        if not isinstance(result, Posterior):
            continue
        work_seconds -= result.timing["compile_s"]
        worker_count = min(core_count, len(groups) - index - 1)
        if (
            worker_count > 1
            and result.particles < MAX_MULTIPROCESS_PARTICLES
            and work_seconds > MIN_MEASUREMENT_SECONDS
            and work_seconds * remaining_row_count > MIN_PARALLEL_WORK_SECONDS * completed_row_count
        ):
            worker_options = {**runner.job.keyword_options, "threads": core_count // worker_count}
            job = runner.job._replace(keyword_options=worker_options)
            for batch_results in _run_in_process_pool(job, groups[index + 1 :], worker_count):
                pool_result_keys.update(batch_results)
                yield batch_results
            core_count = 1  # if the pool broke, the groups that it left run in this process


def _run_in_process_pool(job: GroupJob, groups: GroupBatch, worker_count: int) -> Iterator[GroupResults]:
    """Yield the results of `groups` by batch. Stops early, without an error, if a worker is killed."""
    tasks = (joblib.delayed(run_batch)(job, batch) for batch in split_into_batches(groups, worker_count))
    process_count = min(worker_count, joblib.cpu_count())  # which respects a container's CPU quota
    pool = joblib.Parallel(process_count, return_as="generator_unordered", batch_size=1, max_nbytes=None)
    with contextlib.suppress(BrokenExecutor):
        yield from pool(tasks)
