"""The keywords that the public functions take, for type checkers and for refusing the others."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Generic, TypedDict, TypeVar

from grpo_jax.semantics.arguments.options import ArrayT, SoftmaxOptions, TermOptions
from grpo_jax.semantics.arguments.validators import nearest

BackendT = TypeVar("BackendT", bound=str)
DTypeT = TypeVar("DTypeT")


class CallKeywords(TypedDict, Generic[BackendT], total=False):
    backend: BackendT | None
    check: bool | None


class RowKeywords(SoftmaxOptions[ArrayT], total=False):
    """Which logits score a token, and how."""

    logits_offset: int | None
    support_ids: ArrayT | None
    support_offsets: Sequence[int] | ArrayT | None


class ScoringKeywords(RowKeywords[ArrayT], CallKeywords[BackendT], total=False):
    """The keywords of the functions that give per-token values; `grpo_loss` explains them."""


class BatchKeywords(TermOptions[ArrayT], CallKeywords[BackendT], total=False):
    """The keywords that every loss function takes."""

    samples_per_prompt: int | None
    group_boundaries: Sequence[int] | ArrayT | None
    advantages: ArrayT | None
    ref_logps: ArrayT | None
    token_weights: ArrayT | None
    cu_seqlens: Sequence[int] | ArrayT | None
    extras: Mapping[str, ArrayT | float] | None


class LossKeywords(BatchKeywords[ArrayT, BackendT], RowKeywords[ArrayT], total=False):
    """Those of the loss functions that score tokens themselves."""

    single_pass: bool
    score_ids: ArrayT | None


class SecondHeadKeywords(TypedDict, Generic[ArrayT], total=False):
    """The reference as a head of its own; `linear_grpo_loss` explains them."""

    ref_hidden: ArrayT | None
    ref_weight: ArrayT | None
    ref_bias: ArrayT | None
    ref_logit_scale: float | None
    ref_softcap: float | None


class HeadKeywords(TypedDict, Generic[DTypeT], total=False):
    """Those that the linear functions add; `linear_grpo_loss` explains them."""

    logits_dtype: DTypeT | None
    chunk_tokens: int | None
    num_vocab_tiles: int | None


class LinearScoringKeywords(ScoringKeywords[ArrayT, BackendT], HeadKeywords[DTypeT], total=False):
    pass


class HeadLossKeywords(LossKeywords[ArrayT, BackendT], HeadKeywords[DTypeT], total=False):
    pass


class LinearLossKeywords(HeadLossKeywords[ArrayT, BackendT, DTypeT], SecondHeadKeywords[ArrayT], total=False):
    pass


_POSITIONAL = ("old_logps", "rewards", "completion_mask")
_HEAD = dict.fromkeys(HeadKeywords.__annotations__)
_SECOND_HEAD = dict.fromkeys(SecondHeadKeywords.__annotations__)
_SCORING = dict.fromkeys(ScoringKeywords.__annotations__)
_LOSS = dict.fromkeys((*_POSITIONAL, "action_ids", *LossKeywords.__annotations__))

# By source.
KNOWN_TO_SCORING = {"logits": _SCORING, "head": {**_SCORING, **_HEAD}}
KNOWN_TO_LOSS = {
    "logits": _LOSS,
    "head": {**_LOSS, **_HEAD, **_SECOND_HEAD},
    "logps": dict.fromkeys((*_POSITIONAL, *BatchKeywords.__annotations__)),
}

_MISPLACED = {
    "inplace_backward": "Only PyTorch's functions that take logits have it; in JAX, XLA manages the buffers.",
    **dict.fromkeys(_HEAD, "Only the linear functions, which compute the logits themselves, have it."),
    "num_vocab_tiles": "Only the linear and the distributed functions have it.",
    **dict.fromkeys(("tp_group", "dp_group"), "Only PyTorch's linear and distributed functions have it."),
    **dict.fromkeys(_SECOND_HEAD, "Only linear_grpo_loss takes the reference as a second head."),
    "ref_logits": "Pass the reference as ref_logps or, to linear_grpo_loss, as ref_hidden and ref_weight.",
    "score_ids": "Only the losses that score tokens have it. A scoring function takes action_ids with a last axis K.",
    "group_ids": "Pass advantages=group_advantages(rewards, group_ids=...).",
}


def refuse_unknown(names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            if name in RowKeywords.__annotations__:
                raise TypeError(f"{name} concerns logits. Pass it to the function that computes the logps.")
            raise TypeError(f"Unknown keyword {name!r}. {_MISPLACED.get(name) or nearest(name, known)}")
