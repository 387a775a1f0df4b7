"""From a chunk's hidden states to its logits: their statistics in a forward pass, their gradient in a backward pass."""

from collections.abc import Callable
from math import prod
from typing import Generic, NamedTuple

from grpo_jax.semantics.axes import Axes
from grpo_jax.semantics.carried import ChunkLogits, ChunkMatrix, Exponentials, LogitGradient, PairedLogits
from grpo_jax.semantics.kernels.head import Chunk, HeadKernels, Hold, Linear, Merged, Unfinished
from grpo_jax.semantics.kernels.score_ids import Sparse
from grpo_jax.semantics.namespace import A
from grpo_jax.semantics.objective import SinglePass
from grpo_jax.semantics.records import Backward, Batch, RowStats, Softmax, present
from grpo_jax.semantics.sources.head.plan import HeadPlan
from grpo_jax.semantics.sources.head.shard import Shard


class FirstMatmul(NamedTuple, Generic[A]):
    """`head`, `reference` and `batch` are the shard's. `actions` and `softmax` are those of the whole vocabulary."""

    kernels: HeadKernels[A]
    logits: Callable[[Linear[A], HeadPlan], A]  # the library's matmul
    plan: HeadPlan
    axes: Axes[A]
    shard: Shard[A]
    head: Linear[A]
    reference: Linear[A] | None
    batch: Batch[A]
    actions: A
    softmax: Softmax

    def score(
        self, hold: Hold, chunk: Chunk[A], stats: RowStats[A]
    ) -> tuple[RowStats[A], ChunkLogits[A] | PairedLogits[A] | Exponentials[A] | None]:
        kernels, shard, own = self.kernels, self.shard, self.shard.softmax
        rows = of_all = kernels.gather(chunk, self.head, self.batch, own, hold == "exponentials")
        if not shard.whole:
            rows = rows if rows.guesses is None else rows._replace(guesses=self._from_owner(chunk, rows.guesses))
            of_all = rows._replace(actions=kernels.take(chunk, self.actions))
        if self.plan.fused:
            fused, rounded = present(kernels.fused_matmul), not self.plan.float32_logits
            needed = "logits" if self.plan.reads_logits else hold
            tiles, matrix = fused.multiply(self.head, rows, chunk.filled, own, rounded, needed)
            all_tiles = self._gathered(chunk, fused.combine(tiles, rows, own, self.axes.tiles))
            merged = Merged(chunk, all_tiles, of_all.batch)
            if matrix is not None and rows.guesses is not None:
                unfinished = Unfinished(matrix, tiles, rows.actions, rows.guesses, own.vocab_size)
                return fused.finish(stats, merged, self.softmax, unfinished)
            stats, _ = fused.finish(stats, merged, self.softmax, None)
        else:
            matrix = self.logits(self.head._replace(hidden=rows.states), self.plan)
            if shard.whole:
                found = kernels.row_stats(matrix[None], rows.batch, own)
            else:
                tiles = kernels.tile_stats(matrix[None], rows.batch, own, 0, shard.tiles)
                found = kernels.merge_tiles(self._gathered(chunk, tiles), of_all.batch, self.softmax)
            stats = kernels.put_all(chunk, stats, found)
        if matrix is None:
            return stats, None
        held = self._held(chunk, matrix)
        if self.plan.reads_logits:
            stats = self._read(chunk, held, rows.batch, of_all.batch, stats)
        return stats, None if hold == "nothing" else held

    def _logits_of(self, head: Linear[A], chunk: Chunk[A]) -> A:
        """By the matmul that `score` would use, so that equal heads have equal logits."""
        kernels, own = self.kernels, self.shard.softmax
        rows = kernels.gather(chunk, head, self.batch, own, False)
        if not self.plan.fused or kernels.xp.dtype_name(head.hidden) != "bfloat16" or not head.hidden.shape[2]:
            return self.logits(head._replace(hidden=rows.states), self.plan)
        fused, rounded = present(kernels.fused_matmul), not self.plan.float32_logits
        return present(fused.multiply(head, rows, chunk.filled, own._replace(entropy=False), rounded, "logits")[1])

    def _held(self, chunk: Chunk[A], logits: A) -> ChunkLogits[A] | PairedLogits[A]:
        if self.reference is None:
            return ChunkLogits(logits)
        return PairedLogits(logits, self._logits_of(self.reference, chunk))

    def _read(
        self,
        chunk: Chunk[A],
        held: ChunkLogits[A] | PairedLogits[A],
        own: Batch[A],
        whole: Batch[A],
        stats: RowStats[A],
    ) -> RowStats[A]:
        """Adds the exact KL and the score ids. The actions of `own` are this shard's, and those of `whole` global."""
        kernels, shard, matrices = self.kernels, self.shard, [x[None] for x in held]
        if stats.divergence is not None:
            if shard.whole:
                divergence = present(kernels.pair_stats(matrices[0], matrices[1], own, shard.softmax).divergence)
            else:
                _, tiles = kernels.pair_tiles(matrices[0], matrices[1], own, shard.softmax, 0, shard.tiles)
                divergence = kernels.merge_pairs(self._gathered(chunk, tiles), whole, self.softmax)
            stats = stats._replace(divergence=kernels.put_all(chunk, stats.divergence, divergence))
        if stats.score_ids is not None:
            ids, found = kernels.take_all(chunk, (present(self.batch.score_ids), RowStats(*stats[:4])))
            picked = [kernels.picked(x, shard.columns_of(ids), 0) for x in matrices]
            if self.axes.degree("vocabulary") > 1:
                picked = [self._from_owner(chunk, x[0].T).T[None] for x in picked]
            at_ids = kernels.score_id_stats(picked, found, whole._replace(score_ids=ids), self.softmax)
            stats = stats._replace(score_ids=kernels.put_all(chunk, stats.score_ids, at_ids))
        return stats

    def single_pass(
        self, early: SinglePass[A], chunk: Chunk[A], stats: RowStats[A]
    ) -> tuple[RowStats[A], LogitGradient[A]]:
        """The library's logits of whole rows, which the kernel for logits then reads only once."""
        kernels, (c, plan) = self.kernels, early
        states = kernels.gather(chunk, self.head, self.batch, self.shard.softmax, False).states
        logits = self.logits(self.head._replace(hidden=states), self.plan)
        batch, unshifted = kernels.take_all(chunk, self.batch), plan._replace(softmax=self.shard.softmax)
        found, gradient = kernels.single_pass(logits[None], batch, c, unshifted, True)
        return kernels.put_all(chunk, stats, found), LogitGradient(gradient[0])

    def split(self, rows: Backward[A]) -> tuple[Backward[A], Sparse[A] | None]:
        """`ScoreIdKernels.split`, with this shard's columns."""
        dense, sparse = self.kernels.split(rows, self.softmax)
        return dense, None if sparse is None else sparse._replace(columns=self.shard.columns_of(sparse.columns))

    def rows_of(self, chunk: Chunk[A], done: Backward[A]) -> tuple[A, Backward[A], Sparse[A] | None]:
        """The chunk's hidden states, and all else that the gradient of its logits depends on."""
        rows = self.kernels.gather(chunk, self.head, self.batch, self.shard.softmax, False)
        ids, stats, slopes = self.kernels.take_all(chunk, (self.batch.score_ids, done.stats, done.slopes))
        return rows.states, *self.split(Backward(rows.batch._replace(score_ids=ids), stats, slopes))

    def gradient(
        self, run: Linear[A], rows: Backward[A], sparse: Sparse[A] | None, softmax: Softmax, first_column: int
    ) -> A:
        """Of the logits of those rows at a run of ids. The statistics are known, so this exchanges nothing."""
        kernels, plan, rounded = self.kernels, self.plan, not self.plan.float32_logits
        if plan.fused:
            gradient = present(kernels.fused_matmul).gradient(run, rows, softmax, first_column, rounded)
        else:
            gradient = kernels.row_gradient(self.logits(run, plan)[None], rows, softmax, first_column, True)[0]
            gradient = kernels.xp.cast_like(gradient, run.hidden)
        return gradient if sparse is None else kernels.overwritten(gradient[None], sparse, first_column, 0)[0]

    def recompute(self, done: Backward[A], chunk: Chunk[A], stats: RowStats[A]) -> tuple[RowStats[A], ChunkMatrix[A]]:
        if self.reference is not None:
            return stats, self._held(chunk, self._logits_of(self.head, chunk))
        states, rows, sparse = self.rows_of(chunk, done)
        gradient = self.gradient(self.head._replace(hidden=states), rows, sparse, self.shard.softmax, 0)
        return stats, LogitGradient(gradient)

    def _from_owner(self, chunk: Chunk[A], x: A) -> A:
        """Values that need a row of the weight, and are -inf on the devices without it. Tokens are the last axis."""
        xp = self.kernels.xp
        return xp.amax(self._gathered(chunk, xp.broadcast_to(x, (self.shard.tiles, *x.shape))), 0)

    def _gathered(self, chunk: Chunk[A], tiles: A) -> A:
        """All devices' parts of an array with tiles on its first axis and tokens on its last."""
        *others, tokens = tiles.shape
        if chunk.slots <= tokens:
            return self.axes.all_tiles(tiles)
        padded = self.kernels.xp.pad_rows(tiles.reshape((prod(others), tokens, 1)), 0, chunk.slots)
        return self.axes.all_tiles(padded.reshape((*others, chunk.slots)))[..., :tokens]
