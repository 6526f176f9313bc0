"""The cache of syntax trees spares a repeated command the parser, and never changes a tree."""

import ast
import os

import pytest

from planppl.diagnostics import Error, Source
from planppl.frontend import parse_source
from planppl.frontend.parsing import lark_parser, tree_cache

SOURCE = Source("model.ppl", "def f(é):\n    return 'ü' + é\n")


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("PLANPPL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tree_cache, "_pickled_trees", {})
    return tmp_path / "cache"


def test_new_process_gets_an_equal_tree_without_the_parser(monkeypatch):
    expected = ast.dump(tree := parse_source(SOURCE), include_attributes=True)
    tree.body.clear()
    tree_cache._pickled_trees.clear()
    monkeypatch.setattr(lark_parser, "load_parser", None)
    for _ in range(2):
        tree = parse_source(SOURCE)
        assert ast.dump(tree, include_attributes=True) == expected
        tree.body.clear()


def test_damaged_entry_is_parsed_again(cache_directory):
    expected = ast.dump(parse_source(SOURCE))
    (entry,) = cache_directory.iterdir()
    entry.write_bytes(entry.read_bytes().replace(b"Add", b"Sub"))
    tree_cache._pickled_trees.clear()
    assert ast.dump(parse_source(SOURCE)) == expected


def test_only_the_first_valid_programs_are_stored(cache_directory, monkeypatch):
    monkeypatch.setattr(tree_cache, "MAX_CACHED_TREES", 2)
    for _ in range(2):
        with pytest.raises(Error):
            parse_source(Source("model.ppl", "x = 1 << 2 &\n"))
    for number in range(4):
        assert parse_source(Source("model.ppl", f"x = {number}\n")).body[0].value.value == number
    assert len(os.listdir(cache_directory)) == 2
