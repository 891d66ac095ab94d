"""Every private torch API that the project uses, so that a new release of torch breaks one file."""

import contextlib
import functools
import gc
import sys
import traceback
from collections.abc import Callable, Iterator, MutableSet, Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch
import torch._dynamo
import torch._functorch.config
import torch.nn.attention
from torch._C._dynamo import guards as _guards
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._dynamo import convert_frame, symbolic_convert
from torch._dynamo import types as dynamo_types
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import TypeSource
from torch._guards import TracingContext, detect_fake_mode
from torch._higher_order_ops import triton_kernel_wrap
from torch._higher_order_ops.effects import has_effects
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import ShapeEnv, statically_known_true
from torch.utils import checkpoint as torch_checkpoint
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

OpOverload = torch._ops.OpOverload
HigherOrderOperator = torch._ops.HigherOrderOperator
autocast_disabled = torch._C._DisableAutocast
without_dispatch_modes = torch.utils._python_dispatch._disable_current_modes
real_tensors = unset_fake_temporarily
# Unlike `bool`, it adds no guard to a symbolic condition.
is_provable = statically_known_true
without_python_decompositions = no_python_dispatcher
suggested_memory_format = suggest_memory_format
# What Dynamo calls for `x.data`.
data_attribute = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]
COMPILE_ERRORS = (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit)
# A backend raises these to make Dynamo trace again.
RESTARTS = (torch._dynamo.exc.RestartAnalysis,)
forget_traces = torch._dynamo.eval_frame.reset_code

# Where `torch.cuda.synchronize` looks for the function that waits. Only builds for CUDA have it.
SYNCHRONIZE = (torch._C, "_cuda_synchronize")

# Several times cheaper to call than `torch.empty_strided` and `as_strided`. The view's offset is
# relative to its base's, and autograd does not know that it is a view.
empty_on_current_gpu = _guards._empty_strided_cuda  # type: ignore[attr-defined]
untracked_view = _guards._reinterpret_tensor  # type: ignore[attr-defined]

# Calls that Dynamo leaves in a graph to change the state that `modes.Mode` holds.
ENTER_AUTOCAST = torch.amp._enter_autocast
EXIT_AUTOCAST = torch.amp._exit_autocast
SET_GRAD_ENABLED = torch._C._set_grad_enabled
MODE_SWITCHES: tuple[Any, ...] = (
    SET_GRAD_ENABLED,
    ENTER_AUTOCAST,
    EXIT_AUTOCAST,
    torch.set_autocast_enabled,
    torch.set_autocast_dtype,
    torch.nn.attention._backend_from_string,
    torch.nn.attention._sdpa_kernel,
)
NO_OPS: tuple[Any, ...] = (torch._C._log_api_usage_once,)
REQUIRE = torch.ops.aten._assert_scalar.default
ASSERTIONS: tuple[Any, ...] = (torch._check, torch._check_is_size, REQUIRE)
DEVICE_ASSERTIONS: tuple[Any, ...] = (
    torch._assert_async,
    torch.ops.aten._assert_async,
    torch.ops.aten._assert_async.default,
    torch.ops.aten._assert_async.msg,
)

# Names of the calls that open and close a stretch in which ops mean something else.
REGION_OPENERS = frozenset(
    f"_{name}"
    for name in (
        "vmap_increment_nesting",
        "grad_increment_nesting",
        "jvp_increment_nesting",
        "enter_dual_level",
        "enter_inference_mode",
        "saved_tensors_hooks_disable",
    )
)
REGION_CLOSERS = frozenset(
    f"_{name}"
    for name in (
        "vmap_decrement_nesting",
        "grad_decrement_nesting",
        "jvp_decrement_nesting",
        "exit_dual_level",
        "exit_inference_mode",
        "saved_tensors_hooks_enable",
    )
)
# The call that comes before each `vmap`, and with it those that open and close one.
VMAP_SETUP = "lazy_load_decompositions"
VMAP_CALLS = frozenset((VMAP_SETUP, "_vmap_increment_nesting", "_vmap_decrement_nesting"))
# Calls without tensors that leave the meaning of later ops alone.
HARMLESS_CALLS = frozenset((VMAP_SETUP, "_record_function_enter_new", "_record_function_exit", "print"))

