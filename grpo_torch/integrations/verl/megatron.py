"""The Megatron engine's passes over the logits, which are split along the vocabulary."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from grpo_torch.integrations.verl.distillation import Teacher
from grpo_torch.integrations.verl.logits import Logits
from grpo_torch.integrations.verl.outputs import token_outputs
from grpo_torch.integrations.verl.processor import UNKNOWN_PROCESSOR, LossConfig, loss_config_of
from grpo_torch.integrations.verl.replacing import original, warn_left_to_verl

if TYPE_CHECKING:
    from tensordict import TensorDict

_GREEDY_TEMPERATURE = 1e-8  # what verl puts for one that is not positive, as padding's is
_METRICS = ("student_mass", "overlap_token_advantage")  # which have a gradient only in verl's FSDP engine


class _EngineConfig(Protocol):
    entropy_from_logits_with_chunking: bool


class Engine(Protocol):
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
    """`"log_probs"` and perhaps `"entropy"`, in float32, from one read of this rank's columns and one all-gather."""
    return Logits(logits, temperature, group=group).score(labels, with_entropy=with_entropy, overwrite=overwrite)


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


def _teacher(batch: "TensorDict", data_format: str, config: LossConfig) -> Teacher:
    """Padded, and split among the context-parallel ranks, by the functions that did so to the tokens."""
    from verl.models.mcore.util import preprocess_bshd_engine, preprocess_thd_engine
    from verl.utils.tensordict_utils import get_non_tensor_data

    def lay_out(name: str) -> Tensor:
        if data_format == "thd":
            return preprocess_thd_engine(batch[name])[0]
        length = get_non_tensor_data(batch, "forced_max_seqlen", None)
        return preprocess_bshd_engine(batch[name], forced_max_seqlen=length)[0]

    ids, logps = lay_out("teacher_ids").long(), lay_out("teacher_logprobs")
    return Teacher(ids, logps, config.log_prob_min_clamp, floors_masses=True)


def process_logits(
    self: Engine,
    logits: Tensor,
    label: Tensor,
    temperature: Tensor,
    *,
    calculate_sum_pi_squared: bool,
    calculate_entropy: bool,
    distillation_use_topk: bool,
    distillation_only: bool,
    logits_processor_func: object,
    batch: "TensorDict",
    data_format: str,
) -> dict[str, Tensor]:
    """The engine's logits processor, without its division of the logits, its copy of them, or its host sync."""
    distillation = loss_config_of(logits_processor_func, "megatron") if distillation_use_topk else None
    if distillation_use_topk and distillation is None:
        warn_left_to_verl([UNKNOWN_PROCESSOR])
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
    outputs = token_outputs(
        Logits(logits, temperature, group=_tp_group()),
        label,
        with_entropy=calculate_entropy,
        with_sum_pi_squared=calculate_sum_pi_squared,
        teacher=None if distillation is None else _teacher(batch, data_format, distillation),
    )
    if distillation_only:
        del outputs["log_probs"]
    if calculate_entropy and not self.engine_config.entropy_from_logits_with_chunking:
        outputs["entropy"] = outputs["entropy"].to(logits.dtype)
    return {name: value.detach() if name in _METRICS else value for name, value in outputs.items()}
