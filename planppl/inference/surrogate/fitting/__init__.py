"""Fits Gaussian surrogates to a state-space model, with scan programs over many lanes."""
