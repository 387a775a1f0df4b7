"""A trainer's steps on the tree.

Tunix compiles its step for one shape, and a tree needs as many passes as its tokens fill. So the passes run first, and
leave the batch's scores and gradient. Tunix's own step then takes those in place of calling the model: it computes the
logs, accumulates and applies the gradient, as it always does.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from tunix.rl.agentic.agentic_grpo_learner import GRPOLearner as AgenticLearner
from tunix.rl.grpo.grpo_learner import GRPOLearner
from tunix.sft import peft_trainer

from grpo_jax.arrays import to_numpy
from grpo_jax.integrations.tunix.computed import Computed, Objective, trained_type
from grpo_jax.integrations.tunix.forward import ModelTokens, ScoringOptions
from grpo_jax.integrations.tunix.loss import unknown_inputs
from grpo_jax.integrations.tunix.protocols import Config, Example
from grpo_jax.integrations.tunix.tree import OnTree, Parts, Scorer
from grpo_jax.models import TextRows
from grpo_jax.semantics.records import present

_OWN_STEPS = ("_train_step", "_eval_step", "create_train_step_fn", "create_eval_step_fn")
_SHARES = ("computed_tokens/forward", "computed_tokens/backward")


def _tokens_of(example: Any) -> ModelTokens:
    attended = getattr(example, "completion_attention_mask", None)
    return ModelTokens(
        example.prompt_ids,
        example.completion_ids,
        segment_ids=example.segment_ids,
        segment_positions=example.segment_positions,
        routed_experts=example.routed_experts,
        token_mask=None if attended is None else jnp.concatenate([example.prompt_mask, attended], 1),
    )


def _silent_rows(example: Example, config: Config, rows: TextRows) -> np.ndarray | None:
    """Each term of Tunix's objective but the KL has the advantage as a factor."""
    if config.beta:
        return None
    shape = example.completion_mask.shape
    pulls = np.broadcast_to(to_numpy(example.advantages).reshape(shape[0], -1), shape)
    return ~rows.any_scored(pulls.ravel()[rows.slots] != 0)


class _Step:
    """One of the trainer's steps, after our passes."""

    def __init__(self, own: Callable[..., tuple[Any, ...]], compute: Callable[[Example], Any]) -> None:
        self._own, self._compute = own, compute

    def __getattr__(self, name: str) -> object:
        return getattr(self._own, name)

    def __call__(self, example: Example, **keywords: object) -> tuple[Any, ...]:
        given, shares = self._compute(example)
        loss, output, *rest = self._own(given, **keywords)
        metrics = {**output.aux_metrics, **dict(zip(_SHARES, shares, strict=True))}
        return loss, dataclasses.replace(output, aux_metrics=metrics), *rest


class Update:
    """Takes the place of a trainer's `jit_train_and_eval_step`, once a learner has set that trainer up."""

    def __init__(self, learner: GRPOLearner | AgenticLearner) -> None:
        self.engine, self.config, self.trainer = learner.rl_engine, learner.algo_config, learner.rl_engine.actor_trainer
        self._learners_own, self._tree = self._functions(), OnTree(self.trainer.config.data_sharding_axis[:1])
        self._fixed: tuple[Objective, Parts] | None = None

    def _functions(self) -> tuple[object, ...]:
        return self.trainer.loss_fn, self.trainer.eval_loss_fn, self.trainer.gen_model_input_fn

    def tree(self, example: Example | None = None) -> OnTree | None:
        """None if the steps are not known to be sums of Tunix's objective."""
        methods = {name: getattr(getattr(self.trainer, name), "__func__", None) for name in _OWN_STEPS}
        if self._functions() != self._learners_own:
            reason = "its loss or input function has been replaced"
        elif changed := [name for name, x in methods.items() if x is not getattr(peft_trainer.PeftTrainer, name)]:
            reason = f"its {changed[0]} has been replaced"
        elif unknown := unknown_inputs(example, self.config, {}):
            reason = f"it does not know {', '.join(unknown)}"
        else:
            return self._tree
        self._tree.say_once("this trainer", reason)
        return None

    def _compute(self, training: bool, example: Example) -> tuple[Example | Computed, tuple[float, float]]:
        """What Tunix's step is to be given, and the shares of tokens."""
        (objective, parts), scored = present(self._fixed), None
        if (tree := self.tree(example)) is not None:
            chunk_size = self.engine.cluster_config.training_config.compute_logps_chunk_size
            sampling = objective.pad_id, objective.eos_id, objective.config.temperature
            options = ScoringOptions(*sampling, not training, True, chunk_size)
            scorer = Scorer(options, example.completion_mask.shape, objective if training else None)
            silent = functools.partial(_silent_rows, example, objective.config) if training else lambda rows: None
            scored = tree.score(parts, _tokens_of(example), example.completion_mask, scorer, example, silent)
        if scored is None:
            return example, (1.0, float(training))
        return Computed(example, scored.scores, scored.gradients, objective), scored.shares

    def _fix(self) -> None:
        """The parts hold the model's own variables, and so follow its updates. Equal settings keep their programs."""
        model, rollout = self.trainer.model, self.engine.rollout
        objective = Objective(copy.copy(self.config), rollout.pad_id(), rollout.eos_id())
        if self._fixed is not None and vars(self._fixed[0].config) == vars(self.config):
            objective = self._fixed[0]
        trained, frozen = nnx.variables(model, trained_type(model), ...)
        self._fixed = objective, (nnx.graphdef(model), frozen, trained)

    def __call__(self, skip_jit: bool = False, cache_nnx_graph: bool = False) -> tuple[Callable[..., object], ...]:
        """Ours keep the settings and the model's graph for as long as Tunix's compiled steps keep them."""
        trainer = self.trainer
        if self._fixed is None or trainer._jitted_train_step_fn is None or not cache_nnx_graph:
            self._fix()
        steps = type(trainer).jit_train_and_eval_step(trainer, skip_jit, cache_nnx_graph)
        if self._functions() != self._learners_own:  # as by a later learner, whose loss may return anything
            return steps
        return _Step(steps[0], functools.partial(self._compute, True)), _Step(
            steps[1], functools.partial(self._compute, False)
        )
