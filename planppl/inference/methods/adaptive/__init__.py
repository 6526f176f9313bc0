"""Adaptive inference, the default run: it chooses a strategy and a particle count from a pilot run."""
