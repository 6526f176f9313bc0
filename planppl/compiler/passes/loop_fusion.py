"""Loop fusion: the iterations of a long producer loop run only when its consumer loop needs their items.

Without it, the producer's variables would form a state as long as the data, and sampled ones would all be
drawn before the first resampling. The two loops become this, in which the capitalized names are private:

    ITEMS = the producer's iterable; ITEM_COUNT = len(ITEMS); PRODUCED = 0
    for ROW, target in enumerate(the consumer's iterable):
        REQUIRED = the number of producer iterations on which this row depends
        while PRODUCED < min(REQUIRED, ITEM_COUNT): one iteration of the producer
        the consumer's body
    while PRODUCED < ITEM_COUNT: one iteration of the producer

The original loops remain as the other arm of a test at run time, for short sequences.
"""

import ast
from collections.abc import Collection, Sequence
from copy import deepcopy

from planppl.compiler.analysis.ast_queries import (
    collect_ast_nodes,
    count_names,
    match_len_argument,
    pair_targets_with_iterables,
)
from planppl.compiler.analysis.effects import EffectQuery
from planppl.compiler.analysis.list_access import PRIVATE_NAME_SUFFIX
from planppl.compiler.analysis.producer_consumer import (
    ProducerConsumerPair,
    find_induction_variables,
    find_producer_consumer_pair,
    match_list_suffix,
)
from planppl.frontend.name_resolution import match_plan_annotation
from planppl.frontend.program import collect_bound_names
lazy from planppl.compiler.passes.templates import instantiate_template, replace_descendants

IS_LONG_INTRINSIC = "is_long" + PRIVATE_NAME_SUFFIX  # a call of this name is `Opcode.IS_LONG_SEQUENCE`

# The stems of the private variables' names. Registers are numbered in the alphabetical order of their names,
# and saved states depend on that numbering, so the stems are fixed.
_STEMS_BY_PLACEHOLDER = frozendict(
    ITEMS="TURNS", ITEM_COUNT="COUNT", PRODUCED="MADE", REQUIRED="DUE", ROW="ROW"
)
_PRODUCER_STEM_PREFIX = "made"
_CONSUMER_STEM_PREFIX = "read"


def fuse_loops(
    statements: list[ast.stmt], parameters: Sequence[str], compute_effects: EffectQuery
) -> list[ast.stmt]:
    """Return `statements`, the body of a function of `parameters`, with its loops fused, as a new list."""

    def fuse_range(body: list[ast.stmt], start: int, stop: int) -> list[ast.stmt]:
        """Return `body[start:stop]` with the pairs that lie within it fused."""
        for producer_index in range(start, stop):
            *initialization, producer = _desugar_comprehension(body[producer_index])
            if not isinstance(producer, ast.For):
                continue
            pair = find_producer_consumer_pair(producer, producer_index, body, parameters, compute_effects)
            if pair is None:
                continue
            pair_start = min(pair.allocations, default=producer_index)
            pair_stop = pair.consumer_index + 1
            if pair_start < start or pair_stop > stop:
                continue
            fuser = _LoopFuser(pair)
            fused = [
                *fuser.rewrite_allocations(body, pair_start, producer_index),
                *initialization,
                *fuser.build_fused_loops(body[producer_index + 1 : pair.consumer_index]),
            ]
            # The same consumer may have further producers.
            fused_body = [*body[:pair_start], *fused, *body[pair_stop:]]
            fused = fuse_range(fused_body, pair_start, pair_start + len(fused))
            test = fuser.build_length_test()
            conditional = ast.copy_location(ast.If(test, fused, body[pair_start:pair_stop]), test)
            return [*body[start:pair_start], conditional, *fuse_range(body, pair_stop, stop)]
        return body[start:stop]

    return fuse_range(list(map(_remove_comprehension_plan, statements)), 0, len(statements))


def _remove_comprehension_plan(statement: ast.stmt) -> ast.stmt:
    """Return `statement` as a plain assignment if it gives a plan to a comprehension. The site keeps it."""
    match statement:
        case ast.AnnAssign(target, annotation, ast.ListComp() as value) if match_plan_annotation(annotation):
            return ast.copy_location(ast.Assign([target], value), statement)
    return statement


