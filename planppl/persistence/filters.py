"""Encodes and decodes one online filter: its particles, its tape and its execution record."""

import math
from collections.abc import Sequence

import numpy as np

from planppl.inference.execution.provenance import SavedProvenance
from planppl.inference.execution.step_cache import StepCache
from planppl.inference.smc.online_filter import CumulativeExecutionRecord, OnlineFilter, SavedExecution
from planppl.inference.smc.population import Subpopulation
from planppl.ir.prng import FloatArray
from planppl.persistence.json_values import (
    DamagedStateError,
    Json,
    decode_array,
    decode_boolean,
    decode_float,
    decode_integer,
    decode_items,
    decode_list,
    decode_object,
    decode_pairs,
    decode_string,
    encode_array,
    require_valid,
)
from planppl.persistence.names import SUBPOPULATION_STATUSES
from planppl.persistence.shape_decoding import ShapeDecoder
from planppl.persistence.shape_encoding import ShapeEncoder
from planppl.runtime.particle_batch import ParticleBatch
from planppl.symbolic.normalization.shape_types import Slot
from planppl.tracer.core.state_shapes import StateShape, instantiate_shape
from planppl.tracer.core.transitions import RepeatedResultShape

MAX_SAVED_SAMPLE_SIZE = 1e300  # replaces an infinite effective sample size, which JSON cannot represent


def encode_filter(online_filter: OnlineFilter, encoder: ShapeEncoder) -> dict[str, Json]:
    """Return the JSON object for `online_filter`, which must be the active filter of its step cache."""
    step_cache, population = online_filter.step_cache, online_filter.population
    is_undivided = len(population.subpopulations) == 1
    # This prunes the tape, so it must precede the encoding of the tape.
    subpopulations = [
        _encode_subpopulation(step_cache, encoder, member, is_undivided)
        for member in population.subpopulations
    ]
    distinct_samples: Json = False
    if online_filter.is_finished:
        static_sites, sample_size = online_filter.static_sites_and_ess
        distinct_samples = [sorted(static_sites), min(sample_size, MAX_SAVED_SAMPLE_SIZE)]
    return {
        "cohorts": subpopulations,
        "size": population.size,
        "counter": population.rng_counter,
        "pages": list(map(encoder.encode_record_layout, step_cache.record_layouts)),
        "tape": encode_array(step_cache.runtime.tape.get_contents(), np.float64),
        "distinct": distinct_samples,
        "refuted": encoder.encode_speculation_keys(step_cache.deoptimized_sites),
        "copies": online_filter.output_buffer.estimate_seed_counter,
        "estimated": online_filter.output_buffer.has_sampled_estimates,
        "account": _encode_execution(CumulativeExecutionRecord(online_filter).export_state()),
        "records_anonymous": True,
        "surprise": population.monitor.total_surprise if population.monitor else 0.0,
        "lowest_ess": population.monitor.lowest_ess if population.monitor else None,
    }


def get_encoded_record_layouts(value: object) -> Sequence[object]:
    """Return the undecoded tape record layouts of `value`, a result of `encode_filter`."""
    return decode_list(decode_object(value)["pages"])


