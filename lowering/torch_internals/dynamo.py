"""Steering and following Dynamo, and the other parts of `torch.compile`."""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple

import torch
import torch._dynamo
import torch._functorch.config
from torch._dynamo import convert_frame, symbolic_convert
from torch._dynamo import types as dynamo_types
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import TypeSource
from torch._guards import TracingContext

COMPILE_ERRORS = (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit)
# A backend raises these to make Dynamo trace again.
RESTARTS = (torch._dynamo.exc.RestartAnalysis,)
forget_traces = torch._dynamo.eval_frame.reset_code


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


def activation_memory_budget() -> float:
    return torch._functorch.config.activation_memory_budget


def without_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep Dynamo out of code that autograd may run inside a compiled frame."""
    return torch._dynamo.disable(function)


def without_recompile_limit() -> Any:
    return torch._dynamo.config.patch(recompile_limit=sys.maxsize, accumulated_recompile_limit=sys.maxsize)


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


def is_left_to_eager(traced: Any) -> bool:
    """Whether the result of tracing a frame holds no code to run in its place."""
    return traced.guarded_code is None


def failed_guards(code: CodeType) -> list[str]:
    """Each new trace of a function adds one for each older trace, that which was used last first."""
    return torch._dynamo.utils.guard_failures.get(code, [])


def in_eager_for_now() -> Any:
    """Runs a frame as Dynamo does past the recompile limit, but has it ask again at the next miss."""
    run_only = dynamo_types.FrameAction.RUN_ONLY
    return dynamo_types.ConvertFrameReturn(dynamo_types.FrameExecStrategy(run_only, run_only), False)
