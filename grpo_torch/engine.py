"""A backend and a scorer, run directly or, under torch.compile, as three opaque operators.

An operator costs tens of microseconds of host time, which small vocabularies cannot hide, so eager
calls never use them. They run the eager code, and so give its bits.
"""

from typing import Any

import torch
from torch import Tensor

from grpo_jax.semantics import pipeline
from grpo_jax.semantics.pipeline import Evaluation, GivenLogps, Inputs
from grpo_jax.semantics.portable import Kernels
from grpo_jax.semantics.records import (
    Batch,
    Coefficients,
    Plan,
    RowStats,
    Slopes,
    Softmax,
    Summary,
    Totals,
    Variant,
)
from grpo_torch import arrays, kernels
from grpo_torch.scorers import Head, Logits


class Engine:
    """Takes tensors that carry no graph."""

    def __init__(self, backend: Kernels, scorer: Any) -> None:
        self.backend, self.kernels, self.scorer = backend.name, backend, scorer
        self.stats, self.gradient = scorer.stats, scorer.gradient

    def evaluate(
        self, inputs: Inputs, ref_logits: Tensor | None, batch: Batch, c: Coefficients, plan: Plan
    ) -> Evaluation:
        return pipeline.evaluate(self.kernels, self.scorer, inputs, ref_logits, batch, c, plan)


def _direct(backend: str, source: str, wanted: list[bool], overwrite: bool = False) -> Engine:
    loaded = kernels.load(backend)
    if source == "logits":
        return Engine(loaded, Logits(loaded, overwrite))
    return Engine(loaded, Head(loaded, tuple(wanted)) if source == "head" else GivenLogps(arrays))


def _softmax(numbers: list[float], sizes: list[int], entropy: bool) -> Softmax:
    return Softmax(numbers[0], numbers[1] or None, sizes[0], sizes[1], entropy)


def _own(tensors: list[Any], inputs: list[Tensor | None]) -> list[Tensor]:
    """An operator's outputs must be contiguous and share storage with nothing."""
    taken = {x.untyped_storage().data_ptr() for x in inputs if x is not None}
    owned = []
    for x in tensors:
        if x.untyped_storage().data_ptr() in taken or x.storage_offset() or not x.is_contiguous() or not x.numel():
            x = x.clone(memory_format=torch.contiguous_format)
        taken.add(x.untyped_storage().data_ptr())
        owned.append(x)
    return owned


def _floats(like: Tensor, *shapes: Any) -> list[Tensor]:
    return [like.new_empty(shape, dtype=torch.float32) for shape in shapes]


@torch.library.custom_op("grpo::stats", mutates_args=())
def _stats(
    backend: str,
    source: str,
    tensors: list[Tensor | None],
    numbers: list[float],
    sizes: list[int],
    entropy: bool,
) -> list[Tensor]:
    actions, mask, *inputs = tensors
    stats = _direct(backend, source, []).stats(tuple(inputs), actions, mask, _softmax(numbers, sizes, entropy))
    return _own(list(stats), tensors)


@_stats.register_fake
def _(backend: str, source: str, tensors: list[Any], *_: Any) -> list[Tensor]:
    return _floats(tensors[0], *[tensors[0].shape] * 4)


@torch.library.custom_op("grpo::gradient", mutates_args=())
def _gradient(
    backend: str,
    source: str,
    wanted: list[bool],
    tensors: list[Tensor | None],
    numbers: list[float],
    sizes: list[int],
) -> list[Tensor]:
    actions, stats, slopes, inputs = (
        tensors[0],
        RowStats(*tensors[1:5]),
        Slopes(*tensors[5:9]),
        tuple(tensors[9:]),
    )
    softmax = _softmax(numbers, sizes, False)
    gradients = _direct(backend, source, wanted).gradient(inputs, actions, stats, slopes, softmax, None)
    return _own([gradient for gradient, keep in zip(gradients, wanted, strict=True) if keep], tensors)


@_gradient.register_fake
def _(backend: str, source: str, wanted: list[bool], tensors: list[Any], *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, keep in zip(tensors[9:], wanted, strict=True) if keep]


_BATCH, _COEFFICIENTS = len(Batch._fields), len(Coefficients._fields)


def _split(tensors: list[Any]) -> tuple[Inputs, Tensor | None, Batch, Coefficients]:
    ref_logits, *inputs = tensors[_BATCH + _COEFFICIENTS :]
    return (
        tuple(inputs),
        ref_logits,
        Batch(*tensors[:_BATCH]),
        Coefficients(*tensors[_BATCH : _BATCH + _COEFFICIENTS]),
    )


