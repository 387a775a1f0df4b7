"""A call's keywords: checked on the host in the caller's shapes, and then laid out in each pass's slots."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias, cast

import jax
import numpy as np
from jax import Array

from grpo_jax import arrays, surrogate
from grpo_jax.models.layouts import Slots
from grpo_jax.semantics import host
from grpo_jax.semantics.arguments.options import Objective
from grpo_jax.semantics.arguments.requests import Request, parse_loss
from grpo_jax.semantics.formulas.advantages import DEFAULT_SCALING
from grpo_jax.semantics.functions.models import empty_head, empty_reference
from grpo_jax.semantics.kernels.objective import ObjectiveKernels
from grpo_jax.semantics.records import Batch, Support, present
from grpo_jax.semantics.tree.builder import offsets_of, ranges
from grpo_jax.semantics.tree.rows import TextRows

Keywords: TypeAlias = dict[str, Any]  # each function that gets them checks them

_FOR_THE_HEAD = ("backend", "logits_dtype", "chunk_tokens", "num_vocab_tiles", "single_pass")


def on_host(model: object, values: Mapping[str, object]) -> Keywords:
    """With NumPy's arrays in place of JAX's."""
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((model, dict(values)))):
        raise ValueError(
            "This function schedules its passes on the host, and compiles and differentiates them itself. Call it "
            "outside jit and grad."
        )
    return jax.tree.map(lambda x: arrays.to_numpy(x) if isinstance(x, Array) else x, dict(values))


def parse(given: Keywords, vocabulary: int, has_reference: bool) -> Request[host.Array]:
    """With advantages in place of any rewards, as a pass need not hold a whole group."""
    ids, width = given["input_ids"], given["completion_mask"].shape[1]
    head = empty_head(host.xp, actions := ids[:, ids.shape[1] - width :], vocabulary)
    keywords = {k: x for k, x in given.items() if k not in ("input_ids", "attention_mask", "logits_dtype")}
    keywords |= {"action_ids": actions, **empty_reference(head, keywords, "ref_params", has_reference)}
    request = parse_loss(host.xp, head, keywords)
    if (batch := request.scoring.batch).rewards is None:
        return request
    with np.errstate(invalid="ignore"):  # a reward that is not finite spoils its group, as it does on a device
        advantages = ObjectiveKernels(host.xp).advantages(
            batch.rewards, request.groups.size, batch.boundaries, DEFAULT_SCALING
        )
    batch = batch._replace(advantages=host.xp.float32(advantages), rewards=None, boundaries=None)
    return request._replace(scoring=request.scoring._replace(batch=batch))


@dataclasses.dataclass(frozen=True)
class _TracedFunction:
    """The caller's surrogate as it is now, since what it closes over may change. Its extras are numbered."""

    traced: surrogate.TracedSurrogate

    def __call__(self, *terms: Array, score_logps: Array | None = None, **extras: Array) -> Array:
        listed = [] if score_logps is None else [score_logps]
        return self.traced.loss(*terms, *listed, *(extras[str(number)] for number in range(len(extras))))


def _count(objective: Objective, rows: TextRows) -> object:
    """The whole batch's denominator, by which the passes' losses add up."""
    if objective.denominator is not None:
        return objective.denominator
    return np.count_nonzero(rows.scored_counts) if objective.variant().sequence_mean else len(rows.scored)


def _supports(support: Support[host.Array], slots: Slots) -> Keywords:
    """Their sizes are rounded up to powers of two, so that few are compiled."""

    def padded(ids: host.Array, unit: int) -> host.Array:
        size = unit << (max(ids.shape[-1] - 1, 0) // unit).bit_length()
        return np.pad(ids, [(0, 0)] * (ids.ndim - 1) + [(0, size - ids.shape[-1])], constant_values=-1).astype(np.int32)

    if support.starts is None or support.ends is None:
        return {"support_ids": padded(slots.packed(support.ids, -1), 1)}
    starts, ends = (slots.packed(x)[0] for x in (support.starts, support.ends))
    ids, offsets = support.ids[ranges(starts, ends - starts)], offsets_of(ends - starts)
    return {"support_ids": padded(ids, len(starts)), "support_offsets": offsets.astype(np.int32)}


class Arguments(NamedTuple):
    """The `options` select a program. The others may change at every step, and are traced."""

    options: tuple[tuple[str, Any], ...]
    numbers: Keywords
    batch: Batch[host.Array]
    rows: TextRows

    @classmethod
    def of(cls, request: Request[host.Array], given: Keywords, rows: TextRows, has_reference: bool) -> "Arguments":
        objective, batch = request.objective, request.scoring.batch
        numbers: Keywords = {"clip_eps": request.coefficients[:2], "denominator": _count(objective, rows)}
        numbers |= {name: x for name in ("beta", "entropy_coef") if (x := getattr(objective, name)) != 0}
        options = {k: x for k, x in objective.keywords().items() if k not in (*numbers, "temperature")}
        options |= {name: given[name] for name in _FOR_THE_HEAD if name in given}
        if request.custom is not None:
            traced, extras = surrogate.trace(request.custom, cast(Any, batch))
            options["surrogate"], batch = _TracedFunction(traced), batch._replace(extras=tuple(map(np.asarray, extras)))
        batch = batch._replace(ref_logps=None) if has_reference else batch
        return cls(tuple(options.items()), jax.tree.map(np.float32, numbers), batch, rows)

    def _per_token(self, slots: Slots, values: host.Array | None, fill: float = 0) -> host.Array | None:
        if values is None or values.ndim == 0:
            return values
        if values.ndim == 1:
            return np.append(values, values.dtype.type(fill))[slots.rows].repeat(np.diff(slots.offsets))[None]
        return slots.packed(values, fill)

    def for_scoring(self, slots: Slots) -> Keywords:
        return {
            "action_ids": slots.actions.astype(np.int32)[None],
            "temperature": self._per_token(slots, np.asarray(self.batch.temperature), 1),
            **({} if self.batch.support is None else _supports(self.batch.support, slots)),
            "mask": slots.tokens[None] >= 0,
        }

    def for_loss(self, slots: Slots) -> Keywords:
        batch, keywords = self.batch, self.for_scoring(slots)
        names = "old_logps", "ref_logps", "advantages", "token_weights"
        per_token = batch.old_logps, batch.ref_logps, batch.advantages, batch.weights
        keywords |= {name: self._per_token(slots, x) for name, x in zip(names, per_token, strict=True)}
        keywords |= {"completion_mask": keywords.pop("mask"), "cu_seqlens": slots.offsets.astype(np.int32)}
        if batch.score_ids is not None:
            keywords["score_ids"] = slots.packed(present(batch.score_ids)[..., 1:], -1).astype(np.int32)
        if batch.extras:
            keywords["extras"] = {str(number): self._per_token(slots, x) for number, x in enumerate(batch.extras)}
        return keywords | self.numbers
