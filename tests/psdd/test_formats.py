"""Reading and writing of model, constraint and vtree files."""

import json
import math
import os
import random
import re

import numpy as np
import pytest
from pytest import approx

from planppl.diagnostics import Error
from planppl.psdd import Vtree, dimacs, learn, load
from tests.fuzzing import FUZZ_CASE_COUNT
from tests.psdd.brute_force import (
    STRUDEL_SEEDS,
    compute_truth_table,
    enumerate_states,
    generate_psdd,
    make_cnf_predicate,
    tabulate_psdd,
)

LOG_HALF = math.log(0.5)
# It has a wrong node count, unordered ids, both forms of `T`, rounded weights and a repeated prime.
PSDD = f"""c a comment
psdd 99
L 7 0 1
L 3 2 2
L 9 2 -2
T 1 4 3 {math.log(0.2)}
T 2 4 3 {math.log(0.3)} {math.log(0.7)}
D 20 3 1 3 1 0.0
D 4 3 1 9 2 0.0
D 0 1 2 7 20 -0.916291 7 4 -0.510826
"""
CNF = "c two clauses\np cnf 4 2\n1\n-2 0 2 3\n0\n"
SDD = "sdd 7\nL 1 0 1\nL 2 4 3\nL 3 0 -1\nF 0\nT 5\nD 6 1 2 1 2 3 0\n"
VTREE = "vtree 7\nL 5 1\nL 1 2\nL 2 3\nL 3 4\nI 4 2 3\nI 6 1 4\nI 0 5 6\n"


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes a file in `tmp_path` and returns its path."""

    def write_content(file_name, text):
        (tmp_path / file_name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / file_name

    return write_content


@pytest.mark.parametrize("text", [PSDD, "\ufeff" + PSDD.replace("\n", "\r\n").replace(" ", "\t")])
def test_load_accepts_irregular_psdd_text(write_file, text):
    expected = [0, 0, 0, 0, 0.6 * 0.3, 0.6 * 0.7, 0.4 * 0.8, 0.4 * 0.2]
    psdd = load(write_file("a.psdd", text))
    assert np.exp(psdd.log_likelihood(enumerate_states(3))) == approx(expected, rel=1e-5)
    assert tabulate_psdd(psdd).sum() == approx(1, abs=1e-14)


def test_constraint_files_load_as_uniform_models(write_file):
    support = compute_truth_table(4, make_cnf_predicate([[1, -2], [2, 3]]))
    assert tabulate_psdd(load(write_file("a.cnf", CNF))) == approx(support / support.sum())
    assert load(write_file("a.sdd", SDD)).marginals() == approx([1, 0.5, 1])
    assert learn([[1, 0, 1, 1, 0]], write_file("a.sdd", SDD), method="bdd").model_count() == 8
    write_file("a.vtree", VTREE)
    assert load(write_file("a.sdd", SDD)).marginals() == approx([1, 0.5, 1, 0.5])


@pytest.mark.parametrize("file_name", ["model.json", "model.psdd"])
@pytest.mark.parametrize("seed", [*range(20), *STRUDEL_SEEDS])
def test_save_and_load_round_trip(tmp_path, seed, file_name):
    psdd = generate_psdd(seed)
    psdd.save(tmp_path / file_name)
    reloaded = load(tmp_path / file_name)
    assert tabulate_psdd(reloaded) == approx(tabulate_psdd(psdd), rel=1e-12, abs=0)
    assert (reloaded.learned, reloaded.model_count()) == (psdd.learned, psdd.model_count())
    assert [circuit.vtree for circuit in reloaded.circuits] == [circuit.vtree for circuit in psdd.circuits]


def test_saved_vtree_ids_match_saved_circuit(tmp_path):
    psdd = generate_psdd(7)
    psdd.save(tmp_path / "a.psdd")
    psdd.vtree.save(tmp_path / "a.vtree")
    assert Vtree.load(tmp_path / "a.vtree") == psdd.vtree
    vtree_records = map(str.split, (tmp_path / "a.vtree").read_text().splitlines()[1:])
    psdd_records = map(str.split, (tmp_path / "a.psdd").read_text().splitlines()[2:])
    vtree_children = {fields[1]: fields[2:] for fields in vtree_records}
    records_by_id = {fields[1]: fields for fields in psdd_records}
    for tag, _, vtree_id, *operands in records_by_id.values():
        if tag == "D":
            assert vtree_children[vtree_id] == [records_by_id[node_id][2] for node_id in operands[1:3]]
        else:
            assert vtree_children[vtree_id] == [operands[0].lstrip("-")]


@pytest.mark.parametrize("file_name", ["model.json", "model.psdd"])
def test_names_are_escaped_and_other_versions_are_rejected(tmp_path, file_name):
    path = tmp_path / file_name
    learn([{"a\nL 1 1 1": 1, "é": 0}], method="bdd").save(path)
    assert load(path).names == ("a\nL 1 1 1", "é")
    path.write_text(re.sub(r'"version": ?1', '"version":2', path.read_text()))
    with pytest.raises(Error, match="format version 2"):
        load(path)


def test_failed_save_preserves_existing_file(write_file, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    path = write_file("a.psdd", PSDD)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(Error, match="No space"):
        generate_psdd(5).save(path)
    assert path.read_text() == PSDD and os.listdir(path.parent) == ["a.psdd"]


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        (PSDD.replace("3 1 0.0", "3 8 0.0"), 8, "used before it is defined"),
        (PSDD.replace("L 9", "L 3"), 5, "defined twice"),
        (PSDD.replace("-0.510826", "-0.6"), 10, "sum to 0.948"),
        (PSDD.replace("-0.510826", "nan"), 10, "log of a probability"),
        (PSDD.replace("1 9 2", "1 3 2"), 10, "not deterministic"),
        (PSDD.replace("1 9 2", "1 2 9"), 10, "same way"),
        (PSDD.replace("1 9 2", "1 9 3"), 9, "different variables"),
        (PSDD.rpartition("D 0")[0], 9, "does not cover variable 1"),
        (PSDD[:-12], 10, "expected 10 fields"),
        (PSDD.replace("0 1\n", "0 99999999\n"), 3, "at most 10,000"),
        ("p cnf 2 1\n1 3 0\n", 2, "exceeds the 2"),
        ("p cnf 2 2\n1 2 0\n", 1, "declares 2 clauses"),
        ("p cnf 2 2\n1 0\n0\n", 0, "unsatisfiable"),
        (SDD.replace("F 0", "X 0"), 5, "starts with F, T, L or D"),
        ("1,0,1\n", 1, "expected a model"),
        ('{"format": "planppl-psdd", ', 1, "not valid JSON"),
        (b"\x80\x04\x95pickle", 1, "expected a model"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_malformed_file_error_has_line_number(write_file, text, line, message):
    with pytest.raises(Error, match=message) as error_info:
        load(write_file("bad", text))
    assert error_info.value.diagnostics[0].span.line == line


def test_determinism_is_checked_without_separating_variable(write_file):
    prefix = f"psdd 9\nL 0 0 1\nL 1 0 -1\nL 2 2 2\nL 3 2 -2\nL 4 4 3\nD 5 1 2 0 2 {LOG_HALF} 1 3 {LOG_HALF}\n"
    root = f"D 7 3 2 5 4 {LOG_HALF} 6 4 {LOG_HALF}\n"
    assert load(write_file("a", f"{prefix}D 6 1 2 0 3 {LOG_HALF} 1 2 {LOG_HALF}\n{root}")).model_count() == 4
    with pytest.raises(Error, match="not deterministic"):
        load(write_file("a", f"{prefix}D 6 1 2 0 3 {LOG_HALF} 1 3 {LOG_HALF}\n{root}"))


@pytest.mark.parametrize(
    ("variable_count", "expected_order"), [(3, (2, 0, 1)), (4, (2, 3, 0, 1)), (5, (2, 3, 0, 1, 4))]
)
def test_cnf_has_variable_order_of_vtree_beside_it(write_file, variable_count, expected_order):
    write_file("a.vtree", "vtree 7\nL 0 3\nL 2 4\nL 4 1\nL 6 2\nI 1 0 2\nI 5 4 6\nI 3 1 5\n")
    psdd = load(write_file("a.cnf", f"p cnf {variable_count} 1\n1 -3 0\n"))
    assert psdd.vtree.variable_order == expected_order
    assert (
        (tabulate_psdd(psdd) > 0) == compute_truth_table(variable_count, make_cnf_predicate([[1, -3]]))
    ).all()


def test_file_above_size_limit_raises(write_file, monkeypatch):
    monkeypatch.setattr(dimacs, "MAX_FILE_CHARACTERS", 100)
    with pytest.raises(Error, match="is limited to"):
        load(write_file("a.psdd", PSDD))


REPLACEMENT_TOKENS = [
    *"0123456789",
    "-1",
    "-2",
    "1e999",
    "nan",
    "-inf",
    "9" * 5_000,
    "null",
    "true",
    "[]",
    "",
    "\n",
    "D",
    "T",
]


def mutate_text(text, rng):
    tokens = re.split(r"([\s,:\[\]]+)", text)
    for _ in range(rng.choice([1, 1, 2, 4])):
        index = rng.randrange(0, len(tokens), 2)
        tokens[index] = rng.choice(REPLACEMENT_TOKENS if rng.random() < 0.5 else tokens[::2])
    text = "".join(tokens)
    return text[: rng.randrange(len(text))] if rng.random() < 0.05 else text


def test_fuzzed_file_loads_valid_model_or_raises(write_file, tmp_path):
    texts = [PSDD, CNF, SDD]
    for seed, file_name in [(2, "a.psdd"), (12, "a.psdd"), (3, "a.json")]:
        generate_psdd(seed).save(tmp_path / file_name)
        texts.append((tmp_path / file_name).read_text())
    assert json.loads(texts[-1])["version"] == 1
    rng, loaded_count = random.Random(0), 0
    for _ in range(FUZZ_CASE_COUNT):
        write_file("fuzz.vtree", mutate_text(VTREE, rng) if rng.random() < 0.5 else VTREE)
        text = rng.choice(texts)
        try:  # only the SDD has the vtree beside it
            psdd = load(write_file("fuzz.sdd" if text is SDD else "model", mutate_text(text, rng)))
        except Error:
            continue
        loaded_count += 1
        if psdd.variables < 12:
            assert np.allclose(
                np.exp(psdd.log_likelihood(enumerate_states(psdd.variables))), tabulate_psdd(psdd)
            )
    assert loaded_count > 20
