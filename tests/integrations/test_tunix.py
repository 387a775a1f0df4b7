"""The adapter against Tunix's own loss: real learner runs, then each setting on one batch."""

import importlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from tunix.rl import algo_core, common, function_registry
from tunix.rl import rl_cluster as cluster_lib
from tunix.rl.grpo.dapo_learner import DAPOConfig
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.rollout.base_rollout import RolloutConfig
from tunix.tests import test_common as toys

from grpo_jax.integrations.tunix import POLICY_LOSS, grpo_loss_fn

B, PROMPT, T, V = 6, 4, 7, 22
PAD, EOS = 0, 2
DATASET = [{"prompts": np.array(batch)} for batch in (["input string", "hello"], ["My name is", "Tunix"])]


def toy_model(seed=0, cls=toys.ToyTransformer):
    return cls(toys.ModelConfig(vocab_size=V, num_layers=1), rngs=nnx.Rngs(seed))


def reward(completions, **_):
    return [float(sum(text.encode()) % 17) for text in completions]


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def make_cluster(mesh_shape=(1, 1)):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[: np.prod(mesh_shape)]).reshape(mesh_shape), ("fsdp", "tp"))
    roles = (cluster_lib.Role.ACTOR, cluster_lib.Role.REFERENCE, cluster_lib.Role.ROLLOUT)
    config = cluster_lib.ClusterConfig(
        role_to_mesh=dict.fromkeys(roles, mesh),
        training_config=cluster_lib.RLTrainingConfig(
            actor_optimizer=optax.sgd(0.1), eval_every_n_steps=10, max_steps=2
        ),
        rollout_config=RolloutConfig(max_tokens_to_generate=8, max_prompt_length=8, kv_cache_size=32, temperature=0.9),
    )
    return cluster_lib.RLCluster(
        actor=toy_model(), reference=toy_model(1), tokenizer=toys.MockVocab(), cluster_config=config
    )


def learn(policy_loss_fn, mesh_shape, **settings):
    cluster = make_cluster(mesh_shape)
    config = GRPOConfig(policy_loss_fn=policy_loss_fn, num_generations=4, **settings)
    GRPOLearner(cluster, config, reward).train(DATASET)
    trainer = cluster.actor_trainer
    logs = {
        name: trainer.metrics_logger.get_metric_history("actor", name, "train")
        for name in ("loss", "kl", "pg_clipfrac")
    }
    return logs, flat(nnx.state(trainer.model, nnx.Param)) - flat(nnx.state(toy_model(), nnx.Param))


@pytest.mark.parametrize(
    ("mesh_shape", "settings"),
    [((1, 1), {}), ((2, 2), {"num_iterations": 2, "kl_loss_mode": "low_var_kl"})],
    ids=["default", "sharded_off_policy"],
)
def test_two_learner_steps_match(monkeypatch, mesh_shape, settings):
    stock_logs, stock_update = learn("grpo", mesh_shape, **settings)
    monkeypatch.setattr(algo_core, "compute_entropy_from_logits", lambda _: pytest.fail("Tunix's loss ran"))
    logs, update = learn(POLICY_LOSS, mesh_shape, **settings)
    assert len(logs["loss"]) == 2
    for name, values in stock_logs.items():
        np.testing.assert_allclose(logs[name], values, rtol=1e-4, atol=1e-6, err_msg=name)
    assert np.linalg.norm(update - stock_update) < 1e-4 * np.linalg.norm(stock_update)


class SegmentAware(toys.ToyTransformer):
    """Tunix's toy ignores positions and segments, and so would hide wrong ones."""

    def __call__(self, x, positions, cache=None, attention_mask=None, segment_ids=None):
        seen = positions + 3 * segment_ids + (0 if attention_mask is None else attention_mask.sum(-1))
        return super().__call__((x + seen) % V, positions)


class SegmentBlind(toys.ToyTransformer):
    def __call__(self, x, positions, cache, attention_mask):
        return super().__call__(x, positions)


