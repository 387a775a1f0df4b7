"""From a chunk's hidden states to its statistics over the whole vocabulary, of which a device may have a shard."""

import dataclasses
from typing import Generic

from grpo_jax.semantics.axes import Axes
from grpo_jax.semantics.kernels import VocabularyKernels
from grpo_jax.semantics.kernels.objective import masked
from grpo_jax.semantics.namespace import A
from grpo_jax.semantics.records import Held, Hold, RowStats, Softmax, present
from grpo_jax.semantics.sources.head.chunks import Chunk, Chunks
from grpo_jax.semantics.sources.head.plan import HeadPlan
from grpo_jax.semantics.sources.head.shard import Shard


@dataclasses.dataclass(frozen=True)
class FirstMatmul(Generic[A]):
    """A chunk that comes from a backward pass brings its statistics with it, and so exchanges nothing."""

    kernels: VocabularyKernels[A]
    chunks: Chunks[A]
    plan: HeadPlan
    axes: Axes[A]
    shard: Shard[A]
    softmax: Softmax

    def __call__(self, chunk: Chunk[A], hold: Hold) -> tuple[RowStats[A], Held[A] | None]:
        if self.plan.fused:
            return self._fused(chunk, hold)
        kernels, own, logits = self.kernels, self.shard.batch(chunk.batch), self.chunks.logits(chunk.head, self.plan)
        if chunk.stats is not None:
            stats = chunk.stats
        elif self.shard.whole:
            stats = kernels.row_stats(logits[None], own, self.shard.softmax)
        else:
            tiles = kernels.tile_stats(logits[None], own, self.shard.softmax, 0, self.shard.tiles)
            stats = kernels.merge_tiles(self._gathered(tiles, chunk.slots), chunk.batch, self.softmax)
        return stats, None if hold == "nothing" else Held(logits)

    def _fused(self, chunk: Chunk[A], hold: Hold) -> tuple[RowStats[A], Held[A] | None]:
        xp, fused, softmax = self.kernels.xp, present(self.kernels.fused_matmul), self.shard.softmax
        own, stats, guesses = self.shard.batch(chunk.batch), chunk.stats, None
        if hold == "exponentials":
            guesses = self._guesses(chunk, present(own.actions)) if stats is None else stats.top[0]
        tiles, matrix = fused.multiply(chunk.head, own, guesses, softmax, self.plan.float32_logits, hold)
        everyone = tiles
        if stats is None:
            everyone = self._gathered(fused.combine(tiles, own, softmax, self.axes.tiles), chunk.slots)
            # The row of a masked token must be made finite too, which takes its true statistics.
            batch = chunk.batch if guesses is None else chunk.batch._replace(mask=None)
            stats = self.kernels.merge_tiles(everyone, batch, self.softmax)
        if matrix is None or guesses is None:
            return stats, None if matrix is None else Held(matrix)
        picked = None if softmax.softcap is None else everyone[:, 2, 0].sum(0)
        held = fused.finish(matrix, tiles, own, guesses, stats, picked, softmax)
        return RowStats(*(masked(xp, chunk.batch.mask, x) for x in stats)), held

    def _guesses(self, chunk: Chunk[A], actions: A) -> A:
        """Only the device that has an action's row of the weight can make its guess."""
        xp, own = self.kernels.xp, present(self.kernels.fused_matmul).guess(chunk.head, actions, self.shard.softmax)
        if self.shard.whole:
            return own
        return xp.amax(self._gathered(xp.broadcast_to(own, (self.shard.tiles, own.shape[0])), chunk.slots), 0)

    def _gathered(self, tiles: A, slots: int | None) -> A:
        """Of an array with tiles on its first axis and tokens on its last."""
        tokens = tiles.shape[-1]
        if slots is None or slots == tokens:
            return self.axes.gather([tiles], "vocabulary", 0)[0]
        padded = self.kernels.xp.pad_rows(tiles.reshape((-1, tokens, 1)), 0, slots).reshape((*tiles.shape[:-1], slots))
        return self.axes.gather([padded], "vocabulary", 0)[0][..., :tokens]

    def sit_out(self, like: A, hold: Hold, slots: int) -> None:
        """The exchanges of a call in the forward pass, for a chunk that has no token."""
        xp, tiles = self.kernels.xp, self.shard.tiles
        of_guesses, of_stats = (tiles, slots), (tiles, 3 + self.softmax.entropy, 1, slots)
        for shape in (of_guesses, of_stats) if hold == "exponentials" else (of_stats,):
            self._gathered(xp.broadcast_to(xp.scalar(0.0, like), shape), None)
