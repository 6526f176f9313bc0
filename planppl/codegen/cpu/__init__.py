"""Emitters of the CPU code: the driver, the vector VM, and each step's kernel and fused loop.

A function that takes `LlvmValue` arguments emits code, and its docstring describes what that code does.
"""
