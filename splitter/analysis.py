"""Walks a Dynamo graph once, and works out for each node whether it lowers and what it touches."""

import dataclasses
import linecache
import operator
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.aten.scalars import SYMBOLIC, ScalarTable
from fusionbackend.lowering.frontend.recording import Recorder, Recording, Slot, TensorMeta, meta_of
from fusionbackend.lowering.frontend.subgraph import RecordedNode, check_lowers
from fusionbackend.lowering.ir import Origin
from fusionbackend.lowering.modes import Mode, mode_restored
from fusionbackend.lowering.symbolic.sizes import hint, product
from fusionbackend.lowering.trees import leaves, map_leaves
from fusionbackend.lowering.unsupported import Reason, Unsupported
from fusionbackend.splitter.checkpoints import checkpoint
from fusionbackend.splitter.data_assignments import assign_data
from fusionbackend.splitter.forcing import is_forced_out
from fusionbackend.splitter.origins import op_name, origin_of
from fusionbackend.splitter.plain_values import builds_record, is_constant, is_query
from fusionbackend.splitter.symbols import SymbolSources


@dataclass(frozen=True)
class Fallback:
    """Why one op runs in eager PyTorch."""

    reason: Reason
    op: str
    detail: str
    file: str = ""
    line: int = 0
    module: str = ""
    # The text of that line.
    code: str = ""

    @staticmethod
    def of(cause: Unsupported, origin: Origin) -> "Fallback":
        code = linecache.getline(origin.file, origin.line).strip()
        return Fallback(cause.reason, origin.op, cause.detail, origin.file, origin.line, origin.module, code)


@dataclass(eq=False)
class Memory:
    """What a tensor shares with its views."""

    is_input: bool = False
    is_parameter: bool = False
    is_output: bool = False
    # Set once a write has given every view of it a gradient history.
    gained_grad: bool = False
    # The nodes whose backward reads it in eager.
    saved_by: list[fx.Node] = field(default_factory=list)


@dataclass(eq=False)
class _Tensor:
    meta: TensorMeta | Unsupported
    memory: Memory
    # Whether it is `x.data`, or a view of that.
    hides_writes: bool = False


@dataclass(eq=False)
class NodeFacts:
    step: RecordedNode
    mode: Mode
    fallback: Fallback | None = None
    # The tensor arguments as they were just before the node ran.
    argument_metas: dict[fx.Node, TensorMeta] = field(default_factory=dict)
    reads: set[Memory] = field(default_factory=set)
    writes: set[Memory] = field(default_factory=set)
    # It has no recording, so it might write to anything that it reads.
    may_write: bool = False
    # Keeps its order among the others with effects, such as drawing random numbers.
    has_effect: bool = False
    # Nothing may move across it.
    is_barrier: bool = False
    # The node that returned the tuple which this one takes an item of.
    item_of: fx.Node | None = None


def example_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _is_in_place(node: fx.Node) -> bool:
    name = op_name(node).split(".")[0]
    by_name = name.endswith("_") and not name.endswith("__") and getattr(operator, name, None) is None
    augmented = getattr(operator, name, None) is node.target and name.startswith("i") and name != "invert"
    return by_name or augmented or name in ("setitem", "__setitem__") or "out" in node.kwargs


