"""Puts the learners that have our policy loss on the tree, and makes them score their batches as that loss does.

The wrapped scoring methods are those that learners override. No public one runs on the thread that scores a batch.
"""

import functools
from collections.abc import Callable

from tunix.rl.agentic.agentic_grpo_learner import GRPOLearner as AgenticLearner
from tunix.rl.grpo.grpo_learner import GRPOLearner
from tunix.rl.rl_cluster import Mode

from grpo_jax.integrations.tunix.loss import POLICY_LOSS
from grpo_jax.integrations.tunix.scoring import our_scoring
from grpo_jax.integrations.tunix.update import Update
from grpo_jax.integrations.versions import is_newer

_STEPS = "jit_train_and_eval_step"
_SCORING_METHODS = {
    GRPOLearner: ["_generate_and_compute_advantage"],
    AgenticLearner: ["_process_results", "_compute_packed_logps"],
}


def _wrapped(method: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(method)
    def wrapped(self: GRPOLearner | AgenticLearner, *arguments: object, **keywords: object) -> object:
        if self.algo_config.policy_loss_fn != POLICY_LOSS:
            return method(self, *arguments, **keywords)
        if isinstance(self, GRPOLearner) and not is_newer("tunix"):  # once the batch is packed, it no longer shows this
            self.algo_config.max_response_length = self.rl_engine.get_rollout_config(Mode.TRAIN).max_tokens_to_generate
        update = vars(self.rl_engine.actor_trainer).get(_STEPS)
        with our_scoring(tree=update.tree() if isinstance(update, Update) else None):
            return method(self, *arguments, **keywords)

    return wrapped


def _with_update(initialise: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialise)
    def wrapped(self: GRPOLearner | AgenticLearner, *arguments: object, **keywords: object) -> None:
        initialise(self, *arguments, **keywords)
        if self.algo_config.policy_loss_fn == POLICY_LOSS:
            setattr(self.rl_engine.actor_trainer, _STEPS, Update(self))

    return wrapped


def install() -> None:
    for learner, names in _SCORING_METHODS.items():
        if not is_newer("tunix"):
            learner.__init__ = _with_update(learner.__init__)  # type: ignore[misc]
        for name in vars(learner).keys() & names:  # a newer release may lack one
            setattr(learner, name, _wrapped(getattr(learner, name)))
