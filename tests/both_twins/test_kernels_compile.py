"""Without a GPU: the kernels build for real ones, and a schedule builds nothing new."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from processes import HELPERS, run_all
from twins import pretend_a_gpu, require

import grpo_jax


@pytest.mark.parametrize("target", ["sm90", "gfx942"])
def test_triton(target):
    require("triton")
    (output,) = run_all([[HELPERS / "offline_triton.py", target]], TRITON_INTERPRET=None)
    report = json.loads(output.splitlines()[-1])
    assert set(report["kernels"]) == {
        f"{name}_kernel"
        for name in (
            *("row_stats", "row_gradient", "single_pass", "tile_stats", "merge_tiles", "group_norm"),
            *("sequence_terms", "summarize", "count", "ratio_kl", "ratio_kl_slope", "scale", "delimit"),
            *("dots", "entry_stats", "entry_gradient", "run_sums", "weighted_sums"),
            *("vet_supports", "list_slots", "drop_repeats", "group", "listed_logits", "scale_rows"),
            *(("fused_matmul", "guess", "finish", "lone_slopes", "combine_tiles") if target == "sm90" else ()),
        )
    }
    assert report["most_threads"] <= 1024
    if target == "sm90":
        assert (report["narrow"], report["compiled_by_a_schedule"]) == ([], 0)
        assert report["serialised"] == [False] * 3
        assert report["shortcuts_of_a_new_shape"] == 2 * 6  # every launch of two steps with reference logits


@pytest.mark.parametrize(
    ("vocab", "options"),
    [
        (151936, {"single_pass": True}),
        (50257, {"softcap": 30.0, "entropy_coef": 0.1, "vocab_size": 50000}),
        (40, {"single_pass": True, "surrogate": "sapo", "kl_times_ratio": True, "entropy_coef": 0.1}),
        (18992, {"logits_spec": jax.P()}),
    ],
)
def test_mosaic_gpu_lowers(vocab, options, monkeypatch):
    require("pallas")
    pretend_a_gpu(monkeypatch)
    function = grpo_jax.grpo_loss
    if "logits_spec" in options:
        function, options = (
            grpo_jax.distributed_grpo_loss,
            {**options, "mesh": jax.sharding.Mesh(np.array(jax.devices()[:1]), "x")},
        )

    def loss(logits, ids, logps):
        return function(
            logits, None, ids, logps, advantages=logps, ref_logps=logps, beta=0.1, backend="pallas", **options
        ).loss

    shapes = (((32, 256, vocab), jnp.bfloat16), ((32, 256), jnp.int32), ((32, 256), jnp.float32))
    traced = jax.jit(jax.grad(loss)).trace(*(jax.ShapeDtypeStruct(*shape) for shape in shapes))
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("custom_call @mosaic_gpu") == 2


@pytest.mark.parametrize(
    ("options", "kernels"),
    [
        ({}, 2),
        ({"softcap": 30.0, "entropy_coef": 0.1, "logits_dtype": jnp.float32}, 3),
        ({"support_ids": np.zeros((2, 300, 2), np.int32)}, 8),
    ],
)
def test_the_head_s_kernels_lower(options, kernels, monkeypatch):
    require("pallas")
    pretend_a_gpu(monkeypatch)

    def loss(hidden, weight, ids):
        given = {"bias": weight[:, 0], "action_ids": ids, "advantages": ids, "backend": "pallas", **options}
        return grpo_jax.linear_grpo_loss(hidden, weight, **given).loss

    shapes = (((2, 300, 100), jnp.bfloat16), ((50257, 100), jnp.bfloat16), ((2, 300), jnp.int32))
    traced = jax.jit(jax.value_and_grad(loss, (0, 1))).trace(*(jax.ShapeDtypeStruct(*shape) for shape in shapes))
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("custom_call @mosaic_gpu") == kernels
