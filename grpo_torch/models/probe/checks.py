"""Trying a model on a few made-up rows, to learn which layouts give each row what it would get alone.

No list of architectures decides this, so it also holds for a model that is new, or has been changed.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from grpo_jax.semantics.tree.builder import Ints
from grpo_torch.arrays import from_host
from grpo_torch.models.batch import ModelBatch, Setting, read_batch
from grpo_torch.models.layouts import Pass, padded_pass, tree_pass
from grpo_torch.models.model import Model, Output
from grpo_torch.models.probe.hooks import Hooks
from grpo_torch.models.probe.mixing import MixingWatch
from grpo_torch.tree.attention import UnfitForTreeError

_PRIMES = (31, 37, 41, 43, 47, 53, 59, 61)
_PROMPT, _BRANCH_LENGTHS, _LONGEST_ROW = 3, (2, 5, 3, 4), 30
_LARGEST_STATISTIC = 1 << 20  # a larger buffer is a quantised weight, which no forward pass changes


class Findings(NamedTuple):
    obstacle: str | None = None  # to the tree
    padding_matters: bool = False  # even on the right


def _rows(model: Model, lengths: Ints, settings: dict[str, Setting], device: torch.device) -> ModelBatch:
    """They share a prompt. The ids come from the middle of the vocabulary, as special tokens lie at its ends."""
    vocabulary = model.vocabulary or 100
    ids = np.random.default_rng(0).integers(vocabulary // 4, vocabulary // 2 + 1, (len(lengths), lengths.max()))
    ids[:, :_PROMPT], ids[:, _PROMPT] = ids[0, :_PROMPT], (vocabulary // 4 + np.arange(len(lengths))) % vocabulary
    present = from_host(np.arange(lengths.max()) < lengths[:, None], device)
    return read_batch(from_host(ids, device), present, present[:, 1:], settings)


def _lengths_of_a_tree(model: Model) -> Ints:
    """Short rows, whose tree has a size that no axis of a weight is a multiple of."""
    axes = {size for parameter in model.outer.parameters() for size in parameter.shape if size}
    size = next((prime for prime in _PRIMES if all(axis % prime for axis in axes)), _PRIMES[-1])
    ends = np.cumsum(np.resize(_BRANCH_LENGTHS, size))
    return _PROMPT + np.diff([0, *ends[ends < size - _PROMPT], size - _PROMPT])


@contextlib.contextmanager
def _leaving_no_trace(model: Model, device: torch.device) -> Iterator[None]:
    buffers = [(module, *item) for module in model.modules for item in module.named_buffers(recurse=False)]
    saved = [(*entry, entry[2].clone()) for entry in buffers if entry[2].numel() <= _LARGEST_STATISTIC]
    with (
        model.keeping_modes(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        torch.compiler.set_stance("force_eager"),
    ):
        try:
            yield
        finally:
            for module, name, buffer, values in saved:
                setattr(module, name, buffer)
                if not buffer.is_meta and not torch.equal(buffer, values):
                    buffer.copy_(values)


def _run(model: Model, one: Pass, training: bool = False) -> Output:
    model.set_mode(training)
    return model.run(one)


def _logits_at(output: Output, one: Pass, tokens: Ints) -> Tensor:
    logits = output.logits[:, -one.shape[1] :].flatten(0, 1)
    return logits[from_host(one.places_of(tokens), logits.device)].float()


def _agree(found: Tensor, wanted: Tensor, coarse: bool) -> bool:
    """Rounding to 16 bits can send a token to another expert, so there only the typical token counts."""
    errors = (found - wanted).norm(dim=-1) / wanted.norm(dim=-1).clamp(min=1e-30)
    return bool(errors.median() < 0.1 if coarse else errors.max() < 2e-4)


def _leaks(model: Model, batch: ModelBatch, tree: Pass) -> bool:
    """Fills every other branch with NaN, which survives any weight, even 0. It runs in training mode."""
    rows = batch.rows
    odd = np.repeat(np.arange(len(rows.lengths)) % 2 == 1, rows.lengths) & (rows.positions >= _PROMPT)
    poisoned = np.isin(np.arange(tree.size), tree.places[odd])

    def poison(_: nn.Module, __: object, embeddings: Tensor) -> Tensor:
        return embeddings.masked_fill(from_host(poisoned, embeddings.device)[:, None], torch.nan)

    with model.inner.get_input_embeddings().register_forward_hook(poison):  # type: ignore[operator]
        logits = _run(model, tree, training=True).logits
    return bool((logits[0].isnan().any(-1).cpu().numpy() != poisoned).any())


def _padding_matters(model: Model, settings: dict[str, Setting], device: torch.device) -> bool:
    limits = getattr(model.config, "max_position_embeddings", None), (model.rotary_limit() or [None])[0]
    longest = max(min(limit for limit in (_LONGEST_ROW, *limits) if limit and limit > 0), _PROMPT + 2)
    batch = _rows(model, np.array([max(longest * 2 // 3, _PROMPT + 1), longest]), settings, device)
    alone, together = (padded_pass(batch, np.arange(count)) for count in (1, 2))
    outputs = [_run(model, one) for one in (alone, together)]
    coarse = model.multiplies_coarsely(device) or outputs[0].logits.itemsize < 4
    wanted, found = (_logits_at(x, one, alone.tokens) for x, one in zip(outputs, (alone, together), strict=True))
    return not _agree(found, wanted, coarse)


def _obstacle(model: Model, batch: ModelBatch, hooks: Hooks) -> str | None:
    everyone = np.arange(len(batch.rows.lengths))
    wanted = _run(model, padded := padded_pass(batch, everyone))
    tree = tree_pass(batch, everyone, batch.rows.lengths, model.implementation, wanted.aux_loss is not None)
    ids, positions, mask = (x for x in tree.inputs.values() if isinstance(x, Tensor))
    for training in (True, False):
        with MixingWatch(tree.size, (ids, positions), mask, hooks.is_running) as watch:
            found = _run(model, tree, training)
        if objection := watch.objection(found.logits):
            return objection
    coarse = watch.rounds_to_16_bits or model.multiplies_coarsely(batch.device)
    if not _agree(_logits_at(found, tree, tree.tokens), _logits_at(wanted, padded, tree.tokens), coarse):
        return "on trial rows, the tree changes its logits"
    if found.aux_loss is not None and wanted.aux_loss is not None:
        uncounted = _run(model, tree._replace(inputs={**tree.inputs, "attention_mask": torch.ones_like(mask)}))
        if uncounted.aux_loss == found.aux_loss or not _agree(found.aux_loss[None], wanted.aux_loss[None], coarse):
            return "its router's loss cannot count a shared token once for each row"
    return "on trial rows, one branch of the tree reaches another" if _leaks(model, batch, tree) else None


def _failure(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        raise error
    if isinstance(error, UnfitForTreeError):
        return str(error)
    if "TreeMask" in str(error):
        return "it computes with its attention mask"
    return f"on trial rows, it raises {type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"


def examine(model: Model, settings: dict[str, Setting], device: torch.device, hooks: Hooks, for_tree: bool) -> Findings:
    """A few passes of some 30 tokens through the outermost wrapper, which all ranks make alike."""
    with _leaving_no_trace(model, device), hooks.watching(model.modules, only_new=False):
        try:
            if _padding_matters(model, settings, device):
                return Findings("padding or other rows change a row's logits", padding_matters=True)
            batch = _rows(model, _lengths_of_a_tree(model), settings, device)
            return Findings(_obstacle(model, batch, hooks) if for_tree else None)
        except Exception as error:  # whatever the model raises on a real batch still reaches the caller
            return Findings(_failure(error))
