"""Scoring a Tunix model's batch on the tree."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.tree_util import Partial

from grpo_jax.integrations.tunix.attention import TreeMask, prepare
from grpo_jax.integrations.tunix.forward import ModelTokens, ScoringOptions, from_head
from grpo_jax.integrations.tunix.rows import read_tokens
from grpo_jax.models import (
    Attend,
    Head,
    Model,
    OtherHead,
    Program,
    Slots,
    TextRows,
    Trees,
    UnfitForTreeError,
    find_head,
    placement_of,
)

Scores: TypeAlias = tuple[Array, Array]
"""The log-probabilities and the entropy."""
Parts: TypeAlias = tuple[nnx.GraphDef, nnx.State, nnx.State]
"""A model's graph, its frozen state and its trained state."""


def _forward(
    graphdef: nnx.GraphDef, frozen: nnx.State, trained: nnx.State, ids: Array, positions: Array, attend: Attend
) -> Head:
    def logits_of(state: tuple[nnx.State, nnx.State]) -> Array:
        prepare(model := nnx.merge(graphdef, *state))
        return model(ids, positions=positions, cache=None, attention_mask=TreeMask(attend))[0]

    try:
        head = find_head(Program(logits_of, (frozen, trained)))
    except UnfitForTreeError:
        raise
    except Exception as error:  # any that the model raises on padded rows too still reaches the caller
        first_line = str(error).partition("\n")[0][:200]
        cause = "computes with its attention mask" if "TreeMask" in str(error) else f"raises {first_line!r} on a tree"
        raise UnfitForTreeError(f"it {cause}") from error
    if isinstance(head, OtherHead):
        raise UnfitForTreeError(f"its logits {head.reason}")
    return head


@dataclasses.dataclass(frozen=True)
class Scorer:
    """Gives a pass's scores in the batch's shape, with 0 at the tokens of other passes.

    A `loss` of those and of the batch must be a sum over sequences, so that a pass's gradient needs no other's scores.
    """

    options: ScoringOptions
    shape: tuple[int, ...]
    loss: Callable[[Scores, Any], Array] | None = None

    def __call__(self, head: Head, given: tuple[Array, Array, object], _: Trees) -> tuple[Array | None, Scores]:
        tokens, actions, batch = given
        blank, places = jnp.zeros(np.prod(self.shape)), jnp.where(tokens < 0, np.prod(self.shape), tokens)
        found = from_head(head, actions[None], tokens[None] >= 0, self.options, self.shape[0])
        logps, entropy = (blank.astype(x.dtype).at[places].set(x[0], mode="drop").reshape(self.shape) for x in found)
        entropy = entropy if self.options.return_entropy else logps  # which spares computing it
        return None if self.loss is None else self.loss((logps, entropy), batch), (logps, entropy)


class Scored(NamedTuple):
    scores: Scores
    gradients: list[Array] | None  # for the leaves of the trained state
    shares: tuple[float, float]  # of the padded batch's tokens that were computed, and that had a backward pass


@dataclasses.dataclass
class OnTree:
    """One learner's use of the tree."""

    data_axes: Hashable
    said: set[str] = dataclasses.field(default_factory=set)

    def say_once(self, subject: str, reason: str) -> None:
        if (message := f"grpo-loss runs {subject} on padded rows, and not on the tree: {reason}.") not in self.said:
            self.said.add(message)
            warnings.warn(message, stacklevel=2)

    def score(
        self,
        parts: Parts,
        tokens: ModelTokens,
        mask: Array | None,
        scorer: Scorer,
        batch: object = None,
        silent: Callable[[TextRows], np.ndarray | None] = lambda rows: None,
    ) -> Scored | None:
        """None if the model or the batch needs padded rows.

        No pass has more tokens than a shard of the padded batch, so Tunix's settings still bound the memory.
        """
        (graphdef, frozen, trained), (count, width) = parts, tokens.completion_tokens.shape
        placement, subject = placement_of(parts, tokens.completion_tokens), "this model"
        if placement.mesh is not None:
            axes = tuple(name for name in jax.tree.leaves(self.data_axes) if name in placement.mesh.axis_names)
            placement = dataclasses.replace(placement, data=axes)
        width += tokens.prompt_tokens.shape[1]

        def given_for(slots: Slots) -> object:
            return slots.tokens.astype(np.int32), slots.actions.astype(np.int32), batch

        try:
            model, subject = Model(Partial(_forward, graphdef, frozen), trained, placement), "some batches"
            run = model.run(
                scorer,
                rows := read_tokens(tokens, mask, scorer.options.pad_id),
                given_for,
                width=width if tokens.segment_ids is None else None,
                max_tokens=-(-count // placement.shards) * width,
                differentiate=not scorer.options.stop_gradient,
                silent=silent(rows),
            )
        except UnfitForTreeError as error:
            self.say_once(subject, error.reason)
            return None
        scores = functools.reduce(lambda a, b: (a[0] + b[0], a[1] + b[1]), run.outputs)
        gradients = None if run.gradients is None else jax.tree.leaves(run.gradients)
        return Scored(scores, gradients, (run.tokens / (count * width), run.backward_tokens / (count * width)))
