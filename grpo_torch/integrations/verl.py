"""verl's FSDP engine on this library's kernels. Importing this module installs them.

    actor_rollout_ref.model.external_lib=grpo_torch.integrations.verl

One read of the logits, with the temperature applied in the kernel, replaces the engine's division by the
temperature, its `logprobs_from_logits` and its entropy pass. The objective stays verl's.
"""

import warnings
from types import SimpleNamespace
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from grpo_jax.integrations.versions import require_trainer
from grpo_torch import token_logps, token_logps_and_entropy

require_trainer("verl")

from verl.utils.tensordict_utils import assign_non_tensor_data, get_non_tensor_data  # noqa: E402
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead  # noqa: E402

# Under these, verl has no logits or reads them for something else as well.
_LEFT_TO_VERL = (
    "use_fused_kernels",
    "calculate_sum_pi_squared",
    "distillation_use_topk",
    "distillation_only",
)
_MIN_TEMPERATURE = 1e-8  # verl's floor

verl_prepare_model_outputs = FSDPEngineWithLMHead.prepare_model_outputs


def _needs_verl(micro_batch: Any) -> list[str]:
    settings = [name for name in _LEFT_TO_VERL if get_non_tensor_data(micro_batch, name, False)]
    if isinstance(micro_batch["temperature"], torch.Tensor):
        settings.append("a temperature for each sample")
    return settings


def _score(logits: torch.Tensor, labels: torch.Tensor, micro_batch: Any) -> SimpleNamespace:
    """`labels` is packed. The logits are `[1, N, V]` likewise, or `[B, L, V]` with right padding."""
    logits = logits.full_tensor() if isinstance(logits, DTensor) else logits
    if get_non_tensor_data(micro_batch, "use_remove_padding", True):
        ids, mask = labels[None], None
    else:
        lengths = micro_batch["input_ids"].offsets().diff()
        mask = torch.arange(logits.shape[1], device=logits.device) < lengths[:, None]
        ids = labels.new_zeros(mask.shape).masked_scatter(mask, labels)
    temperature = max(float(micro_batch["temperature"]), _MIN_TEMPERATURE)
    # Nothing else reads these logits, so their gradient can take their place.
    options: dict[str, Any] = {"temperature": temperature, "inplace_backward": True}
    if not get_non_tensor_data(micro_batch, "calculate_entropy", False):
        return SimpleNamespace(log_probs=token_logps(logits, ids, mask, **options))
    logps, entropy = token_logps_and_entropy(logits, ids, mask, **options)
    return SimpleNamespace(log_probs=logps, entropy=entropy)


def prepare_model_outputs(
    self: Any, output: Any, output_args: dict[str, Any], micro_batch: Any, logits_processor_func: Any
) -> dict[str, torch.Tensor]:
    """Takes the place of the engine's method of this name."""
    if settings := _needs_verl(micro_batch):
        warnings.warn(f"With {', '.join(settings)}, verl's own code scores tokens, not grpo_torch.", stacklevel=1)
    else:
        output = _score(output.logits, output_args["input_ids_rmpad_rolled"], micro_batch)
        # verl's branch for models that score tokens themselves does the gathering and unpadding.
        micro_batch = micro_batch.copy()
        assign_non_tensor_data(micro_batch, "use_fused_kernels", True)
    return verl_prepare_model_outputs(self, output, output_args, micro_batch, logits_processor_func)


FSDPEngineWithLMHead.prepare_model_outputs = prepare_model_outputs
