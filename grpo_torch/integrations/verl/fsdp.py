"""The FSDP engine's division by the temperature, log-probabilities and entropy, in one read of the logits."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from grpo_torch.integrations.verl.labels import Labels
from grpo_torch.integrations.verl.replacing import original, warn_left_to_verl
from grpo_torch.logps import token_logps, token_logps_and_entropy

if TYPE_CHECKING:
    from tensordict import TensorDict

_MIN_TEMPERATURE = 1e-8  # verl's floor
# Under these, verl reads the logits for something else as well.
_LEFT_TO_VERL = ("calculate_sum_pi_squared", "distillation_use_topk", "distillation_only")
_KNOWN_OUTPUT_ARGS = {"input_ids_rmpad_rolled", "pad_size", "temperature", "temperature_is_one", "temperature_rmpad"}
_KNOWN_BATCH_KEYS = {
    *_LEFT_TO_VERL,
    *("calculate_entropy", "input_ids", "pad_mode", "temperature", "use_fused_kernels", "use_remove_padding"),
    *("distillation_losses", "entropy", "log_probs", "student_mass", "sum_pi_squared", "teacher_mass"),  # its results
}


class _ModelOutput(Protocol):
    logits: Tensor


def _is_set(micro_batch: "TensorDict", name: str, default: bool = False) -> bool:
    from verl.utils.tensordict_utils import get_non_tensor_data

    return bool(get_non_tensor_data(micro_batch, name, default))


@functools.cache
def _quoted_words(function: Callable[..., object]) -> set[str]:
    return set(re.findall(r"""["'](\w+)["']""", inspect.getsource(function)))


def _needs_verl(output_args: Mapping[str, Tensor], micro_batch: "TensorDict") -> list[str]:
    """A batch carries all of the data set's columns, so of its keys only those that verl's method names can matter."""
    unknown = _quoted_words(original(prepare_model_outputs)).intersection(micro_batch.keys()) - _KNOWN_BATCH_KEYS
    unknown |= output_args.keys() - _KNOWN_OUTPUT_ARGS
    settings = [name for name in _LEFT_TO_VERL if _is_set(micro_batch, name)]
    return settings + [f"the input {name}" for name in sorted(unknown)]


def _temperature(output_args: Mapping[str, Tensor], micro_batch: "TensorDict", packed: bool) -> Tensor | float:
    if not isinstance(given := micro_batch["temperature"], Tensor):
        return max(float(given), _MIN_TEMPERATURE)
    # verl has padded and sliced the packed temperatures along with the tokens.
    return (output_args["temperature_rmpad"][None] if packed else output_args["temperature"]).clamp(_MIN_TEMPERATURE)


def _score(logits: Tensor, output_args: Mapping[str, Tensor], micro_batch: "TensorDict") -> SimpleNamespace:
    """The labels are packed. The logits are `[1, N, V]` likewise, or `[B, L, V]` with right padding."""
    from torch.distributed.tensor import DTensor

    logits = logits.full_tensor() if isinstance(logits, DTensor) else logits
    rolled, packed = output_args["input_ids_rmpad_rolled"], _is_set(micro_batch, "use_remove_padding", True)
    if packed:
        ids, mask = rolled[None], None
    else:
        lengths = micro_batch["input_ids"].offsets().diff()
        mask = torch.arange(logits.shape[1], device=logits.device) < lengths[:, None]
        ids = rolled.new_zeros(mask.shape).masked_scatter(mask, rolled)
    labels, temperature = Labels.within(logits.shape[-1], ids), _temperature(output_args, micro_batch, packed)
    # Nothing else reads these logits, so their gradient can take their place.
    if not _is_set(micro_batch, "calculate_entropy"):
        logps = token_logps(logits, labels.ids, mask, temperature=temperature, inplace_backward=True)
        return SimpleNamespace(log_probs=labels.zero_outside(logps))
    logps, entropy = token_logps_and_entropy(logits, labels.ids, mask, temperature=temperature, inplace_backward=True)
    return SimpleNamespace(log_probs=labels.zero_outside(logps), entropy=entropy)


def prepare_model_outputs(
    self: object,
    output: _ModelOutput | SimpleNamespace,
    output_args: Mapping[str, Tensor],
    micro_batch: "TensorDict",
    logits_processor_func: object,
) -> dict[str, Tensor]:
    """Takes the place of the engine's method of this name."""
    from verl.utils.tensordict_utils import assign_non_tensor_data

    if not _is_set(micro_batch, "use_fused_kernels"):  # with which the model's head has scored the tokens already
        if reasons := _needs_verl(output_args, micro_batch):
            warn_left_to_verl(reasons)
        else:
            output = _score(output.logits, output_args, micro_batch)
            # verl's branch for models that score tokens themselves does the gathering and unpadding.
            micro_batch = micro_batch.copy()
            assign_non_tensor_data(micro_batch, "use_fused_kernels", True)
    return original(prepare_model_outputs)(self, output, output_args, micro_batch, logits_processor_func)


def logprobs_from_logits(logits: Tensor, labels: Tensor, inplace_backward: bool = True) -> Tensor:
    """For a newer verl, whose own method calls this on logits that it has prepared."""
    safe = Labels.within(logits.shape[-1], labels)
    return safe.zero_outside(token_logps(logits, safe.ids, inplace_backward=inplace_backward))
