"""Replays a `grpo_loss` call that differs from an earlier one only in its tensors' contents.

Below about 100,000 columns the GPU finishes a step before Python has checked and launched the next.
A replay makes the same launches with the same arguments, and skips the rest.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from grpo_jax.semantics.arguments import Request
from grpo_jax.semantics.options import TokenNormalizer
from grpo_jax.semantics.records import Plan, Summary, Totals
from grpo_jax.semantics.result import GRPOLossResult, make_result
from grpo_torch import kernels
from grpo_torch.autograd import first_order
from grpo_torch.engine import Engine
from grpo_torch.scorers import Logits

CAPACITY = 256
_PLAIN = frozenset((int, float, bool, str, type(None), TokenNormalizer, Plan))


def _signature(arguments: Mapping[str, Any]) -> tuple[tuple[Any, ...], list[Tensor]] | None:
    """All that the checks and launches depend on, and the tensors. None if the call cannot be replayed."""
    logits = arguments["policy_logits"]
    if type(logits) is not Tensor or not logits.is_cuda or arguments.get("check"):
        return None
    # Hooks, as in checkpointing, expect a recomputation to save what the first pass saved.
    if torch._C._autograd._top_saved_tensors_default_hooks(False) is not None:
        return None
    device = torch.cuda.current_device()
    key: list[Any] = [device, logits.requires_grad and torch.is_grad_enabled()]
    tensors = []
    for name, value in arguments.items():
        kind = type(value)
        if kind is Tensor:
            if value.get_device() != device or value.data_ptr() % 16:
                return None
            key += name, value.dtype, value.shape, value.stride()
            tensors.append(value)
        elif kind in _PLAIN:
            key += name, kind, value
        elif kind is tuple and _PLAIN.issuperset(map(type, value)):
            key += name, *map(type, value), value
        else:
            return None
    return tuple(key), tensors


class _Recording:
    """A forward pass and its backward passes, over the buffers [scratch, *arguments, *results, *gradient]."""

    def __init__(
        self,
        parse: Callable[[Mapping[str, Any]], Request],
        arguments: Mapping[str, Any],
        provenance: dict[str, Any],
    ) -> None:
        from grpo_torch.kernels.tape import Buffers, Recorder, stand_in

        self.provenance, self.overwrite = provenance, provenance["inplace_backward"]
        names = [name for name, value in arguments.items() if isinstance(value, Tensor)]
        stand_ins = {name: stand_in(arguments[name]) for name in names}
        triton, recorder = kernels.load("triton"), Recorder()
        engine = Engine(triton, Logits(triton, self.overwrite))
        request = recorder.record(lambda: parse({**arguments, **stand_ins}))[0]
        inputs, plan = (request.scores,), request.plan._replace(single_pass=provenance["passes"] == 1)
        (summary, advantages, stats, slopes, early), forward = recorder.record(
            lambda: engine.evaluate(inputs, request.ref_logits, request.batch, request.coefficients, plan)
        )
        upstream = stand_in(summary.loss)
        rows = (request.batch.actions, stats, slopes._replace(upstream=upstream), plan.softmax)
        (gradient,), backward = recorder.record(lambda: engine.gradient(inputs, *rows, None))
        settle = [] if early is None else recorder.record(lambda: engine.gradient(inputs, *rows, early))[1]
        self.complete, self.request = recorder.complete, request

        self.given_advantages = names.index("advantages") if "advantages" in names else None
        self.actions = names.index("action_ids")
        results = [summary.loss, summary.metrics, summary.invalid_actions, *summary.totals, stats.logps]
        results += [advantages] * (self.given_advantages is None) + [early] * (early is not None)
        self.results = [(x.shape, x.dtype) for x in results]
        buffers = Buffers([*stand_ins.values(), *results, upstream, gradient])
        self.forward, self.backward, self.settle = (
            [launch.bind(buffers.locate) for launch in launches] for launches in (forward, backward, settle)
        )
        self.scratch_bytes = buffers.scratch_bytes

    def __call__(self, tensors: list[Tensor]) -> GRPOLossResult[Tensor]:
        logits = tensors[0]
        scratch = logits.new_empty(self.scratch_bytes, dtype=torch.uint8)
        results = [logits.new_empty(shape, dtype=dtype) for shape, dtype in self.results]
        addresses = [x.data_ptr() for x in (scratch, *tensors, *results)]
        _run(self.forward, addresses, logits)
        loss, metrics, invalid_actions, sums, counts, logps = results[:6]
        if logits.requires_grad and torch.is_grad_enabled():
            early = results[-1] if self.settle else None
            loss = _Replayed.apply((self, addresses, loss, tensors[self.actions], scratch, early), logits)
        advantages = results[6] if self.given_advantages is None else tensors[self.given_advantages].detach()
        summary = Summary(loss, metrics.unbind(), invalid_actions, None, Totals(sums, counts))
        return make_result(self.request, summary, advantages, logps, dict(self.provenance))


def _run(launches: list[Any], addresses: list[int], like: Tensor) -> None:
    stream = torch._C._cuda_getCurrentRawStream(like.get_device())
    for launch in launches:
        launch(addresses, stream)


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], logits: Tensor) -> Tensor:
        ctx.recording, ctx.addresses, loss, actions, scratch, ctx.early = call
        ctx.save_for_backward(logits, actions, scratch)  # all that a backward pass reads
        return loss

    @first_order
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor]:
        recording, (logits, actions, _), early, ctx.early = ctx.recording, ctx.saved_tensors, ctx.early, None
        upstream = upstream.clone() if upstream.data_ptr() % 16 else upstream
        if recording.overwrite:
            torch.autograd.graph.increment_version(logits)
            gradient = logits.detach()
        else:
            gradient = logits.new_empty(logits.shape) if early is None else early
        addresses = [*ctx.addresses, upstream.data_ptr(), gradient.data_ptr()]
        addresses[1], addresses[1 + recording.actions] = logits.data_ptr(), actions.data_ptr()
        _run(recording.backward if early is None else recording.settle, addresses, logits)
        return None, gradient


# By signature: the provenance after one call, then a recording, or None if there can be none.
_seen: dict[tuple[Any, ...], dict[str, Any] | _Recording | None] = {}


def replayed(
    call: Callable[[Mapping[str, Any]], GRPOLossResult[Tensor]],
    parse: Callable[[Mapping[str, Any]], Request],
    arguments: Mapping[str, Any],
) -> GRPOLossResult[Tensor]:
    """`call(arguments)`, which `parse` reads. A signature is recorded when it comes a second time.

    The arguments start with `policy_logits`, and name `action_ids` and any `advantages` as `grpo_loss` does.
    """
    if torch.compiler.is_compiling() or (signature := _signature(arguments)) is None:
        return call(arguments)
    key, tensors = signature
    known = _seen.get(key)
    if isinstance(known, dict):
        recording = _Recording(parse, arguments, known)
        known = _seen[key] = recording if recording.complete else None
    if known is not None:
        return known(tensors)
    result = call(arguments)
    if key not in _seen and result.provenance["backend"] == "triton" and not kernels.triton_is_interpreted():
        if len(_seen) >= CAPACITY:
            _seen.clear()
        _seen[key] = dict(result.provenance)
    return result
