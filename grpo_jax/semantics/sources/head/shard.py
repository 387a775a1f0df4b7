"""One device's rows of a linear head's weight, as a small head of their own, whose kernels know of no other."""

from typing import Generic

from grpo_jax.semantics.axes import Axes
from grpo_jax.semantics.formulas.fused import TILE_COLUMNS
from grpo_jax.semantics.formulas.softmax import EXCLUDED
from grpo_jax.semantics.kernels.head import Linear
from grpo_jax.semantics.namespace import A, Ops
from grpo_jax.semantics.records import Batch, Gradients, Inputs, Softmax, present
from grpo_jax.semantics.sources.interface import map_gradients


class Shard(Generic[A]):
    """If the vocabulary is reduced whole, it changes nothing.

    For the same bits at every degree, the fused matmul's tiles must begin anew with each tile of the vocabulary, so
    each of those is padded. A bias of -inf rules out that padding, and the vocabulary's own.
    """

    def __init__(self, xp: Ops[A], axes: Axes[A], columns: int, softmax: Softmax, fused: bool) -> None:
        self.xp, self.axes, self.whole, self.tiles = xp, axes, not axes.tiles, axes.tiles or 1
        self.first, self.columns, self.vocab_size = axes.first_column(columns), columns, softmax.vocab_size
        self.width = columns // self.tiles
        self.padded_width = self.width + (-self.width % TILE_COLUMNS if fused and axes.fixed_tiles else 0)
        # Under shard_map one program serves all shards, and where each begins is not known yet.
        end = self.first + columns if isinstance(self.first, int) else columns * axes.degree("vocabulary")
        self.holds_padding = end > softmax.vocab_size
        vocab_size = softmax.vocab_size if self.whole else self.tiles * self.padded_width
        self.softmax = softmax._replace(offset=0, vocab_size=vocab_size)

    def _padded(self, x: A) -> A:
        if self.padded_width == self.width:
            return x
        tiles = x.reshape((self.tiles, self.width, -1))
        return self.xp.pad_rows(tiles, 0, self.padded_width).reshape((self.tiles * self.padded_width, *x.shape[1:]))

    def head(self, inputs: Inputs[A]) -> Linear[A]:
        xp, weight = self.xp, present(inputs.weight)
        if self.whole or (self.padded_width == self.width and not self.holds_padding):
            return Linear(inputs.scores, weight, inputs.bias)
        real = xp.arange(self.columns, weight) + self.first < self.vocab_size
        weight = xp.where(real[:, None], weight, 0.0) if self.holds_padding else weight
        bias = 0.0 if inputs.bias is None else self._padded(inputs.bias)
        return Linear(inputs.scores, self._padded(weight), xp.where(self._padded(real), bias, EXCLUDED))

    def batch(self, batch: Batch[A]) -> Batch[A]:
        """With each action as its column here."""
        return batch if self.whole else batch._replace(actions=self.columns_of(present(batch.actions)))

    def columns_of(self, ids: A) -> A:
        """-1 for those of other devices."""
        if self.whole:
            return ids
        columns = ids - self.first
        own = (columns >= 0) & (columns < self.columns)
        if self.padded_width != self.width:
            columns = columns + columns // self.width * (self.padded_width - self.width)
        return self.xp.where(own, columns, -1)

    def _unpadded(self, gradient: A, x: A) -> A:
        if self.padded_width != self.width:
            tiles = gradient[: self.tiles * self.padded_width].reshape(
                (self.tiles, self.padded_width, *gradient.shape[1:])
            )
            gradient = tiles[:, : self.width].reshape((self.columns, *gradient.shape[1:]))
        return _trimmed(gradient, x)

    def gradients(self, padded: Gradients[A], inputs: Inputs[A]) -> Gradients[A]:
        """Those of the inputs, from those of `head` as it was multiplied."""
        of_hidden = None if padded.scores is None else self.axes.over_columns(_trimmed(padded.scores, inputs.scores))
        return map_gradients(self._unpadded, padded._replace(scores=None), inputs)._replace(scores=of_hidden)


def _trimmed(gradient: A, x: A) -> A:
    return gradient if gradient.shape == x.shape else gradient[tuple(map(slice, x.shape))]