_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")


def attention_choices() -> tuple[tuple[bool, ...], tuple[int, ...]]:
    enabled = tuple(getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in _ATTENTION_KERNELS)
    return enabled, tuple(torch._C._get_sdp_priority_order())


def allows_cudnn_attention(choices: tuple[tuple[bool, ...], tuple[int, ...]]) -> bool:
    return choices[0][_ATTENTION_KERNELS.index("cudnn")]


def set_attention_choices(choices: tuple[tuple[bool, ...], tuple[int, ...]]) -> None:
    for name, enabled in zip(_ATTENTION_KERNELS, choices[0]):
        getattr(torch.backends.cuda, f"enable_{name}_sdp")(enabled)
    torch._C._set_sdp_priority_order(list(choices[1]))


def fake_mode_of(examples: Sequence[Any]) -> FakeTensorMode:
    tensors = (
        x for example in examples if isinstance(example, torch.Tensor) for x in plain_tensors_in(example)
    )
    fakes = [x for x in (*examples, *tensors) if isinstance(x, FakeTensor)]
    return fakes[0].fake_mode if fakes else detect_fake_mode() or FakeTensorMode(shape_env=ShapeEnv())


@contextlib.contextmanager
def tracing(fake_mode: FakeTensorMode) -> Iterator[None]:
    """Run ops as Dynamo ran them, so that they add no guard that it does not have already."""
    with fake_mode, enable_python_dispatcher():
        yield


def is_plain_tensor(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter, FakeTensor)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_neg() or tensor.is_conj() or tensor.is_meta)
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def is_wrapper_type(kind: type) -> bool:
    """Whether a tensor subclass holds its data in plain tensors, and can be taken apart into them."""
    return hasattr(kind, "__tensor_flatten__") and hasattr(kind, "__tensor_unflatten__")


def real_object(value: Any) -> Any:
    """The object behind one that Dynamo has made a stand-in for."""
    return value.real_obj if type(value).__name__ == "FakeScriptObject" else value


def plain_tensors_in(tensor: torch.Tensor) -> list[torch.Tensor]:
    if not is_wrapper_type(type(tensor)):
        return [tensor] * is_plain_tensor(tensor)
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])  # type: ignore[attr-defined]
    return [inner for part in parts if isinstance(part, torch.Tensor) for inner in plain_tensors_in(part)]


def holds_its_elements(tensor: torch.Tensor) -> bool:
    """Like `is_plain_tensor`, but also true of a subclass that leaves ops to torch's own kernels."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    with torch._C.DisableTorchFunctionSubclass():
        return is_plain_tensor(tensor.as_subclass(torch.Tensor))


def awaited(tensor: torch.Tensor) -> torch.Tensor:
    """The result of the collective that a tensor stands for, or else the tensor itself."""
    collectives = sys.modules.get("torch.distributed._functional_collectives")
    if collectives and isinstance(tensor, collectives.AsyncCollectiveTensor):
        return tensor.elem if is_fake(tensor.elem) else tensor.trigger_wait()
    return tensor


def likeness_test(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Tests in one C++ call that its arguments have these tensors' types, layouts and `requires_grad`.

    It holds none of them. It also fails if autocast has been switched since.
    """
    return _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def guard_tensors_at_every_call() -> None:
    """Make Dynamo check all the tensors of the frame that it is compiling, and trace again if one changes.

    It passes over a tensor in an unchanged dictionary, such as a module's parameter, unless some guard
    reads an attribute of that tensor. Its type is the cheapest one to read.
    """
    if context := TracingContext.try_get():
        guards = context.guards_context.dynamo_guards
        for guard in [guard for guard in guards if guard.create_fn_name() == "TENSOR_MATCH"]:
            reader = TypeSource(guard.originating_source).make_guard(GuardBuilder.TYPE_MATCH)
            guards.add(reader, collect_debug_stack=False)


