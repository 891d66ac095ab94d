"""Any stage may rely on something about the inputs, if its context allows. Each call then checks it first."""

import dataclasses
import functools
import operator
from typing import NamedTuple

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.autodiff.saving import draws
from fusionbackend.lowering.ir import Builder, Copier, Program, Value, live_nodes, require


def assume_none(subject: str, wrong: Value) -> None:
    """State that no element of `wrong` is true. The report calls the check "<subject>_check"."""
    count = P.sum(P.convert(wrong, torch.int64), dims=tuple(range(wrong.rank)))
    P.assumption(P.reshape(count, shape=()), subject=subject)


class Check(NamedTuple):
    name: str
    # It takes the inputs of the program that it checks, and returns zero if all assumptions hold.
    program: Program


def split_off_check(program: Program) -> tuple[Program, Check | None]:
    assumptions = [node for node in program.nodes if node.prim is P.assumption]
    if not assumptions:
        return program, None
    require(all(node.prim is not P.call for node in program.nodes), "calls have to be inlined first")
    counts = [node.inputs[0] for node in assumptions]
    copier = Copier(Builder(values_only=True))
    copier.add_inputs(program.inputs)
    for node in live_nodes([node for node in program.nodes if not node.has_effect], counts):
        require(not draws(node), "an assumption depends on random numbers")
        copier.add(node)
    total = functools.reduce(operator.add, (P.transfer(copier[x], device=counts[0].device) for x in counts))
    name = "_".join([*dict.fromkeys(node.params["subject"] for node in assumptions), "check"])
    nodes = live_nodes([node for node in program.nodes if node.prim is not P.assumption], program.outputs)
    check = Check(name, copier.builder.finish([total], program.symbols))
    return dataclasses.replace(program, nodes=nodes), check
