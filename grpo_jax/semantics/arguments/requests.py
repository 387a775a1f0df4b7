"""From a public function's arguments to the records that the pipeline takes, or to a clear error."""

from collections.abc import Mapping
from math import prod
from typing import Generic, NamedTuple, cast

from grpo_jax.semantics.arguments import checks
from grpo_jax.semantics.arguments.groups import Groups, parse_groups, require_one_grouping
from grpo_jax.semantics.arguments.keywords import KNOWN_TO_LOSS, KNOWN_TO_SCORING, refuse_unknown
from grpo_jax.semantics.arguments.operands import HeadOptions, Operands, head_options
from grpo_jax.semantics.arguments.options import OPTION_NAMES, SOFTMAX_OPTIONS, Objective, checked_softmax
from grpo_jax.semantics.arguments.reference import check_reference, parse_reference, reference_tail
from grpo_jax.semantics.arguments.score_ids import check_score_ids, first_of, parse_score_ids, with_score_ids
from grpo_jax.semantics.arguments.supports import with_supports
from grpo_jax.semantics.arguments.surrogate import SCORE_LOGPS, CustomSurrogate
from grpo_jax.semantics.arguments.tokens import Tokens
from grpo_jax.semantics.arguments.validators import flag, integer
from grpo_jax.semantics.namespace import A, Framework
from grpo_jax.semantics.objective import Coefficients
from grpo_jax.semantics.records import Batch, Inputs, RefSoftmax, Softmax, SourceName, present


class Scoring(NamedTuple, Generic[A]):
    """A checked request for log-probabilities."""

    source: SourceName
    inputs: Inputs[A]  # with a batch axis, as are the other arrays
    reference: Inputs[A] | None  # logits, or for an exact KL a second head
    batch: Batch[A]
    softmax: Softmax
    token_shape: tuple[int, ...]  # as the caller has it
    backend: object  # checked where it is chosen
    head: HeadOptions | None

    @property
    def logps_shape(self) -> tuple[int, ...]:
        """Of a scoring function's result."""
        ids = self.batch.score_ids
        return self.token_shape if ids is None else (*self.token_shape, ids.shape[2] - 1)


class Request(NamedTuple, Generic[A]):
    """A checked request for a loss."""

    scoring: Scoring[A]
    objective: Objective
    coefficients: Coefficients[A | float]
    groups: Groups[A]
    single_pass: bool  # as asked for; `plan` decides
    advantages_shape: tuple[int, ...]  # as the caller has it
    custom: CustomSurrogate | None
    ref_scoring: Scoring[A] | None  # a second head that only gives `ref_logps`, and so is scored beforehand


def _offset(operands: Operands[A], ids: A, logits_offset: object, packed: bool) -> int:
    """The row that scores the first token, once the ids are known to fit the rows."""
    name, scores, shape = operands.name, operands.inputs.scores, ids.shape
    rows = scores.shape[:-1]
    if logits_offset is None:
        if len(rows) == len(shape) == 2 and rows[0] == shape[0] and rows[1] > shape[1] and not packed:
            raise ValueError(
                f"{name} has {rows[1]} positions but action_ids has {shape[1]}. Pass logits_offset, the row "
                "that scores action_ids[:, 0]: 0 if only the last row is spare."
            )
        if not (packed and (checks.has_shape(ids, (rows[-1],)) or checks.has_shape(ids, (1, rows[-1])))):
            checks.require_shape("action_ids", ids, rows, f"one id for each row of {name}")
        return 0
    if packed:
        raise ValueError("logits_offset cannot go with cu_seqlens. With packed rows, shift action_ids instead.")
    offset = integer("logits_offset", logits_offset, 0)
    if len(rows) != 2:
        raise ValueError(f"logits_offset needs 3-D {name}. With packed rows, shift action_ids instead.")
    if len(shape) != 2 or shape[0] != rows[0] or offset + shape[1] > rows[1]:
        raise ValueError(
            f"With logits_offset={offset} and {name} of shape {list(scores.shape)}, action_ids must have "
            f"shape [{rows[0]}, T] with T at most {rows[1] - offset}, got {list(shape)}."
        )
    return offset


