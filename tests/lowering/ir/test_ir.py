import ast

import pytest
import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Builder, IRError, Origin, TensorType
from fusionbackend.lowering.ir.printer import format_program
from fusionbackend.lowering.ir.verify import verify
from fusionbackend.lowering.symbolic.sizes import symbol

CPU = torch.device("cpu")


def start(shape=(2, 3), dtype=torch.float32):
    builder = Builder()
    return builder, builder.input(TensorType(shape, dtype, CPU))


def names(program):
    return [node.prim.name for node in program.nodes]


def test_common_subexpressions_are_shared_and_dead_code_is_dropped():
    builder, x = start()
    P.cos(x)
    assert names(builder.finish([P.exp(x) + P.exp(x)])) == ["exp", "add"]


def test_constants_fold_with_the_rounding_of_their_dtype():
    _, x = start(dtype=torch.bfloat16)
    assert P.constant_value(P.full_like(x, 256) + 1) == 256
    assert P.constant_value(P.sqrt(P.full_like(x, 3) * 3)) == 3
    assert x * 1 is x


def test_folding_keeps_the_sign_of_zero_and_leaves_errors_to_run_time():
    _, x = start()
    assert x * 0.0 is not x * -0.0
    assert x + 0.0 is not x
    _, n = start(dtype=torch.int64)
    assert P.constant_value(P.trunc_div(P.full_like(n, 1), 0)) is None


def test_shape_rules_name_the_mismatch():
    builder, x = start()
    with pytest.raises(IRError, match=r"matmul\(torch.float32\[2, 3\], torch.float32\[2, 3\]\)"):
        P.matmul(x, x)
    with pytest.raises(IRError, match="operands differ"):
        builder.apply(P.add, [x, P.convert(x, torch.float64)], {})


def test_verifier_finds_broken_programs():
    builder, x = start((symbol("s0", 4), 3))
    program = builder.finish([P.sin(P.exp(x))], symbols=("s0",))
    verify(program)
    program.nodes.reverse()
    with pytest.raises(IRError, match="before its definition"):
        verify(program)
    program.nodes.reverse()
    program.symbols = ()
    with pytest.raises(IRError, match="unbound symbol"):
        verify(program)


def test_printed_program_is_python_whatever_the_users_names():
    builder, x = start((symbol("s0", 4), 3))
    builder.origin = Origin("softmax", "/src/model.py", 7, 'layer"\nimport os')
    text = format_program(builder.finish([P.sum(x * 0.5, dims=(1,))], symbols=("s0",)), "f")
    assert [type(statement) for statement in ast.parse(text).body[0].body] == [
        ast.Assign,
        ast.Assign,
        ast.Return,
    ]
    assert "a0: f32[s0, 3]" in text
    assert "= mul(a0, 0.5)  # f32[s0, 3]" in text
    assert "model.py:7" in text
