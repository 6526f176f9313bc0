"""Encodes state shapes and tape record layouts as JSON. `shape_decoding` is the inverse."""

from collections.abc import Iterable

from planppl.bytecode.constants import Builtin
from planppl.diagnostics import NO_SPAN
from planppl.persistence import names
from planppl.persistence.json_values import Json, UnsavableValueError
from planppl.persistence.labels import FunctionLabels, ProgramLabels
from planppl.symbolic.normalization.shape_types import (
    AffineShape,
    ApplyShape,
    GraphShape,
    LiteralShape,
    NegationShape,
    NodeShape,
    Slot,
    TableShape,
    VariableShape,
)
from planppl.tracer.core.state_shapes import StateShape
from planppl.tracer.core.value_shapes import (
    AliasShape,
    BindingShape,
    CellShape,
    CompoundShape,
    FrameShape,
    ListShape,
    OpaqueShape,
    PathShape,
    TableRowLayout,
    TapeRecordLayout,
    TupleShape,
    UnsetShape,
    VariableReference,
)
from planppl.tracer.core.values import DistributionTag, Function, HistoryRange, View


def _encode_history(history: HistoryRange) -> Json:
    """Return `history` as JSON, without its item layout, which a run finds again."""
    return [history.history_id, history.start, history.stop, *([True] if history.has_references else [])]


