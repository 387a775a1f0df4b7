"""The GRPO loss from logits."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import torch
from torch import Tensor

from grpo_jax.semantics.arguments import Request, logits_source, parse_loss
from grpo_jax.semantics.options import Options
from grpo_jax.semantics.records import Batch, Coefficients
from grpo_jax.semantics.result import GRPOLossResult
from grpo_torch import arrays
from grpo_torch.autograd import differentiable_loss, may_overwrite
from grpo_torch.engine import engine_for
from grpo_torch.replay import replayed

_MASKS = (torch.int64, torch.int32, torch.uint8, torch.float32, torch.bfloat16, torch.float16)


def _parse(arguments: Mapping[str, Any]) -> Request:
    given = dict(arguments)
    logits, ref_logits = given.pop("policy_logits"), given.pop("ref_logits")
    del given["inplace_backward"]
    return parse_loss(arrays, logits_source(arrays, "policy_logits", logits), given, ref_logits)


def _assemble(parts: Mapping[str, Any]) -> Request:
    batch = Batch(parts["action_ids"], *[parts[name] for name in Batch._fields[1:]])
    coefficients = Coefficients(*[parts[name] for name in Coefficients._fields])
    scores, shapes = (parts["policy_logits"], parts["ref_logits"]), (parts["token_shape"], parts["advantages_shape"])
    return Request(*scores, batch, coefficients, parts["plan"], *shapes)


def _evaluate(parts: Mapping[str, Any]) -> GRPOLossResult[Tensor]:
    request, overwrite = _assemble(parts), parts["overwrite"]
    inputs = (request.scores,)
    engine = engine_for(parts["backend"], "logits", inputs, overwrite)
    # Settling an early gradient writes to it, which a compiled backward may not.
    single_pass = request.plan.single_pass and not overwrite and not torch.compiler.is_compiling()
    single_pass = single_pass and engine.kernels.gains_from_single_pass(request.scores, request.plan.softmax)
    return differentiable_loss(engine, inputs, request, single_pass, inplace_backward=overwrite)


def _check_and_evaluate(arguments: Mapping[str, Any]) -> GRPOLossResult[Tensor]:
    """Checks that convert or pack a tensor cannot be replayed, but the evaluation after them still can."""
    request = _parse(arguments)
    parts = {
        "policy_logits": request.scores,
        "ref_logits": request.ref_logits,
        "action_ids": request.batch.actions,
        **dict(zip(Batch._fields[1:], request.batch[1:], strict=True)),
        **request.coefficients._asdict(),
        "plan": request.plan,
        "token_shape": request.token_shape,
        "advantages_shape": request.advantages_shape,
        "backend": arguments["backend"],
        "overwrite": may_overwrite("policy_logits", arguments["policy_logits"], arguments["inplace_backward"]),
    }
    return replayed(_evaluate, _assemble, parts)


def grpo_loss(
    policy_logits: Tensor,
    ref_logits: Tensor | None = None,
    action_ids: Tensor | None = None,
    old_logps: Tensor | None = None,
    rewards: Tensor | None = None,
    completion_mask: Tensor | None = None,
    *,
    samples_per_prompt: int | None = None,
    group_boundaries: Sequence[int] | Tensor | None = None,
    advantages: Tensor | None = None,
    ref_logps: Tensor | None = None,
    token_weights: Tensor | None = None,
    cu_seqlens: Sequence[int] | Tensor | None = None,
    logits_offset: int | None = None,
    backend: str | None = None,
    check: bool | None = None,
    single_pass: bool = False,
    inplace_backward: bool = False,
    **options: Unpack[Options],
) -> GRPOLossResult[Tensor]:
    """The mean over active tokens of -w·A·f(ratio) + beta·KL - entropy_coef·H, without a host sync.

    Args:
        policy_logits: `[B, T, V]` in float16, bfloat16 or float32; the only input with a gradient.
        ref_logits: The reference policy, shaped like `policy_logits`. Or pass `ref_logps`, `[B, T]`.
        action_ids: `[B, T]`, required.
        old_logps: `[B, T]`. None is on-policy: the ratio is exactly 1 and keeps its gradient.
        rewards: `[B]`, grouped by `samples_per_prompt` or the offsets in `group_boundaries`.
            Or pass `advantages`, `[B]` or `[B, T]`.
        completion_mask: `[B, T]`, 0 or 1. Nothing at a masked position matters.
        token_weights: `[B]`, `[B, 1]` or `[B, T]`, on the policy term only.
        cu_seqlens: `[B + 1]` offsets for packed input: logits `[N, V]`, per-token arguments `[N]`, and
            per-sequence advantages or weights `[B, 1]`.
        logits_offset: Logits are `[B, L, V]`, and row `logits_offset + t` scores `action_ids[:, t]`.
        backend: `"triton"` or `"native"`; by default the faster one that can run.
        check: Whether to read ids, masks and offsets to validate them; by default only on a CPU.
        single_pass: Compute the gradient during the forward pass, while each row is in cache.
        inplace_backward: Write the gradient over `policy_logits`.
        **options: The fields of `Objective`.

    >>> logits = torch.zeros(2, 1, 2, requires_grad=True)
    >>> ids, rewards = torch.tensor([[0], [1]]), torch.tensor([1.0, 0.0])
    >>> loss, policy_loss, kl = grpo_loss(logits, None, ids, None, rewards, samples_per_prompt=2)
    >>> loss.backward()
    >>> logits.grad[:, 0].tolist()
    [[-0.25, 0.25], [-0.25, 0.25]]
    """
    if (
        isinstance(completion_mask, Tensor)
        and completion_mask.dtype in _MASKS
        and completion_mask.is_cuda
        and not check
    ):
        completion_mask = completion_mask.bool()  # ahead of the checks, as a replay makes no conversions
    arguments = {
        "policy_logits": policy_logits,
        "ref_logits": ref_logits,
        "action_ids": action_ids,
        "old_logps": old_logps,
        "rewards": rewards,
        "completion_mask": completion_mask,
        "samples_per_prompt": samples_per_prompt,
        "group_boundaries": group_boundaries,
        "advantages": advantages,
        "ref_logps": ref_logps,
        "token_weights": token_weights,
        "cu_seqlens": cu_seqlens,
        "logits_offset": logits_offset,
        "check": check,
        "single_pass": single_pass,
        "backend": backend,
        "inplace_backward": inplace_backward,
        **options,
    }
    return replayed(_check_and_evaluate, _parse, arguments)