def inductor(mode: str | None) -> Callable[..., Any]:
    """The backend that `torch.compile` uses by default."""
    return torch._TorchCompileInductorWrapper(mode, None, None)


def transforms_active() -> bool:
    """Whether forward-mode AD or a `torch.func` transform surrounds the call."""
    return torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


@contextlib.contextmanager
def without_vmap_loops() -> Iterator[None]:
    """Under `vmap` an op without a batching rule raises, instead of running once for each element.

    A `vmap` that an error leaves open is closed.
    """
    functorch: Any = torch._C._functorch
    loops, depth = functorch._is_vmap_fallback_enabled(), functorch.get_dynamic_layer_stack_depth()
    functorch._set_vmap_fallback_enabled(False)
    try:
        yield
    finally:
        functorch._set_vmap_fallback_enabled(loops)
        while functorch.get_dynamic_layer_stack_depth() > depth:
            functorch._vmap_decrement_nesting()


def known_data(tensor: torch.Tensor) -> torch.Tensor | None:
    """The real data behind a tensor that turned up while tracing."""
    return tensor.constant if isinstance(tensor, FakeTensor) else tensor


def was_written(tensor: torch.Tensor) -> bool:
    return tensor._version > 0


def times_each(tensor: torch.Tensor, factors: list[int]) -> Sequence[torch.Tensor]:
    """In one kernel."""
    return torch._foreach_mul([tensor] * len(factors), factors)


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def storage_identity(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def memory_identity(tensor: torch.Tensor) -> int:
    """Its storage's, or its own if it has no plain storage."""
    return storage_identity(tensor) if is_plain_tensor(tensor) else id(tensor)


def expression_of(value: torch.SymInt | torch.SymFloat | torch.SymBool) -> Any:
    """The sympy expression."""
    return value.node.expr


def symbol_facts(value: torch.SymInt, symbol: Any) -> tuple[int | None, int | None]:
    """A symbol's value at compile time, which a data-dependent one lacks, and its lower bound."""
    env = value.node.shape_env
    seen = (env.backed_var_to_val if hasattr(env, "backed_var_to_val") else env.var_to_val).get(symbol)
    low = env.var_to_range[symbol].lower
    return (None if seen is None else int(seen)), (int(low) if low.is_Integer else None)


def symbol_behind(value: Any) -> Any:
    """The symbol that a number is, or that a boolean from `item` compares with 1. Otherwise None."""
    if isinstance(value, int):
        return None
    expression = expression_of(value)
    if isinstance(value, torch.SymBool) and expression.is_Equality and expression.rhs == 1:
        expression = expression.lhs
    return expression if expression.is_Symbol else None


def symbol_range(env: Any, symbol: Any) -> tuple[int | None, int | None]:
    bounds = env.var_to_range[symbol]
    return tuple(int(x) if x.is_Integer else None for x in (bounds.lower, bounds.upper))  # type: ignore[return-value]


def new_sizes_ignored(env: Any) -> Any:
    """Dynamo need not be able to work out the sizes that ops find inside this context."""
    return env.ignore_fresh_unbacked_symbols() if env else contextlib.nullcontext()


def sizes_found_by(node: torch.fx.Node) -> dict[Any, Callable[[Any], Any]]:
    """The symbols that depend on a node's data, each with a function that reads it off the node's result."""

    def follow(path: Sequence[Any], value: Any) -> Any:
        return functools.reduce(lambda inner, key: key.get(inner), path, value)

    bindings = node.meta.get("unbacked_bindings") or {}
    return {symbol: functools.partial(follow, path) for symbol, path in bindings.items()}


def python_source(expression: Any) -> str:
    """Source that evaluates a sympy expression, given its symbols, `math` and `torch`."""
    from torch.utils._sympy.printers import PythonPrinter

    return str(PythonPrinter().doprint(expression))


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def is_composite(op: OpOverload) -> bool:
    return op._can_decompose()


def can_decompose(op: OpOverload) -> bool:
    return op in decomposition_table


def op_named(name: str) -> OpOverload:
    return torch._library.utils.lookup_op(name)


def has_declared_effect(op: OpOverload) -> bool:
    return has_effects(op) or op in torch.fx.node._side_effectful_functions


def wait_op() -> OpOverload:
    return torch.ops._c10d_functional.wait_tensor.default


def is_triton_launch(target: Any) -> bool:
    return target is triton_kernel_wrap.triton_kernel_wrapper_mutation


_kernel_writes: dict[object, list[str]] = {}


def triton_kernel_and_writes(launch: dict[str, Any]) -> tuple[str, list[str]]:
    """The name of the kernel that a node launches, and those of the arguments that it may write to."""
    table, given = triton_kernel_wrap.kernel_side_table, launch["kwargs"]
    kernel, constants = (
        table.get_kernel(launch["kernel_idx"]),
        table.get_constant_args(launch["constant_args_idx"]),
    )
    function = getattr(kernel, "base_fn", kernel.fn)
    # Finding them takes a run of Triton's frontend, and layers repeat.
    settings = [config.kwargs for config in getattr(kernel, "configs", ())]
    key = (function, repr((constants, settings, {name: getattr(x, "dtype", x) for name, x in given.items()})))
    if key not in _kernel_writes:
        _kernel_writes[key] = triton_kernel_wrap.get_mutated_tensors(
            launch["kernel_idx"], launch["constant_args_idx"], given, launch["tma_descriptor_metadata"]
        )
    return function.__name__, _kernel_writes[key]


def launch_triton_kernel(**launch: Any) -> None:
    triton_kernel_wrap.triton_kernel_wrapper_mutation_dense(**launch)


def activation_memory_budget() -> float:
    return torch._functorch.config.activation_memory_budget


def decomposition_of(op: OpOverload) -> Callable[..., Any]:
    return decomposition_table[op]


def current_raw_stream(device_index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device_index)


def retain_pool(device: int, pool_id: tuple[int, int]) -> None:
    """Count one more owner of a memory pool."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(device, pool_id)
    torch._C._cuda_endAllocateToPool(device, pool_id)


def release_pool(device: int, pool_id: tuple[int, int]) -> None:
    """Count one fewer. With none left, its memory is freed as the default pool's is."""
    torch._C._cuda_releasePool(device, pool_id)


def is_dispatch_mode_active() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """In one launch if they are alike."""
    torch._foreach_copy_(targets, sources)


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Fail as a kernel's own assertion does, without waiting for the device."""
    torch._assert_async(condition, *[message] * bool(message))


def release_saved_tensors(ctx: Any) -> None:
    """Drop autograd's references, unless the graph is being retained."""
    ctx.maybe_clear_saved_tensors()


def without_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep Dynamo out of code that autograd may run inside a compiled frame."""
    return torch._dynamo.disable(function)


def higher_order_name(target: Any) -> str | None:
    return target.name() if isinstance(target, HigherOrderOperator) else None


def is_flex_attention(target: Any) -> bool:
    return higher_order_name(target) == "flex_attention"


def ends_data_assignment(target: Any) -> bool:
    return getattr(target, "__name__", "") == "_lower_version_count_by_1"


def is_operator(target: Any) -> bool:
    return isinstance(target, torch._ops.OperatorBase | torch._ops.OpOverloadPacket)


def checkpoint_context(body: torch.fx.GraphModule) -> Any:
    """The `context_fn` that the user gave to `checkpoint`, if any."""
    return body.meta.get("_checkpoint_context_fn")


def selective_policy(context: Callable[[], Any]) -> Callable[..., bool] | None:
    """For one run of a selective checkpoint, whether it keeps a call's result. None for other contexts."""
    forward, _ = context()
    if not isinstance(forward, torch_checkpoint._CachingTorchDispatchMode):
        return None

    def keeps(op: Any, args: Any, kwargs: Any, result: Any) -> bool:
        if op in torch_checkpoint.SAC_IGNORED_OPS:
            return False
        state: Any = torch_checkpoint.SelectiveCheckpointContext(is_recompute=False)
        state.op_output = result
        choice = forward.policy_fn(state, op, *args, **kwargs)
        return choice if isinstance(choice, bool) else choice.name.endswith("_SAVE")

    return keeps


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def seen_value(number: Any) -> Any:
    """What a symbolic number was at compile time. Asking adds no guard."""
    return number.node.hint if hasattr(number, "node") else number


def qualified_name(function: Any) -> str:
    return torch.fx.node._get_qualified_name(function)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in torch.utils._pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def without_recompile_limit() -> Any:
    return torch._dynamo.config.patch(recompile_limit=sys.maxsize, accumulated_recompile_limit=sys.maxsize)


def convolves_by_cudnn(x: torch.Tensor, weight: torch.Tensor, settings: Sequence[Any]) -> bool:
    return bool(torch._C._select_conv_backend(x, weight, None, *settings).name == "Cudnn")


def scaled_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    a_scale: torch.Tensor,
    b_scale: torch.Tensor,
    bias: torch.Tensor | None,
    is_fast: bool,
    out: torch.Tensor,
) -> torch.Tensor:
    return torch._scaled_mm(a, b, a_scale, b_scale, bias, None, out.dtype, is_fast, out=out)


