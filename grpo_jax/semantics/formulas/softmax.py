"""The arithmetic of a streamed softmax and its gradient, under the same rules as `terms`.

A stretch of a row is summed up by three numbers. With d = (z - top)·log2(e) / temperature:
`top` is the largest capped logit z, `total` is Σ 2^d, and `weighted` is Σ d·2^d, for the entropy.

The action's column is left out of all three until `token_stats`. A sum that held a near-certain action's 1 would
round the other columns away, and they are all that its log-probability and gradient consist of.
"""

from grpo_jax.semantics.namespace import A, Elementwise

LOG2E = 1.4426950408889634
LN2 = 0.6931471805599453
EXCLUDED = float("-inf")
LOWEST = -3.4028234663852886e38  # `top` starts finite, so that -inf - top is never NaN
UNDERFLOW = -200.0  # 2^d is 0 from here down; stopping d here keeps d·2^d at 0 for d = -inf
SMALL = 0.015625  # below this, a sum with 1 keeps too few digits, and three terms of a series keep enough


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


def complement(xp: Elementwise[A], logp: A) -> A:
    """1 - p, from its series where p is near 1."""
    return xp.where(logp > -SMALL, logp * xp.fma(logp, xp.fma(logp, -1 / 6, -0.5), -1.0), 1.0 - xp.exp2(logp * LOG2E))


def token_stats(
    xp: Elementwise[A],
    picked: A,
    valid: A,
    others: tuple[A, A, A],
    inverse_temperature: A | float,
    softcap: A | float | None,
) -> tuple[A, A, A, A]:
    """The fields of `RowStats`, from the action's logit and the other columns' (top, total, weighted).

    An invalid action turns them, and so its gradient row, to NaN.
    """
    z = capped(xp, picked, softcap)
    top = xp.maximum(others[0], z)
    rest, weighted = rebased(xp, others[0], others[1], others[2], top, inverse_temperature)
    exponent = exponents(xp, z, top, inverse_temperature)
    power = xp.exp2(exponent)
    series = rest * xp.fma(rest, xp.fma(rest, LOG2E / 3, -LOG2E / 2), LOG2E)  # of log2(1 + rest)
    log2_total = xp.where((exponent == 0) & (rest < SMALL), series, xp.log2(rest + power))
    log2_total = xp.where(valid, log2_total, float("nan"))
    entropy = (log2_total - (weighted + entropy_terms(xp, exponent, power)) / (rest + power)) * LN2
    return xp.fma(z - top, inverse_temperature, log2_total * -LN2), entropy, top, log2_total


def row_factors(
    xp: Elementwise[A], by_logp: A, by_entropy: A, logp: A, entropy: A, scale: A | float, inverse_temperature: A | float
) -> tuple[A, A, A]:
    """(at_action, base, tilt): a row's gradient is `at_action` there, and p·(base + tilt·log2 p) elsewhere.

    The row is all zero if `base` and `tilt` are, whatever `scale` is.
    """
    hit = xp.where(by_logp == 0, 0.0, by_logp * (scale * inverse_temperature))
    spread = xp.where(by_entropy == 0, 0.0, by_entropy * (scale * inverse_temperature))
    shift, tilt = xp.where(spread == 0, 0.0, spread * entropy), spread * -LN2
    of_entropy = xp.exp2(logp * LOG2E) * xp.fma(xp.maximum(logp * LOG2E, UNDERFLOW), tilt, -shift)
    return xp.fma(complement(xp, logp), hit, of_entropy), -hit - shift, tilt


def logit_gradient(
    xp: Elementwise[A],
    x: A,
    is_action: A,
    top: A,
    log2_total: A,
    factors: tuple[A, A, A | None],
    inverse_temperature: A | float,
    softcap: A | float | None,
) -> A:
    """A `tilt` of None is 0."""
    at_action, base, tilt = factors
    log2_p = xp.fma(capped(xp, x, softcap) - top, inverse_temperature * LOG2E, -log2_total)
    scale = base if tilt is None else xp.fma(xp.maximum(log2_p, UNDERFLOW), tilt, base)
    gradient = xp.where(is_action, at_action, xp.exp2(log2_p) * scale)
    if softcap is not None:
        gradient = gradient * tanh_and_slope(xp, x * (1.0 / softcap))[1]
    return gradient
