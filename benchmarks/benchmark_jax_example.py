"""A step of `examples/train_jax.py` without its sampling, by the model functions and by `jit` on the padded rows.

    PYTHONPATH=examples python benchmarks/benchmark_jax_example.py

A step scores the old policy and the reference, and makes two updates. The model is so small that the host bounds it.
"""

import statistics
import time
from functools import partial

import adam_jax
import counting
import jax
import numpy as np
from counting import BETA, LOGITS_OFFSET, PROMPT_LENGTH, SAMPLES_PER_PROMPT
from model_jax import Transformer, sample, small_transformer

from grpo_jax import GRPOLossResult, grpo_loss, model_grpo_loss_and_grad, model_token_logps, token_logps

STEPS, WARM_UP_STEPS = 40, 10
OPTIONS = {"samples_per_prompt": SAMPLES_PER_PROMPT, "beta": BETA}


@jax.jit
def logps_on_rows(model: Transformer, tokens: jax.Array, completion_mask: jax.Array) -> jax.Array:
    return token_logps(model(tokens), tokens[:, PROMPT_LENGTH:], completion_mask, logits_offset=LOGITS_OFFSET)


@jax.jit
def gradient_on_rows(model: Transformer, tokens: jax.Array, **batch: jax.Array) -> tuple[GRPOLossResult, Transformer]:
    def loss(own: Transformer) -> tuple[jax.Array, GRPOLossResult]:
        actions = tokens[:, PROMPT_LENGTH:]
        result = grpo_loss(own(tokens), action_ids=actions, logits_offset=LOGITS_OFFSET, **batch, **OPTIONS)
        return result.loss, result

    return jax.grad(loss, has_aux=True)(model)[::-1]


def update_ms(prompts: int, with_tree: bool) -> float:
    reference, policy = (small_transformer(len(counting.WORDS), 0) for _ in range(2))
    task, rng, state, times = counting.Task(), np.random.default_rng(0), adam_jax.init(policy), []
    logps_of, gradient_of = logps_on_rows, gradient_on_rows
    if with_tree:
        logps_of = partial(model_token_logps, Transformer.forward)
        gradient_of = partial(model_grpo_loss_and_grad, Transformer.forward, **OPTIONS)
    for key in jax.random.split(jax.random.key(0), WARM_UP_STEPS + STEPS):
        asked, answers = task.draw(rng, prompts)
        tokens = np.asarray(jax.jit(sample)(policy, asked, key))
        rewards, mask = task.score(tokens, answers)
        start = time.perf_counter()
        old, ref = (logps_of(model, tokens, completion_mask=mask) for model in (policy, reference))
        for _ in range(counting.UPDATES_PER_BATCH):
            result, grads = gradient_of(
                policy, tokens, completion_mask=mask, old_logps=old, ref_logps=ref, rewards=rewards
            )
            policy, state = jax.jit(adam_jax.update)(policy, grads, state, 1e-3)
        jax.block_until_ready((policy, result.loss))
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[WARM_UP_STEPS:])


if __name__ == "__main__":
    rows, tree = (update_ms(counting.SMALL.prompts, with_tree) for with_tree in (False, True))
    print(f"{jax.devices()[0].device_kind}: {rows:.2f} ms on the rows, {tree:.2f} ms on the tree")
