"""Replaces `tunix.rl.common.compute_per_token_logps`, the source of old, reference and current log-probabilities.

Tunix divides by the temperature in the logits' dtype, and our kernels in float32. In bfloat16 the two differ by
more than GSPO's clip range, so all three must come from one function.

A call that serves one of Tunix's own losses keeps its full logits and Tunix's softmax. Only its rounding is ours, so
that it agrees with every other call.
"""

import contextlib
import functools
import inspect
import sys
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from tunix.rl import common

from grpo_jax import linear_token_logps_and_entropy, token_logps_and_entropy
from grpo_jax.integrations.tunix.forward import Tokens, run_to_head
from grpo_jax.integrations.tunix.head import LinearHead, OtherHead, float32_logits
from grpo_jax.integrations.tunix.unknown import unknown_arguments
from grpo_jax.sources.chunks import default_chunk_tokens

Scores: TypeAlias = Array | tuple[Array, Array]
"""The log-probabilities, and the entropy or the logits if either was asked for."""

_tunixs_own = common.compute_per_token_logps
_SIGNATURE = inspect.signature(_tunixs_own)


class Options(NamedTuple):
    """The static arguments of `compute_per_token_logps`."""

    pad_id: int
    eos_id: int
    temperature: float | None = 1.0
    stop_gradient: bool = True
    return_entropy: bool = False
    return_logits: bool = False
    chunk_size: int = 0


class _Caller(NamedTuple):
    """What the adapter tells this module through the code of Tunix that lies between them."""

    ours: bool
    mask: Array | None
    temperature: float | None


_caller: ContextVar[_Caller | None] = ContextVar("caller", default=None)


@contextlib.contextmanager
def scoring_for(*, ours: bool, mask: Array | None = None, temperature: float | None = None) -> Iterator[None]:
    """Says whether the calls in this block serve our policy loss.

    They skip the tokens outside `mask`, and use `temperature` unless they name one.
    """
    token = _caller.set(_Caller(ours, mask, temperature))
    try:
        yield
    finally:
        _caller.reset(token)


def _by_our_kernels(
    head: LinearHead | OtherHead, rows: slice, ids: Array, mask: Array | None, options: Options
) -> tuple[Array, Array]:
    temperature = options.temperature or 1.0  # 0 means greedy sampling
    if isinstance(head, OtherHead):
        warnings.warn(f"{head.reason}, so grpo-loss scores the logits and not the hidden states.", stacklevel=2)
        return token_logps_and_entropy(head.logits_at(rows), ids, mask, temperature=temperature)
    chunk_tokens = options.chunk_size * len(ids)
    return linear_token_logps_and_entropy(
        head.hidden[:, rows],
        head.weight,
        ids,
        mask,
        bias=head.bias,
        temperature=temperature,
        logit_scale=head.logit_scale,
        softcap=head.softcap,
        logits_dtype=head.logits_dtype,
        chunk_tokens=chunk_tokens if 0 < chunk_tokens < default_chunk_tokens(head.weight.shape[1]) else None,
    )


def _by_tunixs_softmax(head: LinearHead | OtherHead, rows: slice, ids: Array, options: Options) -> tuple[Array, Array]:
    logits = float32_logits(head, rows) / (options.temperature or 1.0)
    logps = common.selective_log_softmax(logits, ids)
    if options.return_entropy:
        return logps, common.compute_entropy_from_logits(logits)
    return logps, logits.astype(head.returned_dtype)


@functools.partial(jax.jit, static_argnames=("options", "ours"))
def score(
    graphdef: nnx.GraphDef, state: nnx.State, tokens: Tokens, mask: Array | None, options: Options, ours: bool = True
) -> Scores:
    """`compute_per_token_logps`, with 0 outside `mask`. `ours` is False if it serves one of Tunix's own losses."""
    head = run_to_head(graphdef, state, tokens, options.pad_id, options.eos_id, separate_sequences=ours)
    if options.chunk_size and isinstance(head, OtherHead):
        if ours:
            warnings.warn(f"{head.reason}, so with a chunk_size Tunix's own code scores them.", stacklevel=2)
        given = {name: value for name, value in options._asdict().items() if name in _SIGNATURE.parameters}
        return _tunixs_own(graphdef, state, **tokens._asdict(), **given)
    # Without a prompt, as in a packed row, nothing predicts the first token.
    skip = 0 if tokens.prompt_tokens.shape[1] else 1
    ids = tokens.completion_tokens[:, skip:]
    rows = slice(-ids.shape[1] - 1, -1)  # from the end, as a model may put positions of its own first
    if (ours or options.chunk_size) and not options.return_logits:
        scores = _by_our_kernels(head, rows, ids, None if mask is None else mask[:, skip:], options)
    else:
        scores = _by_tunixs_softmax(head, rows, ids, options)
    logps, other = (jnp.pad(x, [(0, 0), (skip, 0), (0, 0)][: x.ndim]) for x in scores)
    results = (logps, other) if options.return_entropy or options.return_logits else logps
    return lax.stop_gradient(results) if options.stop_gradient else results


@functools.wraps(_tunixs_own, updated=())
def compute_per_token_logps(*arguments: object, **keywords: object) -> Scores:
    call, caller = _SIGNATURE.bind(*arguments, **keywords), _caller.get()
    if caller is not None and caller.temperature is not None:
        call.arguments.setdefault("temperature", caller.temperature)
    call.apply_defaults()
    given = call.arguments
    tokens, options = (cls(**{k: v for k, v in given.items() if k in cls._fields}) for cls in (Tokens, Options))
    ours = given["stop_gradient"] if caller is None else caller.ours  # only a loss asks for a gradient
    defaults = {name: parameter.default for name, parameter in _SIGNATURE.parameters.items()}
    if unknown := unknown_arguments(given, {"graphdef", "state", *Tokens._fields, *Options._fields}, defaults):
        if ours:
            warnings.warn(f"grpo-loss cannot use {', '.join(unknown)}, so Tunix scores these tokens.", stacklevel=2)
        return _tunixs_own(**given)
    return score(given["graphdef"], given["state"], tokens, None if caller is None else caller.mask, options, ours)


def install() -> None:
    """Also covers the modules that have already imported the function by name."""
    for module in list(sys.modules.values()):
        if inspect.ismodule(module) and vars(module).get("compute_per_token_logps") is _tunixs_own:
            vars(module)["compute_per_token_logps"] = compute_per_token_logps
