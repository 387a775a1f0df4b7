"""Makes the learners that have our policy loss score their batches as it does.

The wrapped methods are those that learners override to score a batch. No public one runs on the thread that does so.
"""

import functools
from collections.abc import Callable

from tunix.rl.agentic.agentic_grpo_learner import GRPOLearner as AgenticLearner
from tunix.rl.grpo.grpo_learner import GRPOLearner
from tunix.rl.rl_cluster import Mode

from grpo_jax.integrations.tunix.loss import POLICY_LOSS
from grpo_jax.integrations.tunix.release import RELEASE
from grpo_jax.integrations.tunix.scoring import our_scoring

_SCORING_METHODS = {
    GRPOLearner: ["_generate_and_compute_advantage"],
    AgenticLearner: ["_process_results", "_compute_packed_logps"],
}


def _wrapped(method: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(method)
    def wrapped(self: GRPOLearner | AgenticLearner, *arguments: object, **keywords: object) -> object:
        config, temperature = self.algo_config, None
        if config.policy_loss_fn != POLICY_LOSS:
            return method(self, *arguments, **keywords)
        if isinstance(self, GRPOLearner) and RELEASE != "newer":
            cluster = self.rl_cluster if RELEASE == "0.1.7" else self.rl_engine
            # Once the batch is packed, it no longer shows this.
            config.max_response_length = cluster.get_rollout_config(Mode.TRAIN).max_tokens_to_generate
            temperature = config.temperature  # Tunix 0.1.7 would score the old log-probabilities at 1
        with our_scoring(temperature=temperature):
            return method(self, *arguments, **keywords)

    return wrapped


def install() -> None:
    for learner, names in _SCORING_METHODS.items():
        for name in vars(learner).keys() & names:  # not every release has each
            setattr(learner, name, _wrapped(getattr(learner, name)))
