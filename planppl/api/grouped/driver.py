"""Splits the data into groups, runs them locally or on Dask, and collects their results.

A group's result equals that of a run on its rows alone, in whichever process it runs.
"""

import contextlib
import os
from collections.abc import Generator
from functools import partial

from planppl.api.call_options import CallOptions
from planppl.api.data_source import load_grouped_tables
from planppl.api.grouped.runner import GroupBatch, GroupJob, GroupRunner, run_groups_locally
from planppl.api.loaded_program import LoadedProgram
from planppl.api.results.groups import GroupResults, Groups
from planppl.api.results.posterior import Posterior
from planppl.diagnostics import Error
from planppl.inference.options import InferenceOptions
from planppl.support.optional_packages import require_package
lazy from planppl.api.grouped.dask_backend import run_groups_on_cluster
lazy from planppl.api.results.plots import save_plots


def run_groups(loaded: LoadedProgram, data: object, call: CallOptions) -> Groups:
    """Run inference on each group of `data`, or of the program's data if it is None."""
    options = call.inference_options
    # Progress is reported here, by group. All groups use one seed, even if it is a random default.
    job_options = {name: value for name, value in call.explicit_options.items() if name != "progress"}
    job_options |= {"seed": options.seed, "predictive": call.has_predictive}
    runner = GroupRunner(GroupJob(os.urandom(8).hex(), loaded, job_options, {}))
    tables = load_grouped_tables(loaded, data, call)

    results: GroupResults = {}
    with contextlib.closing(_schedule_groups(runner, list(tables.items()), call.scheduler)) as batches:
        for batch_results in batches:
            results |= batch_results
            if options.progress:
                options.progress(len(results) / len(tables))
    for key, result in results.items():
        if isinstance(result, Posterior):
            result.rerun_inference = result.run_with_options = partial(runner.run_isolated, tables[key])
            runner.prediction_runner.attach_to_posterior(result, partial(runner.load_rows, tables[key]))

    prepared = runner.prepared_run
    groups = Groups({key: results[key] for key in tables}, prepared.output_names, prepared.warnings)
    if call.plots.has_plot:
        save_plots(groups, call.plots)
    return groups


def _schedule_groups(runner: GroupRunner, groups: GroupBatch, scheduler: object) -> Generator[GroupResults]:
    """Return the results of `groups` in batches, in order of completion."""
    if scheduler is None:
        return run_groups_locally(runner, groups)
    require_package("distributed", "`scheduler`")
    if groups:
        # A run on one row loads the program's other tables into the job, so that workers need no files.
        _, rows = groups[0]
        with contextlib.suppress(Error):
            runner.run_isolated(rows.select_rows(slice(1)), InferenceOptions(particles=1, seed=0))
    job = runner.job._replace(keyword_options={"threads": 1, **runner.job.keyword_options})
    return run_groups_on_cluster(scheduler, job, groups)
