"""Compiles kernel source with Triton. Triton is imported only here, and only when first needed."""

import contextlib
import functools
import math
import re
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from fusionbackend.executors.runtime.plan import load_source
from fusionbackend.executors.triton.codegen.source import KernelCode

# The first cards that copy tiles by descriptors.
_HOPPER = 90
_OPTIONS = {
    # Fusing a multiply into an add rounds differently from eager, and from the same value recomputed.
    "enable_fp_fusion": False,
    "enable_reflect_ftz": False,
    # Debug mode is what turns on `device_assert`.
    "debug": True,
    "sanitize_overflow": False,
}


def is_interpreting() -> bool:
    """Whether `TRITON_INTERPRET=1` makes Triton run kernels on the CPU."""
    import triton

    return bool(triton.knobs.runtime.interpret)


def define(code: KernelCode, name: str) -> Any:
    """The `triton.jit` function."""
    import triton
    import triton.language as tl
    from triton.language.extra import libdevice

    from fusionbackend.executors.triton.codegen import device_functions

    namespace = {"triton": triton, "tl": tl, "libdevice": libdevice, "fb": device_functions}
    return load_source(code.text(name), name, {"__name__": "fusionbackend.generated", **namespace})


def index_type(wide: bool) -> Any:
    import triton.language as tl

    return tl.int64 if wide else tl.int32


def compile_kernel(
    function: Any,
    code: KernelCode,
    capability: int,
    traits: Sequence[bool],
    unaligned: Sequence[int] = (),
    shared_limit: float = math.inf,
) -> Any:
    """The fastest form that needs at most `shared_limit` bytes of shared memory.

    `traits` are as `KernelSource.likely_traits` gives them; `unaligned` lists pointers by position.
    """
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    wide, *divisible = traits
    signature = {
        name: ("i64" if wide else "i32") if type == "index" else type for name, type in code.parameters
    }
    multiples = {name for name, divides in zip(code.alignment_sizes, divisible, strict=True) if divides}
    hints = {
        (position,): [["tt.divisibility", 16]]
        for position, (name, type) in enumerate(code.parameters)
        if name in multiples or (type.startswith("*") and position not in unaligned)
    }

    def build(is_vectorised: bool) -> Any:
        known = hints if is_vectorised else {}
        for stages in range(code.stages or 1, 0, -1):
            constants = {"INDEX": index_type(wide)} | ({"STAGES": stages} if code.stages else {})
            if code.has_descriptors:
                constants["DESCRIPTORS"] = capability >= _HOPPER and bool(known) and not unaligned
            if code.table_entries:
                constants["ALIGNED"] = is_vectorised and not unaligned
            source = ASTSource(function, signature | dict.fromkeys(constants, "constexpr"), constants, known)
            options = {**_OPTIONS, "num_warps": code.warps, "maxnreg": code.registers, "num_stages": stages}
            with _cause_first():
                compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
            if (needed := compiled.metadata.shared) <= shared_limit:
                return _with_table(compiled, code.table_entries, options) if code.table_entries else compiled
        raise RuntimeError(f"it needs {needed} bytes of shared memory, and the card has {shared_limit}")

    if code.vectorised:
        # Triton's pass that removes layout conversions has faults, and those that stay take shared memory.
        # Without vectors there are few.
        with contextlib.suppress(RuntimeError):
            return build(is_vectorised=True)
    return build(is_vectorised=False)


@contextlib.contextmanager
def _cause_first() -> Iterator[None]:
    """Triton's message is a piece of source, and has the cause only at the end of a chain of errors."""
    from triton.compiler import CompilationError

    try:
        yield
    except CompilationError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ValueError(f"{getattr(cause, 'error_message', None) or cause}\n{error}") from error


def _with_table(compiled: Any, entries: int, options: dict[str, Any]) -> Any:
    """Triton has no parameters that are arrays, so the first is declared as one in the PTX."""
    from triton.compiler import make_backend

    name, target = f"{compiled.name}_param_0", compiled.metadata.target
    array = f".param .align 8 .b8 {name}[{8 * entries}]"
    ptx, count = re.subn(rf"\.param \.[ub]64 {name}\b(?=\s*,)", array, compiled.asm["ptx"], count=1)
    if not count:
        raise RuntimeError("Triton has declared the table in an unknown way")
    backend = make_backend(target)
    compiled.asm["ptx"] = ptx
    compiled.kernel = backend.make_cubin(ptx, {}, backend.parse_options(options), target.arch)
    return compiled


@functools.cache
def version() -> str:
    import triton

    return str(triton.__version__)


@functools.cache
def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="fusionbackend-", ignore_cleanup_errors=True)


@contextlib.contextmanager
def without_tritons_cache() -> Iterator[None]:
    """That one grows without bound, and fails on a damaged file. Ours keeps the binaries instead."""
    import triton

    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = _scratch_folder().name
        yield
