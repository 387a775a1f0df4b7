"""Between the twins through DLPack. The only module that imports both frameworks.

On a GPU, set `XLA_PYTHON_CLIENT_PREALLOCATE=false` first, or JAX takes 75% of its memory.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Protocol, Unpack

import jax
import numpy as np
import torch
from torch import Tensor

import grpo_jax
from grpo_jax.arrays import xp as jax_xp
from grpo_jax.keywords import BackendName as JaxBackendName
from grpo_jax.semantics import reference
from grpo_jax.semantics.arguments import operands
from grpo_jax.semantics.arguments.keywords import LossKeywords
from grpo_jax.semantics.arguments.requests import parse_loss
from grpo_jax.semantics.result import GRPOLossResult, flatten, unflatten
from grpo_torch import arrays
from grpo_torch.autodiff import Context, first_order
from grpo_torch.keywords import BackendName
from grpo_torch.loss import grpo_loss

_NARROWER = {torch.int64: torch.int32, torch.uint64: torch.uint32, torch.float64: torch.float32}
_POSITIONAL = ("ref_logits", "action_ids", "old_logps", "rewards", "completion_mask")


class _JaxKeywords(LossKeywords[Tensor, JaxBackendName], total=False):
    """`grpo_jax.grpo_loss`'s arguments, as tensors."""

    ref_logits: Tensor | None
    action_ids: Tensor | None
    old_logps: Tensor | None
    rewards: Tensor | None
    completion_mask: Tensor | None


def to_jax(tensor: Tensor, *, copy: bool = False) -> jax.Array:
    """`tensor` as a JAX array, without its graph, and sharing its memory if it is contiguous and aligned.

    JAX reads asynchronously, so change a shared tensor only once the results that use it are ready, or pass
    `copy=True`. Without JAX's x64 mode, float64 is rounded to float32, and an integer that does not fit 32
    bits is an error; finding that out costs a sync.
    """
    tensor = arrays.require_local_tensor("tensor", tensor).detach()
    if not jax.config.jax_enable_x64 and tensor.dtype in _NARROWER:  # type: ignore[attr-defined]
        narrow = tensor.to(_NARROWER[tensor.dtype])
        if not tensor.is_floating_point() and not torch.equal(narrow.to(tensor.dtype), tensor):
            raise ValueError("tensor holds integers that do not fit 32 bits. Turn on JAX's x64 mode, or replace them.")
        tensor, copy = narrow, False
    # XLA's GPU kernels assume that a buffer starts on 16 bytes; on a CPU, JAX copies by itself if it must.
    if copy or not tensor.is_contiguous() or tensor.data_ptr() % 16:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    # The two views reset the arbitrary strides of axes of size 1, which DLPack would pass on.
    with torch.accelerator.device_index(None if tensor.is_cpu else tensor.device.index):  # it exports only from there
        return jax.dlpack.from_dlpack(tensor.view(-1).view(tensor.shape)).block_until_ready()


def to_torch(array: jax.Array, *, copy: bool = False) -> Tensor:
    """`array` as a tensor that shares its memory. JAX takes that memory to be immutable: to write, copy."""
    if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer):
        raise TypeError(f"array must be a concrete jax.Array, got {type(array).__name__}.")
    if len(array.sharding.device_set) > 1:
        raise ValueError("array is on several devices. Put it on one with jax.device_put.")
    tensor = torch.from_dlpack(array.block_until_ready())
    return tensor.clone() if copy else tensor


def _for_jax(name: str, value: object) -> Any:
    if isinstance(value, (tuple, list)):
        return tuple(_for_jax(name, item) for item in value)
    if isinstance(value, Mapping):
        return {key: _for_jax(name, item) for key, item in value.items()}
    if not isinstance(value, Tensor):
        return value
    if name == "rewards" and value.dtype in _NARROWER:  # from NumPy, JAX's loss keeps their digits
        return arrays.to_numpy(value)
    if (
        name in ("action_ids", "support_ids", "score_ids") and value.dtype == torch.int64
    ):  # an id that is too large stays invalid
        value = value.clamp(-(2**31), 2**31 - 1)
    # Small inputs are copied, because JAX may keep them for the backward pass.
    return to_jax(value, copy=name != "ref_logits")


Pullback = Callable[[jax.Array], tuple[jax.Array]]


class _JaxContext(Context, Protocol):
    pullback: Pullback


class _ThroughJax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _JaxContext, done: tuple[Tensor, Pullback], logits: Tensor) -> Tensor:
        loss, ctx.pullback = done
        ctx.save_for_backward(logits)  # JAX reads their memory again, so a change in between must raise
        return loss

    @staticmethod
    @first_order
    def backward(ctx: _JaxContext, upstream: Tensor) -> tuple[None, Tensor]:
        (logits,) = ctx.saved_tensors
        return None, to_torch(ctx.pullback(to_jax(upstream, copy=True))[0]).view(logits.shape)