class ShapeEncoder:
    """Encodes the shapes of the program of `labels`. Sites and spans become indices in `encode_tables`."""

    def __init__(self, labels: ProgramLabels) -> None:
        self._labels = labels
        self._saved_span_indices: dict[int, int] = {}  # of the spans that have been encoded

    def encode_tables(self) -> Json:
        """Return the labels of the sites, and of the spans that the shapes so far refer to."""
        spans = [self._labels.span_labels[span_index] for span_index in self._saved_span_indices]
        return {"sites": self._labels.site_labels, "spans": spans}

    def encode_speculation_keys(self, keys: Iterable[int]) -> Json:
        """Return `keys`, each of which is a site index, or `-3 - span_index` for a check."""
        return [key if key >= 0 else -3 - self._encode_span_index(-3 - key) for key in sorted(keys)]

    def _encode_span_index(self, span_index: int) -> int:
        if span_index == NO_SPAN:
            return NO_SPAN
        return self._saved_span_indices.setdefault(span_index, len(self._saved_span_indices))

    def encode_state_shape(self, shape: StateShape) -> Json:
        """Return the JSON object for `shape`."""
        return {
            "variables": list(map(self._encode_variable, shape.variables)),
            "graph": self._encode_graph(shape.graph),
            "globals": [[name, self._encode_value(value)] for name, value in shape.globals],
            "frames": [self._encode_frame(frame) for frame in shape.frames],
            "result": self._encode_value(shape.result),
            "flags": [shape.flags.is_divergent, shape.flags.has_started_stream, shape.flags.history_count],
            "singular": shape.flags.has_singular_gaussians,
            "address": self._encode_optional_value(shape.tape_address),
            "origins": shape.origin_sites,
            "answers": shape.decisions,
        }

    def encode_record_layout(self, layout: TapeRecordLayout) -> Json:
        """Return the JSON array for the tape record `layout`."""
        return [
            list(map(self._encode_variable, layout.variables)),
            list(map(self._encode_node, layout.nodes)),
            self._encode_values(layout.bindings),
            [[history_id, self._encode_value(item)] for history_id, item in layout.items],
            layout.uniform_count,
        ]

    def _encode_variable(self, variable: VariableShape) -> Json:
        return [variable.sites, self._encode_values(variable.domain), variable.is_summary]

    def _encode_node(self, node: NodeShape) -> Json:
        return [
            names.encode_node_kind(node.family, node.psdd_json),
            self._encode_values(node.parameters),
            self._encode_span_index(node.span_index),
            self._encode_values(node.domain),
            node.has_positive_variance,
        ]

    def _encode_graph(self, graph: GraphShape) -> Json:
        links = [[links.parent_indices, links.child_indices] for links in graph.links]
        return [list(map(self._encode_node, graph.nodes)), links, graph.taped_variable_indices]

    def _encode_frame(self, frame: FrameShape) -> Json:
        labels = self._labels.get_function_labels(frame.function_key)
        paths = [self._encode_path(labels, path) for path in frame.paths]
        return [self._labels.encode_function_key(frame.function_key), frame.folded_frame_count, paths]

    def _encode_path(self, labels: FunctionLabels, path: PathShape) -> Json:
        return [
            labels.instruction_labels[path.pc],
            self._encode_value(path.mask),
            self._encode_optional_value(path.has_particles),
            [
                [labels.register_labels[register], self._encode_value(value)]
                for register, value in path.registers
            ],
        ]

    def _encode_values(self, shapes: Iterable[BindingShape]) -> list[Json]:
        return list(map(self._encode_value, shapes))

    def _encode_optional_value(self, shape: BindingShape | None) -> Json:
        return None if shape is None else self._encode_value(shape)

    def _encode_value(self, shape: BindingShape) -> Json:
        """Return the JSON array for `shape`, whose first element is a tag."""
        match shape:
            case Slot(is_angle=True):
                return ["angle", self._encode_value(shape._replace(is_angle=False))]
            case Slot():
                return ["uniform" if shape.is_uniform else "lane", shape.slot_index, shape.is_boolean]
            case LiteralShape(content, is_boolean):
                return ["bool" if is_boolean else "int" if isinstance(content, int) else "float", content]
            case NegationShape():
                return ["not", self._encode_value(shape.operand)]
            case AffineShape():
                terms = [[index, self._encode_value(coefficient)] for index, coefficient in shape.terms]
                return [
                    "affine",
                    self._encode_value(shape.constant),
                    terms,
                    self._encode_span_index(shape.span_index),
                ]
            case TableShape():
                return ["table", shape.variable_indices, self._encode_values(shape.entries)]
            case ApplyShape():
                definitions: list[Json] = [
                    [
                        names.EXPRESSION_OPCODES.encode_name(opcode),
                        self._encode_values(arguments),
                        self._encode_span_index(span_index),
                    ]
                    for opcode, arguments, span_index in shape.definitions
                ]
                return ["apply", definitions, shape.operation_index]
            case UnsetShape():
                return ["unset"]
            case OpaqueShape(value):
                return ["plain", value]
            case TupleShape():
                return ["tuple", *self._encode_values(shape.items)]
            case CellShape():
                return [
                    "computed_cell" if shape.is_computed else "cell",
                    self._encode_value(shape.cell_index),
                    *self._encode_values(shape.contents or ()),
                ]
            case CompoundShape():
                class_name = names.RECORD_CLASSES.encode_name(
                    View if issubclass(shape.value_class, View) else shape.value_class
                )
                return [
                    "record",
                    class_name,
                    self._encode_record_tag(shape),
                    *self._encode_values(shape.components),
                ]
            case ListShape():
                return self._encode_list(shape)
            case AliasShape():
                return ["alias", shape.list_index]
            case VariableReference():
                return ["variable", shape.variable_index]

    def _encode_record_tag(self, record: CompoundShape) -> Json:
        match record.tag:
            case None:
                return None
            case str(view_tag) if issubclass(record.value_class, View):
                return names.VIEW_TAGS.encode_name(view_tag)
            case str(function_key) if record.value_class is Function:
                return self._labels.encode_function_key(function_key)
            case str(builtin_name) if record.value_class is Builtin:
                return builtin_name
            case TableRowLayout() as layout:
                return [
                    self._encode_value(layout.item),
                    layout.slot_count,
                    self._encode_span_index(layout.span_index),
                ]
            case DistributionTag() as tag:
                encoded: list[Json] = [
                    names.FAMILY_NAMES.encode_name(tag.family),
                    self._encode_span_index(tag.span_index),
                ]
                if tag.psdd_json:
                    return [*encoded, names.encode_node_kind(tag.family, tag.psdd_json)]
                return [*encoded, "wide"] if tag.is_abstract_vector else encoded
        raise UnsavableValueError(f"{record.tag!r} is not a record tag that a saved state can hold")

    def _encode_list(self, shape: ListShape) -> Json:
        if shape.padding is not None:
            slots, length_bound = shape.padding
            encoded_list = self._encode_list(shape._replace(padding=None))
            return [
                "padded",
                encoded_list,
                self._encode_values(slots),
                self._encode_optional_value(length_bound),
            ]
        history = shape.history
        return [
            "list",
            shape.is_array,
            shape.keys,
            shape.is_modified,
            self._encode_span_index(shape.copy_span_index),
            None if history is None else _encode_history(history),
            self._encode_optional_value(shape.prefix_length),
            self._encode_values(shape.items),
            self._encode_values(shape.summary_elements),
            *(
                [names.LIST_SUMMARY_KINDS.encode_name(shape.abstraction_kind)]
                if shape.abstraction_kind
                else []
            ),
        ]
