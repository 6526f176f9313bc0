"""Implements the language's operations on traced values: arithmetic, sequences, arrays and merging.

An operation acts on all running particles at once and records its IR nodes and checks in a `Trace`. Where it
cannot, it raises a `ControlSignal`, and the interpreter resolves that and runs the instruction again. The
checker calls the same functions, so they also accept its abstract lists and vectors.
"""
