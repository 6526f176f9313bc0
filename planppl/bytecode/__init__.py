"""The register bytecode that the compiler emits and the tracer interprets.

Instructions are laid out in source order and only `BACK_EDGE` jumps backwards. Paths that diverge at a branch
therefore reconverge if the one with the lowest program counter (`pc`) always runs first.
"""
