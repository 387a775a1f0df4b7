"""Tells `scoring` which policy loss a learner scores its batches for, and with which of the rollout's settings.

The wrapped methods are those that learners override to score a batch. No public one runs on the thread that does so.
"""

import functools
from collections.abc import Mapping

from tunix.rl.agentic.agentic_grpo_learner import GRPOLearner as AgenticLearner
from tunix.rl.grpo.grpo_learner import GRPOLearner
from tunix.rl.rl_cluster import Mode

from grpo_jax.integrations.tunix.loss import POLICY_LOSS
from grpo_jax.integrations.tunix.protocols import Example
from grpo_jax.integrations.tunix.release import RELEASE
from grpo_jax.integrations.tunix.scoring import scoring_for


def _wrap_grpo_learner() -> None:
    make_batch = GRPOLearner._generate_and_compute_advantage

    @functools.wraps(make_batch)
    def wrapped(self: GRPOLearner, training_input: Mapping[str, object], mode: Mode = Mode.TRAIN) -> Example:
        config, cluster = self.algo_config, self.rl_cluster if RELEASE == "0.1.7" else self.rl_engine
        ours = config.policy_loss_fn == POLICY_LOSS
        if ours:  # once the batch is packed, it no longer shows this
            config.max_response_length = cluster.get_rollout_config(Mode.TRAIN).max_tokens_to_generate
        # Tunix 0.1.7 names no temperature for the old log-probabilities, and so would score them at 1.
        with scoring_for(ours=ours, temperature=config.temperature if ours else None):
            return make_batch(self, training_input, mode)

    GRPOLearner._generate_and_compute_advantage = wrapped


def _wrap_agentic_learner() -> None:
    """It scores rows that are already packed, where our attention mask must not reach another policy loss."""
    score_packed = AgenticLearner._compute_packed_logps

    @functools.wraps(score_packed)
    def wrapped(self: AgenticLearner, example: Example) -> Example:
        with scoring_for(ours=self.algo_config.policy_loss_fn == POLICY_LOSS):
            return score_packed(self, example)

    AgenticLearner._compute_packed_logps = wrapped


def install() -> None:
    if RELEASE != "newer":
        _wrap_grpo_learner()
    if RELEASE == "0.1.8":
        _wrap_agentic_learner()