def _vocab_size(given: int | None, columns: int) -> int:
    if given is not None and given > columns:
        raise ValueError(f"vocab_size={given} exceeds the {columns} columns. Lower it or drop it.")
    return columns if given is None else given


def _has_batch_axis(operands: Operands[A]) -> bool:
    return operands.inputs.scores.ndim == (2 if operands.source == "logps" else 3)


def _batched_inputs(operands: Operands[A], reference: Inputs[A] | None) -> tuple[Inputs[A], Inputs[A] | None]:
    inputs = operands.inputs
    if _has_batch_axis(operands):
        return inputs, reference
    entropy = None if inputs.entropy is None else inputs.entropy[None]
    reference = None if reference is None else reference._replace(scores=reference.scores[None])
    return inputs._replace(scores=inputs.scores[None], entropy=entropy), reference


def _softmax(softcap: float | None, logit_scale: float, vocab_size: int, offset: int, entropy: bool) -> Softmax:
    return Softmax(None if softcap is None else softcap / logit_scale, vocab_size, logit_scale, offset, entropy)


def _with_sampling(
    tokens: Tokens[A],
    batch: Batch[A],
    ids: A,
    score_ids: tuple[str, A] | None,
    given: Mapping[str, object],
    vocab_size: int,
    read: bool,
) -> Batch[A]:
    """Adds the actions, the temperature and supports that they were sampled with, and the named `score_ids`."""
    xp, active = tokens.xp, None
    if read:
        active = checks.active(xp, batch.mask, batch.cu_seqlens, tokens.shape[-1])
        if score_ids is not None:
            check_score_ids(tokens, *score_ids, active, vocab_size)
        checks.check_actions(xp, ids, active, vocab_size)
    actions = xp.index(ids) if ids.ndim == 2 else xp.index(ids)[None]
    temperature = tokens.temperature(given.get("temperature", 1.0), batch.cu_seqlens, active, read)
    batch = batch._replace(actions=actions, temperature=temperature)
    batch = with_supports(tokens, batch, given, vocab_size, active, read)
    return batch if score_ids is None else with_score_ids(xp, batch, *score_ids, vocab_size)


def parse_scoring(
    xp: Framework[A],
    operands: Operands[A],
    action_ids: object,
    mask: object,
    keywords: Mapping[str, object],
    *,
    entropy: bool = False,
    entropy_bonus: object = False,
    ref_logits: object = None,
    old_logps: object = None,
    one_id: bool = False,
) -> Scoring[A]:
    """Unless the function takes only `one_id` for each token, the ids may have a last axis K."""
    refuse_unknown(keywords, KNOWN_TO_SCORING[operands.source])
    options = checked_softmax(**{name: keywords[name] for name in SOFTMAX_OPTIONS if name in keywords})
    like = operands.inputs.scores
    ids = checks.array(xp, "action_ids", action_ids, "integer", like)
    score_ids = None
    if not one_id and ids.ndim == like.ndim and ids.shape[0] == like.shape[0]:
        several = parse_score_ids(Tokens(xp, like, tuple(ids.shape[:-1]), packed=False), "action_ids", ids)
        score_ids, ids = ("action_ids", several), first_of(xp, several if ids.ndim == 3 else several[0])
    offset = _offset(operands, ids, keywords.get("logits_offset"), packed=False)
    vocab_size = _vocab_size(options["vocab_size"], operands.columns)
    read = checks.reads_values(xp, keywords.get("check"), [like, ids, mask, *keywords.values()])
    tokens = Tokens(xp, like, tuple(ids.shape), packed=False)
    batch = Batch(mask=tokens.mask("mask", mask, read), old_logps=tokens.floats("old_logps", old_logps))
    batch = _with_sampling(tokens, batch, ids, score_ids, keywords, vocab_size, read)
    inputs, reference = _batched_inputs(operands, parse_reference(xp, operands, ref_logits, {}, options["vocab_size"]))
    softmax = _softmax(options["softcap"], options["logit_scale"], vocab_size, offset, entropy)
    head = head_options(
        xp, operands, keywords, "always" if flag("entropy_bonus", entropy_bonus) else "perhaps" if entropy else "never"
    )
    return Scoring(operands.source, inputs, reference, batch, softmax, tokens.shape, keywords.get("backend"), head)


