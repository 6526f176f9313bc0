"""The settings under which the steps of a model are traced."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from planppl.tracer.core.value_shapes import ValueShape

MAX_STATIC_COMBINATIONS = 1 << 18  # of `enumerated_sites`; each is a particle at every row


class TraceSettings(NamedTuple):
    """Hold everything, apart from the program and its inputs, that determines a traced step."""

    model_name: str  # the name of the model function
    plan: Mapping[int, str]  # the annotation of each site
    engine: str = "ssi"
    # The span indices at which a list must not be replaced by a merged copy or a table.
    exact_list_spans: frozenset[int] = frozenset()
    copies_data: bool = False  # data is copied into lists, because the program mutates some of it
    spills_histories: bool = True  # histories are moved to the tape
    reloads_histories: bool = False  # no result has references to the tape, however long that is
    # What a list keeps if its length differs between particles. With "off", the particles split instead.
    predication: Literal["last-item", "all-items", "off"] = "last-item"
    enumerates_support: bool = False  # a sample creates one particle for each value of its support
    enumerated_sites: frozenset[int] = frozenset()  # the same, for their finite static variables alone
    is_stratified: bool = False  # each value of those variables gets a subpopulation, and not one particle
    nested_call: ValueShape | None = None  # of a nested `infer`, which runs in place of the program
    keeps_marginal_subgraphs: bool = False  # each yield keeps its full distribution, for quantiles or draws
    reports_covariance: bool = False  # a yield or a result has the covariances of its numbers
    reports_probabilities: bool = False  # a number with few integer values has the probability of each
    # What each `observe` reports: nothing, the statistics of its prediction, or its distribution too.
    # "fans" are summaries with the quantiles at `FAN_LEVELS`, and only for a missing value.
    predictions: Literal["none", "summaries", "fans", "mixtures"] = "none"
    omits_outputs: bool = False  # yields and the result are not reported, since only predictions are needed
    records_observations: bool = False  # the result is paired with a history of the observations
    is_plan_verified: bool = False  # the checker has accepted `plan`, so only a size limit can violate it
