"""Tunix's own objective on our log-probabilities, with packed rows normalised as padded ones are."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import cast

import jax.numpy as jnp
from flax import nnx
from jax import Array
from tunix.rl import algo_core
from tunix.sft import utils

from grpo_jax.integrations.tunix.protocols import Config, Example
from grpo_jax.integrations.tunix.scoring import our_scoring
from grpo_jax.integrations.tunix.sequences import Sequences, padded_length

# Like the loss, these metrics are aggregated by `loss_agg_mode`.
_AGGREGATED = ("unreduced_pg_loss", "pg_clipfrac_lower", "entropy")


def loss_output(
    model: nnx.Module,
    example: Example,
    config: Config,
    pad_id: int,
    eos_id: int,
    keywords: Mapping[str, object],
    scores: tuple[Array, Array] | None = None,
) -> utils.LossOutput:
    """With `scores`, the model is not called."""
    sequences = Sequences.of(example)

    def tunixs_objective(config: Config) -> utils.LossOutput:
        with our_scoring(mask=sequences.mask, scores=scores):
            return algo_core.grpo_loss_fn(model, example, config, pad_id, eos_id, **keywords)

    if sequences.starts is None:
        return tunixs_objective(config)
    if getattr(example, "num_segments", None) is None:
        example = dataclasses.replace(example, num_segments=sequences.mask.shape[1] + 1)  # type: ignore[type-var]
    if config.loss_agg_mode == "sequence-mean-token-scale":  # Tunix refuses it
        divisor, changes = padded_length(config), {}
    elif config.loss_agg_mode == "sequence-mean-token-sum-norm":  # Tunix counts empty completions only when padded
        divisor, changes = 1, {"denominator": jnp.float32(sequences.starts.sum())}
    else:
        return tunixs_objective(config)

    def renormalised(metric: utils.WeightedMetric) -> utils.WeightedMetric:
        return dataclasses.replace(metric, unreduced_sum=metric.unreduced_sum / divisor, **changes)

    summing = copy.copy(config)
    summing.loss_agg_mode = "seq-mean-token-sum"
    output = tunixs_objective(summing)
    names = _AGGREGATED if example.ref_per_token_logps is None else (*_AGGREGATED, "kl_loss")
    changed = {name: renormalised(cast(utils.WeightedMetric, output.aux_metrics[name])) for name in names}
    aux = {**output.aux_metrics, **changed, "reduced_pg_loss": changed["unreduced_pg_loss"].compute()}
    return dataclasses.replace(output, primary_loss=renormalised(output.primary_loss), aux_metrics=aux)
