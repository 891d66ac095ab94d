import pytest
from ir_programs import build, tensor

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Builder, Kind
from fusionbackend.lowering.ir.matching import Uses, base_of, chain_to, operand_of, unstretched


def test_a_chain_passes_only_the_given_primitives_and_kinds_and_stops_where_told():
    x = Builder().input(tensor(2, 3))
    grown = P.exp(x)
    turned = P.transpose(grown)
    flat = P.reshape(turned, shape=(6,))
    assert chain_to(flat, Kind.VIEW) == (grown, [turned.node, flat.node])
    assert chain_to(flat, P.reshape) == chain_to(flat, Kind.VIEW, until={turned}) == (turned, [flat.node])
    assert chain_to(flat, P.permute) == (flat, [])
    assert [base_of(flat), base_of(flat, Kind.VIEW, P.exp), base_of(x)] == [grown, x, x]


def test_an_operand_is_found_only_behind_the_primitive_that_is_asked_for():
    x = Builder().input(tensor(1, 3))
    assert [operand_of(value, P.exp) for value in (P.exp(x), P.sin(x), x)] == [x, None, None]
    assert unstretched(P.broadcast_to(x, (2, 3))) is x
    assert unstretched(P.transpose(x)) is P.transpose(x)


def test_a_reader_counts_once_and_being_returned_counts_as_a_use():
    program = build(lambda x, _: [P.exp(x) * P.exp(x), P.sin(x), P.cos(P.sin(x))], tensor(2), tensor(2))
    (x, unused), (exp, mul, sin, cos), uses = program.inputs, program.nodes, Uses(program)
    assert [uses[x], uses[unused], uses[exp.output]] == [[exp, sin], [], [mul]]
    assert [uses.sole(node.output, node.prim) for node in (exp, sin, cos)] == [exp, None, cos]
    assert uses.sole(exp.output, P.sin) is None


@pytest.mark.parametrize(
    ("function", "lengths"),
    [
        (lambda a, b, c: a + b + c, [3]),
        (lambda a, b, c: [a + b + c, a + b], [2, 2]),
        (lambda a, b, c: (a + b + c) * (a + b), [2, 2]),
        (lambda a, b, c: a + (b + c), [2, 2]),
        (lambda a, b, c: a + a - b, []),
    ],
    ids=["chain", "partial sum returned", "partial sum read", "nested on the right", "doubled"],
)
def test_a_sum_runs_through_partial_sums_that_have_no_other_use(function, lengths):
    program = build(function, *[tensor(2)] * 3)
    sums = Uses(program).sums(program.nodes)
    assert list(map(len, sums.values())) == lengths
    assert all(last.inputs[1] is terms[-1] for last, terms in sums.items())
