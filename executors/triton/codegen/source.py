"""A kernel's source, and what a launch passes. Names are normalised, so equal kernels get equal text."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fusionbackend.executors.planning.writer import FunctionWriter
from fusionbackend.lowering.ir import Value
from fusionbackend.lowering.symbolic.arithmetic import nonnegative
from fusionbackend.lowering.symbolic.sizes import Expr, Size, hint

# Below this, 32-bit indices leave room for a last tile's overhang and for small offsets.
_NARROW_INDEX_LIMIT = 2**31 - 2**25


@dataclass(frozen=True)
class KernelCode:
    """All that compiling a kernel needs. Equal code is compiled once, whatever its name."""

    # Parameter names with Triton's types. Sizes have the type "index", which depends on the call.
    parameters: tuple[tuple[str, str], ...]
    body: str
    warps: int
    # The sizes whose divisibility by 16 decides whether accesses are vectorised.
    alignment_sizes: tuple[str, ...]
    vectorised: bool
    # How many rounds of its loop may be loading at once, if the card has the shared memory for that.
    stages: int | None
    # The most that each thread may use.
    registers: int | None = None
    # Whether it asks `DESCRIPTORS`, which says that its pointers are aligned and the card can copy tiles.
    has_descriptors: bool = False
    # The length of its first parameter, if that is a pack's table. `ALIGNED` speaks for the pointers in it.
    table_entries: int = 0

    def text(self, name: str) -> str:
        names = ", ".join(name for name, _ in self.parameters)
        stages = f", STAGES: tl.constexpr = {self.stages}" if self.stages else ""
        flags, body = ", DESCRIPTORS: tl.constexpr = False" * self.has_descriptors, self.body
        if self.table_entries:
            # Triton has no way to index a parameter, and PTX has.
            read = f"{{ .reg .u64 a; mov.u64 a, {name}_param_0; add.u64 a, a, $1; ld.param.u64 $0, [a]; }}"
            flags, body = ", ALIGNED: tl.constexpr", f'    READ: tl.constexpr = "{read}"\n{body}'
        return f"@triton.jit\ndef {name}({names}, INDEX: tl.constexpr{stages}{flags}):\n{body}\n"


@dataclass
class KernelSource:
    """A kernel's code, and what one use of it passes for the parameters."""

    name: str
    code: KernelCode
    programs: Size
    buffers: list[Value]
    sizes: list[Size]
    host_scalars: list[Value]
    aligned_sizes: list[Size]
    extents: list[Size]

    def likely_traits(self) -> tuple[bool, ...]:
        """Whether indices need 64 bits, and then whether each of the alignment sizes divides by 16."""
        wide = max(abs(hint(size)) for size in self.extents) >= _NARROW_INDEX_LIMIT
        return (wide, *(hint(size) % 16 == 0 for size in self.aligned_sizes))

    def traits_source(self) -> str | None:
        """Python source for the traits of a call, if they can differ between calls."""
        symbolic = [size for size in self.extents if isinstance(size, Expr)]
        if not symbolic:
            return None
        bounds = [str(size) if nonnegative(size) else f"abs({size})" for size in symbolic]
        bounds.append(str(max((size for size in self.extents if isinstance(size, int)), default=0)))
        traits = [f"max({', '.join(sorted(bounds))}) >= {_NARROW_INDEX_LIMIT}"]
        return f"({', '.join(traits + [f'({size}) % 16 == 0' for size in self.aligned_sizes])},)"

    def arguments(self, writer: FunctionWriter, device: torch.device, tensors: Sequence[str] = ()) -> str:
        """Python source for what its launcher takes. `tensors` stand in for its buffers."""
        scalars = [writer.literal(size) for size in self.sizes]
        scalars += [f"{writer.name(value)}.item()" for value in self.host_scalars]
        arguments = [
            writer.stream(device),
            writer.literal(self.programs),
            f"({', '.join(tensors or map(writer.name, self.buffers))},)",
        ]
        traits = self.traits_source()
        if scalars or traits:
            arguments.append(f"({''.join(f'{scalar}, ' for scalar in scalars)})")
        if traits:
            arguments.append(writer.once(traits, "traits"))
        return ", ".join(arguments)
