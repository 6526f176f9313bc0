"""Hamiltonian Monte Carlo (Neal, 2011) on a `LogDensity`, with one chain in each lane of a vector."""
