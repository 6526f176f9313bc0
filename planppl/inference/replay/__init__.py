"""Evaluates a program's likelihood as a function of given values for some of its draws.

A *guided draw* is one whose value a method may supply. Its *address* is its call path and loop iteration, and
its *coordinate* is its value on an unconstrained scale. A *chain* is one assignment of coordinates, and a
*replay* is a pass that evaluates many chains in one population.
"""
