"""Proposal distributions for the static parameters, fitted to weighted points."""
