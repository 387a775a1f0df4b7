"""Real steps of Tunix's `GRPOLearner` on its own Qwen 2, with scripted completions."""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tunix.models.qwen2 import model as qwen2
from tunix.rl import rl_cluster
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.rollout.base_rollout import RolloutConfig, RolloutOutput
from tunix.tests.test_common import MockVocab

from contenders.jax_updates import HEAD_WIDTH, HEADS, INNER, LAYERS, MICRO_BATCH, WIDTH, Batch, Step
from workloads.rollouts import VOCABULARY


def _drawn(seed: int, is_norm: bool, shape: tuple[int, ...]) -> jax.Array:
    return is_norm + 0.02 * jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16)


def _model(mesh: jax.sharding.Mesh) -> qwen2.Qwen2:
    sizes = {"num_layers": LAYERS, "embed_dim": WIDTH, "hidden_dim": INNER, "num_heads": HEADS, "head_dim": HEAD_WIDTH}
    settings = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16, "remat_config": qwen2.RematConfig.DECODER}
    config = dataclasses.replace(qwen2.ModelConfig.qwen2p5_1p5b(), vocab_size=VOCABULARY, **sizes, **settings)
    graphdef, state = nnx.split(nnx.eval_shape(lambda: qwen2.Qwen2(config, rngs=nnx.Rngs(0))))
    leaves, structure = jax.tree.flatten_with_path(state)
    weights = [_drawn(seed, "norm" in str(path), x.shape) for seed, (path, x) in enumerate(leaves)]
    return nnx.merge(graphdef, structure.unflatten(jax.device_put(weights, jax.NamedSharding(mesh, jax.P()))))


def in_tunix(batches: Iterator[Batch], policy_loss_fn: str) -> Iterator[Step]:
    """Without a KL term, and with a learning rate of 0, so that all contenders keep the same weights."""
    batch, mesh = next(batches), jax.sharding.Mesh(np.reshape(jax.devices()[:1], (1, 1)), ("fsdp", "tp"))
    groups, lengths = len(batch.rewards) // 8, [x.shape[1] for x in batch[:2]]
    micro_batches = {
        "mini_batch_size": groups,
        "train_micro_batch_size": MICRO_BATCH // 8,
        "rollout_micro_batch_size": groups,
    }
    config = rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys((rl_cluster.Role.ACTOR, rl_cluster.Role.REFERENCE, rl_cluster.Role.ROLLOUT), mesh),
        training_config=rl_cluster.RLTrainingConfig(
            actor_optimizer=optax.sgd(0.0), eval_every_n_steps=10**6, max_steps=10**6, **micro_batches
        ),
        rollout_config=RolloutConfig(max_prompt_length=lengths[0], max_tokens_to_generate=lengths[1], temperature=1.0),
    )
    with mesh:
        model = _model(mesh)
    cluster = rl_cluster.RLCluster(actor=model, tokenizer=MockVocab(), cluster_config=config)
    del model

    def generate(*_: object, **__: object) -> RolloutOutput:
        return RolloutOutput(
            [""] * len(batch.rewards), None, [x[x > 0] for x in batch.completions], batch.prompts, None
        )

    def note(aux: dict[str, float]) -> None:
        shares.append(aux.get("computed_tokens/forward", 1.0))
        norms.append(trainer._buffered_train_metrics.additional_metrics["grad_norm"][0][-1])

    trainer, shares, norms = cluster.actor_trainer, list[float](), list[jax.Array]()
    cluster.generate, cluster.close, trainer._post_process_train_step = generate, lambda: None, note
    algorithm = GRPOConfig(policy_loss_fn=policy_loss_fn, num_generations=8, beta=0.0)
    learner = GRPOLearner(cluster, algorithm, lambda **_: list(batch.rewards))
    while batch is not None:
        learner._last_iter_step = 0  # so that it does not take this for a resumed run
        learner.train([{"prompts": np.array(["input"] * groups)}])
        yield Step(float(norms[-1]), float(np.mean(shares[-groups:])))
        batch = next(batches, None)
