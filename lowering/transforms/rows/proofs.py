"""Two analyses: in which rows a cotangent can be nonzero, and which rows of a value are needed."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Kind, Node, Program, Value
from fusionbackend.lowering.ir.matching import base_of, operand_of, unstretched
from fusionbackend.lowering.symbolic.sizes import Size
from fusionbackend.lowering.transforms.experts.positions import are_inverses, is_permutation
from fusionbackend.lowering.transforms.rows.dims import PRODUCTS, embedded, operand_dims, result_dims
from fusionbackend.lowering.transforms.rows.sets import Known, Marked, Routed, Rows, intersection, union
from fusionbackend.lowering.transforms.rows.visibility import BACKWARDS, FORWARDS, first_query, through

# Each gives zeros in a row where its first operand has them.
_KEEP_ZEROS = (P.convert, P.neg, P.sum, P.flip, P.pick, P.div)
_QUICK_CALLS = (P.cumsum, P.literal)


def early_values(nodes: Iterable[Node], inputs: Iterable[Value]) -> set[Value]:
    """Those that can be worked out quickly from these inputs, ahead of the program."""
    early = set(inputs)
    for node in nodes:
        if (node.prim.kind is not Kind.LIBRARY or node.prim in _QUICK_CALLS) and early.issuperset(
            node.inputs
        ):
            early.update(node.outputs)
    return early


def _marked(node: Node, position: int, early: Container[Value]) -> Known:
    """The rows in which a mask lets an operand through to the result."""
    if node.prim not in (P.mul, P.where) or (node.prim is P.where and position == 0):
        return {}
    mask = node.inputs[1 - position if node.prim is P.mul else 0]
    marks = unstretched(mask)
    dims = tuple(dim for dim, size in enumerate(marks.shape) if size != 1)
    if not dims or mask not in early or marks.shape[: dims[-1]] != mask.shape[: dims[-1]]:
        return {}
    return {dims: Marked(base_of(marks, P.reshape), by_zeros=position == 2)}


class Zeros:
    """The `known` rows of each value that follows from a cotangent. It is zero in all others."""

    def __init__(
        self,
        program: Program,
        cotangents: Sequence[Value],
        early: Container[Value],
        sources: Mapping[Value, Value],
    ) -> None:
        """`sources` has forward's value for each saved one."""
        self._early, self._sources = early, sources
        # A cotangent's own zeros show only in its data.
        self.known: dict[Value, Known] = {x: _by_data(x) for x in cotangents}
        for node in program.nodes:
            if any(operand in self.known for operand in node.inputs):
                self.known.update((result, {}) for result in node.outputs)
                self.known.update(zip(node.outputs, self._results(node)))

    def _results(self, node: Node) -> list[Known]:
        prim, inputs = node.prim, node.inputs
        carriers = [position for position, operand in enumerate(inputs) if operand in self.known]
        if prim in BACKWARDS and carriers == [0]:
            found = {dims: through(node, dims, rows) for dims, rows in self.known[inputs[0]].items()}
            return [{dims: sets[i] for dims, sets in found.items() if i < len(sets)} for i in range(3)]
        if prim is P.gather and carriers == [0] and len(inputs) == 2:
            return [self._routed(*inputs)]
        if prim is P.scatter and carriers == [1] and P.constant_value(inputs[0]) == 0:
            return [_scattered(self.known[inputs[1]], inputs[0], inputs[2:])]
        if prim is P.copy:
            return [self.known[inputs[0]]]
        if prim in (P.add, P.sub, P.cat, P.splice) or (prim is P.where and 0 not in carriers):
            terms = [i for i in range(prim is P.where, len(inputs)) if P.constant_value(inputs[i]) != 0]
            return [union(self._carried(node, i) for i in terms)] if terms == carriers else []
        is_factor = (
            prim in (P.mul, *PRODUCTS)
            and len(inputs) == 2 + (prim is P.grouped_matmul)
            and len(carriers) == 1
        )
        if is_factor or (carriers == [0] and (prim in _KEEP_ZEROS or prim.kind is Kind.VIEW)):
            return [self._carried(node, carriers[0])]
        return []

    def _carried(self, node: Node, position: int) -> Known:
        """The rows of the result that one operand can make nonzero."""
        known: Known = {}
        for dims, rows in self.known.get(node.inputs[position], {}).items():
            if (
                dims == (0,)
                and isinstance(rows, Routed)
                and not rows.order
                and _splits_off(node, rows.repeats)
            ):
                known[dims] = rows.first
            elif after := result_dims(node, position, dims):
                known[after] = rows
            elif position == 1 and P.constant_value(node.inputs[0]) == 0 and node.prim is P.splice:
                known.update({dims: whole} if (whole := embedded(node, Rows(dims, rows))) else {})
        return intersection(known, _marked(node, position, self._early))

    def _routed(self, table: Value, index: Value) -> Known:
        """Rows are repeated and permuted on their way to the experts, and put back after them."""
        order, rows = self._sources.get(index, index), self.known[table].get((0,))
        if not is_permutation(order) or index.shape != table.shape[:1]:
            return {}
        if isinstance(rows, Routed):
            before = rows.order and self._sources.get(rows.order, rows.order)
            if before is None or not are_inverses(before, order):
                return {}
            return {(0,): rows.first if rows.repeats == 1 else Routed(rows.first, rows.repeats, None)}
        apart = operand_of(table, P.reshape)
        if apart and apart.rank > 1 and apart.shape[2:] == table.shape[1:] and (0,) in self.known[apart]:
            return {(0,): Routed(self.known[apart][0,], apart.shape[1], index)}
        return {(0,): Routed(rows, 1, index)} if rows else {}

    def summed_rows(self, node: Node) -> list[tuple[int, Rows]]:
        """The sets of rows that a node adds up, each with the position of the operand that has it."""
        found = (
            (i, Rows(*pair)) for i, x in enumerate(node.inputs[:2]) for pair in self.known.get(x, {}).items()
        )
        if node.prim is P.sum:
            return [(i, rows) for i, rows in found if set(rows.dims) <= set(node.params["dims"])]
        if node.prim is P.grouped_outer:
            return [(i, rows) for i, rows in found if rows.dims == (0,)]
        is_product = node.prim is P.matmul and node.output.rank == 2
        return [(i, rows) for i, rows in found if is_product and rows.dims == (1 - i,)]


