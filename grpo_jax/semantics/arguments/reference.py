"""The reference policy as logits or as a second head, checked, and brought to the policy's number of columns."""

from collections.abc import Mapping
from math import inf

from grpo_jax.semantics.arguments import checks
from grpo_jax.semantics.arguments.operands import Operands, from_head
from grpo_jax.semantics.arguments.options import Objective
from grpo_jax.semantics.arguments.validators import number
from grpo_jax.semantics.namespace import A, Framework
from grpo_jax.semantics.records import Inputs, map_arrays, present

HEAD_NAMES = ("ref_hidden", "ref_weight", "ref_bias")
TAIL_NAMES = ("ref_logit_scale", "ref_softcap")
_REFERENCES = {"logits": "ref_logits", "head": "ref_hidden and ref_weight"}


def check_reference(source: str, given: Mapping[str, object], objective: Objective, has_logits: bool) -> None:
    """That there is one where it is needed, and only one."""
    remedy = _REFERENCES.get(source)
    of_head = [name for name in (*HEAD_NAMES, *TAIL_NAMES) if given.get(name) is not None] if source == "head" else []
    if of_head and (missing := [name for name in HEAD_NAMES[:2] if name not in of_head]):
        raise ValueError(f"{of_head[0]} belongs to a second head, which needs {' and '.join(missing)} too.")
    has_whole, has_logps = has_logits or bool(of_head), given.get("ref_logps") is not None
    if has_whole and has_logps:
        raise ValueError(f"Got both {'ref_logits' if has_logits else 'ref_hidden'} and ref_logps. Pass one of them.")
    if objective.kl_is_exact and not has_whole and (has_logps or objective.needs_reference):
        remedy = f"Pass {remedy}" if remedy else "Call grpo_loss with ref_logits, or linear_grpo_loss with ref_hidden"
        raise ValueError(
            f"kl_estimator={objective.kl_estimator!r} needs the reference's whole distribution, which ref_logps cannot "
            f"give. {remedy}, or choose an estimator such as 'k3'."
        )
    if not has_whole and not has_logps and objective.needs_reference:
        remedy = f"{remedy} or ref_logps" if remedy else "ref_logps"
        raise ValueError(f"beta needs a reference policy. Pass {remedy}, or drop it.")


def reference_tail(given: Mapping[str, object], objective: Objective) -> tuple[float | None, float]:
    """The reference's cap and logit scale."""
    cap, scale = given.get("ref_softcap"), given.get("ref_logit_scale")
    cap = objective.softcap if cap is None else number("ref_softcap", cap, above=0.0, finite=False)
    scale = objective.logit_scale if scale is None else number("ref_logit_scale", scale, above=0.0)
    return None if cap == inf else cap, scale


def _require_vocabulary(name: str, theirs: int, own: int, columns: int, vocab_size: int | None) -> None:
    """`own` is this rank's share of the policy's `columns`."""
    if theirs != own != columns:
        raise ValueError(
            f"{name} covers {theirs} ids on this rank, and the policy {own}. Pad both vocabularies to one size before "
            "sharding them alike, and pass the real size as vocab_size."
        )
    if theirs != own and (vocab_size is None or vocab_size > theirs):
        raise ValueError(
            f"{name} covers {theirs} ids, and the policy {own}. If they share a tokenizer and differ only in padding, "
            f"pass its size, which is at most {min(theirs, own)}, as vocab_size."
        )


def _with_columns(xp: Framework[A], x: A, axis: int, columns: int) -> A:
    """Cut or padded. The difference lies past `vocab_size`, and so is never read."""
    if x.shape[axis] >= columns:
        return x if x.shape[axis] == columns else x[:columns] if axis == 0 else x[..., :columns]
    shape = list(x.shape)
    shape[axis] = columns - shape[axis]
    return xp.concatenate([x, xp.zeros(tuple(shape), xp.dtype_name(x), x)], axis)


def parse_reference(
    xp: Framework[A], operands: Operands[A], ref_logits: object, given: Mapping[str, object], vocab_size: int | None
) -> Inputs[A] | None:
    """Without a gradient, and shaped as the caller has the policy."""
    like = operands.inputs.scores
    if ref_logits is not None:
        logits = xp.constant(checks.array(xp, "ref_logits", ref_logits, "logits", like))
        if logits.ndim != like.ndim or logits.shape[:-1] != like.shape[:-1]:
            checks.require_shape("ref_logits", logits, like.shape, f"like {operands.name}")
        _require_vocabulary("ref_logits", logits.shape[-1], like.shape[-1], operands.columns, vocab_size)
        return Inputs(_with_columns(xp, logits, -1, like.shape[-1]))
    if given.get("ref_hidden") is None:
        return None
    checks.array(xp, "ref_hidden", given["ref_hidden"], "logits", like)
    head = from_head(xp, given["ref_hidden"], given["ref_weight"], given.get("ref_bias"), "ref_")
    (hidden, weight, bias, _), columns = map_arrays(xp.constant, head.inputs), present(operands.inputs.weight).shape[0]
    checks.require_shape("ref_hidden", hidden, (*like.shape[:-1], hidden.shape[-1]), "a state for each row of hidden")
    _require_vocabulary("ref_weight", head.columns, columns, operands.columns, vocab_size)
    return Inputs(hidden, *[None if x is None else _with_columns(xp, x, 0, columns) for x in (weight, bias)])
