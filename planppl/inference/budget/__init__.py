"""Accounting for methods with several passes: the work budget, the pilot run and the Monte Carlo error.

*Work* is the machine-independent cost that `execution.cost_model` defines, so a seed gives the same sequence
of passes on any machine.
"""
