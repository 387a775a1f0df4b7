"""Teach a language model to count with GRPO, in PyTorch.

python examples/train_torch.py                                  # a small transformer, no download
python examples/train_torch.py --model distilbert/distilgpt2    # needs the `examples` extra
"""

import copy

import counting
import numpy as np
import torch
from counting import BETA, LOGITS_OFFSET, PROMPT_LENGTH, SAMPLES_PER_PROMPT, Progress, Settings, Task
from model_torch import Pretrained, SmallTransformer, sample
from torch import nn

from grpo_torch import grpo_loss, token_logps


def train(policy: nn.Module, task: Task, settings: Settings) -> list[float]:
    """Update `policy` in place, and return each step's mean reward."""
    device = next(policy.parameters()).device
    reference = copy.deepcopy(policy).requires_grad_(False)
    optimizer = torch.optim.Adam(policy.parameters(), lr=settings.learning_rate)
    rng = np.random.default_rng(settings.seed)
    progress = Progress(settings.steps, str(device))

    for _ in range(settings.steps):
        prompts, answers = task.draw(rng, settings.prompts)
        tokens = sample(policy, torch.as_tensor(prompts, device=device))
        host_tokens = tokens.cpu().numpy()
        host_rewards, host_mask = task.score(host_tokens, answers)
        rewards, mask = (
            torch.as_tensor(host_rewards, device=device),
            torch.as_tensor(host_mask, device=device),
        )
        actions = tokens[:, PROMPT_LENGTH:]
        with torch.no_grad():
            old_logps = token_logps(policy(tokens), actions, mask, logits_offset=LOGITS_OFFSET)
            ref_logits = reference(tokens)

        for _ in range(counting.UPDATES_PER_BATCH):
            result = grpo_loss(
                policy(tokens),
                ref_logits,
                actions,
                old_logps,
                rewards,
                mask,
                samples_per_prompt=SAMPLES_PER_PROMPT,
                logits_offset=LOGITS_OFFSET,
                beta=BETA,
            )
            optimizer.zero_grad()
            result.loss.backward()
            nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
            optimizer.step()

        shown = task.show(host_tokens[0], host_mask[0])
        progress.record(float(host_rewards.mean()), result.kl.item(), result.provenance, shown)
    return progress.rewards


def main(argv: list[str] | None = None) -> list[float]:
    settings = counting.read_settings(counting.make_parser(__doc__, pretrained=True).parse_args(argv))
    torch.manual_seed(settings.seed)
    policy: nn.Module
    if settings.model:
        counting.require("tokenizers", "transformers")
        task, policy = Task.for_pretrained(settings.model), Pretrained(settings.model)
    else:
        task, policy = Task(), SmallTransformer(len(counting.WORDS))
    return train(policy.to("cuda" if torch.cuda.is_available() else "cpu"), task, settings)


if __name__ == "__main__":
    main()