def _check_combination(
    operands: Operands[A], given: Mapping[str, object], objective: Objective, has_ref_logits: bool
) -> None:
    check_reference(operands.source, given, objective, has_ref_logits)
    has_rewards, has_advantages = given.get("rewards") is not None, given.get("advantages") is not None
    if has_rewards and has_advantages:
        raise ValueError("Pass exactly one of rewards and advantages, got both.")
    if not (has_rewards or has_advantages or objective.needs_reference or callable(objective.surrogate)):
        raise ValueError("Pass exactly one of rewards and advantages, got neither. To distil without them, pass beta.")
    groupings = {name: given.get(name) for name in ("samples_per_prompt", "group_boundaries")}
    if has_rewards:
        require_one_grouping(**groupings)
    elif unused := [name for name, value in groupings.items() if value is not None]:
        problem = "has no effect on advantages. Drop it" if has_advantages else "there are none. Pass them, or drop it"
        raise ValueError(f"{unused[0]} groups rewards, and {problem}.")
    if operands.source == "logps" and operands.inputs.entropy is None and objective.needs_entropy:
        raise ValueError("entropy_coef and return_entropy need entropy. Get it from token_logps_and_entropy.")
    for name in ("extras", "score_ids"):
        if given.get(name) is not None and not callable(objective.surrogate):
            raise ValueError(
                f"{name} has no effect with surrogate={objective.surrogate!r}. Drop it, or pass a function."
            )
    name, shape = operands.name, operands.inputs.scores.shape
    if given.get("cu_seqlens") is None and not _has_batch_axis(operands):
        raise ValueError(f"{name} has no batch axis, got shape {list(shape)}. Pass cu_seqlens, or add a batch axis.")
    if given.get("cu_seqlens") is not None and _has_batch_axis(operands) and shape[0] != 1:
        raise ValueError(
            f"With cu_seqlens, {name} must be one packed row, got shape {list(shape)}. "
            "Drop cu_seqlens, or flatten the batch axis into the tokens."
        )


def _refuse_division_by_zero(xp: Framework[A], mask: A | None, tokens: int, check: object) -> None:
    """A denominator of 0 is rare, and comes from a count on the host, so this read is worth its sync."""
    readable = mask is not None and (check is None or check) and not xp.is_traced([mask])
    if tokens and (mask is None or (readable and xp.to_numpy(mask).any())):
        raise ValueError("denominator must be above 0 if any token is active, got 0. Count those tokens in it.")


def _against_reference(
    xp: Framework[A], scoring: Scoring[A], objective: Objective, given: Mapping[str, object]
) -> tuple[Scoring[A], Scoring[A] | None]:
    """The fields `scoring` and `ref_scoring` of a request that has the reference's logits or head."""
    if scoring.head is None and not objective.kl_is_exact:
        return scoring, None
    softmax, batch, (softcap, logit_scale) = scoring.softmax, scoring.batch, reference_tail(given, objective)
    own = _softmax(softcap, logit_scale, softmax.vocab_size, softmax.offset, False)
    if objective.kl_is_exact:
        scale = None if logit_scale == softmax.logit_scale else logit_scale / softmax.logit_scale
        reference = RefSoftmax(objective.kl_estimator == "exact_forward", own.softcap, scale)
        return scoring._replace(softmax=softmax._replace(reference=reference)), None
    shape = present(batch.actions).shape
    rows = batch.for_scoring()._replace(mask=checks.active(xp, batch.mask, batch.cu_seqlens, shape[1]), score_ids=None)
    head = present(scoring.head)._replace(entropy_slope="never")
    alone = Scoring("head", present(scoring.reference), None, rows, own, tuple(shape), scoring.backend, head)
    return scoring._replace(reference=None), alone


