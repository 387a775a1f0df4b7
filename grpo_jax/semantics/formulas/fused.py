"""What the two fused matmuls share: their tiles, and the arithmetic of the exponentials that they can hold.

A fused matmul reduces each tile of logits to its statistics while the tile is still in registers. For a gradient it
also stores E = exp(z - base) in bfloat16, with one `base` for each row. The row's gradient is then E times one
number, which can go onto the small operands of the other two matmuls, so that nothing passes over the logits.

`base` must be chosen before the row is known. It is a guess from the action's own logit, and E overflows only if the
action is very unlikely. A tile that would overflow is stored from its own top instead, and its row is rescaled later.

A backward pass knows each row's statistics and slopes, so there the epilogue stores the logits' gradient itself.

The functions that take `xp` follow the rules of `terms`.
"""

from grpo_jax.semantics.formulas.softmax import capped, complement, exponents, tanh_and_slope
from grpo_jax.semantics.namespace import A, Elementwise

TILE_ROWS, TILE_COLUMNS, TILE_DEPTH = 128, 256, 64
STAGES = 4  # tiles of both operands in shared memory at once
BAND_BYTES = 16 << 20
HEADROOM = 48.0  # log2 of the largest E. More would let the row's factor, which is its reciprocal, underflow


def band_tiles(rows: int, hidden_size: int) -> int:
    """How many tiles of rows stay in L2 together while the whole weight streams past them."""
    bands = -(-rows * hidden_size * 2 // BAND_BYTES)
    return -(-rows // (TILE_ROWS * bands))


def padded_shape(vocab: int, hidden_size: int) -> tuple[int, int]:
    """A weight that Mosaic GPU can copy tiles of. It would not clip a store to a matrix that is one such tile wide."""
    return max(vocab + -vocab % TILE_DEPTH, 2 * TILE_DEPTH), hidden_size + -hidden_size % TILE_DEPTH


def guess_from(xp: Elementwise[A], action_logit: A, softcap: A | float | None) -> A:
    """A little below the action's logit, however the matmul rounds it. Above the row's top, E would underflow."""
    return capped(xp, action_logit - xp.abs(action_logit) * 0.0078125, softcap)


def base_of(xp: Elementwise[A], top: A, guess: A, inverse_temperature: A | float) -> A:
    """The base of a tile, or of a row, with this top."""
    return xp.where(exponents(xp, top, guess, inverse_temperature) <= HEADROOM, guess, top)


def tile_factor(xp: Elementwise[A], top: A, guess: A, inverse_temperature: A | float) -> A:
    """What turns a tile's powers, which are measured from its top, into E."""
    return xp.exp2(exponents(xp, top, base_of(xp, top, guess, inverse_temperature), inverse_temperature))


def rescaled(xp: Elementwise[A], stored: A, tile_top: A, guess: A, base: A, inverse_temperature: A | float) -> A:
    """A tile's E, measured from its row's base. A row that is NaN is cleared, in case it has no slope."""
    drop = exponents(xp, base_of(xp, tile_top, guess, inverse_temperature), base, inverse_temperature)
    return xp.where(base == base, stored * xp.exp2(drop), 0.0)


def finish_row(
    xp: Elementwise[A],
    picked: A | None,
    stats: tuple[A, A, A, A],
    guess: A,
    inverse_temperature: A | float,
    softcap: A | float | None,
) -> tuple[A, A, A]:
    """The row's base, the norm that turns E into probabilities, and what E must hold in the action's column.

    The row needs `rescaled` unless its base is the guess.
    """
    logp, _, top, log2_total = stats
    base = base_of(xp, top, guess, inverse_temperature)
    log2_sum = exponents(xp, top, base, inverse_temperature) + log2_total
    at_action = -complement(xp, logp) * xp.exp2(log2_sum)
    if softcap is not None and picked is not None:
        at_action = at_action * tanh_and_slope(xp, picked * (1.0 / softcap))[1]
    sound = log2_sum == log2_sum
    return xp.where(sound, base, float("nan")), xp.exp2(-log2_sum), xp.where(sound, at_action, 0.0)


def row_factor(xp: Elementwise[A], norm: A, at_action: A, rounded: A, inverse_temperature: A | float) -> A:
    """Of `Exponentials`. It undoes the rounding of the action's entry, which is as large as all the others together."""
    return xp.where(xp.abs(rounded) > 1e-30, norm * (at_action / rounded), norm) * -inverse_temperature


def silenced(xp: Elementwise[A], log2_total: A, factors: tuple[A, A, A]) -> A:
    """Infinite for a row without a gradient, whose probabilities are then 0 whatever the bias."""
    return xp.where(xp.abs(factors[1]) + xp.abs(factors[2]) == 0, float("inf"), log2_total)
