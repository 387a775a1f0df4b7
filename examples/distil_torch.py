"""Distil a larger chat model into a smaller one, on the smaller one's own samples.

python examples/distil_torch.py                       # needs the `transformers` extra, and downloads 1 GB
python examples/distil_torch.py --kl exact_forward    # cover all that the teacher might say, not only its modes
"""

import argparse
import random

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from grpo_torch import GRPOLossResult
from grpo_torch.integrations.transformers import model_grpo_loss

QUESTIONS = ("Explain {} in one sentence.", "Tell me a fact about {}.", "Why should I learn about {}?")
TOPICS = ("gravity", "bees", "jazz", "volcanoes", "chess", "inflation", "vaccines", "tides", "Rome", "bread", "sleep")
HELD_OUT_TOPICS = ("rainbows", "whales", "democracy", "coffee")


def questions_about(topics: tuple[str, ...]) -> list[str]:
    return [question.format(topic) for topic in topics for question in QUESTIONS]


def sample(student: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, questions: list[str]) -> dict[str, Tensor]:
    """The student's answers, as the token arguments of `model_grpo_loss`."""
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    ).to(student.device)
    input_ids = student.generate(input_ids=prompts.input_ids, attention_mask=prompts.attention_mask)
    is_end = input_ids[:, prompts.input_ids.shape[1] :] == tokenizer.eos_token_id
    is_text = is_end.cumsum(1) - is_end.long() == 0  # up to and including the first end token
    attention_mask = torch.cat([prompts.attention_mask, is_text], dim=1)
    return {"input_ids": input_ids, "attention_mask": attention_mask, "completion_mask": is_text}


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="with the same tokenizer")
    parser.add_argument("--kl", choices=("exact", "exact_forward"), default="exact")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--prompts", type=int, default=8, help="in each step")
    parser.add_argument("--new-tokens", type=int, default=24, help="at most, in each answer")
    parser.add_argument("--learning-rate", type=float, default=3e-5)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> tuple[float, float]:
    """Returns the KL on answers to held-out questions, before and after training."""
    args, device = parse(argv), "cuda" if torch.cuda.is_available() else "cpu"
    random.seed(args.seed)
    torch.manual_seed(args.seed)
    tokenizer = AutoTokenizer.from_pretrained(args.student, padding_side="left")
    student = AutoModelForCausalLM.from_pretrained(args.student, dtype=torch.float32).to(device)
    teacher = AutoModelForCausalLM.from_pretrained(args.teacher, dtype=torch.float32).to(device)
    optimizer = torch.optim.AdamW(student.parameters(), lr=args.learning_rate)
    # A fresh config, because a checkpoint's own top_p or repetition penalty would take the samples off the policy.
    ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    student.generation_config = GenerationConfig(do_sample=True, top_k=0, max_new_tokens=args.new_tokens, **ends)

    def divergence(tokens: dict[str, Tensor]) -> GRPOLossResult[Tensor]:
        """With no rewards, the loss is the KL alone. The two heads may be padded to different sizes."""
        return model_grpo_loss(
            student, **tokens, ref_model=teacher, beta=1.0, kl_estimator=args.kl, vocab_size=len(tokenizer)
        )

    held_out = sample(student, tokenizer, questions_about(HELD_OUT_TOPICS))
    with torch.no_grad():
        before = divergence(held_out).kl.item()

    for step in range(1, args.steps + 1):
        tokens = sample(student, tokenizer, random.choices(questions_about(TOPICS), k=args.prompts))
        result = divergence(tokens)
        result.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        computed = f"{result.provenance['model_tokens']} of {tokens['input_ids'].numel()} positions computed"
        print(f"step {step:3}  KL {result.kl.item():.3f}  {computed}", flush=True)

    with torch.no_grad():
        after = divergence(held_out).kl.item()
    print(f"KL for each token of the held-out answers: {before:.3f} before, {after:.3f} after")
    return before, after


if __name__ == "__main__":
    main()
