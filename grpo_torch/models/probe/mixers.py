"""Finding a hybrid's mixers.

In one pass of the tree, every other branch is NaN. The innermost module in which that spreads, or in which a watched
step crosses tokens, is a mixer. It is tried alone there and then, while a wrapper has its weights gathered.
"""

import contextlib
from typing import NamedTuple

import torch
from torch import Tensor, nn

from grpo_torch.models.layouts import Pass
from grpo_torch.models.mixers.routes import Route
from grpo_torch.models.mixers.steering import Mixer
from grpo_torch.models.probe.mixing import MixingWatch
from grpo_torch.models.probe.passes import Prober
from grpo_torch.models.probe.trial import Causality, Trial, states_among, with_states
from grpo_torch.models.turns import for_this_thread


class TreeFit(NamedTuple):
    obstacle: str | None = None
    mixers: tuple[Mixer, ...] = ()
    padding_matters: bool = False  # on longer rows than the other checks have
    gathers_keys: bool = True


class _Before(NamedTuple):
    """How things stood when a module was called."""

    attentions: int
    found: int
    objection: str | None  # to the whole model


class _Search:
    def __init__(self, prober: Prober, size: int, watch: MixingWatch) -> None:
        self.prober, self.shape, self.watch = prober, (1, size), watch
        self.places = {module: place for place, module in enumerate(prober.model.modules)}
        self.found: list[Mixer] = []
        self.unfit = TreeFit()  # not raised, as FSDP is left halfway by a pass that does not finish
        self._calls, self._causal_classes = list[_Before](), set[type]()

    def enter(self, *_: object) -> None:
        if not self.watch.is_paused:
            self._calls.append(_Before(self.watch.attentions, len(self.found), self.watch.objection))

    def leave(self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object], output: object) -> object:
        """A mixer's output is cleaned, so that the next one can be found."""
        if self.watch.is_paused:
            return None
        with self.watch.paused(), torch.no_grad():
            before, (given, made) = self._calls.pop(), (states_among(x, self.shape) for x in ((args, kwargs), output))
            if not given or not made or self.watch.attentions > before.attentions:
                return None
            poisoned, after = (torch.stack([x[0].flatten(1).isnan().any(1) for x in xs]).any(0) for xs in (given, made))
            crosses = any(map(self.watch.objection_to, made)) and not any(map(self.watch.objection_to, given))
            if not crosses and not (after & ~poisoned).any():
                return None
            if self.unfit.obstacle is None:
                self._try(Trial(module, (args, kwargs), self.shape[1], made[0].device, self.prober.coarse), before)

            def cleaned(x: Tensor) -> Tensor:
                return x.nan_to_num().flatten(2).masked_fill(poisoned[:, None], torch.nan).view(x.shape)

            return with_states(cleaned, output, self.shape)

    def _try(self, trial: Trial, before: _Before) -> None:
        kind, has_mixers = type(trial.module), len(self.found) > before.found
        is_known = kind.forward.__module__.startswith("transformers.") and not has_mixers
        try:
            causality = Causality.HOLDS if is_known and kind in self._causal_classes else trial.causality()
            route = Route() if has_mixers else trial.route()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self.unfit = TreeFit(f"its {kind.__name__} mixes tokens, and on other rows raises {type(error).__name__}")
            return
        if causality is not Causality.HOLDS:
            self.unfit = TreeFit(
                f"its {kind.__name__} may let a token read later ones", (), causality is Causality.FAILS
            )
            return
        self.found[before.found :] = [Mixer(self.places[trial.module], route)]
        if is_known:  # such a module may compare a row's length with its chunk's
            self._causal_classes.add(kind)
            self.watch.objection = before.objection


def find_mixers(prober: Prober, tree: Pass, watch: MixingWatch) -> TreeFit:
    """The caller has poisoned the tree's branches. An obstacle is one that no route removes."""
    search = _Search(prober, tree.size, watch)
    enter, leave = for_this_thread(search.enter), for_this_thread(search.leave)
    with contextlib.ExitStack() as hooks:
        for module in prober.model.inner.modules():
            hooks.push(module.register_forward_pre_hook(enter))  # type: ignore[arg-type]
            hooks.push(module.register_forward_hook(leave, prepend=True, with_kwargs=True))
        prober.run(tree, watch=watch)
    if search.unfit.obstacle or watch.objection_to_the_whole:
        return search.unfit._replace(obstacle=search.unfit.obstacle or watch.objection_to_the_whole)
    return TreeFit(None, tuple({mixer.module: mixer for mixer in search.found}.values()))
