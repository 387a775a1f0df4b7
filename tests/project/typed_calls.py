"""A user's calls, for mypy and never to be run. It must report each line marked `# error`, and no other."""

from typing import assert_type

import jax
import numpy as np
import torch

import grpo_jax
import grpo_torch


def in_pytorch(x: torch.Tensor, array: jax.Array) -> None:
    result = grpo_torch.grpo_loss(
        x, None, x, None, x, samples_per_prompt=4, clip_eps=(0.2, x), beta=x, surrogate="sapo"
    )
    loss, _, _ = result
    assert_type(loss, torch.Tensor)
    assert_type(result.entropy, torch.Tensor | None)
    assert_type(grpo_torch.token_logps(x, x, temperature=0.7, backend="native"), torch.Tensor)
    assert_type(grpo_torch.bridge.cross_check(x).torch.loss, torch.Tensor)
    assert_type(grpo_torch.bridge.jax_grpo_loss(x, action_ids=x, advantages=x, backend="xla").loss, torch.Tensor)
    grpo_torch.linear_grpo_loss(x, x, action_ids=x, advantages=x, cu_seqlens=[0, 4], denominator=7, kl_estimator="k1+")
    grpo_torch.linear_token_logps(x, x, x, logits_dtype=torch.float32, chunk_tokens=4096)
    grpo_torch.grpo_loss_from_logps(x, advantages=x, normalizer=grpo_torch.TokenNormalizer.PER_SEQUENCE_THEN_MEAN)
    grpo_torch.distributed_grpo_loss(x, tp_group=torch.distributed.group.WORLD, ratio_level="sequence")
    grpo_torch.group_advantages(x, group_ids=["a", ("b", 1)], std=None, nan_policy="omit")
    grpo_torch.Objective(clip_eps=[0.2, 0.28], beta=x, normalizer="fixed_constant", denominator=9)

    grpo_torch.grpo_loss(x, surrogate="clipp")  # error
    grpo_torch.grpo_loss(x, beta="big")  # error
    grpo_torch.grpo_loss(x, clip_epsilon=0.2)  # error
    grpo_torch.grpo_loss(x, backend="pallas")  # error
    grpo_torch.grpo_loss(array)  # error
    grpo_torch.grpo_los(x)  # error
    grpo_torch.linear_grpo_loss(x, x, advantages=array)  # error
    grpo_torch.linear_grpo_loss(x, x, ref_logits=x)  # error
    grpo_torch.grpo_loss_from_logps(x, temperature=0.7)  # error
    grpo_torch.token_logps(x, x, beta=0.1)  # error
    grpo_torch.token_logps(x, x, chunk_tokens=4096)  # error
    grpo_torch.linear_grpo_loss(x, x, logits_dtype="float23")  # error
    grpo_torch.distributed_grpo_loss(x, normalizer="mean")  # error
    grpo_torch.group_advantages(x, std="all")  # error
    grpo_torch.bridge.cross_check(x, jax_backend="triton")  # error
    grpo_torch.Objective(kl_estimator="k4")  # error
    print(result.los)  # error


def in_jax(x: jax.Array, tensor: torch.Tensor, mesh: jax.sharding.Mesh) -> None:
    result = grpo_jax.grpo_loss(x, action_ids=np.zeros(3), rewards=x, group_boundaries=(0, 2), beta=x, backend="xla")
    assert_type(result.loss, jax.Array)
    assert_type(grpo_jax.ratio_kl(x, x, x, softcap=30), tuple[jax.Array, jax.Array])
    assert_type(grpo_jax.linear_token_logps(x, x, x, bias=x, logits_offset=0), jax.Array)
    grpo_jax.distributed_grpo_loss(x, mesh=mesh, logits_spec=jax.P("dp"), token_weights=x, single_pass=True)

    grpo_jax.grpo_loss(x, surrogate="clipp")  # error
    grpo_jax.grpo_loss(x, beta="big")  # error
    grpo_jax.grpo_loss(x, inplace_backward=True)  # error
    grpo_jax.grpo_loss(x, backend="triton")  # error
    grpo_jax.grpo_los(x)  # error
    grpo_jax.linear_grpo_loss(x, x, ref_logps=tensor)  # error
    grpo_jax.distributed_grpo_loss(x, mesh=mesh)  # error
    grpo_jax.group_advantages(x, eps_mode="clamp")  # error