def _by_name(positional: tuple[Tensor | None, ...], keywords: Mapping[str, object]) -> dict[str, Any]:
    if len(positional) > len(_POSITIONAL):
        raise TypeError(f"Only policy_logits, {', '.join(_POSITIONAL)} are positional. Name the other arguments.")
    return dict(**dict(zip(_POSITIONAL, positional, strict=False)), **keywords)


def jax_grpo_loss(
    policy_logits: Tensor, *positional: Tensor | None, **keywords: Unpack[_JaxKeywords]
) -> GRPOLossResult[Tensor]:
    """`grpo_jax.grpo_loss` on tensors, inside PyTorch's autograd. Each direction waits for JAX to finish."""
    arrays.require_array("policy_logits", policy_logits, None)
    if policy_logits.dtype == torch.float64:
        raise TypeError("policy_logits must have float16, bfloat16 or float32, got float64. Cast it first.")
    logits = to_jax(policy_logits)
    given = {name: _for_jax(name, value) for name, value in _by_name(positional, keywords).items()}

    def loss_and_result(x: jax.Array) -> tuple[jax.Array, GRPOLossResult[jax.Array]]:
        result = grpo_jax.grpo_loss(x, **{**given, "check": False})
        return result.loss, result

    differentiate = policy_logits.requires_grad and torch.is_grad_enabled()
    with jax.default_device(next(iter(logits.sharding.device_set))):
        if differentiate:
            # Checked here, because values cannot be read once the logits are traced.
            others = {name: value for name, value in given.items() if name != "ref_logits"}
            parse_loss(jax_xp, operands.from_logits(jax_xp, "policy_logits", logits), others, given.get("ref_logits"))
            _, pullback, result = jax.vjp(loss_and_result, logits, has_aux=True)
        else:
            result = grpo_jax.grpo_loss(logits, **given)
    fields, context = flatten(result)
    converted = unflatten(context, [to_torch(value, copy=True) for value in fields])
    if not differentiate:
        return converted
    return dataclasses.replace(converted, loss=_ThroughJax.apply((converted.loss, pullback), policy_logits))


@dataclasses.dataclass(frozen=True)
class CrossCheck:
    """Three evaluations of one batch, and how far apart they are."""

    torch: GRPOLossResult[Tensor]
    jax: GRPOLossResult[Tensor]
    reference: reference.Reference
    differences: dict[str, dict[str, float]]
    """For "torch_vs_reference", "jax_vs_reference" and "torch_vs_jax": the absolute difference in "loss", the
    largest in "logps", and the norm of the difference in "grad" over the reference gradient's norm."""


def _for_numpy(value: object) -> Any:
    if isinstance(value, (tuple, list)):
        return tuple(map(_for_numpy, value))
    return arrays.to_numpy(value)[()] if isinstance(value, Tensor) else value


def cross_check(
    policy_logits: Tensor,
    *positional: Tensor | None,
    torch_backend: BackendName | None = None,
    jax_backend: JaxBackendName | None = None,
    **keywords: Unpack[_JaxKeywords],
) -> CrossCheck:
    """Runs both twins and the float64 reference on `grpo_loss`'s arguments, which stay untouched."""
    given = _by_name(positional, keywords)
    for name in ("backend", "inplace_backward"):
        if name in given:
            raise TypeError(f"{name} does not fit both twins. Drop it; choose with torch_backend and jax_backend.")
    if callable(given.get("surrogate")):
        raise TypeError("A surrogate function belongs to one framework, so it cannot be cross-checked. Pass a name.")
    arrays.require_array("policy_logits", policy_logits, None)
    results, figures = {}, {}
    twins: list[tuple[str, Callable[..., GRPOLossResult[Tensor]], str | None]] = [
        ("torch", grpo_loss, torch_backend),
        ("jax", jax_grpo_loss, jax_backend),
    ]
    for twin, function, backend in twins:
        with torch.enable_grad():
            logits = policy_logits.detach().requires_grad_()
            result = results[twin] = function(logits, **given, backend=backend)
            values = (result.loss, result.logps, *torch.autograd.grad(result.loss, logits))
        figures[twin] = [arrays.to_numpy(value) for value in values]
    plain = {name: _for_numpy(value) for name, value in given.items() if name not in ("check", "single_pass")}
    expected = reference.grpo_loss(arrays.to_numpy(policy_logits), **plain)
    figures["reference"] = [np.asarray(expected.loss), expected.logps, expected.grad]
    scale = float(np.linalg.norm(expected.grad)) or 1.0

    def apart(first: str, second: str) -> dict[str, float]:
        loss, logps, grad = (a - b for a, b in zip(figures[first], figures[second], strict=True))
        return {
            "loss": float(abs(loss)),
            "logps": float(abs(logps).max(initial=0)),
            "grad": float(np.linalg.norm(grad)) / scale,
        }

    pairs = (("torch", "reference"), ("jax", "reference"), ("torch", "jax"))
    return CrossCheck(results["torch"], results["jax"], expected, {f"{a}_vs_{b}": apart(a, b) for a, b in pairs})
