"""A saved state that is damaged, or comes from a different run, is rejected with the reason."""

import contextlib
import json
import random
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

import planppl
from planppl.persistence.envelope import encode_envelope
from planppl.persistence.json_values import DamagedStateError, decode_array, encode_array
from tests.api.models import LEVEL, VOLATILITY, assert_close, compute_level_posterior, generate_rows

# LEVEL with the observation variance as the parameter `noise`.
NOISY = LEVEL.replace("data)", "data, noise=1)").replace("(x, 1)", "(x, noise)")


@pytest.fixture
def state_path(tmp_path):
    planppl.loads(NOISY).run([2, 4], save_state=tmp_path / "state", particles=5)
    return tmp_path / "state"


@pytest.mark.parametrize(
    ("text", "options", "reason"),
    [
        (NOISY.replace("(0, 1)", "(0, 2)"), {}, "another program"),
        (NOISY, {"plan": {"x": "sample"}}, "another plan: it had `x=auto`"),
        (NOISY, {"engine": "ds"}, "another engine: it had `ssi`"),
        (NOISY, {"arg": {"noise": 2}}, "another set of arguments"),
        (NOISY, {"particles": 6}, "`--particles 5`"),
        (NOISY, {"method": "importance"}, "`--method pf`"),
    ],
)
def test_state_of_a_different_run_is_rejected(state_path, text, options, reason):
    with pytest.raises(planppl.Error, match=reason):
        planppl.loads(text).run([6], resume=state_path, **options)


def test_comments_and_formatting_may_change(state_path):
    text = "# A level.\n" + NOISY.replace("noise=1):", 'noise = 1):\n    """Said."""\n')
    posterior = planppl.loads(text).run([6], resume=state_path)
    assert posterior.result == approx(compute_level_posterior([2, 4, 6]))


