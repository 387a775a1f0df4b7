"""The gradient of a batch in plain JAX: on the tree, and on padded rows with cuDNN's attention and our linear head."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import grpo_jax
from workloads.rollouts import GPU, VOCABULARY

WIDTH, LAYERS, HEADS, KEY_HEADS, INNER = (1536, 28, 12, 2, 8960) if GPU else (32, 2, 4, 2, 64)  # Qwen2.5-1.5B's
HEAD_WIDTH, MICRO_BATCH = WIDTH // HEADS, 8

Params: TypeAlias = tuple[Array, dict[str, Array]]


class Batch(NamedTuple):
    """Prompts are padded on the left and completions on the right, with 0, each to the workload's greatest length."""

    prompts: np.ndarray
    completions: np.ndarray
    rewards: np.ndarray


class Step(NamedTuple):
    gradient_norm: float
    tokens: float  # computed, over the padded batch's


def random_params() -> Params:
    keys, square = (WIDTH, KEY_HEADS * HEAD_WIDTH), (WIDTH, WIDTH)
    shapes = {"q": square, "k": keys, "v": keys, "o": square, "gate": (WIDTH, INNER), "up": (WIDTH, INNER)}

    def drawn(seed: int, *shape: int) -> Array:
        return 0.02 * jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16)

    layers = {**shapes, "down": (INNER, WIDTH)}
    return drawn(99, VOCABULARY, WIDTH), {k: drawn(seed, LAYERS, *x) for seed, (k, x) in enumerate(layers.items())}


def forward(params: Params, ids: Array, positions: Array, attend: Callable[..., Array]) -> tuple[Array, Array]:
    embedding, layers = params
    angles = positions[..., None, None] / 1e6 ** np.linspace(0, 1, HEAD_WIDTH // 2, endpoint=False, dtype=np.float32)
    cos, sin = jnp.cos(angles), jnp.sin(angles)

    def normed(x: Array) -> Array:
        return (x * jax.lax.rsqrt(jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)

    def rotated(x: Array) -> Array:
        first, second = jnp.split(x, 2, -1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)

    @jax.checkpoint
    def layer(x: Array, weights: dict[str, Array]) -> tuple[Array, None]:
        query, key, value = ((normed(x) @ weights[name]).reshape(*ids.shape, -1, HEAD_WIDTH) for name in "qkv")
        x += attend(rotated(query), rotated(key), value).reshape(x.shape) @ weights["o"]
        gate, up = (normed(x) @ weights[name] for name in ("gate", "up"))
        return x + jax.nn.silu(gate) * up @ weights["down"], None

    return normed(jax.lax.scan(layer, embedding[ids], layers)[0]), embedding


@jax.jit
def _norm(gradients: Params) -> Array:
    return jnp.sqrt(sum(jnp.square(x.astype(jnp.float32)).sum() for x in jax.tree.leaves(gradients)))


def on_the_tree(batches: Iterator[Batch], backend: str | None = None) -> Iterator[Step]:
    params = jax.jit(random_params)()
    for prompts, completions, rewards in batches:
        ids = np.concatenate([prompts, completions], 1)
        result, gradients = grpo_jax.model_grpo_loss_and_grad(
            forward,
            params,
            ids,
            ids > 0,
            completion_mask=completions > 0,
            rewards=rewards,
            samples_per_prompt=8,
            backend=backend,
        )
        norm = float(_norm(gradients))
        del gradients
        yield Step(norm, result.provenance["model_tokens"] / ids.size)


@functools.partial(jax.jit, donate_argnums=0)
def _add_gradient(totals: Params, params: Params, batch: Batch, count: Array) -> Params:
    """Each row is moved to the left, so that causal attention needs no mask."""
    (prompts, completions, advantages), shifts = batch, (batch.prompts == 0).sum(1)
    ids = jax.vmap(jnp.roll)(jnp.concatenate([prompts, completions], 1), -shifts)
    attend = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn" if GPU else "xla")
    places = prompts.shape[1] - 1 - shifts[:, None] + jnp.arange(completions.shape[1])

    def loss(params: Params) -> Array:
        hidden, weight = forward(params, ids, jnp.arange(ids.shape[1]), attend)
        scored = {"action_ids": completions, "completion_mask": completions > 0, "advantages": advantages}
        hidden = jnp.take_along_axis(hidden, places[..., None], 1, mode="promise_in_bounds")
        return grpo_jax.linear_grpo_loss(hidden, weight, **scored, denominator=count).loss

    return jax.tree.map(jnp.add, totals, jax.grad(loss)(params))


def on_padded_rows(batches: Iterator[Batch]) -> Iterator[Step]:
    params = jax.jit(random_params)()
    zeros = jax.jit(lambda: jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), params))
    for batch in batches:
        advantages, totals = np.asarray(grpo_jax.group_advantages(batch.rewards, samples_per_prompt=8)), zeros()
        for start in range(0, len(advantages), MICRO_BATCH):
            rows = Batch(*(x[start : start + MICRO_BATCH] for x in batch._replace(rewards=advantages)))
            totals = _add_gradient(totals, params, rows, np.float32(np.count_nonzero(batch.completions)))
        norm = float(_norm(totals))
        del totals
        yield Step(norm, 1.0)
