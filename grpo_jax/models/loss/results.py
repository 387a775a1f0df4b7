"""The passes' results as the whole batch's. They are small, and are joined on the host, which compiles nothing."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from grpo_jax.arrays import to_numpy
from grpo_jax.models.forward import Run
from grpo_jax.semantics import host
from grpo_jax.semantics.arguments.requests import Request
from grpo_jax.semantics.records import present
from grpo_jax.semantics.result import GRPOLossResult
from grpo_jax.semantics.tree.builder import Ints

_SUMS = ("loss", "policy_loss", "kl", "entropy", "invalid_actions")  # which all passes divide by the same count
_MEANS = ("clip_fraction_low", "clip_fraction_high", "approx_kl")
_BY_ROW = ("per_sequence_policy", "per_sequence_kl", "per_sequence_entropy", "per_sequence_active_tokens")


def in_callers_order(values: Sequence[Array], places: Sequence[Ints], shape: tuple[int, ...]) -> host.Array:
    """0 where no pass has a value."""
    flat, index = np.concatenate([to_numpy(x).ravel() for x in values]), np.concatenate(places)
    ordered = np.zeros(shape, flat.dtype)
    ordered.flat[index[index >= 0]] = flat[index >= 0]
    return ordered


def whole_result(run: Run[GRPOLossResult[Array]], request: Request[host.Array], rows: int) -> GRPOLossResult[Array]:
    for x in jax.tree.leaves(run.outputs):
        x.copy_to_host_async()
    last, counts = run.outputs[-1], np.array([(slots.tokens >= 0).sum() for slots in run.slots])
    each = {
        x: [getattr(y, x) for y in run.outputs] for x in (*_SUMS, *_MEANS, *_BY_ROW) if getattr(last, x) is not None
    }
    fields: dict[str, Any] = {}
    for name, values in each.items():
        if name in _BY_ROW:
            fields[name] = in_callers_order(values, [slots.rows for slots in run.slots], (rows,))
        else:
            weights = counts / max(counts.sum(), 1) if name in _MEANS else 1.0
            fields[name] = np.sum(weights * np.array(list(map(to_numpy, values)))).astype(values[0].dtype)
    logps, places = [x.logps for x in run.outputs], [slots.tokens for slots in run.slots]
    fields["logps"] = in_callers_order(logps, places, request.scoring.token_shape)
    fields["advantages"] = present(request.scoring.batch.advantages).reshape(request.advantages_shape)
    provenance = {
        **last.provenance,
        "layout": "tree",
        "layout_reason": "only attention mixes this model's tokens",
        "model_tokens": run.tokens,
        "backward_tokens": run.backward_tokens,
    }
    return dataclasses.replace(last, **jax.device_put(fields), provenance=provenance)
