"""By simulation, the tokens of the busiest rank, from verl's own balancing and after ours. It needs no GPU.

    python benchmarks/benchmark_ranks.py

There are 128 groups of 8 rows. The last lines time what a rank's host does for 8,192 rows, but for the collectives.
"""

import pickle
import time

import numpy as np
import torch
from verl.utils.seqlen_balancing import calculate_workload, get_seqlen_balanced_partitions

from grpo_jax.semantics.tree.builder import Branches, Ints
from grpo_jax.semantics.tree.ranks import Sketches, deal_to_ranks
from grpo_torch.integrations.verl.rows import Row
from workloads.rollouts import LONG_PROMPT, REASONING, Workload

RANKS, TARGET, ATTENDED_PER_TOKEN = (8, 32, 256), 1.15, 12 * 1536


def drawn(workload: Workload, groups: int, rng: np.random.Generator) -> list[Ints]:
    """At full length, also without a GPU."""
    prompts = [rng.integers(151_936, size=length) for length in rng.integers(*workload.prompts, groups)]
    lengths = rng.lognormal(np.log(workload.median), workload.spread, 8 * groups).clip(2, workload.limit).astype(int)
    return [np.append(prompts[row // 8], rng.integers(151_936, size=length)) for row, length in enumerate(lengths)]


def as_verl_deals(rows: list[Ints], ranks: int) -> list[list[Ints]]:
    workloads = calculate_workload(torch.tensor(list(map(len, rows)))).tolist()
    return [[rows[row] for row in own] for own in get_seqlen_balanced_partitions(workloads, ranks, equal_size=True)]


def sketches(rows: list[Ints]) -> Sketches:
    return Sketches.of(rows, np.zeros(len(rows), np.int64), np.zeros(len(rows), bool))


def compare(workload: Workload, ranks: int, seed: int) -> tuple[float, float]:
    """The busiest rank's tokens in verl and in ours, over an even share of the distinct ones."""
    shares = as_verl_deals(drawn(workload, 128, np.random.default_rng(seed)), ranks)
    dealt = deal_to_ranks(list(map(sketches, shares)), ATTENDED_PER_TOKEN).ranks
    whole = Branches.of([row for own in shares for row in own])
    ours = max(whole.only(np.flatnonzero(dealt == rank)).own.sum() for rank in range(ranks))
    return max(sum(map(len, own)) for own in shares) * ranks / whole.own.sum(), ours * ranks / whole.own.sum()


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
    for name, workload in {"reasoning": REASONING, "long prompt": LONG_PROMPT}.items():
        for ranks in RANKS:
            verl, ours = np.array([compare(workload, ranks, seed) for seed in range(5)]).T
            misses = (ranks <= 32 and ours.max() > TARGET) or (ours > verl).any()
            print(f"{name:12}{ranks:4} ranks: verl {verl.max():.2f}, ours {ours.max():.2f}{', MISSES' * bool(misses)}")
    for ranks in RANKS:
        print("{} ranks: sketching {:.0f} ms, dealing {:.0f} ms, packing {:.0f} ms".format(ranks, *host_ms(ranks)))


if __name__ == "__main__":
    main()
