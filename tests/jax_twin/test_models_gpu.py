"""A whole model in bfloat16, with heads that the kernels take."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_lm import assert_gradients, half_silent, in_float64, make_batch, weights
from jax_lm import forward as narrow_forward

from grpo_jax import model_grpo_loss_and_grad, model_token_logps

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*takes the slower")]


def forward(params, ids, positions, attend):
    def widened(*heads, **options):
        padded = (jnp.pad(x, [(0, 0)] * 3 + [(0, 64 - x.shape[3])]) for x in heads)
        return attend(*padded, **options)[..., : heads[0].shape[3]]

    return narrow_forward(params, ids, positions, widened)


@pytest.mark.parametrize("backend", ["pallas", "xla"])
def test_bfloat16_over_several_passes(backend):
    params, batch = jax.device_put(weights(0, jnp.bfloat16)), make_batch(np.random.default_rng(0), 8, completion=24)
    options = {**half_silent(np.random.default_rng(0), 8), "ratio_level": "sequence", "clip_eps": 0.05}
    wanted = in_float64(params, batch, **options)
    old_logps = model_token_logps(forward, params, **batch, max_tokens=200, backend=backend)
    result, gradients = model_grpo_loss_and_grad(
        forward, params, **batch, **options, old_logps=old_logps, max_tokens=100, backend=backend
    )
    assert result.provenance["backend"] == backend and result.provenance["model_tokens"] > 200
    assert np.linalg.norm(result.logps - wanted[0].logps) < 0.02 * np.linalg.norm(wanted[0].logps)
    assert_gradients(gradients, wanted[1], 0.08)
