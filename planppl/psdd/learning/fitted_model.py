"""The result of a learning method: a model, with the priors that EM needs to continue from it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from planppl.diagnostics import make_error
from planppl.psdd.circuits.circuit import Circuit, FloatArray
from planppl.psdd.model import Psdd

MAX_MODEL_ELEMENTS = 6_000_000  # in all circuits of a learned model; bounds memory


def check_model_size(element_count: int) -> None:
    """Raise a `too-large` error if `element_count` exceeds `MAX_MODEL_ELEMENTS`."""
    if element_count > MAX_MODEL_ELEMENTS:
        message = f"the model would exceed the limit of {MAX_MODEL_ELEMENTS:,} elements: reduce `circuits`"
        raise make_error("too-large", message)


class FittedCircuit(NamedTuple):
    """A circuit, and the pseudo-count that was added to each element's flow count to estimate its θ."""

    circuit: Circuit
    pseudo_counts: FloatArray  # (elements,)


class FittedMixture(NamedTuple):
    """Circuits that were fitted together."""

    components: Sequence[FittedCircuit]
    log_weights: FloatArray  # (components,), normalized

    def build_psdd(self) -> Psdd:
        """Return the model that consists of this mixture alone."""
        return Psdd(tuple(component.circuit for component in self.components), self.log_weights)


class FittedModel(NamedTuple):
    """A weighted average of mixtures that were fitted separately. `Psdd` documents the last two fields."""

    mixtures: Sequence[FittedMixture]
    log_weights: FloatArray  # (mixtures,), normalized
    learned: Mapping[str, object]
    has_shared_support: bool = True

    def build_psdd(self) -> Psdd:
        """Return the model as one flat mixture."""
        circuits = tuple(component.circuit for mixture in self.mixtures for component in mixture.components)
        pairs = zip(self.mixtures, self.log_weights, strict=True)
        log_weights = np.concatenate([mixture.log_weights + log_weight for mixture, log_weight in pairs])
        return Psdd(circuits, log_weights, None, self.has_shared_support, self.learned)