def restore_filter(online_filter: OnlineFilter, decoder: ShapeDecoder, value: object) -> None:
    """Load `value`, a result of `encode_filter`, into the new filter `online_filter`.

    Raise `DamagedStateError` if it is malformed, and `UnknownLabelError` if it is of different bytecode.
    """
    fields, step_cache, population = decode_object(value), online_filter.step_cache, online_filter.population
    for layout_index, layout in enumerate(decode_items(fields["pages"], decoder.decode_record_layout)):
        require_valid(
            step_cache.intern_record_layout(layout) == layout_index, "the tape record layouts are misnumbered"
        )
    tape = decode_array(fields["tape"], np.float64)
    record_addresses = _find_record_addresses(tape, len(step_cache.record_layouts))
    step_cache.runtime.tape.restore_contents(tape)
    step_cache.deoptimized_sites.update(decoder.decode_speculation_keys(fields["refuted"]))

    population.rng_counter = decode_integer(fields["counter"])
    population.subpopulations = [
        _decode_subpopulation(step_cache, decoder, member, record_addresses)
        for member in decode_list(fields["cohorts"])
    ]
    particle_count = sum(batch.particle_count for batch in population.batches)
    max_size = 2 * online_filter.particle_count  # resizing the strata of a filter may add a few particles
    population.size = online_filter.particle_count = decode_integer(fields["size"], 1)
    settings = step_cache.settings
    is_enumerated = settings.enumerates_support or (settings.enumerated_sites and not settings.is_stratified)
    is_within_limit = particle_count <= population.size <= max_size or is_enumerated
    require_valid(particle_count > 0 and is_within_limit, "the particle count disagrees with the options")

    online_filter.output_buffer.estimate_seed_counter = decode_integer(fields["copies"])
    online_filter.output_buffer.has_sampled_estimates = decode_boolean(fields["estimated"])
    if fields["distinct"] is not False:
        static_sites, sample_size = decode_list(fields["distinct"], 2)
        online_filter.restored_static_sites_and_ess = (
            frozenset(decoder.decode_sites(static_sites)),
            decode_float(sample_size),
        )
    if population.monitor:
        population.monitor.total_surprise = decode_float(fields["surprise"])
        if fields["lowest_ess"] is not None:
            population.monitor.lowest_ess = decode_float(fields["lowest_ess"])
    execution = _decode_execution(fields["account"])
    if not decode_boolean(fields["records_anonymous"]):
        sampled_names = [*execution.sampled_names, *_list_anonymous_parameters(online_filter)]
        execution = execution._replace(sampled_names=sampled_names)
    online_filter.restored_record = execution
    variable_names = {
        *execution.sampled_names,
        *execution.marginalized_names,
        *execution.forced_sample_reasons,
    }
    require_valid(
        variable_names <= online_filter.problem.variables.sites_by_name.keys(),
        "the execution record names an unknown variable",
    )


def _encode_subpopulation(
    step_cache: StepCache, encoder: ShapeEncoder, subpopulation: Subpopulation, prune_tape: bool
) -> Json:
    """Return the JSON object for `subpopulation`. With `prune_tape`, first drop unreachable records."""
    batch = subpopulation.batch
    shape = step_cache.shapes[batch.shape_id]
    assert isinstance(shape, StateShape)
    if prune_tape and shape.tape_address_slot is not None:
        step_cache.runtime.compact_tape(batch, shape.tape_address_slot)
    # A sliding window advances its one particle itself, and leaves it ready.
    status = SUBPOPULATION_STATUSES.encode_name(
        "waiting" if subpopulation.status == "ready" else subpopulation.status
    )
    return {
        "shape": encoder.encode_state_shape(shape),
        "uniforms": encode_array(batch.uniform_slots, np.float64),
        "rows": [encode_array(row, np.float64) for row in batch.get_row_views()],
        "log_scale": batch.shared_log_weight,
        "resample_due": batch.is_resample_due,
        "provenance": _encode_provenance(step_cache.provenance.export_state(shape)),
        "progress": [status, subpopulation.output_count, subpopulation.checkpoint_position],
    }


def _decode_subpopulation(
    step_cache: StepCache, decoder: ShapeDecoder, value: object, record_addresses: FloatArray
) -> Subpopulation:
    """Return the subpopulation that `value` encodes. Its tape addresses must be in `record_addresses`."""
    fields = decode_object(value)
    shape = decoder.decode_state_shape(fields["shape"])
    uniform_slots = decode_array(fields["uniforms"], np.float64)
    rows = [decode_array(row, np.float64) for row in decode_list(fields["rows"])]
    require_valid(
        len(set(map(len, rows))) == 1 and len(rows[0]), "the particle rows differ in length or are empty"
    )
    log_weights, *varying_slots = rows
    batch = ParticleBatch(step_cache.intern_shape(shape), uniform_slots, varying_slots, log_weights)
    batch.shared_log_weight = decode_float(fields["log_scale"])
    batch.is_resample_due = decode_boolean(fields["resample_due"])
    require_valid(
        (log_weights < math.inf).all() and math.isfinite(batch.log_evidence), "the log-weights are invalid"
    )

    for slot in shape.find_components(Slot):
        slot_count = len(uniform_slots if slot.is_uniform else varying_slots)
        require_valid(slot.slot_index < slot_count, "a slot index is out of range")
    step_cache.provenance.import_state(shape, _decode_provenance(decoder, fields["provenance"]))
    key_slots = step_cache.provenance.get_ancestor_key_slots(shape).varying_slots
    require_valid(all(index < len(varying_slots) for index in key_slots), "a slot index is out of range")
    try:
        instantiate_shape(step_cache.create_trace(batch), shape)
    except LookupError, ValueError:
        raise DamagedStateError(
            "a shape refers to a variable, an operation or a list that it lacks"
        ) from None

    if (address := shape.tape_address) is not None:
        if not isinstance(address, Slot):
            raise DamagedStateError("the tape address is not a slot")
        addresses = (
            uniform_slots[address.slot_index]
            if address.is_uniform
            else varying_slots[address.slot_index][log_weights > -math.inf]
        )
        require_valid(np.isin(addresses, record_addresses).all(), "a particle has an invalid tape address")

    saved_status, saved_output_count, program_counters = decode_list(fields["progress"], 3)
    status, output_count = (
        SUBPOPULATION_STATUSES.decode_name(saved_status),
        decode_integer(saved_output_count),
    )
    if status == "finished":  # the model returned before the end of the data, so its result is output again
        batch.shape_id = step_cache.intern_shape(RepeatedResultShape(shape))
        status, output_count = "ready", output_count - 1
    return Subpopulation(batch, status, output_count, decode_items(program_counters, decode_integer))


