"""What is known of a loss function without running it. Nothing is assumed of one that is not verl's own."""

import functools
from typing import Any, NamedTuple

from grpo_torch.integrations.verl.processor import is_unpatched

_PROPORTIONAL = ("vanilla", "dppo_tv", "dppo_kl", "gspo", "sapo", "gpg", "cispo")  # to the advantage
_SUMS_OVER_ROWS = (*_PROPORTIONAL, "dro")
_POLICY_LOSSES, _PPO_LOSS = "verl.trainer.ppo.core_algos", "verl.workers.utils.losses"
_DISTILLATION = "verl.trainer.distillation.losses"


class Traits(NamedTuple):
    reads_prompts: bool = True  # or may
    is_a_sum_over_rows: bool = False  # so any rows may be judged together, on any rank
    needs_an_advantage: bool = False  # for a row to have a gradient


def _is_among(mode: str, modes: tuple[str, ...]) -> bool:
    from verl.trainer.ppo.core_algos import get_policy_loss_fn

    return mode in modes and get_policy_loss_fn(mode).__globals__["__name__"] == _POLICY_LOSSES


def _of_ppo(config: Any) -> Traits:
    mode = config.policy_loss.get("loss_mode", "vanilla")
    by_width = config.loss_agg_mode == "seq-mean-token-sum-norm" and config.loss_scale_factor is None
    has_more_terms = bool((config.use_kl_loss and config.kl_loss_coef) or config.entropy_coeff)
    is_a_sum = _is_among(mode, _SUMS_OVER_ROWS) and not by_width and is_unpatched(_POLICY_LOSSES, "agg_loss")
    return Traits(False, is_a_sum, is_a_sum and mode in _PROPORTIONAL and not has_more_terms)


def _of_distillation(config: Any, distillation_config: Any) -> Traits:
    from verl.trainer.distillation.losses import get_distillation_loss_fn

    own = distillation_config.distillation_loss
    is_verls = getattr(get_distillation_loss_fn(own.loss_mode), "__module__", None) == _DISTILLATION
    if not is_verls or not is_unpatched(_DISTILLATION, "distillation_loss"):
        return Traits()
    is_a_sum = not own.use_policy_gradient or _is_among(own.policy_loss_mode, _SUMS_OVER_ROWS)
    return Traits(False, is_a_sum and _of_ppo(config).is_a_sum_over_rows)


def traits_of(loss_function: object) -> Traits:
    """None is no loss, as for the old and reference log-probabilities, of which verl keeps the responses'."""
    if loss_function is None:
        return Traits(reads_prompts=False)
    if not isinstance(loss_function, functools.partial) or loss_function.args:
        return Traits()
    home, keywords = getattr(loss_function.func, "__globals__", {}).get("__name__"), loss_function.keywords
    known = home, getattr(loss_function.func, "__name__", None), *sorted(keywords)
    if known == (_PPO_LOSS, "ppo_loss", "config"):
        return _of_ppo(**keywords)
    is_distillation = known == (_DISTILLATION, "distillation_ppo_loss", "config", "distillation_config")
    return _of_distillation(**keywords) if is_distillation else Traits()
