"""Walks a Dynamo graph once, and works out for each node whether it lowers and what it touches."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence, Set
from typing import Any

import torch
from torch import fx

from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.aten.scalars import SYMBOLIC, ScalarTable
from fusionbackend.lowering.frontend.subgraph import check_lowers
from fusionbackend.lowering.ir import Scope
from fusionbackend.lowering.modes import Mode, mode_restored
from fusionbackend.lowering.recording.as_eager.eager_forms import KEEP_DTYPE_OF
from fusionbackend.lowering.recording.flex_attention import HasKernel, WrittenOut
from fusionbackend.lowering.recording.recorder import Recorder
from fusionbackend.lowering.recording.records import (
    AtenCall,
    Body,
    RecordedNode,
    Recording,
    Slot,
    TensorMeta,
    meta_of,
)
from fusionbackend.lowering.symbolic.sizes import hint, product
from fusionbackend.lowering.trees import leaves, map_leaves
from fusionbackend.lowering.unsupported import Reason, Unsupported
from fusionbackend.splitter.checkpoints import Policies, checkpoint
from fusionbackend.splitter.facts import Fallback, Memory, NodeFacts, TensorFacts, example_of
from fusionbackend.splitter.forcing import is_forced_out
from fusionbackend.splitter.nested_graphs import InnerFallback, body_of, is_nested_call, nested_call
from fusionbackend.splitter.origins import is_in_place, op_name, origin_of
from fusionbackend.splitter.plain_values import builds_record, is_constant, is_query
from fusionbackend.splitter.preparing.data_assignments import assign_data
from fusionbackend.splitter.preparing.vmaps import vmap
from fusionbackend.splitter.preparing.wrappers import is_wrapper
from fusionbackend.splitter.symbols import SymbolSources, symbols_in


class Shared:
    """What the analyses of a graph and of those nested in it have in common."""

    def __init__(self, graph: fx.Graph, fake_mode: Any, forced_out: Set[str], has_kernel: HasKernel) -> None:
        self.forced_out, self.has_kernel = forced_out, has_kernel
        self.sources = SymbolSources(graph)
        self.table = ScalarTable(fake_mode.shape_env)
        self.table.bound = {*self.sources.integers, *self.sources.floats}
        self.table.guesses = self.sources.guesses(fake_mode.shape_env)
        self.recorder = Recorder(fake_mode, self.table)
        self.verdicts: dict[Recording, Unsupported | None] = {}
        self.bodies: dict[object, tuple[Body, list[TensorMeta]]] = {}


class Analysis:
    """Nodes that only compute Python values or switch modes get no facts: they belong to no subgraph."""

    def __init__(
        self, module: torch.nn.Module, graph: fx.Graph, shared: Shared, inputs: Sequence[TensorMeta] = ()
    ) -> None:
        """`inputs` describe a nested graph's tensors as one call gives them."""
        self.sources = shared.sources
        self.facts: dict[fx.Node, NodeFacts] = {}
        self.scalars: set[fx.Node] = set()
        self._module, self._shared, self._table = module, shared, shared.table
        self._inputs = iter(inputs)
        self._policies = Policies(shared.recorder)
        self._values: dict[fx.Node, Any] = {}
        self._example_memory: dict[int, Memory] = {}
        self._written_in_backward: set[Memory] = set()
        # The calls that opened the stretches, such as a vmap, in which nothing may be compiled.
        self._open_regions: list[str] = []
        with mode_restored() as self.entry_mode:
            self.exit_mode = self.entry_mode
            for node in graph.nodes:
                self._visit(node)
        cause = Unsupported("its backward writes to a tensor that others can see", Reason.OWN_BACKWARD)
        for memory in (each for each in self._written_in_backward if not each.is_scratch_for_backward):
            for node in memory.written_in_backward:
                self.facts[node].fall_back(cause)

    def tensor(self, node: Any) -> TensorFacts | None:
        found = self._values.get(node)
        return found if isinstance(found, TensorFacts) else None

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
        elif node in self.sources.finders:
            self._table.bound.update(self.sources.finders[node])
            self._visit_call(node)
            if _is_number(example_of(node)):
                self._values[node] = example_of(node)
                self.scalars.add(node)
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
        for tensor in leaves(self._values[node], TensorFacts):
            tensor.meta = next(self._inputs, tensor.meta)
            tensor.memory.is_input = True
            tensor.memory.is_parameter |= node.meta.get(
                "is_parameter", isinstance(example, torch.nn.Parameter)
            )

    def _tensors_in(self, node: fx.Node) -> list[TensorFacts]:
        return [
            x for argument in node.all_input_nodes for x in leaves(self._values.get(argument), TensorFacts)
        ]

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
        if (
            node.target in torch_internals.ASSERTIONS
        ):  # Dynamo's guards cover conditions on the inputs' sizes.
            return node.args[0] is True or (node.args[0] in self.scalars and not self._finders_for(node))
        return node.target in torch_internals.NO_OPS

    def _finders_for(self, node: fx.Node) -> list[fx.Node]:
        if not self.sources.found:
            return []
        names = (
            name for x in node.all_input_nodes if x in self.scalars for name in symbols_in(example_of(x))
        )
        return [self.sources.found[name] for name in names if name in self.sources.found]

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
        step = RecordedNode(node, [source], origin_of(node), _scope_of(node), index=index)
        self.facts[node] = NodeFacts(step, self.exit_mode, item_of=source)

    def _visit_call(self, node: fx.Node) -> None:
        used = leaves((node.args, node.kwargs), fx.Node)
        arguments = [argument for argument in used if isinstance(self._values.get(argument), TensorFacts)]
        step = RecordedNode(
            node, arguments, origin_of(node), _scope_of(node), carries=node.meta.get("carries")
        )
        facts = self.facts[node] = NodeFacts(step, self.exit_mode, finders=self._finders_for(node))
        facts.has_effect = node.target in (*torch_internals.DEVICE_ASSERTIONS, *torch_internals.ASSERTIONS)
        facts.reads = {tensor.memory for tensor in self._tensors_in(node)}
        try:
            self._refuse_early(node)
            facts.argument_metas = {argument: self._meta(self._values[argument]) for argument in arguments}
            if is_nested_call(node):
                self._visit_nested(node, facts)
                return
            recording = self._record(node, facts)
        except Unsupported as cause:
            self._visit_opaque(node, facts, cause)
            return
        metas = [facts.argument_metas[argument] for argument in arguments]
        step.recording, step.kept = recording, self._policies.kept(node, recording, metas)
        facts.has_effect |= bool(recording.foreign_calls)
        self._adopt(node, facts, recording, arguments)
        verdict = self._verdict(recording, metas)
        if not verdict and is_forced_out(node, recording, self._shared.forced_out):
            verdict = Unsupported("the fallback_ops switch names it", Reason.FORCED)
        if verdict:
            facts.fall_back(verdict)
            facts.has_effect |= any(
                torch.Tag.nondeterministic_seeded in getattr(call.op, "tags", ()) for call in recording.calls
            )

    def _visit_nested(self, node: fx.Node, facts: NodeFacts) -> None:
        def body(attribute: fx.Node, metas: Sequence[TensorMeta]) -> tuple[Body, list[TensorMeta]]:
            module, known = self._values[attribute], self._shared.bodies
            if (key := (module, facts.mode, *metas)) not in known:
                known[key] = body_of(module.graph, Analysis(module, module.graph, self._shared, metas), metas)
            return known[key]

        nested = facts.step.nested = nested_call(node, facts, self._module, self._table, body)
        self._values[node] = tuple(
            TensorFacts(meta, Memory(has_gradient=meta.requires_grad)) for meta in nested.results
        )
        for memory in facts.reads:
            memory.saved_by.append(node)

    def _refuse_early(self, node: fx.Node) -> None:
        """Refuse the nodes that must not even be run on fake tensors."""
        self._refuse_in_region(op_name(node))
        if not is_nested_call(node):
            self._refuse_target(node)
        for tensor in self._tensors_in(node):
            self._meta(tensor)
        for example in filter(is_wrapper, leaves(example_of(node), torch.Tensor)):
            meta_of(example, self._table)
        self._refuse_without_tensor_result(node)
        for argument in node.all_input_nodes:
            if argument not in self.scalars and not isinstance(
                self._values.get(argument), TensorFacts | fx.GraphModule
            ):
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
        if node.target is vmap or torch_internals.is_flex_attention(node.target):
            return
        arguments = map(self._values.get, node.all_input_nodes)
        if node.op == "call_module" or any(isinstance(x, torch.nn.Module) for x in arguments):
            raise Unsupported("calls a nested graph", Reason.HIGHER_ORDER_OP)
        if torch_internals.higher_order_name(node.target) and not torch_internals.is_triton_launch(
            node.target
        ):
            raise Unsupported("is a higher-order op", Reason.HIGHER_ORDER_OP)
        if node.target is assign_data:
            raise Unsupported("gives a tensor other memory", Reason.GLOBAL_STATE)
        if builds_record(node):
            raise Unsupported("puts tensors or sizes in a record")

    def _refuse_without_tensor_result(self, node: fx.Node) -> None:
        example, takes_tensors = example_of(node), bool(self._tensors_in(node))
        acts_on_tensors = is_in_place(node) or node.target in torch_internals.DEVICE_ASSERTIONS
        acts_on_tensors |= example is None and (
            _is_custom_op(node) or torch_internals.is_triton_launch(node.target)
        )
        if leaves(example, torch.Tensor) or (takes_tensors and acts_on_tensors) or is_nested_call(node):
            return
        if node in self.sources.finders or (
            node.target in torch_internals.ASSERTIONS and self._finders_for(node)
        ):
            return
        if any(map(_is_number, leaves(example, object))):
            raise Unsupported("returns a number that depends on data", Reason.DATA_DEPENDENT)
        is_harmless = op_name(node) in torch_internals.HARMLESS_CALLS or _is_assertion(node)
        # A call that neither takes nor returns anything may change what all later ones mean.
        if not (takes_tensors or example is not None or is_harmless):
            self._open_regions.append(op_name(node))
        raise Unsupported("has effects and returns no tensor", Reason.GLOBAL_STATE)

    def _meta(self, tensor: TensorFacts) -> TensorMeta:
        if isinstance(tensor.meta, Unsupported):
            raise Unsupported(tensor.meta.detail, tensor.meta.reason)
        if tensor.memory.gained_grad and tensor.meta.type.dtype.is_floating_point:
            return dataclasses.replace(tensor.meta, requires_grad=True)
        return tensor.meta

    def _record(self, node: fx.Node, facts: NodeFacts) -> Recording:
        def describe(argument: fx.Node) -> Any:
            return facts.argument_metas.get(argument) or self._values[argument]

        args, kwargs = fx.node.map_arg((node.args, node.kwargs), describe)
        if node.target in torch_internals.ASSERTIONS:
            condition = torch_internals.asserted_condition(node.target, args[0], kwargs.get("max"))
            return self._requirement(condition, *args[1:2])
        target = node.target
        if torch_internals.is_flex_attention(target):
            target, args = WrittenOut.for_call(node, args, self._shared.has_kernel)
        try:
            recording = self._shared.recorder.record(target, args, kwargs, facts.mode, example_of(node))
        except Unsupported:
            raise
        except torch_internals.ContentsNeeded as error:
            raise Unsupported("takes a tensor where it needs a number", Reason.DATA_DEPENDENT) from error
        except Exception as error:
            raise Unsupported(f"could not be recorded: {error!r}", Reason.UNSUPPORTED_OP) from error
        ours = [recording.final_metas[slot].type for slot in leaves(recording.result, Slot)]
        theirs = leaves(example_of(node), torch.Tensor)
        for type, example in zip(ours, theirs):
            count = self._table.convert(example.numel())
            has_other_dtype = type.dtype != example.dtype and not _has_wrong_example(facts, recording)
            if has_other_dtype or hint(product(type.shape)) != hint(count):
                raise Unsupported(
                    "its recording disagrees with Dynamo about the result", Reason.UNSUPPORTED_OP
                )
        if not recording.calls and is_in_place(node):
            raise Unsupported("changes a tensor without any op", Reason.GLOBAL_STATE)
        if isinstance(recording.result, tuple | list) and not all(map(_takes_an_item, node.users)):
            raise Unsupported("its tuple of results is used whole")
        return recording

    def _requirement(self, condition: Any, message: Any = None) -> Recording:
        violation = self._table.violation(condition)
        self._table.note_asserted(condition)
        text = message if isinstance(message, str) else f"Runtime assertion failed for expression {condition}"
        call = AtenCall(torch_internals.REQUIRE, (violation, text), {}, (), (), True, {})
        return Recording([call] * (violation != 0))

    def _verdict(self, recording: Recording, metas: list[TensorMeta]) -> Unsupported | None:
        if recording.items:
            return next(filter(None, (self._verdict(*item) for item in recording.items.items())), None)
        verdicts = self._shared.verdicts
        if recording not in verdicts:
            verdicts[recording] = None
            try:
                check_lowers(recording, metas)
            except Unsupported as cause:
                verdicts[recording] = cause
            except Exception as error:
                verdicts[recording] = Unsupported(f"its lowering failed: {error!r}", Reason.COMPILER_ERROR)
        return verdicts[recording]

    def _adopt(self, node: fx.Node, facts: NodeFacts, recording: Recording, arguments: list[fx.Node]) -> None:
        """Take over the results of a recording, and its effects on the arguments."""
        tensors: dict[Slot, TensorFacts] = {
            Slot(i): self._values[argument] for i, argument in enumerate(arguments)
        }
        for slot, meta in recording.final_metas.items():
            if slot.index >= len(arguments):
                home = tensors.get(recording.homes[slot])
                hides_writes = home is not None and (home.hides_writes or recording.hides_writes)
                tensors[slot] = TensorFacts(meta, home.memory if home else Memory(), hides_writes)
                tensors[slot].memory.has_gradient |= meta.requires_grad
            elif slot in recording.written:
                before = facts.argument_metas[arguments[slot.index]]
                tensors[slot].meta = meta
                tensors[slot].memory.gained_grad |= meta.requires_grad and not before.requires_grad
                self._note_write(facts, tensors[slot].memory)
                if tensors[slot].hides_writes:
                    self._leave_savers_to_eager(tensors[slot].memory)
        for slot in recording.saved:
            if slot in tensors:
                tensors[slot].memory.saved_by.append(node)
        if backward := recording.backward:
            for memory in {tensors[slot].memory for slot in backward.read_arguments}:
                memory.read_in_backward.append(node)
            for memory in {tensors[slot].memory for slot in backward.written_arguments}:
                memory.written_in_backward.append(node)
                self._written_in_backward.add(memory)
        self._values[node] = map_leaves(recording.result, lambda x: tensors[x] if isinstance(x, Slot) else x)
        # One tensor under two names would cross a border as two inputs.
        if isinstance(recording.result, Slot) and recording.result.index < len(arguments):
            node.replace_all_uses_with(arguments[recording.result.index])
            if not recording.calls:
                del self.facts[node]

    def _note_write(self, facts: NodeFacts, memory: Memory) -> None:
        """Eager's backward would see the write or raise, by how the tensor was saved."""
        facts.writes.add(memory)
        cause = Unsupported("its backward reads a tensor that is changed afterwards", Reason.ALIASING)
        for node in memory.read_in_backward:
            self.facts[node].fall_back(cause)

    def _leave_savers_to_eager(self, memory: Memory) -> None:
        """Whether eager's backward sees a change through `.data` depends on how an op saved the tensor."""
        cause = Unsupported("saves a tensor for backward that is then changed through .data", Reason.ALIASING)
        for facts in (self.facts[node] for node in memory.saved_by if node in self.facts):
            facts.fall_back(cause)
        memory.saved_by.clear()

    def _visit_opaque(self, node: fx.Node, facts: NodeFacts, cause: Unsupported) -> None:
        """A node that has no recording: Dynamo's example is all that is known of it."""
        facts.fallback = (
            cause.fallback if isinstance(cause, InnerFallback) else Fallback.of(cause, facts.step.origin)
        )
        facts.has_effect = True
        facts.may_write = node.target is not checkpoint
        facts.is_barrier = cause.reason is Reason.GLOBAL_STATE
        if node.target is assign_data:
            self._rebind(node)
        for argument in node.all_input_nodes:
            example, tensor = example_of(argument), self._values.get(argument)
            if isinstance(tensor, TensorFacts) and isinstance(example, torch.Tensor):
                self._example_memory[torch_internals.memory_identity(example)] = tensor.memory
                if is_in_place(node):
                    self._note_write(facts, tensor.memory)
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
            memory.has_gradient |= leaf.requires_grad
            try:
                return TensorFacts(meta_of(leaf, self._table), memory)
            except Unsupported as cause:
                return TensorFacts(cause, memory)

        return map_leaves(example, describe)


def _has_wrong_example(facts: NodeFacts, recording: Recording) -> bool:
    """Dynamo has the wrong dtype for the results of a few ops, and so for what follows from them."""
    return any(call.op in KEEP_DTYPE_OF for call in recording.calls) or any(
        example.dtype != meta.type.dtype
        for argument, meta in facts.argument_metas.items()
        for example in leaves(example_of(argument), torch.Tensor)
    )


def _is_number(example: Any) -> bool:
    return isinstance(example, (int, float, *SYMBOLIC))


def _is_custom_op(node: fx.Node) -> bool:
    return torch_internals.is_operator(node.target) and not str(node.target).startswith(
        ("aten.", "profiler.")
    )


def _scope_of(node: fx.Node) -> Scope:
    return inside.scope if (inside := node.meta.get("checkpoint")) else Scope()


def _takes_an_item(node: fx.Node) -> bool:
    return node.target is operator.getitem and isinstance(node.args[1], int)


def _is_assertion(node: fx.Node) -> bool:
    return node.target in torch_internals.ASSERTIONS or "sym_constrain_range" in op_name(node)
