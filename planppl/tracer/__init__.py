"""The tracer, which defines the semantics of the bytecode for both the checker and inference.

It executes a program on symbolic values, one step at a time. A step starts from a shape, which is the program
state with its numbers replaced by slots, and records the operations on those slots as IR until the next step
boundary. The host supplies the inputs: data in a run, and abstract values in the checker.

Each subpackage imports only those after it: `constraints`, `interpreter`, `primitives`, `operations`,
`history` and `core`.
"""