def _desugar_comprehension(statement: ast.stmt) -> list[ast.stmt]:
    """Return `name = [item for ...]` as an empty list and an appending loop. Keep any other `statement`."""
    match statement:
        case ast.Assign(
            [ast.Name(name)], ast.ListComp(item, [ast.comprehension(target, iterable, [])]) as comprehension
        ) if name not in count_names([comprehension]):
            substitutions = {"LIST": ast.Name(name), "TARGET": target, "ITERABLE": iterable, "ITEM": item}
            template = "LIST = []\nfor TARGET in ITERABLE: LIST.append(ITEM)"
            return instantiate_template(template, statement, substitutions)
    return [statement]


class _LoopFuser:
    """Builds the fused form of `pair`. New code has the source location of the producer's iterable."""

    def __init__(self, pair: ProducerConsumerPair) -> None:
        self._pair = pair
        self._location = pair.producer.iter
        self._private_variables = {
            placeholder: ast.Name(self._make_private_name(stem))
            for placeholder, stem in _STEMS_BY_PLACEHOLDER.items()
        }

    def build_length_test(self) -> ast.expr:
        """Return the condition under which the fused loops run: that the producer's lists may be long."""
        sequence = self._pair.producer.iter
        if allocations := self._pair.allocations:
            sequence = self._build_expression("range(LENGTH)", LENGTH=allocations[min(allocations)].length)
        return self._build_expression(
            "IS_LONG(SEQUENCE)", IS_LONG=ast.Name(IS_LONG_INTRINSIC), SEQUENCE=sequence
        )

    def rewrite_allocations(self, body: Sequence[ast.stmt], start: int, stop: int) -> list[ast.stmt]:
        """Return a copy of `body[start:stop]` that records each list's final length at its allocation."""
        statements: list[ast.stmt] = []
        allocated_names: list[str] = []
        for index in range(start, stop):
            allocation = self._pair.allocations.get(index)
            if allocation:
                length_assignment = self._build_statements(
                    "FINAL_LENGTH = len(range(LENGTH))",  # this clamps a negative length to 0
                    FINAL_LENGTH=self._make_length_variable(allocation.name),
                    LENGTH=allocation.length,
                )
                statements += self._substitute_lengths(length_assignment, allocated_names)
            statements += self._substitute_lengths([body[index]], allocated_names)
            if allocation:
                allocated_names.append(allocation.name)
        return statements

    def build_fused_loops(self, intervening: Sequence[ast.stmt]) -> list[ast.stmt]:
        """Return the replacement for the producer, the statements `intervening`, and the consumer."""
        pair = self._pair
        # A producer that appends sees the current length of its lists, not the final one.
        producer = self._copy_with_private_target(
            pair.producer, _PRODUCER_STEM_PREFIX, pair.list_names if pair.allocations else ()
        )
        consumer = self._copy_with_private_target(pair.consumer, _CONSUMER_STEM_PREFIX, pair.list_names)
        prologue = self._build_statements(
            "ITEMS = ITERABLE; ITEM_COUNT = len(ITEMS); PRODUCED = 0", ITERABLE=producer.iter
        )
        if not pair.allocations:
            for name in pair.list_names:
                prologue += self._build_statements(
                    "FINAL_LENGTH = len(LIST) + ITEM_COUNT",
                    FINAL_LENGTH=self._make_length_variable(name),
                    LIST=ast.Name(name),
                )
        item_reads = self._replace_iteration_with_indexing(consumer)
        consumer.body = [
            *self._build_required_count(),
            self._build_producer_loop(producer, "PRODUCED < min(REQUIRED, ITEM_COUNT)"),
            *item_reads,
            *consumer.body,
        ]
        (header,) = self._build_statements(
            "for ROW, TARGET in enumerate(ITERABLE): pass", TARGET=consumer.target, ITERABLE=consumer.iter
        )
        assert isinstance(header, ast.For)
        consumer.target = header.target
        consumer.iter = ast.copy_location(header.iter, consumer.iter)
        return [
            *prologue,
            *self._substitute_lengths(intervening, pair.list_names),
            consumer,
            self._build_producer_loop(producer, "PRODUCED < ITEM_COUNT"),
        ]

    def _make_private_name(self, stem: str) -> str:
        """Return a name for `stem` that neither the source nor the fusion of another pair can contain."""
        return f"{stem} {self._location.lineno}:{self._location.col_offset}{PRIVATE_NAME_SUFFIX}"

    def _make_length_variable(self, list_name: str) -> ast.Name:
        """Return the private variable that holds the length of `list_name` after the producer ends."""
        return ast.Name(self._make_private_name(f"len({list_name})"), ast.Load())

    def _build_statements(self, template: str, **substitutions: ast.expr) -> list[ast.stmt]:
        return instantiate_template(template, self._location, self._private_variables | substitutions)

    def _build_expression(self, template: str, **substitutions: ast.expr) -> ast.expr:
        (statement,) = self._build_statements(template, **substitutions)
        assert isinstance(statement, ast.Expr)
        return statement.value

    def _substitute_lengths[Statement: ast.stmt](
        self, statements: Sequence[Statement], list_names: Collection[str]
    ) -> list[Statement]:
        """Return a copy of `statements` with the final length in place of `len` of each of `list_names`."""

        def find_length_variable(node: ast.AST) -> ast.AST | None:
            name = match_len_argument(node)
            if name is None or name not in list_names:
                return None
            return ast.copy_location(self._make_length_variable(name), node)

        copies = [deepcopy(statement) for statement in statements]
        for statement in copies:
            replace_descendants(statement, find_length_variable)
        return copies

    def _copy_with_private_target(
        self, loop: ast.For, stem_prefix: str, list_names: Collection[str]
    ) -> ast.For:
        """Return a copy of `loop` that uses the final lengths of `list_names` and has a renamed target.

        The target needs private names because the two loops often use the same ones.
        """
        (loop_copy,) = self._substitute_lengths([loop], list_names)
        target_names = collect_bound_names(loop.target)
        for node in collect_ast_nodes([loop_copy.target, *loop_copy.body]):
            if isinstance(node, ast.Name) and node.id in target_names:
                node.id = self._make_private_name(f"{stem_prefix} {node.id}")
        return loop_copy

    def _build_required_count(self) -> list[ast.stmt]:
        """Return statements that set `REQUIRED` to the number of producer iterations that `ROW` needs."""
        pair = self._pair
        # The list index that the first iteration of the producer fills.
        first_index = "(FINAL_LENGTH - ITEM_COUNT)"
        if pair.allocations:
            first_index = str(next(iter(find_induction_variables(pair.producer).values())))
        statements = self._build_statements("REQUIRED = 0")
        for name in pair.list_names:
            statements += self._build_statements(
                f"REQUIRED = max(REQUIRED, ROW + {pair.max_read_offsets[name] + 1} - {first_index})",
                FINAL_LENGTH=self._make_length_variable(name),
            )
        return statements

    def _build_producer_loop(self, producer: ast.For, condition: str) -> ast.stmt:
        """Return a loop that runs the next iterations of `producer` while the template `condition` holds."""
        (loop,) = self._build_statements(
            f"while {condition}: TARGET = ITEMS[PRODUCED]; PRODUCED += 1", TARGET=producer.target
        )
        assert isinstance(loop, ast.While)
        loop.body += deepcopy(producer.body)
        return ast.copy_location(loop, producer)

    def _replace_iteration_with_indexing(self, consumer: ast.For) -> list[ast.stmt]:
        """Make `consumer` iterate over a range in place of each produced list, which is still incomplete.

        Return the statements that read the items by index instead.
        """
        item_reads: list[ast.stmt] = []
        replacements: dict[ast.AST, ast.expr] = {}
        for target, iterable in pair_targets_with_iterables(consumer.target, consumer.iter):
            match match_list_suffix(iterable):
                case name, start if iterable and name in self._pair.list_names:
                    item_reads += self._build_statements(
                        f"TARGET = LIST[ROW + {start}]", TARGET=deepcopy(target), LIST=ast.Name(name)
                    )
                    unused_target = ast.Name(self._make_private_name("_"), ast.Store())
                    replacements[target] = ast.copy_location(unused_target, target)
                    replacements[iterable] = self._build_expression(
                        f"range({start}, FINAL_LENGTH)", FINAL_LENGTH=self._make_length_variable(name)
                    )
        replace_descendants(consumer, replacements.get)
        return item_reads
