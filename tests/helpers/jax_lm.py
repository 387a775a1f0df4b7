"""A small transformer in plain JAX, and what float64 gives each of its rows alone."""

import jax
import jax.numpy as jnp
import numpy as np

from grpo_jax.semantics import reference

V, H, HEADS, KEY_HEADS, D, LAYERS = 24, 16, 4, 2, 8, 2
LONGEST = 40
OPTIONS = {"window": 7, "softcap": 3.0, "scale": 0.4}
FIELDS = "loss policy_loss kl clip_fraction_low clip_fraction_high approx_kl per_sequence_policy per_sequence_kl"


def weights(seed=0, dtype=np.float32):
    rng = np.random.default_rng(seed)
    layer = {"q": (H, HEADS, D), "k": (H, KEY_HEADS, D), "v": (H, KEY_HEADS, D), "o": (HEADS, D, H), "sinks": (HEADS,)}
    shapes = {"ids": (V, H), "positions": (2 * LONGEST, H), "head": (V, H), "bias": (V,)}
    drawn = {name: 0.5 * rng.normal(size=shape) for name, shape in shapes.items()}
    drawn["layers"] = {name: 0.3 * rng.normal(size=(LAYERS, *shape)) for name, shape in layer.items()}
    return jax.tree.map(lambda x: x.astype(dtype), drawn)


def forward(params, ids, positions, attend, between=lambda x: x, sharding=None):
    """`sharding` is that of the states, which an Explicit mesh has to be told."""

    @jax.checkpoint
    def layer(x, w):
        q, k, v = (jnp.einsum("rnh,hkd->rnkd", jnp.tanh(x), w[name], out_sharding=sharding) for name in "qkv")
        attended = attend(q, k, v, sinks=w["sinks"], **OPTIONS)
        return between(x + jnp.einsum("rnkd,kdh->rnh", attended, w["o"], out_sharding=sharding)), None

    ids, positions = (params[k].at[x].get(out_sharding=sharding) for k, x in (("ids", ids), ("positions", positions)))
    return jax.lax.scan(layer, ids + positions, params["layers"])[0], params["head"], params["bias"]


def causal_attention(q, k, v, *, sinks, window, softcap, scale):
    k, v, places = k.repeat(HEADS // KEY_HEADS, 2), v.repeat(HEADS // KEY_HEADS, 2), jnp.arange(q.shape[1])
    scores, distance = (
        softcap * jnp.tanh(jnp.einsum("rnhd,rmhd->rhnm", q, k) * scale / softcap),
        places[:, None] - places,
    )
    exponentials = jnp.exp(scores) * ((distance >= 0) & (distance < window))
    shares = exponentials / (exponentials.sum(3, keepdims=True) + jnp.exp(sinks)[:, None, None])
    return jnp.einsum("rhnm,rmhd->rnhd", shares, v)


def _row_logits(model, params, ids, places):
    hidden, weight, bias = model(params, ids[None], jnp.arange(len(ids))[None], causal_attention)
    return hidden[0, places] @ weight.T + bias


_logits = jax.jit(_row_logits, static_argnums=0)
_pulled = jax.jit(jax.grad(lambda *x: jnp.vdot(_row_logits(*x[:-1]), x[-1]), 1), static_argnums=0)


def _rows(batch):
    """Each without its padding, and for each of its last tokens the place that predicts it."""
    width = batch["completion_mask"].shape[1]
    for ids, present in zip(batch["input_ids"], batch["attention_mask"] != 0, strict=True):
        places = np.pad(present.cumsum()[-width:] - 2, (0, LONGEST - width)).clip(0)
        yield np.pad(ids[present], (0, LONGEST - present.sum())), places


def in_float64(params, batch, ref_params=None, model=forward, **keywords):
    """The result and the gradient."""
    rows, width = list(_rows(batch)), batch["completion_mask"].shape[1]
    with jax.enable_x64():
        params, ref_params = jax.tree.map(lambda x: np.asarray(x).astype(np.float64), (params, ref_params))
        policy, ref = (
            x and np.stack([_logits(model, x, *row) for row in rows])[:, :width] for x in (params, ref_params)
        )
        actions, mask = batch["input_ids"][:, -width:], batch["completion_mask"]
        result = reference.grpo_loss(policy, ref, actions, completion_mask=mask, **keywords)
        pulls = np.pad(result.grad, ((0, 0), (0, LONGEST - width), (0, 0)))
        parts = [_pulled(model, params, *row, pull) for row, pull in zip(rows, pulls, strict=True)]
        return result, jax.tree.map(lambda *xs: np.sum(xs, 0), *parts)


def make_batch(rng, groups=4, samples=4, prompt=(3, 12), completion=12, ragged=True):
    """Prompts are padded on the left. Samples begin alike by chance, and some have gaps or masked tokens."""
    rows, widest = groups * samples, prompt[1]
    prompts = rng.integers(0, V, (groups, widest)).repeat(samples, 0)
    ids = np.concatenate([prompts, rng.integers(0, 3, (rows, 2)), rng.integers(0, V, (rows, completion - 2))], 1)
    starts, stops = (
        widest - rng.integers(*prompt, groups, endpoint=True),
        rng.integers(not ragged, completion + 1, rows),
    )
    present = (np.arange(ids.shape[1]) >= starts.repeat(samples)[:, None]) & (
        np.arange(-widest, completion) < stops[:, None]
    )
    present[:, widest:] &= rng.random((rows, completion)) >= 0.05 * ragged
    mask = present[:, widest:] & (rng.random((rows, completion)) >= 0.1 * ragged)
    return {
        "input_ids": np.where(present, ids, -7),
        "attention_mask": present.astype(np.int32),
        "completion_mask": mask,
    }


def half_silent(rng, groups=4, samples=4):
    rewards = rng.normal(size=(groups, samples)) * (np.arange(groups) % 2 == 0)[:, None]
    return {"rewards": rewards.ravel(), "samples_per_prompt": samples}


def assert_gradients(found, wanted, bound=3e-5):
    for (path, ours), theirs in zip(jax.tree.leaves_with_path(found), jax.tree.leaves(wanted), strict=True):
        assert np.linalg.norm(np.float64(np.asarray(ours)) - theirs) < bound * np.linalg.norm(theirs), path


def assert_right(found, wanted, bound=3e-5):
    for name in (*FIELDS.split(), "per_sequence_active_tokens", "advantages", "logps"):
        np.testing.assert_allclose(getattr(found[0], name), getattr(wanted[0], name), bound, bound, err_msg=name)
    assert found[0].entropy is None or abs(found[0].entropy / wanted[0].entropy - 1) < bound
    assert_gradients(found[1], wanted[1], bound)
