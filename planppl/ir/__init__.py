"""The intermediate representation (IR): a scalar dataflow graph, its opcodes, and the steps made of it.

A value is *uniform* if all particles share it, and *varying* if each particle has its own.
"""
