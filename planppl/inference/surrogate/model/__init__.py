"""Extracts a state-space model from the traced steps of a program."""
