"""The adapter's objective: real learner runs, each setting against Tunix's own loss, and packed rows in float64."""

import contextlib
import dataclasses
import os
import textwrap

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from tunix.rl import algo_core, common, function_registry
from tunix.rl import rl_cluster as cluster_lib
from tunix.rl.agentic import agentic_grpo_learner, agentic_rl_learner
from tunix.rl.grpo.dapo_learner import DAPOConfig
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.rollout.base_rollout import RolloutConfig
from tunix.tests import test_common as toys
from xla_options import QUICK_FLAGS

from grpo_jax.integrations.tunix import POLICY_LOSS, compute_per_token_logps, grpo_loss_fn

os.environ.setdefault("XLA_FLAGS", QUICK_FLAGS)  # read when the first array is made

B, PROMPT, T, V = 6, 4, 7, 22
PAD, EOS = 0, 2
DATASET = [{"prompts": np.array(batch)} for batch in (["input string", "hello"], ["My name is", "Tunix"])]
MODES = [
    "token-mean",
    "sequence-mean-token-mean",
    "sequence-mean-token-scale",
    "seq-mean-token-sum",
    "sequence-mean-token-sum-norm",
]
GSPO = {"loss_algo": "gspo-token", "epsilon": 3e-4}
# Each of the adapter's warnings announces a fallback, so a test must expect it. These toys all mix tokens themselves.
pytestmark = pytest.mark.filterwarnings("error:.*grpo-loss", "ignore:grpo-loss runs this model on padded rows")


@contextlib.contextmanager
def stock_tunix():
    """Tunix as it is without the adapter."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(common, "compute_per_token_logps", common.compute_per_token_logps.__wrapped__)
        yield


def toy_model(seed=0, cls=toys.ToyTransformer):
    return cls(toys.ModelConfig(vocab_size=V, num_layers=1), rngs=nnx.Rngs(seed))


class SegmentAware(toys.ToyTransformer):
    """Tunix's toy ignores positions and segments, and so would hide wrong ones."""

    def __call__(self, x, positions, cache=None, attention_mask=None, segment_ids=None, forced_routed_experts=None):
        seen = positions + 3 * segment_ids + attention_mask.sum(-1)
        seen += 0 if forced_routed_experts is None else forced_routed_experts.sum((2, 3))
        return super().__call__((x + seen) % V, positions)


class Causal(nnx.Module):
    """Takes no segments. A sequence's logits are the same in any layout only if the mask and positions are right."""

    def __init__(self, dtype=jnp.float32):
        rngs = nnx.Rngs(0)
        self.config = toys.ModelConfig(vocab_size=V, num_layers=1)
        self.tokens, self.places = (nnx.Param(rngs.normal((size, 16))) for size in (V, 32))
        self.head = nnx.Linear(16, V, dtype=dtype, bias_init=nnx.initializers.normal(1), rngs=rngs)

    def __call__(self, x, positions, cache, attention_mask, output_hidden_states=False):
        states = self.tokens[...][x] + self.places[...][positions]
        if attention_mask is not None and cache is None:
            states += 0.3 * attention_mask.astype(states.dtype) @ states
        return self.head(states), cache

    num_embed = V


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]).astype(np.float64)


def assert_close(got, wanted, bound):
    assert np.linalg.norm(got - wanted) < bound * np.linalg.norm(wanted)


def reward(completions, **_):
    return [float(sum(text.encode()) % 17) for text in completions]


def make_cluster(mesh_shape=(1, 1), models=None, rate=0.1, **training):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[: np.prod(mesh_shape)]).reshape(mesh_shape), ("fsdp", "tp"))
    roles = (cluster_lib.Role.ACTOR, cluster_lib.Role.REFERENCE, cluster_lib.Role.ROLLOUT)
    config = cluster_lib.ClusterConfig(
        role_to_mesh=dict.fromkeys(roles, mesh),
        training_config=cluster_lib.RLTrainingConfig(
            actor_optimizer=optax.sgd(rate), eval_every_n_steps=10, max_steps=2, **training
        ),
        rollout_config=RolloutConfig(max_tokens_to_generate=8, max_prompt_length=8, kv_cache_size=32, temperature=0.9),
    )
    actor, reference = models or (toy_model(), toy_model(1))
    return cluster_lib.RLCluster(actor=actor, reference=reference, tokenizer=toys.MockVocab(), cluster_config=config)


