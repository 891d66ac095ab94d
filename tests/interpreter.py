"""Makes Triton's interpreter behave as the GPU does, and makes it catch stray memory accesses.

Call `install` before anything imports Triton.
"""

import dataclasses
import os
import types

import numpy as np
import torch


def install():
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter

    np.seterr(all="ignore")
    _round_narrow_floats(interpreter)
    _allow_run_time_loop_bounds(interpreter)
    _type_comparisons(interpreter)
    _supply_libdevice(interpreter)
    _speed_up_nan_reductions(interpreter)
    _check_assertions(interpreter)
    _check_addresses(interpreter)


def _round_narrow_floats(interpreter):
    import triton.language as tl

    convert = interpreter._convert_float

    float8 = {tl.float8e4nv: torch.float8_e4m3fn, tl.float8e5: torch.float8_e5m2}

    def convert_float(data, source, target, rounding):
        if source == tl.float32 and target in float8:
            largest = torch.finfo(float8[target]).max
            return torch.tensor(data).clamp(-largest, largest).to(float8[target]).view(torch.uint8).numpy()
        if source in float8 and target == tl.float32:
            return torch.tensor(data).view(float8[source]).float().numpy()
        if (source, target) == (tl.float32, tl.bfloat16):
            return torch.tensor(data).bfloat16().view(torch.uint16).numpy()
        if (source, target) == (tl.bfloat16, tl.float32):
            return torch.tensor(data).view(torch.bfloat16).float().numpy()
        return convert(data, source, target, rounding)

    interpreter._convert_float = convert_float


def _allow_run_time_loop_bounds(interpreter):
    patch = interpreter._patch_lang_tensor

    def patch_tensor(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor


def _type_comparisons(interpreter):
    """A comparison keeps its operands' type, so broadcasting it turns it back into that type."""
    import triton.language as tl

    binary_op = interpreter.InterpreterBuilder.binary_op

    def typed(self, *args):
        result = binary_op(self, *args)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    interpreter.InterpreterBuilder.binary_op = typed


def _supply_libdevice(interpreter):
    import triton.language as tl
    import triton.language.extra

    class Libdevice(types.ModuleType):
        def __getattr__(self, name):
            if name.startswith("__"):
                raise AttributeError(name)
            function = getattr(torch, {"rint": "round"}.get(name, name))

            def call(*args):
                result = function(*(torch.tensor(arg.handle.data) for arg in args)).numpy()
                blocks = [arg for arg in args if arg.type.is_block()]
                type = tl.block_type(args[0].dtype, list(result.shape)) if blocks else args[0].dtype
                return tl.tensor(interpreter.TensorHandle(result, args[0].dtype), type)

            return call

    triton.language.extra.libdevice = Libdevice("libdevice")


def _speed_up_nan_reductions(interpreter):
    apply = interpreter.ReduceOps.apply_impl

    def apply_impl(self, operands):
        reduce = {"maximum": np.max, "minimum": np.min}.get(self.combine_fn.fn.__name__)
        return self.min_max(operands[0], reduce) if reduce else apply(self, operands)

    interpreter.ReduceOps.apply_impl = apply_impl


def _check_assertions(interpreter):
    def create_assert(self, condition, message):
        assert condition.data.all(), message

    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, debug=True, sanitize_overflow=False)
    interpreter.InterpreterBuilder.create_assert = create_assert


def _check_addresses(interpreter):
    from fusionbackend.executors.triton.launch.table import Table

    spans, in_table = [], []
    run, fill = interpreter.GridExecutor.__call__, Table.filled

    def filled(table, numbers, tensors):
        in_table[:] = tensors
        return fill(table, numbers, tensors)

    def call(self, *args, **kwargs):
        tensors = [arg for arg in (*args, *in_table) if isinstance(arg, torch.Tensor) and arg.numel()]
        in_table.clear()
        lasts = [sum((size - 1) * stride for size, stride in zip(t.shape, t.stride())) for t in tensors]
        spans[:] = [(t.data_ptr(), t.data_ptr() + last * t.element_size()) for t, last in zip(tensors, lasts)]
        return run(self, *args, **kwargs)

    def check(pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        inside = np.zeros(addresses.shape, bool)
        for first, last in spans:
            inside |= (addresses >= first) & (addresses <= last)
        assert inside.all(), "a kernel accessed memory outside its tensors"

    def checking(name, pointer_position, mask_position):
        method = getattr(interpreter.InterpreterBuilder, name)

        def checked(self, *args, **named):
            check(args[pointer_position], args[mask_position])
            return method(self, *args, **named)

        setattr(interpreter.InterpreterBuilder, name, checked)

    interpreter.GridExecutor.__call__, Table.filled = call, filled
    # The interpreter's copy of the arguments back to their device would bump the inputs' versions.
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
    checking("create_masked_load", 0, 1)
    checking("create_masked_store", 0, 2)
    checking("create_atomic_rmw", 1, 3)
