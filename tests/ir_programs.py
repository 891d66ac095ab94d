"""Builds small programs by hand, and runs them on the primitives' references."""

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Builder, TensorType
from fusionbackend.lowering.ir.verify import verify
from fusionbackend.lowering.symbolic.sizes import Expr, atoms_of, evaluate, evaluate_shape, symbol

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
# Two sizes that only their hints make equal.
S, T = symbol("s", 4, 2), symbol("t", 4, 2)


def tensor(*shape, dtype=torch.float64, device=CPU):
    return TensorType(shape, dtype, device)


def half(*shape, device=CPU):
    return tensor(*shape, dtype=torch.bfloat16, device=device)


def index(*shape):
    return tensor(*shape, dtype=torch.int64)


def build(function, *types, values_only=False):
    builder = Builder(values_only=values_only)
    results = function(*map(builder.input, types))
    symbols = tuple(sorted(hints(builder)))
    program = builder.finish(results if isinstance(results, list | tuple) else [results], symbols)
    verify(program)
    return program


def hints(program):
    atoms = (atom for value in program.inputs for size in value.shape for atom in atoms_of(size))
    return {atom.text: atom.hint for atom in atoms if atom.op == "symbol"}


def names(program):
    return [node.prim.name for node in program.nodes]


def nodes_of(program, prim):
    return [node for node in program.nodes if node.prim is prim]


def shapes_of(program, prim):
    return [node.output.shape for node in nodes_of(program, prim)]


def listing(program):
    """All that a program says, for comparing it with a copy."""
    values = [*program.inputs, *(value for node in program.nodes for value in node.outputs)]
    lines = [(n.prim, list(map(values.index, n.inputs)), n.params, n.origin, n.scope) for n in program.nodes]
    return [value.type for value in values], lines, list(map(values.index, program.outputs)), program.symbols


def attend(q, k, v, *bias, **changes):
    """All four results of an attention."""
    params = {"kernel": "cpu", "dropout": 0.0, "causal": False, "window": None, "scale": None}
    return q.builder.apply(
        P.attention, [q, k, v, *bias], params | {"extras": ("bias",) * len(bias)} | changes
    )


def assert_positive(x, message="not positive"):
    P.assertion(P.gt(P.reshape(P.amin(x, dims=tuple(range(x.rank))), shape=()), 0), message=message)


def run(program, inputs, **sizes):
    """Everything runs on the CPU, whichever device the program names."""
    sizes = hints(program) | sizes

    def concrete(param):
        if isinstance(param, tuple):
            return tuple(map(concrete, param))
        if isinstance(param, Expr):
            return evaluate(param, sizes)
        return CPU if isinstance(param, torch.device) else param

    values = dict(zip(program.inputs, inputs, strict=True))
    for node in program.nodes:
        operands = [values[operand] for operand in node.inputs]
        if node.prim is P.call:
            results = run(node.params["body"], operands, **sizes)
        else:
            results = node.prim.reference(*operands, **{k: concrete(v) for k, v in node.params.items()})
        values.update(zip(node.outputs, [results] if torch.is_tensor(results) else results, strict=True))
    return [values[output] for output in program.outputs]


def sample(program, **sizes):
    """Inputs. In low precision they are small integers, whose sums no order of adding rounds."""

    def one(value):
        shape = evaluate_shape(value.shape, hints(program) | sizes)
        if value.dtype is torch.float64:
            return torch.randn(shape, dtype=value.dtype)
        return torch.randint(-1 if value.dtype.is_floating_point else 0, 2, shape).to(value.dtype)

    return list(map(one, program.inputs))


def assert_same_values(before, after, inputs=None, **sizes):
    verify(after)
    assert [value.type for value in after.outputs] == [value.type for value in before.outputs]
    inputs = inputs or sample(before, **sizes)
    results = []
    for program in (after, before):
        torch.manual_seed(1)
        results.append(run(program, inputs, **sizes))
    torch.testing.assert_close(*results)