def learn(cluster, policy_loss_fn, **settings):
    """The logged metrics, and the change of the weights."""
    trainer = cluster.actor_trainer
    before = flat(nnx.state(trainer.model, nnx.Param))
    if settings.get("num_iterations", 1) > 1:
        settings["use_rollout_logps"] = False
    GRPOLearner(cluster, GRPOConfig(policy_loss_fn=policy_loss_fn, num_generations=4, **settings), reward).train(
        DATASET
    )
    names = "loss", "kl", "pg_clipfrac"
    logs = {name: np.array(trainer.metrics_logger.get_metric_history("actor", name, "train")) for name in names}
    return logs, flat(nnx.state(trainer.model, nnx.Param)) - before


def assert_same_run(run, wanted):
    assert len(run[0]["loss"]) == 2
    for name, values in wanted[0].items():
        np.testing.assert_allclose(run[0][name], values, rtol=1e-4, atol=1e-6, err_msg=name)
    assert_close(run[1], wanted[1], 1e-4)


def test_two_learner_steps_on_a_mesh_match(monkeypatch):
    with stock_tunix():
        wanted = learn(make_cluster((2, 2)), "grpo", kl_loss_mode="low_var_kl")
    jax.clear_caches()
    monkeypatch.setattr(common, "selective_log_softmax", lambda *_: pytest.fail("Tunix's softmax ran"))
    assert_same_run(learn(make_cluster((2, 2)), POLICY_LOSS, kl_loss_mode="low_var_kl"), wanted)


def test_a_stock_learner_keeps_its_bits():
    def run():
        cluster = make_cluster(models=(Causal(jnp.bfloat16), toy_model(1)))
        return flat(learn(cluster, "grpo", num_iterations=2))

    with stock_tunix(), pytest.MonkeyPatch.context() as patch:
        method = "_generate_and_compute_advantage"
        patch.setattr(GRPOLearner, method, getattr(GRPOLearner, method).__wrapped__)
        wanted = run()
    assert np.linalg.norm(wanted) > 0
    np.testing.assert_array_equal(run(), wanted)


def test_any_other_caller_gets_tunixs_own_scores():
    model, function = Causal(jnp.bfloat16), common.compute_per_token_logps
    for batch in (example(None), packed(example(None))):
        actual, wanted, ours = (
            logps_of(model, batch, each, temperature=0.9)
            for each in (function, function.__wrapped__, compute_per_token_logps)
        )
        assert np.array_equal(actual, wanted) and not np.array_equal(actual, ours)


@pytest.mark.parametrize("policy_loss_fn", ["grpo", POLICY_LOSS])
def test_the_agentic_learner_scores_its_trajectories_as_its_loss_does(policy_loss_fn):
    model, batch, seen = Causal(jnp.bfloat16), example(None), []

    def score_and_stop():
        seen.append(logps_of(model, batch, common.compute_per_token_logps, temperature=0.9))
        raise StopIteration

    class Engine:
        """The method's first use of the engine stands for its scoring, as a real one needs an agent."""

        actor_trainer = Causal()
        rollout = property(lambda self: score_and_stop())

    learner = object.__new__(agentic_grpo_learner.GRPOLearner)
    learner.algo_config = agentic_grpo_learner.GRPOConfig(policy_loss_fn=policy_loss_fn)
    learner.rl_engine = Engine()
    with pytest.raises(StopIteration):
        learner._process_results([])
    function = compute_per_token_logps if policy_loss_fn == POLICY_LOSS else common.compute_per_token_logps.__wrapped__
    np.testing.assert_array_equal(seen[0], logps_of(model, batch, function, temperature=0.9))


def test_a_learner_s_old_reference_and_current_logps_agree_in_bfloat16():
    cluster = make_cluster(models=(Causal(jnp.bfloat16), Causal(jnp.bfloat16)), rate=1.0)
    logs, _ = learn(cluster, POLICY_LOSS, num_iterations=2, kl_loss_mode="mse_kl", **GSPO)
    assert logs["pg_clipfrac"][0] == 0
    assert logs["kl"][0] < 1e-11
    assert logs["pg_clipfrac"][1] > 0.1  # the second step is off-policy