# The profiler's name for the kernel of `stall_gpu` holds this.
STALL_KERNEL = "spin_kernel"


def stall_gpu(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def registered_op_names() -> list[str]:
    return [name.partition("::")[2].partition(".")[0] for name in torch._C._dispatch_get_all_op_names()]


def is_ops_backward(node_name: str) -> bool:
    """Whether an autograd node comes from `torch.library.register_autograd`."""
    return node_name.startswith("GeneratedBackwardFor_")


def after_backward(callback: Callable[[], None]) -> None:
    """Call it when the backward that is running has finished."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@contextlib.contextmanager
def nested_compiles_allowed() -> Iterator[None]:
    """Inside a call with `fullgraph=True`, Dynamo would pass over any other compiled function."""
    frames: Any = torch._C._dynamo.eval_frame
    if not hasattr(frames, "set_eval_frame_override"):
        yield
        return
    before = frames.set_eval_frame_override(frames._EvalFrameOverride.NONE)
    try:
        yield
    finally:
        frames.set_eval_frame_override(before)


class DynamoFrame(NamedTuple):
    """A call of a function for which Dynamo has no trace that fits."""

    code: CodeType
    backend: Any
    # The `mode` and `options` that the backend will get.
    settings: dict[str, Any]
    # Whether Dynamo has traces of it, and whether it raises where it would otherwise run it in eager.
    is_known: bool
    is_strict: bool


def follow_dynamo(
    around: Callable[[DynamoFrame, Callable[[], Any]], Any], on_break: Callable[[str, str], None]
) -> None:
    """`around` is to call the function that traces a frame. `on_break` gets a reason and a stack trace."""
    converter: Any = convert_frame.ConvertFrameAssert
    tracer: Any = symbolic_convert.InstructionTranslatorBase
    convert, log_break = converter.__call__, tracer.log_graph_break

    def converted(self: Any, frame: Any, entry: Any, *rest: Any, skip: int = 0) -> Any:
        backend = self
        while hasattr(backend, "_torchdynamo_orig_backend"):
            backend = backend._torchdynamo_orig_backend
            # DDP puts the method of an optimizer of its own in between.
            backend = getattr(getattr(backend, "__self__", None), "backend_compile_fn", backend)
        is_wrapped = isinstance(backend, torch._TorchCompileWrapper)
        function, settings = (backend.compiler_fn, backend.kwargs) if is_wrapped else (backend, {})
        is_strict = bool(self._one_graph or self._box.error_on_graph_break)
        seen = DynamoFrame(frame.f_code, function, settings, entry is not None, is_strict)
        return around(seen, functools.partial(convert, self, frame, entry, *rest, skip=skip))

    def logged(self: Any, code_options: Any, reason: str = "", **more: Any) -> None:
        stack = getattr(more.get("exc"), "real_stack", more.get("user_stack"))
        on_break(reason, "".join(traceback.format_list(stack or TracingContext.extract_stack())))
        log_break(self, code_options, reason, **more)

    converter.__call__, tracer.log_graph_break = converted, logged


def will_accumulate(node: Any) -> bool:
    """Whether the running backward fills `.grad` at a leaf's node. Under `autograd.grad`, asking raises."""
    with contextlib.suppress(RuntimeError):
        return bool(torch._C._will_engine_execute_node(node))
    return False


def has_gradient_hooks(leaf: torch.Tensor, node: Any) -> bool:
    """A node's hooks show only in the dictionary that a new one joins."""
    with node.register_prehook(print) as before, node.register_hook(print) as after:
        return bool(leaf._backward_hooks) or len(before.hooks_dict_ref()) + len(after.hooks_dict_ref()) > 2


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def failed_guards(code: CodeType) -> list[str]:
    """Each new trace of a function adds one for each older trace, that which was used last first."""
    return torch._dynamo.utils.guard_failures.get(code, [])


def in_eager_for_now() -> Any:
    """Runs a frame as Dynamo does past the recompile limit, but has it ask again at the next miss."""
    run_only = dynamo_types.FrameAction.RUN_ONLY
    return dynamo_types.ConvertFrameReturn(dynamo_types.FrameExecStrategy(run_only, run_only), False)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def autograd_time(node: Any = None) -> int:
    """Counts the autograd nodes that this thread had made before a node, or has made so far."""
    return torch.autograd._get_sequence_nr() if node is None else node._sequence_nr()


def profiler_range(name: str) -> Any:
    """The profiler links kernels to such a range, as it does to an op and not to a `record_function`."""
    return torch._C._profiler._RecordFunctionFast(name)


class ProfilerEvent(NamedTuple):
    name: str
    # In nanoseconds.
    start: int
    end: int
    # The index of the GPU that ran it, or None on the host.
    gpu: int | None = None
    thread: int = 0
    number: int = 0
    # The number of the op that has launched it.
    launcher: int = 0
    is_annotation: bool = False
    # Whether autograd saw it with gradients on.
    has_grad: bool = False
    # Only for a matmul.
    flops: int = 0
    dtype: torch.dtype | None = None


_PROFILED_MATMULS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm")
_PROFILED_DTYPES = {
    "c10::Half": torch.float16,
    "c10::BFloat16": torch.bfloat16,
    "float": torch.float32,
    "double": torch.float64,
}


def profiler_events(profiler: Any) -> Iterator[ProfilerEvent]:
    """The GPU's work and the host's ops. Torch's own list is a tree of all events, which is slow to build."""
    for x in profiler.kineto_results.events():
        is_gpu, is_annotation = x.device_type() == torch.autograd.DeviceType.CUDA, x.is_user_annotation()
        launcher = x.linked_correlation_id()
        # The others repeat an annotation on the GPU, or are an op's calls of the driver.
        if not (is_annotation if is_gpu else launcher):
            where = x.device_index() if is_gpu else None, x.start_thread_id()
            links = x.correlation_id(), launcher, is_annotation, x.sequence_nr() >= 0
            dtype = (
                _PROFILED_DTYPES.get(x.dtypes()[0]) if x.flops() and x.name() in _PROFILED_MATMULS else None
            )
            yield ProfilerEvent(
                x.name(), x.start_ns(), x.end_ns(), *where, *links, x.flops() if dtype else 0, dtype
            )


def is_profiler_on() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def follow_profilers(warming_up: MutableSet[object], make_way: Callable[[], None]) -> None:
    """Torch runs one profiler at a time. `make_way` is called before each gets ready to trace."""
    profile: Any = torch.autograd.profiler.profile
    prepare, start = profile._prepare_trace, profile._start_trace
    # Torch keeps no record of one that is warming up already.
    older = (x for x in gc.get_referrers(profile) if type(x) is profile and getattr(x, "entered", False))
    warming_up |= {x for x in older if not x.profiling_start_time_ns}

    def prepared(self: Any) -> None:
        make_way()
        prepare(self)
        warming_up.add(self)

    def started(self: Any) -> None:
        warming_up.discard(self)
        start(self)

    profile._prepare_trace, profile._start_trace = map(without_dynamo, (prepared, started))


with_python_decompositions = enable_python_dispatcher
