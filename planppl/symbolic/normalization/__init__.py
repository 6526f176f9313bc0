"""Normalize the symbolic state at a step boundary, so that successive steps can reuse one trace.

`elimination` and `masked_choices` bound the size of the graph and of its expressions. `canonical_order` fixes
the order of its Gaussians. `shapes` then separates its structure, in the types of `shape_types`, from its
numbers.
"""
