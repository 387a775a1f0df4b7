"""A batch's forward passes through a model as the user holds it, scored from the head wherever that is exact.

Each pass yields the states that predict its scored tokens. The last pass joins them, and scores all tokens in one call,
so the result is the whole batch's however the rows were split.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from grpo_jax.semantics.tree.builder import Flags, Ints
from grpo_jax.semantics.tree.rows import TextRows
from grpo_jax.semantics.tree.scheduler import Budget, Schedule
from grpo_torch.arrays import from_host
from grpo_torch.models.attention import UnfitForTreeError
from grpo_torch.models.batch import ModelBatch
from grpo_torch.models.layouts import Pass
from grpo_torch.models.lm_head.intercept import HeadIntercept, HeadOperands, InPlaceOf, why_not_plain
from grpo_torch.models.lm_head.placeholder import tied_to
from grpo_torch.models.lm_head.transform import LogitTransform
from grpo_torch.models.mixers.routes import Way, ways_known_for
from grpo_torch.models.model import Model, Output
from grpo_torch.models.moving import Moved, Mover
from grpo_torch.models.packing import Packing
from grpo_torch.models.passes import Layout, LayoutName, Passes, choose_layout
from grpo_torch.models.pictures.examples import Examples, examples_for
from grpo_torch.models.probe.cache import ProbeCache, Probed, ProbeResult, cache_of, probed
from grpo_torch.models.randomness import RandomState
from grpo_torch.models.rotary import original_frequencies
from grpo_torch.models.scorers import HeadScorer, LogitsScorer, Scorer
from grpo_torch.models.snapshot import restoring
from grpo_torch.models.wrappers import Wrapping, needs_every_backward
from grpo_torch.tree.gather import gather

R = TypeVar("R", covariant=True)

_NO_GRAPH_BREAK = "torch.compile may not break its graph"
_MOST_ATTEMPTS = 8  # one for each thing that a pass can teach, and one more
_NOTHING = contextlib.nullcontext()
_SAID: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


class Scored(NamedTuple, Generic[R]):
    scores: R
    layout: Layout
    probe: ProbeResult
    tokens: int  # that the model computed, with any padding
    backward_tokens: int
    output: Output  # of the last pass, though its logits need not be the model's
    last: Pass  # which holds all rows if the model's routers report
    rows: TextRows

    def sum_by_row(self, values: Tensor) -> Tensor:
        """Of values for each position of the last pass, such as a router's. A shared token counts in all its rows."""
        (count, width), owners = self.last.shape, np.searchsorted(self.rows.offsets, self.last.tokens, "right") - 1
        by_token = values.unflatten(0, (count, -1))
        virtual, own = by_token.split([by_token.shape[1] - width, width], 1)  # prompt tuning adds tokens
        places, each, distinct = (from_host(x, values.device) for x in (self.last.places, owners, np.unique(owners)))
        sums = own.new_zeros(len(self.rows.lengths), *own.shape[2:]).index_add(0, each, own.flatten(0, 1)[places])
        return sums.index_add(0, distinct, virtual.sum(1)) if virtual.shape[1] else sums


class _LearntError(Exception):
    """A pass showed that it rested on a wrong guess. The probe's cache has the better one."""


def _say_once(model: Model, message: str) -> None:
    if message not in (said := _SAID.setdefault(model.inner, set())):
        said.add(message)
        warnings.warn(message, stacklevel=1)


def _head_obstacle(model: Model) -> str | None:
    return "DataParallel splits the batch" if isinstance(model.outer, nn.DataParallel) else why_not_plain(model.head)


