"""The FSDP engine's passes over the logits, and their division by the temperature."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol, cast

import torch
from torch import Tensor

from grpo_torch.integrations.verl.distillation import Teacher, check_teacher_ids
from grpo_torch.integrations.verl.logits import MIN_TEMPERATURE, Logits
from grpo_torch.integrations.verl.outputs import token_outputs
from grpo_torch.integrations.verl.processor import UNKNOWN_PROCESSOR, LossConfig, loss_config_of, only_verl_knows
from grpo_torch.integrations.verl.replacing import original, warn_left_to_verl

if TYPE_CHECKING:
    from tensordict import TensorDict

_KNOWN_OUTPUT_ARGS = {"input_ids_rmpad_rolled", "pad_size", "temperature", "temperature_is_one", "temperature_rmpad"}


class _Engine(Protocol):
    engine_config: object

    def _gather_and_unpad_packed(self, tensor: Tensor, pad_size: Tensor | int) -> Tensor: ...


class _ModelOutput(Protocol):
    logits: Tensor


def _is_set(micro_batch: "TensorDict", name: str, default: bool = False) -> bool:
    from verl.utils.tensordict_utils import get_non_tensor_data

    return bool(get_non_tensor_data(micro_batch, name, default))


def _temperature(output_args: Mapping[str, Tensor], micro_batch: "TensorDict", packed: bool) -> Tensor | float:
    if not isinstance(given := micro_batch["temperature"], Tensor):
        return max(float(given), MIN_TEMPERATURE)
    # verl has padded and sliced the packed temperatures along with the tokens.
    return (output_args["temperature_rmpad"][None] if packed else output_args["temperature"]).clamp(MIN_TEMPERATURE)


def _lay_out(values: Tensor, mask: Tensor | None) -> Tensor:
    """From one row for each of these tokens to `[1, N, ...]`, or with a mask, to `[B, L, ...]`."""
    if mask is None:
        return values[None]
    padded = values.new_zeros(*mask.shape, *values.shape[1:])
    return padded.masked_scatter_(mask if values.ndim == 1 else mask[..., None], values)


def _teacher(micro_batch: "TensorDict", logits: Logits, config: LossConfig) -> Teacher:
    from verl.utils import ulysses

    ids, logps = (cast(Tensor, micro_batch[name]).values() for name in ("teacher_ids", "teacher_logprobs"))
    ids = ids.long()
    check_teacher_ids(ids, logits.vocab_size)  # before slicing, so that all of Ulysses's ranks raise
    if ulysses.get_ulysses_sequence_parallel_world_size() > 1:
        ids, logps = (ulysses.slice_input_tensor(x, dim=0) for x in (ids, logps))
    ids, logps = (_lay_out(x, logits.mask) for x in (ids, logps))
    return Teacher(ids, logps, config.log_prob_min_clamp, floors_masses=False)


def _score(
    engine: _Engine,
    values: Tensor,
    output_args: Mapping[str, Tensor],
    micro_batch: "TensorDict",
    distillation: LossConfig | None,
) -> dict[str, Tensor]:
    """The labels are packed. The logits are `[1, N, V]` likewise, or `[B, L, V]` with right padding."""
    from torch.distributed.tensor import DTensor

    values = values.full_tensor() if isinstance(values, DTensor) else values
    offsets: Tensor = micro_batch["input_ids"].offsets()  # type: ignore[union-attr]  # it is jagged
    packed = _is_set(micro_batch, "use_remove_padding", True)
    mask = None if packed else torch.arange(values.shape[1], device=values.device) < offsets.diff()[:, None]
    logits = Logits(values, _temperature(output_args, micro_batch, packed), mask)
    outputs = token_outputs(
        logits,
        _lay_out(output_args["input_ids_rmpad_rolled"], mask),
        with_entropy=_is_set(micro_batch, "calculate_entropy"),
        with_sum_pi_squared=_is_set(micro_batch, "calculate_sum_pi_squared"),
        teacher=None if distillation is None else _teacher(micro_batch, logits, distillation),
    )
    if _is_set(micro_batch, "distillation_only"):
        del outputs["log_probs"]

    def by_sequence(scores: Tensor) -> Tensor:
        flat = engine._gather_and_unpad_packed(scores[0], output_args["pad_size"]) if packed else scores[mask]
        return torch.nested.nested_tensor_from_jagged(flat, offsets)

    return {name: by_sequence(scores) for name, scores in outputs.items()}


def prepare_model_outputs(
    self: _Engine,
    output: _ModelOutput,
    output_args: Mapping[str, Tensor],
    micro_batch: "TensorDict",
    logits_processor_func: object,
) -> dict[str, Tensor]:
    """Takes the place of the engine's method of this name."""
    if not _is_set(micro_batch, "use_fused_kernels"):  # with which the model's head has scored the tokens already
        reasons = [f"the input {name}" for name in sorted(output_args.keys() - _KNOWN_OUTPUT_ARGS)]
        reasons += only_verl_knows(self.engine_config, _is_set(micro_batch, "score_centering"))
        distillation = None
        if _is_set(micro_batch, "distillation_use_topk"):
            distillation = loss_config_of(logits_processor_func, "fsdp")
            if distillation is None:
                reasons.append(UNKNOWN_PROCESSOR)
        if not reasons:
            return _score(self, output.logits, output_args, micro_batch, distillation)
        warn_left_to_verl(reasons)
    return original(prepare_model_outputs)(self, output, output_args, micro_batch, logits_processor_func)


def logprobs_from_logits(
    logits: Tensor,
    labels: Tensor,
    inplace_backward: bool = True,
    batch_invariant: bool = False,
    temperature: Tensor | None = None,
) -> Tensor:
    """For a newer verl, whose method has already divided the logits by the temperature unless `batch_invariant`."""
    if batch_invariant:
        warn_left_to_verl(["batch_invariant"])
        return original(logprobs_from_logits)(logits, labels, inplace_backward, batch_invariant, temperature)
    return Logits(logits).score(labels, overwrite=inplace_backward)["log_probs"]