@pytest.mark.parametrize(
    ("corrupt", "reason"),
    [
        (lambda data: data[: len(data) // 2], "damaged or cut short"),
        (lambda data: data.replace(b'"counter":', b'"counter":1'), "damaged or cut short"),
        (lambda data: data.replace(b'"version":2', b'"version":9', 1), "format version 9"),
        (lambda data: b"\x80\x04K\x01.", "is not a planppl state"),
        (lambda data: b"", "is not a planppl state"),
    ],
)
def test_damaged_file_is_rejected(state_path, corrupt, reason):
    state_path.write_bytes(corrupt(state_path.read_bytes()))
    with pytest.raises(planppl.Error, match=reason):
        planppl.loads(NOISY).run([6], resume=state_path)


def test_failed_run_keeps_the_previous_state(state_path):
    original_bytes = state_path.read_bytes()
    with pytest.raises(planppl.Error, match="the text"):
        planppl.loads(NOISY).run([6, "x"], resume=state_path, save_state=state_path)
    assert state_path.read_bytes() == original_bytes


def test_new_rows_may_reorder_columns(tmp_path):
    model = planppl.loads(LEVEL.replace("for y in", "for y, _ in"))
    for name, text in {"a": "y,z\n2,0\n4,0\n", "b": "Z,Y\n0,6\n", "c": "u,v\n6,0\n"}.items():
        (tmp_path / name).write_text(text)
    model.run(tmp_path / "a", save_state=tmp_path / "state")
    posterior = model.run(tmp_path / "b", resume=tmp_path / "state")
    assert posterior.result == approx(compute_level_posterior([2, 4, 6]))
    with pytest.raises(planppl.Error, match="no column `y`"):
        model.run(tmp_path / "c", resume=tmp_path / "state")


def test_violations_and_warnings_survive_a_resume(tmp_path):
    text = """
def model(data):
    x:symbolic = sample(Gaussian(0, 1))
    side = 1 if x > 0 else -1
    q:sample = sample(InvGamma(1, 1))
    for y in data:
        observe(Gaussian(side, q), y)
    return q
"""
    model, state_path, data = planppl.loads(text), tmp_path / "state", [0.1, 4, -3] * 20
    uninterrupted = model.run(data, force=True, particles=20, seed=1)
    model.run(data[:50], force=True, particles=20, seed=1, save_state=state_path)
    resumed = model.run(data[50:], force=True, resume=state_path)
    assert resumed.violations == uninterrupted.violations == [{"variable": "x", "line": 3}]
    assert (resumed.plan, resumed.exact) == (uninterrupted.plan, False)
    assert resumed.explanation[:2] == uninterrupted.explanation[:2]
    assert resumed.warnings == uninterrupted.warnings and uninterrupted.warnings[0]["code"] == "collapsed"


VERSION_1_PROGRAM = """
def model(data):
    k = sample(Categorical([0.25, 0.75]))
    p = sample(Beta(1, 1))
    x = sample(Gaussian(0, 1))
    coin:sample = sample(Bernoulli(0.5))
    path, seen = [], {"first": None}
    for t, (y, tag) in enumerate(data):
        if seen["first"] is None:
            seen["first"] = tag
        observe(Gaussian(x, 1), y)
        observe(Bernoulli(p), y > 3)
        observe(Bernoulli(0.5 if k == 0 else 0.25), True)
        path.append(x + t)
    return path, p, k, seen["first"], 0 * coin
"""


def test_version_1_state_is_readable():
    """The file was saved after the rows (2, "a") and (4, "b"). A new format must still read such files."""
    posterior = planppl.loads(VERSION_1_PROGRAM).run(
        [(6, "c")], resume=Path(__file__).with_name("state-1.json")
    )
    path, p, k, first, _ = posterior.result
    assert_close(path, [{"mean": 3.0 + t, "sd": 0.5} for t in range(3)])
    assert (p["mean"], k["mean"], first, posterior.particles) == (approx(3 / 5), approx(3 / 11), "a", 2)


def mutate_json(value, rng):
    """Return a copy of the JSON `value` in which one random node is changed."""
    if isinstance(value, list | dict) and value and rng.random() < 0.93:
        copy = value.copy()
        key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
        copy[key] = mutate_json(copy[key], rng)
        return copy
    with contextlib.suppress(DamagedStateError):
        if len(numbers := decode_array(value, np.float64)):
            numbers[rng.randrange(len(numbers))] = rng.choice([-1, 0, 1, 2.5, 7, 1e9, np.nan, np.inf])
            return encode_array(numbers[: len(numbers) - (rng.random() < 0.1)], np.float64)
    return rng.choice(
        [None, True, -1, 0, 1, 2, 5, 99, 2**70, 0.5, "", "lane", [], {}, [value], [value, value]]
    )


def count_rejected_mutations(model, data, path, seed, count):
    """Resume from `count` mutations of a state, each with a valid checksum; return how many are rejected."""
    model.run(data[:-3], save_state=path, particles=8, seed=1)
    content = json.loads(path.read_bytes())["content"]
    rng = random.Random(seed)
    rejected_count = 0
    for _ in range(count):
        section = rng.choice(
            ["filters"] * 6 + ["cells", "cells", "options", "header", "columns", "identity", "library"]
        )
        path.write_bytes(encode_envelope(content | {section: mutate_json(content[section], rng)}))
        try:
            model.run(data[-3:], resume=path, forecast=1).to_dict()
        except planppl.Error:
            rejected_count += 1
    return rejected_count


def test_mutated_state_gives_a_result_or_a_user_error(tmp_path):
    assert (
        count_rejected_mutations(planppl.loads(VOLATILITY), generate_rows(9), tmp_path / "state", 0, 120) > 30
    )


def test_state_survives_a_change_of_the_standard_library(tmp_path, monkeypatch):
    for module in "planppl.frontend.loader", "planppl.persistence.state_file":
        monkeypatch.setattr(f"{module}.get_resource_directory", lambda name: tmp_path)
    text = "from priors import prior\n" + LEVEL.replace("sample(Gaussian(0, 1))", "prior()")
    library, state_path = tmp_path / "priors.ppl", tmp_path / "state"
    library.write_text("def prior():\n    return sample(Gaussian(0, 1))")
    planppl.loads(text).run([2], save_state=state_path)
    library.write_text("def prior(var=9):\n    x = sample(Gaussian(0, var))\n    return x")
    planppl.loads(text).run([4], resume=state_path, save_state=state_path)
    posterior = planppl.loads(text).run([6], resume=state_path)
    assert posterior.result == approx(compute_level_posterior([2, 4, 6]))
    assert [warning["code"] for warning in posterior.warnings] == ["older-library"]
