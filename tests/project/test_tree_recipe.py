"""The recipe for Flax NNX, as it is written, against each row alone in float64."""

import re

import jax
import numpy as np
import pytest
from processes import ROOT

from grpo_jax import group_advantages

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


def test_the_gradient_is_that_of_the_rows_alone():
    (code,) = re.findall(r"needs: flax -->\n```python\n(.*?)```", (ROOT / "docs/jax-models.md").read_text(), re.DOTALL)
    with jax.default_matmul_precision("highest"):
        exec(code, names := {})
    advantages = np.asarray(group_advantages(names["rewards"], samples_per_prompt=names["GROUP"]))
    counts = names["completion_mask"].sum(1)

    def attend(*heads):
        query, key, value = (x.swapaxes(1, 2) for x in heads)
        scores = query @ key.mT / np.sqrt(key.shape[3]) + np.where(np.tri(key.shape[2]), 0, -np.inf)
        return (jax.nn.softmax(scores) @ value).swapaxes(1, 2)

    def loss(policy):
        total = 0.0
        for ids, present, advantage, count in zip(
            names["input_ids"], names["attention_mask"], advantages, counts, strict=True
        ):
            ids = ids[present]
            hidden, weight = policy(ids[None], np.arange(len(ids))[None], attend)
            logps = jax.nn.log_softmax(hidden[0] @ weight.T)[np.arange(len(ids) - 1), ids[1:]]
            total -= advantage * logps[-count:].sum()
        return total / counts.sum()

    with jax.enable_x64():
        exact = jax.tree.map(lambda x: x.astype(np.float64), names["policy"])
        wanted = nnx.jit(nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam)))(exact)
    wanted = np.concatenate([np.ravel(x) for x in jax.tree.leaves(wanted)])
    found = np.concatenate([np.ravel(x) for x in jax.tree.leaves(names["gradients"])])
    assert np.linalg.norm(found - wanted) < 1e-5 * np.linalg.norm(wanted)
