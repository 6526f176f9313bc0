"""Benchmarks of planppl. Run each from the repository root as `python -m benchmarks.NAME`; see README.md."""
