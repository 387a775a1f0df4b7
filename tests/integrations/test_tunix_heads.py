"""Scoring: which heads take the linear route, that either route gives what the model's own logits do, and memory."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qwix
from flax import nnx
from test_tunix import (
    EOS,
    GSPO,
    PAD,
    Causal,
    V,
    assert_right,
    assert_same,
    config_with,
    example,
    in_float64,
    logps_of,
    packed,
    run,
    step,
    stock_tunix,
    toy_model,
)
from tunix.models.gemma import model as gemma
from tunix.models.gemma3 import model as gemma3
from tunix.models.gemma4 import model as gemma4
from tunix.models.llama3 import model as llama3
from tunix.models.qwen2 import model as qwen2
from tunix.models.qwen3 import model as qwen3
from tunix.rl import algo_core, common
from xla_options import usual_emitters

from grpo_jax.integrations.tunix import grpo_loss_fn

# The route through logits warns, so a test that expects no warning shows that the linear head ran.
pytestmark = pytest.mark.filterwarnings("error:.*(grpo-loss|The model's logits)")

VOCAB = 48
SIZES = {"num_layers": 1, "embed_dim": 16, "hidden_dim": 32, "num_heads": 2, "head_dim": 8, "num_kv_heads": 2}
BFLOAT16 = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}


def llama_like(module, cls, vocab_size=VOCAB, **settings):
    config = module.ModelConfig(**SIZES, vocab_size=vocab_size, rope_theta=10_000, norm_eps=1e-6, **settings)
    return cls(config, rngs=nnx.Rngs(0))


def gemma_like(module, cls, **settings):
    return cls(module.ModelConfig(**SIZES, num_embed=VOCAB, **settings), rngs=nnx.Rngs(0))


def gemma2():
    norms = {"use_post_attn_norm": True, "use_post_ffw_norm": True}
    return gemma_like(
        gemma, gemma.Gemma, final_logit_softcap=2.0, attention_types=[gemma.AttentionType.GLOBAL], **norms
    )


MODELS = {
    "qwen2_tied": lambda: llama_like(qwen2, qwen2.Qwen2, use_tied_embedding=True),
    "qwen3": lambda: llama_like(qwen3, qwen3.Qwen3),
    "qwen3_rematerialised": lambda: llama_like(qwen3, qwen3.Qwen3, remat_config=qwen3.RematConfig.BLOCK),
    "llama3": lambda: llama_like(llama3, llama3.Llama3),
    "gemma2": gemma2,
    "gemma3": lambda: gemma_like(gemma3, gemma3.Gemma3, sliding_window_size=64, param_dtype=jnp.float32),
    "gemma4": lambda: gemma_like(gemma4, gemma4.Gemma4, sliding_window_size=64, final_logit_softcap=3.0),
}


def randomised(make):
    """The models' own initial weights are so small that a cap would not show, or 0, as LoRA's are."""
    rng, (graphdef, state) = np.random.default_rng(0), jax.eval_shape(lambda: nnx.split(make()))
    weights = jax.tree.map(lambda x: (0.5 * rng.normal(size=x.shape)).astype(x.dtype), state)
    return nnx.merge(graphdef, jax.device_put(weights))


def through_logits(expected=True):
    return pytest.warns(UserWarning, match="scores the logits") if expected else contextlib.nullcontext()


def assert_scores_its_own_logits(model, vocab=VOCAB, layout=lambda batch: batch):
    batch, config = example(None, vocab), config_with(beta=0.0)
    assert_right(run(grpo_loss_fn, model, layout(batch), config), in_float64(model, batch, config), 5e-5)


@pytest.mark.parametrize("name", MODELS)
def test_tunixs_models_take_the_linear_head(name):
    assert_scores_its_own_logits(randomised(MODELS[name]))


@pytest.mark.parametrize("name", ["qwen3", "gemma2"])
def test_packed_sequences_see_only_their_own_earlier_tokens(name):
    assert_scores_its_own_logits(randomised(MODELS[name]), layout=packed)


def with_lora(model, module_path, **settings):
    provider = qwix.LoraProvider(module_path=module_path, rank=2, alpha=2.0, **settings)
    ones = jnp.ones((2, 3), jnp.int32)
    return qwix.apply_lora_to_model(model, provider, ones, ones, None, jnp.ones((2, 3, 3), bool), rngs=nnx.Rngs(1))


@pytest.mark.parametrize(("module_path", "linear"), [(".*gate_proj", True), (".*lm_head", False)])
def test_lora(module_path, linear):
    model = randomised(lambda: with_lora(MODELS["qwen3"](), module_path))
    with through_logits(not linear):
        assert_scores_its_own_logits(model)


def float64_logps(model, batch, temperature=1.0):
    ids, positions, attention_mask, _ = common.process_ids(batch.prompt_ids, batch.completion_ids, PAD, EOS)
    logits = np.float64(model(ids, positions, None, attention_mask)[0])[:, batch.prompt_ids.shape[1] - 1 : -1]
    chosen = np.take_along_axis(logits, np.asarray(batch.completion_ids)[..., None], -1)[..., 0]
    return chosen / temperature - np.logaddexp.reduce(logits / temperature, -1)


def test_a_quantised_head():
    provider = qwix.PtqProvider([qwix.QuantizationRule(module_path=".*head", weight_qtype="int8")])
    ones = jnp.ones((2, 3), jnp.int32)
    model, batch = qwix.quantize_model(Causal(), provider, ones, ones, None, None), example(None)
    assert any(x.dtype == jnp.int8 for x in jax.tree.leaves(nnx.state(model)))
    with through_logits():
        np.testing.assert_allclose(logps_of(model, batch), float64_logps(model, batch), atol=2e-5)


def test_a_head_that_is_split_over_a_mesh_stays_split():
    model, batch, config = randomised(MODELS["qwen3"]), example(None, VOCAB), config_with(beta=0.0)
    wanted = in_float64(model, batch, config)
    with jax.sharding.Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("fsdp", "tp")) as mesh:
        split = jax.device_put(model.lm_head.w[...], jax.NamedSharding(mesh, jax.P("fsdp", "tp")))
        nnx.update(model, jax.device_put(nnx.state(model), jax.NamedSharding(mesh, jax.P())))
        model.lm_head.w[...] = split
        batch = jax.device_put(batch, jax.NamedSharding(mesh, jax.P("fsdp")))
        assert_right(run(grpo_loss_fn, model, batch, config), wanted, 5e-5)
        program = nnx.jit(step(grpo_loss_fn, config)).lower(model, batch).compile().as_text()
    assert f",{VOCAB // 2}]" in program
    assert f"[16,{VOCAB}]" not in program and f"[{VOCAB},16]{{1,0}} all-gather" not in program


class Finished(Causal):
    """Its logits go through a function, which may use a learned scalar."""

    def __init__(self, finish, dtype=jnp.float32):
        super().__init__(dtype)
        self.finish, self.gain = finish, nnx.Param(jnp.float32(1.5))

    def __call__(self, x, positions, cache, attention_mask):
        return self.finish(super().__call__(x, positions, cache, attention_mask)[0], self.gain[...]), cache


def placed(x):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), "tp")
    return jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P(None, None, "tp")))


FINISHES = {
    "sharding_constraint": (True, lambda z, gain: placed(z)),
    "constraint_on_a_learned_scale": (False, lambda z, gain: placed(z * gain)),
    "scale": (True, lambda z, gain: 0.25 * z / 0.4),
    "scales_around_a_cap": (True, lambda z, gain: jnp.tanh(z * 0.3) * 4 / 1.5),
    "learned_scale": (False, lambda z, gain: z * gain),
    "negative_scale": (False, lambda z, gain: -0.5 * z),
    "two_caps": (False, lambda z, gain: 3 * jnp.tanh(jnp.tanh(z / 4))),
    "bias_after_a_cap": (False, lambda z, gain: jnp.tanh(z) + jnp.arange(V) / 9),
    "banned_token": (False, lambda z, gain: z.at[..., 1].set(-1e4)),
    "by_position": (False, lambda z, gain: z * jnp.linspace(0.5, 1, z.shape[1])[:, None]),
    "mixed_positions": (False, lambda z, gain: z + jnp.cumsum(z, axis=1) / 4),
    "stopped_gradient": (False, lambda z, gain: z + jax.lax.stop_gradient(z)),
}


@pytest.mark.parametrize("name", FINISHES)
def test_what_follows_the_matmul(name):
    linear, finish = FINISHES[name]
    with through_logits(not linear):
        assert_scores_its_own_logits(Finished(finish), V)


BFLOAT16_MODELS = {
    "bfloat16_logits": (True, lambda: Causal(jnp.bfloat16)),
    "cast_to_float32": (True, lambda: Finished(lambda z, gain: z.astype(jnp.float32), jnp.bfloat16)),
    "capped": (True, lambda: Finished(lambda z, gain: 5 * jnp.tanh(z / 5), jnp.bfloat16)),
    "learned_scale": (False, lambda: Finished(lambda z, gain: z * gain, jnp.bfloat16)),
    "qwen3": (True, lambda: randomised(lambda: llama_like(qwen3, qwen3.Qwen3, **BFLOAT16))),
    "cast_to_bfloat16": (False, lambda: Finished(lambda z, gain: z.astype(jnp.bfloat16))),
}


@pytest.mark.parametrize("name", BFLOAT16_MODELS)
def test_no_token_is_clipped_on_policy_in_bfloat16(name):
    linear, make = BFLOAT16_MODELS[name]
    model, batch, config = make(), example(None), config_with(temperature=0.9, kl_loss_mode="mse_kl", **GSPO)
    with through_logits(not linear):
        logps = logps_of(model, batch, temperature=0.9)
        batch = batch.replace(old_per_token_logps=logps, ref_per_token_logps=logps)
        metrics, _ = run(grpo_loss_fn, model, batch, config)
    assert metrics["pg_clipfrac"] == 0
    assert metrics["log_ratio/abs_mean"] < 2e-6 and metrics["kl"] < 1e-11


@pytest.mark.parametrize("name", ["bfloat16_logits", "cast_to_bfloat16"])
def test_bfloat16_logps_are_those_of_the_rounded_logits(name):
    linear, make = BFLOAT16_MODELS[name]
    model, batch = make(), example(None)
    with through_logits(not linear):
        logps = logps_of(model, batch, temperature=0.7)
    np.testing.assert_allclose(logps, float64_logps(model, batch, 0.7), atol=2e-5)


def test_tunixs_chunk_size():
    model = toy_model()
    assert_same(model, example(model), config_with(), compute_logps_chunk_size=2)
    model = randomised(lambda: with_lora(MODELS["qwen3"](), ".*lm_head"))
    with pytest.warns(UserWarning, match="with a chunk_size Tunix's own code"):
        assert_same(model, example(None), config_with(beta=0.0), compute_logps_chunk_size=2)


@pytest.mark.parametrize("layout", [lambda batch: batch, packed], ids=["padded", "packed"])
def test_the_helper_returns_what_tunixs_does(layout):
    model, batch = toy_model(), layout(example(None))
    keywords = {"temperature": 0.7, "return_entropy": True}
    logps, other = logps_of(model, batch, common.compute_per_token_logps, **keywords)
    ours, our_other = logps_of(model, batch, **keywords)
    np.testing.assert_allclose(ours, logps, atol=1e-5)
    np.testing.assert_allclose(our_other[:, 1:], other[:, 1:], atol=1e-5)  # nothing predicts a packed row's first token


def temporaries(loss_fn, graphdef, state):
    """The bytes of a training step on 896 prompt and 128 completion tokens."""
    prompts, completions = jnp.ones((4, 896), jnp.int32), jnp.ones((4, 128), jnp.int32)
    batch = common.TrainExample(prompts, prompts > 0, completions, completions > 0, jnp.ones(4), None, None)
    train = jax.jit(lambda state, batch: step(loss_fn, config_with(beta=0.0))(nnx.merge(graphdef, state), batch))
    return train.lower(state, batch).compile(usual_emitters()).memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("linear", [True, False], ids=["linear_head", "logits"])
def test_a_step_takes_less_memory_than_tunixs(linear):
    def make():
        model = llama_like(qwen3, qwen3.Qwen3, vocab_size=151_936, **BFLOAT16)
        return model if linear else with_lora(model, ".*lm_head")

    model = jax.eval_shape(lambda: nnx.split(make()))
    with stock_tunix():
        stock = temporaries(algo_core.grpo_loss_fn, *model)
    with through_logits(not linear):
        ours = temporaries(grpo_loss_fn, *model)
    print(f"ours {ours / 2**30:.2f} GiB, stock {stock / 2**30:.2f} GiB")
    assert ours < 0.5 * stock
    assert temporaries(algo_core.grpo_loss_fn, *model) < 1.05 * stock  # the import costs Tunix's own loss nothing
