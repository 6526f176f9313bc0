"""Decodes and validates the JSON that `shape_encoding` writes."""

from collections.abc import Hashable, Sequence

from planppl.bytecode.constants import Builtin
from planppl.diagnostics import NO_SPAN
from planppl.persistence import names
from planppl.persistence.json_values import (
    decode_boolean,
    decode_float,
    decode_integer,
    decode_items,
    decode_list,
    decode_object,
    decode_pairs,
    decode_string,
    make_type_error,
    require_valid,
)
from planppl.persistence.labels import FunctionLabels, ProgramLabels, find_label
from planppl.symbolic.normalization.shape_types import (
    AffineShape,
    ApplyShape,
    DelayedSamplingLinks,
    GraphShape,
    LiteralShape,
    NegationShape,
    NodeShape,
    NumberShape,
    OperationShape,
    ScalarShape,
    Slot,
    TableShape,
    VariableShape,
)
from planppl.symbolic.normalization.shapes import extract_literal
from planppl.symbolic.psdd_nodes import PSDD_FAMILY
from planppl.tracer.core.state_shapes import StateShape
from planppl.tracer.core.value_shapes import (
    AliasShape,
    BindingShape,
    CellShape,
    CompoundShape,
    FrameShape,
    ListShape,
    OpaqueShape,
    PaddingShape,
    PathShape,
    StateFlags,
    TableRowLayout,
    TapeRecordLayout,
    TupleShape,
    UnsetShape,
    ValueShape,
    VariableReference,
)
from planppl.tracer.core.values import (
    Compound,
    Distribution,
    DistributionTag,
    Function,
    HistoryRange,
    RowLayout,
    View,
)


def _decode_literal(value: object) -> LiteralShape:
    match value:
        case ["bool", bool(boolean)]:
            return extract_literal(boolean)
        case ["int", int(integer)]:
            return extract_literal(int(integer))
        case ["float", str(text)]:
            try:
                return extract_literal(float(text))
            except ValueError:
                raise make_type_error(text, "the text of a float") from None
    raise make_type_error(value, "the shape of a value")


def _decode_number(value: object) -> NumberShape:
    match value:
        case ["uniform" | "lane" as tag, slot_index, is_boolean]:
            return Slot(decode_integer(slot_index), tag == "uniform", decode_boolean(is_boolean))
        case ["angle", ["uniform" | "lane" as tag, slot_index, False]]:
            return Slot(decode_integer(slot_index), tag == "uniform", is_boolean=False, is_angle=True)
        case ["not", operand]:
            return NegationShape(_decode_number(operand))
    return _decode_literal(value)


def _decode_optional_number(value: object) -> NumberShape | None:
    return None if value is None else _decode_number(value)


def _decode_indices(value: object) -> tuple[int, ...]:
    return decode_items(value, decode_integer)


def _decode_links(value: object) -> DelayedSamplingLinks:
    return DelayedSamplingLinks(*map(_decode_indices, decode_list(value, 2)))


def _decode_history(value: object) -> HistoryRange:
    fields = decode_list(value)
    has_references = fields[3:] == [True]
    history_id, start, stop = decode_list(fields[:3] if has_references else fields, 3)
    return HistoryRange(
        decode_integer(history_id),
        decode_integer(start),
        None if stop is None else decode_integer(stop),
        has_references,
    )


def _decode_decision(value: object) -> float:
    return value if isinstance(value, int) else decode_float(value)