def test_a_learner_that_packs_takes_the_padded_step():
    def run(**training):
        cluster = make_cluster(models=(Causal(), toy_model(1)), **training)
        return learn(cluster, POLICY_LOSS, loss_agg_mode="sequence-mean-token-scale")

    assert_same_run(run(max_seq_tokens_per_device=128), run())


def logps_of(model, batch, function=compute_per_token_logps, **keywords):
    packing = {"segment_ids": batch.segment_ids, "segment_positions": batch.segment_positions}
    return function(*nnx.split(model), batch.prompt_ids, batch.completion_ids, PAD, EOS, **packing, **keywords)


def example(model, vocab=V):
    """Left-padded prompts; ragged completions, one of them empty; ratios on both sides of the clip."""
    rng = np.random.default_rng(0)
    prompt_mask = np.arange(PROMPT) >= np.arange(B)[:, None] % 3
    mask = np.arange(T) < np.array([7, 1, 4, 0, 6, 7])[:, None]
    prompts, ids = rng.integers(3, vocab, (B, PROMPT)) * prompt_mask, rng.integers(3, vocab, (B, T)) * mask
    advantages = np.array([1.0, -0.5, 2.0, 9.0, -1.5, 0.0])
    batch = jax.tree.map(jnp.asarray, common.TrainExample(prompts, prompt_mask, ids, mask, advantages, None, None))
    if model is None:
        return batch
    noise = 0.6 * rng.normal(size=(2, B, T)) + 0.4 * rng.normal(size=(2, B, 1))
    ref, old = logps_of(model, batch, temperature=0.8) + jnp.float32(noise)
    return batch.replace(ref_per_token_logps=ref, old_per_token_logps=old)


def packed(batch, rows=((0, 1, 3), (2, 4, 5), ()), width=32):
    """The same sequences end to end. The last row is all padding, as one that fills up a batch is."""
    real = np.concatenate([batch.prompt_mask, batch.completion_mask], axis=1)

    def pack(completions, prompts=None):
        if completions is None:
            return None
        prompts = np.zeros((B, PROMPT), completions.dtype) if prompts is None else prompts
        whole = np.concatenate([prompts, completions], axis=1)
        joined = [np.concatenate([whole[0, :0], *(whole[i, real[i]] for i in row)]) for row in rows]
        return jnp.asarray(np.stack([np.pad(row, (0, width - len(row))) for row in joined]))

    place = {sequence: 1 + i for row in rows for i, sequence in enumerate(row)}
    segments, positions = np.array([[place[i]] * (PROMPT + T) for i in range(B)]), real.cumsum(axis=1) - 1
    return common.TrainExample(
        jnp.zeros((len(rows), 0), jnp.int32),
        jnp.zeros((len(rows), 0), bool),
        pack(batch.completion_ids, batch.prompt_ids),
        pack(batch.completion_mask),
        pack(jnp.broadcast_to(batch.advantages[:, None], (B, T))),
        pack(batch.ref_per_token_logps),
        pack(batch.old_per_token_logps),
        segment_ids=pack(segments[:, PROMPT:], segments[:, :PROMPT]),
        segment_positions=pack(positions[:, PROMPT:], positions[:, :PROMPT]),
    )


def config_with(base=GRPOConfig, **settings):
    """The learners and their subclasses add fields to the config, as here."""
    config = base(epsilon=settings.pop("epsilon", 0.2))
    for name, value in {"temperature": 0.8, **settings}.items():
        setattr(config, name, value)
    return config


def step(loss_fn, config, **keywords):
    """A function of the model and the batch. It gives the loss, all that `loss_fn` returned, and the gradient."""

    def loss(model, batch):
        output = loss_fn(model, batch, config, PAD, EOS, **keywords)
        return output.primary_loss.compute(), {"loss": output.primary_loss, **output.aux_metrics}

    return nnx.value_and_grad(loss, has_aux=True)