class _Attempt(Generic[R]):
    """All passes, on what is known of the model now."""

    def __init__(
        self, plan: Passes, passes: list[Pass], score: Callable[[Scorer], R], float32: bool, moved: Moved | None
    ) -> None:
        self.model, self.batch, self.passes, self.score, self.float32 = plan.model, plan.batch, passes, score, float32
        batch, self.known, self.probe, self.moved = self.batch, cache_of(self.model), plan.probe, moved
        self.obstacle = _head_obstacle(self.model)
        self.guess = self.obstacle or self.known.transform
        self.parts: list[Tensor] = []
        # Uploaded before the first pass, behind which a large copy would wait.
        scored = [batch.rows.scored_in(each.scored_rows) for each in passes]
        self.places = [each.places_of(batch.rows.scored[own] - 1) for each, own in zip(passes, scored, strict=True)]
        self.indices = [from_host(places, batch.device) for places in self.places]
        self.order = from_host(np.argsort(np.concatenate(scored)), batch.device) if len(passes) > 1 else None
        self.packing = Packing(batch)

    def _joined(self, last: Tensor) -> Tensor:
        if self.order is None:
            return last
        return torch.cat([*self.parts, last]).index_select(0, self.order.to(last.device))

    def _from_head(self, number: int, guess: LogitTransform) -> tuple[R | Tensor, Output]:
        current, is_last = self.passes[number], number == len(self.passes) - 1

        def take(operands: HeadOperands) -> R | Tensor:
            hidden = operands.hidden  # which prompt tuning makes longer
            hidden = hidden if hidden.shape[1] == current.shape[1] else hidden[:, -current.shape[1] :]
            (states,) = gather(self.indices[number], hidden.flatten(0, 1))
            if not is_last:
                return states
            scorer = HeadScorer(operands._replace(hidden=self._joined(states)), guess, self.packing)
            return self.score(scorer if self.moved is None else self.moved.at_home(scorer))

        intercept = HeadIntercept(take, current.shape, self.float32)
        # A compiled graph does not notice new hooks, but it does notice a mode.
        with intercept.at(cast(nn.Module, self.model.head)), InPlaceOf() if self.known.may_skip_hooks else _NOTHING:
            output = current.run(self.model)
        if not intercept.reached and not self.known.may_skip_hooks:
            self.known.may_skip_hooks = True
            raise _LearntError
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
        current, device, more = self.passes[number], self.batch.device, dict[str, object]()
        width, index = current.shape[1], self.indices[number]
        if self.obstacle and "logits_to_keep" in self.model.takes:
            columns, places = current.narrowed_to(self.places[number])
            width, index = len(columns), from_host(places, device)
            more["logits_to_keep"] = from_host(columns, device) if current.is_tree else width
        intercept: HeadIntercept[R] = HeadIntercept(None, current.shape, self.float32)
        with intercept.at(self.model.head) if self.float32 and self.model.head else _NOTHING:
            output = current.run(self.model, False, **more)
        return self._score_logits(number, output.logits, index, True, width), output

    def _score_logits(
        self, number: int, logits: Tensor, index: Tensor, multiplied: bool, width: int | None = None
    ) -> R | Tensor:
        model, columns, width = self.model, logits.shape[-1], width or self.passes[number].shape[1]
        if model.vocabulary not in (None, columns) and (columns == model.width or not multiplied):
            raise ValueError(
                f"model returns logits of width {columns}, but its vocabulary has {model.vocabulary} ids. If its "
                "forward is set to return hidden states, turn that off, or call linear_grpo_loss on them."
            )
        self.known.has_built_logits = True
        if self.moved is not None:
            raise _LearntError
        logits = logits if logits.shape[1] == width else logits[:, -width:]
        part = logits.flatten(0, 1).index_select(0, index.to(logits.device))
        if number < len(self.passes) - 1:
            return part
        scores = self.score(LogitsScorer(self._joined(part), self.packing))
        _say_once(
            model,
            f"{model.name} is scored from its full logits, because {self.guess}. The result is right, "
            "but it takes more time and memory, and logits_dtype and chunk_tokens have no effect.",
        )
        return scores

    def _run(self, number: int) -> tuple[R | Tensor, Output]:
        modules, does_harm = self.model.modules, self.probe.harmed_without_gradient and not torch.is_grad_enabled()
        with (
            restoring(modules) if does_harm else _NOTHING,
            _NOTHING if self.model.rotary_limit is None else original_frequencies(modules),
            torch.no_grad() if self.passes[number].silent else _NOTHING,
        ):
            return self._from_logits(number) if isinstance(self.guess, str) else self._from_head(number, self.guess)

    def run(self) -> tuple[R, Output]:
        self.parts += (cast(Tensor, self._run(number)[0]) for number in range(len(self.passes) - 1))
        return cast(tuple[R, Output], self._run(len(self.passes) - 1))


