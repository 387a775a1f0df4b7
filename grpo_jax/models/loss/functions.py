"""The two public functions."""

import dataclasses
from collections.abc import Collection, Hashable, Sequence
from typing import Any, Unpack

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from grpo_jax.keywords import ArrayLike, HeadLossKeywords, LinearScoringKeywords
from grpo_jax.linear import linear_grpo_loss, linear_token_logps
from grpo_jax.models.forward import Model
from grpo_jax.models.layouts import Forward, Head, PyTree, Slots, Trees, rows_of
from grpo_jax.models.loss.arguments import Arguments, Keywords, on_host, parse
from grpo_jax.models.loss.preflight import require_the_same_arguments
from grpo_jax.models.loss.results import in_callers_order, whole_result
from grpo_jax.models.placement import placement_of
from grpo_jax.semantics import host
from grpo_jax.semantics.arguments.keywords import KNOWN_TO_LOSS, KNOWN_TO_SCORING, refuse_unknown
from grpo_jax.semantics.functions.models import refuse_taken, silent_rows
from grpo_jax.semantics.result import GRPOLossResult

_TAKEN_KEYWORDS = {
    "ref_model": "Pass the reference's parameters as ref_params, and ref_forward if its function differs.",
    "model_inputs": "forward gets only ids and positions. Bind other arrays to it with jax.tree_util.Partial.",
    "layout": "The layout is always the tree. For padded rows, call linear_grpo_loss on your hidden states.",
    **dict.fromkeys(("dp_group", "tp_group"), "Shard params, or pass mesh and data_axes."),
}


@dataclasses.dataclass(frozen=True)
class _Loss:
    options: tuple[tuple[str, Any], ...]

    def __call__(
        self, head: Head, given: tuple[Keywords, tuple[Forward, PyTree] | None], trees: Trees
    ) -> tuple[Array, GRPOLossResult[Array]]:
        keywords, reference = given
        if reference is not None:
            names = "ref_hidden", "ref_weight", "ref_bias"
            keywords = keywords | dict(zip(names, trees.head(*reference), strict=False))
        result = linear_grpo_loss(head.hidden, head.weight, bias=head.bias, **dict(self.options), **keywords)
        return result.loss, result


@dataclasses.dataclass(frozen=True)
class _Logps:
    options: tuple[tuple[str, Any], ...]

    def __call__(self, head: Head, given: Keywords, _: Trees) -> tuple[None, Array]:
        options = {name: value for name, value in self.options if name in KNOWN_TO_SCORING["head"]}
        return None, linear_token_logps(head.hidden, head.weight, bias=head.bias, **options, **given)


def _check_keywords(keywords: Collection[str], known: Collection[str]) -> None:
    refuse_taken(keywords, "ref_params", _TAKEN_KEYWORDS)
    refuse_unknown(keywords, known)