@torch.library.custom_op("grpo::evaluate", mutates_args=())
def _evaluate(
    backend: str,
    source: str,
    wanted: list[bool],
    tensors: list[Tensor | None],
    numbers: list[float],
    sizes: list[int],
    choices: str,
    flags: list[bool],
) -> list[Tensor]:
    entropy, single_pass, straight_through, times_ratio, sequence_mean = flags
    surrogate, ratio_level, estimator = choices.split()
    variant = Variant(surrogate, ratio_level, estimator, straight_through, times_ratio, sequence_mean)
    plan = Plan(_softmax(numbers, sizes, entropy), variant, sizes[2], single_pass)
    summary, advantages, stats, slopes, early = _direct(backend, source, wanted).evaluate(*_split(tensors), plan)
    fields = [stats.logps if field is None else field for field in stats]
    early = [gradient for gradient in early or () if gradient is not None]
    return _own([*summary[:4], *summary.totals, advantages, *fields, *slopes[:2], *early], tensors)


@_evaluate.register_fake
def _(backend: str, source: str, wanted: list[bool], tensors: list[Any], *rest: Any) -> list[Tensor]:
    inputs, _, batch, _ = _split(tensors)
    like: Any = inputs[0]
    tokens = like.shape if batch.actions is None else batch.actions.shape
    sequences = tokens[0] if batch.cu_seqlens is None else batch.cu_seqlens.shape[0] - 1
    loss, metrics, denominator, sums = _floats(like, (), (6,), (), (4, sequences))
    invalid, counts = (like.new_empty(shape, dtype=torch.int32) for shape in ((), (4, sequences)))
    advantages = (sequences,) if batch.advantages is None else batch.advantages.shape
    single_pass = rest[-1][1]
    early = [
        x.new_empty(x.shape, dtype=x.dtype if x is like else torch.float32)
        for x, keep in zip(inputs, wanted, strict=True)
        if x is not None and keep and single_pass
    ]
    return [
        loss,
        metrics,
        invalid,
        denominator,
        sums,
        counts,
        *_floats(like, advantages, *[tokens] * 6),
        *early,
    ]


class OpaqueEngine:
    """`Engine`, as torch.compile traces it."""

    def __init__(self, backend: str, source: str, wanted: list[bool]) -> None:
        self.backend, self.source, self.wanted = backend, source, wanted

    def _spread(self, gradients: list[Tensor]) -> Inputs:
        return tuple(gradients[sum(self.wanted[:i])] if keep else None for i, keep in enumerate(self.wanted))

    @staticmethod
    def _describe(softmax: Softmax, *sizes: int) -> tuple[list[float], list[int]]:
        return [softmax.temperature, softmax.softcap or 0.0], [softmax.vocab_size, softmax.offset, *sizes]

    def stats(self, inputs: Inputs, actions: Tensor, mask: Tensor | None, softmax: Softmax) -> RowStats:
        tensors = [actions, mask, *inputs]
        return RowStats(*_stats(self.backend, self.source, tensors, *self._describe(softmax), softmax.entropy))

    def gradient(
        self, inputs: Inputs, actions: Tensor, stats: RowStats, slopes: Slopes, softmax: Softmax, early: Any
    ) -> Inputs:
        if early is not None:
            pairs = zip(early, inputs, strict=True)
            return tuple(None if g is None or x is None else (g * slopes.upstream).to(x.dtype) for g, x in pairs)
        tensors = [actions, *stats, *slopes, *inputs]
        return self._spread(_gradient(self.backend, self.source, self.wanted, tensors, *self._describe(softmax)))

    def evaluate(
        self, inputs: Inputs, ref_logits: Tensor | None, batch: Batch, c: Coefficients, plan: Plan
    ) -> Evaluation:
        like: Any = inputs[0]
        variant, scalars = (
            plan.variant,
            [None if value is None else arrays.scalar(value, like) for value in c],
        )
        out = _evaluate(
            self.backend,
            self.source,
            self.wanted,
            [*batch, *scalars, ref_logits, *inputs],
            *self._describe(plan.softmax, plan.group_size),
            f"{variant.surrogate} {variant.ratio_level} {variant.kl_estimator}",
            [
                *(bool(plan.softmax.entropy), plan.single_pass),
                *(variant.kl_straight_through, variant.kl_times_ratio, variant.sequence_mean),
            ],
        )
        summary = Summary(out[0], out[1], out[2], out[3], Totals(out[4], out[5]))
        early = self._spread(out[13:]) if plan.single_pass else None
        return Evaluation(summary, out[6], RowStats(*out[7:11]), Slopes(out[11], out[12], None, out[3]), early)


def needs_gradient(inputs: Inputs) -> list[bool]:
    return [x is not None and x.requires_grad and torch.is_grad_enabled() for x in inputs]


def engine_for(backend: str | None, source: str, inputs: Inputs, overwrite: bool = False) -> Any:
    """`source` is "logits", "head" or "logps"."""
    like: Any = inputs[0]
    name = kernels.select_name(backend, like.device)
    if torch.compiler.is_compiling():
        return OpaqueEngine(name, source, needs_gradient(inputs))
    return _direct(name, source, needs_gradient(inputs), overwrite)
