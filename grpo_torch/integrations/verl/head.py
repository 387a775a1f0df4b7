"""verl's two fused heads on our linear head: its "triton" backend, which Megatron shares, and its "torch" backend."""

from typing import Protocol

import torch
from torch import Tensor

from grpo_torch.arrays import is_distributed
from grpo_torch.distributed.ranks import ProcessGroup
from grpo_torch.integrations.verl.labels import Labels
from grpo_torch.integrations.verl.replacing import original, warn_left_to_verl
from grpo_torch.linear import linear_token_logps_and_entropy

_REDUCTIONS = ("none", "sum", "mean")


class _FusedLinear(Protocol):
    impl_backend: str


def _score(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float,
    logits_dtype: torch.dtype | None,
    group: ProcessGroup = None,
) -> tuple[Tensor, Tensor]:
    """Flat, because Megatron pairs `[T, 1, H]` hidden states with `[1, T]` labels."""
    if labels.numel() != hidden.shape[:-1].numel():
        raise ValueError(
            f"labels must hold one id for each row of hidden, got shapes {list(labels.shape)} and "
            f"{list(hidden.shape)}. Shift the labels without shortening them."
        )
    shards = 1 if group is None or is_distributed(weight) else group.size()
    flat = Labels.within(shards * len(weight), labels.flatten())
    logps, entropy = linear_token_logps_and_entropy(
        hidden.reshape(labels.numel(), hidden.shape[-1]),
        weight,
        flat.ids,
        temperature=temperature,
        logits_dtype=logits_dtype,
        tp_group=group,
        reduce_hidden_grad=False,
        preflight=False,
    )
    return flat.zero_outside(logps), entropy


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    reduction: str = "none",
    dist_process_group: ProcessGroup = None,
) -> tuple[Tensor, Tensor]:
    """The labels' log-probabilities under softmax(hidden @ weight.T / temperature), and each token's entropy.

    Both are flat, float32 and differentiable. The matmuls run in `hidden`'s dtype even under autocast, and the logits
    keep their float32 accumulators.

    Args:
        hidden: `[..., H]`.
        weight: `[V, H]`, or with a group, this rank's rows. Plain shards must be equal.
        labels: A global id for each row of `hidden`. One outside the vocabulary scores 0, without a gradient.
        reduction: "none", or the "sum" or "mean" of all tokens' log-probabilities. The entropy is never reduced.
        dist_process_group: The ranks that split the vocabulary. Each gets only its own part of `hidden`'s gradient,
            because Megatron's sequence-parallel gather sums them. None is this rank alone, not the default group.
    """
    if not isinstance(reduction, str) or reduction.lower() not in _REDUCTIONS:
        raise ValueError(f"reduction must be one of {_REDUCTIONS}, got {reduction!r}.")
    if dist_process_group is not None and not isinstance(dist_process_group, torch.distributed.ProcessGroup):
        raise TypeError(f"dist_process_group must be None or a group that holds this rank, got {dist_process_group!r}.")
    with torch.autocast(hidden.device.type, enabled=False):
        logps, entropy = _score(hidden, weight, labels, temperature, torch.float32, dist_process_group)
    if reduction.lower() == "none":
        return logps, entropy
    return logps.sum() if reduction.lower() == "sum" else logps.mean(), entropy


def fused_linear_for_ppo(
    self: _FusedLinear, hidden_states: Tensor, vocab_weights: Tensor, input_ids: Tensor, temperature: float = 1.0
) -> tuple[Tensor, Tensor]:
    """`FusedLinearForPPO.forward`, which follows autocast, rounds the logits, and keeps the tokens' shape."""
    if (backend := getattr(self, "impl_backend", None)) != "torch":
        warn_left_to_verl([f"impl_backend={backend!r}"])
        return original(fused_linear_for_ppo)(self, hidden_states, vocab_weights, input_ids, temperature)
    logps, entropy = _score(hidden_states, vocab_weights, input_ids.long(), temperature, None)
    tokens = hidden_states.shape[:-1]
    return logps.view(tokens), entropy.view(tokens).to(hidden_states.dtype)
