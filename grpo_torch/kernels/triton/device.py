"""What all Triton kernels share: the semantics compiled for the device, and how arguments are passed."""

import ast
import functools
import inspect
import linecache
import math
import types
from collections.abc import Hashable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpo_jax.semantics.formulas import fused as host_fused
from grpo_jax.semantics.formulas import softmax as host_softmax
from grpo_jax.semantics.formulas import terms as host_terms
from grpo_jax.semantics.records import Batch, Coefficients, Softmax, Variant
from grpo_torch.kernels.triton.launch import INTERPRETED, Value


class DeviceOps:
    """`tl` as a value. The compiler takes a class as an argument, but not a module."""

    abs, exp, exp2, fma, log2 = tl.abs, tl.exp, tl.exp2, tl.fma, tl.log2
    maximum, where, zeros_like = tl.maximum, tl.where, tl.zeros_like


def _jit(function: types.FunctionType, module: types.ModuleType) -> object:
    """A shared function, defined again in `module` without its annotations, which Triton would try to evaluate."""
    (definition,) = ast.parse(inspect.getsource(function)).body
    assert isinstance(definition, ast.FunctionDef)
    definition.returns = None
    for argument in definition.args.args:
        argument.annotation = None
    source, file = ast.unparse(definition) + "\n", f"<{module.__name__}.{definition.name}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # Triton reads the source
    exec(compile(source, file, "exec"), vars(module))
    return triton.jit(getattr(module, definition.name))


@functools.cache
def _compiled(module: types.ModuleType) -> Any:
    """A copy of a semantics module whose functions, and the constants they name, a kernel can use."""
    if INTERPRETED:
        return module
    copy = types.ModuleType(module.__name__)
    for name, value in vars(module).items():
        if isinstance(value, float):
            setattr(copy, name, tl.constexpr(value))
        elif isinstance(value, types.FunctionType) and value.__module__ == module.__name__:
            setattr(copy, name, _jit(value, copy))
        elif isinstance(value, types.FunctionType) and value.__module__ == host_softmax.__name__:
            setattr(copy, name, getattr(_compiled(host_softmax), name))
    return copy


XP = tl if INTERPRETED else tl.constexpr(DeviceOps)
sm = _compiled(host_softmax)
terms = _compiled(host_terms)
fused = _compiled(host_fused)
EXCLUDED = tl.constexpr(host_softmax.EXCLUDED)
LOWEST = tl.constexpr(host_softmax.LOWEST)
IN_INTERPRETER = tl.constexpr(INTERPRETED)
RUNS_PTX = tl.constexpr(not INTERPRETED and torch.version.hip is None)


def formulas(variant: Variant) -> dict[str, Hashable]:
    """The compile-time arguments of a kernel that evaluates the objective."""
    surrogate, estimator = (getattr(terms, formula.__name__) for formula in host_terms.formulas_of(variant))
    return {"SURROGATE": surrogate, "ESTIMATOR": estimator, "VARIANT": variant}


def for_objective(batch: Batch[Tensor]) -> Batch[Tensor]:
    """Without what the objective never reads, which would be copied, and would select a kernel of its own."""
    return batch._replace(temperature=None, inverse_temperature=None, support=None, extras=None)


@functools.cache
def multiprocessors(device: torch.device) -> int:
    if device.type == "cpu":  # the interpreter
        return 2
    return torch.cuda.get_device_properties(device).multi_processor_count


def are_per_token(*values: Tensor | None) -> list[int]:
    """The flags that `load_either` takes."""
    return [0 if x is None else x.ndim - 1 for x in values]


def unit_stride(logits: Tensor) -> Tensor:
    return logits if logits.stride()[2] == 1 or logits.shape[2] == 1 else logits.contiguous()


def strided(logits: Tensor) -> tuple[Tensor, int, int]:
    """`[B, L, V]` as a kernel takes it, with the strides of a sequence and of a row."""
    stride_b, stride_t, _ = logits.stride()
    return logits, stride_b, stride_t


def softmax_arguments(batch: Batch[Tensor], softmax: Softmax) -> tuple[Tensor | float | None, float | None, int]:
    """The last run-time arguments of a kernel that finds statistics."""
    return batch.inverse_temperature, softmax.softcap, int(softmax.entropy)


