"""Real `train()` calls of Tunix's own models on the tree, beside stock Tunix and float64."""

import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from test_tunix import EOS, GSPO, PAD, V, assert_close, example, flat, reward, run
from test_tunix_heads import randomised, with_lora
from tunix.models import gpu_kernels
from tunix.models.gemma import model as gemma
from tunix.models.gemma3 import model as gemma3
from tunix.models.gemma4 import model as gemma4
from tunix.models.llama3 import model as llama3
from tunix.models.qwen2 import model as qwen2
from tunix.models.qwen3 import model as qwen3
from tunix.models.qwen3p5 import model as qwen3p5
from tunix.rl import algo_core
from tunix.rl import rl_cluster as cluster_lib
from tunix.rl.agentic import agentic_grpo_learner
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.rollout.base_rollout import RolloutConfig, RolloutOutput
from tunix.tests import test_common as toys

from grpo_jax.integrations.tunix import POLICY_LOSS
from grpo_jax.integrations.tunix.computed import Objective
from grpo_jax.integrations.tunix.forward import ModelTokens, ScoringOptions
from grpo_jax.integrations.tunix.tree import OnTree, Scorer
from grpo_jax.models import forward as model_passes
from grpo_jax.semantics.tree.shapes import Shapes

pytestmark = pytest.mark.filterwarnings("error:.*grpo-loss")

VOCAB, PROMPT, COMPLETION, SAMPLES, WINDOW = 24, 12, 10, 4, 5
SIZES = {"num_layers": 2, "embed_dim": 16, "hidden_dim": 32, "num_heads": 4, "head_dim": 8, "num_kv_heads": 2}
FLOAT32 = {"dtype": jnp.float32, "param_dtype": jnp.float32}
PROMPTS = ["input string", "hello", "My name is", "Tunix"]
DATASET = [{"prompts": np.array(PROMPTS)}, {"prompts": np.array(PROMPTS[::-1])}]


def llama_like(module, cls, **settings):
    config = module.ModelConfig(**SIZES, vocab_size=VOCAB, rope_theta=100, norm_eps=1e-6, **settings)
    return cls(config, rngs=nnx.Rngs(0))


def gemma_like(module, cls, **settings):
    config = module.ModelConfig(**{**SIZES, **settings}, num_embed=VOCAB, sliding_window_size=WINDOW)
    return cls(config, rngs=nnx.Rngs(0))


def gemma2(**settings):
    kinds = [gemma.AttentionType.LOCAL_SLIDING, gemma.AttentionType.GLOBAL]
    settings |= {"use_post_attn_norm": True, "use_post_ffw_norm": True, "attention_types": kinds}
    return gemma_like(gemma, gemma.Gemma, final_logit_softcap=4.0, attn_logits_soft_cap=2.0, **settings)


def gemma4_sharing_keys(**settings):
    kinds = gemma4.AttentionType.LOCAL_SLIDING, gemma4.AttentionType.GLOBAL
    settings |= {"num_layers": 4, "attention_pattern": kinds, "frac_shared_layers": 0.5, "per_layer_input_dim": 4}
    return gemma_like(gemma4, gemma4.Gemma4, global_key_size=16, final_logit_softcap=3.0, **FLOAT32, **settings)


def qwen3_with_lora():
    """The adapters are made without checkpoints, as in Tunix's own scripts."""
    model = with_lora(llama_like(qwen3, qwen3.Qwen3, **FLOAT32), ".*(attn|q_proj|gate_proj)")
    model.config.remat_config = qwen3.RematConfig.DECODER
    return model


MODELS = {
    "qwen2": lambda: llama_like(qwen2, qwen2.Qwen2, use_tied_embedding=True, remat_config=qwen2.RematConfig.DECODER),
    "qwen3": lambda: llama_like(qwen3, qwen3.Qwen3, **FLOAT32),
    "qwen3_experts": lambda: llama_like(qwen3, qwen3.Qwen3, num_experts=4, num_experts_per_tok=2, **FLOAT32),
    "qwen3_lora": qwen3_with_lora,
    "llama3": lambda: llama_like(llama3, llama3.Llama3, remat_config=llama3.RematConfig.BLOCK),
    "gemma2": lambda: gemma2(remat_config=gemma.RematConfig.DECODER),
    "gemma3": lambda: gemma_like(gemma3, gemma3.Gemma3, param_dtype=jnp.float32, remat_config=gemma3.RematConfig.BLOCK),
    "gemma3_lora": lambda: with_lora(
        gemma_like(gemma3, gemma3.Gemma3, param_dtype=jnp.float32), ".*(q_einsum|kv_einsum)"
    ),
    "gemma4": lambda: gemma4_sharing_keys(remat_config=gemma4.RematConfig.BLOCK),
}


