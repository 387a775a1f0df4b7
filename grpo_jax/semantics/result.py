"""What a loss function returns."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar, overload

from grpo_jax.semantics.arguments.requests import Request
from grpo_jax.semantics.namespace import A
from grpo_jax.semantics.objective import Summary

ArrayT = TypeVar("ArrayT")


@dataclasses.dataclass(frozen=True, eq=False)
class GRPOLossResult(Generic[ArrayT]):
    """Unpacks as `loss, policy_loss, kl`. Only `loss` carries a gradient, and floats are float32."""

    loss: ArrayT
    """policy_loss + beta·kl - entropy_coef·entropy."""
    policy_loss: ArrayT
    kl: ArrayT
    """The KL term as it enters the loss, normalised like it; 0 without a reference."""
    entropy: ArrayT | None
    """Normalised like the loss; None unless `entropy_coef` or `return_entropy` asks for it."""
    clip_fraction_low: ArrayT
    """Share of active tokens with a ratio under 1 - low and a negative advantage."""
    clip_fraction_high: ArrayT
    """Share of active tokens with a ratio over 1 + high and a positive advantage."""
    approx_kl: ArrayT
    """Mean of old - logp over active tokens."""
    per_sequence_policy: ArrayT
    per_sequence_kl: ArrayT
    per_sequence_entropy: ArrayT | None
    per_sequence_active_tokens: ArrayT
    advantages: ArrayT
    logps: ArrayT
    """0 where masked."""
    invalid_actions: ArrayT
    """How many active ids lie outside the vocabulary. Any makes the loss NaN."""
    provenance: dict[str, Any]
    """What ran: at least `backend`, `passes` and the `reason` for that number."""
    aux_loss: ArrayT | None = None
    """The auxiliary loss of a mixture of experts' routers, which only `model_grpo_loss` can have."""

    def __iter__(self) -> Iterator[ArrayT]:
        return iter((self.loss, self.policy_loss, self.kl))

    def __len__(self) -> int:
        return 3

    @overload
    def __getitem__(self, index: int) -> ArrayT: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[ArrayT, ...]: ...
    def __getitem__(self, index: int | slice) -> ArrayT | tuple[ArrayT, ...]:
        return (self.loss, self.policy_loss, self.kl)[index]


_ARRAY_FIELDS = tuple(field.name for field in dataclasses.fields(GRPOLossResult) if field.name != "provenance")

Context = tuple[tuple[str, ...], tuple[tuple[str, object], ...]]
"""The hashable part of a result: the names of the arrays that it has, and its provenance."""


def flatten(result: GRPOLossResult[ArrayT]) -> tuple[list[ArrayT], Context]:
    """The pytree view."""
    names = tuple([name for name in _ARRAY_FIELDS if getattr(result, name) is not None])
    return [getattr(result, name) for name in names], (names, tuple(result.provenance.items()))


def unflatten(context: Context, arrays: Iterable[ArrayT]) -> GRPOLossResult[ArrayT]:
    names, provenance = context
    fields: dict[str, Any] = {**dict.fromkeys(_ARRAY_FIELDS), **dict(zip(names, arrays, strict=True))}
    return GRPOLossResult(**fields, provenance=dict(provenance))


def in_shape(x: A, shape: tuple[int, ...]) -> A:
    """An array of the pipeline's, with the axes of size 1 that the caller's has."""
    return x if x.ndim == len(shape) else x.reshape(shape)


def make_result(
    request: Request[A], summary: Summary[A], advantages: A, logps: A, provenance: dict[str, object]
) -> GRPOLossResult[A]:
    metrics: Iterator[A] = summary.metrics.__iter__()
    policy_loss, kl, entropy, approx_kl, clip_fraction_low, clip_fraction_high = metrics
    sums, has_entropy = summary.totals.sums, request.scoring.softmax.entropy
    return GRPOLossResult(
        loss=summary.loss,
        policy_loss=policy_loss,
        kl=kl,
        entropy=entropy if has_entropy else None,
        clip_fraction_low=clip_fraction_low,
        clip_fraction_high=clip_fraction_high,
        approx_kl=approx_kl,
        per_sequence_policy=sums[0],
        per_sequence_kl=sums[1],
        per_sequence_entropy=sums[2] if has_entropy else None,
        per_sequence_active_tokens=summary.totals.counts[0],
        advantages=in_shape(advantages, request.advantages_shape),
        logps=in_shape(logps, request.scoring.token_shape),
        invalid_actions=summary.invalid_actions,
        provenance=provenance,
    )
