"""Teach a language model to count with GRPO, in PyTorch.

python examples/train_torch.py                                  # a small transformer, no download
python examples/train_torch.py --model distilbert/distilgpt2    # needs the `examples` extra
python examples/train_torch.py --top-p 0.95                     # truncated sampling, and the linear head
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import counting
import numpy as np
import torch
from counting import BETA, LOGITS_OFFSET, PROMPT_LENGTH, SAMPLES_PER_PROMPT, Progress, Settings, Task
from model_torch import Model, Pretrained, SmallTransformer, sample, sample_top_p
from torch import Tensor, nn

from grpo_torch import GRPOLossResult, grpo_loss, linear_grpo_loss, linear_token_logps, token_logps, token_tree


def vocabulary_loss(
    policy: Model, reference: Model, tokens: Tensor, rewards: Tensor, mask: Tensor
) -> Callable[[], GRPOLossResult]:
    """Scores a fresh batch, and returns its loss for each update to call."""
    actions, tree = tokens[:, PROMPT_LENGTH:], token_tree(tokens)  # so that each prompt is computed once
    with torch.no_grad():
        old_logps = token_logps(policy(tokens, tree), actions, mask, logits_offset=LOGITS_OFFSET)
        ref_logits = reference(tokens, tree)
    return lambda: grpo_loss(
        policy(tokens, tree),
        ref_logits,
        actions,
        old_logps,
        rewards,
        mask,
        samples_per_prompt=SAMPLES_PER_PROMPT,
        logits_offset=LOGITS_OFFSET,
        beta=BETA,
    )


def support_loss(
    policy: Model, reference: Model, tokens: Tensor, rewards: Tensor, mask: Tensor, allowed: Tensor
) -> Callable[[], GRPOLossResult]:
    """The same, with each softmax over a token's support: the ids that the sampler was `allowed` to draw.

    A support is a handful of ids, so the loss starts from hidden states and multiplies out only their logits.
    """
    # The sizes differ widely, so the ids are listed end to end and not padded.
    ids, offsets = allowed.nonzero()[:, -1], nn.functional.pad(allowed.sum(-1).flatten().cumsum(0), (1, 0))
    tree = token_tree(tokens)

    def arguments(model: Model) -> dict[str, Any]:
        return {
            "hidden": model.hidden(tokens, tree),
            "weight": model.head.weight,
            "bias": model.head.bias,
            "action_ids": tokens[:, PROMPT_LENGTH:],
            "support_ids": ids,
            "support_offsets": offsets,
            "logits_offset": LOGITS_OFFSET,
        }

    with torch.no_grad():
        old_logps, ref_logps = (linear_token_logps(**arguments(model), mask=mask) for model in (policy, reference))
    return lambda: linear_grpo_loss(
        **arguments(policy),
        old_logps=old_logps,
        ref_logps=ref_logps,
        rewards=rewards,
        completion_mask=mask,
        samples_per_prompt=SAMPLES_PER_PROMPT,
        beta=BETA,
    )


def train(policy: Model, task: Task, settings: Settings) -> list[float]:
    """Update `policy` in place, and return each step's mean reward."""
    device = next(policy.parameters()).device
    on_device = partial(torch.as_tensor, device=device)
    reference = copy.deepcopy(policy).requires_grad_(False)
    optimizer = torch.optim.Adam(policy.parameters(), lr=settings.learning_rate)
    rng = np.random.default_rng(settings.seed)
    progress = Progress(settings.steps, str(device))

    for _ in range(settings.steps):
        prompts, answers = task.draw(rng, settings.prompts)
        if settings.top_p is None:
            tokens, make_loss = sample(policy, on_device(prompts)), vocabulary_loss
        else:
            tokens, allowed = sample_top_p(policy, on_device(prompts), settings.top_p)
            make_loss = partial(support_loss, allowed=allowed)
        host_tokens = tokens.cpu().numpy()
        rewards, mask = task.score(host_tokens, answers)
        loss = make_loss(policy, reference, tokens, on_device(rewards), on_device(mask))

        for _ in range(counting.UPDATES_PER_BATCH):
            result = loss()
            optimizer.zero_grad()
            result.loss.backward()
            nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
            optimizer.step()

        shown = task.show(host_tokens[0], mask[0])
        progress.record(float(rewards.mean()), result.kl.item(), result.provenance, shown)
    return progress.rewards


def main(argv: list[str] | None = None) -> list[float]:
    settings = counting.read_settings(counting.make_parser(__doc__, pretrained=True).parse_args(argv))
    torch.manual_seed(settings.seed)
    policy: Model
    if settings.model:
        counting.require("tokenizers", "transformers")
        task, policy = Task.for_pretrained(settings.model), Pretrained(settings.model)
        if settings.top_p is not None and not policy.has_plain_head():
            raise SystemExit(f"--top-p needs a model whose logits are a linear layer's, unlike {settings.model}.")
    else:
        task, policy = Task(), SmallTransformer(len(counting.WORDS))
    return train(policy.to("cuda" if torch.cuda.is_available() else "cpu"), task, settings)


if __name__ == "__main__":
    main()