def scripted(prompts, full_prompts=False, inner_padding=False):
    """Each prompt's ids follow from its text, and each completion's from its place too."""
    rows, completions = np.zeros((len(prompts), PROMPT), np.int32), []
    for row, prompt in enumerate(prompts):
        rng, own = (np.random.default_rng([*str(prompt).encode(), *more]) for more in ((), [row % SAMPLES]))
        length = PROMPT if full_prompts else rng.integers(7, PROMPT)
        rows[row, -length:] = rng.integers(3, V, length)
        completions.append(np.insert(own.integers(3, V, own.integers(2, COMPLETION)), 1, [PAD] * inner_padding))
    return rows, completions


def make_cluster(name, mesh_shape=(1, 1), script=(), **training):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[: np.prod(mesh_shape)]).reshape(mesh_shape), ("fsdp", "tp"))
    roles = (cluster_lib.Role.ACTOR, cluster_lib.Role.REFERENCE, cluster_lib.Role.ROLLOUT)
    config = cluster_lib.ClusterConfig(
        role_to_mesh=dict.fromkeys(roles, mesh),
        training_config=cluster_lib.RLTrainingConfig(
            actor_optimizer=optax.sgd(0.02), eval_every_n_steps=2, max_steps=2, **training
        ),
        rollout_config=RolloutConfig(max_tokens_to_generate=COMPLETION, max_prompt_length=PROMPT, temperature=0.9),
    )
    actor, reference = (randomised(MODELS.get(name, name)) for _ in range(2))
    nnx.update(reference, jax.tree.map(lambda x: 0.9 * x, nnx.state(reference)))
    cluster = cluster_lib.RLCluster(actor=actor, reference=reference, tokenizer=toys.MockVocab(), cluster_config=config)

    def generate(prompts, *_, **__):
        rows, completions = scripted(prompts, **dict.fromkeys(script, True))
        texts, lengths = [" ".join(map(str, x)) for x in completions], (rows != PAD).sum(1)
        return RolloutOutput(texts, None, completions, rows, None, prompt_lengths=lengths)

    cluster.generate = generate
    return cluster


def half_silent(prompts, completions, **_):
    return [score * (len(prompt) > 5) for prompt, score in zip(prompts, reward(completions), strict=True)]


def grpo_learner(cluster, policy_loss_fn, **settings):
    settings = {"use_rollout_logps": False, "kl_loss_mode": "low_var_kl", **settings}
    return GRPOLearner(
        cluster, GRPOConfig(policy_loss_fn=policy_loss_fn, num_generations=SAMPLES, **settings), half_silent
    )


def trained(learner, evaluation=None):
    """All that the trainer logged, and the change of the weights."""
    trainer, logs = learner.rl_engine.actor_trainer, {}
    before, log = flat(nnx.state(trainer.model, nnx.Param)), trainer.metrics_logger.log

    def note(prefix, name, value, mode, *step):
        if prefix == "actor":
            logs.setdefault(f"{mode} {name}", []).append(float(value))
        log(prefix, name, value, mode, *step)

    trainer.metrics_logger.log = note
    learner.train(DATASET, evaluation)
    return logs, flat(nnx.state(trainer.model, nnx.Param)) - before


def assert_same_run(ours, stock):
    """Returns the shares of tokens."""
    shares = [ours[0].pop(f"train computed_tokens/{name}") for name in ("forward", "backward")]
    assert {name for name in ours[0] if "computed" not in name} == stock[0].keys() and len(stock[0]["train loss"]) >= 2
    for name, values in stock[0].items():
        np.testing.assert_allclose(ours[0][name], values, rtol=1e-3, atol=2e-5, err_msg=name)
    assert_close(ours[1], stock[1], 1e-3)
    return np.array(shares)


def compared(name, learner=grpo_learner, settings=(), evaluation=None, **cluster):
    runs = (
        trained(learner(make_cluster(name, **cluster), x, **dict(settings)), evaluation) for x in (POLICY_LOSS, "grpo")
    )
    return assert_same_run(*runs)


@pytest.mark.parametrize("name", MODELS)
def test_each_model_trains_as_in_stock_tunix(name):
    """Tunix's Gemma 2 misplaces its window in a row with padding on the left."""
    forward, backward = compared(name, script=["full_prompts"] * (name == "gemma2"))
    assert (forward < 0.6).all() and (backward == forward).all()


