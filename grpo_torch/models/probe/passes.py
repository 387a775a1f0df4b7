"""The probe's passes: a few made-up rows, through the model as the caller has it, leaving nothing behind."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from grpo_jax.semantics.tree.builder import Flags, Ints
from grpo_torch.arrays import from_host
from grpo_torch.models.batch import ModelBatch, Setting, read_batch
from grpo_torch.models.layouts import Pass
from grpo_torch.models.model import Model, Output
from grpo_torch.models.probe.mixing import MixingWatch
from grpo_torch.models.probe.noise import NoiseWatch
from grpo_torch.models.randomness import active_rates
from grpo_torch.models.snapshot import Snapshot
from grpo_torch.models.wrappers import is_sharded

PROMPT = 3


class Conditions(NamedTuple):
    """What a probe's result holds for, beside the model."""

    settings: frozenset[tuple[str, Setting]]
    token_types: tuple[str, ...]  # which are all 0
    device: torch.device
    for_tree: bool
    with_gradient: bool


class Prober:
    """It changes no module's mode, so it sees what the real passes will."""

    def __init__(self, model: Model, conditions: Conditions) -> None:
        self.model, self.conditions = model, conditions
        self.coarse = model.multiplies_coarsely(conditions.device)
        self.noise: str | None = None
        self.changed: frozenset[Hashable] = frozenset()  # the places of the model that the last pass wrote
        self._snapshot = Snapshot(list(model.inner.modules()), is_sharded(model))

    def ids(self, count: int, length: int) -> Ints:
        """The rows share a prompt. The ids come from the middle of the vocabulary, as special ones lie at its ends."""
        vocabulary = self.model.vocabulary or 100
        ids = np.random.default_rng(0).integers(vocabulary // 4, vocabulary // 2 + 1, (count, length))
        ids[:, :PROMPT], ids[:, PROMPT] = ids[0, :PROMPT], (vocabulary // 4 + np.arange(count)) % vocabulary
        return ids

    def batch(self, ids: Ints, present: Flags) -> ModelBatch:
        given, mask = (from_host(x, self.conditions.device) for x in (ids, present))
        types = dict.fromkeys(self.conditions.token_types, torch.zeros_like(given))
        return read_batch(self.model, given, mask, mask[:, :0], {**dict(self.conditions.settings), **types})

    def rows(self, lengths: Ints) -> ModelBatch:
        return self.batch(self.ids(len(lengths), int(lengths.max())), np.arange(lengths.max()) < lengths[:, None])

    def run(
        self, layout: Pass, noise: NoiseWatch | None = None, watch: MixingWatch | None = None, gradient: bool = True
    ) -> Output:
        noise = noise or NoiseWatch()
        if self.model.implementation not in ("sdpa", "eager"):  # another library's kernel drops out unseen
            for module, name in active_rates(self.model.modules):
                if "attention" in type(module).__name__.lower():
                    setattr(module, name, 0.0)
        try:
            with (
                torch.set_grad_enabled(gradient and self.conditions.with_gradient),
                noise,
                watch or contextlib.nullcontext(),
            ):
                output = layout.run(self.model, unseen=True)
        finally:
            self.changed = self._snapshot.restore()
            torch.clear_autocast_cache()
        self.noise, self.coarse = self.noise or noise.noise, self.coarse or noise.rounds_to_16_bits
        return output

    def error(self, found: Tensor, wanted: Tensor) -> float:
        """1 is the most that rounding explains. In 16 bits it can change a token's expert, so the median counts."""
        errors = (found - wanted).norm(dim=-1) / wanted.norm(dim=-1).clamp(min=1e-30)
        return float((errors.median() / 0.1 if self.coarse else errors.max() / 2e-4).nan_to_num(torch.inf))


def logits_at(output: Output, layout: Pass, tokens: Ints) -> Tensor:
    logits = output.logits[:, -layout.shape[1] :].flatten(0, 1)
    return logits[from_host(layout.places_of(tokens), logits.device)].float()


@contextlib.contextmanager
def probing(model: Model, conditions: Conditions) -> Iterator[Prober]:
    device = conditions.device
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        torch.compiler.set_stance("force_eager"),
    ):
        yield Prober(model, conditions)
