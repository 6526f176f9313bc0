"""The automatic plan: its selection, its limits, and its posterior in each kind of run."""

from pathlib import Path

import numpy as np
import pytest
from scipy import special, stats

import planppl
from planppl.checker import analysis_passes, automatic_plan
from planppl.persistence.envelope import decode_envelope, encode_envelope

LOCAL_LEVEL = """
def model(rows):
    q = sample(InvGamma(3, 2))
    r = sample(InvGamma(3, 2))
    x = sample(Gaussian(0, 25))
    for row in rows:
        x = sample(Gaussian(x, q))
        observe(Gaussian(x, r), row.y)
    return x
"""
AUTOMATIC_PLAN = {"q": "sample", "r": "sample", "x": "symbolic"}
OBSERVATIONS = [0.3, 1.9, 1.1, 3.2, 2.4, 4.9, 4.1, 3.0, 5.2, 6.6, 5.1, 7.3]
ROWS = [{"site": "north", "y": y} for y in OBSERVATIONS]
TRACKER_PATH = Path(__file__).parents[2] / "examples" / "tracker.ppl"


def integrate_local_level():
    """Return the log evidence and the last mean of `LOCAL_LEVEL`, by quadrature over a Kalman filter."""
    log_variances, spacing = np.linspace(-5, 5, 201, retstep=True)
    q, r = np.meshgrid(np.exp(log_variances), np.exp(log_variances))
    prior = stats.invgamma(3, scale=2)
    log_weights = prior.logpdf(q) + prior.logpdf(r) + np.log(q * r * spacing**2)
    mean, variance = 0.0, 25.0
    for y in OBSERVATIONS:
        variance = variance + q
        log_weights += stats.norm.logpdf(y, mean, np.sqrt(variance + r))
        gain = variance / (variance + r)
        mean, variance = mean + gain * (y - mean), (1 - gain) * variance
    log_evidence = special.logsumexp(log_weights)
    return log_evidence, np.sum(np.exp(log_weights - log_evidence) * mean)


def load_model(parameters, loop_body):
    """Return a model that runs `parameters`, creates `x`, and then runs `loop_body` for each row."""
    lines = [*parameters, "x = sample(Gaussian(0, 25))", "for row in rows:"]
    lines += [f"    {line}" for line in loop_body]
    return planppl.loads("def model(rows):\n" + "".join(f"    {line}\n" for line in lines))


@pytest.fixture
def analyzed_plans(monkeypatch):
    """Return a list that receives the plan of each fixpoint analysis."""
    plans = []
    analysis_class = analysis_passes.FixpointAnalysis

    def record_analysis(bytecode, settings, *arguments):
        plans.append(settings.plan)
        return analysis_class(bytecode, settings, *arguments)

    monkeypatch.setattr(analysis_passes, "FixpointAnalysis", record_analysis)
    return plans


def run_stream(model, **options):
    stream = model.stream(**options)
    stream.feed(ROWS)
    return stream.finish()


@pytest.mark.parametrize(
    "run_model",
    [
        pytest.param(lambda model: model.run(ROWS, seed=1), id="default"),
        pytest.param(lambda model: model.run(ROWS, seed=1, particles=20_000), id="filter"),
        pytest.param(lambda model: model.run(ROWS, seed=1, force=True), id="force"),
        pytest.param(lambda model: model.run(ROWS, seed=1, by="site")["north"], id="groups"),
        pytest.param(lambda model: run_stream(model, seed=1, particles=20_000), id="stream"),
    ],
)
def test_run_uses_checked_plan_and_matches_quadrature(run_model):
    model = planppl.loads(LOCAL_LEVEL)
    posterior = run_model(model)
    expected_log_evidence, expected_mean = integrate_local_level()
    assert posterior.plan == model.check().plan == AUTOMATIC_PLAN
    assert posterior.log_evidence == pytest.approx(expected_log_evidence, abs=0.1)
    assert posterior.result["mean"] == pytest.approx(expected_mean, abs=0.03)


