"""What padding does to a model's rows: on the right, on the left, and between a prompt and its completion."""

import enum
from typing import NamedTuple

import numpy as np
from torch import Tensor

from grpo_jax.semantics.tree.builder import Ints
from grpo_torch.models.layouts import padded_pass, pass_in_place, with_positions
from grpo_torch.models.probe.noise import NoiseWatch
from grpo_torch.models.probe.passes import PROMPT, Prober, logits_at

_LONGEST_ROW = 30


class Effect(enum.IntEnum):
    NONE = 0
    ON_POSITIONS = 1  # so the row is right if the model is told them
    ON_LOGITS = 2


class Padding(NamedTuple):
    """The defaults are for a model that could not be probed, which is trusted to follow its mask."""

    is_harmless: bool = False  # on the right, as the probe has seen
    matters: bool = False  # even on the right, or other rows do
    scales_noise: bool = False  # as NEFTune's, which is weaker in a wider pass
    leading: Effect = Effect.NONE
    inner: Effect = Effect.NONE
    takes_positions: bool = False  # and counts them from 0


PADDING_MATTERS = Padding(matters=True, leading=Effect.ON_LOGITS, inner=Effect.ON_LOGITS)


def _in_place(prober: Prober, ids: Ints, wanted: Tensor, width: int) -> Padding:
    """The first row has its padding in front, and the second in the middle."""
    model, length = prober.model, len(ids)
    gaps, columns = np.array([[0], [length // 2]]), np.arange(width)
    present = (columns < gaps) | (columns >= gaps + width - length)
    padded = np.full(present.shape, getattr(model.config, "pad_token_id", None) or 0)
    padded[present] = np.tile(ids, 2)
    batch, late = prober.batch(padded, present), np.arange(length // 2, length)
    layouts = [pass_in_place(batch, model.embedded_ids)]
    if "position_ids" in model.takes and not model.places_pictures:
        layouts.append(with_positions(layouts[0], batch))
    errors = np.full((2, 2), np.inf)  # untold and told, for each row
    for told, layout in enumerate(layouts):
        output = prober.run(layout)
        found = (logits_at(output, layout, start + late) for start in (0, length))
        errors[told] = [prober.error(logits, wanted[length // 2 :]) for logits in found]
    (untold, told), floor = errors, 0.0 if prober.coarse else 1.0
    # Rounding hides a small error, so one way gives place to the other only if that is clearly better.
    takes_positions = bool(told[0] < 1 and told[0] <= max(2 * untold[0], floor))
    better = [takes_positions and untold[0] > max(2 * told[0], floor), takes_positions and told[1] < 1]
    leading, inner = (
        Effect.ON_POSITIONS if tell else Effect.NONE if error < 1 else Effect.ON_LOGITS
        for tell, error in zip(better, untold, strict=True)
    )
    return Padding(is_harmless=True, leading=leading, inner=inner, takes_positions=takes_positions)


def _has_new_numbers(prober: Prober, lengths: Ints, earlier: NoiseWatch) -> bool:
    layout = padded_pass(prober.rows(lengths), np.arange(len(lengths)), int(lengths.max()), {})
    watch = NoiseWatch(frozenset(earlier.numbers))
    return watch.has_new_numbers(prober.run(layout, watch).logits)


def check_padding(prober: Prober) -> Padding:
    model = prober.model
    limits = getattr(model.config, "max_position_embeddings", None), model.rotary_limit and model.rotary_limit.short
    longest = max(min(limit for limit in (_LONGEST_ROW, *limits) if limit and limit > 0), PROMPT + 2)
    batch = prober.rows(lengths := np.array([max(longest * 2 // 3, PROMPT + 1), longest]))
    alone, together = (padded_pass(batch, np.arange(count), int(lengths[count - 1]), {}) for count in (1, 2))
    wanted = logits_at(prober.run(alone), alone, alone.tokens)
    output = prober.run(together, watch := NoiseWatch())
    if prober.noise is not None and _has_new_numbers(prober, np.append(lengths, PROMPT + 2) - 1, watch):
        return Padding(matters=True, scales_noise=True)
    if prober.error(logits_at(output, together, alone.tokens), wanted) >= 1:
        return PADDING_MATTERS
    return _in_place(prober, batch.rows.ids[alone.tokens], wanted, longest)
