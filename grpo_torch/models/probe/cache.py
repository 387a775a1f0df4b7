"""Probing a model, and what is remembered of it. That lies beside the model, and holds nothing of any batch."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

from grpo_torch.models.attention import UnfitForTreeError
from grpo_torch.models.batch import TOKEN_TYPES, ModelBatch
from grpo_torch.models.layouts import padded_pass
from grpo_torch.models.lm_head.transform import LogitTransform
from grpo_torch.models.mixers.steering import Mixer
from grpo_torch.models.model import Model
from grpo_torch.models.pictures.examples import Example, Examples
from grpo_torch.models.probe.hooks import Hooks
from grpo_torch.models.probe.mixers import TreeFit
from grpo_torch.models.probe.padding import PADDING_MATTERS, Padding, check_padding
from grpo_torch.models.probe.passes import PROMPT, Conditions, Prober, probing
from grpo_torch.models.probe.pictures import picture_obstacle
from grpo_torch.models.probe.tree import check_tree
from grpo_torch.models.turns import turn
from grpo_torch.models.wrappers import Wrapping, is_sharded, needs_every_backward

_ADAPTER_STATE = ("active_adapter", "_disable_adapters")
_SETS_OF_TYPES = [names for count in range(3) for names in itertools.combinations(TOKEN_TYPES, count)]


class ProbeResult(NamedTuple):
    obstacle: str | None = None  # to the tree
    padding: Padding = Padding()
    noise: str | None = None  # a function by which the model is random
    harmed_without_gradient: bool = False  # such a pass leaves a change, as by repacking weights for inference
    raised: bool = False
    mixers: tuple[Mixer, ...] = ()
    gathers_keys: bool = True  # on the tree, its attention copies each row's keys
    with_pictures: tuple[tuple[frozenset[str], str | None], ...] = ()  # the obstacle for each example's inputs

    def obstacle_with(self, examples: Examples) -> str | None:
        names = {example.names for example in examples.each}
        return self.obstacle or next((x for own, x in self.with_pictures if own in names and x), None)

    def with_obstacle(self, obstacle: str, examples: Examples) -> "ProbeResult":
        """What fails beside a picture may still work on text."""
        new = tuple((example.names, obstacle) for example in examples.each)
        return self._replace(with_pictures=self.with_pictures + new) if new else self._replace(obstacle=obstacle)

    def unprobed(self, examples: Examples) -> list[Example]:
        return [] if self.obstacle else [x for x in examples.each if x.names not in dict(self.with_pictures)]


def _is_harmed_without_gradient(prober: Prober) -> bool:
    if not prober.model.is_trained or is_sharded(prober.model):
        return False
    row = padded_pass(prober.rows(np.array([PROMPT + 1])), np.arange(1), PROMPT + 1, {})
    usual = prober.changed if prober.conditions.with_gradient else frozenset()
    prober.run(row, gradient=False)
    return bool(prober.changed - usual)


def _failure(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        raise error
    if isinstance(error, UnfitForTreeError):
        return str(error)
    if "TreeMask" in str(error):
        return "it computes with its attention mask"
    return f"on made-up rows, it raises {type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"


def _probe(model: Model, conditions: Conditions, hooks: Hooks) -> ProbeResult:
    """A few passes of some 30 tokens, which all ranks of a sharded model make alike."""
    if isinstance(model.outer, nn.DataParallel):
        return ProbeResult("DataParallel splits the batch")
    if not model.implementation:
        return ProbeResult("it does not attend through transformers' attention interface")
    result = ProbeResult()
    with hooks.watching(model.modules), probing(model, conditions) as prober:
        try:
            result = ProbeResult(None, check_padding(prober), prober.noise, _is_harmed_without_gradient(prober))
            if result.padding.scales_noise:
                return result._replace(obstacle="the scale of its noise depends on the shape of a pass")
            if result.padding.matters:
                return result._replace(obstacle="padding or other rows change a row's logits")
            if model.rotary_limit is not None:
                return result._replace(obstacle="its rotary frequencies depend on the longest row of a pass")
            fit = check_tree(prober, hooks.is_running) if conditions.for_tree else TreeFit()
            padding = PADDING_MATTERS if fit.padding_matters else result.padding
            return result._replace(
                obstacle=fit.obstacle, mixers=fit.mixers, padding=padding, gathers_keys=fit.gathers_keys
            )
        except Exception as error:  # whatever the model raises on a real batch still reaches the caller
            return result._replace(obstacle=_failure(error), raised=True)


def _probe_pictures(model: Model, conditions: Conditions, result: ProbeResult, examples: Examples) -> ProbeResult:
    for example in result.unprobed(examples):
        with probing(model, conditions) as prober:
            try:
                obstacle = picture_obstacle(prober, example, result.mixers)
            except Exception as error:
                obstacle = _failure(error)
        result = result._replace(with_pictures=(*result.with_pictures, (example.names, obstacle)))
    return result


@dataclasses.dataclass
class Probed:
    """A result, which holds as long as the same hooks act."""

    result: ProbeResult
    hooks: Hooks
    acting: frozenset[int]
    has_run: bool = False  # a real batch

    def holds(self, model: Model) -> bool:
        return not model.implementation or self.hooks.acting(model.modules) == self.acting


def _structure(model: Model) -> object:
    """Changes when a layer, its mode, its forward or the active adapter does, or the adapters are turned off."""
    layers = [(type(x), x.training, getattr(x.forward, "__code__", None)) for x in model.modules]
    adapters = [str(vars(x)[name]) for x in model.modules for name in _ADAPTER_STATE if name in vars(x)]
    return model.implementation, *layers, *adapters


@dataclasses.dataclass
class ProbeCache:
    """The first five fields are what real passes have shown."""

    transform: LogitTransform | str = dataclasses.field(default_factory=LogitTransform)  # or why logits are needed
    has_built_logits: bool = False
    reports_router_loss: bool = False  # although its config does not say so
    may_skip_hooks: bool = False  # `torch.compile` has a graph from a call that was not ours
    grad_modes: set[bool] = dataclasses.field(default_factory=set)  # in which it has run
    probed: dict[object, dict[Conditions, Probed]] = dataclasses.field(default_factory=dict)


_BY_MODEL: WeakKeyDictionary[nn.Module, ProbeCache] = WeakKeyDictionary()


def cache_of(model: Model) -> ProbeCache:
    """By the outermost wrapper, whose calls all ranks make together."""
    return _BY_MODEL.setdefault(model.outer, ProbeCache())


def _conditions(model: Model, batch: ModelBatch, for_tree: bool, known: dict[Conditions, Probed]) -> Conditions:
    """A model that is only scored with gets no pass with a gradient. One that is trained is probed once for both."""
    both = Conditions(frozenset(batch.settings.items()), batch.token_types, batch.device, for_tree, True)
    trains = both in known or ((torch.is_grad_enabled() or model.inner.training) and model.is_trained)
    return both._replace(with_gradient=trains and not needs_every_backward(model))


def _of_all_ranks(model: Model, own: Conditions) -> list[Conditions]:
    """A probe gathers a sharded model's weights, and another rank's batch may have other token types."""
    if not is_sharded(model):
        return [own]
    wanted = Wrapping(model).greatest([names == own.token_types for names in _SETS_OF_TYPES], own.device)
    return [own._replace(token_types=names) for names in itertools.compress(_SETS_OF_TYPES, wanted)]


def _only_reads(model: Model, found: Probed) -> bool:
    """Whether a call would neither probe the model nor change it."""
    changes = model.rotary_limit is not None or found.result.harmed_without_gradient
    return not changes and found.has_run and found.hooks.knows(model.modules) and found.holds(model)


@contextlib.contextmanager
def probed(model: Model, batch: ModelBatch, for_tree: bool, examples: Examples) -> Iterator[Probed]:
    """Meanwhile, no other thread's call changes the model."""

    examples = examples if for_tree else Examples()

    def look_up() -> tuple[dict[Conditions, Probed], Conditions]:
        known = cache_of(model).probed.setdefault(_structure(model), {})
        return known, _conditions(model, batch, for_tree, known)

    if not is_sharded(model):  # or each pass changes it, by gathering its weights
        with turn(model.inner, alone=False):
            known, own = look_up()
            if own in known and _only_reads(model, known[own]) and not known[own].result.unprobed(examples):
                yield known[own]
                return
    with turn(model.inner, alone=True):
        known, own = look_up()
        for conditions in [own] if batch.types_agree else _of_all_ranks(model, own):  # which waits for the device
            if conditions not in known or not known[conditions].holds(model):
                result = _probe(model, conditions, hooks := Hooks())
                known[conditions] = Probed(result, hooks, hooks.acting(model.modules))
            known[conditions].result = _probe_pictures(model, conditions, known[conditions].result, examples)
        try:
            yield (found := known[own])
        except Exception:
            if found.result.raised and not found.has_run:  # perhaps for the same cause, which the caller will mend
                del known[own]
            found.result = found.result._replace(with_pictures=tuple(x for x in found.result.with_pictures if not x[1]))
            raise
