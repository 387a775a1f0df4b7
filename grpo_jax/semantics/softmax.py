"""The arithmetic of a streamed softmax and its gradient, under the same rules as `terms`.

A stretch of a row is summed up by three numbers. With d = (z - top)·log2(e) / temperature:
`top` is the largest capped logit z, `total` is Σ 2^d, and `weighted` is Σ d·2^d, for the entropy.
"""

from grpo_jax.semantics.namespace import A, Elementwise

LOG2E = 1.4426950408889634
LN2 = 0.6931471805599453
EXCLUDED = float("-inf")
LOWEST = -3.4028234663852886e38  # `top` starts finite, so that -inf - top is never NaN
UNDERFLOW = -200.0  # 2^d is 0 from here down; stopping d here keeps d·2^d at 0 for d = -inf


def tanh_and_slope(xp: Elementwise[A], u: A) -> tuple[A, A]:
    """The hardware's tanh has 11 good bits, too few once a cap of 30 or 50 multiplies the error."""
    decay = xp.exp2(xp.abs(u) * (-2.0 * LOG2E))
    share = 1.0 / (1.0 + decay)
    far = (1.0 - decay) * share
    square = u * u
    series = xp.fma(square, xp.fma(square, square * (-1382 / 155925) + 62 / 2835, -17 / 315), 2 / 15)
    near = xp.fma(u * square, xp.fma(square, series, -1 / 3), u)
    return xp.where(square < 0.125, near, xp.where(u < 0, -far, far)), 4.0 * decay * share * share


def capped(xp: Elementwise[A], x: A, softcap: A | float | None) -> A:
    z = x
    if softcap is not None:  # -inf stays excluded, and +inf, an overflow, still turns the row to NaN
        z = xp.where(xp.abs(x) == -EXCLUDED, x, softcap * tanh_and_slope(xp, x * (1.0 / softcap))[0])
    return z


def exponents(xp: Elementwise[A], z: A, top: A, inverse_temperature: A | float) -> A:
    return (z - top) * (inverse_temperature * LOG2E)


def entropy_terms(xp: Elementwise[A], exponent: A, power: A) -> A:
    return xp.maximum(exponent, UNDERFLOW) * power


def rebased(
    xp: Elementwise[A], top: A, total: A, weighted: A, new_top: A, inverse_temperature: A | float
) -> tuple[A, A]:
    """`total` and `weighted`, measured from a higher top."""
    drop = xp.maximum(exponents(xp, top, new_top, inverse_temperature), UNDERFLOW)
    shrink = xp.exp2(drop)
    return total * shrink, xp.fma(drop, total, weighted) * shrink


def token_stats(
    xp: Elementwise[A],
    picked: A,
    valid: A,
    top: A,
    total: A,
    weighted: A,
    inverse_temperature: A | float,
) -> tuple[A, A, A]:
    """(logp, entropy, log2 of the total). An invalid action turns them, and so its gradient row, to NaN."""
    log2_total = xp.where(valid, xp.log2(total), float("nan"))
    logp = (picked - top) * inverse_temperature - log2_total * LN2
    return logp, (log2_total - weighted / total) * LN2, log2_total


def row_factors(
    xp: Elementwise[A], by_logp: A, by_entropy: A, entropy: A, scale: A | float, inverse_temperature: A | float
) -> tuple[A, A, A]:
    """(hit, base, tilt) such that a row's gradient is hit·onehot + p·(base + tilt·log2 p).

    The row is all zero if `hit` and `tilt` are, whatever `scale` is.
    """
    hit = xp.where(by_logp == 0, 0.0, by_logp * (scale * inverse_temperature))
    spread = xp.where(by_entropy == 0, 0.0, by_entropy * (scale * inverse_temperature))
    return hit, -hit - xp.where(spread == 0, 0.0, spread * entropy), spread * -LN2


def logit_gradient(
    xp: Elementwise[A],
    x: A,
    is_action: A,
    top: A,
    log2_total: A,
    factors: tuple[A, A, A],
    inverse_temperature: A | float,
    softcap: A | float | None,
) -> A:
    hit, base, tilt = factors
    log2_p = xp.fma(capped(xp, x, softcap) - top, inverse_temperature * LOG2E, -log2_total)
    factor = xp.fma(xp.maximum(log2_p, UNDERFLOW), tilt, base)
    gradient = xp.fma(xp.exp2(log2_p), factor, xp.where(is_action, hit, 0.0))
    if softcap is not None:
        gradient = gradient * tanh_and_slope(xp, x * (1.0 / softcap))[1]
    return gradient
