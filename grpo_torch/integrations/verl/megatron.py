"""The Megatron engine's log-probabilities and entropy, from logits that are split along the vocabulary."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from grpo_torch.distributed.functions import distributed_token_logps, distributed_token_logps_and_entropy
from grpo_torch.integrations.verl.labels import Labels
from grpo_torch.integrations.verl.replacing import original

_GREEDY_TEMPERATURE = 1e-8  # what verl puts for one that is not positive, as padding's is


class _EngineConfig(Protocol):
    entropy_from_logits_with_chunking: bool


class _Engine(Protocol):
    engine_config: _EngineConfig


def _tp_group() -> ProcessGroup:
    from megatron.core import parallel_state

    return parallel_state.get_tensor_model_parallel_group()


def score_shard(
    logits: Tensor,
    labels: Tensor,
    group: ProcessGroup,
    *,
    with_entropy: bool,
    temperature: Tensor | float = 1.0,
    overwrite: bool = False,
) -> dict[str, Tensor]:
    """`"log_probs"` and perhaps `"entropy"`, in float32, from one read of this rank's columns and one all-gather.

    Megatron's shards are equal, so there is no preflight, and a tile for each rank fits any width. As in verl, the
    columns that pad the vocabulary are part of the softmax.
    """
    safe = Labels.within(group.size() * logits.shape[-1], labels)
    score = distributed_token_logps_and_entropy if with_entropy else distributed_token_logps
    scores = score(
        logits,
        safe.ids,
        temperature=temperature,
        tp_group=group,
        num_vocab_tiles=group.size(),
        preflight=False,
        inplace_backward=overwrite,
    )
    if isinstance(scores, Tensor):
        return {"log_probs": safe.zero_outside(scores)}
    return {"entropy": scores[1], "log_probs": safe.zero_outside(scores[0])}


def _entropy(logits: Tensor) -> Tensor:
    any_labels = logits.new_zeros(logits.shape[:-1], dtype=torch.long)
    return score_shard(logits, any_labels, _tp_group(), with_entropy=True)["entropy"]


def vocab_parallel_log_probs_from_logits(logits: Tensor, labels: Tensor) -> Tensor:
    return score_shard(logits, labels, _tp_group(), with_entropy=False)["log_probs"]


def vocab_parallel_entropy(vocab_parallel_logits: Tensor) -> Tensor:
    """In the logits' dtype, as verl's is."""
    return _entropy(vocab_parallel_logits).to(vocab_parallel_logits.dtype)


def vocab_parallel_entropy_with_chunking(vocab_parallel_logits: Tensor, chunk_size: int = 2048) -> Tensor:
    """In float32, as verl's is. `chunk_size` bounds verl's copies of the logits, and we make none."""
    return _entropy(vocab_parallel_logits)


FUNCTIONS: tuple[Callable[..., Tensor], ...] = (
    vocab_parallel_log_probs_from_logits,
    vocab_parallel_entropy,
    vocab_parallel_entropy_with_chunking,
)


def process_logits(
    self: _Engine,
    logits: Tensor,
    label: Tensor,
    temperature: Tensor,
    *,
    calculate_sum_pi_squared: bool,
    calculate_entropy: bool,
    distillation_use_topk: bool,
    distillation_only: bool,
    logits_processor_func: object,
    batch: object,
    data_format: str,
) -> dict[str, Tensor]:
    """The engine's logits processor, without its division of the logits, its copy of them, or its host sync."""
    if calculate_sum_pi_squared or distillation_use_topk or distillation_only:
        # These read the divided logits. verl's method divides them, and then scores with the functions above.
        return original(process_logits)(
            self,
            logits,
            label,
            temperature,
            calculate_sum_pi_squared=calculate_sum_pi_squared,
            calculate_entropy=calculate_entropy,
            distillation_use_topk=distillation_use_topk,
            distillation_only=distillation_only,
            logits_processor_func=logits_processor_func,
            batch=batch,
            data_format=data_format,
        )
    temperature = temperature.masked_fill(temperature <= 0, _GREEDY_TEMPERATURE)
    # verl's method writes over these logits too, so nothing else can be reading them.
    scores = score_shard(
        logits, label, _tp_group(), with_entropy=calculate_entropy, temperature=temperature, overwrite=True
    )
    if calculate_entropy and not self.engine_config.entropy_from_logits_with_chunking:
        scores["entropy"] = scores["entropy"].to(logits.dtype)
    return scores
