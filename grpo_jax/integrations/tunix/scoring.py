"""Our `compute_per_token_logps`, the source of old, reference and current log-probabilities.

Tunix divides by the temperature in the logits' dtype, and our kernels in float32. In bfloat16 the two differ by
more than GSPO's clip range, so all three must come from one function. Tunix's own is therefore replaced by a switch,
which calls ours for our policy loss, and the original for everything else.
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

from grpo_jax import token_logps_and_entropy
from grpo_jax.arrays import is_traced
from grpo_jax.integrations.tunix.forward import ModelTokens, ScoringOptions, from_head, run_to_head
from grpo_jax.integrations.tunix.tree import OnTree, Scorer
from grpo_jax.integrations.tunix.unknown import unknown_arguments
from grpo_jax.models import Head, OtherHead

Scores: TypeAlias = Array | tuple[Array, Array]
"""The log-probabilities, and the entropy if that was asked for."""

_tunixs_own = common.compute_per_token_logps
_SIGNATURE = inspect.signature(_tunixs_own)


class _Caller(NamedTuple):
    """What the adapter tells this module through the code of Tunix that lies between them."""

    mask: Array | None = None
    scores: tuple[Array, Array] | None = None
    tree: OnTree | None = None


_caller: ContextVar[_Caller | None] = ContextVar("caller", default=None)


@contextlib.contextmanager
def our_scoring(
    *, mask: Array | None = None, scores: tuple[Array, Array] | None = None, tree: OnTree | None = None
) -> Iterator[None]:
    """Tunix's calls in this block are ours. They skip the tokens outside `mask`, or are answered with `scores`."""
    token = _caller.set(_Caller(mask, scores, tree))
    try:
        yield
    finally:
        _caller.reset(token)


def _by_our_kernels(
    head: Head | OtherHead, rows: slice, ids: Array, mask: Array | None, options: ScoringOptions
) -> tuple[Array, Array]:
    if isinstance(head, Head):
        return from_head(head._replace(hidden=head.hidden[:, rows]), ids, mask, options, len(ids))
    warnings.warn(
        f"The model's logits {head.reason}, so grpo-loss scores the logits and not the hidden states.", stacklevel=2
    )
    return token_logps_and_entropy(head.logits_at(rows), ids, mask, temperature=options.temperature or 1.0)


@functools.partial(jax.jit, static_argnames="options")
def score(
    graphdef: nnx.GraphDef, state: nnx.State, tokens: ModelTokens, mask: Array | None, options: ScoringOptions
) -> Scores:
    """`compute_per_token_logps`, with 0 outside `mask`."""
    head = run_to_head(graphdef, state, tokens, options.pad_id, options.eos_id)
    if options.chunk_size and isinstance(head, OtherHead):
        warnings.warn(
            f"The model's logits {head.reason}, so with a chunk_size Tunix's own code scores them.", stacklevel=2
        )
        return _tunixs_own(graphdef, state, **tokens._asdict(), **options._asdict())
    # Without a prompt, as in a packed row, nothing predicts the first token.
    skip = 0 if tokens.prompt_tokens.shape[1] else 1
    ids = tokens.completion_tokens[:, skip:]
    rows = slice(-ids.shape[1] - 1, -1)  # from the end, as a model may put positions of its own first
    scores = _by_our_kernels(head, rows, ids, None if mask is None else mask[:, skip:], options)
    logps, entropy = (jnp.pad(x, [(0, 0), (skip, 0)]) for x in scores)
    results = (logps, entropy) if options.return_entropy else logps
    return lax.stop_gradient(results) if options.stop_gradient else results


def compute_per_token_logps(*arguments: object, **keywords: object) -> Scores:
    """Tunix's function of this name, with the same arguments and results, scored as `grpo_loss_fn` scores."""
    call, caller = _SIGNATURE.bind(*arguments, **keywords), _caller.get() or _Caller()
    if caller.scores is not None:
        return caller.scores
    call.apply_defaults()
    given = call.arguments
    tokens = ModelTokens(**{name: x for name, x in given.items() if name in ModelTokens._fields})
    options = ScoringOptions(**{name: x for name, x in given.items() if name in ScoringOptions._fields})
    defaults = {name: parameter.default for name, parameter in _SIGNATURE.parameters.items()}
    if unknown := unknown_arguments(
        given, {"graphdef", "state", *ModelTokens._fields, *ScoringOptions._fields}, defaults
    ):
        warnings.warn(f"grpo-loss cannot use {', '.join(unknown)}, so Tunix scores these tokens.", stacklevel=2)
        return _tunixs_own(**given)
    graphdef, state = given["graphdef"], given["state"]
    if caller.tree is not None and options.stop_gradient and not is_traced(jax.tree.leaves((state, tokens))):
        scorer = Scorer(options, tokens.completion_tokens.shape)
        if (scored := caller.tree.score((graphdef, state, nnx.State({})), tokens, None, scorer)) is not None:
            return scored.scores if options.return_entropy else scored.scores[0]
    return score(graphdef, state, tokens, caller.mask, options)


@functools.wraps(_tunixs_own, updated=())
def _switch(*arguments: object, **keywords: object) -> Scores:
    return (_tunixs_own if _caller.get() is None else compute_per_token_logps)(*arguments, **keywords)


def install() -> None:
    """Also covers the modules that have already imported the function by name."""
    for module in list(sys.modules.values()):
        if inspect.ismodule(module) and vars(module).get("compute_per_token_logps") is _tunixs_own:
            vars(module)["compute_per_token_logps"] = _switch
