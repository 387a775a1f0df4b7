"""The parts of Tunix's objects that the adapter reads. Each of Tunix's learners has classes of its own for them."""

from typing import Protocol

from jax import Array


class Example(Protocol):
    """A batch. With `segment_ids` its rows are packed: `prompt_ids` is empty, and `completion_ids` holds everything."""

    prompt_ids: Array
    completion_ids: Array
    completion_mask: Array
    advantages: Array
    ref_per_token_logps: Array | None
    old_per_token_logps: Array | None
    segment_ids: Array | None
    segment_positions: Array | None
    sampler_is_weights: Array | None


class Config(Protocol):
    """Only some configs also have `epsilon_high`, `epsilon_c` and `max_response_length`."""

    policy_loss_fn: str
    loss_algo: str
    loss_agg_mode: str
    epsilon: float
    beta: float | None
    kl_loss_mode: str
    kl_clamp_value: float | None
    temperature: float | None
