"""Writes and reads a whole saved state."""

import hashlib
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from planppl.bytecode.program import BytecodeProgram
from planppl.data.formats.limits import MAX_LINE_BYTES
from planppl.data.table import Table, make_empty_table
from planppl.diagnostics import Error, Source, Span, make_error
from planppl.frontend import Program
from planppl.frontend.sources import get_resource_directory
from planppl.inference.execution.inputs import InputTables
from planppl.inference.options import InferenceOptions
from planppl.inference.streaming.filter_set import FilterSet
from planppl.inference.streaming.series_filter import StreamSettings
from planppl.persistence import version_1
from planppl.persistence.cells import decode_cells, encode_cells
from planppl.persistence.envelope import (
    SIGNATURE_SIZE,
    EnvelopeError,
    decode_envelope,
    encode_envelope,
    has_signature,
)
from planppl.persistence.filters import get_encoded_record_layouts
from planppl.persistence.identity import (
    compute_program_fingerprint,
    describe_identity_mismatch,
    encode_identity,
    get_saved_fingerprint,
)
from planppl.persistence.json_values import (
    DamagedStateError,
    Json,
    UnsavableValueError,
    decode_boolean,
    decode_float,
    decode_integer,
    decode_items,
    decode_list,
    decode_object,
    decode_string,
    make_type_error,
    require_valid,
)
from planppl.persistence.labels import ProgramLabels, UnknownLabelError
from planppl.persistence.row_digests import RowDigests
from planppl.persistence.series import encode_series, restore_series
from planppl.persistence.shape_decoding import ShapeDecoder
from planppl.persistence.shape_encoding import ShapeEncoder

VERSION_1_ADVICE = (
    "this state is of format version 1 and has no rows to replay, so save a new one from all the rows, with "
    "neither `particles` nor `method`"
)


def encode_state(
    filters: FilterSet, header: Table | None, group_column: str | None, row_digests: RowDigests
) -> bytes:
    """Return the bytes of a saved state.

    `filters` has one filter per value of `group_column`. `header` has the columns of the first rows.
    """
    problem, inputs, options, *_ = filters.settings
    library = [
        module.source
        for module in inputs.program.modules
        if module.directory == get_resource_directory("stdlib")
    ]
    encoder = ShapeEncoder(ProgramLabels(problem.variables.bytecode))
    try:
        content: dict[str, Json] = {
            "identity": encode_identity(problem, group_column),
            "library": {Path(source.name).name: source.text for source in library},
            "options": {
                "particles": options.particles,
                "method": options.method or "pf",
                "seed": options.seed,
                "resample_below": float(options.resample_below),
            },
            "columns": inputs.columns,
            "index_option": inputs.loader.options.index,
            "day_formats": inputs.loader.interpreter.export_day_formats(),
            "header": False if header is None else [header.column_names, header.column_count],
            "cells": encode_cells(inputs.cells),
            "filters": {
                group: encode_series(filters.activate_series(group), encoder) for group in filters.by_group
            },
            "automatic_sites": sorted(problem.automatic_sites),
            "enumerated_sites": sorted(problem.settings.enumerated_sites),
            "stratified": problem.settings.is_stratified,
            "row_digests": row_digests.encode_fields(),
            "labels": encoder.encode_tables(),  # last, since it has the spans of the shapes above
        }
        return encode_envelope(content)
    except UnsavableValueError, RecursionError:
        raise make_error("cannot-save", "this model holds a value that a saved state cannot") from None