class ShapeDecoder:
    """Decodes the shapes of one program.

    Each method takes a JSON value. It raises `DamagedStateError` if that is malformed, and
    `UnknownLabelError` if it names a part that the compiled program lacks.
    """

    def __init__(self, labels: ProgramLabels, tables: object) -> None:
        """`tables` is the result of `ShapeEncoder.encode_tables` for the program of `labels`."""
        self._labels = labels
        fields = decode_object(tables)
        site_labels = decode_items(fields["sites"], decode_string)
        self._site_indices = [find_label(labels.site_labels, label) for label in site_labels]
        # A span only locates diagnostics, so the state stays usable without it.
        span_labels = decode_pairs(fields["spans"], decode_string, decode_string)
        self._span_indices = [labels.span_indices.get(label, NO_SPAN) for label in span_labels]

    def decode_state_shape(self, value: object) -> StateShape:
        """Return the state shape that `value` encodes."""
        fields = decode_object(value)
        is_divergent, is_streamed, history_count = decode_list(fields["flags"], 3)
        return StateShape(
            variables=decode_items(fields["variables"], self._decode_variable),
            graph=self._decode_graph(fields["graph"]),
            globals=decode_pairs(fields["globals"], decode_string, self._decode_value),
            frames=decode_items(fields["frames"], self._decode_frame),
            result=self._decode_value(fields["result"]),
            flags=StateFlags(
                decode_boolean(is_divergent),
                decode_boolean(is_streamed),
                decode_integer(history_count),
                decode_boolean(fields.get("singular", False)),
            ),
            tape_address=_decode_optional_number(fields["address"]),
            origin_sites=decode_pairs(fields["origins"], decode_integer, self.decode_sites),
            decisions=decode_items(fields["answers"], _decode_decision),
        )

    def decode_record_layout(self, value: object) -> TapeRecordLayout:
        """Return the tape record layout that `value` encodes."""
        variables, nodes, bindings, items, uniform_count = decode_list(value, 5)
        return TapeRecordLayout(
            decode_items(variables, self._decode_variable),
            decode_items(nodes, self._decode_node),
            decode_items(bindings, self._decode_binding),
            decode_pairs(items, decode_integer, self._decode_value),
            decode_integer(uniform_count),
        )

    def decode_sites(self, value: object) -> tuple[int, ...]:
        """Return the site indices in the JSON array `value`."""
        return tuple(sorted(map(self._decode_site, decode_list(value))))

    def _decode_site(self, value: object) -> int:
        return self._site_indices[decode_integer(value, limit=len(self._site_indices))]

    def decode_speculation_keys(self, value: object) -> list[int]:
        """Return the keys in the JSON array `value`: site indices, or `-3 - span_index` for a check."""
        keys = [decode_integer(key, -2 - len(self._span_indices)) for key in decode_list(value)]
        return [
            self._decode_site(key) if key >= 0 else -3 - self._decode_span_index(-3 - key) for key in keys
        ]

    def _decode_span_index(self, value: object) -> int:
        saved_index = decode_integer(value, NO_SPAN, len(self._span_indices))
        return NO_SPAN if saved_index == NO_SPAN else self._span_indices[saved_index]

    def _decode_function_key(self, value: object) -> str:
        return self._labels.decode_function_key(decode_string(value))

    def _decode_variable(self, value: object) -> VariableShape:
        sites, domain, is_summary = decode_list(value, 3)
        return VariableShape(
            self.decode_sites(sites), decode_items(domain, _decode_literal), decode_boolean(is_summary)
        )

    def _decode_node(self, value: object) -> NodeShape:
        node_kind, parameters, span_index, domain, is_proper = decode_list(value, 5)
        family, psdd_json = names.decode_node_kind(node_kind)
        return NodeShape(
            family,
            decode_items(parameters, self._decode_scalar),
            self._decode_span_index(span_index),
            decode_items(domain, _decode_literal),
            decode_boolean(is_proper),
            psdd_json,
        )

    def _decode_graph(self, value: object) -> GraphShape:
        nodes, links, taped_variable_indices = decode_list(value, 3)
        return GraphShape(
            decode_items(nodes, self._decode_node),
            decode_items(links, _decode_links),
            _decode_indices(taped_variable_indices),
        )

    def _decode_frame(self, value: object) -> FrameShape:
        saved_key, folded_frame_count, paths = decode_list(value, 3)
        function_key = self._decode_function_key(saved_key)
        labels = self._labels.get_function_labels(function_key)
        path_shapes = tuple(self._decode_path(labels, path) for path in decode_list(paths))
        require_valid(path_shapes, "a call frame has no path")
        return FrameShape(function_key, decode_integer(folded_frame_count), path_shapes)

    def _decode_path(self, labels: FunctionLabels, value: object) -> PathShape:
        instruction_label, mask, is_occupied, saved_registers = decode_list(value, 4)
        return PathShape(
            find_label(labels.instruction_labels, decode_string(instruction_label)),
            self._decode_scalar(mask),
            _decode_optional_number(is_occupied),
            decode_pairs(
                saved_registers,
                lambda label: find_label(labels.register_labels, decode_string(label)),
                self._decode_value,
            ),
        )

    def _decode_operation(self, value: object) -> OperationShape:
        opcode, arguments, span_index = decode_list(value, 3)
        return OperationShape(
            names.EXPRESSION_OPCODES.decode_name(opcode),
            decode_items(arguments, self._decode_scalar),
            self._decode_span_index(span_index),
        )

    def _decode_scalar(self, value: object) -> ScalarShape:
        match value:
            case ["affine", constant, terms, span_index]:
                return AffineShape(
                    _decode_number(constant),
                    decode_pairs(terms, decode_integer, _decode_number),
                    self._decode_span_index(span_index),
                )
            case ["table", variable_indices, entries]:
                return TableShape(_decode_indices(variable_indices), decode_items(entries, _decode_number))
            case ["apply", definitions, operation_index]:
                return ApplyShape(
                    decode_items(definitions, self._decode_operation), decode_integer(operation_index)
                )
        return _decode_number(value)

    def _decode_binding(self, value: object) -> BindingShape:
        match value:
            case ["variable", variable_index]:
                return VariableReference(decode_integer(variable_index))
        return self._decode_value(value)

    def _decode_value(self, value: object) -> ValueShape:
        match value:
            case ["unset"]:
                return UnsetShape()
            case ["plain", text]:
                return OpaqueShape(None if text is None else decode_string(text))
            case ["tuple", *items]:
                return TupleShape(decode_items(items, self._decode_value))
            case ["cell", cell_index]:
                return CellShape(_decode_number(cell_index), None)
            case ["cell" | "computed_cell" as cell_class, cell_index, cell_kind, cell_value]:
                contents = _decode_number(cell_kind), _decode_number(cell_value)
                return CellShape(_decode_number(cell_index), contents, cell_class == "computed_cell")
            case ["record", class_name, tag, *parts]:
                record_class = names.RECORD_CLASSES.decode_name(class_name)
                record_tag = self._decode_record_tag(record_class, tag)
                if record_class is View:
                    record_class = names.VIEW_CLASSES.decode_name(tag)
                return CompoundShape(record_class, record_tag, decode_items(parts, self._decode_value))
            case ["list", *fields] if len(fields) in (8, 9):
                return self._decode_list_shape(fields)
            case ["padded", ["list", *fields], slots, length_bound] if len(fields) == 8:
                padding = PaddingShape(
                    decode_items(slots, self._decode_value), _decode_optional_number(length_bound)
                )
                return self._decode_list_shape(fields)._replace(padding=padding)
            case ["alias", list_index]:
                return AliasShape(decode_integer(list_index))
        return self._decode_scalar(value)

    def _decode_list_shape(self, fields: Sequence[object]) -> ListShape:
        is_array, keys, is_modified, span_index, history, prefix_length, items, summary, *kind = fields
        return ListShape(
            is_array=decode_boolean(is_array),
            keys=None if keys is None else decode_items(keys, decode_string),
            is_modified=decode_boolean(is_modified),
            copy_span_index=self._decode_span_index(span_index),
            history=None if history is None else _decode_history(history),
            prefix_length=_decode_optional_number(prefix_length),
            items=decode_items(items, self._decode_value),
            summary_elements=decode_items(summary, self._decode_value),
            abstraction_kind=names.LIST_SUMMARY_KINDS.decode_name(kind[0]) if kind else "",
        )

    def _decode_record_tag(self, record_class: type[Compound], value: object) -> Hashable:
        if record_class is View:
            return names.VIEW_TAGS.decode_name(value)
        if record_class is Function:
            return self._decode_function_key(value)
        if record_class is Builtin:
            return decode_string(value)
        if record_class is Distribution:
            return self._decode_distribution_tag(value)
        if record_class is RowLayout:
            item, slot_count, span_index = decode_list(value, 3)
            return TableRowLayout(
                self._decode_value(item), decode_integer(slot_count), self._decode_span_index(span_index)
            )
        if value is not None:
            raise make_type_error(value, "null")
        return None

    def _decode_distribution_tag(self, value: object) -> DistributionTag:
        match value:
            case [family, span_index, *variant] if len(variant) <= 1:
                tag = DistributionTag(
                    names.FAMILY_NAMES.decode_name(family), self._decode_span_index(span_index)
                )
                if variant == ["wide"]:
                    return tag._replace(is_abstract_vector=True)
                psdd_json = names.decode_node_kind(variant[0])[1] if variant else ""
                require_valid(
                    bool(psdd_json) == (tag.family == PSDD_FAMILY),
                    "a PSDD must have a circuit, and no other distribution may",
                )
                return tag._replace(psdd_json=psdd_json)
        raise make_type_error(value, "the tag of a distribution")
