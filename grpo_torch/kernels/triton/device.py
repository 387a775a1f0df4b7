"""Inside a kernel: the loads, hints and roundings that several kernels share."""

import triton
import triton.language as tl

from grpo_jax.semantics.formulas.divergence import Pull
from grpo_jax.semantics.objective import Coefficients
from grpo_torch.kernels.triton.formulas import IN_INTERPRETER, RUNS_PTX, XP, dv, sm
from grpo_torch.kernels.triton.launch import Value


@triton.jit
def aligned(pointer: Value, BYTES: tl.constexpr) -> Value:
    """A pointer that is aligned already, marked as such. A hint on the bare pointer could be folded away."""
    return tl.multiple_of((pointer.to(tl.int64) & -BYTES).to(pointer.dtype), BYTES)


@triton.jit
def prefetch(row: Value, columns: Value, WIDTH: tl.constexpr) -> None:
    """Starts some of a row's columns on their way to L2, so that memory stays busy while the threads compute."""
    if RUNS_PTX:
        at = tl.minimum(columns, WIDTH - 1)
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
def dot_operand(x: Value) -> Value:
    return x.to(tl.float32) if IN_INTERPRETER else x  # which cannot compute in bfloat16


@triton.jit
def only_if(flag: Value, mask: Value) -> Value:
    """Triton 3.9's interpreter broadcasts a compared scalar as an integer, which no load takes as its mask."""
    return (flag & mask) != 0 if IN_INTERPRETER else flag & mask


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
def load_kl_pull(stats: Value, slopes: Value, token: Value, inside: Value, inverse_temperature: Value) -> Value:
    known = stats.divergence
    return Pull(
        dv.kl_factor(XP, tl.load(slopes.kl + token, inside, 0.0), load_scale(slopes), inverse_temperature),
        tl.load(known.top + token, inside, 0.0),
        tl.load(known.ref_top + token, inside, 0.0),
        tl.load(known.ref_log2_total + token, inside, 0.0),
        tl.load(known.centre + token, inside, 0.0),
    )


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