def run(loss_fn, model, batch, config, **keywords):
    """The metrics, with both parts of each weighted one, and the gradient."""
    (_, metrics), gradient = nnx.jit(step(loss_fn, config, **keywords))(model, batch)
    values = {}
    for name, metric in metrics.items():
        values[name] = float(metric.compute() if hasattr(metric, "compute") else metric)
        if hasattr(metric, "denominator"):
            values[f"{name} denominator"] = float(np.sum(metric.denominator))
    return values, flat(gradient)


def assert_same(model, batch, config, **keywords):
    with stock_tunix():
        values, gradient = run(algo_core.grpo_loss_fn, model, batch, config, **keywords)
    ours, our_gradient = run(grpo_loss_fn, model, batch, config, **keywords)
    assert ours == pytest.approx(values, rel=5e-5, abs=1e-6)
    assert_close(our_gradient, gradient, 5e-5)


def in_float64(model, batch, config):
    """The loss, the entropy and the gradient of a padded batch, from the model's own logits."""
    ids, positions, attention_mask, _ = common.process_ids(batch.prompt_ids, batch.completion_ids, PAD, EOS)
    graphdef, params, rest = nnx.split(model, nnx.Param, ...)

    def logits_of(params):
        own = nnx.merge(graphdef, params, rest, copy=True)
        return own(ids, positions=positions, cache=None, attention_mask=attention_mask)[0]

    logits = jax.jit(logits_of)(params)
    z = np.float64(logits)[:, PROMPT - 1 : -1] / config.temperature
    every_logp = z - np.logaddexp.reduce(z, axis=-1, keepdims=True)
    is_action = np.arange(z.shape[-1]) == np.asarray(batch.completion_ids)[..., None]
    logps, mask = every_logp[is_action].reshape(B, T), np.asarray(batch.completion_mask)
    old, ref = (logps if x is None else np.float64(x) for x in (batch.old_per_token_logps, batch.ref_per_token_logps))
    lengths, sequences = np.maximum(mask.sum(1, keepdims=True), 1), mask.any(1).sum()
    denominators = [mask.sum(), sequences * lengths, sequences * T, sequences, B]
    shares, advantages = mask / denominators[MODES.index(config.loss_agg_mode)], np.float64(batch.advantages)[:, None]
    gap = (logps - old) * mask
    ratio = np.exp(gap.sum(1, keepdims=True) / lengths if config.loss_algo == "gspo-token" else gap)
    unclipped, clipped = -advantages * ratio, -advantages * ratio.clip(1 - config.epsilon, 1 + config.epsilon)
    beta = 0 if batch.ref_per_token_logps is None else config.beta
    slopes = shares * (np.where(clipped > unclipped, 0, unclipped) + beta)
    of_logits = np.zeros(logits.shape)
    of_logits[:, PROMPT - 1 : -1] = slopes[..., None] * (is_action - np.exp(every_logp)) / config.temperature
    values = {
        "loss": np.sum(shares * (np.maximum(unclipped, clipped) + beta * (logps - ref))),
        "entropy": -np.sum(shares[..., None] * np.exp(every_logp) * every_logp),
    }
    return values, flat(jax.jit(jax.grad(lambda params: jnp.vdot(logits_of(params), of_logits)))(params))


def assert_right(got, wanted, bound=2e-5):
    assert {name: got[0][name] for name in wanted[0]} == pytest.approx(wanted[0], rel=bound)
    assert_close(got[1], wanted[1], bound)


def named(settings):
    return ",".join(f"{name}={getattr(value, '__name__', value)}" for name, value in settings.items())


@pytest.mark.parametrize(
    "settings",
    [
        *({"loss_agg_mode": mode, "epsilon_c": 1.5} for mode in MODES),
        {"kl_loss_mode": "mse_kl", "temperature": 0.0},
        {"kl_loss_mode": "low_var_kl", "kl_clamp_value": 0.2, "beta": 0.5},
        {"loss_algo": "gspo-token", "epsilon": 0.1, "epsilon_high": 0.15, "beta": 0.0},
        {"base": DAPOConfig},
        {"sampler_is": "token", "seq_logprob_error_threshold": 1.9},
        {"sampler_rs": "geometric", "sampler_rs_min": 0.7, "sampler_rs_max": 1.5},
    ],
    ids=named,
)
def test_settings(settings):
    model = toy_model(cls=SegmentAware)
    assert_same(model, example(model), config_with(**settings))


