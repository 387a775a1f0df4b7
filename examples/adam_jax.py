"""Adam with gradient clipping, so that the JAX examples need no optimiser library."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

PyTree = Any
MEAN_DECAY, SQUARE_DECAY = 0.9, 0.999


class State(NamedTuple):
    step: jax.Array
    mean: PyTree
    square: PyTree


def init(params: PyTree) -> State:
    return State(jnp.int32(0), jax.tree.map(jnp.zeros_like, params), jax.tree.map(jnp.zeros_like, params))


def update(params: PyTree, grads: PyTree, state: State, learning_rate: float) -> tuple[PyTree, State]:
    """One step along `grads`, scaled down to a global norm of at most 1."""
    norm = jnp.sqrt(sum(jnp.sum(g * g) for g in jax.tree.leaves(grads)))
    grads = jax.tree.map(lambda g: g / jnp.maximum(norm, 1.0), grads)
    step = state.step + 1
    mean = jax.tree.map(lambda m, g: MEAN_DECAY * m + (1 - MEAN_DECAY) * g, state.mean, grads)
    square = jax.tree.map(lambda s, g: SQUARE_DECAY * s + (1 - SQUARE_DECAY) * g * g, state.square, grads)
    size = learning_rate * jnp.sqrt(1 - SQUARE_DECAY**step) / (1 - MEAN_DECAY**step)
    params = jax.tree.map(lambda p, m, s: p - size * m / (jnp.sqrt(s) + 1e-8), params, mean, square)
    return params, State(step, mean, square)
