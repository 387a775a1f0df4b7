"""Plain PyTorch, Liger, TRL and verl, each called the way its own trainer calls it."""

import contextlib
import os
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from contenders.common import plain
from harness.framework import Arrays, Contender, Unavailable
from workloads.cases import Call
from workloads.problems import BETA, CLIP_EPS

TRL_CHUNK_COLUMNS = 32768  # what TRL's trainers pass


def _import(name: str) -> ModuleType:
    package = name.partition(".")[0]
    if find_spec(package) is None:
        raise Unavailable(f"{package} is not installed")
    return import_module(name)


def _logps(logits: Tensor, ids: Tensor) -> Tensor:
    return logits.float().log_softmax(-1).gather(-1, ids[..., None])[..., 0]


def _eager(call: Call) -> Contender:
    return plain(torch, call, _logps)


def _compiled(call: Call) -> Contender:
    # Every shape is compiled apart, and past this limit the rest would silently run eagerly.
    import_module("torch._dynamo").config.recompile_limit = 256
    return torch.compile(_eager(call), dynamic=False, fullgraph=True)


def _liger(call: Call) -> Contender:
    liger = _import("liger_kernel.transformers.grpo_loss")

    def loss(inputs: Arrays, a: dict[str, Tensor]) -> Arrays:
        ref_logps = a.get("ref_logps")
        if ref_logps is None:
            ref_logps = liger.fused_selective_log_softmax(a["ref_logits"], a["ids"], 1.0, a["mask"])
        value, _ = liger.triton_grpo_loss(
            inputs[0],
            a["old_logps"],
            ref_logps,
            a["ids"],
            a["advantages"],
            a["mask"],
            temperature=1.0,
            beta=BETA,
            eps_low=CLIP_EPS,
            eps_high=CLIP_EPS,
            inplace=call.inplace,
            loss_type="bnpo",
            reduce=True,
        )
        return (value,)

    return loss


def _trl(call: Call) -> Contender:
    kernel = _import("trl.kernels").selective_log_softmax_and_entropy
    return plain(torch, call, lambda logits, ids: kernel(logits, ids)[0])


def _liger_head(call: Call) -> Contender:
    head = _import("liger_kernel.chunked_loss").LigerFusedLinearGRPOLoss(
        beta=BETA, epsilon_low=CLIP_EPS, epsilon_high=CLIP_EPS, loss_type="bnpo"
    )

    def loss(inputs: Arrays, a: dict[str, Tensor]) -> Arrays:
        logps = {"ref_per_token_logps": a["ref_logps"], "old_per_token_logps": a["old_logps"]}
        return (head(*inputs, a["ids"], a["mask"], a["advantages"], **logps)[0],)

    return loss


def trl_kernels(module: str = "chunked_logprob") -> ModuleType:
    if find_spec("datasets") is None:
        # Each imports the trainers' utilities, and with them `datasets`, for one context manager
        # that does nothing without DeepSpeed.
        utilities = ModuleType("trl.trainer.utils")
        vars(utilities)["maybe_gather_lm_head_ctx"] = lambda *_: contextlib.nullcontext()
        sys.modules.setdefault(utilities.__name__, utilities)
    return _import(f"trl.kernels.{module}")


def _trl_head(call: Call) -> Contender:
    function = trl_kernels().ChunkedLogProbFunction

    def logps(hidden: Tensor, weight: Tensor, ids: Tensor, support_ids: Tensor | None = None) -> Tensor:
        rows, support = hidden.flatten(0, 1), () if support_ids is None else (support_ids.flatten(0, 1),)
        outputs = function.apply(rows, weight, None, ids.flatten(), 1.0, TRL_CHUNK_COLUMNS, None, 1.0, (), *support)
        return outputs[0].view(ids.shape)

    return plain(torch, call, logps)


def verl_kernel() -> Callable[..., tuple[Tensor, Tensor]]:
    """verl's `linear_cross_entropy`, also where its trainers cannot be imported."""
    if "verl" not in sys.modules:
        if (found := find_spec("verl")) is None:
            raise Unavailable("verl is not installed")
        # These two packages import Ray and the trainers when they start, and the kernel needs neither.
        for name in ("verl", "verl.utils"):
            sys.modules[name] = package = ModuleType(name)
            package.__path__ = [str(Path(str(found.origin)).parents[1].joinpath(*name.split(".")))]
    return import_module("verl.utils.kernel.linear_cross_entropy").LinearCrossEntropy.apply


def _verl_head(call: Call) -> Contender:
    function = verl_kernel()

    def logps(hidden: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
        return function(hidden.flatten(0, 1), weight, ids.flatten(), 1.0, "none")[0].view(ids.shape)

    return plain(torch, call, logps)


_PEERS = {
    "eager": _eager,
    "compiled": _compiled,
    "liger": _liger,
    "trl": _trl,
    "liger_head": _liger_head,
    "trl_head": _trl_head,
    "verl_head": _verl_head,
}


def peer(call: Call, on_gpu: bool) -> Contender:
    if call.method != "eager" and not on_gpu and os.environ.get("TRITON_INTERPRET") != "1":
        raise Unavailable("needs a GPU")
    return _PEERS[call.method](call)
