"""The executors of steps: a NumPy reference, and a native one that interprets or compiles each step."""
