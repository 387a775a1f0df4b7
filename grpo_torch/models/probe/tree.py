"""Whether the tree gives each of a model's rows what it would get alone.

No list of architectures decides this, so it also holds for a model that is new, or has been changed.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from grpo_jax.semantics.records import present
from grpo_jax.semantics.tree.builder import Flags, Ints
from grpo_torch.arrays import from_host
from grpo_torch.models.batch import ModelBatch
from grpo_torch.models.layouts import Pass, padded_pass, tree_pass, with_mixers
from grpo_torch.models.model import Model, Output
from grpo_torch.models.probe.mixers import TreeFit, find_mixers
from grpo_torch.models.probe.mixing import MixingWatch
from grpo_torch.models.probe.passes import PROMPT, Prober, logits_at
from grpo_torch.models.turns import for_this_thread

_PRIMES = (31, 37, 41, 43, 47, 53, 59, 61)
_BRANCH_LENGTHS = (2, 5, 3, 4)
_MOST_KERNEL_LIMITS = 4


def _lengths_of_a_tree(model: Model) -> Ints:
    """Short rows, whose tree has a size that no axis of a weight is a multiple of."""
    axes = {size for parameter in model.outer.parameters() for size in parameter.shape if size}
    size = next((prime for prime in _PRIMES if all(axis % prime for axis in axes)), _PRIMES[-1])
    ends = np.cumsum(np.resize(_BRANCH_LENGTHS, size))
    return PROMPT + np.diff([0, *ends[ends < size - PROMPT], size - PROMPT])


@contextlib.contextmanager
def _poisoning(prober: Prober, batch: ModelBatch, tree: Pass) -> Iterator[Flags]:
    """Fills every other branch with NaN, which survives any weight, even 0."""
    rows = batch.rows
    odd = np.repeat(np.arange(len(rows.lengths)) % 2 == 1, rows.lengths) & (rows.positions >= PROMPT)
    poisoned = np.isin(np.arange(tree.size), tree.places[odd])

    def poison(_: nn.Module, __: object, embeddings: Tensor) -> Tensor:
        return embeddings.masked_fill(from_host(poisoned, embeddings.device)[:, None], torch.nan)

    with prober.model.inner.get_input_embeddings().register_forward_hook(for_this_thread(poison)):  # type: ignore[operator]
        yield poisoned


def _leaks(prober: Prober, batch: ModelBatch, tree: Pass, watch: MixingWatch | None = None) -> bool:
    with _poisoning(prober, batch, tree) as poisoned:
        logits = prober.run(tree, watch=watch).logits
    return bool((logits[0].isnan().any(-1).cpu().numpy() != poisoned).any())


def _miscounts_its_router(prober: Prober, tree: Pass, found: Output, wanted: Output) -> bool:
    if found.aux_loss is None or wanted.aux_loss is None:
        return False
    ones = torch.ones(tree.shape, dtype=torch.int64, device=prober.conditions.device)
    uncounted = prober.run(tree._replace(inputs={**tree.inputs, "attention_mask": ones}))
    return bool(uncounted.aux_loss == found.aux_loss) or prober.error(found.aux_loss[None], wanted.aux_loss[None]) >= 1


def check_tree(prober: Prober, in_hook: Callable[[], bool]) -> TreeFit:
    batch = prober.rows(lengths := _lengths_of_a_tree(prober.model))
    everyone = np.arange(len(lengths))
    wanted = prober.run(padded := padded_pass(batch, everyone, int(lengths.max()), {}))
    tree = tree_pass(batch, everyone, lengths, prober.model.implementation, wanted.aux_loss is not None)
    check = functools.partial(_obstacle, prober, batch, padded, wanted, in_hook)
    fit = TreeFit()
    if (obstacle := check(tree)) is not None:
        with _poisoning(prober, batch, tree):
            fit = find_mixers(prober, tree, MixingWatch(tree.size, tree.inputs, in_hook))
        obstacle = check(with_mixers(tree, fit.mixers, 0)) if fit.mixers else fit.obstacle or obstacle
    return fit._replace(obstacle=obstacle, gathers_keys=present(tree.tree).has_gathered_keys)


def _obstacle(
    prober: Prober, batch: ModelBatch, padded: Pass, wanted: Output, in_hook: Callable[[], bool], tree: Pass
) -> str | None:
    new_watch = functools.partial(MixingWatch, tree.size, tree.inputs, in_hook)

    def objection(watch: MixingWatch, found: Output) -> str | None:
        error = prober.error(logits_at(found, tree, tree.tokens), logits_at(wanted, padded, tree.tokens))
        seen = (watch.attentions and watch.objection_to(found.logits)) or watch.objection_to_the_whole
        return seen or ("on made-up rows, the tree changes its logits" if error >= 1 else None)

    limits = set[int]()
    for gradient in {False, prober.conditions.with_gradient}:
        found = prober.run(tree, watch=(watch := new_watch()), gradient=gradient)
        if reason := objection(watch, found):
            return reason
        limits |= watch.kernel_limits
    if _miscounts_its_router(prober, tree, found, wanted):
        return "its router's loss cannot count a shared token once for each row"
    if _leaks(prober, batch, tree):
        return "on made-up rows, one branch of the tree reaches another"
    for _ in range(_MOST_KERNEL_LIMITS):  # what a launcher chooses for more tokens must pass too
        if not limits:
            return None
        limit = min(limits)
        try:
            found = prober.run(tree, watch=(watch := new_watch(limit + 1)))
        except Exception:  # which a real pass of that size raises as well
            return None
        if objection(watch, found) or _leaks(prober, batch, tree, new_watch(limit + 1)):
            return f"one of its kernels computes something else past {limit} tokens"
        limits = {other for other in limits | watch.kernel_limits if other > limit}
    return "its kernels keep changing with the number of tokens" if limits else None
