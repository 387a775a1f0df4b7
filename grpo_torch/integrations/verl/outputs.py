"""All that an engine wants to know about each token, with one gradient of the logits."""

import torch
from torch import Tensor

from grpo_torch.integrations.verl.distillation import Teacher, distil
from grpo_torch.integrations.verl.logits import Logits


def token_outputs(
    logits: Logits, labels: Tensor, *, with_entropy: bool, with_sum_pi_squared: bool, teacher: Teacher | None
) -> dict[str, Tensor]:
    """Under verl's names. Nothing else may read these logits in the backward pass, which can write over them."""
    if teacher is None and not with_sum_pi_squared:
        return logits.score(labels, with_entropy=with_entropy, overwrite=True)

    ids = [labels[..., None]]
    if teacher is not None:
        if not teacher.ids.shape == teacher.logps.shape == (*labels.shape, teacher.ids.shape[-1]):
            raise ValueError(
                f"teacher_ids and teacher_logprobs must hold K values for each of this rank's {list(labels.shape)} "
                f"tokens, got shapes {list(teacher.ids.shape)} and {list(teacher.logps.shape)}."
            )
        ids.append(teacher.ids)
    if with_sum_pi_squared:
        ids.append(logits.likeliest(1))
    # Σp² has a second call, whose backward pass needs the logits too. verl asks for it only without gradients.
    outputs = logits.score(torch.cat(ids, -1), with_entropy=with_entropy, overwrite=not with_sum_pi_squared)
    logps = outputs["log_probs"]
    outputs["log_probs"] = logps[..., 0].contiguous()
    if teacher is not None:
        count = teacher.ids.shape[-1]
        outputs |= distil(logits.vocab_size, logits.likeliest(count), teacher, logps[..., 1 : 1 + count])
    if with_sum_pi_squared:
        # At half the temperature, any id has the probability p² / Σp². The likeliest id's logarithms are at most
        # log V in size, so their difference keeps its digits.
        sharper = logits._replace(temperature=logits.temperature / 2).score(ids[-1][..., 0])
        outputs["sum_pi_squared"] = (2 * logps[..., -1] - sharper["log_probs"]).exp()
    return outputs
