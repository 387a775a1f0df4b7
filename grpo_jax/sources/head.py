"""The linear head's loops in JAX: tokens are packed into chunks of fixed sizes, whose number the device decides."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from grpo_jax import arrays
from grpo_jax.semantics.arguments.requests import Scoring
from grpo_jax.semantics.axes import Axes
from grpo_jax.semantics.carried import ChunkLogits, ChunkMatrix, Exponentials, HeldChunk, LogitGradient
from grpo_jax.semantics.formulas.fused import padded_shape
from grpo_jax.semantics.kernels.head import Chunk, Linear
from grpo_jax.semantics.records import Backward, Gradients, Inputs, RowStats, present
from grpo_jax.semantics.sources.head.first_matmul import FirstMatmul
from grpo_jax.semantics.sources.head.loops import Consume, Phase, Produce, Total
from grpo_jax.semantics.sources.head.plan import HeadPlan, plan_head

LEAST_CHUNK_TOKENS = 1536
ROW_MULTIPLE = 256  # the fused matmul pads a chunk to this
SMALL_CHUNK_TOKENS = 1024  # shapes are static, so what is left over takes these rather than a whole chunk
WALK_TOKENS, RUN_IDS, RUN_WEIGHTS = 4096, 16384, 33 << 20  # the most of each in a block; 33 suits 132 multiprocessors
MOST_WHOLE_BLOCKS = 6  # of tokens in one block, beyond which its run of ids would be too short
NEARLY_ALL = 0.9


def plan_for(scoring: Scoring[Array], axes: Axes[Array], can_fuse: bool) -> HeadPlan:
    """A held chunk needs no float32 dW, and so may be twice as large."""
    tokens = math.prod(scoring.inputs.scores.shape[:2]) // (axes.degree("batch") * axes.degree("token"))
    usual, large = (plan_head(arrays.xp, scoring, axes, tokens, n * LEAST_CHUNK_TOKENS, can_fuse) for n in (1, 2))
    return large._replace(prefers_hold=True) if large.fused and large.one_chunk and axes.degree("batch") == 1 else usual


def _padded(x: Array, *sizes: int, fill: float = 0) -> Array:
    """Along its last axes."""
    padding = [(0, size - own) for size, own in zip(sizes, x.shape[-len(sizes) :], strict=True)]
    return jnp.pad(x, [(0, 0)] * (x.ndim - len(sizes)) + padding, constant_values=fill)


def operands(head: Linear[Array], plan: HeadPlan) -> Linear[Array]:
    (hidden, weight, bias), dtype = head, head.hidden.dtype
    ids, width = padded_shape(*weight.shape) if plan.fused else weight.shape
    bias = None if bias is None else _padded(bias.astype(jnp.float32 if plan.float32_logits else dtype), ids)
    return Linear(_padded(hidden, width), _padded(weight.astype(dtype), ids, width), bias)


def logits(head: Linear[Array], plan: HeadPlan) -> Array:
    dtype, precision = (jnp.float32, lax.Precision.HIGHEST) if plan.float32_logits else (None, None)
    out = jnp.einsum("nh,vh->nv", head.hidden, head.weight, precision=precision, preferred_element_type=dtype)
    return out if head.bias is None else out + head.bias


def product(a: Array, b: Array) -> Array:
    return jnp.dot(a, b, preferred_element_type=jnp.float32)


def accumulator(shape: tuple[int, ...], like: Array, rounds: bool) -> Array:
    return jnp.zeros(shape, like.dtype if rounds else jnp.float32)


def add_product(total: Array, a: Array, b: Array, start: Array | int) -> Array:
    """Without the barrier, XLA would fuse the code that makes `b` into a matmul of its own making."""
    new = jnp.dot(a, lax.optimization_barrier(b), preferred_element_type=total.dtype)
    return new if isinstance(start, int) else total + new  # only a chunk that has no others starts at a known place


def _tokens(first: FirstMatmul[Array], index: Array, exchanges: bool, read: object) -> Chunk[Array]:
    axes, count = first.axes, (index < len(index)).sum(dtype=jnp.int32)
    # All devices must make the same collectives and, in Pallas's interpreter, the same kernel calls.
    if (exchanges and axes.degree("vocabulary") > 1) or first.kernels.interpreted:
        count = axes.gather(axes.gather([count[None]], "token", 0), "batch", 0)[0].max()
    return Chunk(arrays.varying_like(index, (first.head, first.batch, read)), count, first.actions.shape, 0)


def select(
    first: FirstMatmul[Array], mask: Array | None, live: Array | None, phase: Phase, read: object
) -> list[Chunk[Array]]:
    return [_tokens(first, x, phase != "backward", read) for x in first.kernels.partition(first.actions, mask, live)[0]]


def over_chunks(
    tokens: Chunk[Array],
    size: int,
    produce: Produce[Array],
    stats: RowStats[Array],
    consume: Consume[Array, Total] | None,
    total: Total,
) -> tuple[RowStats[Array], Total]:
    slots, count = len(tokens.indices), jnp.asarray(tokens.filled)
    state = arrays.varying_like((stats, total), tokens.indices)
    if not slots:
        return state

    def visit(first_row: Array | int, rows: int, state: tuple[RowStats[Array], Total]) -> tuple[RowStats[Array], Total]:
        # A chunk that would overhang is moved back, with the repeated rows empty.
        start = first_row if isinstance(first_row, int) else jnp.minimum(first_row, slots - rows)
        places = start + jnp.arange(rows, dtype=jnp.int32)
        index = jnp.where(places >= first_row, lax.dynamic_slice_in_dim(tokens.indices, start, rows), slots + places)
        stats, matrix = produce(chunk := tokens._replace(indices=index, start=start), state[0])
        return stats, state[1] if consume is None else consume(chunk, stats, present(matrix), state[1])

    if consume is not None and slots <= size:  # the least of a few sizes that has room, so that nothing is summed
        sizes = sorted({min(max(SMALL_CHUNK_TOKENS, -(-slots // part)), slots) for part in (4, 2, 1)})
        outgrown = sum(jnp.int32(count > rows) for rows in sizes)  # custom_partitioning may refuse a constant array
        return lax.switch(outgrown, [partial(visit, 0, rows) for rows in sizes], state)
    even = -(-slots // (-(-slots // size) * ROW_MULTIPLE)) * ROW_MULTIPLE  # as few chunks, with less padding
    large, done = min(size, even, slots), 0 * count
    small = min(max(SMALL_CHUNK_TOKENS, large // 4), large)
    if large > small:
        chunks = count // large + (count % large > large - small // 2)
        state, done = lax.fori_loop(0, chunks, lambda i, x: visit(i * large, large, x), state), chunks * large
    # From the end, so that a chunk which was moved back holds nothing over its neighbour's rows.
    chunks = (count - done + small - 1) // small
    return lax.fori_loop(0, chunks, lambda i, x: visit(done + (chunks - 1 - i) * small, small, x), state)


def hold(
    first: FirstMatmul[Array], tokens: Chunk[Array], stats: RowStats[Array]
) -> tuple[RowStats[Array], HeldChunk[Array]]:
    """The result has the axes of the tokens and of the caller's weight, so that all shards' make up global arrays."""
    plan, shard, rows, kind = first.plan, first.shard, len(tokens.indices), first.plan.hold_for("hold")
    dtype = jnp.float32 if kind == "logits" and plan.float32_logits else first.head.hidden.dtype
    matrix = jnp.zeros((rows, len(first.head.weight)), dtype)
    held = ChunkLogits(matrix) if kind == "logits" else Exponentials(matrix, jnp.zeros(rows, jnp.float32))

    def keep(chunk: Chunk[Array], _: RowStats[Array], own: ChunkMatrix[Array], held: Total) -> Total:
        return jax.tree.map(lambda whole, part: _padded(part, *whole.shape), held, own)

    stats, held = over_chunks(tokens, rows, partial(first.score, kind), stats, keep, held)
    tiles = held.matrix[:, : shard.tiles * shard.padded_width].reshape(rows, shard.tiles, shard.padded_width)
    carried = HeldChunk(held._replace(matrix=tiles[..., : shard.width].reshape(rows, shard.columns)), tokens.indices)
    return stats, jax.tree.map(lambda x: x.reshape(*tokens.shape, *x.shape[1:]), carried)


def resume(first: FirstMatmul[Array], carried: HeldChunk[Array], read: object) -> tuple[Chunk[Array], Produce[Array]]:
    shard, rows, fill = first.shard, carried.indices.size, -jnp.inf if isinstance(carried.held, ChunkLogits) else 0
    held, index = jax.tree.map(lambda x: x.reshape(rows, *x.shape[2:]), carried)
    tiles = _padded(held.matrix.reshape(rows, shard.tiles, shard.width), shard.padded_width, fill=fill)
    matrix = tiles.reshape(rows, shard.tiles * shard.padded_width)
    held = held._replace(matrix=_padded(matrix, len(first.head.weight), fill=fill))

    def produce(chunk: Chunk[Array], stats: RowStats[Array]) -> tuple[RowStats[Array], ChunkMatrix[Array]]:
        return stats, jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, chunk.start, len(chunk.indices)), held)

    return _tokens(first, index, False, (read, carried)), produce


def _even_runs(ids: int, most: int) -> int:
    """The ids of each. The last run overlaps its neighbour by a few."""
    runs = -(-ids // max(most, 256))
    return min(-(-ids // (256 * runs)) * 256, ids)


def _block(first: FirstMatmul[Array]) -> tuple[int, int]:
    """The tokens and ids of a block."""
    (ids, width), chunk_tokens = first.head.weight.shape, first.plan.chunk_tokens
    most = min(RUN_IDS, RUN_WEIGHTS // max(width, 1), 16 * chunk_tokens)
    return min(WALK_TOKENS, 4 * chunk_tokens), _even_runs(ids, most)


def walk_bytes(first: FirstMatmul[Array], tokens: int) -> int:
    (rows, ids), width, size = _block(first), first.head.hidden.shape[2], first.head.hidden.itemsize
    logit_bytes = size + 4 * (first.plan.float32_logits and not first.plan.fused and size < 4)
    return 4 * width * tokens + (4 + size) * width * (rows + ids) + logit_bytes * rows * ids


def walk(
    first: FirstMatmul[Array], tokens: Chunk[Array], done: Backward[Array], like: Inputs[Array | None]
) -> Gradients[Array]:
    """If nearly all tokens have a slope, each block takes them all. The device then never waits for the host to read
    their number, and the matmuls add up dH themselves.
    """
    (rows, size), slots = _block(first), len(tokens.indices)
    in_blocks = partial(_walk, first, tokens, done, like, rows, size)
    if first.axes.sums_parameters or slots > MOST_WHOLE_BLOCKS * rows:
        return in_blocks()  # where devices sum their runs, all must have the same ones
    size = _even_runs(len(first.head.weight), min(rows * size // slots, size))
    return lax.cond(
        tokens.filled >= NEARLY_ALL * slots, partial(_walk, first, tokens, done, like, None, size), in_blocks
    )


def _walk(
    first: FirstMatmul[Array],
    tokens: Chunk[Array],
    done: Backward[Array],
    like: Inputs[Array | None],
    rows: int | None,
    size: int,
) -> Gradients[Array]:
    """A bias of -inf rules out the overlap and the vocabulary's padding, whose places only the device knows."""
    (hidden, weight, bias), softmax = first.head, first.shard.softmax
    of_all = None if rows else first.rows_of(tokens, done)
    runs, own_softmax = -(-len(weight) // size), softmax._replace(vocab_size=size)

    def run_from_the_end(number: Array, totals: Gradients[Array]) -> Gradients[Array]:
        own_start = (runs - 1 - number) * size
        start = jnp.minimum(own_start, len(weight) - size)
        ids, own = start + jnp.arange(size), partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=size)
        offsets = jnp.zeros((), hidden.dtype) if bias is None else own(bias)
        run = Linear(hidden, own(weight), jnp.where((ids >= own_start) & (ids < softmax.vocab_size), offsets, -jnp.inf))

        def in_run(columns: Array) -> Array:
            return jnp.where((columns >= own_start) & (columns < softmax.vocab_size), columns - start, -1)

        def recompute(chunk: Chunk[Array], stats: RowStats[Array]) -> tuple[RowStats[Array], LogitGradient[Array]]:
            states, known, sparse = of_all or first.rows_of(chunk, done)
            known = known._replace(batch=known.batch._replace(actions=in_run(present(known.batch.actions))))
            sparse = None if sparse is None else sparse._replace(columns=in_run(sparse.columns))
            return stats, LogitGradient(first.gradient(run._replace(hidden=states), known, sparse, own_softmax, 0))

        def add(
            chunk: Chunk[Array], stats: RowStats[Array], block: ChunkMatrix[Array], sums: Gradients[Array]
        ) -> Gradients[Array]:
            gradient, (of_states, of_weight, of_bias, _) = block.matrix, sums
            states = first.kernels.take(chunk, hidden) if of_all is None else of_all[0]
            if of_states is not None and rows is None:
                of_states += product(gradient, run.weight)
            elif of_states is not None:  # behind a barrier, so that the sum is one pass over these rows, in place
                new = lax.optimization_barrier(product(gradient, run.weight))
                new += lax.dynamic_slice_in_dim(of_states, chunk.start, len(states))
                of_states = lax.dynamic_update_slice_in_dim(of_states, new, chunk.start, 0)
            of_bias = None if of_bias is None else of_bias + gradient.sum(0, jnp.float32)
            return Inputs(of_states, add_product(present(of_weight), gradient.T, states, chunk.start), of_bias)

        sums = Inputs(totals.scores, *jax.tree.map(lambda x: jnp.zeros((size, *x.shape[1:]), jnp.float32), totals[1:]))
        if rows is None:
            sums = add(tokens, *recompute(tokens, done.stats), sums)
        else:
            sums = over_chunks(tokens, rows, recompute, done.stats, add, sums)[1]

        def put(total: Array, part: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(total, first.axes.over_tokens(part).astype(total.dtype), start, 0)

        return Inputs(sums.scores, *jax.tree.map(put, totals[1:], sums[1:]))

    of_states = None if like.scores is None else jnp.zeros((len(tokens.indices), weight.shape[1]), jnp.float32)
    of_bias = None if like.bias is None else jnp.zeros(len(weight), jnp.float32)
    totals = Inputs(of_states, jnp.zeros(weight.shape, present(like.weight).dtype), of_bias)
    return lax.fori_loop(0, runs, run_from_the_end, arrays.varying_like(totals, tokens.indices))
