"""Teach a language model to count with GRPO, in JAX.

python examples/train_jax.py                                  # a small transformer, no download
python examples/train_jax.py --model distilbert/distilgpt2    # needs the `examples` extra
python examples/train_jax.py --top-p 0.95                     # truncated to at most 64 ids, and the linear head
"""

from functools import partial
from typing import Any, NamedTuple

import adam_jax
import counting
import jax
import jax.numpy as jnp
import numpy as np
from counting import BETA, LOGITS_OFFSET, PROMPT_LENGTH, SAMPLES_PER_PROMPT, Progress, Settings, Task
from model_jax import Transformer, pretrained, sample, sample_top_p, small_transformer

from grpo_jax import GRPOLossResult, TokenTree, grpo_loss, linear_grpo_loss, linear_token_logps, token_logps, token_tree

Tree = TokenTree[jax.Array]


def tree_of(tokens: np.ndarray) -> Tree:
    """With room for each prompt once and all its completions: a size that never changes, so `jit` compiles once."""
    rows, length = tokens.shape
    return token_tree(tokens, size=rows // SAMPLES_PER_PROMPT * PROMPT_LENGTH + rows * (length - PROMPT_LENGTH))


class Batch(NamedTuple):
    tokens: jax.Array
    tree: Tree
    rewards: jax.Array
    mask: jax.Array
    old_logps: jax.Array
    ref_logits: jax.Array


@jax.jit
def make_batch(
    policy: Transformer, reference: Transformer, tokens: jax.Array, tree: Tree, rewards: jax.Array, mask: jax.Array
) -> Batch:
    old_logps = token_logps(policy(tokens, tree), tokens[:, PROMPT_LENGTH:], mask, logits_offset=LOGITS_OFFSET)
    return Batch(tokens, tree, rewards, mask, old_logps, reference(tokens, tree))


def vocabulary_loss(policy: Transformer, batch: Batch) -> tuple[jax.Array, GRPOLossResult]:
    result = grpo_loss(
        policy(batch.tokens, batch.tree),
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


class SupportBatch(NamedTuple):
    """A batch whose softmax covers only each token's support: the ids that the sampler could draw."""

    tokens: jax.Array
    tree: Tree
    rewards: jax.Array
    mask: jax.Array
    support_ids: jax.Array
    old_logps: jax.Array
    ref_logps: jax.Array


def head_arguments(model: Transformer, tokens: jax.Array, tree: Tree, support_ids: jax.Array) -> dict[str, Any]:
    """A support is a handful of ids, so the loss starts from hidden states and multiplies out only their logits."""
    return {
        "hidden": model.hidden(tokens, tree),
        "weight": model.head_weight,
        "action_ids": tokens[:, PROMPT_LENGTH:],
        "support_ids": support_ids,
        "logits_offset": LOGITS_OFFSET,
    }


@jax.jit
def support_logps(
    model: Transformer, tokens: jax.Array, tree: Tree, mask: jax.Array, support_ids: jax.Array
) -> jax.Array:
    return linear_token_logps(**head_arguments(model, tokens, tree, support_ids), mask=mask)


def support_loss(policy: Transformer, batch: SupportBatch) -> tuple[jax.Array, GRPOLossResult]:
    result = linear_grpo_loss(
        **head_arguments(policy, batch.tokens, batch.tree, batch.support_ids),
        old_logps=batch.old_logps,
        ref_logps=batch.ref_logps,
        rewards=batch.rewards,
        completion_mask=batch.mask,
        samples_per_prompt=SAMPLES_PER_PROMPT,
        beta=BETA,
    )
    return result.loss, result


@partial(jax.jit, donate_argnames=("policy", "state"))
def update(
    policy: Transformer, state: adam_jax.State, batch: Batch | SupportBatch, learning_rate: float
) -> tuple[Transformer, adam_jax.State, GRPOLossResult]:
    loss = vocabulary_loss if isinstance(batch, Batch) else support_loss
    grads, result = jax.grad(loss, has_aux=True)(policy, batch)
    return *adam_jax.update(policy, grads, state, learning_rate), result


def train(reference: Transformer, task: Task, settings: Settings) -> list[float]:
    """Train a policy that starts as `reference`, and return each step's mean reward."""
    policy = jax.tree.map(jnp.copy, reference)  # `update` reuses the policy's buffers.
    state = adam_jax.init(policy)
    rng = np.random.default_rng(settings.seed)
    progress = Progress(settings.steps, jax.default_backend())
    generate, generate_top_p = jax.jit(sample), jax.jit(sample_top_p)

    for key in jax.random.split(jax.random.key(settings.seed), settings.steps):
        prompts, answers = task.draw(rng, settings.prompts)
        if settings.top_p is None:
            tokens = np.asarray(generate(policy, prompts, key))
            rewards, mask = task.score(tokens, answers)
            batch = make_batch(policy, reference, tokens, tree_of(tokens), rewards, mask)
        else:
            tokens, support_ids = jax.device_get(generate_top_p(policy, prompts, key, settings.top_p))
            rewards, mask = task.score(tokens, answers)
            tree = tree_of(tokens)
            old_logps, ref_logps = (
                support_logps(model, tokens, tree, mask, support_ids) for model in (policy, reference)
            )
            batch = SupportBatch(tokens, tree, rewards, mask, support_ids, old_logps, ref_logps)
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
