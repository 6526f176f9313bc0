"""Intern the PSDDs of a running program by their JSON text.

A graph node refers to its PSDD by that text, which is plain data, so a shape that contains it can be saved.
"""

from collections.abc import Hashable
from functools import cached_property, lru_cache

from planppl.diagnostics import Source, make_error
from planppl.psdd import storage
from planppl.psdd.circuits import queries
from planppl.psdd.circuits.circuit import MAX_CIRCUIT_ELEMENTS
from planppl.psdd.formula import Formula
from planppl.psdd.model import Psdd

# Bounds the memory of the cache. An evicted PSDD is parsed again from its text.
MAX_INTERNED_PSDDS = 64


class InternedPsdd:
    """Hold the JSON text of a PSDD, and cache its parsed form and the results of conditioning it."""

    def __init__(self, json_text: str) -> None:
        self.json_text = json_text
        self._conditioning_cache: dict[Hashable, tuple[InternedPsdd | None, float]] = {}

    @staticmethod
    def from_psdd(psdd: Psdd) -> InternedPsdd:
        """Intern `psdd`. Raise `Error` if it has more than `MAX_CIRCUIT_ELEMENTS` elements."""
        if psdd.elements > MAX_CIRCUIT_ELEMENTS:
            message = (
                f"a PSDD in a program is limited to {MAX_CIRCUIT_ELEMENTS:,} elements, "
                f"but this has {psdd.elements:,}"
            )
            if len(psdd.circuits) > 1:
                message += "; learn it with fewer `circuits`"
            raise make_error("too-large", message)
        interned = intern_psdd(storage.encode_json(psdd))
        interned.psdd = psdd
        return interned

    @cached_property
    def psdd(self) -> Psdd:
        """The model, parsed from `json_text` unless `from_psdd` supplied it."""
        return storage.parse_psdd(Source("a saved PSDD", self.json_text))

    @cached_property
    def _model_counts(self) -> list[int]:
        return list(map(queries.count_models, self.psdd.circuits))

    def condition_on(self, formula: Formula) -> tuple[InternedPsdd | None, float]:
        """Return the PSDD given `formula`, and the log-probability of `formula`.

        The PSDD is None if `formula` is impossible, and `self` if it is certain.
        """
        key = formula.structural_key
        if key not in self._conditioning_cache:
            psdd, log_probability = self.psdd.conjoin(formula)
            conditioned = None if psdd is None else InternedPsdd.from_psdd(psdd)
            if conditioned and conditioned._model_counts == self._model_counts:
                conditioned, log_probability = self, 0.0
            self._conditioning_cache[key] = conditioned, log_probability
        return self._conditioning_cache[key]


@lru_cache(maxsize=MAX_INTERNED_PSDDS)
def intern_psdd(json_text: str) -> InternedPsdd:
    """Return the shared `InternedPsdd` for `json_text`, without parsing it."""
    return InternedPsdd(json_text)
