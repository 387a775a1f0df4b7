"""A step of `examples/train_jax.py` without its sampling, on its tree and on the rows.

    PYTHONPATH=examples python benchmarks/benchmark_jax_example.py

A step builds the tree on the host, scores the old policy and the reference, and makes two updates.
"""

import statistics
import time

import adam_jax
import counting
import jax
import numpy as np
import train_jax
from model_jax import sample, small_transformer

STEPS, WARM_UP_STEPS = 40, 3


def update_ms(prompts: int, with_tree: bool) -> float:
    reference, policy = (small_transformer(len(counting.WORDS), 0) for _ in range(2))
    task, rng, state, times = counting.Task(), np.random.default_rng(0), adam_jax.init(policy), []
    for key in jax.random.split(jax.random.key(0), WARM_UP_STEPS + STEPS):
        asked, answers = task.draw(rng, prompts)
        tokens = np.asarray(jax.jit(sample)(policy, asked, key))
        rewards, mask = task.score(tokens, answers)
        start = time.perf_counter()
        batch = train_jax.make_batch(
            policy, reference, tokens, train_jax.tree_of(tokens) if with_tree else None, rewards, mask
        )
        for _ in range(counting.UPDATES_PER_BATCH):
            policy, state, result = train_jax.update(policy, state, batch, 1e-3)
        jax.block_until_ready((policy, result.loss))
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[WARM_UP_STEPS:])


if __name__ == "__main__":
    rows, tree = (update_ms(counting.SMALL.prompts, with_tree) for with_tree in (False, True))
    print(f"{jax.devices()[0].device_kind}: {rows:.2f} ms on the rows, {tree:.2f} ms on the tree")
