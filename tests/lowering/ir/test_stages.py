import dataclasses
import types

import pytest
from ir_programs import build, names, tensor

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import IRError, stages
from fusionbackend.lowering.ir.rewriting import rewrite
from fusionbackend.lowering.ir.stages import Context, Stage, run_stages


def swap(old, new):
    def rule(node, operands):
        return [new(*operands)] if node.prim is old else None

    return Stage(f"{old}_to_{new}", lambda program, _: rewrite(program, rule))


IDLE = Stage("idle", lambda program, _: program)


def test_each_stage_gets_the_program_that_the_one_before_it_made():
    program, both = build(P.exp, tensor(2)), [swap(P.exp, P.sin), swap(P.sin, P.cos)]
    assert names(run_stages(both, program, Context(), None)) == ["cos"]
    assert names(run_stages(both[::-1], program, Context(), None)) == ["sin"]


def test_stages_get_the_context_and_idle_ones_hand_the_same_program_on():
    program, context, seen = build(P.exp, tensor(2)), Context(may_assume=True), []
    spy = Stage("spy", lambda program, context: seen.append(context) or program)
    assert run_stages([spy, IDLE, spy], program, context, None) is program
    assert seen == [context, context]


def test_the_watcher_gets_each_stages_name_its_result_and_its_own_seconds(monkeypatch):
    clock = iter([10.0, 11.0, 20.0, 23.0])
    monkeypatch.setattr(stages, "time", types.SimpleNamespace(perf_counter=lambda: next(clock)))
    program, seen = build(P.exp, tensor(2)), []
    result = run_stages([IDLE, swap(P.exp, P.sin)], program, Context(), lambda *args: seen.append(args))
    assert seen == [("idle", program, 1.0), ("exp_to_sin", result, 3.0)]


def test_a_stage_that_returns_a_bad_program_is_named_and_is_the_last_to_run():
    bad = Stage("backwards", lambda program, _: dataclasses.replace(program, nodes=program.nodes[::-1]))
    program, seen = build(lambda x: P.sin(P.exp(x)), tensor(2)), []
    with pytest.raises(IRError, match="in the stage backwards: sin uses a value before its definition"):
        run_stages([IDLE, bad, IDLE], program, Context(), lambda name, *_: seen.append(name))
    assert seen == ["idle"]


def test_a_stage_that_breaks_a_shape_rule_is_named():
    with pytest.raises(IRError, match=r"in the stage add_to_matmul: matmul\(.*shapes do not match"):
        run_stages([swap(P.add, P.matmul)], build(P.add, tensor(2, 3), tensor(2, 3)), Context(), None)