@pytest.mark.parametrize(
    "fields",
    [
        {"old_per_token_logps": None, "ref_per_token_logps": None},
        {"sampler_is_weights": np.random.default_rng(1).uniform(0.1, 2, (B, T)).astype(np.float32)},
        {"routed_experts": np.random.default_rng(1).integers(0, 4, (B, 11, 1, 2))},
        {"completion_attention_mask": np.arange(B * T).reshape(B, T) % 3 > 0},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_the_agentic_learner_s_inputs(fields):
    model = toy_model(cls=SegmentAware)
    batch = agentic_rl_learner.TrainExample(**{**vars(example(model)), "policy_version": np.zeros(B), **fields})
    assert_same(model, batch, config_with(agentic_grpo_learner.GRPOConfig, beta=0.0))


@pytest.mark.parametrize("loss_algo", ["grpo", "gspo-token"])
def test_log_ratios_beyond_tunixs_bounds(loss_algo):
    model = toy_model()
    batch = example(model)
    # One outlier of each sign under each sign of advantage, and a one-token sequence that is one.
    shift = jnp.zeros((B, T)).at[0, :2].set(jnp.array([50, -21])).at[4, :2].set(jnp.array([-60, 22]))
    for old in (batch.old_per_token_logps + shift, batch.old_per_token_logps.at[1, 0].add(-15)):
        assert_same(model, batch.replace(old_per_token_logps=old), config_with(loss_algo=loss_algo))


@pytest.mark.parametrize(
    "settings",
    [*({"loss_agg_mode": mode} for mode in MODES), {"loss_algo": "gspo-token", "epsilon": 0.1}],
    ids=named,
)
def test_packed_rows_give_the_padded_layout_s_loss(settings):
    model, config = Causal(), config_with(max_response_length=T, **settings)
    batch = example(model)
    metrics, gradient = run(grpo_loss_fn, model, packed(batch), config)
    assert_right((metrics, gradient), in_float64(model, batch, config))
    assert metrics == pytest.approx(run(grpo_loss_fn, model, batch, config)[0], rel=2e-5, abs=1e-6)


def test_packed_rows_need_the_padded_length_to_scale_by():
    with pytest.raises(ValueError, match="Set the config's max_response_length"):
        grpo_loss_fn(Causal(), packed(example(None)), config_with(loss_agg_mode=MODES[2]), PAD, EOS)


def test_tunixs_own_loss_keeps_its_attention_on_packed_rows():
    model, batch = Causal(), packed(example(Causal()))
    batch = batch.replace(num_segments=4)
    with stock_tunix():
        wanted = run(algo_core.grpo_loss_fn, model, batch, config_with())
    assert_right(run(algo_core.grpo_loss_fn, model, batch, config_with()), wanted)


@pytest.mark.parametrize("policy_loss_fn", ["grpo", POLICY_LOSS])
def test_the_agentic_learner_scores_packed_rows_as_its_loss_does(policy_loss_fn):
    config = agentic_grpo_learner.GRPOConfig(
        policy_loss_fn=policy_loss_fn, kl_loss_mode="mse_kl", max_response_length=8
    )
    learner = object.__new__(agentic_grpo_learner.GRPOLearner)  # a real one needs an agent and an environment
    learner.rl_engine, learner.algo_config = make_cluster(models=(Causal(), Causal())), config
    learner._full_batch_size, config.temperature = B, 0.9
    batch = learner._compute_packed_logps(packed(example(None)).replace(num_segments=4))
    assert np.linalg.norm(batch.ref_per_token_logps) > 1
    assert run(function_registry.get_policy_loss_fn(policy_loss_fn), Causal(), batch, config)[0]["kl"] < 1e-11


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("loss_agg_mode", "mean", "loss_agg_mode|aggregation mode"),
        ("kl_loss_mode", "k9", "low_var_kl"),
    ],
)
def test_refuses_bad_settings(name, value, message):
    model = toy_model()
    with pytest.raises(ValueError, match=message):
        run(grpo_loss_fn, model, example(model), config_with(**{name: value}))


