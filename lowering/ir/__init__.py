"""The IR, and the tools that work on any program."""

from fusionbackend.lowering.ir.nodes import (
    PRIMITIVES,
    Builder,
    IRError,
    Kind,
    Node,
    Operand,
    Origin,
    Primal,
    Primitive,
    Program,
    Recompute,
    Scope,
    TensorType,
    Update,
    Value,
    ancestry,
    live_nodes,
    require,
    result_types,
    same_type,
)
from fusionbackend.lowering.ir.rewriting import Copier, Rewriter, rewrite
from fusionbackend.lowering.ir.stages import Context
