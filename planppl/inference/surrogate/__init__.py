"""The surrogate smoother: Gaussian states under non-conjugate observations or nonlinear means.

The traced steps of such a model form a state-space model, whose state is the varying slots and whose noise is
the standard normal draws. A *factor* is a Gaussian surrogate for one weight, as a function of a *predictor*.
"""
