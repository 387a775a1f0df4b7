"""GRPO with a vocabulary-sharded head on a data x tensor parallel JAX mesh.

python examples/sharded_head_jax.py --dp 2 --tp 2

Each device holds some rows of the batch and some columns of the logits, and the loss gathers neither.
Without enough accelerators, the mesh is made of virtual CPU devices.
"""

import contextlib
import dataclasses
from functools import partial
from typing import Any

import adam_jax
import counting
import jax
import numpy as np
from counting import BETA, LOGITS_OFFSET, PROMPT_LENGTH, SAMPLES_PER_PROMPT, Progress, Settings, Task
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from model_jax import Transformer, sample, small_transformer
from train_jax import Batch

from grpo_jax import GRPOLossResult, distributed_grpo_loss, distributed_token_logps

VOCAB_SIZE = len(counting.WORDS)
LOGITS_SPEC = P("dp", None, "tp")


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


def layout(mesh: Mesh) -> dict[str, Any]:
    """The keywords that tell the library how the logits are laid out."""
    return {
        "mesh": mesh,
        "logits_spec": LOGITS_SPEC,
        "vocab_size": VOCAB_SIZE,
        "num_vocab_tiles": counting.VOCAB_TILES,
        "logits_offset": LOGITS_OFFSET,
    }


def logits(model: Transformer, tokens: jax.Array, mesh: Mesh) -> jax.Array:
    return jax.lax.with_sharding_constraint(model(tokens), NamedSharding(mesh, LOGITS_SPEC))


@partial(jax.jit, static_argnames="mesh")
def make_batch(
    policy: Transformer,
    reference: Transformer,
    mesh: Mesh,
    tokens: jax.Array,
    rewards: jax.Array,
    mask: jax.Array,
) -> Batch:
    actions = tokens[:, PROMPT_LENGTH:]
    old_logps = distributed_token_logps(logits(policy, tokens, mesh), actions, mask, **layout(mesh))
    return Batch(tokens, rewards, mask, old_logps, logits(reference, tokens, mesh))


def loss(policy: Transformer, batch: Batch, mesh: Mesh) -> tuple[jax.Array, GRPOLossResult]:
    """The loss of the global batch. Its gradient needs no correction: JAX sums over the "dp" shards."""
    result = distributed_grpo_loss(
        logits(policy, batch.tokens, mesh),
        batch.ref_logits,
        batch.tokens[:, PROMPT_LENGTH:],
        batch.old_logps,
        batch.rewards,
        batch.mask,
        samples_per_prompt=SAMPLES_PER_PROMPT,
        beta=BETA,
        **layout(mesh),
    )
    return result.loss, result


@partial(jax.jit, static_argnames="mesh")
def update(
    policy: Transformer, state: adam_jax.State, batch: Batch, mesh: Mesh, learning_rate: float
) -> tuple[Transformer, adam_jax.State, GRPOLossResult]:
    grads, result = jax.grad(loss, has_aux=True)(policy, batch, mesh)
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
        batch = make_batch(policy, reference, mesh, *split_rows((tokens, rewards, mask)))
        for _ in range(counting.UPDATES_PER_BATCH):
            policy, state, result = update(policy, state, batch, mesh, settings.learning_rate)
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
