"""From a public function's arguments to the records that the kernels take, or to a clear error."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

from grpo_jax.semantics import checks
from grpo_jax.semantics.advantages import Groups, parse_groups, poisoned, require_one_grouping
from grpo_jax.semantics.options import (
    OPTION_NAMES,
    SOFTMAX_OPTIONS,
    Objective,
    Options,
    flag,
    integer,
    is_dynamic,
    refuse_unknown,
)
from grpo_jax.semantics.records import Array, Batch, Coefficients, Ops, Plan, Softmax


class BatchKeywords(Options, total=False):
    """The keywords that every loss function takes, beside the options."""

    samples_per_prompt: int | None
    group_boundaries: Sequence[int] | Array | None
    advantages: Array | None
    ref_logps: Array | None
    token_weights: Array | None
    cu_seqlens: Sequence[int] | Array | None
    backend: str | None
    check: bool | None


class LossKeywords(BatchKeywords, total=False):
    """Those of the loss functions that score tokens themselves."""

    logits_offset: int | None
    single_pass: bool


class ScoringKeywords(TypedDict, total=False):
    """The keywords of the functions that give per-token values; `grpo_loss` explains them."""

    temperature: float
    softcap: float | None
    vocab_size: int | None
    logits_offset: int | None
    backend: str | None
    check: bool | None


SCORING_KEYWORDS = tuple(ScoringKeywords.__annotations__)
_POSITIONAL = ("old_logps", "rewards", "completion_mask")
LOSS_KEYWORDS = (*_POSITIONAL, "action_ids", *LossKeywords.__annotations__)
LOGPS_LOSS_KEYWORDS = (*_POSITIONAL, *(k for k in BatchKeywords.__annotations__ if k not in SOFTMAX_OPTIONS))


class Source(NamedTuple):
    """What scores the tokens: logits, hidden states or, with `columns` of 0, log-probabilities."""

    name: str
    value: Array
    columns: int


class Scoring(NamedTuple):
    """A checked request for log-probabilities."""

    scores: Array  # [B, L, ·]
    actions: Array
    mask: Array | None
    softmax: Softmax
    token_shape: tuple[int, ...]  # as the caller has it


class Request(NamedTuple):
    """A checked request for a loss."""

    scores: Array
    ref_logits: Array | None
    batch: Batch
    coefficients: Coefficients
    plan: Plan
    token_shape: tuple[int, ...]
    advantages_shape: tuple[int, ...]
    # As the caller described them, for the checks that follow.
    objective: Any = None
    groups: Any = None


def logits_source(xp: Ops, name: str, logits: Any) -> Source:
    checks.array(xp, name, logits, "logits")
    if logits.ndim not in (2, 3) or logits.shape[-1] == 0:
        raise ValueError(f"{name} must have shape [B, T, V] or [N, V] with V > 0, got {list(logits.shape)}.")
    return Source(name, logits, logits.shape[-1])


def head_source(xp: Ops, hidden: Any, weight: Any, bias: Any) -> Source:
    checks.array(xp, "hidden", hidden, "logits")
    if hidden.ndim not in (2, 3):
        raise ValueError(f"hidden must have shape [B, T, H] or [N, H], got {list(hidden.shape)}.")
    checks.array(xp, "weight", weight, "logits", hidden)
    if weight.ndim != 2 or weight.shape[1] != hidden.shape[-1] or weight.shape[0] == 0:
        raise ValueError(
            f"weight must have shape [V, {hidden.shape[-1]}] to match hidden, got {list(weight.shape)}. "
            "Transpose an [H, V] kernel."
        )
    if bias is not None:
        checks.require_shape("bias", checks.array(xp, "bias", bias, "logits", hidden), weight.shape[:1], "[V]")
    return Source("hidden", hidden, weight.shape[0])


def _token_shape(xp: Ops, source: Source, action_ids: Any, logits_offset: Any) -> tuple[tuple[int, ...], int]:
    """The shape of per-token arguments, and the row that scores the first token."""
    name, rows = source.name, tuple(source.value.shape[:-1])
    shape = tuple(checks.array(xp, "action_ids", action_ids, "integer", source.value).shape)
    if logits_offset is None:
        if len(rows) == len(shape) == 2 and rows[0] == shape[0] and rows[1] > shape[1]:
            raise ValueError(
                f"{name} has {rows[1]} positions but action_ids has {shape[1]}. Pass logits_offset, the row "
                "that scores action_ids[:, 0]: 0 if only the last row is spare."
            )
        checks.require_shape("action_ids", action_ids, rows, f"one id for each row of {name}")
        return shape, 0
    offset = integer("logits_offset", logits_offset, 0)
    if len(rows) != 2:
        raise ValueError(f"logits_offset needs 3-D {name}. With packed rows, shift action_ids instead.")
    if len(shape) != 2 or shape[0] != rows[0] or offset + shape[1] > rows[1]:
        raise ValueError(
            f"With logits_offset={offset} and {name} of shape {list(source.value.shape)}, action_ids must have "
            f"shape [{rows[0]}, T] with T at most {rows[1] - offset}, got {list(shape)}."
        )
    return shape, offset


def _softmax(objective: Objective, source: Source, offset: int, entropy: bool) -> Softmax:
    vocab_size = source.columns if objective.vocab_size is None else objective.vocab_size
    if vocab_size > source.columns:
        raise ValueError(f"vocab_size={vocab_size} exceeds the {source.columns} columns. Lower it or drop it.")
    return Softmax(objective.temperature, objective.softcap, vocab_size, offset, entropy)


def _as_rows(value: Array, token_shape: tuple[int, ...]) -> Array:
    return value[None] if len(token_shape) == 1 else value


def _per_token_floats(xp: Ops, name: str, value: Any, like: Array, shape: tuple[int, ...]) -> Array | None:
    if value is None:
        return None
    checks.require_shape(name, checks.array(xp, name, value, "floating", like), shape, "one value for each token")
    return _as_rows(xp.float32(xp.constant(value)), shape)


def _mask(xp: Ops, name: str, value: Any, like: Array, shape: tuple[int, ...], read: bool) -> Array | None:
    if value is None:
        return None
    checks.require_shape(name, checks.array(xp, name, value, "real", like), shape, "one flag for each token")
    if read:
        checks.check_mask(xp, name, value)
    return _as_rows(xp.boolean(value), shape)


def _token_or_sequence(
    xp: Ops, name: str, value: Any, like: Array, shape: tuple[int, ...], sequences: int
) -> Array | None:
    if value is None:
        return None
    value = xp.float32(xp.constant(checks.array(xp, name, value, "real", like)))
    packed = len(shape) == 1
    if checks.has_shape(value, shape):
        return _as_rows(value, shape)
    if checks.has_shape(value, (sequences, 1)) or (not packed and checks.has_shape(value, (sequences,))):
        return value.reshape(sequences)
    raise ValueError(
        f"{name} must have shape {list(shape)} (per token) or {[sequences, 1] if packed else [sequences]} "
        f"(per sequence), got {list(value.shape)}."
    )


def _reference_logits(xp: Ops, ref_logits: Any, source: Source, shape: tuple[int, ...]) -> Array | None:
    if ref_logits is None:
        return None
    checks.array(xp, "ref_logits", ref_logits, "logits", source.value)
    checks.require_shape("ref_logits", ref_logits, source.value.shape, f"like {source.name}")
    return _as_rows(xp.constant(ref_logits), shape)


def parse_scoring(
    xp: Ops, source: Source, action_ids: Any, mask: Any, keywords: Mapping[str, Any], entropy: bool = False
) -> Scoring:
    refuse_unknown(keywords, SCORING_KEYWORDS)
    objective = Objective(**{name: keywords[name] for name in SOFTMAX_OPTIONS if name in keywords})
    shape, offset = _token_shape(xp, source, action_ids, keywords.get("logits_offset"))
    softmax = _softmax(objective, source, offset, entropy)
    read = checks.reads_values(xp, keywords.get("check"), [source.value, action_ids, mask])
    mask = _mask(xp, "mask", mask, source.value, shape, read)
    if read:
        checks.check_actions(xp, action_ids, mask, softmax.vocab_size)
    scores = _as_rows(xp.asarray(source.value), shape)
    return Scoring(scores, _as_rows(xp.index(action_ids), shape), mask, softmax, shape)


def parse_ratio_kl(
    xp: Ops,
    logits: Any,
    ref_logits: Any,
    action_ids: Any,
    mask: Any,
    old_logps: Any,
    keywords: Mapping[str, Any],
) -> tuple[Scoring, Array | None, Batch]:
    source = logits_source(xp, "policy_logits", logits)
    scoring = parse_scoring(xp, source, action_ids, mask, keywords)
    old_logps = _per_token_floats(xp, "old_logps", old_logps, logits, scoring.token_shape)
    ref_logits = _reference_logits(xp, ref_logits, source, scoring.token_shape)
    return scoring, ref_logits, Batch(scoring.actions, scoring.mask, old_logps)


def _packing(
    xp: Ops, source: Source, cu_seqlens: Any, shape: tuple[int, ...], read: bool
) -> tuple[Array | None, Array | None]:
    """Offsets that are safe to index with and, if they were not read, whether the given ones were right."""
    if (cu_seqlens is None) != (len(shape) == 2):
        advice = "Pass cu_seqlens, or add a batch axis" if cu_seqlens is None else "Drop its batch axis"
        raise ValueError(
            f"{source.name} has one token axis exactly when cu_seqlens is given, got shape "
            f"{list(source.value.shape)}. {advice}."
        )
    if cu_seqlens is None:
        return None, None
    values = checks.offsets(xp, "cu_seqlens", cu_seqlens, source.value, read)
    if len(values) < 2 and shape[0]:
        raise ValueError("cu_seqlens must hold at least one sequence: [0, end of the first, ...].")
    if isinstance(values, list):
        checks.check_offsets("cu_seqlens", values, shape[0], partition=False)
        return xp.upload(values, source.value), None
    return checks.defused(xp, values, shape[0], partition=False)


def _check_combination(given: Mapping[str, Any], objective: Objective, has_ref_logits: bool) -> None:
    if has_ref_logits and given.get("ref_logps") is not None:
        raise ValueError("Got both ref_logits and ref_logps. Pass one of them.")
    if not has_ref_logits and given.get("ref_logps") is None and (unused := objective.reference_options()):
        raise ValueError(f"{unused[0]} needs a reference policy. Pass ref_logits or ref_logps, or drop it.")
    if (given.get("rewards") is None) == (given.get("advantages") is None):
        got = "neither" if given.get("rewards") is None else "both"
        raise ValueError(f"Pass exactly one of rewards and advantages, got {got}.")
    groupings = {name: given.get(name) for name in ("samples_per_prompt", "group_boundaries")}
    if given.get("rewards") is not None:
        require_one_grouping(**groupings)
    for name, value in groupings.items():
        if value is not None and given.get("rewards") is None:
            raise ValueError(f"{name} groups rewards, and has no effect on advantages. Drop it.")


def parse_loss(
    xp: Ops,
    source: Source,
    given: Mapping[str, Any],
    ref_logits: Any = None,
    global_sequences: int | None = None,
) -> Request:
    """`given` holds the other arguments by name. Groups cover `global_sequences`, by default this batch."""
    refuse_unknown(given, LOSS_KEYWORDS if source.columns else LOGPS_LOSS_KEYWORDS)
    objective = Objective(**{name: value for name, value in given.items() if name in OPTION_NAMES})
    _check_combination(given, objective, ref_logits is not None)
    like, action_ids, rewards = source.value, given.get("action_ids"), given.get("rewards")
    if given.get("cu_seqlens") is not None and given.get("logits_offset") is not None:
        raise ValueError("logits_offset cannot go with cu_seqlens. With packed rows, shift action_ids instead.")
    shape, offset = tuple(like.shape), 0
    if source.columns:
        shape, offset = _token_shape(xp, source, action_ids, given.get("logits_offset"))
    softmax = _softmax(objective, source, offset, objective.needs_entropy)
    read = checks.reads_values(xp, given.get("check"), [like, *(v for v in given.values() if is_dynamic(v))])

    cu_seqlens, packing_valid = _packing(xp, source, given.get("cu_seqlens"), shape, read)
    sequences = shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    mask = _mask(xp, "completion_mask", given.get("completion_mask"), like, shape, read)
    if cu_seqlens is not None:
        packed = (xp.arange(shape[0], like) < cu_seqlens[-1])[None]
        mask = packed if mask is None else mask & packed

    advantages = _token_or_sequence(xp, "advantages", given.get("advantages"), like, shape, sequences)
    groups = Groups()
    if rewards is None:
        advantages = poisoned(xp, advantages, packing_valid)
    else:
        checks.array(xp, "rewards", rewards, "real", like)
        checks.require_shape("rewards", rewards, (sequences,), "one for each sequence")
        count = sequences if global_sequences is None else global_sequences
        groups = parse_groups(xp, count, given.get("samples_per_prompt"), given.get("group_boundaries"), like, read)
        rewards = poisoned(xp, poisoned(xp, xp.precise(xp.constant(rewards)), groups.valid), packing_valid)

    batch = Batch(
        actions=_as_rows(xp.index(action_ids), shape) if source.columns else None,
        mask=mask,
        old_logps=_per_token_floats(xp, "old_logps", given.get("old_logps"), like, shape),
        ref_logps=_per_token_floats(xp, "ref_logps", given.get("ref_logps"), like, shape),
        advantages=advantages,
        weights=_token_or_sequence(xp, "token_weights", given.get("token_weights"), like, shape, sequences),
        cu_seqlens=cu_seqlens,
        rewards=rewards,
        boundaries=groups.boundaries,
    )
    ref_logits = _reference_logits(xp, ref_logits, source, shape)
    if read and source.columns:
        checks.check_actions(xp, action_ids, mask, softmax.vocab_size)
    single_pass = flag("single_pass", given.get("single_pass", False)) and objective.ratio_level == "token"
    return Request(
        _as_rows(xp.asarray(like), shape),
        ref_logits,
        batch,
        Coefficients(*(xp.coefficient(value, like) for value in objective.coefficients())),
        Plan(softmax, objective.variant(), groups.size, single_pass),
        shape,
        (sequences,) if rewards is not None else tuple(given["advantages"].shape),
        objective,
        groups,
    )


def parse_logps_loss(
    xp: Ops, logps: Any, entropy: Any, given: Mapping[str, Any]
) -> tuple[Request, tuple[Array, Array | None]]:
    """The request, and its differentiable inputs."""
    checks.array(xp, "logps", logps, "floating")
    if logps.ndim not in (1, 2):
        raise ValueError(f"logps must have shape [B, T], or [N] with cu_seqlens, got {list(logps.shape)}.")
    request = parse_loss(xp, Source("logps", logps, 0), given)
    if entropy is None:
        if request.objective.needs_entropy:
            raise ValueError("entropy_coef and return_entropy need entropy. Get it from token_logps_and_entropy.")
        return request, (request.scores, None)
    checks.require_shape("entropy", checks.array(xp, "entropy", entropy, "floating", logps), logps.shape, "like logps")
    plan = request.plan._replace(softmax=request.plan.softmax._replace(entropy=True))
    return request._replace(plan=plan), (request.scores, _as_rows(xp.asarray(entropy), request.token_shape))