def row_alignment(logits: Tensor, width: int) -> int:
    """The bytes that every run of `width` columns starts on a multiple of."""
    stride_b, stride_t, _ = logits.stride()
    return math.gcd(16, logits.data_ptr(), math.gcd(width, stride_b, stride_t) * logits.itemsize)


@triton.jit
def aligned(pointer: Value, BYTES: tl.constexpr) -> Value:
    """A pointer that is aligned already, marked as such. A hint on the bare pointer could be folded away."""
    return tl.multiple_of((pointer.to(tl.int64) & -BYTES).to(pointer.dtype), BYTES)


@triton.jit
def prefetch(row: Value, start: Value, COUNT: tl.constexpr, WIDTH: tl.constexpr, THREADS: tl.constexpr) -> None:
    """Starts some of a row's columns on their way to L2, so that memory stays busy while the threads compute."""
    if RUNS_PTX:
        at = tl.minimum(start + tl.arange(0, THREADS) * (COUNT // THREADS), WIDTH - 1)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [row + at], tl.int32, False, 1)


@triton.jit
def nearest_bfloat16(x: Value) -> Value:
    """To the nearest bfloat16. A plain conversion truncates in the interpreter, and on a GPU queues behind exp2."""
    if IN_INTERPRETER:
        bits = x.to(tl.int32, bitcast=True)
        x = (bits + 0x7FFF + (bits >> 16 & 1) & -0x10000).to(tl.float32, bitcast=True)
    elif not RUNS_PTX:
        x = x.to(tl.bfloat16).to(tl.float32)
    else:  # a pair whose lower half is 0 is the float32 of its upper half
        x = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,r", [x], tl.float32, True, 1)
    return x


@triton.jit
def load_scalar(number_or_pointer: Value) -> Value:
    value = number_or_pointer
    if value.dtype.is_ptr():
        value = tl.load(value)
    return value.to(tl.float32)


@triton.jit
def load_scale(slopes: Value) -> Value:
    return 1.0 if slopes.upstream is None else tl.load(slopes.upstream) / tl.load(slopes.denominator)


@triton.jit
def load_row_factors(stats: Value, slopes: Value, token: Value, inside: Value, inverse_temperature: Value) -> Value:
    by_logp, logp = tl.load(slopes.logp + token, inside, 0.0), tl.load(stats.logps + token, inside, 0.0)
    by_entropy, entropy = tl.zeros_like(logp), tl.zeros_like(logp)
    if slopes.entropy is not None:
        by_entropy, entropy = tl.load(slopes.entropy + token, inside, 0.0), tl.load(stats.entropy + token, inside, 0.0)
    return sm.row_factors(XP, by_logp, by_entropy, logp, entropy, load_scale(slopes), inverse_temperature)


@triton.jit
def load_each(number_or_pointer: Value, token: Value, inside: Value) -> Value:
    """One number for all tokens, or each token's own; shaped like `token`."""
    value = number_or_pointer
    return tl.load(value + token, inside, 1.0) if value.dtype.is_ptr() else tl.where(inside, value, value)


@triton.jit
def load_custom(batch: Value, token: Value, active: Value) -> Value:
    return tl.load(batch.custom.loss + token, active, 0.0), tl.load(batch.custom.slope + token, active, 0.0)


@triton.jit
def load_coefficients(c: Value) -> Value:
    """All but the denominator, which may be None."""
    return Coefficients(
        load_scalar(c.clip_low),
        load_scalar(c.clip_high),
        load_scalar(c.dual_clip),
        load_scalar(c.tau_positive),
        load_scalar(c.tau_negative),
        load_scalar(c.beta),
        load_scalar(c.kl_clamp),
        load_scalar(c.entropy_coef),
        0.0,
    )


@triton.jit
def load_either(values: Value, per_token: Value, sequence: Value, token: Value, inside: Value) -> Value:
    """A value that is given per sequence or per token; 1 if it is not given."""
    value = tl.where(inside, 1.0, 1.0)
    if values is not None:
        value = tl.load(values + tl.where(per_token != 0, token, sequence), inside, 1.0)
    return value


@triton.jit
def load_active(mask: Value, token: Value, inside: Value) -> Value:
    active = inside
    if mask is not None:
        active = tl.load(mask + token, inside, 0) != 0
    return active
