"""The two public functions."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Unpack, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from grpo_jax.semantics.arguments.keywords import KNOWN_TO_LOSS, KNOWN_TO_SCORING, refuse_unknown
from grpo_jax.semantics.arguments.requests import Request
from grpo_jax.semantics.distributed.preflight import Report, run_and_exchange
from grpo_jax.semantics.functions.models import refuse_taken
from grpo_jax.semantics.result import GRPOLossResult
from grpo_torch.distributed.axes import Group
from grpo_torch.distributed.ranks import ProcessGroup
from grpo_torch.keywords import HeadLossKeywords, LinearScoringKeywords
from grpo_torch.models.batch import ModelBatch, read_batch
from grpo_torch.models.forward import score_model
from grpo_torch.models.loss.arguments import check_loss, check_scoring, silent_rows
from grpo_torch.models.loss.reference import RefModel, check_ref_model, loss_against, run_reference
from grpo_torch.models.loss.router import with_router_loss
from grpo_torch.models.model import Model
from grpo_torch.models.moving import Mover, Prompts, groups_span
from grpo_torch.models.packing import Keywords, moved
from grpo_torch.models.passes import LayoutName
from grpo_torch.models.randomness import RandomState, active_rates
from grpo_torch.models.scorers import Scorer
from grpo_torch.models.wrappers import Wrapping

_TAKEN_KEYWORDS = {
    "position_ids": "Pass it as model_inputs={'position_ids': ...}.",
    "tp_group": "For a head that is split by vocabulary, call linear_grpo_loss on the model's hidden states.",
    "reduce_hidden_grad": "It belongs to tp_group.",
}


def _check_keywords(keywords: Collection[str], known: Collection[str]) -> None:
    refuse_taken(keywords, "a ref_model", _TAKEN_KEYWORDS)
    try:
        refuse_unknown(keywords, known)
    except TypeError as error:
        raise TypeError(f"{error} A keyword for the model goes in the dict model_inputs.") from None


def _read(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: object,
    model_inputs: Mapping[str, object] | None,
    given: Keywords,
) -> tuple[Model, ModelBatch, Keywords]:
    policy, mask = Model(model), given["completion_mask"]
    batch = read_batch(policy, input_ids, attention_mask, mask, model_inputs, given.get("cu_seqlens"))
    return policy, batch, moved(given, batch.device)


def _refuse_noise(model: Model, function: str | None, compared: str) -> None:
    """The pass drew random numbers. If nothing names their use, another thread did, or they changed nothing."""
    names = {module: name for name, module in model.outer.named_modules()}
    rates = [f"{names[module]}.{name} is {getattr(module, name):g}" for module, name in active_rates(model.modules)]
    if cause := next(iter(rates), function and f"it calls {function}"):
        raise ValueError(
            f"model has active dropout or noise ({cause}), so it would differ from {compared} even with the same "
            "weights, and on-policy tokens would be clipped or penalised. Set its dropout rates to 0, those of LoRA "
            "too, or call model.eval()."
        )


def _whole_batch(reports: Iterable[Report], rank: int, device: torch.device) -> tuple[Tensor, int]:
    """All ranks' rewards, and where this rank's begin."""
    lists = [cast(list[float], report["rewards"]) for report in reports]
    rewards = torch.tensor([x for own in lists for x in own], dtype=torch.float64, device=device)
    return rewards, sum(map(len, lists[:rank]))


@torch.compiler.disable
def model_grpo_loss(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    completion_mask: Tensor,
    model_inputs: Mapping[str, object] | None = None,
    layout: LayoutName | None = None,
    old_logps: Tensor | None = None,
    rewards: Tensor | None = None,
    ref_model: RefModel | None = None,
    dp_group: ProcessGroup = None,
    preflight: bool = True,
    **keywords: Unpack[HeadLossKeywords],
) -> GRPOLossResult[Tensor]:
    """`grpo_loss` of the logits that `model` gives each row alone, wherever that row's padding lies.

    Padding is not computed, a prefix that rows share is computed once, and a row that can have no gradient gets no
    backward pass. The logits are never built, unless the model does more to them than scale and cap them. One warning
    tells of each saving that is lost. `provenance` has the layout, its reason, and how many tokens were computed.

    Args:
        model: A causal language model, bare or wrapped in PEFT, DDP, FSDP, DeepSpeed or `torch.compile`.
        input_ids: `[B, L]`, each prompt followed by its completion. With `cu_seqlens` it is `[1, N]`, like every
            per-token argument, and holds the sequences end to end.
        attention_mask: `[B, L]`, with 0 at padding.
        completion_mask: `[B, T]`, for the last T positions of `input_ids`. So are all other per-token arguments and
            results. Do not shift any of them.
        model_inputs: Further keywords for the model, such as `pixel_values` or `position_ids`.
        layout: `"tree"` takes all three savings, and `"padded"` only the last. None is the tree wherever it is right.
        ref_model: The reference of the KL term, or a teacher, with the same tokenizer. It runs without gradients or
            dropout. `"base"` is `model`, a PEFT model, with its adapters off.
        dp_group: The ranks that share the batch. If a wrapper averages the model's gradients over them,
            `loss.backward()` still leaves the whole batch's. A group that lies on several of them is computed on one.
        **keywords: Those of `linear_grpo_loss`, such as `advantages`, `beta`, `kl_estimator` and `temperature`.
    """
    named = {"completion_mask": completion_mask, "old_logps": old_logps, "rewards": rewards}
    ranks = Group(dp_group, dp_group.rank(), dp_group.size()) if isinstance(dp_group, dist.ProcessGroup) else Group()

    def read() -> tuple[tuple[Model, ModelBatch, Keywords, Request[Tensor]], Report]:
        _check_keywords(keywords, KNOWN_TO_LOSS["head"])
        everything = {**named, **keywords, "dp_group": dp_group, "preflight": preflight}
        policy, batch, given = _read(model, input_ids, attention_mask, model_inputs, everything)
        request = check_loss(policy, batch, given, ref_model is not None)
        if ref_model is not None:
            check_ref_model(ref_model, policy, batch)
        if ranks.alone:
            return (policy, batch, given, request), {}
        prompts = Prompts.of(batch, keywords.get("samples_per_prompt"))
        return (policy, batch, given, request), {
            "rewards": [] if rewards is None else rewards.tolist(),
            "prompts": prompts,
        }

    mover = None
    if ranks.handle is None or ranks.alone:
        (policy, batch, given, request), _ = read()
        all_rewards, first = given["rewards"], 0
    else:  # so that all ranks raise if one would, and know the rewards of a group that spans them
        (policy, batch, given, request), reports = run_and_exchange(
            read, lambda report: {f"DP rank {rank}": x for rank, x in enumerate(ranks.gather_objects(report))}
        )
        all_rewards, first = (None, 0) if rewards is None else _whole_batch(reports.values(), ranks.rank, batch.device)
        if groups_span([cast(Prompts, report["prompts"]) for report in reports.values()]):
            mover = Mover(ranks.handle, batch.device)

    silent = silent_rows(request, batch, given, all_rewards, first) if torch.is_grad_enabled() else None
    averaged = 1 if ranks.handle is None else Wrapping(policy).averaged_ranks(ranks.handle)
    exact = request.objective.kl_is_exact
    reference = None if ref_model is None else run_reference(ref_model, policy, batch, given, layout, exact, mover)

    def loss(scorer: Scorer) -> GRPOLossResult[Tensor]:
        return scorer.loss(given) if reference is None else loss_against(reference, scorer, given)

    compared = [name for name in ("old_logps", "ref_logps") if given.get(name) is not None]
    compared += [] if ref_model is None else ["ref_model"]
    random_state = RandomState(batch.device) if compared else None
    scored = score_model(policy, batch, loss, layout=layout, silent=silent, mover=mover, is_collective=not ranks.alone)
    if random_state is not None and random_state.has_advanced():
        _refuse_noise(policy, scored.probe.noise, compared[0])
    provenance = {
        **scored.scores.provenance,
        "layout": scored.layout.name,
        "layout_reason": scored.layout.reason,
        "model_tokens": scored.tokens,
        "backward_tokens": scored.backward_tokens,
        **(reference.provenance if reference else {}),
    }
    result = dataclasses.replace(scored.scores, provenance=provenance)
    if (aux_loss := scored.output.aux_loss) is not None:
        result = with_router_loss(result, aux_loss, policy.router_coefficient(), request, batch.rows, ranks.handle)
    if averaged > 1 and result.loss.requires_grad:
        result.loss.register_hook(lambda gradient: gradient * averaged)
    return result


@torch.compiler.disable
def model_token_logps(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    completion_mask: Tensor,
    model_inputs: Mapping[str, object] | None = None,
    layout: LayoutName | None = None,
    cu_seqlens: Sequence[int] | Tensor | None = None,
    **keywords: Unpack[LinearScoringKeywords],
) -> Tensor:
    """The log-probability of each of the last T tokens of `input_ids`: `[B, T]` in float32, and 0 where masked.

    The arguments are those of `model_grpo_loss`, with the keywords of `linear_token_logps`. The result is
    differentiable, so call this under `torch.no_grad()` for old and reference log-probabilities.
    """
    _check_keywords(keywords, KNOWN_TO_SCORING["head"])
    named = {"completion_mask": completion_mask, "cu_seqlens": cu_seqlens}
    policy, batch, given = _read(model, input_ids, attention_mask, model_inputs, {**keywords, **named})
    check_scoring(policy, batch, given)
    return score_model(policy, batch, lambda scorer: scorer.logps(given), layout=layout).scores
