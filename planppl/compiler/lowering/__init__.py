"""Lowering from the AST to bytecode.

Saved states refer to instructions, registers, spans and sites by their order of creation, so a change to that
order needs a new version of the state format.
"""