@pytest.mark.parametrize("name", ["gemma2", "gemma3", "gemma4"])
def test_a_window_counts_a_rows_own_tokens(name):
    model, (prompts, completions) = randomised(MODELS[name]), scripted(np.repeat(PROMPTS[:2], 2))
    ids = np.stack([np.pad(x, (0, COMPLETION - len(x))) for x in completions])
    graphdef, state = nnx.split(model)
    scorer = Scorer(ScoringOptions(PAD, EOS), ids.shape)
    found = OnTree(()).score((graphdef, state, nnx.State({})), ModelTokens(prompts, ids), None, scorer).scores[0]
    alone = nnx.jit(
        lambda own, row: own(row[None], jnp.arange(len(row))[None], None, jnp.tri(len(row), dtype=bool)[None])
    )
    for prompt, completion, logps in zip(prompts, completions, found, strict=True):
        row = np.append(prompt[prompt != PAD], completion)
        logits = np.float64(alone(model, np.pad(row, (0, PROMPT + COMPLETION - len(row))))[0][0])
        wanted = (logits - np.logaddexp.reduce(logits, 1, keepdims=True))[np.arange(len(row) - 1), row[1:]]
        np.testing.assert_allclose(logps[: len(completion)], wanted[-len(completion) :], atol=1e-4)


def test_silent_rows_accumulation_and_evaluation():
    training = {"mini_batch_size": 4, "train_micro_batch_size": 1}
    forward, backward = compared("qwen3", settings={"beta": 0.0}, evaluation=DATASET[:1], **training)
    assert ((backward > 0.3 * forward) & (backward < 0.7 * forward)).all()


def test_a_mesh_and_several_iterations():
    settings = {"num_iterations": 2, "loss_algo": "gspo-token", "loss_agg_mode": "token-mean", "beta": 0.0}
    forward, backward = compared("qwen2", settings=settings, mesh_shape=(2, 2))
    assert (forward < 0.6).all() and (backward < forward).all()


@pytest.mark.parametrize(
    "settings",
    [
        {"sampler_is": "token", "seq_logprob_error_threshold": 40.0, "loss_agg_mode": "sequence-mean-token-sum-norm"},
        {"sampler_rs": "geometric", "sampler_rs_min": 0.2, "sampler_rs_max": 1.0, "loss_algo": "gspo-token"},
    ],
)
def test_what_tunix_computes_across_tokens_needs_no_other_pass(settings):
    """The loss itself compares the sampler with the trainer here, and drops rows by that."""
    learner = grpo_learner(make_cluster("qwen3"), POLICY_LOSS, use_rollout_logps=True, **settings)
    trainer, batch = learner.rl_engine.actor_trainer, example(learner.rl_engine.actor_trainer.model)
    wanted = run(algo_core.grpo_loss_fn, trainer.model, batch, learner.algo_config)
    objective, tokens = Objective(learner.algo_config, PAD, EOS), ModelTokens(batch.prompt_ids, batch.completion_ids)
    scorer, (graphdef, state) = (
        Scorer(ScoringOptions(PAD, EOS, 0.9, False, True), (6, 7), objective),
        nnx.split(trainer.model),
    )
    with mock.patch.object(Shapes, "_candidates", lambda _, job, *__: [job.shape_of(16)]):
        model_passes._programs_for.cache_clear()
        scored = OnTree(()).score((graphdef, nnx.State({}), state), tokens, batch.completion_mask, scorer, batch)
    assert scored.shares[1] * 6 * 11 >= 32
    assert_close(flat(scored.gradients) / wanted[0]["loss denominator"], wanted[1], 1e-4)


def test_no_token_is_clipped_on_policy_in_bfloat16():
    cluster = make_cluster(lambda: llama_like(qwen3, qwen3.Qwen3, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16))
    logs, _ = trained(grpo_learner(cluster, POLICY_LOSS, num_iterations=2, beta=0.0, **GSPO))
    assert logs["train pg_clipfrac"][0] == 0 < logs["train pg_clipfrac"][1]


def test_packed_rows_take_the_padded_step():
    settings = {"loss_agg_mode": "sequence-mean-token-scale"}
    packed = trained(grpo_learner(make_cluster("gemma3", max_seq_tokens_per_device=128), POLICY_LOSS, **settings))
    assert_close(packed[1], trained(grpo_learner(make_cluster("gemma3"), "grpo", **settings))[1], 1e-3)
    assert max(packed[0]["train computed_tokens/forward"]) < 0.7


class Parser:
    assistant_token = ""

    def parse(self, messages, **_):
        return " ".join(str(message["content"]) for message in messages)

    def update_assistant_end_tokens(self, tokens):
        return tokens, 0


