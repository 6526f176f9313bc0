"""Dicts keyed by data cells, `unique`, and plans on comprehensions, against closed forms."""

import numpy as np
import pytest

import planppl

COMPREHENSION = "effect:symbolic = {firm: sample(Gaussian(mu, 2)) for firm in KEYS}"
LOOP = """effect = {}
    for firm in KEYS:
        value:symbolic = sample(Gaussian(mu, 2))
        effect[firm] = value"""
HIERARCHY = """
def model(rows):
    mu:symbolic = sample(Gaussian(0, 4))
    DEFINITION
    for row in rows:
        observe(Gaussian(effect[row.firm], 1), row.y)
    return effect
"""
ON_DEMAND = """
def model(rows):
    mu:symbolic = sample(Gaussian(0, 4))
    effect = {}
    for row in rows:
        if row.firm not in effect:
            value:symbolic = sample(Gaussian(mu, 2))
            effect[row.firm] = value
        observe(Gaussian(effect[row.firm], 1), row.y)
        yield mu
    return effect
"""
UNIQUE_FIRMS = "unique(row.firm for row in rows)"


def generate_panel(firms, row_count):
    rng = np.random.default_rng(1)
    return [{"firm": firms[rng.integers(len(firms))], "y": rng.normal()} for _ in range(row_count)]


def assert_matches_closed_form(result, rows, firms):
    """Assert that `result` has the keys `firms` in order, and the Gaussian posterior given `rows`."""
    design = np.array([[row["firm"] == firm for firm in firms] for row in rows], float)
    covariance = np.linalg.inv(np.linalg.inv(4 + 2 * np.eye(len(firms))) + design.T @ design)
    assert list(result) == list(map(str, firms))
    assert [item["mean"] for item in result.values()] == pytest.approx(
        covariance @ design.T @ [row["y"] for row in rows]
    )
    assert [item["sd"] for item in result.values()] == pytest.approx(np.diag(covariance) ** 0.5)


@pytest.mark.parametrize(
    ("definition", "keys", "firms", "row_count"),
    [
        (COMPREHENSION, UNIQUE_FIRMS, ["b", "a", "é"], 12),
        (COMPREHENSION, f"sorted({UNIQUE_FIRMS})", [f"firm {index}" for index in range(12)], 90),
        (LOOP, UNIQUE_FIRMS, list(range(1990, 2000)), 30),
    ],
)
def test_hierarchy_keyed_by_cells_is_exact(definition, keys, firms, row_count):
    rows = generate_panel(firms, row_count)
    model = planppl.loads(HIERARCHY.replace("DEFINITION", definition).replace("KEYS", keys))
    posterior = model.run(rows, particles=1)
    expected_firms = list(dict.fromkeys(row["firm"] for row in rows))
    assert posterior.exact
    assert_matches_closed_form(
        posterior.result, rows, sorted(expected_firms) if "sorted" in keys else expected_firms
    )


def test_keys_added_by_a_stream_survive_a_saved_state(tmp_path):
    rows = generate_panel(["b", "a", "c"], 12)
    model = planppl.loads(ON_DEMAND)
    stream = model.stream(particles=1)
    stream.feed(rows[:5])
    stream.save_state(tmp_path / "state")
    resumed = model.stream(resume=tmp_path / "state")
    resumed.feed(rows[5:])
    assert_matches_closed_form(
        resumed.finish().result, rows, list(dict.fromkeys(row["firm"] for row in rows))
    )


def test_unknown_key_is_an_error_that_names_the_cell():
    source = HIERARCHY.replace("DEFINITION", COMPREHENSION).replace("KEYS", str(list("abcdefghij")))
    with pytest.raises(planppl.Error, match=r"row 2 .*not a key"):
        planppl.loads(source).run([{"firm": "j", "y": 1}, {"firm": "k", "y": 1}])


def test_checker_rejects_a_nonlinear_use_of_a_keyed_variable():
    report = planppl.loads("""
def model(firms, firm):
    effect:symbolic = {key: sample(Gaussian(0, 1)) for key in firms}
    observe(Gaussian(exp(effect[firm]), 1), 1)
""").check()
    assert [diagnostic.variable for diagnostic in report.diagnostics] == ["effect"]


@pytest.mark.parametrize(
    ("annotation", "plan", "expected_encoding"),
    [(":symbolic", None, "symbolic"), (":sample", None, "sample"), ("", {"xs": "sample"}, "sample")],
)
def test_plan_applies_to_each_item_of_a_comprehension(annotation, plan, expected_encoding):
    model = planppl.loads(f"""
def model(ys):
    xs{annotation} = [sample(Gaussian(0, 1)) for _ in ys]
    for x, y in zip(xs, ys):
        observe(Gaussian(x, 1), y)
    return xs[-1]
""")
    posterior = model.run([1.0] * 100, plan=plan, particles=2000, seed=1)
    assert list(posterior.to_dict()["plan"].values()) == [expected_encoding]
    assert posterior.result == pytest.approx({"mean": 0.5, "sd": 0.5**0.5}, abs=0.06)


def test_closures_survive_a_saved_state(tmp_path):
    model = planppl.loads("""
def make_filter(drift):
    x = sample(Gaussian(0, 10))
    def update(y):
        nonlocal x
        x = sample(Gaussian(x, drift))
        observe(Gaussian(x, 1), y)
        return x
    return update

def model(ys):
    update, scale = make_filter(0.5), lambda value: 2 * value
    for y in ys:
        yield scale(update(y))
""")
    ys = [0.5, 1.0, None, 2.5, 2.0, 1.5]
    stream = model.stream(particles=1)
    stream.feed(ys[:3])
    stream.save_state(tmp_path / "state")
    assert model.stream(resume=tmp_path / "state").feed(ys[3:]) == stream.feed(ys[3:])


def test_unique_reads_data_after_the_particles_have_split():
    model = planppl.loads("""
def model(rows):
    counts = []
    for _ in rows:
        if sample(Bernoulli(0.5)):
            counts.append(1)
        distinct = unique(row.firm for row in rows)
    return distinct, len(counts)
""")
    rows = [{"firm": firm, "y": 0} for firm in "bab"]
    assert model.run(rows, particles=20, seed=1).result[0] == ["b", "a"]


def test_dates_are_sorted_by_time_and_a_missing_cell_passes_through_round(tmp_path):
    (tmp_path / "rows.csv").write_text("day,y\n13/01/2020,1.4\n02/03/2020,\n25/02/2020,2.6\n")
    model = planppl.loads("""
def model(rows):
    values = [round(row.y) for row in sorted(rows, key=lambda row: row.day)]
    return [value for value in values if value is not None], sorted(row.day for row in rows)
""")
    values, days = model.run(tmp_path / "rows.csv", particles=1).result
    assert [value["mean"] for value in values] == [1, 3]
    assert days == ["13/01/2020", "25/02/2020", "02/03/2020"]