@dataclasses.dataclass(kw_only=True)
class WiderConfig(GRPOConfig):
    bonus: float = 0.0


@flax.struct.dataclass(frozen=True)
class WiderExample(common.TrainExample):
    bonuses: jax.Array | None = None


@pytest.mark.parametrize("name", ["algo_config.bonus", "algo_config.undeclared", "train_example.bonuses", "keyword"])
def test_what_is_unknown_reaches_tunixs_own_loss(name, monkeypatch):
    owner, _, field = name.rpartition(".")
    given = {owner: {field: 0.5}}
    config = config_with(WiderConfig, **given.get("algo_config", {}))
    batch = WiderExample(**vars(example(None)), **given.get("train_example", {}))
    monkeypatch.setattr(algo_core, "grpo_loss_fn", lambda *arguments, **keywords: (arguments, keywords))
    with pytest.warns(UserWarning, match=f"does not know {name}, so"):
        arguments, keywords = grpo_loss_fn(None, batch, config, PAD, EOS, **given.get("", {}))
    assert arguments[1] is batch and arguments[2] is config
    assert keywords == given.get("", {})


def test_unknown_fields_at_their_defaults_are_not_in_use():
    model, config = Causal(), config_with(WiderConfig)
    batch = WiderExample(**vars(example(model)))
    assert_right(run(grpo_loss_fn, model, batch, config, unset=None), in_float64(model, batch, config))


def test_score_centering_is_scored_by_tunix():
    model, rng = toy_model(), np.random.default_rng(0)
    top = {
        "old_topk_token_ids": rng.integers(0, V, (B, T, 3)),
        "old_topk_logps": np.log(rng.uniform(0.1, 0.3, (B, T, 3))),
    }
    with pytest.warns(UserWarning, match="cannot use topk_token_ids"):
        assert_same(model, example(model).replace(**top), config_with(score_centering=True))


def test_a_newer_tunix_keeps_its_objective_and_its_new_arguments(python):
    script = """
        from importlib import metadata
        import jax.numpy as jnp, pytest
        from flax import nnx
        from tunix.rl import algo_core, common
        from tunix.tests import test_common as toys

        def newer_helper(graphdef, state, prompt_tokens, completion_tokens, pad_id, eos_id, stop_gradient=True, top=0):
            return f"top={top}"

        version, common.compute_per_token_logps = metadata.version, newer_helper
        common.model_call_contains = lambda model, name: True
        from tunix.rl.common import compute_per_token_logps  # before the adapter, as sorted imports are
        metadata.version = lambda name: "0.2.0" if name == "google-tunix" else version(name)
        algo_core.grpo_loss_fn = lambda model, ids, config, pad, eos, **keywords: common.compute_per_token_logps(
            *nnx.split(model), ids, ids, pad, eos, stop_gradient=False, **keywords
        )
        common.selective_log_softmax = None

        with pytest.warns(UserWarning, match="0.2.0 is newer") as caught:
            from grpo_jax.integrations.tunix import grpo_loss_fn
            model, ids = toys.ToyTransformer(toys.ModelConfig(num_layers=0), rngs=nnx.Rngs(0)), jnp.array([[3, 4]])
            logps = grpo_loss_fn(model, ids, None, 0, 2)
        assert len([w for w in caught if "grpo-loss" in str(w.message)]) == 1
        wanted = nnx.log_softmax(model(ids, None)[0])[0, jnp.array([1, 0]), ids[0]]
        assert jnp.allclose(logps[0], wanted, rtol=1e-5)
        with pytest.warns(UserWarning, match="cannot use top, so"):
            assert grpo_loss_fn(model, ids, None, 0, 2, top=5) == "top=5"
        assert compute_per_token_logps is common.compute_per_token_logps is not newer_helper
    """
    done = python("-c", textwrap.dedent(script))
    assert done.returncode == 0, done.stderr


def test_the_manual(documented):
    cluster = make_cluster()
    names = {"cluster": cluster, "reward": reward, "dataset": DATASET}
    for block in documented("tunix"):
        exec(block, names)
    assert function_registry.get_policy_loss_fn(names["config"].policy_loss_fn) is grpo_loss_fn
    assert cluster.actor_trainer.train_steps == 2
