"""Ensemble Metropolis-Hastings and tempered SMC over replayed chains, with their evidence and diagnostics."""
