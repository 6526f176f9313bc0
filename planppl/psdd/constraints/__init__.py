"""Compilation of constraints to binary decision diagrams."""
