"""Log-probabilities at score ids, and their gradient, under the same rules as `terms`.

With a slope s at each score id, a row's gradient is Σ s·(one-hot - softmax). Away from those ids, that is the usual
row of a single slope, their total. At the ids themselves its two parts can cancel, so there it is computed whole and
put in place of the usual one, and is rounded only once.
"""

from grpo_jax.semantics.formulas.softmax import LN2, LOG2E, capped, row_factors, tanh_and_slope
from grpo_jax.semantics.namespace import A, Elementwise


def score_id_logp(
    xp: Elementwise[A], x: A, top: A, log2_total: A, inverse_temperature: A | float, softcap: A | float | None
) -> A:
    return xp.fma(capped(xp, x, softcap) - top, inverse_temperature, log2_total * -LN2)


def score_id_gradient(
    xp: Elementwise[A],
    x: A,
    logp: A,
    own: A,
    row: tuple[A, A, A],
    scale: A | float,
    inverse_temperature: A | float,
    softcap: A | float | None,
) -> A:
    """`own` is the sum of this id's slopes. `row` has the total of all ids', the entropy's slope and the entropy."""
    others = row[0] - own
    as_action = row_factors(xp, own, row[1], logp, row[2], scale, inverse_temperature)[0]
    gradient = as_action - xp.where(others == 0, 0.0, others * (scale * inverse_temperature) * xp.exp2(logp * LOG2E))
    if softcap is not None:
        gradient = gradient * tanh_and_slope(xp, x * (1.0 / softcap))[1]
    return gradient