def model_grpo_loss_and_grad(
    forward: Forward,
    params: PyTree,
    input_ids: ArrayLike,
    attention_mask: ArrayLike | None = None,
    *,
    completion_mask: ArrayLike,
    old_logps: ArrayLike | None = None,
    rewards: ArrayLike | None = None,
    ref_params: PyTree = None,
    ref_forward: Forward | None = None,
    max_tokens: int | None = None,
    mesh: Mesh | None = None,
    data_axes: Hashable | Sequence[Hashable] = None,
    **keywords: Unpack[HeadLossKeywords],
) -> tuple[GRPOLossResult[Array], PyTree]:
    """`grpo_loss` of the logits that a model gives each row alone, and its gradient in `params`.

    A prefix that rows share is computed once, their padding is not computed, and a row that can have no gradient gets
    no backward pass. The logits are never built. Call this outside `jit`: it cuts the batch into passes of a few
    shapes, and compiles those itself. `provenance` has how many tokens were computed.

    Args:
        forward: `forward(params, ids, positions, attend)`, with `ids` and `positions` as `[R, N]`. It returns the
            hidden states `[R, N, H]` and the output layer's weight `[V, H]`, and perhaps its bias. For attention it
            calls `attend(query, key, value, **options)`, with `[R, N, heads, D]` and the options of `tree_attention`.
            Pass the same function at every step. Bind frozen weights to it with `jax.tree_util.Partial`.
        params: Any pytree. The gradient has its structure, dtypes and shardings.
        input_ids: `[B, L]`, each prompt followed by its completion. With `cu_seqlens` it is `[1, N]`, like every
            per-token argument, and holds the sequences end to end.
        attention_mask: `[B, L]`, with 0 at padding, which may lie anywhere.
        completion_mask: `[B, T]`, for the last T positions of `input_ids`. So are all other per-token arguments and
            results. Do not shift any of them.
        ref_params: The reference of the KL term, or a teacher. It runs on the same trees, without a gradient.
        ref_forward: Its function, if that is not `forward`.
        max_tokens: The most tokens of a pass on one shard, which bounds the memory. The default is 12,288, or one and
            a half times the longest row if that is more.
        mesh: By default that of `params`, of `input_ids` or of `jax.set_mesh`.
        data_axes: The axes whose shards each get a tree, R in all. By default those that split the rows of
            `input_ids`. If none does, those that split no parameter or are named data, dp, fsdp or batch.
        **keywords: Those of `linear_grpo_loss`, such as `advantages`, `beta`, `kl_estimator` and `temperature`.

    Raises:
        ValueError: If `forward` mixes tokens outside `attend`, or numbers them itself.
        LossContractError: If the mesh's processes were given different arguments.
    """
    _check_keywords(keywords, KNOWN_TO_LOSS["head"])
    if ref_forward is not None and ref_params is None:
        raise ValueError("ref_forward needs ref_params. If it has no parameters of its own, pass ref_params=().")
    batch = {"input_ids": input_ids, "attention_mask": attention_mask, "completion_mask": completion_mask}
    passed = {**batch, "old_logps": old_logps, "rewards": rewards, **keywords}
    given, placement = on_host((forward, params, ref_params), passed), placement_of(params, input_ids, mesh, data_axes)
    require_the_same_arguments(placement, {**passed, "max_tokens": max_tokens})
    rows = rows_of(*map(given.get, (*batch, "cu_seqlens")))
    model, reference = Model(forward, params, placement, given.get("backend")), None
    if ref_params is not None:
        try:
            reference = Model(ref_forward or forward, ref_params, placement, model.backend).forward, ref_params
        except Exception as error:
            error.add_note("The model in question is that of ref_params.")
            raise
    request = parse(given, model.vocabulary, reference is not None)
    arguments = Arguments.of(request, given, rows, reference is not None)

    def given_for(slots: Slots) -> object:
        return arguments.for_loss(slots), reference

    run = model.run(
        _Loss(arguments.options),
        rows,
        given_for,
        max_tokens=max_tokens,
        differentiate=True,
        silent=silent_rows(host.xp, request, request.scoring.batch, rows),
    )
    return whole_result(run, request, len(rows.lengths)), run.gradients


def model_token_logps(
    forward: Forward,
    params: PyTree,
    input_ids: ArrayLike,
    attention_mask: ArrayLike | None = None,
    *,
    completion_mask: ArrayLike,
    cu_seqlens: Sequence[int] | ArrayLike | None = None,
    max_tokens: int | None = None,
    mesh: Mesh | None = None,
    data_axes: Hashable | Sequence[Hashable] = None,
    **keywords: Unpack[LinearScoringKeywords],
) -> Array:
    """The log-probability of each of the last T tokens of `input_ids`: `[B, T]` in float32, and 0 where masked.

    The arguments are those of `model_grpo_loss_and_grad`, with the keywords of `linear_token_logps`. The result has no
    gradient, and is meant for old and reference log-probabilities.
    """
    _check_keywords(keywords, KNOWN_TO_SCORING["head"])
    batch = {"input_ids": input_ids, "attention_mask": attention_mask, "completion_mask": completion_mask}
    passed = {**batch, "cu_seqlens": cu_seqlens, **keywords}
    given, placement = on_host((forward, params), passed), placement_of(params, input_ids, mesh, data_axes)
    require_the_same_arguments(placement, {**passed, "max_tokens": max_tokens})
    rows = rows_of(*map(given.get, (*batch, "cu_seqlens")))
    model = Model(forward, params, placement, given.get("backend"))
    request = parse({**given, "advantages": np.zeros(given["completion_mask"].shape)}, model.vocabulary, False)
    arguments = Arguments.of(request, given, rows, False)
    run = model.run(_Logps(arguments.options), rows, arguments.for_scoring, max_tokens=max_tokens, differentiate=False)
    places = [slots.tokens for slots in run.slots]
    return jax.device_put(in_callers_order(run.outputs, places, request.scoring.token_shape))
