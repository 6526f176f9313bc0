"""Encodes and decodes the strategy of an adaptive series."""

import numpy as np

from planppl.inference.streaming.parameter_strategy import MAX_ISLAND_SIZE, ParameterStrategy
from planppl.inference.streaming.particle_strategy import (
    MAX_PARTICLE_COUNT,
    ParticleStrategy,
)
from planppl.inference.streaming.strategy import Strategy
from planppl.inference.streaming.window_strategy import WindowStrategy
from planppl.persistence.json_values import (
    Json,
    decode_array,
    decode_boolean,
    decode_float,
    decode_integer,
    decode_object,
    encode_array,
    make_type_error,
    require_valid,
)
from planppl.persistence.shape_decoding import ShapeDecoder
from planppl.tracer.primitives.guided_sampling import GuidedSites


def encode_strategy(strategy: Strategy) -> Json:
    """Return the JSON object for `strategy`."""
    if isinstance(strategy, ParticleStrategy):
        return {
            "kind": "particles",
            "has_parameters": strategy.has_static_parameters,
            "draws_all": strategy.draws_all,
            "count": strategy.particle_count,
        }
    if isinstance(strategy, WindowStrategy):
        return {"kind": "window", "draws_all": strategy.draws_all}
    assert isinstance(strategy, ParameterStrategy)
    return {
        "kind": "parameters",
        "sites": sorted(strategy.guide.sites),
        "includes_time_varying": strategy.guide.includes_time_varying,
        "is_stochastic": strategy.is_stochastic,
        "chains": strategy.chain_count,
        "particles_per_chain": strategy.particles_per_chain,
        "has_tape": strategy.has_tape,
        "coordinates": encode_array(strategy.sample.coordinates, np.float64),
        "min_ess": strategy.min_ess,
        "replayed_rows": strategy.replayed_row_count,
        "next_refresh_row": max(strategy.next_refresh_row, 0),
        "next_search_row": strategy.next_search_row,
    }


def decode_strategy(decoder: ShapeDecoder, value: object, has_yields: bool) -> Strategy:
    """Return the strategy that `value` encodes, for a program that `has_yields` or not."""
    fields = decode_object(value)
    match fields["kind"]:
        case "particles":
            particle_strategy = ParticleStrategy(
                decode_boolean(fields["has_parameters"]), decode_boolean(fields["draws_all"])
            )
            particle_strategy.particle_count = decode_integer(fields["count"], 1000, MAX_PARTICLE_COUNT + 1)
            return particle_strategy
        case "window":
            return WindowStrategy(decode_boolean(fields["draws_all"]))
        case "parameters":
            sites = frozenset(decoder.decode_sites(fields["sites"]))
            guide = GuidedSites(sites, decode_boolean(fields["includes_time_varying"]))
            strategy = ParameterStrategy(guide, decode_boolean(fields["is_stochastic"]), has_yields)
            chain_count = strategy.chain_count = decode_integer(fields["chains"], 100, MAX_PARTICLE_COUNT)
            coordinates = decode_array(fields["coordinates"], np.float64)
            require_valid(len(coordinates) % chain_count == 0, "the parameters disagree with the chain count")
            # The restored particles have their weights, so only a fit reads this sample.
            strategy.sample = strategy.sample._replace(
                coordinates=coordinates.reshape(-1, chain_count), log_weights=np.zeros(chain_count)
            )
            strategy.particles_per_chain = decode_integer(
                fields["particles_per_chain"], 1, MAX_ISLAND_SIZE + 1
            )
            strategy.has_tape = decode_boolean(fields["has_tape"])
            strategy.min_ess = decode_float(fields["min_ess"])
            strategy.replayed_row_count = decode_integer(fields["replayed_rows"])
            strategy.next_refresh_row = decode_integer(fields["next_refresh_row"])
            strategy.next_search_row = decode_integer(fields["next_search_row"], 1)
            return strategy
    raise make_type_error(fields["kind"], "the name of a strategy")
