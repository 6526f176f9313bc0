"""With `by`, each group's result equals that of a run on its rows alone, in whichever process it runs."""

import json
import os
import subprocess
import sys
import time

import pandas as pd
import psutil
import pytest
from pytest import approx
lazy from distributed import LocalCluster

import planppl
from planppl.api.grouped import dask_backend, runner
from tests.api.models import LEVEL, VOLATILITY, assert_close, compute_level_posterior, generate_rows

OPTIONS = {"particles": 30, "seed": 5, "forecast": 1}
DATA = [row | {"tag": f"g{index % 12}"} for index, row in enumerate(generate_rows(96))]
DATA[5]["y"] = "oops"


def summarize_groups(groups):
    """Return the summary of each of `groups`, without its timing."""
    return {key: summary | {"timing": None} for key, summary in groups.to_dict()["groups"].items()}


@pytest.fixture(scope="module")
def local_groups():
    return planppl.loads(VOLATILITY).run(DATA, by="tag", **OPTIONS)


def test_group_equals_a_run_on_its_rows(local_groups):
    assert list(summarize_groups(local_groups)) == [f"g{index}" for index in range(12)]
    for key in ("g0", "g4", "g11"):
        separate_run = planppl.loads(VOLATILITY).run([row for row in DATA if row["tag"] == key], **OPTIONS)
        assert_close(summarize_groups(local_groups)[key], separate_run.to_dict() | {"timing": None})
        assert local_groups[key].draws(3)[1] == approx(separate_run.draws(3)[1])


def test_failed_group_does_not_affect_other_groups(local_groups):
    assert list(local_groups.errors) == ["g5"] and len(local_groups) == 11 and "g5" not in local_groups
    message = local_groups.diagnostics[0].message
    assert "in group `g5`" in message and "'oops'" in message
    with pytest.raises(planppl.Error, match="oops"):
        local_groups["g5"]


def test_group_column_need_not_be_selected_by_read_csv(tmp_path):
    (tmp_path / "all.csv").write_text("shop,y\n1,2\n2,9\n1,4\n")
    model = planppl.loads(LEVEL + "infer(level, read_csv('all.csv', columns=['y']))", directory=tmp_path)
    groups = model.run(by="shop")
    assert_close(
        {key: posterior.result for key, posterior in groups.items()},
        {"1": compute_level_posterior([2, 4]), "2": compute_level_posterior([9])},
    )
    assert list(groups.to_frame()["group"]) == ["1"] * 3 + ["2"] * 2
    assert model.run(pd.DataFrame({"y": [], "shop": []}), by="shop").to_dict() == {"groups": {}}


def test_process_pool_matches_local_run(local_groups, monkeypatch):
    monkeypatch.setattr(runner, "MIN_PARALLEL_WORK_SECONDS", -1.0)
    monkeypatch.setattr(runner, "MIN_MEASUREMENT_SECONDS", -1.0)
    groups = planppl.loads(VOLATILITY).run(DATA, by="tag", threads=2, **OPTIONS)
    assert_close(summarize_groups(groups), summarize_groups(local_groups))


@pytest.fixture(scope="module")
def client():
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **settings) as cluster,
        cluster.get_client() as client,
    ):
        yield client


@pytest.mark.timeout(120)
def test_dask_worker_needs_no_data_files(client, tmp_path):
    (tmp_path / "prior.csv").write_text("mean\n8\n")
    text = LEVEL.replace("(0, 1)", "(read_csv('prior.csv')[0], 1)").replace("y in", "_, y in")
    model = planppl.loads(text + "infer(level, read_csv('absent.csv'))", directory=tmp_path)

    def remove_prior_file(completed_fraction):
        (tmp_path / "prior.csv").unlink(missing_ok=True)

    data = [{"k": key, "y": 2 * key} for key in range(20)]
    groups = model.run(data, by="k", scheduler=client.scheduler.address, progress=remove_prior_file)
    assert [posterior.result["mean"] for posterior in groups.values()] == approx(
        [4 + key for key in range(20)]
    )