def _find_record_addresses(tape: FloatArray, layout_count: int) -> FloatArray:
    """Return the addresses of the records on `tape`, and -1, the null address.

    Native code follows the links between records without bounds checks, so they are validated here, as is
    each record's layout index against `layout_count`.
    """
    record_starts, offset = [], 0
    while offset < len(tape):
        length = tape.item(offset)
        require_valid(length >= 2 and length.is_integer(), "a tape record has an invalid length")
        record_starts.append(offset + 1)
        offset += 1 + int(length)
    require_valid(offset == len(tape), "the last tape record is truncated")
    starts = np.array(record_starts, np.intp)
    addresses, previous_addresses = np.append(starts, -1.0), tape[starts]
    require_valid(np.isin(tape[starts + 1], range(layout_count)).all(), "a tape record has an unknown layout")
    require_valid(
        (previous_addresses < starts).all() and np.isin(previous_addresses, addresses).all(),
        "a tape record has an invalid link",
    )
    return addresses


def _encode_provenance(provenance: SavedProvenance) -> Json:
    site_sets = provenance.static_sites, provenance.time_varying_sites, provenance.discrete_sites
    site_lists = [sorted(sites) for sites in site_sets]
    static_slots = [(slot_index, sorted(sites)) for slot_index, sites in provenance.static_slots.items()]
    return {
        "sites": site_lists,
        "taped": sorted(provenance.taped_sites),
        "is_late": provenance.is_time_varying,
        "constants": static_slots,
        "flags": sorted(provenance.boolean_slots),
        "tag": provenance.tag_slot,
    }


def _decode_provenance(decoder: ShapeDecoder, value: object) -> SavedProvenance:
    """Return the provenance that `value` encodes. The fields `taped` and `tag` are optional."""

    def decode_site_set(sites: object) -> frozenset[int]:
        return frozenset(decoder.decode_sites(sites))

    fields = decode_object(value)
    static_sites, time_varying_sites, discrete_sites = map(decode_site_set, decode_list(fields["sites"], 3))
    return SavedProvenance(
        static_sites=static_sites,
        time_varying_sites=time_varying_sites,
        discrete_sites=discrete_sites,
        taped_sites=decode_site_set(fields.get("taped", [])),
        is_time_varying=decode_boolean(fields["is_late"]),
        static_slots=dict(decode_pairs(fields["constants"], decode_integer, decode_site_set)),
        boolean_slots=frozenset(decode_items(fields["flags"], decode_integer)),
        tag_slot=None if fields.get("tag") is None else decode_integer(fields["tag"]),
    )


def _list_anonymous_parameters(online_filter: OnlineFilter) -> list[str]:
    """Return the anonymous static parameters whose samples the particles of `online_filter` hold."""
    step_cache, variables = online_filter.step_cache, online_filter.problem.variables
    shapes = [step_cache.shapes[batch.shape_id] for batch in online_filter.population.batches]
    sites = {*step_cache.provenance.get_ancestor_key_slots(shape).sites for shape in shapes}
    return [
        name
        for site, name in variables.names_by_site.items()
        if site in sites and variables.is_anonymous(site)
    ]


def _encode_execution(execution: SavedExecution) -> Json:
    return {
        "drawn": execution.sampled_names,
        "kept": execution.marginalized_names,
        "any_drawn": execution.has_samples,
        "forced": dict(execution.forced_sample_reasons),
    }


def _decode_execution(value: object) -> SavedExecution:
    fields = decode_object(value)
    return SavedExecution(
        sampled_names=decode_items(fields["drawn"], decode_string),
        marginalized_names=decode_items(fields["kept"], decode_string),
        has_samples=decode_boolean(fields["any_drawn"]),
        forced_sample_reasons={
            name: decode_string(reason) for name, reason in decode_object(fields["forced"]).items()
        },
    )
