"""The log posterior density of a program's continuous parameters, with its gradient in reverse mode.

A *parameter* is a drawn continuous variable, and every other variable must stay symbolic. Its *coordinate* is
its value on an unconstrained scale, and a *point* has one coordinate for each parameter. Control flow
depends only on the data, so it is recorded once, and then swept forward and backward for many points.
"""
