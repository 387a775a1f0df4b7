"""The differentiable arguments of each source, and a head's own options, checked."""

from collections.abc import Mapping
from typing import Generic, NamedTuple

from grpo_jax.semantics.arguments import checks
from grpo_jax.semantics.arguments.validators import LossContractError, integer
from grpo_jax.semantics.namespace import A, Framework
from grpo_jax.semantics.records import EntropySlope, Inputs, SourceName


class Operands(NamedTuple, Generic[A]):
    source: SourceName
    name: str  # the public name of `inputs.scores`
    inputs: Inputs[A]  # shaped as the caller has them
    columns: int  # of the whole vocabulary, with its padding


def from_logits(xp: Framework[A], name: str, logits: object) -> Operands[A]:
    scores = checks.array(xp, name, logits, "logits")
    if scores.ndim not in (2, 3) or scores.shape[-1] == 0:
        raise ValueError(f"{name} must have shape [B, T, V] or [N, V] with V > 0, got {list(scores.shape)}.")
    return Operands("logits", name, Inputs(xp.asarray(scores)), scores.shape[-1])


def from_head(xp: Framework[A], hidden: object, weight: object, bias: object, prefix: str = "") -> Operands[A]:
    """`prefix` begins the arguments' names."""
    states = checks.array(xp, f"{prefix}hidden", hidden, "logits")
    if states.ndim not in (2, 3):
        raise ValueError(f"{prefix}hidden must have shape [B, T, H] or [N, H], got {list(states.shape)}.")
    matrix = checks.array(xp, f"{prefix}weight", weight, "logits", states)
    if matrix.ndim != 2 or matrix.shape[1] != states.shape[-1]:
        raise ValueError(
            f"{prefix}weight must have shape [V, {states.shape[-1]}] to match {prefix}hidden, got "
            f"{list(matrix.shape)}. Transpose an [H, V] kernel."
        )
    if matrix.shape[0] == 0:
        raise ValueError(
            f"{prefix}weight has no rows. A vocabulary, and each shard of one, needs at least one: pad it."
        )
    vector = None
    if bias is not None:
        vector = xp.asarray(checks.array(xp, f"{prefix}bias", bias, "logits", states))
        checks.require_shape(f"{prefix}bias", vector, (matrix.shape[0],), "[V]")
    return Operands("head", "hidden", Inputs(xp.asarray(states), xp.asarray(matrix), vector), matrix.shape[0])


class HeadOptions(NamedTuple):
    float32_logits: bool
    chunk_tokens: int | None
    entropy_slope: EntropySlope
    num_vocab_tiles: int | None


def head_options(
    xp: Framework[A], operands: Operands[A], keywords: Mapping[str, object], entropy_slope: EntropySlope
) -> HeadOptions | None:
    if operands.source != "head":
        return None
    dtype, chunk_tokens = keywords.get("logits_dtype"), keywords.get("chunk_tokens")
    name, own = None if dtype is None else xp.name_of_dtype(dtype), xp.dtype_name(operands.inputs.scores)
    if dtype is not None and name not in ("float32", own):
        raise ValueError(
            f"logits_dtype must be None, which rounds the logits to the matmul's {own}, or 'float32', as that "
            f"string or as the dtype of hidden's own framework; got {dtype!r}."
        )
    chunk = None if chunk_tokens is None else integer("chunk_tokens", chunk_tokens, 1)
    tiles = None if (given := keywords.get("num_vocab_tiles")) is None else integer("num_vocab_tiles", given, 1)
    if tiles is not None and operands.columns % tiles:
        raise LossContractError(
            f"num_vocab_tiles={tiles} must divide the weight's {operands.columns} rows. Pad them to "
            f"{-(-operands.columns // tiles) * tiles}, and pass the real size as vocab_size."
        )
    return HeadOptions(name == "float32", chunk, entropy_slope, tiles)


def from_logps(xp: Framework[A], logps: object, entropy: object) -> Operands[A]:
    scores = checks.array(xp, "logps", logps, "floating")
    if scores.ndim not in (1, 2):
        raise ValueError(f"logps must have shape [B, T], or [N] with cu_seqlens, got {list(scores.shape)}.")
    entropies = None
    if entropy is not None:
        entropies = xp.asarray(checks.array(xp, "entropy", entropy, "floating", scores))
        checks.require_shape("entropy", entropies, scores.shape, "like logps")
    return Operands("logps", "logps", Inputs(xp.asarray(scores), entropy=entropies), 0)
