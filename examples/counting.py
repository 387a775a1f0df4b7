"""What the examples share: the task and its reward, the command line, and the progress report.

A count repeats over and over. The policy reads a stretch of it, such as "7. 4 5 6 7. 4", and should finish
the count that has just begun: " 5 6 7.". A program can check that answer, so no reward model is needed,
and answers differ in length, so the completion mask matters.
"""

import argparse
import contextlib
import importlib.util
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

LARGEST_NUMBER = 19
WORDS = (*(f" {n}" for n in range(LARGEST_NUMBER + 1)), ".")
PROMPT_LENGTH = 7
COMPLETION_LENGTH = 5
SAMPLES_PER_PROMPT = 8
# The first update of a batch is on-policy. In the second the ratio has moved, and clipping comes into play.
UPDATES_PER_BATCH = 2
BETA = 0.02
# The logits at the prompt's last position score the first completion token. Given this offset, the loss
# reads the model's output where it lies, with no slice to copy and no gradient to pad.
LOGITS_OFFSET = PROMPT_LENGTH - 1
# A sharded head is cut into equal tiles, and each shard holds a whole number of them.
VOCAB_TILES = 16
PADDED_VOCAB_SIZE = -(-len(WORDS) // VOCAB_TILES) * VOCAB_TILES


class Task:
    """Counting problems in the token ids of one tokenizer; by default, indices into `WORDS`."""

    def __init__(
        self,
        encode: Callable[[str], int] = WORDS.index,
        decode: Callable[[list[int]], str] = lambda ids: "".join(WORDS[i] for i in ids),
    ) -> None:
        self.ids = {word: encode(word) for word in WORDS}
        self.decode = decode

    @classmethod
    def for_pretrained(cls, name: str) -> "Task":
        """The task under the tokenizer of a model on the Hugging Face Hub."""
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_pretrained(name)

        def encode(word: str) -> int:
            ids = tokenizer.encode(word, add_special_tokens=False).ids
            if len(ids) != 1:
                raise SystemExit(f"The task needs {word!r} to be one token, but {name} makes it {len(ids)}.")
            return ids[0]

        return cls(encode, tokenizer.decode)

    def draw(self, rng: np.random.Generator, num_prompts: int) -> tuple[np.ndarray, np.ndarray]:
        """Prompts [B, PROMPT_LENGTH] and answers [B, COMPLETION_LENGTH], the latter padded with -1.

        Each problem fills `SAMPLES_PER_PROMPT` consecutive rows, which is how the loss finds its group.
        """
        prompts, answers = [], []
        for _ in range(num_prompts):
            length = rng.integers(2, COMPLETION_LENGTH + 1)
            first = rng.integers(0, LARGEST_NUMBER + 2 - length)
            count = [self.ids[f" {n}"] for n in range(first, first + length)] + [self.ids["."]]
            prompts.append((count * PROMPT_LENGTH + count[:1])[-PROMPT_LENGTH:])
            answers.append(count[1:] + [-1] * (COMPLETION_LENGTH - length))
        return np.repeat(prompts, SAMPLES_PER_PROMPT, axis=0), np.repeat(answers, SAMPLES_PER_PROMPT, axis=0)

    def score(self, tokens: np.ndarray, answers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rewards [B] and the completion mask [B, COMPLETION_LENGTH] of prompts with their completions.

        The reward is the share of the answer that is given before the first mistake. A completion ends
        with its first full stop.
        """
        completions = tokens[:, PROMPT_LENGTH:]
        right = np.cumprod(completions == answers, axis=1).sum(axis=1)
        rewards = right / (answers >= 0).sum(axis=1)
        stops = completions == self.ids["."]
        return rewards.astype(np.float32), np.cumsum(stops, axis=1) - stops == 0

    def show(self, tokens: np.ndarray, mask: np.ndarray) -> str:
        """One sequence as text, with its completion in brackets."""
        completion = self.decode(tokens[PROMPT_LENGTH:][mask].tolist())
        return f"{self.decode(tokens[:PROMPT_LENGTH].tolist()).strip()} [{repr(completion)[1:-1].strip()}]"


@dataclass(frozen=True)
class Settings:
    steps: int
    prompts: int
    learning_rate: float
    seed: int = 0
    model: str | None = None
    top_p: float | None = None


SMALL = Settings(steps=400, prompts=16, learning_rate=1e-3)
PRETRAINED = Settings(steps=20, prompts=4, learning_rate=1e-5)


def positive(text: str) -> int:
    """An argparse type for counts."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def probability(text: str) -> float:
    """An argparse type for --top-p."""
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number above 0 and at most 1, got {text}")


def make_parser(description: str | None, *, pretrained: bool = False) -> argparse.ArgumentParser:
    """The shared options. `pretrained` adds those of the one-device examples: --model and --top-p."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    if pretrained:
        parser.add_argument("--model", help="a model on the Hugging Face Hub, such as distilbert/distilgpt2")
        parser.add_argument(
            "--top-p",
            type=probability,
            help="sample from the likeliest ids that make up this much probability,\n"
            "and train on those ids alone (default: the whole vocabulary)",
        )
    for name, kind, meaning in (
        ("steps", positive, "batches to sample and train on"),
        ("prompts", positive, f"prompts in a batch, each sampled {SAMPLES_PER_PROMPT} times"),
        ("learning_rate", float, "Adam's step size"),
    ):
        default = f"{getattr(SMALL, name)}" + (f"; {getattr(PRETRAINED, name)} with --model" * pretrained)
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, help=f"{meaning} (default: {default})")
    parser.add_argument("--seed", type=int, help="seeds weights, prompts and samples (default: 0)")
    return parser


def read_settings(args: argparse.Namespace) -> Settings:
    """The options given, over the defaults for the chosen model."""
    defaults = vars(PRETRAINED if getattr(args, "model", None) else SMALL)
    given = {name: value for name, value in vars(args).items() if name in defaults and value is not None}
    return Settings(**defaults | given)


def require(*modules: str) -> None:
    """Exit with the remedy if a package that --model needs is missing."""
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise SystemExit(
            f"--model needs {', '.join(missing)}. From the repository root, run: pip install '.[examples]'"
        )


class Progress:
    """Prints about twenty lines over a run, and keeps each step's mean reward."""

    def __init__(self, steps: int, device: str, *, quiet: bool = False) -> None:
        self.steps, self.device, self.quiet = steps, device, quiet
        self.rewards: list[float] = []
        self.start = time.perf_counter()

    def record(self, reward: float, kl: float, provenance: Mapping[str, object], sample: str) -> None:
        self.rewards.append(reward)
        if self.quiet:
            return
        step, seconds = len(self.rewards), time.perf_counter() - self.start
        if step == 1:
            print(f"device: {self.device}, loss backend: {provenance['backend']}")
            print(" step  reward      kl  seconds  sample")
        if step in (1, self.steps) or step % max(self.steps // 20, 1) == 0:
            print(f"{step:5}  {reward:6.3f}  {kl:6.3f}  {seconds:7.1f}  {sample}", flush=True)
        if step == self.steps:
            window = max(step // 10, 1)  # One batch is a noisy measure.
            first, last = np.mean(self.rewards[:window]), np.mean(self.rewards[-window:])
            print(f"mean reward: {first:.3f} -> {last:.3f} (first and last {window} of {step} steps)")
