"""Parsing: from source text to a tree of Python's `ast` nodes, within the subset that planppl supports."""
