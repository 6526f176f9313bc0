"""A batch run, a streamed run, and a saved and resumed run give the same result."""

import collections

import numpy as np
import pytest
from pytest import approx
from scipy import stats

import planppl
from planppl.data import stream_heap
from planppl.inference.streaming import series_filter
from tests.api.models import LEVEL, VOLATILITY, assert_close, compute_level_posterior, generate_rows

MODELS = {
    "history": VOLATILITY,
    "early yields and enumerate": """
def model(data):
    x = sample(Gaussian(0, 1))
    yield x
    for t, (y, z, tag) in enumerate(data):
        yield t
        x = sample(Gaussian(x + z, 1 + t))
        observe(Gaussian(x, 1), y)
        yield {"x": x, "tag": tag, "y": y}
    yield "end"
    return x
""",
    "zip and a held row": """
def model(data):
    p = sample(Beta(1, 1))
    first, last = None, None
    for k, row in zip(range(1000), data):
        if first is None:
            first = row
        if last is not None:
            observe(Bernoulli(p), row.tag == "t1" or last.z > first.z)
        last = row
        yield p, first.tag
    return p, first.z, last.z, last.tag
""",
    "a row that differs between particles": """
def model(data):
    kept, seen = None, False
    for row in data:
        swap:sample = sample(Bernoulli(0.1))
        if not seen:
            kept, seen = row, True
        if swap:
            kept = row
        observe(Gaussian(kept.z, 4), row.y)
        yield kept.z
    return kept.z
""",
    "cells in a history": """
def model(data):
    x = sample(Gaussian(0, 1))
    path = []
    for y, z, tag in data:
        x = sample(Gaussian(x, 1))
        observe(Gaussian(x, 1), y)
        path.append((tag, y, x))
    return path
""",
    "subpopulations": """
def model(data):
    stack = []
    for row in data:
        grows:sample = sample(Bernoulli(0.5))
        if grows and len(stack) < 2:
            stack.append(1)
        elif stack:
            stack.pop()
        observe(Gaussian(len(stack), 2), row.y)
        yield len(stack)
    return stack
""",
    "a static parameter that is sampled in the loop": """
def model(data):
    r = sample(InvGamma(1, 1))
    yield 1
    for row in data:
        observe(Gaussian(0, r + 1), row.y)
        yield r
    return r
""",
    "an early return with a history": VOLATILITY.replace("yield h", "if len(path) == 9:\n            break"),
    "particles that return at different steps": """
def model(data):
    seen = []
    for row in data:
        observe(Gaussian(len(seen), 2), row.y)
        stops:sample = sample(Bernoulli(0.03))
        if stops:
            seen.append(1)
            break
    return seen
""",
    "estimated yields": """
def model(data):
    x = sample(Gaussian(0, 1))
    for row in data:
        observe(Gaussian(x, 1), row.y)
        yield tanh(x)
    return x
""",
}
OPTIONS = {"particles": 40, "seed": 3}


def summarize_run(posterior, earlier_yields=()):
    """Return the summary of `posterior` without its timing, and with `earlier_yields` before its own."""
    fields = posterior.to_dict()
    return fields | {"yields": [*earlier_yields, *fields["yields"]], "timing": None}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.subsampled(2)
def test_batch_streamed_and_resumed_runs_agree(name, tmp_path, monkeypatch):
    monkeypatch.setattr(stream_heap, "_MIN_COMPACTION_CELLS", 10)
    model, data, state_path = planppl.loads(MODELS[name]), generate_rows(45), tmp_path / "state"
    batch = summarize_run(model.run(data, **OPTIONS))

    stream = model.stream(**OPTIONS)
    yields = [*stream.feed(data[start : start + 4]) for start in range(0, 45, 4)]
    assert_close(summarize_run(stream.finish(), yields), batch)

    first_row_count = 0 if name == "history" else 1
    model.run(data[:first_row_count], save_state=state_path, **OPTIONS)
    model.run(data[first_row_count:33], resume=state_path, save_state=state_path)
    resumed = summarize_run(model.run(data[33:], resume=state_path))
    if resumed["yields"]:
        assert_close(resumed["yields"], batch["yields"][-len(resumed["yields"]) :])
    assert_close(resumed | {"yields": []}, batch | {"yields": []})


