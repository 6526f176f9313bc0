"""Native code generation. A step is lowered to linear IR, which the vector VM interprets or LLVM compiles.

Native code stores a particle batch as *rows* of one float per particle: row 0 holds the log-weights, and row
1 + k holds varying slot k. An *extra row* is scratch space for a varying result outside the state.
"""