@contextlib.contextmanager
def _learning(model: Model, known: ProbeCache, found: Probed, layout: Layout, examples: Examples) -> Iterator[None]:
    """Turns whatever else a pass can teach into a `_LearntError`."""
    try:
        with found.hooks.watching(model.modules):
            yield
    except UnfitForTreeError as error:
        found.result = found.result.with_obstacle(str(error), examples)
        raise _LearntError from error
    except RuntimeError as error:
        unsupported = type(error).__name__ == "Unsupported"  # which torch.compile raises, and does not export
        if not unsupported or (layout.name == "padded" and isinstance(known.transform, str)):
            raise
        found.result = found.result._replace(obstacle=found.result.obstacle or _NO_GRAPH_BREAK)
        known.transform = f"{_NO_GRAPH_BREAK} at the output layer"
        raise _LearntError from error
    if not found.holds(model):
        raise _LearntError


def _tell_of_lost_savings(plan: Passes, layout: Layout, asked: LayoutName | None, silent: Flags | None) -> None:
    model = plan.model
    if layout.name == "padded" and asked is None:
        cause = layout.reason.removeprefix(f"{model.name}: ")
        _say_once(
            model,
            f"{model.name} runs on padded rows, and not on the tree, because {cause}. The result is right, but a "
            "prompt is computed once for each of its samples.",
        )
    on_rows = (model.modules[mixer.module] for mixer in plan.probe.mixers if mixer.route.way is Way.ROWS)
    if layout.name == "tree" and (slowed := next(filter(ways_known_for, on_rows), None)) is not None:
        _say_once(
            model,
            f"{model.name} takes the tree, but its {type(slowed).__name__} runs on whole rows, which saves less. It "
            "has a bias in its input projection or a forward of its own, or failed the check of the faster route.",
        )
    if silent is not None and silent.any() and plan.probe.harmed_without_gradient:
        _say_once(
            model,
            f"{model.name} gets a backward pass for its silent rows too, because a pass without gradients changes it.",
        )


def _can_move(plan: Passes) -> bool:
    model, known = plan.model, cache_of(plan.model)
    causes = {
        "the batch has pictures": plan.batch.pictures,
        "its routers' loss is that of a rank's own rows": plan.routes,
        "it needs its full logits": _head_obstacle(model) or isinstance(known.transform, str) or known.has_built_logits,
    }
    cause = next((text for text, holds in causes.items() if holds), None)
    if cause and plan.is_tree:
        _say_once(
            model,
            f"{model.name} computes a prompt on each rank that has samples of it, and cannot move them to one, because "
            f"{cause}. The result is right, but it is faster to give each rank whole groups.",
        )
    return cause is None


def _rehearsal(model: Model, is_collective: bool) -> contextlib.AbstractContextManager[object] | None:
    """The mode of a call that first shows any wrong guess, where the real call could not be repeated."""
    modes, with_gradient = cache_of(model).grad_modes, torch.is_grad_enabled()
    if with_gradient and not modes and needs_every_backward(model):
        return torch.no_grad()
    if is_collective and with_gradient not in modes and not Wrapping(model).peers:  # so each rank guesses by itself
        return _NOTHING
    return None


def _refuse_to_repeat(batch: ModelBatch) -> None:
    if changeable := batch.changeable_inputs:
        raise ValueError(
            "The model must run again, now that it is known how to score it, but its first pass may have changed "
            f"model_inputs[{changeable[0]!r}]. Pass only tensors and plain values, or call again with a fresh one."
        )


def _wants_tree(layout: LayoutName | None) -> bool:
    if layout not in (None, "tree", "padded"):
        raise ValueError(f"layout must be 'tree', 'padded' or None, got {layout!r}.")
    return layout != "padded"


def _plan(
    model: Model, batch: ModelBatch, examples: Examples, probe: ProbeResult, asked: LayoutName | None, budget: Budget
) -> Passes:
    routes = cache_of(model).reports_router_loss or model.reports_router_loss(batch.settings)
    return Passes(model, batch, examples, probe, choose_layout(model, batch, examples, probe, asked), routes, budget)


