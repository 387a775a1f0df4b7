"""A model that the tree would change gets an error, and any other gets its gradient."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax_lm import H, assert_right, forward, half_silent, in_float64, make_batch, weights

from grpo_jax import model_grpo_loss_and_grad, model_token_logps

pytestmark = pytest.mark.filterwarnings("ignore:Attention on the tree takes the slower")

PARAMS, BATCH, REWARDS = weights(), make_batch(np.random.default_rng(0)), half_silent(np.random.default_rng(0))
EXPERTS = np.random.default_rng(0).normal(0, 0.3, (4, H, H)).astype(np.float32)


def routed(x, capacity=None):
    """Sorts the tokens by their expert, as a real mixture does."""
    flat = x.reshape(-1, H)
    gates, chosen = lax.top_k(jax.nn.softmax(flat[:, :4]), 2)
    order = jnp.argsort(chosen.ravel())
    sizes = jnp.bincount(chosen.ravel(), length=4)
    found = lax.ragged_dot(jnp.repeat(flat, 2, 0)[order], EXPERTS.astype(x.dtype), sizes.astype(jnp.int32))
    if capacity is not None:
        found *= (jnp.arange(len(order)) - (sizes.cumsum() - sizes)[chosen.ravel()[order]] < capacity)[:, None]
    return x + jnp.einsum("nkh,nk->nh", found[jnp.argsort(order)].reshape(-1, 2, H), gates).reshape(x.shape)


def in_tiles(function):
    def padded(x):
        tiles = jnp.pad(x, ((0, 0), (0, -x.shape[1] % 8), (0, 0))).reshape(len(x), -1, 8, H)
        return function(tiles).reshape(len(x), -1, H)[:, : x.shape[1]]

    return padded


def own_attention(x):
    return jax.nn.softmax(x @ x.mT) @ x


# Each is multiplied by 0, as a new adapter's output is, so no value shows it.
HIDDEN = {
    "cumsum": lambda x: x.cumsum(1),
    "slice": lambda x: jnp.concatenate([0 * x[:, :1], x[:, :-1]], 1),
    "pad": lambda x: lax.pad(x, 0.0, [(0, 0, 0), (1, -1, 0), (0, 0, 0)]),
    "rev": lambda x: x[:, ::-1],
    "reduce_sum": lambda x: x - x.mean(1, keepdims=True),
    "conv_general_dilated": lambda x: lax.conv_general_dilated(
        x, jnp.ones((3, H, H)), [1], [(2, 0)], dimension_numbers=("NWC", "WIO", "NWC")
    ),
    "reduce_window_sum": lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 3, 1), (1, 1, 1), "SAME"),
    "scan": lambda x: lax.scan(lambda state, y: (state + y,) * 2, jnp.zeros((1, H)), x.swapaxes(0, 1))[1].swapaxes(
        0, 1
    ),
    "dot_general": own_attention,
    "gather": lambda x: x[:, (x[0, :, 0] > 0).astype(int)],
    "scatter": lambda x: x.at[:, 0].set(0),
    "reshape": lambda x: x.swapaxes(1, 2).reshape(x.shape),
    "iota": lambda x: x + jnp.arange(x.shape[1])[:, None],
    "constant array": lambda x: x + np.arange(x.shape[1], dtype=np.float32)[:, None],
    "draws noise": lambda x: x * jax.random.bernoulli(jax.random.key(0), 0.9, x.shape),
    "number of tokens": lambda x: x * np.log(x.shape[1]).item(),
    "cummax": lambda x: lax.cummax(x, 1) if x.shape[1] > 4096 else x,
    "cumprod": lambda x: lax.cond(x.ndim > 1, jax.jit(lambda y: y.cumprod(1)), jnp.sin, x),
}
# Only their values show these.
OPAQUE = {
    "experts with a capacity": functools.partial(routed, capacity=12),
    "a sum within tiles": in_tiles(lambda x: x.cumsum(2)),
    "a sum within whole tiles": lambda x: x.reshape(len(x), -1, 8, H).cumsum(2).reshape(x.shape),
    "a transform": lambda x: x + 0.01 * jnp.fft.fft(x, axis=1).real,
}
HARMLESS = {
    "experts": routed,
    "tiles": in_tiles(jnp.sin),
    "whole tiles": lambda x: jnp.sin(x.reshape(len(x), -1, 8, H)).reshape(x.shape),
    "an unused statistic": lambda x: (x, x.mean(1), own_attention(x))[0],
    "along the features": lambda x: x.cumsum(2).at[..., :3].mul(2)[..., ::-1] / 4 * jnp.ones((x.shape[1], 1)),
    "token by token": lambda x: lax.map(jnp.sin, x.reshape(-1, H)).reshape(x.shape),
}


def assert_refused(model, reason):
    for function, more in ((model_grpo_loss_and_grad, REWARDS), (model_token_logps, {})):
        with pytest.raises(ValueError, match=f"something else than it gets alone: .*{reason}"):
            function(model, PARAMS, **BATCH, **more)


@pytest.mark.parametrize("name", HIDDEN)
def test_mixing_behind_a_weight_of_zero(name):
    assert_refused(functools.partial(forward, between=lambda x: x + 0 * HIDDEN[name](x)), name)


@pytest.mark.parametrize("name", OPAQUE)
def test_mixing_that_the_trace_does_not_show(name):
    assert_refused(functools.partial(forward, between=OPAQUE[name]), "one branch of the tree changes another")


@pytest.mark.parametrize(
    ("positions", "reason"),
    [
        (lambda ids: jnp.arange(ids.shape[1])[None], "numbers the tokens itself"),
        (lambda ids: (ids >= 0).cumsum(1) - 1, "`cumsum` across tokens"),
    ],
)
def test_positions_of_its_own(positions, reason):
    assert_refused(lambda params, ids, _, attend: forward(params, ids, positions(ids), attend), reason)


def test_the_reference_is_probed_too():
    reference = {"ref_params": PARAMS, "ref_forward": functools.partial(forward, between=HIDDEN["cumsum"])}
    with pytest.raises(ValueError, match=r"(?s)cumsum.*that of ref_params"):
        model_grpo_loss_and_grad(forward, PARAMS, **BATCH, **REWARDS, **reference)


@pytest.mark.parametrize("name", HARMLESS)
def test_what_keeps_tokens_apart_is_right(name):
    model, options = functools.partial(forward, between=HARMLESS[name]), {"advantages": np.arange(16.0)}
    found = model_grpo_loss_and_grad(model, PARAMS, **BATCH, **options)
    assert_right(found, in_float64(PARAMS, BATCH, model=model, **options), 1e-4)
