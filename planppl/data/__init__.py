"""Reads a model's data from files and Python objects, and stores it in the heap that steps load from.

Importing this package, or `cell_kinds`, does not import NumPy.
"""
