"""The default run on reference posteriors, beside NumPyro. Run it as `python -m benchmarks.posteriors`."""
