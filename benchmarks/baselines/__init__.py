"""Hand-optimized particle filters in NumPy, Numba, JAX and statsmodels, against which planppl is timed.

Each library is a *peer*. Its module has `prepare_filter(model, rows, particle_count, seed)`, which returns a
function that runs the filter. Nothing here imports planppl, so the peers can have their own environment.
"""