class SavedState:
    """A saved state whose checksum has been verified. Each method raises `bad-state` on invalid content."""

    def __init__(self, path: str) -> None:
        """Read the file at `path`."""
        self.path = path
        with self._translate_errors():
            try:
                with open(path, "rb") as file:
                    data = file.read(SIGNATURE_SIZE)
                    if has_signature(data):
                        data += file.read()
            except OSError as failure:
                raise self._make_error(f"cannot be read: {failure.strerror}") from None
            self.file_digest = hashlib.sha256(data).digest()
            self.version, content = decode_envelope(data)
            self._content = decode_object(content)

    def make_mismatch_error(self, internal_error_message: str) -> Error:
        """Return the error that replaces an internal error of the resumed run, and quotes its message."""
        [diagnostic] = self._make_error("does not fit the program").diagnostics
        return Error(diagnostic._replace(cause=f"unless the file was altered, {internal_error_message}"))

    def find_replacement_library(self, program: Program) -> Mapping[str, str] | None:
        """Return the saved standard library, as text by file name, or None if `program` is unchanged."""
        with self._translate_errors():
            if get_saved_fingerprint(self._content["identity"]) == compute_program_fingerprint(program):
                return None
            return {
                name: decode_string(text) for name, text in decode_object(self._content["library"]).items()
            }

    def bind_program(self, bytecode: BytecodeProgram) -> None:
        """Migrate the content, and resolve its labels in `bytecode`, which must be the saved program."""
        with self._translate_errors():
            if get_saved_fingerprint(self._content["identity"]) != compute_program_fingerprint(
                bytecode.program
            ):
                raise self._make_error("was saved from another program")
            labels = ProgramLabels(bytecode)
            if self.version == 1:
                self._content = version_1.migrate_content(self._content, labels)
            self._decoder = ShapeDecoder(labels, self._content["labels"])

    def decode_automatic_sites(self) -> frozenset[int]:
        """Return the sites that the saved run's automatic plan marked. `bind_program` must precede this."""
        with self._translate_errors():
            return frozenset(self._decoder.decode_sites(self._content["automatic_sites"]))

    def decode_row_digests(self) -> RowDigests:
        """Return the digests of the saved rows. Version 1 has none, so its file stands for its first row."""
        if self.version == 1:
            return RowDigests([self.file_digest.hex()])
        with self._translate_errors():
            return RowDigests.decode_fields(self._content["row_digests"])

    def decode_read_state(self) -> tuple[str | None, dict[str, tuple[str, ...]]]:
        """Return the saved run's option `index`, and the day formats that it found for each column."""
        with self._translate_errors():
            index_option = self._content["index_option"]
            day_formats = decode_object(self._content["day_formats"])
            return (
                None if index_option is None else decode_string(index_option),
                {name: decode_items(formats, decode_string) for name, formats in day_formats.items()},
            )

    def decode_header(self) -> Table | None:
        """Return an empty table with the columns of the saved run's data, or None if it had no table."""
        with self._translate_errors():
            if self._content["header"] is False:
                return None
            saved_names, saved_width = decode_list(self._content["header"], 2)
            column_names = decode_items(saved_names, decode_string)
            width = decode_integer(saved_width, 1, MAX_LINE_BYTES + 1)
            require_valid(len(column_names) in (0, width), "the header's names disagree with its width")
            return make_empty_table("", column_names, width)

    def restore_filters(
        self,
        settings: StreamSettings,
        explicit_option_names: Container[str],
        group_column: str | None,
    ) -> FilterSet:
        """Return the saved filters, ready to read more rows under `settings`.

        Their problem and `group_column` must be those of the saved run. The saved options replace those of
        theirs that are not in `explicit_option_names`.
        """
        problem, empty_inputs, options, *_ = settings
        with self._translate_errors():
            identity = encode_identity(problem, group_column)
            if mismatch := describe_identity_mismatch(self._content["identity"], identity):
                raise self._make_error(f"was saved from {mismatch}")
            require_valid(
                problem.automatic_sites == self.decode_automatic_sites(),
                "the automatic plan does not fit the program",
            )
            options = self._merge_options(options, explicit_option_names)
            trace_settings = problem.settings._replace(
                enumerated_sites=frozenset(self._decoder.decode_sites(self._content["enumerated_sites"])),
                is_stratified=decode_boolean(self._content["stratified"]),
            )
            settings = settings._replace(problem=problem._replace(settings=trace_settings))

            inputs = InputTables(
                empty_inputs.program, empty_inputs.main_source, decode_cells(self._content["cells"])
            )
            columns, encoded_filters = self._content["columns"], decode_object(self._content["filters"])
            inputs.reads_main_data = True
            inputs.columns = None if columns is None else decode_items(columns, decode_string)
            require_valid(
                inputs.cells.stream_count == len(encoded_filters),
                "the streams and the filters differ in number",
            )

            column_count = header.column_count if (header := self.decode_header()) is not None else 0
            filters, previous_layouts = FilterSet(settings._replace(inputs=inputs, options=options)), None
            for group, encoded_filter in encoded_filters.items():
                layouts = get_encoded_record_layouts(encoded_filter)
                if layouts != previous_layouts:  # filters that share a step cache share its layout indices
                    inputs.step_caches.clear()
                series = filters.add_series(group)
                restore_series(series, self._decoder, encoded_filter, column_count)
                if self.version == 1:
                    series.advice = series.collapse_advice = VERSION_1_ADVICE
                previous_layouts = layouts
            return filters

    def _merge_options(self, options: InferenceOptions, explicit_names: Container[str]) -> InferenceOptions:
        """Return `options` with the saved value of each option that is not in `explicit_names`."""
        fields = decode_object(self._content["options"])
        particle_count, method = (
            None if fields["particles"] is None else decode_integer(fields["particles"], 1),
            decode_string(fields["method"]),
        )
        seed, resample_below = fields["seed"], decode_float(fields["resample_below"])
        if type(seed) is not int or seed < 0:
            raise make_type_error(seed, "a seed >= 0")
        require_valid(method in ("pf", "importance", "enumerate"), "the method is not a filter")
        require_valid(0 <= resample_below <= 1, "`resample_below` is not between 0 and 1")

        if particle_count is None and ("particles" in explicit_names or "method" in explicit_names):
            raise self._make_error("was saved without `--particles` and `--method`, which cannot change")
        if "particles" in explicit_names and options.particles != particle_count:
            raise self._make_error(f"was saved with `--particles {particle_count}`, which cannot change")
        # `enumerate` changes how the program is checked, so it cannot be taken from the file.
        if (options.method != method) if "method" in explicit_names else (method == "enumerate"):
            raise self._make_error(f"was saved with `--method {method}`, which cannot change")
        return replace(
            options,
            particles=particle_count,
            method=method if particle_count else None,
            seed=options.seed if "seed" in explicit_names else seed,
            resample_below=options.resample_below if "resample_below" in explicit_names else resample_below,
        )

    def _make_error(self, predicate: str) -> Error:
        """Return the `bad-state` error whose message ends with "this file" and `predicate`."""
        return make_error("bad-state", f"cannot resume: this file {predicate}", Span(Source(self.path), 0))

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert the exceptions of decoding into `bad-state` errors."""
        try:
            yield
        except EnvelopeError as failure:
            raise self._make_error(str(failure)) from None
        except DamagedStateError as failure:
            raise self._make_error(f"is damaged: {failure}") from None
        except UnknownLabelError:
            predicate = "comes from a release of planppl that compiles the program in another way"
            raise self._make_error(predicate) from None
