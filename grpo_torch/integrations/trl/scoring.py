"""TRL's scoring method, run on a proxy of the model, with a count of the tokens that this spares."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, repeat
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from grpo_jax.integrations.versions import is_newer
from grpo_torch.integrations.trl import settings
from grpo_torch.integrations.trl.images import inputs_made_by, without_repeats
from grpo_torch.integrations.trl.joining import Inputs, images_of, whole_rows
from grpo_torch.integrations.trl.proxy import (
    IMAGE_INPUTS,
    KNOWN_INPUTS,
    EntropyUse,
    ModelProxy,
    Outputs,
    Score,
    TokenCounts,
    UnknownToAdapterError,
    model_settings,
    token_scores,
)
from grpo_torch.integrations.trl.stock import Trainer, is_trls_own
from grpo_torch.models import (
    Budget,
    Flags,
    Ints,
    Model,
    ModelBatch,
    Wrapping,
    from_host,
    probe_model,
    read_batch,
    schedule_rows,
    take_rows,
)

Scores: TypeAlias = tuple[Tensor, Tensor | None, Tensor | None]
"""Log-probabilities, entropies and a router's auxiliary loss."""

_FIRST_ARGUMENTS = ("model", "input_ids", "attention_mask", "logits_to_keep")
_TEXT_ARGUMENTS = {*_FIRST_ARGUMENTS, "batch_size", "compute_entropy", "compute_aux_loss", "sampling_mask"}


def _by_name(method: Callable[..., object], args: Sequence[object]) -> dict[str, Any]:
    """A newer TRL may have more positional arguments, or another order after the first few."""
    later = list(inspect.signature(method).parameters)[len(_FIRST_ARGUMENTS) :]
    return dict(zip(chain(_FIRST_ARGUMENTS, later, repeat("more arguments")), args, strict=False))


def unknown_among(given: Mapping[str, object], known: set[str]) -> str:
    return ", ".join(name for name, value in given.items() if name not in known and value is not None)


def _images_of_rows(batch: ModelBatch, rows: Ints) -> tuple[Mapping[str, Tensor], Ints] | None:
    return take_rows(batch, rows) if len(rows) else None