def test_resumed_run_keeps_automatic_plan(tmp_path, monkeypatch):
    model, state_path = planppl.loads(LOCAL_LEVEL), tmp_path / "saved.state"
    expected = run_stream(model, seed=1, particles=500)
    model.run(ROWS[:5], seed=1, particles=500, save_state=state_path)
    monkeypatch.setattr(automatic_plan, "MAX_SEARCH_WORK", 0)  # a new search would keep the greedy order
    actual = model.run(ROWS[5:], resume=state_path)
    assert actual.plan == AUTOMATIC_PLAN
    assert actual.log_evidence == pytest.approx(expected.log_evidence)
    assert "automatic plan" in actual.explanation[0]


@pytest.mark.parametrize("records_anonymous", [True, False])
def test_resumed_run_reports_anonymous_parameter(records_anonymous, tmp_path):
    model = planppl.loads(LOCAL_LEVEL.replace("q = sample(InvGamma(3, 2))", "q = 1 / sample(Gamma(3, 2))"))
    state_path = tmp_path / "saved.state"
    model.run(ROWS, seed=1, particles=50, save_state=state_path)
    if not records_anonymous:  # as in a state of 0.1.0
        _, content = decode_envelope(state_path.read_bytes())
        content["filters"][""]["records_anonymous"] = False
        state_path.write_bytes(encode_envelope(content))
    assert model.run(resume=state_path).plan == {"q#1": "sample", "r": "sample", "x": "symbolic"}


@pytest.mark.parametrize(
    ("annotations", "expected_plan"),
    [
        ({"x": "sample"}, {"q": "symbolic", "r": "symbolic", "x": "sample"}),
        ({"r": "symbolic"}, {"q": "symbolic", "r": "symbolic", "x": "sample"}),
        ({"q": "sample"}, AUTOMATIC_PLAN),
    ],
)
def test_annotations_override_automatic_plan(annotations, expected_plan):
    model = planppl.loads(LOCAL_LEVEL)
    assert model.run(ROWS, plan=annotations, particles=8, seed=1).plan == expected_plan
    report = model.check(plan=annotations)
    assert report.satisfiable
    assert [report.plan[name] == "symbolic" for name in expected_plan] == [
        choice == "symbolic" for choice in expected_plan.values()
    ]


@pytest.mark.parametrize("engine", ["ds", "bp", "none"])
def test_other_engines_run_no_search(engine, analyzed_plans):
    planppl.loads(LOCAL_LEVEL).run(ROWS, engine=engine, particles=8, seed=1)
    assert analyzed_plans == []


def test_fully_annotated_program_is_analyzed_once(analyzed_plans):
    assert planppl.load(TRACKER_PATH).check().satisfiable
    assert len(analyzed_plans) == 1


def test_exact_program_runs_only_prefix_analysis(analyzed_plans):
    model = load_model([], ["x = sample(Gaussian(x, 1))", "observe(Gaussian(x, 1), row.y)"])
    assert model.run(ROWS).exact
    assert len(analyzed_plans) == 1


def test_parameter_stays_symbolic_if_state_is_sampled_anyway():
    model = load_model(
        ["q = sample(InvGamma(3, 2))"], ["x = sample(Gaussian(x, q))", "observe(Poisson(exp(x)), row.y)"]
    )
    assert model.check().plan["q"] == "symbolic"


def test_redundant_blocking_parameter_stays_symbolic():
    model = load_model(
        ["mu = sample(Gaussian(0, 1))", "phi = sample(Gaussian(0, 1))"],
        ["x = sample(Gaussian(mu + phi * (x - mu), 1))", "observe(Gaussian(x, 1), row.y)"],
    )
    assert model.check().plan == {"mu": "symbolic", "phi": "sample", "x": "symbolic"}


def test_conjugate_common_scale_stays_exact():
    source = LOCAL_LEVEL.replace("Gaussian(0, 25)", "Gaussian(0, 25 * r)").replace("(x, q)", "(x, 0.5 * r)")
    assert planppl.loads(source).run(ROWS, seed=1).exact


