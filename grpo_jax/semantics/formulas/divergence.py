"""The exact KL between two rows of logits, and its gradient, under the same rules as `terms`.

The row whose probabilities weigh the KL **leads**: the policy, or the reference if the KL is `forward`. A logit's
**drop** is its distance from its own row's top. Beside each row's `top` and `total` from `softmax`, a stretch has one
more sum, `gaps`: the leading powers times the difference of the two drops. Drops are nearly equal where the policies
are, however the logits are shifted, so a small KL is never a difference of large sums.

`gaps` is not finite exactly where the KL is infinite. A reference logit is `ref_z` once it has its own cap and scale.
"""

from typing import Generic, NamedTuple

from grpo_jax.semantics.formulas.softmax import (
    EXCLUDED,
    LN2,
    LOG2E,
    SMALL,
    UNDERFLOW,
    capped,
    exponents,
    rebased,
    tanh_and_slope,
)
from grpo_jax.semantics.namespace import A, Elementwise

GAP_SCALE = 2.0**-32  # on `gaps`, which logits that are masked with the lowest finite number would overflow


class Stretch(NamedTuple, Generic[A]):
    """The sums over some of a token's columns."""

    top: A
    total: A
    ref_top: A
    ref_total: A
    gaps: A


class Pull(NamedTuple, Generic[A]):
    """What the gradient needs of a token: its `Divergence`, with `kl_factor` in place of the KL."""

    factor: A
    top: A
    ref_top: A
    ref_log2_total: A
    centre: A


def as_reference(xp: Elementwise[A], y: A, softcap: A | float | None, scale: A | float | None) -> A:
    ref_z = capped(xp, y, softcap)
    if scale is not None:
        ref_z = ref_z * scale
    return ref_z


def gap_terms(xp: Elementwise[A], drop: A, ref_drop: A, inverse_temperature: A | float, forward: bool) -> A:
    lead, other = drop, ref_drop
    if forward:
        lead, other = ref_drop, drop
    return xp.where(lead == EXCLUDED, 0.0, xp.exp2(lead * (inverse_temperature * LOG2E)) * GAP_SCALE * (lead - other))


def rebased_gaps(
    xp: Elementwise[A], stretch: Stretch[A], top: A, ref_top: A, inverse_temperature: A | float, forward: bool
) -> A:
    """The `gaps` of a `stretch`, measured from higher tops."""
    lead, other, total = stretch.top - top, stretch.ref_top - ref_top, stretch.total
    if forward:
        lead, other, total = other, lead, stretch.ref_total
    shrink = xp.exp2(xp.maximum(lead * (inverse_temperature * LOG2E), UNDERFLOW))
    return xp.fma(total * GAP_SCALE, lead - other, stretch.gaps) * shrink


def token_divergence(
    xp: Elementwise[A],
    z: A,
    ref_z: A,
    valid: A,
    others: Stretch[A],
    inverse_temperature: A | float,
    forward: bool,
) -> tuple[A, A, A, A, A]:
    """The fields of `Divergence`, from the action's two capped logits and the stretch of all other columns."""
    top, ref_top = xp.maximum(others.top, z), xp.maximum(others.ref_top, ref_z)
    rest = rebased(xp, others.top, others.total, others.total, top, inverse_temperature)[0]
    ref_rest = rebased(xp, others.ref_top, others.ref_total, others.ref_total, ref_top, inverse_temperature)[0]
    power = xp.exp2(exponents(xp, z, top, inverse_temperature))
    ref_power = xp.exp2(exponents(xp, ref_z, ref_top, inverse_temperature))
    total, ref_total = rest + power, ref_rest + ref_power
    gaps = rebased_gaps(xp, others, top, ref_top, inverse_temperature, forward)
    gaps = gaps + gap_terms(xp, z - top, ref_z - ref_top, inverse_temperature, forward)

    # log(ref_total / total) is 2·atanh of this, whose series keeps the digits of a ratio near 1.
    tilt = ((ref_rest - rest) + (ref_power - power)) / (total + ref_total)
    square = tilt * tilt
    series = tilt * xp.fma(square, xp.fma(square, xp.fma(square, 2 / 7, 2 / 5), 2 / 3), 2.0)
    log_ratio = xp.where(square < SMALL, series, xp.log2(ref_total / total) * LN2)
    if forward:
        centre = -log_ratio
        kl = gaps / ref_total * (inverse_temperature / GAP_SCALE) + centre
    else:
        centre = gaps / total * (inverse_temperature / GAP_SCALE)
        kl = centre + log_ratio
    kl = xp.where(xp.abs(gaps) < -EXCLUDED, xp.where(kl < 0, 0.0, kl), -EXCLUDED)
    return xp.where(valid & (tilt == tilt), kl, float("nan")), top, ref_top, xp.log2(ref_total), centre


def divergence_gradient(
    xp: Elementwise[A],
    x: A,
    ref_z: A,
    top: A,
    log2_total: A,
    pull: Pull[A],
    inverse_temperature: A | float,
    softcap: A | float | None,
    forward: bool,
) -> A:
    """What the KL adds to `logit_gradient`."""
    z = capped(xp, x, softcap)
    p = xp.exp2(xp.fma(z - top, inverse_temperature * LOG2E, -log2_total))
    gap = xp.fma((z - pull.top) - (ref_z - pull.ref_top), inverse_temperature, -pull.centre)
    if forward:  # p - q, where `gap` is log(p / q)
        q = xp.exp2(xp.fma(ref_z - pull.ref_top, inverse_temperature * LOG2E, -pull.ref_log2_total))
        slope = xp.where(xp.abs(gap) < SMALL, q * gap * xp.fma(gap, xp.fma(gap, 1 / 6, 0.5), 1.0), p - q)
    else:  # p·(log(p / q) - KL)
        slope = xp.where(p == 0, 0.0, p * gap)
    if softcap is not None:
        slope = slope * tanh_and_slope(xp, x * (1.0 / softcap))[1]
    factor = xp.zeros_like(slope) + pull.factor
    return xp.where(factor == 0, 0.0, slope * factor)


def kl_factor(xp: Elementwise[A], by_kl: A, scale: A | float, inverse_temperature: A | float) -> A:
    """0 if the KL has no slope, whatever `scale` is."""
    return xp.where(by_kl == 0, 0.0, by_kl * (scale * inverse_temperature))
