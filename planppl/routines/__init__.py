"""Precompiled numerical routines, for computations that are too long to trace operation by operation.

A `*_native` module emits the native code of a routine, and `libraries` loads it. The arguments of a routine
are called *cells*; `ir.dataflow.Routine` describes the calling convention.
"""