HIDE_PACKAGE = (
    "import sys; names = [name for name in sys.modules if name.startswith('planppl')]; "
    "sys.hidden = dict(zip(names, map(sys.modules.pop, names))); sys.modules['planppl'] = None"
)
RESTORE_PACKAGE = "import sys; del sys.modules['planppl']; sys.modules.update(sys.hidden)"
SIMPLE_DATA = [{"k": key, "y": 1.0} for key in range(40)]


def run_simple_groups(scheduler, **options):
    return planppl.loads(LEVEL.replace("y in", "_, y in")).run(
        SIMPLE_DATA, by="k", scheduler=scheduler, **options
    )


def wait_until(is_done):
    while not is_done():
        time.sleep(0.02)


@pytest.mark.timeout(120)
def test_worker_without_planppl_is_named_and_survives(client, monkeypatch):
    addresses = sorted(client.nthreads())
    client.run(exec, HIDE_PACKAGE, {}, workers=addresses[:1])
    try:
        with pytest.raises(planppl.Error, match=f"the worker {addresses[0]} cannot import planppl"):
            run_simple_groups(client)
        monkeypatch.setattr(dask_backend, "_require_same_installation", lambda client: None)
        errors = run_simple_groups(client).errors  # as if that worker had joined after the check
        assert errors and all("ModuleNotFoundError" in str(error) for error in errors.values())
        assert sorted(client.nthreads()) == addresses
    finally:
        client.run(exec, RESTORE_PACKAGE, {}, workers=addresses[:1])


@pytest.mark.timeout(120)
def test_worker_with_another_version_is_named(client):
    client.run(exec, "import planppl; planppl.__version__ += '.old'", {})
    try:
        with pytest.raises(planppl.Error, match=f"has planppl {planppl.__version__}.old"):
            run_simple_groups(client)
    finally:
        client.run(exec, f"import planppl; planppl.__version__ = {planppl.__version__!r}", {})


@pytest.mark.timeout(120)
def test_scheduler_without_planppl_is_named(tmp_path):
    path = tmp_path / "scheduler.json"
    command = [sys.executable, "-m", "distributed.cli.dask_scheduler", "--host", "127.0.0.1", "--port", "0"]
    command += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", path]
    with subprocess.Popen([*command, "--preload", HIDE_PACKAGE], stderr=subprocess.DEVNULL) as scheduler:
        try:
            wait_until(lambda: path.exists() and path.read_text().endswith("}"))
            with pytest.raises(planppl.Error, match="the scheduler cannot import planppl"):
                run_simple_groups(json.loads(path.read_text())["address"])
        finally:
            scheduler.kill()


@pytest.mark.timeout(120)
def test_interrupt_cancels_the_tasks(client):
    def interrupt(completed_fraction):
        raise KeyboardInterrupt

    tasks = client.cluster.scheduler.tasks
    earlier_keys = set(tasks)  # of other tests, whose futures may not have been collected
    with pytest.raises(KeyboardInterrupt) as raised:  # its traceback keeps the futures alive
        run_simple_groups(client, progress=interrupt)
    wait_until(lambda: len(set(tasks) - earlier_keys) <= 1)  # the task whose result has arrived
    assert raised.traceback


@pytest.mark.timeout(120)
def test_closed_client_is_an_error(client):
    with type(client)(client.scheduler.address, set_as_default=False) as closed_client:
        pass
    with pytest.raises(planppl.Error, match="client is closed"):
        run_simple_groups(closed_client)


@pytest.mark.timeout(120)
def test_killed_dask_worker_loses_no_group(local_groups, client):
    address, process_id = client.run(os.getpid).popitem()
    blocking_task = client.submit(time.sleep, 1, workers=[address])  # so that it dies with queued groups
    fractions_at_kill = []

    def kill_worker_once(completed_fraction):
        if not fractions_at_kill:
            fractions_at_kill.append(completed_fraction)
            psutil.Process(process_id).kill()

    groups = planppl.loads(VOLATILITY).run(
        DATA, by="tag", scheduler=client, progress=kill_worker_once, **OPTIONS
    )
    blocking_task.cancel()
    assert fractions_at_kill[0] < 1
    assert_close(summarize_groups(groups), summarize_groups(local_groups))
