"""Transformations of the AST that run before lowering."""
