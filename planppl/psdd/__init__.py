"""Probabilistic sentential decision diagrams (PSDDs; Kisa, Van den Broeck, Choi and Darwiche, KR 2014).

A PSDD is a distribution over Boolean vectors that assigns zero probability to every state that violates a
constraint. The imports are lazy, so that importing this package loads neither NumPy nor oxidd.
"""

lazy from planppl.psdd.circuits.vtree import Vtree
lazy from planppl.psdd.formula import Formula
lazy from planppl.psdd.learning.learner import learn
lazy from planppl.psdd.model import Psdd, uniform
lazy from planppl.psdd.storage import load

__all__ = ["Formula", "Psdd", "Vtree", "learn", "load", "uniform"]