def agentic_learner(cluster, policy_loss_fn, **settings):
    calls = {}

    def generate(prompts, *_, **__):
        """It samples one row at a time, in any order."""
        prompt = next(x for x in PROMPTS if x in str(prompts[0]))
        calls[prompt] = sample = (calls.get(prompt, -1) + 1) % SAMPLES
        rows, completions = (x[sample:] for x in scripted([prompt] * (sample + 1)))
        sampled = [np.full(len(completions[0]), -3.0, np.float32)]
        return RolloutOutput(
            [str(completions[0])], None, completions, rows, sampled, prompt_lengths=(rows != PAD).sum(1)
        )

    cluster.generate = generate
    config = agentic_grpo_learner.GRPOConfig(
        policy_loss_fn=policy_loss_fn,
        num_generations=SAMPLES,
        max_response_length=COMPLETION,
        max_concurrency=1,
        **settings,
    )
    return agentic_grpo_learner.GRPOLearner(cluster, config, lambda completions, **_: reward(completions), Parser())


def test_the_agentic_learner():
    settings = {"num_iterations": 2, "use_rollout_logps": False}
    assert (compared("qwen3", agentic_learner, settings)[0] < 0.6).all()


def test_gpu_flash_attention_is_not_called(monkeypatch):
    plain, flash = (randomised(lambda x=x: gemma2(use_flash_attention=x)) for x in (False, True))
    batch = example(None)
    tokens, scorer = ModelTokens(batch.prompt_ids, batch.completion_ids), Scorer(ScoringOptions(PAD, EOS), (6, 7))

    def logps(model):
        return OnTree(()).score((*nnx.split(model), nnx.State({})), tokens, None, scorer).scores[0]

    wanted, on_a_gpu = logps(plain), types.SimpleNamespace(**{**vars(jax), "default_backend": lambda: "gpu"})
    monkeypatch.setattr(gemma, "jax", on_a_gpu)
    monkeypatch.setattr("grpo_jax.integrations.tunix.attention.jax", on_a_gpu)
    monkeypatch.setattr(gpu_kernels, "_prepare_attention_mask", None)
    np.testing.assert_allclose(logps(flash), wanted, atol=1e-5)
    assert np.linalg.norm(wanted) > 1


def qwen3p5_model():
    linear = {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
    }
    return llama_like(qwen3p5, qwen3p5.Qwen3p5, full_attention_interval=2, **linear, **FLOAT32)


def with_own_loss(cluster, policy_loss_fn):
    learner = grpo_learner(cluster, policy_loss_fn)
    own = cluster.actor_trainer.loss_fn
    cluster.actor_trainer.with_loss_fn(
        lambda model, train_example, algo_config: own(model, train_example, algo_config), has_aux=True
    )
    return learner


@pytest.mark.parametrize(
    ("name", "more", "reason"),
    [
        (qwen3p5_model, {}, "this model on padded rows, .* computes with its attention mask"),
        ("qwen3", {"script": ["inner_padding"]}, "some batches on padded rows, .* padding between its tokens"),
    ],
)
def test_what_keeps_its_padded_rows_says_so_once(name, more, reason):
    with pytest.warns(UserWarning, match=reason) as caught:
        assert (compared(name, **more) == 1).all()
    assert sum("grpo-loss" in str(x.message) for x in caught) == 1


def test_a_loss_function_of_ones_own_gets_the_model():
    with pytest.warns(UserWarning, match="its loss or input function has been replaced"):
        ours = trained(with_own_loss(make_cluster("qwen3"), POLICY_LOSS))
    assert_close(ours[1], trained(with_own_loss(make_cluster("qwen3"), "grpo"))[1], 1e-3)


@pytest.mark.parametrize(
    ("make", "inputs", "reason"),
    [
        (lambda: llama_like(qwen3, qwen3.Qwen3, use_flash_attention=True), {}, "splash attention"),
        (lambda: with_lora(MODELS["qwen3"](), ".*lm_head"), {}, "its logits pass through a"),
        (lambda: toys.ToyTransformer(toys.ModelConfig(), rngs=nnx.Rngs(0)), {}, "across tokens"),
        (MODELS["gemma3"], {"images": np.zeros(1)}, "the batch has images"),
    ],
)
def test_what_the_tree_declines(make, inputs, reason):
    batch, parts = example(None), (*nnx.split(randomised(make)), nnx.State({}))
    tokens = ModelTokens(batch.prompt_ids, batch.completion_ids, **inputs)
    with pytest.warns(UserWarning, match=reason):
        assert OnTree(()).score(parts, tokens, None, Scorer(ScoringOptions(PAD, EOS), (6, 7))) is None
