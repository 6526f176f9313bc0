"""Semi-symbolic inference: one graph of random variables for all particles, and the exact rules on it.

A distribution (`nodes`) has parameters that are `expressions` over earlier variables. A *swap* reverses one
edge by Bayes's rule (`conjugacy`, `finite_tables`), and a *hoist* swaps a distribution with all its ancestors
to obtain its marginal (`hoisting`). Where no swap applies, the engine (`graph`, `engines`) samples a
variable.
"""
