"""Two functions that verl 0.10 gave more parameters. A call that needs what is new stays verl's."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from grpo_torch.distributed.ranks import ProcessGroup
from grpo_torch.integrations.verl import head, megatron
from grpo_torch.integrations.verl.processor import only_verl_knows
from grpo_torch.integrations.verl.replacing import original, warn_left_to_verl

if TYPE_CHECKING:
    from tensordict import TensorDict


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float | None = 1.0,
    reduction: str | None = "none",
    dist_process_group: ProcessGroup = None,
    *,
    impl_backend: str = "triton",
) -> tuple[Tensor, Tensor]:
    """The results are no longer flat."""
    tokens, settings = hidden.shape[:-1], (1.0 if temperature is None else temperature, reduction or "none")
    if impl_backend == "triton" and labels.numel() == tokens.numel():
        logps, entropy = head.linear_cross_entropy(hidden, weight, labels, *settings, dist_process_group)
        return logps.view(labels.shape) if logps.ndim else logps, entropy.view(tokens)
    warn_left_to_verl(["several labels for a token" if impl_backend == "triton" else f"impl_backend={impl_backend!r}"])
    return original(linear_cross_entropy)(
        hidden, weight, labels, *settings, dist_process_group, impl_backend=impl_backend
    )


def process_logits(
    self: megatron.Engine,
    logits: Tensor,
    label: Tensor,
    temperature: Tensor,
    *,
    calculate_sum_pi_squared: bool,
    calculate_entropy: bool,
    distillation_use_topk: bool,
    distillation_only: bool,
    score_centering: bool,
    logits_processor_func: object,
    batch: "TensorDict",
    data_format: str,
    pad_to_length_bucket: int | None = None,
    cp_layout: str = "zigzag",
    local_cp_size: int | None = None,
) -> dict[str, Tensor]:
    """The last three say how a teacher's ids are packed, which we leave to verl."""
    usual: dict[str, Any] = {
        "calculate_sum_pi_squared": calculate_sum_pi_squared,
        "calculate_entropy": calculate_entropy,
        "distillation_use_topk": distillation_use_topk,
        "distillation_only": distillation_only,
        "logits_processor_func": logits_processor_func,
        "batch": batch,
        "data_format": data_format,
    }
    reasons = only_verl_knows(self.engine_config, score_centering) + ["distillation_use_topk"] * distillation_use_topk
    if not reasons:
        return megatron.process_logits(self, logits, label, temperature, **usual)
    warn_left_to_verl(reasons)
    packing = {"pad_to_length_bucket": pad_to_length_bucket, "cp_layout": cp_layout, "local_cp_size": local_cp_size}
    keywords = {**usual, **packing, "score_centering": score_centering}
    return original(process_logits)(self, logits, label, temperature, **keywords)
