"""One set of metrics from the results of several micro-batches."""

from collections.abc import Iterable

from grpo_jax.semantics.namespace import A, Ops
from grpo_jax.semantics.result import GRPOLossResult


def _checked(results: GRPOLossResult[A] | Iterable[GRPOLossResult[A]]) -> list[GRPOLossResult[A]]:
    if isinstance(results, GRPOLossResult):  # which is iterable too, as (loss, policy_loss, kl)
        return [results]
    if not isinstance(results, Iterable):
        raise TypeError(f"results must be an iterable of GRPOLossResult, got {type(results).__name__}. Pass a list.")
    listed = list(results)
    if not listed:
        raise ValueError("results is empty. Pass the result of at least one micro-batch.")
    for index, result in enumerate(listed):
        if not isinstance(result, GRPOLossResult):
            raise TypeError(
                f"results[{index}] must be a GRPOLossResult, got {type(result).__name__}. "
                "Pass what the loss function returned, not one of its fields."
            )
        if (result.per_sequence_entropy is None) != (listed[0].per_sequence_entropy is None):
            raise ValueError(
                f"Only one of results[0] and results[{index}] has an entropy. "
                "Pass return_entropy=True for every micro-batch, or for none."
            )
    return listed


def _totals(xp: Ops[A], result: GRPOLossResult[A]) -> dict[str, A]:
    """Sums over the active tokens, and over any axes that `scan` or `vmap` put in front."""
    tokens = xp.float32(result.per_sequence_active_tokens.sum(-1))
    # The result's own `kl` and `entropy` depend on its normaliser; the per-sequence totals do not.
    totals = {"kl": result.per_sequence_kl.sum()}
    if result.per_sequence_entropy is not None:
        totals["entropy"] = result.per_sequence_entropy.sum()
    totals["approx_kl"] = (result.approx_kl * tokens).sum()
    totals["clip_fraction_low"] = (result.clip_fraction_low * tokens).sum()
    totals["clip_fraction_high"] = (result.clip_fraction_high * tokens).sum()
    return totals


def combine_metrics(xp: Ops[A], results: GRPOLossResult[A] | Iterable[GRPOLossResult[A]]) -> dict[str, A]:
    """Both twins' public function."""
    listed = _checked(results)
    totals = [_totals(xp, result) for result in listed]
    tokens = xp.int32(xp.stack([result.per_sequence_active_tokens.sum() for result in listed]).sum())
    divisor = xp.maximum(xp.float32(tokens), 1.0)
    means = {name: xp.stack([each[name] for each in totals]).sum() / divisor for name in totals[0]}
    return {**means, "active_tokens": tokens}
