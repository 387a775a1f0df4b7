"""Makes Triton's interpreter several times faster on kernels that call many small functions, and stricter."""

import dataclasses
import importlib.util
import os

import torch
from torch.utils._pytree import tree_leaves


def _is_in_use():
    return os.environ.get("TRITON_INTERPRET") and importlib.util.find_spec("triton") is not None


def patch_once_per_launch():
    """The interpreter rebinds all of `triton.language` at every nested call. Once for each module is enough."""
    if not _is_in_use():
        return
    from triton.runtime import interpreter

    patched, patch, launch = set(), interpreter._patch_lang, interpreter.GridExecutor.__call__

    def patch_if_new(fn):
        if fn.__module__ not in patched:
            patched.add(fn.__module__)
            return patch(fn)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_if_new, launch_afresh
    _skip_unused_work(interpreter)
    _multiply_in_float64(interpreter)


def check_read_only_arguments():
    """A write to one would be lost whenever the launcher passes a copy."""
    if not _is_in_use():
        return
    from grpo_torch.kernels.triton.launch import Launcher

    dispatch = Launcher.dispatch

    def checked(launcher, programs, arguments):
        def tensors(places):
            return [x for x in tree_leaves([arguments[place] for place in places]) if isinstance(x, torch.Tensor)]

        def contents():
            return [x.detach().as_strided([x.numel()], [1]).view(torch.uint8).numpy().tobytes() for x in read_only]

        written = {x.data_ptr() for x in tensors(launcher.kernel.written)}
        read_only = [x for x in tensors(launcher.kernel.dense) if x.data_ptr() not in written and x.numel()]
        before = contents()
        dispatch(launcher, programs, arguments)
        assert contents() == before, "a kernel wrote to an argument that is not among its `writes`"

    Launcher.dispatch = checked


def _multiply_in_float64(interpreter):
    """A CPU's float32 matmul may round a row differently by its place in the tile, which a GPU's does not."""
    multiply = interpreter.InterpreterBuilder.create_dot

    def create_dot(builder, *operands):
        wide = [interpreter.TensorHandle(x.data.astype("float64"), interpreter.tl.float64) for x in operands[:3]]
        total = multiply(builder, *wide, *operands[3:]).data
        return interpreter.TensorHandle(total.astype(operands[2].data.dtype), operands[2].dtype.scalar)

    interpreter.InterpreterBuilder.create_dot = create_dot


def _skip_unused_work(interpreter):
    # Each integer operation is repeated in 64 bits, for an assertion that is dropped unless `debug` is set.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # The table of dtypes is built anew at every operation.
    known, look_up = {}, interpreter._get_np_dtype

    def numpy_dtype(dtype):
        if (name := dtype.scalar.name) not in known:
            known[name] = look_up(dtype)
        return known[name]

    interpreter._get_np_dtype = numpy_dtype
