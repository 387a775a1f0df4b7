"""By simulation, the tokens of the busiest rank, from verl's own balancing and after ours. It needs no GPU.

    python benchmarks/benchmark_ranks.py

There are 128 groups of 8 rows. The last lines time what a rank's host does for 8,192 rows, but for the collectives.
"""

import itertools
import math
import pickle
import time

import numpy as np
import torch
from verl.utils.seqlen_balancing import calculate_workload, get_seqlen_balanced_partitions

from grpo_jax.semantics.tree.builder import Branches, Ints, offsets_of
from grpo_jax.semantics.tree.packers import TreePacker
from grpo_jax.semantics.tree.ranks import Sketches, deal_to_ranks
from grpo_jax.semantics.tree.rows import TextRows
from grpo_jax.semantics.tree.scheduler import NO_ROWS, Budget, Cost
from grpo_torch.integrations.verl.rows import Row
from workloads.rollouts import LONG_PROMPT, LONG_REASONING, REASONING, Workload

RANKS, TARGET, MICRO_BATCH_TOKENS, ATTENDED_PER_TOKEN = (8, 32, 256), 1.15, 16_384, 12 * 1536
COST = Cost(6800, attended_per_token=ATTENDED_PER_TOKEN)  # of a model of that width


def drawn(workload: Workload, groups: int, rng: np.random.Generator) -> list[Ints]:
    """At full length, also without a GPU."""
    prompts = [rng.integers(151_936, size=length) for length in rng.integers(*workload.prompts, groups)]
    lengths = rng.lognormal(np.log(workload.median), workload.spread, 8 * groups).clip(2, workload.limit).astype(int)
    return [np.append(prompts[row // 8], rng.integers(151_936, size=length)) for row, length in enumerate(lengths)]


def balanced(lengths: list[int], parts: int, equal_size: bool) -> list[list[int]]:
    return get_seqlen_balanced_partitions(calculate_workload(torch.tensor(lengths)).tolist(), parts, equal_size)


def as_verl_deals(rows: list[Ints], ranks: int) -> list[list[Ints]]:
    return [[rows[row] for row in own] for own in balanced(list(map(len, rows)), ranks, equal_size=True)]


def sketches(rows: list[Ints]) -> Sketches:
    return Sketches.of(rows, np.zeros(len(rows), np.int64), np.zeros(len(rows), bool))


def in_step(work: list[list[int]]) -> int:
    """FSDP's ranks make each pass together, so the largest one counts."""
    return int(np.max(work, 0).sum())


def verls_passes(shares: list[list[Ints]], budget: int) -> list[list[int]]:
    """The work of the fewest micro-batches that fit on every rank, each balanced by verl."""
    of_ranks = [np.array(list(map(len, own))) for own in shares]
    for count in itertools.count(max(math.ceil(lengths.sum() / budget) for lengths in of_ranks)):
        passes = [[x[rows] for rows in balanced(x.tolist(), count, equal_size=False)] for x in of_ranks]
        if all(each.sum() <= budget for own in passes for each in own):
            return [sorted((each + each**2 // ATTENDED_PER_TOKEN).sum() for each in own) for own in passes]


def our_passes(rows: list[Ints], dealt: Ints, ranks: int, budget: int) -> list[list[int]]:
    offsets = offsets_of(list(map(len, rows)))
    text = TextRows(np.concatenate(rows), offsets, NO_ROWS, NO_ROWS, np.zeros_like(offsets), NO_ROWS)
    packer = TreePacker(text, text.lengths, Budget(budget), COST, gathers_keys=False)
    of_ranks = [np.flatnonzero(dealt == rank) for rank in range(ranks)]
    count = max(len(packer.passes(own, 1)) for own in of_ranks)
    work = Branches.of(rows).with_attention(ATTENDED_PER_TOKEN)
    return [[work.only(each).own.sum() for each in packer.passes(own, count)] for own in of_ranks]


def compare(workload: Workload, ranks: int, seed: int) -> tuple[float, float, float]:
    """verl's and our busiest rank over an even share of the distinct tokens, and our passes in step over verl's."""
    shares = as_verl_deals(drawn(workload, 128, np.random.default_rng(seed)), ranks)
    dealt = deal_to_ranks(list(map(sketches, shares)), ATTENDED_PER_TOKEN).ranks
    whole = Branches.of(rows := [row for own in shares for row in own])
    even, budget = whole.own.sum() / ranks, max(MICRO_BATCH_TOKENS, *map(len, rows))
    ours = max(whole.only(np.flatnonzero(dealt == rank)).own.sum() for rank in range(ranks))
    passes = in_step(our_passes(rows, dealt, ranks, budget)) / in_step(verls_passes(shares, budget))
    return max(sum(map(len, own)) for own in shares) / even, ours / even, passes


def host_ms(ranks: int) -> list[float]:
    """To sketch a rank's rows, to deal all, and to pack and unpack a rank's."""
    shares = as_verl_deals(drawn(LONG_PROMPT, 1024, np.random.default_rng(0)), ranks)
    fields = ("response_mask", "advantages", "old_log_probs", "ref_log_prob")
    sent = [Row(ids, 1, 1.0, {}, {name: np.zeros(300, np.float32) for name in fields}) for ids in shares[0]]
    gathered, times = list(map(sketches, shares)), []
    for work in (
        lambda: sketches(shares[0]),
        lambda: deal_to_ranks(gathered, ATTENDED_PER_TOKEN),
        lambda: pickle.loads(pickle.dumps(sent, pickle.HIGHEST_PROTOCOL)),
    ):
        start = time.perf_counter()
        work()
        times.append(1e3 * (time.perf_counter() - start))
    return times


def main() -> None:
    for name, workload in {
        "reasoning": REASONING,
        "long prompt": LONG_PROMPT,
        "long reasoning": LONG_REASONING,
    }.items():
        for ranks in RANKS:
            verl, ours, passes = np.array([compare(workload, ranks, seed) for seed in range(5)]).T
            misses = (ranks <= 32 and ours.max() > TARGET) or (ours > verl).any()
            print(
                f"{name:15}{ranks:4} ranks: verl {verl.max():.2f}, ours {ours.max():.2f}{', MISSES' * bool(misses)}; "
                f"in step, our passes are {passes.mean():.2f} of verl's"
            )
    for ranks in RANKS:
        print("{} ranks: sketching {:.0f} ms, dealing {:.0f} ms, packing {:.0f} ms".format(ranks, *host_ms(ranks)))


if __name__ == "__main__":
    main()
