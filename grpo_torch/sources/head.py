"""The linear head's loops in PyTorch: the host counts the tokens once, and each matmul adds to its total in place."""

import torch
from torch import Tensor

from grpo_jax.semantics.carried import ChunkLogits, Exponentials, HeldChunk
from grpo_jax.semantics.kernels.head import Chunk, Linear
from grpo_jax.semantics.records import Backward, Gradients, Inputs, RowStats, present
from grpo_jax.semantics.sources.head.first_matmul import FirstMatmul
from grpo_jax.semantics.sources.head.loops import Consume, Phase, Produce, Total
from grpo_jax.semantics.sources.head.plan import HeadPlan
from grpo_torch import arrays

LEAST_CHUNK_TOKENS = 2432  # the most that keep a small model's peak under that of a head which recomputes its logits
RUN_IDS = 8192  # each run reads and writes all of the float32 dH


def operands(head: Linear[Tensor], plan: HeadPlan) -> Linear[Tensor]:
    hidden, weight, bias = head.hidden, arrays.cast_like(head.weight, head.hidden), head.bias
    bias = None if bias is None else bias.to(torch.float32 if plan.float32_logits else hidden.dtype)
    return Linear(hidden, arrays.aligned(weight) if plan.fused else weight, bias)


def add_product(total: Tensor, a: Tensor, b: Tensor, start: Tensor | int) -> Tensor:
    """Accumulated in float32, whatever the operands' dtype. The first chunk's product replaces what was there."""
    beta = 1 if start else 0
    if not b.shape[0]:
        return total if start else total.zero_()
    if a.dtype == total.dtype:
        return torch.addmm(total, a, b, beta=beta, out=total)
    if a.is_cuda and (a.dtype != torch.bfloat16 or torch.cuda.get_device_capability(a.device) >= (8, 0)):
        return torch.addmm(total, a, b, beta=beta, out_dtype=torch.float32, out=total)
    return torch.addmm(total, a.float(), b.float(), beta=beta, out=total)


def accumulator(shape: tuple[int, ...], like: Tensor, rounds: bool) -> Tensor:
    return like.new_empty(shape, dtype=like.dtype if rounds else torch.float32)


def product(a: Tensor, b: Tensor) -> Tensor:
    return add_product(accumulator((a.shape[0], b.shape[1]), a, False), a, b, 0)


def logits(head: Linear[Tensor], plan: HeadPlan) -> Tensor:
    states, weight, bias = head
    out = arrays.empty_aligned(states, len(states), len(weight), torch.float32 if plan.float32_logits else states.dtype)
    if bias is not None and out.dtype == states.dtype:
        return torch.addmm(bias, states, weight.T, out=out)
    return add_product(out if bias is None else out.copy_(bias), states, weight.T, bias is not None)


def select(
    first: FirstMatmul[Tensor], mask: Tensor | None, live: Tensor | None, phase: Phase, read: object
) -> list[Chunk[Tensor]]:
    """The one sync. The fused matmul reads the count itself when it only scores, and a graph capture cannot count."""
    like, captured = first.actions, arrays.is_capturing(first.actions)
    # Ranks that share a vocabulary make the exchanges of a full batch, so that no data can leave one waiting.
    slots = like.numel() if phase != "backward" and first.axes.degree("vocabulary") > 1 else 0
    indices, counts = first.kernels.partition(like, mask, None if captured else live)
    if mask is None and len(indices) == 1:
        parts: list[tuple[Tensor, Tensor | int]] = [(indices[0], like.numel())]
    elif captured or (phase == "scoring" and first.plan.fused and not first.plan.reads_logits):
        parts = [(indices[0], counts)]
    else:
        parts = [(index[:count], count) for index, count in zip(indices, counts.tolist(), strict=True)]
        if like.is_cuda:
            # A capture cannot create a handle. It has more tokens than this warm-up, so it may need one on this thread.
            with torch.cuda.device(like.device):
                torch.cuda.current_blas_handle()
    return [Chunk(*part, like.shape, first.softmax.offset, 0, slots) for part in parts]


def over_chunks(
    tokens: Chunk[Tensor],
    size: int,
    produce: Produce[Tensor],
    stats: RowStats[Tensor],
    consume: Consume[Tensor, Total] | None,
    total: Total,
) -> tuple[RowStats[Tensor], Total]:
    rows, is_full = tokens.indices.shape[0], isinstance(tokens.filled, int)
    for start in range(0, max(rows, tokens.slots, consume is not None), size):
        index = tokens.indices if rows <= size and not start else tokens.indices[start : start + size]
        filled = index.shape[0] if is_full else tokens.filled - start if start else tokens.filled
        chunk = Chunk(index, filled, tokens.shape, tokens.offset, start, min(size, tokens.slots - start))
        stats, matrix = produce(chunk, stats)
        if consume is not None and (start < rows or not start):
            total = consume(chunk, stats, present(matrix), total)
        del matrix  # before the next one is allocated
    return stats, total


def hold(
    first: FirstMatmul[Tensor], tokens: Chunk[Tensor], stats: RowStats[Tensor]
) -> tuple[RowStats[Tensor], HeldChunk[Tensor]]:
    stats, held = first.score(first.plan.hold_for("hold"), tokens, stats)
    assert isinstance(held, (ChunkLogits, Exponentials))
    return stats, HeldChunk(held, tokens.indices)


def resume(
    first: FirstMatmul[Tensor], carried: HeldChunk[Tensor], read: object
) -> tuple[Chunk[Tensor], Produce[Tensor]]:
    (held, index), like = carried, first.actions
    filled = (index < like.numel()).sum() if arrays.is_capturing(like) else len(index)
    return Chunk(index, filled, like.shape, first.softmax.offset), lambda chunk, stats: (stats, held)


def _run_ids(plan: HeadPlan) -> int:
    return min(RUN_IDS, -(-plan.chunk_tokens // 64) * 256)


def walk_bytes(first: FirstMatmul[Tensor], tokens: int) -> int:
    hidden, plan = first.head.hidden, first.plan
    logit_bytes = hidden.itemsize + 4 * (plan.float32_logits and not plan.fused and hidden.itemsize < 4)
    return tokens * (4 * hidden.shape[2] + logit_bytes * _run_ids(plan))


def walk(
    first: FirstMatmul[Tensor], tokens: Chunk[Tensor], done: Backward[Tensor], like: Inputs[Tensor | None]
) -> Gradients[Tensor]:
    (_, weight, bias), (states, rows, sparse), size = first.head, first.rows_of(tokens, done), _run_ids(first.plan)
    of_states = None if like.scores is None else accumulator(states.shape, states, False)
    of_weight = accumulator(weight.shape, weight, present(like.weight).dtype == weight.dtype)
    of_bias = None if like.bias is None else accumulator((len(weight),), weight, False)
    for start in range(0, len(weight), size):
        ids = slice(start, start + size)
        run = Linear(states, weight[ids], None if bias is None else bias[ids])
        gradient = first.gradient(run, rows, sparse, first.shard.softmax, start)
        if of_states is not None:
            add_product(of_states, gradient, run.weight, start)
        add_product(of_weight[ids], gradient.T, states, 0)
        if of_bias is not None:
            add_product(of_bias[None, ids], states.new_ones(1, len(states)), gradient, 0)
        del gradient  # before the next one is allocated
    return Inputs(of_states, of_weight, of_bias)
