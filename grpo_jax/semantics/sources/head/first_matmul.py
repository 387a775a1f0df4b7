"""From a chunk's hidden states to its logits: their statistics in a forward pass, their gradient in a backward pass."""

from collections.abc import Callable
from math import prod
from typing import Generic, NamedTuple

from grpo_jax.semantics.axes import Axes
from grpo_jax.semantics.carried import ChunkLogits, Exponentials, LogitGradient
from grpo_jax.semantics.kernels.head import Chunk, HeadKernels, Hold, Linear, Merged, Unfinished
from grpo_jax.semantics.namespace import A
from grpo_jax.semantics.objective import SinglePass
from grpo_jax.semantics.records import Backward, Batch, RowStats, Softmax, present
from grpo_jax.semantics.sources.head.plan import HeadPlan
from grpo_jax.semantics.sources.head.shard import Shard


class FirstMatmul(NamedTuple, Generic[A]):
    """`head` and `batch` are the shard's. `actions` and `softmax` are those of the whole vocabulary."""

    kernels: HeadKernels[A]
    logits: Callable[[Linear[A], HeadPlan], A]  # the library's matmul
    plan: HeadPlan
    axes: Axes[A]
    shard: Shard[A]
    head: Linear[A]
    batch: Batch[A]
    actions: A
    softmax: Softmax

    def score(
        self, hold: Hold, chunk: Chunk[A], stats: RowStats[A]
    ) -> tuple[RowStats[A], ChunkLogits[A] | Exponentials[A] | None]:
        kernels, shard, own = self.kernels, self.shard, self.shard.softmax
        rows = of_all = kernels.gather(chunk, self.head, self.batch, own, hold == "exponentials")
        if not shard.whole:
            rows = rows if rows.guesses is None else rows._replace(guesses=self._agreed(chunk, rows.guesses))
            of_all = rows._replace(actions=kernels.take(chunk, self.actions))
        if self.plan.fused:
            fused, rounded = present(kernels.fused_matmul), not self.plan.float32_logits
            tiles, matrix = fused.multiply(self.head, rows, chunk.filled, own, rounded, hold)
            merged = Merged(
                chunk, self._gathered(chunk, fused.combine(tiles, rows, own, self.axes.tiles)), of_all.batch
            )
            if matrix is None or rows.guesses is None:
                return fused.finish(stats, merged, self.softmax, None)[0], None if matrix is None else ChunkLogits(
                    matrix
                )
            unfinished = Unfinished(matrix, tiles, rows.actions, rows.guesses, own.vocab_size)
            return fused.finish(stats, merged, self.softmax, unfinished)
        logits = self.logits(self.head._replace(hidden=rows.states), self.plan)
        if shard.whole:
            found = kernels.row_stats(logits[None], rows.batch, own)
        else:
            tiles = kernels.tile_stats(logits[None], rows.batch, own, 0, shard.tiles)
            found = kernels.merge_tiles(self._gathered(chunk, tiles), of_all.batch, self.softmax)
        return kernels.put_stats(chunk, stats, found), None if hold == "nothing" else ChunkLogits(logits)

    def single_pass(
        self, early: SinglePass[A], chunk: Chunk[A], stats: RowStats[A]
    ) -> tuple[RowStats[A], LogitGradient[A]]:
        """The library's logits of whole rows, which the kernel for logits then reads only once."""
        kernels, (c, plan) = self.kernels, early
        states = kernels.gather(chunk, self.head, self.batch, self.shard.softmax, False).states
        logits = self.logits(self.head._replace(hidden=states), self.plan)
        batch, unshifted = kernels.take_all(chunk, self.batch), plan._replace(softmax=self.shard.softmax)
        found, gradient = kernels.single_pass(logits[None], batch, c, unshifted, True)
        return kernels.put_stats(chunk, stats, found), LogitGradient(gradient[0])

    def rows_of(self, chunk: Chunk[A], done: Backward[A]) -> tuple[A, Backward[A]]:
        """The chunk's hidden states, and all else that the gradient of its logits depends on."""
        rows = self.kernels.gather(chunk, self.head, self.batch, self.shard.softmax, False)
        return rows.states, Backward(rows.batch, *self.kernels.take_all(chunk, (done.stats, done.slopes)))

    def gradient(self, run: Linear[A], rows: Backward[A], softmax: Softmax, first_column: int) -> A:
        """Of the logits of those rows at a run of ids. The statistics are known, so this exchanges nothing."""
        kernels, plan = self.kernels, self.plan
        if plan.fused:
            return present(kernels.fused_matmul).gradient(run, rows, softmax, first_column, not plan.float32_logits)
        gradient = kernels.row_gradient(self.logits(run, plan)[None], rows, softmax, first_column, True)
        return kernels.xp.cast_like(gradient[0], run.hidden)

    def recompute(self, done: Backward[A], chunk: Chunk[A], stats: RowStats[A]) -> tuple[RowStats[A], LogitGradient[A]]:
        states, rows = self.rows_of(chunk, done)
        return stats, LogitGradient(self.gradient(self.head._replace(hidden=states), rows, self.shard.softmax, 0))

    def _agreed(self, chunk: Chunk[A], guesses: A) -> A:
        """Only the device that has an action's row of the weight can make its guess."""
        xp = self.kernels.xp
        return xp.amax(self._gathered(chunk, xp.broadcast_to(guesses, (self.shard.tiles, guesses.shape[0]))), 0)

    def _gathered(self, chunk: Chunk[A], tiles: A) -> A:
        """All devices' parts of an array with tiles on its first axis and tokens on its last."""
        *others, tokens = tiles.shape
        if chunk.slots <= tokens:
            return self.axes.gather([tiles], "vocabulary", 0)[0]
        padded = self.kernels.xp.pad_rows(tiles.reshape((prod(others), tokens, 1)), 0, chunk.slots)
        return self.axes.gather([padded.reshape((*others, chunk.slots))], "vocabulary", 0)[0][..., :tokens]
