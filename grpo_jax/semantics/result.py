"""What a loss function returns."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

from grpo_jax.semantics.arguments import Request
from grpo_jax.semantics.records import Summary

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
    """At least `backend` and `passes`."""

    def __iter__(self) -> Iterator[ArrayT]:
        return iter((self.loss, self.policy_loss, self.kl))

    def __len__(self) -> int:
        return 3

    def __getitem__(self, index: Any) -> Any:
        return (self.loss, self.policy_loss, self.kl)[index]


_ARRAY_FIELDS = tuple(field.name for field in dataclasses.fields(GRPOLossResult) if field.name != "provenance")


def flatten(result: GRPOLossResult[Any]) -> tuple[dict[str, Any], tuple[Any, ...]]:
    """The pytree view: the arrays that are there, by name, and a hashable context."""
    arrays = {name: value for name in _ARRAY_FIELDS if (value := getattr(result, name)) is not None}
    return arrays, (tuple(arrays), tuple(result.provenance.items()))


def unflatten(context: tuple[Any, ...], arrays: Iterable[Any]) -> GRPOLossResult[Any]:
    names, provenance = context
    fields: dict[str, Any] = {**dict.fromkeys(_ARRAY_FIELDS), **dict(zip(names, arrays, strict=True))}
    return GRPOLossResult(**fields, provenance=dict(provenance))


def _shaped(x: Any, shape: tuple[int, ...]) -> Any:
    return x if x.ndim == len(shape) else x.reshape(shape)


def make_result(
    request: Request, summary: Summary, advantages: Any, logps: Any, provenance: dict[str, Any]
) -> GRPOLossResult[Any]:
    policy_loss, kl, entropy, approx_kl, clip_fraction_low, clip_fraction_high = summary.metrics
    return GRPOLossResult(
        loss=summary.loss,
        policy_loss=policy_loss,
        kl=kl,
        entropy=entropy if request.plan.softmax.entropy else None,
        clip_fraction_low=clip_fraction_low,
        clip_fraction_high=clip_fraction_high,
        approx_kl=approx_kl,
        per_sequence_policy=summary.totals.sums[0],
        per_sequence_kl=summary.totals.sums[1],
        per_sequence_entropy=summary.totals.sums[2] if request.plan.softmax.entropy else None,
        per_sequence_active_tokens=summary.totals.counts[0],
        advantages=_shaped(advantages, request.advantages_shape),
        logps=_shaped(logps, request.token_shape),
        invalid_actions=summary.invalid_actions,
        provenance=provenance,
    )
