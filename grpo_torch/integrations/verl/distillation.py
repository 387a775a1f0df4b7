"""verl's forward KL over a teacher's top k ids, and its metrics, from the student's log-probabilities at those ids."""

from typing import NamedTuple

import torch
from torch import Tensor

from grpo_torch.integrations.verl.labels import Labels


class Teacher(NamedTuple):
    ids: Tensor  # `[B, T, K]`, laid out as this rank's logits are
    logps: Tensor  # likewise
    floor: float | None  # `log_prob_min_clamp`, which holds for the student too
    floors_masses: bool  # Megatron sums the probabilities after the floor, and FSDP before it


def _is_among(ids: Tensor, others: Tensor) -> Tensor:
    """For each token, by bisection, as comparing all pairs would take K² bytes."""
    ordered = others.sort().values
    places = torch.searchsorted(ordered, ids.contiguous()).clamp_max(ordered.shape[-1] - 1)
    return ordered.gather(-1, places) == ids


def check_teacher_ids(ids: Tensor, vocab_size: int) -> None:
    if Labels.within(vocab_size, ids).outside.any():
        raise ValueError(
            f"teacher_ids must be in the student's vocabulary [0, {vocab_size}), got ids from {int(ids.min())} to "
            f"{int(ids.max())}. Check that both models use one tokenizer."
        )


def distil(vocab_size: int, likeliest: Tensor, teacher: Teacher, student_logps: Tensor) -> dict[str, Tensor]:
    """`likeliest` are the student's own top k. An id that it does not have counts only towards the teacher's mass."""
    known = Labels.within(vocab_size, teacher.ids)
    given = student_logps, teacher.logps.float()
    floored = given if teacher.floor is None else [x.clamp_min(teacher.floor) for x in given]
    student, target = floored
    terms = known.zero_outside(target.exp() * (target - student))
    student_p, teacher_p = (x.exp() for x in (floored if teacher.floors_masses else given))
    shared = _is_among(teacher.ids, likeliest)
    count = shared.sum(-1)
    return {
        "distillation_losses": terms.sum(-1),
        "student_mass": known.zero_outside(student_p).sum(-1),
        "teacher_mass": teacher_p.sum(-1),
        "overlap_count": count,
        "overlap_token_advantage": torch.where(shared, -terms, 0.0).sum(-1) / count.clamp_min(1),
    }
