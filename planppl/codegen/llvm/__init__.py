"""The interface to LLVM: an IR builder, vector math, the JIT compiler and its object cache."""
