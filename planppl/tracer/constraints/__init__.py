"""The construction of PSDDs in a run, and the tracing of their constraint functions into Boolean formulas."""
