"""Deferred Gaussians: a large linear-Gaussian state is recorded as equations, and solved outside the steps.

Tracing a swap costs time for each edge of the graph. Here a step costs time only for each term that the
program writes, and a native routine does the quadratic work, once the whole system is known.
"""