class Analysis:
    """Nodes that only compute Python values or switch modes get no facts: they belong to no subgraph."""

    def __init__(self, module: fx.GraphModule, graph: fx.Graph, fake_mode: Any, forced_out: Set[str]) -> None:
        self._forced_out = forced_out
        self.sources = SymbolSources(graph)
        self.facts: dict[fx.Node, NodeFacts] = {}
        self.scalars: set[fx.Node] = set()
        self._module = module
        self._table = ScalarTable()
        self._table.bound = {*self.sources.integers, *self.sources.floats}
        self._recorder = Recorder(fake_mode, self._table)
        self._values: dict[fx.Node, Any] = {}
        self._verdicts: dict[Recording, Unsupported | None] = {}
        self._example_memory: dict[int, Memory] = {}
        # The calls that opened the stretches, such as a vmap, in which nothing may be compiled.
        self._open_regions: list[str] = []
        with mode_restored() as self.entry_mode:
            self.exit_mode = self.entry_mode
            for node in graph.nodes:
                self._visit(node)

    def memory_of(self, node: fx.Node) -> Memory:
        return self._values[node].memory

    def _visit(self, node: fx.Node) -> None:
        if node.op in ("placeholder", "get_attr"):
            self._visit_input(node)
        elif node.op == "output":
            for tensor in self._tensors_in(node):
                tensor.memory.is_output = True
        elif self._is_redundant(node):
            pass
        elif node.target in torch_internals.MODE_SWITCHES:
            self._switch_mode(node)
        elif not self._open_regions and self._has_plain_value(node):
            self._values[node] = example_of(node)
            self.scalars.add(node)
        elif node.target is operator.getitem and self._is_item_of_tuple(node):
            self._visit_item(node)
        else:
            self._visit_call(node)

    def _visit_input(self, node: fx.Node) -> None:
        example = example_of(node)
        if example is None and node.op == "get_attr":
            example = operator.attrgetter(str(node.target))(self._module)
        if self._is_known_scalar(example):
            self.scalars.add(node)
        self._values[node] = self._from_example(example)
        for tensor in leaves(self._values[node], _Tensor):
            tensor.memory.is_input = True
            tensor.memory.is_parameter |= isinstance(example, torch.nn.Parameter)

    def _tensors_in(self, node: fx.Node) -> list[_Tensor]:
        return [x for argument in node.all_input_nodes for x in leaves(self._values.get(argument), _Tensor)]

    def _has_plain_value(self, node: fx.Node) -> bool:
        """Whether a node's example is a Python value that follows from the graph's inputs."""
        arguments = node.all_input_nodes
        if builds_record(node) and all(x in self.scalars and is_constant(example_of(x)) for x in arguments):
            assert callable(node.target)
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), example_of)
            node.meta["example_value"] = node.target(*args, **kwargs)
            return True
        return self._is_known_scalar(example_of(node)) or is_query(node)

    def _is_known_scalar(self, example: Any) -> bool:
        items = example if isinstance(example, tuple) else (example,)
        symbolic = [item for item in items if isinstance(item, SYMBOLIC)]
        numeric = all(isinstance(item, (int, *SYMBOLIC)) for item in items)
        return (
            numeric
            and bool(symbolic or isinstance(example, torch.Size))
            and all(map(self._table.is_known, symbolic))
        )

    def _is_redundant(self, node: fx.Node) -> bool:
        if node.target in torch_internals.ASSERTIONS:  # Dynamo's guards already cover known conditions.
            return node.args[0] is True or node.args[0] in self.scalars
        return node.target in torch_internals.NO_OPS

    def _switch_mode(self, node: fx.Node) -> None:
        assert callable(node.target)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._values.__getitem__)
        self._values[node] = node.target(*args, **kwargs)
        self.exit_mode = Mode.current()

    def _is_item_of_tuple(self, node: fx.Node) -> bool:
        source = node.args[0]
        is_computed = isinstance(source, fx.Node) and source in self.facts
        return (
            is_computed
            and _takes_an_item(node)
            and isinstance(self._values[node.all_input_nodes[0]], tuple | list)
        )

    def _visit_item(self, node: fx.Node) -> None:
        (source,), index = node.all_input_nodes, node.args[1]
        self._values[node] = self._values[source][index]
        step = RecordedNode(node, [source], origin_of(node), node.meta.get("checkpoint", 0), index=index)
        self.facts[node] = NodeFacts(step, self.exit_mode, item_of=source)

    def _visit_call(self, node: fx.Node) -> None:
        used = leaves((node.args, node.kwargs), fx.Node)
        arguments = [argument for argument in used if isinstance(self._values.get(argument), _Tensor)]
        step = RecordedNode(node, arguments, origin_of(node), node.meta.get("checkpoint", 0))
        facts = self.facts[node] = NodeFacts(step, self.exit_mode)
        facts.has_effect = node.target in torch_internals.DEVICE_ASSERTIONS
        facts.reads = {tensor.memory for tensor in self._tensors_in(node)}
        try:
            self._refuse_early(node)
            facts.argument_metas = {argument: self._meta(self._values[argument]) for argument in arguments}
            recording = self._record(node, facts)
        except Unsupported as cause:
            self._visit_opaque(node, facts, cause)
            return
        facts.step.recording = recording
        self._adopt(node, facts, recording, arguments)
        verdict = self._verdict(recording, [facts.argument_metas[argument] for argument in arguments])
        if not verdict and is_forced_out(node, recording, self._forced_out):
            verdict = Unsupported("the fallback_ops switch names it", Reason.FORCED)
        if verdict:
            facts.fallback = Fallback.of(verdict, facts.step.origin)
            facts.has_effect |= any(
                torch.Tag.nondeterministic_seeded in call.op.tags for call in recording.calls
            )

    def _refuse_early(self, node: fx.Node) -> None:
        """Refuse the nodes that must not even be run on fake tensors."""
        self._refuse_in_region(op_name(node))
        self._refuse_target(node)
        for tensor in self._tensors_in(node):
            self._meta(tensor)
        self._refuse_without_tensor_result(node)
        for argument in node.all_input_nodes:
            if argument not in self.scalars and not isinstance(self._values.get(argument), _Tensor):
                reason = (
                    Reason.DATA_DEPENDENT if _is_number(example_of(argument)) else Reason.UNSUPPORTED_ARGUMENT
                )
                raise Unsupported(
                    f"uses {argument.name}, which is no tensor and not known in advance", reason
                )

    def _refuse_in_region(self, name: str) -> None:
        if name in torch_internals.REGION_OPENERS:
            self._open_regions.append(name)
        if self._open_regions:
            opener = self._open_regions[-1]
            if name in torch_internals.REGION_CLOSERS:
                self._open_regions.pop()
            raise Unsupported(f"runs under the state that {opener} sets", Reason.GLOBAL_STATE)

    def _refuse_target(self, node: fx.Node) -> None:
        arguments = map(self._values.get, node.all_input_nodes)
        if node.op == "call_module" or any(isinstance(x, torch.nn.Module) for x in arguments):
            raise Unsupported("calls a nested graph", Reason.HIGHER_ORDER_OP)
        if isinstance(node.target, torch_internals.HigherOrderOperator):
            raise Unsupported("is a higher-order op", Reason.HIGHER_ORDER_OP)
        if node.target is assign_data:
            raise Unsupported("gives a tensor other memory", Reason.GLOBAL_STATE)
        if builds_record(node):
            raise Unsupported("puts tensors or sizes in a record")

    def _refuse_without_tensor_result(self, node: fx.Node) -> None:
        example, takes_tensors = example_of(node), bool(self._tensors_in(node))
        acts_on_tensors = _is_in_place(node) or node.target in torch_internals.DEVICE_ASSERTIONS
        if leaves(example, torch.Tensor) or (takes_tensors and acts_on_tensors):
            return
        if any(map(_is_number, leaves(example, object))):
            raise Unsupported("returns a number that depends on data", Reason.DATA_DEPENDENT)
        is_harmless = op_name(node) in torch_internals.HARMLESS_CALLS or _is_assertion(node)
        # A call that neither takes nor returns anything may change what all later ones mean.
        if not (takes_tensors or example is not None or is_harmless):
            self._open_regions.append(op_name(node))
        raise Unsupported("has effects and returns no tensor", Reason.GLOBAL_STATE)

    def _meta(self, tensor: _Tensor) -> TensorMeta:
        if isinstance(tensor.meta, Unsupported):
            raise Unsupported(tensor.meta.detail, tensor.meta.reason)
        if tensor.memory.gained_grad and tensor.meta.type.dtype.is_floating_point:
            return dataclasses.replace(tensor.meta, requires_grad=True)
        return tensor.meta

    def _record(self, node: fx.Node, facts: NodeFacts) -> Recording:
        def describe(argument: fx.Node) -> Any:
            return facts.argument_metas.get(argument) or self._values[argument]

        args, kwargs = fx.node.map_arg((node.args, node.kwargs), describe)
        try:
            recording = self._recorder.record(node.target, args, kwargs, facts.mode)
        except Unsupported:
            raise
        except Exception as error:
            raise Unsupported(f"could not be recorded: {error!r}", Reason.UNSUPPORTED_OP) from error
        ours = [recording.final_metas[slot].type for slot in leaves(recording.result, Slot)]
        theirs = leaves(example_of(node), torch.Tensor)
        for type, example in zip(ours, theirs):
            count = self._table.convert(example.numel())
            if type.dtype != example.dtype or hint(product(type.shape)) != hint(count):
                raise Unsupported(
                    "its recording disagrees with Dynamo about the result", Reason.UNSUPPORTED_OP
                )
        if not recording.calls and _is_in_place(node):
            raise Unsupported("changes a tensor without any op", Reason.GLOBAL_STATE)
        if isinstance(recording.result, tuple | list) and not all(map(_takes_an_item, node.users)):
            raise Unsupported("its tuple of results is used whole")
        return recording

    def _verdict(self, recording: Recording, metas: list[TensorMeta]) -> Unsupported | None:
        if recording not in self._verdicts:
            self._verdicts[recording] = None
            try:
                check_lowers(recording, metas)
            except Unsupported as cause:
                self._verdicts[recording] = cause
            except Exception as error:
                self._verdicts[recording] = Unsupported(
                    f"its lowering failed: {error!r}", Reason.COMPILER_ERROR
                )
        return self._verdicts[recording]

    def _adopt(self, node: fx.Node, facts: NodeFacts, recording: Recording, arguments: list[fx.Node]) -> None:
        """Take over the results of a recording, and its effects on the arguments."""
        tensors: dict[Slot, _Tensor] = {
            Slot(i): self._values[argument] for i, argument in enumerate(arguments)
        }
        for slot, meta in recording.final_metas.items():
            if slot.index >= len(arguments):
                home = tensors.get(recording.homes[slot])
                hides_writes = home is not None and (home.hides_writes or recording.hides_writes)
                tensors[slot] = _Tensor(meta, home.memory if home else Memory(), hides_writes)
            elif slot in recording.written:
                before = facts.argument_metas[arguments[slot.index]]
                tensors[slot].meta = meta
                tensors[slot].memory.gained_grad |= meta.requires_grad and not before.requires_grad
                facts.writes.add(tensors[slot].memory)
                if tensors[slot].hides_writes:
                    self._leave_savers_to_eager(tensors[slot].memory)
        for slot in recording.saved:
            if slot in tensors:
                tensors[slot].memory.saved_by.append(node)
        self._values[node] = map_leaves(recording.result, lambda x: tensors[x] if isinstance(x, Slot) else x)
        # One tensor under two names would cross a border as two inputs.
        if isinstance(recording.result, Slot) and recording.result.index < len(arguments):
            node.replace_all_uses_with(arguments[recording.result.index])
            if not recording.calls:
                del self.facts[node]

    def _leave_savers_to_eager(self, memory: Memory) -> None:
        """Whether eager's backward sees a change through `.data` depends on how an op saved the tensor."""
        cause = Unsupported("saves a tensor for backward that is then changed through .data", Reason.ALIASING)
        for facts in (self.facts[node] for node in memory.saved_by if node in self.facts):
            facts.fallback = facts.fallback or Fallback.of(cause, facts.step.origin)
        memory.saved_by.clear()

    def _visit_opaque(self, node: fx.Node, facts: NodeFacts, cause: Unsupported) -> None:
        """A node that has no recording: Dynamo's example is all that is known of it."""
        facts.fallback = Fallback.of(cause, facts.step.origin)
        facts.has_effect = True
        facts.may_write = node.target is not checkpoint
        facts.is_barrier = cause.reason is Reason.GLOBAL_STATE
        if node.target is assign_data:
            self._rebind(node)
        for argument in node.all_input_nodes:
            example, tensor = example_of(argument), self._values.get(argument)
            if isinstance(tensor, _Tensor) and isinstance(example, torch.Tensor):
                self._example_memory[torch_internals.memory_identity(example)] = tensor.memory
                if _is_in_place(node):
                    facts.writes.add(tensor.memory)
                    tensor.meta = self._from_example(example).meta
                    tensor.memory.gained_grad |= example.requires_grad and facts.mode.grad_enabled
        is_record = builds_record(node)
        self._values[node] = self._tensors_in(node) if is_record else self._from_example(example_of(node))

    def _rebind(self, node: fx.Node) -> None:
        """From here on the tensor shares memory with the one that it is set to, as two inputs may."""
        target = node.all_input_nodes[0]
        self._leave_savers_to_eager(self.memory_of(target))
        self._values[target].meta = self._from_example(example_of(node)).meta
        for tensor in self._tensors_in(node):
            tensor.memory.is_input = True

    def _from_example(self, example: Any) -> Any:
        def describe(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            memory = self._example_memory.setdefault(torch_internals.memory_identity(leaf), Memory())
            try:
                return _Tensor(meta_of(leaf, self._table), memory)
            except Unsupported as cause:
                return _Tensor(cause, memory)

        return map_leaves(example, describe)


def _is_number(example: Any) -> bool:
    return isinstance(example, (int, float, *SYMBOLIC))


def _takes_an_item(node: fx.Node) -> bool:
    return node.target is operator.getitem and isinstance(node.args[1], int)


def _is_assertion(node: fx.Node) -> bool:
    return node.target in torch_internals.ASSERTIONS or "sym_constrain_range" in op_name(node)
