"""Caches the syntax trees of valid programs, so that a repeated command need not load the parser.

A tree is stored as a pickle, so each caller gets a copy that it may change. The disk cache is private to its
owner, and holds executable code anyway.
"""

import ast
import contextlib
import hashlib
import pickle
import sys
from functools import cache
from pathlib import Path

from planppl.frontend.sources import get_resource_directory
from planppl.support import disk_cache

# The trees that one process keeps, and may write to disk: those of its first programs and their imports. A
# process that parses more has repaid the loading of the parser.
MAX_CACHED_TREES = 32
MAX_CACHED_TEXT_LENGTH = 100_000  # in characters; it bounds the size of an entry

_pickled_trees: dict[str, bytes] = {}  # by source text


@cache
def _compute_parser_digest() -> bytes:
    """Return a hash of the Python version, the grammar's tables and the sources of this package."""
    digest = hashlib.sha256(sys.version.encode())
    for path in (
        get_resource_directory("grammar") / "tables.json",
        *sorted(Path(__file__).parent.glob("*.py")),
    ):
        digest.update(path.read_bytes())
    return digest.digest()


def _make_entry_name(text: str) -> str:
    return hashlib.sha256(_compute_parser_digest() + text.encode(errors="surrogatepass")).hexdigest() + ".ast"


def load_tree(text: str) -> ast.Module | None:
    """Return a copy of the tree that was stored for `text`, or None."""
    if (pickled := _pickled_trees.get(text) or disk_cache.read_entry(_make_entry_name(text))) is None:
        return None
    if len(_pickled_trees) < MAX_CACHED_TREES:
        _pickled_trees[text] = pickled
    tree: ast.Module = pickle.loads(pickled)
    return tree


def store_tree(text: str, tree: ast.Module) -> None:
    """Store `tree` for `text`, unless this process has cached `MAX_CACHED_TREES` or `tree` is too big."""
    if len(_pickled_trees) < MAX_CACHED_TREES and len(text) <= MAX_CACHED_TEXT_LENGTH:
        with contextlib.suppress(RecursionError):
            _pickled_trees[text] = pickle.dumps(tree)
            disk_cache.write_entry(_make_entry_name(text), _pickled_trees[text])