def test_anonymous_parameters_are_sampled_and_reported():
    model = load_model(
        ["loading = abs(sample(Gaussian(0, 1)))", "noises = [sample(InvGamma(3, 2)) for _ in range(2)]"],
        ["x = sample(Gaussian(x, noises[0]))", "observe(Gaussian(loading * x, noises[1]), row.y)"],
    )
    posterior = model.run(ROWS, particles=8, seed=1)
    assert (
        posterior.plan == model.check().plan == {"loading#1": "sample", "noises#1": "sample", "x": "symbolic"}
    )
    assert posterior.explanation[1].startswith("`noises#1` was sampled by the automatic plan")


def test_plan_option_accepts_anonymous_variable():
    model = load_model(["bias = abs(sample(Gaussian(0, 1)))"], ["observe(Gaussian(x + bias, 1), row.y)"])
    report = model.check(plan={"bias#1": "symbolic"})
    assert report.satisfiable is False
    assert report.diagnostics[0].fix.plan == {"bias#1": "sample"}


@pytest.mark.parametrize(
    "transition",
    ["x = step(x)", "x, _ = split(x)", "new = step(x); x = new", "x = abs(sample(Gaussian(x, 1)))"],
)
def test_state_with_only_symbolic_initial_value_is_dynamic(transition):
    model = planppl.loads(f"""
def step(previous):
    value = sample(Gaussian(previous, 1))
    return value

def split(previous):
    return step(previous), 0

def model(rows):
    x = sample(Gaussian(0, 1))
    offset = sample(Gaussian(0, 1))
    for row in rows:
        {transition.replace("; ", "\n        ")}
        observe(StudentT(3, x, 1), row.y)
        offset = offset + x
""")
    posterior = model.run(ROWS, particles=8, seed=1)
    for plan in model.check().plan, posterior.plan:
        assert (plan["x"], plan["offset"]) == ("dynamic", "symbolic")
    assert any(line.startswith("`x` was exact only initially") for line in posterior.explanation)


def test_work_limit_keeps_greedy_order(monkeypatch):
    monkeypatch.setattr(automatic_plan, "MAX_SEARCH_WORK", 1)
    model = planppl.loads(LOCAL_LEVEL)
    assert model.check().plan["q"] == model.run(ROWS, particles=8, seed=1).plan["q"] == "symbolic"


@pytest.mark.parametrize(
    ("source", "expected_plan"),
    [
        pytest.param(
            """
def model(series):
    for readings in series:
        r = sample(InvGamma(2, 1))
        x = sample(Gaussian(0, 1))
        for y in readings:
            x = sample(Gaussian(x, 1))
            observe(Gaussian(x, r), y)
""",
            {"r": "sample", "x": "symbolic"},
            id="parameter_of_outer_loop",
        ),
        pytest.param(
            """
def advance(x, readings, t, r):
    if t < len(readings):
        state = sample(Gaussian(x, 1))
        observe(Gaussian(state, r), readings[t])
        advance(state, readings, t + 1, r)

def model(readings):
    r = sample(InvGamma(2, 1))
    advance(0, readings, 0, r)
""",
            {"r": "sample", "state": "symbolic"},
            id="recursion",
        ),
        pytest.param(
            """
def model(readings):
    phi = sample(Uniform(-1, 1))
    xs = [sample(Gaussian(0, 1))]
    for y in readings:
        xs.append(sample(Gaussian(phi * xs[-1], 1)))
        observe(Gaussian(xs[-1], 1), y)
""",
            {"phi": "sample", "xs#1": "symbolic", "xs#2": "symbolic"},
            id="anonymous_initial_value",
        ),
        pytest.param(
            """
def model(readings):
    x, q = sample(Gaussian(0, 1)), sample(InvGamma(2, 1))
    for y in readings:
        x = x + sample(Gaussian(0, q))
        observe(Gaussian(x, 1), y)
""",
            {"x#1": "symbolic", "q#1": "sample", "x#2": "symbolic"},
            id="tuple_assignment",
        ),
    ],
)
def test_states_stay_symbolic_in_other_styles(source, expected_plan):
    assert planppl.loads(source).check().plan == expected_plan
