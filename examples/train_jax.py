"""Teach a language model to count with GRPO, in JAX.

python examples/train_jax.py                                  # a small transformer, no download
python examples/train_jax.py --model distilbert/distilgpt2    # needs the `examples` extra
"""

from functools import partial
from typing import NamedTuple

import adam_jax
import counting
import jax
import jax.numpy as jnp
import numpy as np
from counting import BETA, LOGITS_OFFSET, PROMPT_LENGTH, SAMPLES_PER_PROMPT, Progress, Settings, Task
from model_jax import Transformer, pretrained, sample, small_transformer

from grpo_jax import GRPOLossResult, grpo_loss, token_logps


class Batch(NamedTuple):
    tokens: jax.Array
    rewards: jax.Array
    mask: jax.Array
    old_logps: jax.Array
    ref_logits: jax.Array


@jax.jit
def make_batch(
    policy: Transformer, reference: Transformer, tokens: jax.Array, rewards: jax.Array, mask: jax.Array
) -> Batch:
    old_logps = token_logps(policy(tokens), tokens[:, PROMPT_LENGTH:], mask, logits_offset=LOGITS_OFFSET)
    return Batch(tokens, rewards, mask, old_logps, reference(tokens))


def loss(policy: Transformer, batch: Batch) -> tuple[jax.Array, GRPOLossResult]:
    result = grpo_loss(
        policy(batch.tokens),
        batch.ref_logits,
        batch.tokens[:, PROMPT_LENGTH:],
        batch.old_logps,
        batch.rewards,
        batch.mask,
        samples_per_prompt=SAMPLES_PER_PROMPT,
        logits_offset=LOGITS_OFFSET,
        beta=BETA,
    )
    return result.loss, result


@partial(jax.jit, donate_argnames=("policy", "state"))
def update(
    policy: Transformer, state: adam_jax.State, batch: Batch, learning_rate: float
) -> tuple[Transformer, adam_jax.State, GRPOLossResult]:
    grads, result = jax.grad(loss, has_aux=True)(policy, batch)
    return *adam_jax.update(policy, grads, state, learning_rate), result


def train(reference: Transformer, task: Task, settings: Settings) -> list[float]:
    """Train a policy that starts as `reference`, and return each step's mean reward."""
    policy = jax.tree.map(jnp.copy, reference)  # `update` reuses the policy's buffers.
    state = adam_jax.init(policy)
    rng = np.random.default_rng(settings.seed)
    progress = Progress(settings.steps, jax.default_backend())
    generate = jax.jit(sample)

    for key in jax.random.split(jax.random.key(settings.seed), settings.steps):
        prompts, answers = task.draw(rng, settings.prompts)
        tokens = np.asarray(generate(policy, prompts, key))
        rewards, mask = task.score(tokens, answers)
        batch = make_batch(policy, reference, tokens, rewards, mask)
        for _ in range(counting.UPDATES_PER_BATCH):
            policy, state, result = update(policy, state, batch, settings.learning_rate)
        shown = task.show(tokens[0], mask[0])
        progress.record(float(rewards.mean()), float(result.kl), result.provenance, shown)
    return progress.rewards


def main(argv: list[str] | None = None) -> list[float]:
    settings = counting.read_settings(counting.make_parser(__doc__, pretrained=True).parse_args(argv))
    if settings.model:
        counting.require("huggingface_hub", "safetensors", "tokenizers")
        return train(pretrained(settings.model), Task.for_pretrained(settings.model), settings)
    return train(small_transformer(len(counting.WORDS), settings.seed), Task(), settings)


if __name__ == "__main__":
    main()
