"""GRPO with a vocabulary-sharded head on a data x tensor parallel JAX mesh.

python examples/sharded_head_jax.py --dp 2 --tp 2

Each device holds some rows of the batch and some rows of the head's weight. The loss starts from hidden
states, follows those shardings, and gathers neither.
Without enough accelerators, the mesh is made of virtual CPU devices.
"""

import contextlib
import dataclasses
from functools import partial
from typing import Any, NamedTuple

import adam_jax
import counting
import jax
import numpy as np
from counting import BETA, LOGITS_OFFSET, PROMPT_LENGTH, SAMPLES_PER_PROMPT, Progress, Settings, Task
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from model_jax import Transformer, sample, small_transformer

from grpo_jax import GRPOLossResult, linear_grpo_loss, linear_token_logps

VOCAB_SIZE = len(counting.WORDS)


class Batch(NamedTuple):
    tokens: jax.Array
    rewards: jax.Array
    mask: jax.Array
    old_logps: jax.Array
    ref_logps: jax.Array


def make_mesh(dp: int, tp: int) -> Mesh:
    with contextlib.suppress(RuntimeError):  # Once JAX is running, its devices are fixed.
        jax.config.update("jax_num_cpu_devices", dp * tp)
    devices = jax.devices() if jax.device_count() >= dp * tp else jax.devices("cpu")
    return Mesh(np.reshape(devices[: dp * tp], (dp, tp)), ("dp", "tp"))


def shard_head(model: Transformer, mesh: Mesh) -> Transformer:
    """`model` with the rows of its [V, H] head split over "tp", and all else replicated."""
    weights = {
        name: jax.device_put(weight, NamedSharding(mesh, P("tp") if name == "lm_head.weight" else P()))
        for name, weight in model.weights.items()
    }
    return dataclasses.replace(model, weights=weights)


def head_arguments(model: Transformer, tokens: jax.Array) -> dict[str, Any]:
    return {
        "hidden": model.hidden(tokens),
        "weight": model.head_weight,
        "action_ids": tokens[:, PROMPT_LENGTH:],
        "vocab_size": VOCAB_SIZE,
        "num_vocab_tiles": counting.VOCAB_TILES,
        "logits_offset": LOGITS_OFFSET,
    }


@jax.jit
def logps(model: Transformer, tokens: jax.Array, mask: jax.Array) -> jax.Array:
    return linear_token_logps(**head_arguments(model, tokens), mask=mask)


def make_batch(
    policy: Transformer, reference: Transformer, tokens: jax.Array, rewards: jax.Array, mask: jax.Array
) -> Batch:
    return Batch(tokens, rewards, mask, logps(policy, tokens, mask), logps(reference, tokens, mask))


def loss(policy: Transformer, batch: Batch) -> tuple[jax.Array, GRPOLossResult]:
    """The loss of the global batch. Its gradient needs no correction: JAX sums over the "dp" shards."""
    result = linear_grpo_loss(
        **head_arguments(policy, batch.tokens),
        old_logps=batch.old_logps,
        ref_logps=batch.ref_logps,
        rewards=batch.rewards,
        completion_mask=batch.mask,
        samples_per_prompt=SAMPLES_PER_PROMPT,
        beta=BETA,
    )
    return result.loss, result


@jax.jit
def update(
    policy: Transformer, state: adam_jax.State, batch: Batch, learning_rate: float
) -> tuple[Transformer, adam_jax.State, GRPOLossResult]:
    grads, result = jax.grad(loss, has_aux=True)(policy, batch)
    return *adam_jax.update(policy, grads, state, learning_rate), result


def train(mesh: Mesh, settings: Settings) -> list[float]:
    """Train a policy on `mesh`, and return each step's mean reward."""
    policy = reference = shard_head(small_transformer(counting.PADDED_VOCAB_SIZE, settings.seed), mesh)
    state = adam_jax.init(policy)
    # Placed as `update` returns it, or the second call would compile again.
    state = state._replace(step=jax.device_put(state.step, NamedSharding(mesh, P())))
    split_rows = partial(jax.device_put, device=NamedSharding(mesh, P("dp")))
    generate = jax.jit(partial(sample, vocab_size=VOCAB_SIZE))
    task, rng = Task(), np.random.default_rng(settings.seed)
    where = f"{mesh.devices.flat[0].platform}, dp {mesh.shape['dp']} x tp {mesh.shape['tp']}"
    progress = Progress(settings.steps, where)

    for key in jax.random.split(jax.random.key(settings.seed), settings.steps):
        prompts, answers = task.draw(rng, settings.prompts)
        tokens = np.asarray(generate(policy, split_rows(prompts), key))
        rewards, mask = task.score(tokens, answers)
        batch = make_batch(policy, reference, *split_rows((tokens, rewards, mask)))
        for _ in range(counting.UPDATES_PER_BATCH):
            policy, state, result = update(policy, state, batch, settings.learning_rate)
        shown = task.show(tokens[0], mask[0])
        progress.record(float(rewards.mean()), float(result.kl), result.provenance, shown)
    return progress.rewards


def main(argv: list[str] | None = None) -> list[float]:
    parser = counting.make_parser(__doc__)
    parser.add_argument("--dp", type=counting.positive, default=2, help="shards of the batch (default: 2)")
    parser.add_argument("--tp", type=counting.positive, default=2, help="shards of the head (default: 2)")
    args = parser.parse_args(argv)
    settings = counting.read_settings(args)
    if counting.VOCAB_TILES % args.tp:
        parser.error(f"--tp {args.tp} must divide the {counting.VOCAB_TILES} vocabulary tiles")
    if (rows := settings.prompts * SAMPLES_PER_PROMPT) % args.dp:
        parser.error(f"--dp {args.dp} must divide the {rows} sequences of a batch")
    mesh = make_mesh(args.dp, args.tp)
    with jax.default_device(mesh.devices.flat[0]):
        return train(mesh, settings)


if __name__ == "__main__":
    main()
