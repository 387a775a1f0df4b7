"""One set of metrics from the results of several micro-batches."""

from collections.abc import Iterable

from jax import Array

from grpo_jax import arrays
from grpo_jax.arrays import xp
from grpo_jax.semantics.functions import metrics as shared
from grpo_jax.semantics.result import GRPOLossResult


@arrays.with_standard_promotion
def combine_metrics(results: GRPOLossResult[Array] | Iterable[GRPOLossResult[Array]]) -> dict[str, Array]:
    """The metrics of several micro-batches, as if they were one batch. Nothing waits for the device.

    Args:
        results: What a loss function returned for each micro-batch, under any normaliser or denominator. Or one
            result whose fields `lax.scan` or `vmap` has stacked.

    Returns:
        Scalars. `"kl"`, `"approx_kl"`, `"clip_fraction_low"`, `"clip_fraction_high"` and, if the results have one,
        `"entropy"` are float32 means over all active tokens, or 0 if there are none. `"active_tokens"` is their
        number, as int32.

    >>> from jax.numpy import array
    >>> from grpo_jax import grpo_loss_from_logps
    >>> batch = dict(old_logps=array([[0.0, 0.0, 0.0]]), advantages=array([1.0]))
    >>> long = grpo_loss_from_logps(array([[-1.0, -1.0, -1.0]]), completion_mask=array([[1, 1, 1]]), **batch)
    >>> short = grpo_loss_from_logps(array([[-5.0, 0.0, 0.0]]), completion_mask=array([[1, 0, 0]]), **batch)
    >>> metrics = combine_metrics([long, short])
    >>> metrics["approx_kl"].item(), metrics["active_tokens"].item()
    (2.0, 4)
    """
    return shared.combine_metrics(xp, results)