def example(model, packed=False):
    """Left-padded prompts; ragged completions, one of them empty; ratios on both sides of the clip."""
    rng = np.random.default_rng(0)
    prompt_mask = np.arange(PROMPT) >= np.arange(B)[:, None] % 3
    mask = np.arange(T) < np.array([7, 1, 4, 0, 6, 7])[:, None]
    prompts, ids = rng.integers(3, V, (B, PROMPT)) * prompt_mask, rng.integers(3, V, (B, T)) * mask
    advantages, segments = np.array([1.0, -0.5, 2.0, 9.0, -1.5, 0.0]), {}
    if packed:
        prompts, prompt_mask, advantages = prompts[:, :0], prompt_mask[:, :0], rng.normal(size=(B, T))
        positions = np.tile(np.arange(T) % 4, (B, 1))
        segments = {"segment_ids": np.tile(1 + np.arange(T) // 4, (B, 1)), "segment_positions": positions}
        mask &= positions > 0
    logps = common.compute_per_token_logps(*nnx.split(model), prompts, ids, PAD, EOS, **segments)
    ref, old = logps + 0.6 * rng.normal(size=(2, B, T)) + 0.4 * rng.normal(size=(2, B, 1))
    batch = common.TrainExample(prompts, prompt_mask, ids, mask, advantages, ref, old, **segments)
    return jax.tree.map(jnp.asarray, batch)


def config_with(base=GRPOConfig, **settings):
    """The learners and their subclasses add fields to the config, as here."""
    config = base()
    for name, value in {"temperature": 0.8, **settings}.items():
        setattr(config, name, value)
    return config


def assert_same(model, batch, config):
    def run(loss_fn):
        step = nnx.value_and_grad(lambda m, b: loss_fn(m, b, config, PAD, EOS), has_aux=True)
        (loss, aux), gradient = nnx.jit(step)(model, batch)
        return {"loss": float(loss), **jax.tree.map(float, aux)}, np.float64(flat(gradient))

    (values, gradient), (ours, our_gradient) = run(algo_core.grpo_loss_fn), run(grpo_loss_fn)
    assert ours == pytest.approx(values, rel=5e-5, abs=1e-7)
    assert np.linalg.norm(our_gradient - gradient) < 5e-5 * np.linalg.norm(gradient)


MODES = [
    "token-mean",
    "sequence-mean-token-mean",
    "sequence-mean-token-scale",
    "seq-mean-token-sum",
    "sequence-mean-token-sum-norm",
]


@pytest.mark.parametrize(
    "settings",
    [
        *({"loss_agg_mode": mode, "epsilon_c": 1.5} for mode in MODES),
        {"kl_loss_mode": "mse_kl", "temperature": 0.0},
        {"kl_loss_mode": "low_var_kl", "kl_clamp_value": 0.2, "beta": 0.5},
        {"loss_algo": "gspo-token", "epsilon": 0.1, "epsilon_high": 0.15},
        {"beta": 0.0},
        {"base": DAPOConfig},
    ],
    ids=lambda settings: ",".join(f"{k}={getattr(v, '__name__', v)}" for k, v in settings.items()),
)
def test_settings(settings):
    model = toy_model(cls=SegmentAware)
    assert_same(model, example(model), config_with(**settings))


@pytest.mark.parametrize(
    "fields",
    [
        {"old_per_token_logps": None},
        {"ref_per_token_logps": None},
        {"sampler_is_weights": np.random.default_rng(1).uniform(0.1, 2, (B, T)).astype(np.float32)},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_inputs(fields):
    model = toy_model(cls=SegmentBlind)
    assert_same(model, example(model).replace(**fields), config_with())


def test_packed_rows():
    model = toy_model(cls=SegmentAware)
    assert_same(model, example(model, packed=True), config_with())


@pytest.mark.parametrize("loss_algo", ["grpo", "gspo-token"])
def test_log_ratios_beyond_tunixs_bounds(loss_algo):
    model = toy_model()
    batch = example(model)
    # One outlier of each sign under each sign of advantage, and a one-token sequence that is one.
    shift = jnp.zeros((B, T)).at[0, :2].set(jnp.array([50, -21])).at[4, :2].set(jnp.array([-60, 22]))
    for old in (batch.old_per_token_logps + shift, batch.old_per_token_logps.at[1, 0].add(-15)):
        assert_same(model, batch.replace(old_per_token_logps=old), config_with(loss_algo=loss_algo))


@pytest.mark.parametrize(
    ("name", "value"),
    [("loss_agg_mode", "mean"), ("kl_loss_mode", "k9"), ("loss_algo", "gspo"), ("epsilon_c", 0.5)],
)
def test_refuses_by_name(name, value):
    model = toy_model()
    with pytest.raises(ValueError, match=name):
        grpo_loss_fn(model, example(model), config_with(**{name: value}), PAD, EOS)


def test_the_manual(documented):
    cluster = make_cluster()
    names = {"cluster": cluster, "reward": reward, "dataset": DATASET}
    for block in documented("tunix"):
        exec(block, names)
    assert function_registry.get_policy_loss_fn(names["config"].policy_loss_fn) is grpo_loss_fn
    assert cluster.actor_trainer.train_steps == 2


def test_another_version_is_refused_on_import(pretend_installed):
    pretend_installed("tunix", "99.0")
    with pytest.raises(ImportError, match="The tunix adapter needs"):
        importlib.reload(sys.modules["grpo_jax.integrations.tunix"])