def parse_loss(
    xp: Framework[A],
    operands: Operands[A],
    given: Mapping[str, object],
    ref_logits: object = None,
    global_sequences: int | None = None,
) -> Request[A]:
    """`given` holds the other arguments by name. Groups cover `global_sequences`, by default this batch."""
    refuse_unknown(given, KNOWN_TO_LOSS[operands.source])
    objective = Objective(**{name: value for name, value in given.items() if name in OPTION_NAMES})  # type: ignore[arg-type]
    _check_combination(operands, given, objective, ref_logits is not None)
    like, packed, ids, offset = operands.inputs.scores, given.get("cu_seqlens") is not None, None, 0
    if operands.source != "logps":
        ids = checks.array(xp, "action_ids", given.get("action_ids"), "integer", like)
        offset = _offset(operands, ids, given.get("logits_offset"), packed)
    tokens = Tokens(xp, like, tuple(like.shape if ids is None else ids.shape), packed)
    vocab_size = _vocab_size(objective.vocab_size, operands.columns)
    read = checks.reads_values(xp, given.get("check"), [like, *given.values()])

    mask = tokens.mask("completion_mask", given.get("completion_mask"), read)
    sequences, cu_seqlens = tokens.shape[0], None
    if packed:
        cu_seqlens = checks.packing(xp, given["cu_seqlens"], like, tokens.shape[-1], read)
        sequences = cu_seqlens.shape[0] - 1

    advantages = tokens.per_token_or_sequence("advantages", given.get("advantages"), sequences)
    groups: Groups[A] = Groups()
    if advantages is not None:
        rewards, advantages_shape = None, tuple(cast(A, given["advantages"]).shape)
    elif given.get("rewards") is None:
        rewards, advantages_shape, advantages = None, (sequences,), xp.zeros((sequences,), "float32", like)
    else:
        rewards, advantages_shape = checks.array(xp, "rewards", given["rewards"], "real", like), (sequences,)
        checks.require_shape("rewards", rewards, (sequences,), "one for each sequence")
        count = sequences if global_sequences is None else global_sequences
        groups = parse_groups(xp, count, given.get("samples_per_prompt"), given.get("group_boundaries"), like, read)
        rewards = checks.nan_unless(xp, groups.valid, xp.precise(xp.constant(rewards)))

    score_ids, extras = None, {}
    if given.get("score_ids") is not None:
        score_ids = "score_ids", parse_score_ids(tokens, "score_ids", given["score_ids"])
    if given.get("extras") is not None:
        extras = tokens.extras(given["extras"], sequences, None if score_ids is None else cast(A, given["score_ids"]))
    if SCORE_LOGPS in extras:
        raise ValueError(f"extras cannot hold {SCORE_LOGPS!r}, which score_ids gives the surrogate. Rename it.")
    batch = Batch(
        mask=mask,
        old_logps=tokens.floats("old_logps", given.get("old_logps")),
        ref_logps=tokens.floats("ref_logps", given.get("ref_logps")),
        advantages=advantages,
        weights=tokens.per_token_or_sequence("token_weights", given.get("token_weights"), sequences),
        cu_seqlens=cu_seqlens,
        rewards=rewards,
        boundaries=groups.boundaries,
        extras=tuple(extras.values()) or None,
    )
    inputs, reference = _batched_inputs(
        operands, parse_reference(xp, operands, ref_logits, given, objective.vocab_size)
    )
    if ids is not None:
        batch = _with_sampling(tokens, batch, ids, score_ids, given, vocab_size, read)
    if isinstance(objective.denominator, float) and objective.denominator == 0:
        active = checks.active(xp, mask, cu_seqlens, tokens.shape[-1])
        _refuse_division_by_zero(xp, active, prod(tokens.shape), given.get("check"))
    entropy = objective.needs_entropy or inputs.entropy is not None
    softmax = _softmax(objective.softcap, objective.logit_scale, vocab_size, offset, entropy)
    numbers = [x if x is None or isinstance(x, float) else xp.coefficient(x, like) for x in objective.coefficients()]
    head = head_options(xp, operands, given, "always" if objective.has_entropy_bonus else "never")
    scoring = Scoring(operands.source, inputs, reference, batch, softmax, tokens.shape, given.get("backend"), head)
    scoring, ref_scoring = (scoring, None) if reference is None else _against_reference(xp, scoring, objective, given)
    names = tuple(extras) if score_ids is None else (SCORE_LOGPS, *extras)
    return Request(
        scoring,
        objective,
        Coefficients._make(numbers),
        groups,
        flag("single_pass", given.get("single_pass", operands.source == "head")),
        advantages_shape,
        CustomSurrogate(objective.surrogate, names) if callable(objective.surrogate) else None,
        ref_scoring,
    )
