"""The bytecode interpreter: dispatch, calls, divergence, loop unrolling and step boundaries.

The entry point is `dispatch.Interpreter`, whose `trace_step` traces one step.
"""
