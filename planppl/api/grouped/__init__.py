"""Batch runs with `by`. A group is the set of rows that share a value of the group column."""
