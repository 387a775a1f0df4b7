"""verl's own FSDP engine beside ours, without Ray or flash-attn, and perhaps without a GPU."""

import functools
import sys
from collections.abc import Iterable
from unittest import mock

import torch
import transformers
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from verl.workers.engine.fsdp import transformer_impl

from grpo_torch.integrations import verl as adapter
from grpo_torch.integrations.verl.fsdp import logprobs_from_logits

PACKED_ATTENTION = "packed_rows"  # transformers would look for a package if the name had "flash" in it


class Stock(transformer_impl.FSDPEngineWithLMHead):
    prepare_model_outputs = adapter.verl_prepare_model_outputs


def use_the_cpu() -> None:
    """verl knows only accelerators, and FSDP1 expects one where it copies rank 0's weights."""
    mock.patch("torch.distributed.fsdp._init_utils._check_module_states_for_sync_module_states").start()
    mock.patch.object(Tensor, "pin_memory", lambda self, *_, **__: self).start()
    stand_ins = {"get_device_name": lambda: "cpu", "get_device_id": lambda: "cpu", "device_name": "cpu"}
    stand_ins["log_gpu_memory_usage"] = lambda *_, **__: None
    for name, module in list(sys.modules.items()):
        if name.startswith("verl.") and name not in ("verl.workers.engine.base", "verl.utils.device"):
            vars(module).update({key: x for key, x in stand_ins.items() if key in vars(module)})


@functools.lru_cache(1)
def _sequences(position_ids: Tensor) -> tuple[Tensor, int]:
    """Their offsets and greatest length, once for all layers."""
    offsets = torch.nn.functional.pad(position_ids[0], (0, 1)).eq(0).nonzero().flatten().int()
    return offsets, int(position_ids.max()) + 1


def _packed_attention(
    _: object, *heads: Tensor, position_ids: Tensor, scaling: float, **__: object
) -> tuple[Tensor, None]:
    query, key, value = (x.squeeze(0).transpose(0, 1).to(heads[2].dtype) for x in heads[:3])
    offsets, longest = _sequences(position_ids)
    output = varlen_attn(query, key, value, offsets, offsets, longest, longest, scale=scaling, window_size=(-1, 0))
    return output.unsqueeze(0), None


def stand_in_for_flash_attn() -> None:
    """PyTorch has the same attention. Without that package's scorer, verl would score one token at a time."""
    transformers.AttentionInterface.register(PACKED_ATTENTION, _packed_attention)
    transformer_impl.logprobs_from_logits = logprobs_from_logits


def jagged(rows: Iterable[ArrayLike]) -> Tensor:
    return torch.nested.as_nested_tensor([torch.as_tensor(row) for row in rows], layout=torch.jagged)
