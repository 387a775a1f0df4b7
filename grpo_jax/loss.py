"""The GRPO loss from logits."""

from collections.abc import Mapping, Sequence
from typing import Unpack

from jax import Array

from grpo_jax.arrays import xp
from grpo_jax.autodiff import differentiable_loss
from grpo_jax.keywords import ArrayLike, BackendName, Options
from grpo_jax.semantics.arguments import operands
from grpo_jax.semantics.arguments.requests import parse_loss
from grpo_jax.semantics.result import GRPOLossResult


def grpo_loss(
    policy_logits: ArrayLike,
    ref_logits: ArrayLike | None = None,
    action_ids: ArrayLike | None = None,
    old_logps: ArrayLike | None = None,
    rewards: ArrayLike | None = None,
    completion_mask: ArrayLike | None = None,
    *,
    samples_per_prompt: int | None = None,
    group_boundaries: Sequence[int] | ArrayLike | None = None,
    advantages: ArrayLike | None = None,
    ref_logps: ArrayLike | None = None,
    token_weights: ArrayLike | None = None,
    cu_seqlens: Sequence[int] | ArrayLike | None = None,
    logits_offset: int | None = None,
    support_ids: ArrayLike | None = None,
    support_offsets: Sequence[int] | ArrayLike | None = None,
    score_ids: ArrayLike | None = None,
    extras: Mapping[str, ArrayLike | float] | None = None,
    backend: BackendName | None = None,
    check: bool | None = None,
    single_pass: bool = False,
    **options: Unpack[Options],
) -> GRPOLossResult[Array]:
    """The mean over active tokens of -w·A·f(ratio) + beta·KL - entropy_coef·H.

    Args:
        policy_logits: `[B, T, V]` in float16, bfloat16 or float32; the only input with a gradient.
        ref_logits: The reference policy, shaped like `policy_logits`. Or pass `ref_logps`, `[B, T]`.
        action_ids: `[B, T]`, required.
        old_logps: `[B, T]`. None is on-policy: the ratio is exactly 1 and keeps its gradient.
        rewards: `[B]`, grouped by `samples_per_prompt` or the offsets in `group_boundaries`.
            Or pass `advantages`, `[B]` or `[B, T]`. With neither, the advantages are 0, as for distillation.
        completion_mask: `[B, T]`, 0 or 1. Nothing at a masked position matters.
        token_weights: `[B]`, `[B, 1]` or `[B, T]`, on the policy term only.
        cu_seqlens: `[B + 1]` offsets for packed input: logits `[N, V]`, per-token arguments `[N]`, and
            per-sequence advantages or weights `[B]` or `[B, 1]`. A leading axis of 1 is allowed.
        logits_offset: Logits are `[B, L, V]`, and row `logits_offset + t` scores `action_ids[:, t]`.
        support_ids: `[B, T, K]`, the ids that the sampler could draw, in any order and with -1 as padding. The
            softmax covers only these and the action.
        support_offsets: `[B·T + 1]`. Makes `support_ids` flat: token i, in row-major order, owns the ids from
            `support_offsets[i]` up to `support_offsets[i + 1]`.
        score_ids: `[B, T, K]`, more ids to score for a `surrogate` function, which gets their log-probabilities as the
            keyword `score_logps` and may differentiate them. They may repeat, and -1 gives 0.
        extras: Constants for a `surrogate` function, by name: scalars, or shaped like `token_weights` or `score_ids`.
        backend: `"pallas"` or `"xla"`; by default the faster one that can run.
        check: Whether to read ids, masks and offsets to validate them; by default only on a CPU,
            untraced.
        single_pass: Compute the gradient during the forward pass, while each row is on chip.
        **options: The fields of `Objective`.

    >>> import jax, jax.numpy as jnp
    >>> ids, rewards = jnp.array([[0], [1]]), jnp.array([1.0, 0.0])
    >>> loss = lambda logits: grpo_loss(logits, None, ids, None, rewards, samples_per_prompt=2).loss
    >>> jax.grad(loss)(jnp.zeros((2, 1, 2)))[:, 0].round(4).tolist()
    [[-0.25, 0.25], [-0.25, 0.25]]
    """
    given = dict(options, action_ids=action_ids, old_logps=old_logps, rewards=rewards, completion_mask=completion_mask)
    given.update(samples_per_prompt=samples_per_prompt, group_boundaries=group_boundaries, advantages=advantages)
    given.update(ref_logps=ref_logps, token_weights=token_weights, score_ids=score_ids, extras=extras)
    given.update(cu_seqlens=cu_seqlens, logits_offset=logits_offset)
    given.update(support_ids=support_ids, support_offsets=support_offsets)
    given.update(backend=backend, check=check, single_pass=single_pass)
    logits = operands.from_logits(xp, "policy_logits", policy_logits)
    return differentiable_loss(parse_loss(xp, logits, given, ref_logits))
