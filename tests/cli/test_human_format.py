"""The tables of `planppl run --format human`."""

import math
import sys
from pathlib import Path

import pytest

HELPERS = """
def pair(a, b):
    first, second = a, b
    return first, second

def draw():
    return sample(Gaussian(1, 4))

def emit(level):
    yield level, 2 * level

def model(rows):
    x, v = 1, 2
"""
WALK = """
def walk(rows):
    x = sample(Gaussian(0, 1))
    path = [(0, 0)]
    for row in rows:
        observe(Gaussian(x, 1), row.y)
        path.append((x, row.date.day))
        yield {"now": x}
    return path
"""


def read_tables(result):
    """Return the rows of each table in the output of `result`, with single spaces, by the table's header."""
    assert result.status == 0, result.stderr
    blocks = [
        [" ".join(line.split()) for line in block.splitlines()] for block in result.stdout.split("\n\n")
    ]
    return {block[0]: block[2:] for block in blocks[:-1]}


def write_dated_rows(path, days):
    Path(path).write_text("date,y\n" + "".join(f"2024-01-{day:02},1\n" for day in days))


@pytest.mark.parametrize(
    "body, expected_names",
    [
        ("return pair(x, v)", ["first", "second"]),
        ("return draw(), sample(Beta(1, 1)), sqrt(v)", ["draw", "result[1]", "sqrt(v)"]),
        ("state = pair(x, v); return state", ["state.first", "state.second"]),
        ("state = (x, v); state = (v, x); return state", ["state[0]", "state[1]"]),
        ("if rows: return x, v\n    return x, 0", ["x", "v"]),
        (
            "a = []; b = []; a.append((x, v)); b += [(x, 1)]; return a, b",
            ["a.x[0]", "a.v[0]", "b.x[0]", "b[0][1]"],
        ),
        ("a = []; a.append((x, v)); return {'path': a, 'note': 'text'}", ["x[0]", "v[0]", "note"]),
        ("xs = [x]; yield [(xs[i], xs[i] + v) for i in [0]]", ["yield[0].xs at 0", "yield[0][1] at 0"]),
        ("emit(x)", ["level[0]", "2 * level at 0"]),
    ],
)
def test_rows_have_the_names_of_the_program(run_cli, body, expected_names):
    Path("names.ppl").write_text(f"{HELPERS}    {body}\n")
    [rows] = read_tables(run_cli("run names.ppl --data y.csv --particles 1")).values()
    assert len(rows) == len(expected_names)
    assert all(row.startswith(f"{name} ") for row, name in zip(rows, expected_names, strict=True)), rows


@pytest.mark.parametrize("data", ["days.csv", "-"])
def test_forecast_replaces_the_first_rows(run_cli, data):
    Path("walk.ppl").write_text(WALK)
    write_dated_rows("days.csv", range(1, 16))
    tables = read_tables(run_cli(f"run walk.ppl --data {data} --forecast 14", Path("days.csv").read_text()))
    assert tables["yield date mean sd"][-1] == "now[14] 2024-01-15 0.9375 0.25"
    assert [row.split()[0] for row in tables["yield date mean sd"]] == ["now[12]", "now[13]", "now[14]"]
    assert tables["yield: forecast date mean sd"][2:5] == [
        "now[17] 2024-01-18 0.9375 0.25",
        "... 8 more",
        "now[26] 2024-01-27 0.9375 0.25",
    ]
    assert tables["result date mean sd"][-1] == "row.date.day[15] 2024-01-15 15 0"
    assert tables["result: forecast date mean sd"][0] == "x[16] 2024-01-16 0.9375 0.25"


def test_resumed_yields_keep_their_dates_and_forecast(run_cli):
    Path("walk.ppl").write_text(WALK)
    write_dated_rows("old.csv", range(1, 15))
    write_dated_rows("new.csv", [15])
    run_cli("run walk.ppl --data old.csv --save-state state")
    tables = read_tables(run_cli("run walk.ppl --data new.csv --resume state --forecast 1"))
    assert tables["yield date mean sd"] == ["now[0] 2024-01-15 0.9375 0.25"]
    assert tables["yield: forecast date mean sd"] == ["now[1] 2024-01-16 0.9375 0.25"]


def test_probabilities_are_shown_by_default_and_covariance_on_request(run_cli):
    text = "def model():\n    k = sample({})\n    return k, 2 * k\n"
    Path("few.ppl").write_text(text.format("Bernoulli(0.2)"))
    tables = read_tables(run_cli("run few.ppl --covariance"))
    assert tables["result mean sd P(0) P(1) P(2)"] == ["k 0.2 0.4 0.8 0.2 0", "2 * k 0.4 0.8 0.8 0 0.2"]
    assert tables["result: covariance k 2 * k"] == ["k 0.16 0.32", "2 * k 0.32 0.64"]
    Path("many.ppl").write_text(text.format("RandInt(1, 20)"))
    rows = read_tables(run_cli("run many.ppl"))["probabilities value probability"]
    assert rows[12] == "k 8 others 0.4" and rows[0].endswith(" 0.05")


@pytest.mark.parametrize("is_terminal", [False, True])
def test_text_of_the_user_is_shown_literally(run_cli, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    monkeypatch.setenv("TERM", "dumb")
    keys = ["$a$", "[bold]b", "_c\\n", "\x1b[31md", "売上"]
    Path("keys.ppl").write_text(
        "def model(rows):\n    k = sample(Bernoulli(0.5))\n"
        f"    yield k\n    return {{key: k for key in {keys!r}}}\n"
    )
    Path("groups.csv").write_text("[red]date,g,y\n2024-01-01,[/b]:smile:,1\n")
    output = run_cli("run keys.ppl --data groups.csv --by g --covariance --threads 1").stdout
    assert "\x1b" not in output and "group [/b]:smile:" in output and "[red]date" in output
    for key in keys:
        assert output.count(key.replace("\x1b", "\\x1b")) == 3  # in the result, and twice in its covariance
    if not is_terminal:  # a wide character fills two columns
        narrow_row, wide_row = (output[output.index(f"\n{key}") :].index("0.5") for key in ("$a$", "売上"))
        assert narrow_row == wide_row + 2


@pytest.mark.parametrize("data", ["y.csv", "-"])
def test_predictive_tables_have_the_rows_the_forecast_and_a_summary(run_cli, data):
    Path("y.csv").write_text("[b]$y\n" + "0\n" * 14 + "4\n")
    Path("fixed.ppl").write_text("def model(rows):\n    for y in rows:\n        observe(Gaussian(0, 4), y)\n")
    tables = read_tables(
        run_cli(f"run fixed.ppl --data {data} --predictive --forecast 1", Path("y.csv").read_text())
    )
    rows, forecast_rows, summary_rows = tables.values()
    log_density = -0.5 * math.log(8 * math.pi)
    assert len(rows) == 3 and rows[-1] == f"[b]$y 14 4 0 2 0.97725 {log_density - 2:.6g}"
    assert forecast_rows == ["[b]$y 15 0 2"]
    assert summary_rows == [f"[b]$y 15 {15 * log_density - 2:.6g} 93.3% 4 in row 14"]
