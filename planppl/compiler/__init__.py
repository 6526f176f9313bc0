"""The compiler from a checked program to bytecode: `analysis`, then `passes` on the AST, then `lowering`."""

lazy from planppl.compiler.lowering.functions import compile_program

__all__ = ["compile_program"]