def _splits_off(node: Node, repeats: Size) -> bool:
    """Whether it gives the repeats of each row a dimension of their own."""
    before, after = node.inputs[0].shape, node.output.shape
    return node.prim is P.reshape and after[1:2] == (repeats,) and before[:1] == (after[0] * repeats,)


def _scattered(known: Known, base: Value, indices: Sequence[Value]) -> Known:
    """Updates stay in their rows if no index addresses those, or the first only counts along them."""
    rank, first = indices[0].rank, unstretched(indices[0])
    kept = {
        tuple(dim - rank + len(indices) for dim in dims): x for dims, x in known.items() if min(dims) >= rank
    }
    counts = base_of(first, P.reshape).made_by(P.iota) and first.numel == first.shape[0] == base.shape[0]
    return kept | {dims: rows for dims, rows in known.items() if dims == (0,) and counts}


def _by_data(cotangent: Value) -> Known:
    dims = tuple(dim for dim, size in enumerate(cotangent.shape[:-1]) if size != 1)
    return {dims: Marked(cotangent, width=cotangent.shape[-1])} if dims else {}


def operand_rows(node: Node, rows: Rows) -> list[Rows | None] | None:
    """The rows of each operand that give these of the result. None for one that is needed whole."""
    if node.prim is P.narrow and (whole := embedded(node, rows)):
        return [Rows(rows.dims, whole)]
    before = operand_dims(node, rows.dims)
    return [Rows(dims, rows.members) if dims else None for dims in before] if before else None


def needed_rows(
    program: Program,
    settled: Mapping[Node, Sequence[Rows | None]],
    early: Container[Value],
    narrowed: Callable[[Known], Known],
) -> dict[Node, Known]:
    """For each node that takes rows by themselves, those that its users need.

    What the `settled` nodes need of their operands is given. Masks that are `early` need less than they get.
    `narrowed` drops the sets that a node will not be run on.
    """
    wanted: dict[Value, Known] = {value: {} for value in program.outputs}
    found: dict[Node, Known] = {}
    repeated = {node.output for node in program.nodes if node.prim in FORWARDS}
    for node in reversed(program.nodes):
        needs: list[Known] = [{} for _ in node.inputs]
        results = node.outputs[:1] if node.prim is P.attention else node.outputs
        asked = union([wanted[x] for x in results if x in wanted] or [{}])
        if node.prim in BACKWARDS and node.inputs[1] not in repeated:
            pass  # Beside the statistics of a real forward, rows of zeros could overflow.
        elif node in settled:
            needs = [{rows.dims: rows.members} if rows else {} for rows in settled[node]]
        elif node.prim in FORWARDS:
            for dims, queries in asked.items():
                for position, members in enumerate(through(node, dims, queries), first_query(node)):
                    needs[position][dims] = members
        elif not node.has_effect and node.prim is not P.grouped_matmul:  # Its spare slots would hold zeros.
            ways = {
                dims: way for dims, rows in asked.items() if (way := operand_rows(node, Rows(dims, rows)))
            }
            found[node] = narrowed({dims: asked[dims] for dims in ways})
            for need, *operands in zip(needs, *map(ways.__getitem__, found[node])):
                need.update(filter(None, operands))
            needs = [
                intersection(need, _marked(node, position, early)) for position, need in enumerate(needs)
            ]
        for operand, need in zip(node.inputs, needs):
            wanted[operand] = union([wanted[operand], need]) if operand in wanted else need
    return found