@pytest.mark.parametrize(
    "name", [name for name in MODELS if "zip" not in name]
)  # it reads a row one row late
def test_skipped_rows_leave_no_trace(name, monkeypatch):
    monkeypatch.setattr(stream_heap, "_MIN_COMPACTION_CELLS", 10)
    monkeypatch.setattr(series_filter, "CHECKPOINT_INTERVAL_ROWS", 4)
    model, data = planppl.loads(MODELS[name]), generate_rows(45)
    expected = summarize_run(model.run(data, **OPTIONS))
    for index in 44, 21, 20, 20, 1:
        data.insert(index, {"y": "oops", "z": "oops", "tag": "bad"})
    stream = model.stream(on_error="skip", **OPTIONS)
    stream.warm_up(data[0])
    yields = [*stream.feed(data[start : start + 7]) for start in range(0, len(data), 7)]
    actual = summarize_run(stream.finish(), yields)
    assert actual["warnings"].pop(0)["code"] == "skipped-row"
    assert_close(actual, expected)


def test_live_diagnostics_describe_the_latest_row():
    stream = planppl.loads(LEVEL).stream(on_error="skip")
    assert stream.last_log_likelihood is None
    stream.feed([2, 4, 0, 1])
    assert stream.last_log_likelihood == approx(stats.norm(1.5, 1.25**0.5).logpdf(1)) and stream.ess == 1
    row = ["oops"]
    assert stream.step(row) is None and [warning["code"] for warning in stream.warnings] == ["skipped-row"]
    assert stream.last_log_likelihood == approx(stats.norm(1.5, 1.25**0.5).logpdf(1)) and stream.rows == 4


@pytest.mark.parametrize("name", ["history", "subpopulations", "early yields and enumerate"])
def test_warm_up_needs_no_example_row(name):
    stream = planppl.loads(MODELS[name]).stream(**OPTIONS)
    stream.warm_up()
    step_cache = stream._series.online_filter.step_cache
    step_count = len(step_cache.cached_steps)
    for row in generate_rows(3)[:1]:
        stream.step(row)
    assert len(step_cache.cached_steps) == step_count and stream.rows == 1


def test_step_returns_its_yield_and_draws_do_not_affect_the_filter():
    model, data = planppl.loads(MODELS["estimated yields"]), generate_rows(6)
    stream = model.stream(**OPTIONS)
    yields = []
    for row in data:
        yields.append(stream.step(row))
        assert stream.draws(5).shape == (5,)
    assert_close(yields, model.run(data, **OPTIONS).yields)


def test_draws_are_joint_and_available_before_the_first_row():
    stream = planppl.loads(LEVEL.replace("    for", "    yield x, 2 * x\n    for")).stream(seed=1)
    x, doubled = stream.draws(4000)
    assert doubled == approx(2 * x) and (x.mean(), x.std()) == approx((0, 1), abs=0.06)
    assert stream.step(4.0) == approx(compute_level_posterior([4]))
    assert stream.draws(4000).mean() == approx(2, abs=0.05)
    posterior = stream.finish()
    assert posterior.particles == 1 and len(posterior.yields) == 1


def test_rows_after_an_early_return_are_ignored(tmp_path):
    model = planppl.loads(LEVEL.replace("yield x", "yield x\n        if y > 5:\n            break"))
    stream = model.stream(save_state=tmp_path / "state")
    assert_close(
        [stream.step(y) for y in (2, 6, 1)],
        [compute_level_posterior([2]), compute_level_posterior([2, 6]), None],
    )
    assert stream.has_returned and stream.finish().result == approx(compute_level_posterior([2, 6]))
    assert model.run([1], resume=tmp_path / "state").result == approx(compute_level_posterior([2, 6]))


@pytest.mark.parametrize("row_count", [3, 40])
def test_read_csv_columns_apply_to_streamed_rows(row_count):
    model = planppl.loads(LEVEL + "infer(level, read_csv('absent.csv', columns=['z']))")
    data, stream = generate_rows(row_count), model.stream()
    expected = compute_level_posterior([row["z"] for row in data])
    assert [stream.step(row) for row in data][-1] == approx(expected)
    assert model.run(data).result == model.stream().feed(data)[-1] == approx(expected)


def test_bad_row_is_located_and_earlier_yields_are_kept():
    stream = planppl.loads(LEVEL).stream()
    stream.feed([2, 4])
    with pytest.raises(planppl.Error, match="row 4 is the text 'x'"):
        stream.feed([6, "x", 8])
    assert_close(stream.take_yields(), [compute_level_posterior([2, 4, 6])])
    with pytest.raises(planppl.Error, match="has failed"):
        stream.step(1)


