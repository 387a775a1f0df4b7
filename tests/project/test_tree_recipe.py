"""The recipe for Flax NNX, as it is written, against each row alone in float64."""

import re

import jax
import numpy as np
import pytest
from processes import ROOT

from grpo_jax import group_advantages

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


def test_the_gradient_is_that_of_the_rows_alone():
    (code,) = re.findall(r"needs: flax -->\n```python\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.DOTALL)
    with jax.default_matmul_precision("highest"):
        exec(code, names := {})
    advantages = np.asarray(group_advantages(names["rewards"], samples_per_prompt=names["GROUP"]))
    counts = names["completion_mask"].sum(1)

    def attend(qkv):
        query, key, value = qkv.transpose(1, 2, 0, 3)
        scores = query @ key.mT / np.sqrt(qkv.shape[-1]) + np.where(np.tri(len(qkv)), 0, -np.inf)
        return (jax.nn.softmax(scores) @ value).transpose(1, 0, 2)

    def loss(policy):
        total = 0.0
        for ids, present, advantage, count in zip(
            names["input_ids"], names["attention_mask"], advantages, counts, strict=True
        ):
            ids = ids[present]
            hidden = policy(ids, np.arange(len(ids)), attend)
            logps = jax.nn.log_softmax(hidden @ policy.embed.embedding[...].T)[np.arange(len(ids) - 1), ids[1:]]
            total -= advantage * logps[-count:].sum()
        return total / counts.sum()

    with jax.enable_x64():
        exact = jax.tree.map(lambda x: x.astype(np.float64), names["policy"])
        wanted = np.concatenate([np.ravel(x) for x in jax.tree.leaves(nnx.jit(nnx.grad(loss))(exact))])
    found = np.concatenate([np.ravel(x) for x in jax.tree.leaves(names["gradient"])])
    assert np.linalg.norm(found - wanted) < 1e-5 * np.linalg.norm(wanted)
