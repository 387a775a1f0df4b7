"""verl's forward KL over a teacher's top k ids, and its metrics, from the student's log-probabilities at those ids."""

from typing import NamedTuple

import torch
from torch import Tensor

from grpo_torch.integrations.verl.labels import Labels
from grpo_torch.integrations.verl.logits import Logits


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


def distil(logits: Logits, teacher: Teacher, student_logps: Tensor) -> dict[str, Tensor]:
    """An id that the student does not have counts only towards the teacher's mass."""
    known = Labels.within(logits.vocab_size, teacher.ids)
    given = student_logps, teacher.logps.float()
    floored = given if teacher.floor is None else [x.clamp_min(teacher.floor) for x in given]
    student, target = floored
    terms = known.zero_outside(target.exp() * (target - student))
    student_p, teacher_p = (x.exp() for x in (floored if teacher.floors_masses else given))
    shared = _is_among(teacher.ids, logits.likeliest(teacher.ids.shape[-1]))
    count = shared.sum(-1)
    return {
        "distillation_losses": terms.sum(-1),
        "student_mass": known.zero_outside(student_p).sum(-1),
        "teacher_mass": teacher_p.sum(-1),
        "overlap_count": count,
        "overlap_token_advantage": torch.where(shared, -terms, 0.0).sum(-1) / count.clamp_min(1),
    }