class Scoring:
    """`stock` is the trainer as the classes beneath the adapter see it, so that no call comes back to the adapter."""

    def __init__(self, trainer: Trainer, stock: Trainer) -> None:
        self.trainer, self.stock, self.is_newer = trainer, stock, is_newer("trl")
        self.temperature: float = trainer.temperature  # TRL's head keeps this one, whatever is set later
        self.for_the_model = {"output_router_logits", *IMAGE_INPUTS}
        self.counts = {True: TokenCounts(), False: TokenCounts()}  # in training, and in evaluation
        self._said: set[str] = set()
        self._ready: Scores | None = None
        self._can_place_images = True  # until a batch shows that it is not certain which rows they belong to

    def say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warnings.warn(message, stacklevel=1)

    @property
    def count(self) -> TokenCounts:
        return self.counts[self.trainer.model.training]

    def budget(self, shapes: Sequence[tuple[int, int, int]]) -> Budget:
        """What the largest of TRL's micro-batches holds. Each shape is its rows, prompt columns and other columns."""
        rows, prompts, completions = np.array(shapes).T
        sizes = rows * (prompts + completions), rows * completions, rows, prompts.max() + completions
        tokens, scored_tokens, most_rows, width = (int(x.max()) for x in sizes)
        return Budget(tokens, scored_tokens, most_rows, width, self.trainer.pad_to_multiple_of or 1)

    def entropy_use(self, computed: bool) -> EntropyUse:
        """A subclass, or a newer TRL, may train on the entropy without saying so."""
        if not computed:
            return "none"
        return "trained" if not self.is_newer and settings.has_entropy_bonus(self.trainer) else "perhaps trained"

    def needs_trls_shapes(self, model: Model, ids: Tensor) -> bool:
        """Whether the model has noise whose scale follows the shape of a pass."""
        with self.trainer.accelerator.autocast():
            routers = settings.router_settings(self.trainer)
            empty = read_batch(model, ids[:0], None, ids[:0, :0], model_settings(model, routers))
            return probe_model(model, empty).padding.scales_noise

    def _proxy(self, model: Model, length: int, score: Score, **more: Any) -> ModelProxy:
        trainer, head = self.trainer, (self.temperature, self.trainer.args.cast_lm_head_to_fp32)
        multiple = trainer.pad_to_multiple_of or 1
        return ModelProxy(model, length, score, *head, self.for_the_model, multiple, self.count, **more)

    def read(
        self, model: Model, ids: Tensor, mask: Tensor, length: int, images: Inputs, settings: Mapping[str, object]
    ) -> ModelBatch | None:
        """A batch from which any rows can be taken. None if its `images`, as TRL holds them, must stay as they are."""
        method, made, same = self.stock._get_per_token_logps_and_entropies, dict[str, Any](), None
        if images and not (self._can_place_images and is_trls_own(method)):
            return None
        if "images" in images and is_trls_own(self.stock._get_image_inputs):
            distinct, same = without_repeats(images["images"])
            images = {**images, "images": distinct}
        if images:
            made |= inputs_made_by(lambda model: method(model, ids, mask, length, **images))
        own = model_settings(model, {**settings, **{name: x for name, x in made.items() if name not in KNOWN_INPUTS}})
        batch = read_batch(model, ids, mask, mask[:, -length:], own, None, same)
        if batch.beyond_text or batch.settings.keys() - {"output_router_logits"}:
            self._can_place_images = False
            self.say_once(
                f"It is not certain which rows the inputs of {model.name}'s images belong to, so TRL's micro-batches "
                "stay as they are, which saves less."
            )
            return None
        return batch

    def scores(self, model: nn.Module, args: Sequence[object], kwargs: Mapping[str, object]) -> Scores:
        """The old, the reference and the current log-probabilities all come from the same layout and kernels."""
        if self._ready is not None:
            return self._ready
        method = self.stock._get_per_token_logps_and_entropies
        given: dict[str, Any] = {**_by_name(method, (model, *args)), **kwargs}
        tokens = given["input_ids"].numel() if "input_ids" in given else 0
        self.count.add_trls(tokens)
        try:
            if unknown := unknown_among(given, {*_TEXT_ARGUMENTS, *IMAGE_INPUTS}):
                raise UnknownToAdapterError(unknown)
            score = functools.partial(token_scores, entropy=self.entropy_use(given.get("compute_entropy", False)))
            proxy = self._proxy(Model(model), given["logits_to_keep"], score, checks_noise=True)
            if is_trls_own(method) and (batch := self._to_schedule(proxy.model, given)) is not None:
                return self._scheduled_logps(proxy, batch, given), None, None
            return method(proxy, *args, **kwargs)
        except UnknownToAdapterError as error:
            self.say_once(f"With {error}, TRL's own head and loss run, not grpo_torch.")
        self.count.add_ours(tokens, tokens * torch.is_grad_enabled())
        return method(model, *args, **kwargs)

    def _to_schedule(self, model: Model, given: dict[str, Any]) -> ModelBatch | None:
        """If TRL asks for the old or reference log-probabilities of a whole generation, which every rank can cut."""
        more = given.get("compute_entropy") or given.get("compute_aux_loss") or torch.is_grad_enabled()
        if more or not given.get("batch_size"):
            return None
        ids, mask, length = (given[name] for name in _FIRST_ARGUMENTS[1:])
        images = {name: given[name] for name in IMAGE_INPUTS if given.get(name) is not None}
        batch = self.read(model, ids, mask, length, images, {})
        return None if Wrapping(model).greatest([batch is None], ids.device)[0] else batch

    def _scheduled_logps(self, proxy: ModelProxy, batch: ModelBatch, given: dict[str, Any]) -> Tensor:
        ids, mask, length, size = (given[name] for name in (*_FIRST_ARGUMENTS[1:], "batch_size"))
        model, supports, proxy.scheduled = proxy.model, given.get("sampling_mask"), True
        with self.trainer.accelerator.autocast():
            passes = schedule_rows(model, batch, self.budget([(size, ids.shape[1] - length, length)])).live
        logps = torch.zeros(len(ids), length, dtype=torch.float32, device=ids.device)
        for rows in passes:
            index = from_host(rows, ids.device) if len(rows) else slice(1)
            present = mask[index] * bool(len(rows))  # a pass that only another rank needs is all padding
            proxy.images = _images_of_rows(batch, rows)
            more = {} if supports is None else {"sampling_mask": supports[index]}
            logps[index] += self.stock._get_per_token_logps_and_entropies(proxy, ids[index], present, length, **more)[0]
        return logps

    def run(
        self,
        model: Model,
        inputs: Inputs,
        score: Score,
        mask: Tensor | None = None,
        silent: Flags | None = None,
        scheduled: tuple[ModelBatch, Ints] | None = None,
    ) -> Outputs:
        """TRL's method prepares the model's inputs. All rows are one part, which may be `scheduled` rows of a batch."""
        (ids, present), length, more = whole_rows(inputs), inputs["completion_ids"].shape[1], images_of([inputs])
        proxy = self._proxy(model, length, score, mask=mask, silent=silent, scheduled=scheduled is not None)
        if scheduled is not None:
            proxy.images = _images_of_rows(*scheduled)
        elif "images" in more and (batch := self.read(model, ids, present, length, more, {})) is not None:
            proxy.images, more = take_rows(batch, np.arange(len(ids))), {}
        more |= {} if inputs.get("sampling_mask") is None else {"sampling_mask": inputs["sampling_mask"]}
        self.stock._get_per_token_logps_and_entropies(
            proxy, ids, present, length, compute_aux_loss=settings.has_router_loss(self.trainer), **more
        )
        assert proxy.outputs is not None
        return proxy.outputs

    @contextlib.contextmanager
    def answering(self, scores: Scores) -> Iterator[None]:
        """Meanwhile, TRL's objective gets these when it asks for a micro-batch's scores."""
        logps, entropy, aux_loss = scores
        self._ready = logps, entropy, logps.new_zeros(()) if aux_loss is None else aux_loss
        try:
            yield
        finally:
            self._ready = None
