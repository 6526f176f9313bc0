"""Static analyses of the AST and of bytecode. None of them changes its input."""
