"""The output formats of `planppl run`, on fixed summaries."""

import json
import math

from planppl.cli.commands.run import create_result_writer
from planppl.cli.output import structured_writers


def make_leaf(mean):
    return {"mean": mean, "sd": 0.5, "quantiles": {"0.9": mean + 1}}


SUMMARY = {
    "log_evidence": -1.5,
    "ess": 9.25,
    "exact": False,
    "result": [{"mean": make_leaf(1.0), "sd": make_leaf(2.0)}, "=cmd"],
    "yields": [make_leaf(4.0)],
    "plan": {"x": "symbolic", "q": "sample"},
}


def capture_output(capsys, output_format, summary, streamed=()):
    """Return the lines that a writer prints for the batches of yields in `streamed`, then `summary`."""
    writer = create_result_writer(output_format, [0.9], "groups" in summary)
    for batch in streamed:
        writer.add_yields(batch)
    writer.write_summary(summary)
    return capsys.readouterr().out.splitlines()


def test_json_and_jsonl_put_streamed_yields_first(capsys):
    yields = [make_leaf(3.0), make_leaf(4.0)]
    [line] = capture_output(capsys, "json", SUMMARY, [yields[:1]])
    assert json.loads(line) == {**SUMMARY, "yields": yields}
    summary_fields = {key: value for key, value in SUMMARY.items() if key != "yields"}
    assert list(map(json.loads, capture_output(capsys, "jsonl", SUMMARY, [yields[:1]]))) == [
        *yields,
        summary_fields,
    ]


def test_json_is_strict_and_ascii(capsys):
    for text in "plain", "é\x9b", "\ud800":
        [line] = capture_output(capsys, "json", {"result": [math.inf, text]})
        assert line.isascii() and json.loads(line) == {"result": [None, text]}


def test_csv_has_a_row_for_each_leaf(capsys):
    assert capture_output(capsys, "csv", SUMMARY, [[make_leaf(3.0)]]) == [
        "part,step,path,mean,sd,q0.9,text",
        "yield,0,,3.0,0.5,4.0,",
        "yield,1,,4.0,0.5,5.0,",
        "result,,[0].mean,1.0,0.5,2.0,",
        "result,,[0].sd,2.0,0.5,3.0,",
        "result,,[1],,,,'=cmd",
        "log_evidence,,,-1.5,,,",
    ]


def test_failed_group_is_listed_with_the_other_groups(capsys):
    groups = {"groups": {"=a": {"error": {"status": 3, "message": "no weight"}}, "[b]": SUMMARY}}
    assert capture_output(capsys, "csv", groups)[1:3] == [
        "'=a,error,,,,,,no weight",
        "[b],yield,0,,4.0,0.5,5.0,",
    ]
    assert [json.loads(line)["group"] for line in capture_output(capsys, "jsonl", groups)] == ["=a", "[b]"]


def test_csv_of_long_series_is_the_same_by_columns_and_by_leaves(capsys, monkeypatch):
    items = [{"=a,b": [make_leaf(float(step)), make_leaf(-1.0)], "sd": make_leaf(2.5)} for step in range(40)]
    summary = {
        "log_evidence": -1.5,
        "result": {'"x"': items, "y": make_leaf(1.0), "z": [*items, None], "w": [make_leaf(1.0)] * 41},
        "yields": items,
        "index": [f"2024-{step}" for step in range(40)],
    }

    def write_csv():
        writer = create_result_writer("csv", [0.9], False)
        writer.has_index, writer.remaining_labels = True, {"": iter(summary["index"])}
        writer.write_summary(summary)
        return capsys.readouterr().out.splitlines()

    lines = write_csv()
    assert 'result,,"""x""[39].=a,b[0]",39.0,0.5,40.0,,2024-39' in lines
    assert 'yield,7,"\'=a,b[1]",-1.0,0.5,0.0,,2024-7' in lines
    monkeypatch.setattr(structured_writers, "try_split_columns", lambda *arguments: None)
    monkeypatch.setattr(structured_writers, "MIN_BULK_ROWS", math.inf)
    assert lines == write_csv()
