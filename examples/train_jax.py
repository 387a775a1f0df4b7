"""Teach a language model to count with GRPO, in JAX.

python examples/train_jax.py                                  # a small transformer, no download
python examples/train_jax.py --model distilbert/distilgpt2    # needs the `examples` extra
python examples/train_jax.py --top-p 0.95                     # samples and trains on at most 64 ids
"""

import adam_jax
import counting
import jax
import numpy as np
from counting import BETA, SAMPLES_PER_PROMPT, Progress, Settings, Task
from model_jax import Transformer, pretrained, sample, sample_top_p, small_transformer

from grpo_jax import model_grpo_loss_and_grad, model_token_logps


def train(reference: Transformer, task: Task, settings: Settings) -> list[float]:
    """Train a policy that starts as `reference`, and return each step's mean reward."""
    policy, state = reference, adam_jax.init(reference)
    rng = np.random.default_rng(settings.seed)
    progress = Progress(settings.steps, jax.default_backend())
    generate, generate_top_p, update = map(jax.jit, (sample, sample_top_p, adam_jax.update))

    for key in jax.random.split(jax.random.key(settings.seed), settings.steps):
        prompts, answers = task.draw(rng, settings.prompts)
        if settings.top_p is None:
            tokens, support_ids = np.asarray(generate(policy, prompts, key)), None
        else:  # the softmax then covers only the ids that the sampler could draw
            tokens, support_ids = jax.device_get(generate_top_p(policy, prompts, key, settings.top_p))
        rewards, mask = task.score(tokens, answers)
        batch = {"input_ids": tokens, "completion_mask": mask, "support_ids": support_ids}
        old_logps, ref_logps = (model_token_logps(Transformer.forward, x, **batch) for x in (policy, reference))
        for _ in range(counting.UPDATES_PER_BATCH):
            result, grads = model_grpo_loss_and_grad(
                Transformer.forward,
                policy,
                **batch,
                old_logps=old_logps,
                ref_logps=ref_logps,
                rewards=rewards,
                samples_per_prompt=SAMPLES_PER_PROMPT,
                beta=BETA,
            )
            policy, state = update(policy, grads, state, settings.learning_rate)
        shown = task.show(tokens[0], mask[0])
        progress.record(float(rewards.mean()), float(result.kl), result.provenance, shown)
    return progress.rewards


def main(argv: list[str] | None = None) -> list[float]:
    settings = counting.read_settings(counting.make_parser(__doc__, pretrained=True).parse_args(argv))
    if settings.model:
        counting.require("huggingface_hub", "safetensors", "tokenizers")
        return train(pretrained(settings.model), Task.for_pretrained(settings.model), settings)
    return train(small_transformer(len(counting.WORDS), settings.seed), Task(), settings)


if __name__ == "__main__":
    main()
