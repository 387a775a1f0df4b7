"""A batch's forward passes through a model as the user holds it, scored from the head wherever that is exact.

Each pass yields the states that predict its scored tokens. The last pass joins them, and scores all tokens in one call,
so the result is the whole batch's however the rows were split.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar, cast
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import get_device_states, set_device_states

from grpo_jax.semantics.tree.builder import Flags
from grpo_torch.arrays import from_host
from grpo_torch.models.batch import ModelBatch
from grpo_torch.models.layouts import LayoutName, Pass
from grpo_torch.models.lm_head.intercept import HeadIntercept, HeadOperands, why_not_plain
from grpo_torch.models.lm_head.placeholder import tied_to
from grpo_torch.models.lm_head.transform import LogitTransform
from grpo_torch.models.model import Model, Output
from grpo_torch.models.packing import Packing
from grpo_torch.models.passes import ChosenLayout, Planner, Step
from grpo_torch.models.probe.cache import Knowledge, knowledge_of
from grpo_torch.models.scorers import HeadScorer, LogitsScorer, Scorer
from grpo_torch.tree.attention import UnfitForTreeError
from grpo_torch.tree.gather import gather

R = TypeVar("R")

_NO_GRAPH_BREAK = "torch.compile may not break its graph"
_MOST_ATTEMPTS = 6  # one for each thing that a pass can teach, and one more
_WARNED: WeakSet[nn.Module] = WeakSet()


class Scored(NamedTuple, Generic[R]):
    scores: R
    provenance: dict[str, object]
    output: Output  # of the last pass, though its logits need not be the model's
    last: Pass  # which holds all rows if the model's routers report


class _LearntError(Exception):
    """A pass showed that it rested on a wrong guess. `Knowledge` has the better one."""


class _Attempt(Generic[R]):
    """All passes, on what is known of the model now."""

    def __init__(
        self,
        model: Model,
        known: Knowledge,
        batch: ModelBatch,
        steps: list[Step],
        score: Callable[[Scorer], R],
        float32: bool,
    ) -> None:
        self.model, self.known, self.batch, self.steps = model, known, batch, steps
        self.score, self.float32 = score, float32
        self.obstacle = "DataParallel splits the batch" if isinstance(model.outer, nn.DataParallel) else None
        self.obstacle = self.obstacle or why_not_plain(model.head)
        self.guess = self.obstacle or known.transform
        self.parts: list[Tensor] = []
        # Uploaded before the first pass, behind which a large copy would wait.
        scored = [batch.rows.scored_in(step.rows) for step in steps]
        self.places = [step.one.places_of(batch.rows.scored[own] - 1) for step, own in zip(steps, scored, strict=True)]
        self.indices = [from_host(places, batch.device) for places in self.places]
        self.order = from_host(np.argsort(np.concatenate(scored)), batch.device) if len(steps) > 1 else None
        self.packing = Packing(batch)

    def _joined(self, last: Tensor) -> Tensor:
        if self.order is None:
            return last
        return torch.cat([*self.parts, last]).index_select(0, self.order.to(last.device))

    def _from_head(self, number: int, guess: LogitTransform) -> tuple[R | Tensor, Output]:
        one, is_last = self.steps[number].one, number == len(self.steps) - 1

        def take(operands: HeadOperands) -> R | Tensor:
            hidden = operands.hidden  # which prompt tuning makes longer
            hidden = hidden if hidden.shape[1] == one.shape[1] else hidden[:, -one.shape[1] :]
            (states,) = gather(self.indices[number], hidden.flatten(0, 1))
            if not is_last:
                return states
            return self.score(HeadScorer(operands._replace(hidden=self._joined(states)), guess, self.packing))

        intercept = HeadIntercept(take, one.shape, self.float32)
        with intercept.at(cast(nn.Module, self.model.head)):
            output = self.model.run(one)
        if intercept.watch is None and number == 0:  # so these are the real logits
            self.guess = intercept.why_not
            return self._score_logits(number, output.logits, self.indices[0], intercept.multiplied), output
        transform = intercept.why_not if intercept.watch is None else intercept.watch.transform(output.logits)
        if transform != guess:
            self.known.transform = transform
            raise _LearntError
        if intercept.error is not None:  # only now, as a wrong guess may have caused it
            raise intercept.error
        home = self.batch.input_ids.device if is_last else None
        return tied_to(output.logits, cast(R | Tensor, intercept.taken), home), output

    def _from_logits(self, number: int) -> tuple[R | Tensor, Output]:
        """A transform that we do not know gets all positions, as it may count them."""
        one, device, more = self.steps[number].one, self.batch.device, dict[str, object]()
        width, index = one.shape[1], self.indices[number]
        if self.obstacle and "logits_to_keep" in self.model.takes:
            columns, places = one.narrowed_to(self.places[number])
            width, index = len(columns), from_host(places, device)
            more["logits_to_keep"] = from_host(columns, device) if one.is_tree else width
        intercept: HeadIntercept[R] = HeadIntercept(None, one.shape, self.float32)
        with intercept.at(self.model.head) if self.float32 and self.model.head else contextlib.nullcontext():
            output = self.model.run(one, **more)
        return self._score_logits(number, output.logits, index, True, width), output

    def _score_logits(
        self, number: int, logits: Tensor, index: Tensor, multiplied: bool, width: int | None = None
    ) -> R | Tensor:
        model, columns, width = self.model, logits.shape[-1], width or self.steps[number].one.shape[1]
        if model.vocabulary not in (None, columns) and (columns == model.width or not multiplied):
            raise ValueError(
                f"model returns logits of width {columns}, but its vocabulary has {model.vocabulary} ids. If its "
                "forward is set to return hidden states, turn that off, or call linear_grpo_loss on them."
            )
        logits = logits if logits.shape[1] == width else logits[:, -width:]
        part = logits.flatten(0, 1).index_select(0, index.to(logits.device))
        if number < len(self.steps) - 1:
            return part
        scores = self.score(LogitsScorer(self._joined(part), self.packing))
        if model.inner not in _WARNED:
            _WARNED.add(model.inner)
            warnings.warn(
                f"{model.name} is scored from its full logits, because {self.guess}. The result is right, "
                "but it takes more time and memory, and logits_dtype and chunk_tokens have no effect.",
                stacklevel=1,
            )
        return scores

    def _run(self, number: int) -> tuple[R | Tensor, Output]:
        with torch.no_grad() if self.steps[number].silent else contextlib.nullcontext():
            return self._from_logits(number) if isinstance(self.guess, str) else self._from_head(number, self.guess)

    def run(self) -> tuple[R, Output]:
        self.parts += (cast(Tensor, self._run(number)[0]) for number in range(len(self.steps) - 1))
        return cast(tuple[R, Output], self._run(len(self.steps) - 1))


def random_state(like: Tensor) -> Callable[[], None]:
    """A function that restores it, so that a repeated pass drops out what the first did."""
    on_host, on_devices = torch.get_rng_state(), get_device_states(like)

    def restore() -> None:
        torch.set_rng_state(on_host)
        if on_devices[0]:
            set_device_states(*on_devices, device_type=like.device.type)

    return restore


@contextlib.contextmanager
def _learning(model: Model, known: Knowledge, layout: LayoutName) -> Iterator[None]:
    """Turns whatever else a pass can teach into a `_LearntError`."""
    hooks = known.hooks.acting(model.modules)
    try:
        with known.hooks.watching(model.modules, only_new=True):
            yield
    except UnfitForTreeError as error:
        known.no_tree = str(error)
        raise _LearntError from error
    except RuntimeError as error:
        unsupported = type(error).__name__ == "Unsupported"  # which torch.compile raises, and does not export
        if not unsupported or (layout == "padded" and isinstance(known.transform, str)):
            raise
        known.no_tree, known.transform = _NO_GRAPH_BREAK, f"{_NO_GRAPH_BREAK} at the output layer"
        raise _LearntError from error
    if model.implementation and known.hooks.acting(model.modules) - hooks:
        raise _LearntError


def _provenance(layout: ChosenLayout, steps: list[Step]) -> dict[str, object]:
    return {
        "layout": layout.name,
        "layout_reason": layout.reason,
        "model_tokens": sum(step.one.size for step in steps),
        "backward_tokens": sum(step.one.size for step in steps if torch.is_grad_enabled() and not step.silent),
    }


def _refuse_to_repeat(batch: ModelBatch) -> None:
    if changeable := batch.changeable_inputs:
        raise ValueError(
            "The model must run again, now that it is known how to score it, but its first pass may have changed "
            f"model_inputs[{changeable[0]!r}]. Pass only tensors and plain values, or call again with a fresh one."
        )


@torch.compiler.disable
def score_model(
    model: Model,
    batch: ModelBatch,
    score: Callable[[Scorer], R],
    *,
    layout: LayoutName | None = None,
    silent: Flags | None = None,
    float32: bool = False,
) -> Scored[R]:
    """Runs the model on the batch, and `score` on what gives the scored tokens' logits. `silent` rows need no gradient.

    The passes guess that the model is as it last was, and check the guess. If it was wrong they are repeated, so
    `score` must have no side effects. With `float32`, the output layer is one that TRL has cast.
    """
    known, restore, transforms = knowledge_of(model), random_state(torch.empty(0, device=batch.device)), set()
    for _ in range(_MOST_ATTEMPTS):
        chosen = known.layout(model, batch, layout)
        routes = known.reports_router_loss or model.reports_router_loss(batch.settings)
        steps = Planner(model, batch, chosen, routes).steps(silent)
        transforms.add(known.transform)
        if len(transforms) > 2 and isinstance(known.transform, LogitTransform):
            known.transform = "what it does to its logits changes from call to call"
        with contextlib.suppress(_LearntError):
            with _learning(model, known, chosen.name):
                scores, output = _Attempt(model, known, batch, steps, score, float32).run()
            if routes or output.aux_loss is None:
                return Scored(scores, _provenance(chosen, steps), output, steps[-1].one)
            known.reports_router_loss = True
        _refuse_to_repeat(batch)
        restore()
    raise RuntimeError("model changes at every forward pass, so no layout holds. Call grpo_loss on its logits.")
