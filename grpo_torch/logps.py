"""Per-token quantities from logits."""

from typing import Unpack

import torch
from torch import Tensor

from grpo_jax.semantics.arguments import ScoringKeywords, logits_source, parse_ratio_kl, parse_scoring
from grpo_jax.semantics.portable import Kernels
from grpo_torch import arrays
from grpo_torch.autograd import RatioKL, differentiable_logps, may_overwrite
from grpo_torch.engine import engine_for


def _score(
    logits: Tensor, ids: Tensor, mask: Tensor | None, inplace: bool, keywords: ScoringKeywords, entropy: bool
) -> tuple[Tensor, Tensor]:
    scoring = parse_scoring(arrays, logits_source(arrays, "logits", logits), ids, mask, keywords, entropy)
    inputs = (scoring.scores,)
    engine = engine_for(keywords.get("backend"), "logits", inputs, may_overwrite("logits", logits, inplace))
    return differentiable_logps(engine, inputs, scoring)


def token_logps(
    logits: Tensor,
    action_ids: Tensor,
    mask: Tensor | None = None,
    *,
    inplace_backward: bool = False,
    **keywords: Unpack[ScoringKeywords],
) -> Tensor:
    """log softmax(logits)[action_ids] in float32, differentiable, and 0 where masked.

    Logits are `[B, T, V]` or `[N, V]`. The values have the bits that `grpo_loss` computes, in any batch.

    >>> token_logps(torch.zeros(2, 4), torch.tensor([3, 0]), torch.tensor([1, 0])).exp().tolist()
    [0.25, 1.0]
    """
    return _score(logits, action_ids, mask, inplace_backward, keywords, False)[0]


def token_logps_and_entropy(
    logits: Tensor,
    action_ids: Tensor,
    mask: Tensor | None = None,
    *,
    inplace_backward: bool = False,
    **keywords: Unpack[ScoringKeywords],
) -> tuple[Tensor, Tensor]:
    """`token_logps` and each row's entropy, both differentiable, from one read of the logits."""
    return _score(logits, action_ids, mask, inplace_backward, keywords, True)


def ratio_kl(
    policy_logits: Tensor,
    ref_logits: Tensor | None,
    action_ids: Tensor,
    mask: Tensor | None = None,
    old_logps: Tensor | None = None,
    *,
    inplace_backward: bool = False,
    **keywords: Unpack[ScoringKeywords],
) -> tuple[Tensor, Tensor]:
    """exp(logp - old) and the k3 estimate of the KL for each token, differentiable; 1 and 0 where masked."""
    scoring, reference, batch = parse_ratio_kl(arrays, policy_logits, ref_logits, action_ids, mask, old_logps, keywords)
    inputs, overwrite = (scoring.scores,), may_overwrite("policy_logits", policy_logits, inplace_backward)
    engine = engine_for(keywords.get("backend"), "logits", inputs, overwrite)
    logps = differentiable_logps(engine, inputs, scoring._replace(token_shape=tuple(scoring.actions.shape)))[0]
    frozen = logps.detach()
    ref_logps = (
        frozen if reference is None else engine.stats((reference,), batch.actions, batch.mask, scoring.softmax)[0]
    )
    kernels = Kernels(arrays) if torch.compiler.is_compiling() else engine.kernels
    ratio, kl = RatioKL.apply(kernels.ratio_kl(frozen, batch._replace(ref_logps=ref_logps)), logps)
    return ratio.reshape(scoring.token_shape), kl.reshape(scoring.token_shape)