def probe_model(model: Model, batch: ModelBatch, layout: LayoutName | None = None) -> ProbeResult:
    """All ranks of a sharded model must call this together."""
    with probed(model, batch, _wants_tree(layout), Examples()) as found:
        return found.result


def layout_of(model: Model, batch: ModelBatch) -> Layout:
    """That `score_model` would choose. All ranks must call this together."""
    with probed(model, batch, True, examples := examples_for(model, batch)) as found:
        return choose_layout(model, batch, examples, found.result, None)


def schedule_rows(model: Model, batch: ModelBatch, budget: Budget, silent: Flags | None = None) -> Schedule[Ints]:
    """Cuts a batch that is too large for one call of `score_model` into several, as many on every rank."""
    with probed(model, batch, True, examples := examples_for(model, batch)) as found:
        probe = found.result
    if _head_obstacle(model) is None and not isinstance(cache_of(model).transform, str):
        budget = budget._replace(scored_tokens=Budget().scored_tokens)
    return _plan(model, batch, examples, probe, None, budget).for_calls(silent)


@torch.compiler.disable
def score_model(
    model: Model,
    batch: ModelBatch,
    score: Callable[[Scorer], R],
    *,
    layout: LayoutName | None = None,
    silent: Flags | None = None,
    budget: Budget | None = None,
    scheduled: bool = False,
    float32: bool = False,
    mover: Mover | None = None,
    is_collective: bool = False,
) -> Scored[R]:
    """Runs the model on the batch, and `score` on what gives the scored tokens' logits.

    The passes guess that the model is as it last was, and check the guess. If it was wrong they are repeated, so
    `score` must have no side effects.

    Args:
        silent: The rows that need no gradient.
        budget: Gives the widths of padded passes.
        scheduled: The rows come from `schedule_rows`, and so stay together.
        float32: The output layer is one that TRL has cast.
        mover: For ranks that have samples of the same prompts, and all make this call.
        is_collective: `score` waits for other ranks.
    """
    known, random_state, transforms = cache_of(model), RandomState(batch.device), set()
    if (mode := _rehearsal(model, is_collective or mover is not None)) is not None and not batch.changeable_inputs:
        with mode:
            score_model(
                model, batch, lambda x: x.logps({}), layout=layout, silent=silent, budget=budget, float32=float32
            )
        random_state.restore()
    examples, moved = examples_for(model, batch), None
    for _ in range(_MOST_ATTEMPTS):
        with probed(model, batch, _wants_tree(layout), examples) as found, contextlib.suppress(_LearntError):
            plan = _plan(model, batch, examples, found.result, layout, budget or Budget())
            if mover is not None:  # only once, as a further attempt need not be every rank's
                moved, mover = mover.move(plan, silent, _can_move(plan) and plan.is_tree), None
            if (moved := moved if moved is not None and _can_move(plan) else None) is not None:
                plan = _plan(model, moved.batch, examples, found.result, layout, plan.budget)
            chosen, passes = plan.layout, plan.for_one_call(silent if moved is None else moved.silent, scheduled)
            transforms.add(known.transform)
            if len(transforms) > 2 and isinstance(known.transform, LogitTransform):
                known.transform = "what it does to its logits changes from call to call"
            with _learning(model, known, found, chosen, examples):
                scores, output = _Attempt(plan, passes, score, float32, moved).run()
            if plan.routes or output.aux_loss is None:
                found.has_run = True
                known.grad_modes.add(torch.is_grad_enabled())
                _tell_of_lost_savings(plan, chosen, layout, silent)
                backward = sum(each.size for each in passes if torch.is_grad_enabled() and not each.silent)
                tokens = sum(each.size for each in passes)
                return Scored(scores, chosen, found.result, tokens, backward, output, passes[-1], batch.rows)
            known.reports_router_loss = True
        _refuse_to_repeat(batch)
        random_state.restore()
    raise RuntimeError("model changes at every forward pass, so no layout holds. Call grpo_loss on its logits.")