@pytest.mark.parametrize("statement", ["n = len(data)", "n = data[0]", "n = [y for y in data]"])
def test_stream_must_be_read_by_one_loop(statement):
    with pytest.raises(planppl.Error, match="only by one `for`"):
        stream = planppl.loads(LEVEL.replace("    for", f"    {statement}\n    for")).stream()
        stream.feed([1, 2])
        stream.finish()


def test_heap_compaction_keeps_only_live_cells():
    stream = planppl.loads(MODELS["zip and a held row"].replace("1000", "10**6")).stream()
    batch = generate_rows(2000)
    for _ in range(30):
        stream.feed(batch)
    assert len(stream._inputs.cells.get_table("kind")) < 40_000
    assert [summary["mean"] for summary in stream.finish().result[1:3]] == [batch[0]["z"], batch[-1]["z"]]


def test_saved_state_excludes_the_forecast(tmp_path):
    model = planppl.loads(LEVEL.replace("observe", "x = sample(Gaussian(x, 1))\n        observe"))
    state_path = tmp_path / "state"
    model.run(np.array([1.0, 2.0]), save_state=state_path, forecast=3)
    resumed = model.run([3.0], resume=state_path, forecast=2)
    uninterrupted = model.run([1, 2, 3], forecast=2)
    assert_close([resumed.result, resumed.yields], [uninterrupted.result, uninterrupted.yields[2:]])
    without_rows = model.run(resume=state_path, forecast=1)
    assert without_rows.warnings[0]["code"] == "no-new-rows"
    assert without_rows.result == approx(model.run([1, 2, None]).result)


@pytest.mark.parametrize("name", MODELS)
def test_streamed_groups_match_batch_groups(name, tmp_path, monkeypatch):
    monkeypatch.setattr(stream_heap, "_MIN_COMPACTION_CELLS", 10)
    model, data, state_path = planppl.loads(MODELS[name]), generate_rows(45), tmp_path / "state"
    data[-1]["tag"] = "late"
    options = OPTIONS | {"by": "tag"}
    stream = model.stream(**options)
    yields = collections.defaultdict(list)
    for start in range(0, 44, 4):
        if start == 24:
            stream.save_state(state_path)
            stream = model.stream(resume=state_path, by="tag")
        for group, new_yields in stream.feed(data[start : start + 4]).items():
            yields[group] += new_yields
    stream.push_rows(data[-1:])
    groups, batch = stream.finish(), model.run(data, **options)
    assert list(groups) == list(batch) and len(groups) == 4
    for group in batch:
        assert_close(summarize_run(groups[group], yields[group]), summarize_run(batch[group]))


def test_failed_group_spares_other_groups_and_prevents_only_the_save_of_a_file_run(tmp_path):
    model, state_path = planppl.loads(LEVEL.replace("y in", "_, y in")), tmp_path / "state"
    model.run([{"k": "a", "y": 2}, {"k": "b", "y": 4}], by="k", save_state=state_path)
    original_bytes = state_path.read_bytes()
    model.run([{"k": "a", "y": "oops"}, {"k": "b", "y": 6}], by="k", resume=state_path, save_state=state_path)
    assert state_path.read_bytes() == original_bytes
    stream = model.stream(by="k", resume=state_path, save_state=state_path)
    with pytest.raises(planppl.Error, match="oops"):
        stream.step({"k": "a", "y": "oops"})
    assert stream.step({"y": 6, "k": "b"}) == approx(compute_level_posterior([4, 6]))
    groups = stream.finish()
    assert (list(groups), list(groups.errors)) == (["b"], ["a"])
    resumed = model.run(by="k", resume=state_path)
    assert_close([resumed[key].result for key in "ab"], [compute_level_posterior(ys) for ys in ([2], [4, 6])])
    with pytest.raises(planppl.Error, match="it had `--by k`"):
        model.stream(resume=state_path)


def test_row_fields_are_aligned_with_the_saved_header(tmp_path):
    model = planppl.loads(LEVEL.replace("for y in", "for y, _ in"))
    model.run([{"y": 2, "z": 0}], save_state=tmp_path / "state")
    stream = model.stream(resume=tmp_path / "state")
    stream.step({"z": 0, "y": 4})
    assert stream.feed([{"z": 0, "y": 6}] * 40)[-1] == approx(compute_level_posterior([2, 4] + [6] * 40))
