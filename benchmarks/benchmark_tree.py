"""How `model_grpo_loss` grows with its batch, and how far a row's bits depend on that batch.

    python benchmarks/benchmark_tree.py [--family qwen3.5]

The model has Qwen2.5-1.5B's shape unless another is named, random bfloat16 weights and gradient checkpointing. Each
time is one forward and backward pass on a batch with new lengths. Without a GPU it runs a toy shape.
"""

import argparse
import time
from typing import get_args

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from grpo_torch.integrations.transformers import model_grpo_loss, model_token_logps
from workloads.models import IMAGE_TOKENS, Family, random_model
from workloads.rollouts import DEVICE, GPU, LONG_PROMPT, REASONING, SHRINK, TEXT_IDS, Workload, draw

BASE = Workload((900, 1100), 250, 1024)
SIZES = {
    "32 rows in groups of 8": BASE,
    "ten times the rows": BASE._replace(rows=320),
    "ten times the prompt": BASE._replace(prompts=(9000, 11000)),
    "128 rows in groups of 64": BASE._replace(rows=128, group=64),
}


def make_batch(workload: Workload, seed: int) -> dict[str, Tensor]:
    prompts, completions = draw(workload, np.random.default_rng(seed))
    left = pad_sequence([torch.tensor(x) for x in prompts], True, padding_side="left")
    right = pad_sequence([torch.tensor(x) for x in completions], True)
    ids = torch.cat([left.repeat_interleave(workload.group, 0), right], 1).to(DEVICE)
    return {"input_ids": ids, "attention_mask": ids > 0, "completion_mask": right.to(DEVICE) > 0}


def with_turns(count: int, seed: int) -> dict[str, Tensor]:
    """A row for each turn of an agent. Its context keeps each earlier answer and observation, but not the reasoning."""
    rng, rows, sampled = np.random.default_rng(seed), list[Tensor](), list[int]()

    def tokens(least: int, most: int) -> Tensor:
        return torch.from_numpy(rng.integers(1, TEXT_IDS, rng.integers(least, most) // SHRINK + 1))

    context = tokens(900, 1100)
    for _ in range(count):
        reasoning, answer = tokens(100, 300), tokens(20, 80)
        rows.append(torch.cat([context, reasoning, answer]))
        sampled.append(len(reasoning) + len(answer))
        context = torch.cat([context, answer, tokens(100, 400)])
    ids = pad_sequence(rows, True, padding_side="left").to(DEVICE)
    mask = torch.arange(max(sampled), 0, -1) <= torch.tensor(sampled)[:, None]
    return {"input_ids": ids, "attention_mask": ids > 0, "completion_mask": mask.to(DEVICE)}


def with_images(batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each group's prompt begins with an image, which has 1,024 tokens on a GPU."""
    (start, end, pad, _), rows, side = IMAGE_TOKENS.values(), len(batch["input_ids"]), 64 if GPU else 8
    image = torch.tensor([start, *[pad] * (side**2 // 4), end], device=DEVICE).expand(rows, -1)
    ids = torch.cat([image, batch["input_ids"]], 1)
    pixels = torch.randn(rows // BASE.group, side**2, 1536, device=DEVICE).repeat_interleave(BASE.group, 0)
    grids = torch.tensor([[1, side, side]] * rows, device=DEVICE)
    inputs = {"pixel_values": pixels, "image_grid_thw": grids, "mm_token_type_ids": (ids == pad).long()}
    return {**batch, **inputs, "input_ids": ids, "attention_mask": ids > 0}


def keywords(batch: dict[str, Tensor], rows: Tensor | slice = slice(None)) -> dict[str, object]:
    inputs = {name: x[rows].flatten(0, int(name == "pixel_values")) for name, x in batch.items()}
    return {name: inputs.pop(name) for name in ("input_ids", "attention_mask", "completion_mask")} | {
        "model_inputs": inputs
    }


def step(model: nn.Module, batch: dict[str, Tensor]) -> str:
    model.zero_grad()
    advantages, held = torch.randn(len(batch["input_ids"]), device=DEVICE), 0
    if GPU:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
    start = time.perf_counter()
    result = model_grpo_loss(model, **batch, advantages=advantages, layout="tree")
    result.loss.backward()
    result.loss.item()
    ms, mib = 1e3 * (time.perf_counter() - start), (torch.cuda.max_memory_allocated() - held >> 20) if GPU else 0
    tokens = (
        f"{int(batch['attention_mask'].sum()):,} tokens in the rows, {result.provenance['model_tokens']:,} computed"
    )
    return f"{tokens}; {ms:,.0f} ms, {mib:,} MiB beside the weights"


def bits(model: nn.Module, batch: dict[str, Tensor], rows_at_once: int, layout: str) -> str:
    """The old log-probabilities come from shuffled parts of the batch."""
    old_logps, mask = torch.zeros(batch["completion_mask"].shape, device=DEVICE), batch["completion_mask"]
    with torch.no_grad():
        for rows in torch.randperm(len(mask)).split(rows_at_once):
            old_logps[rows] = model_token_logps(model, **keywords(batch, rows), layout=layout)
    gspo = {"advantages": torch.randn(len(mask), device=DEVICE), "ratio_level": "sequence", "clip_eps": 3e-4}
    result = model_grpo_loss(model, **keywords(batch), old_logps=old_logps, layout=layout, **gspo)
    gaps, clipped = result.logps - old_logps, result.clip_fraction_low + result.clip_fraction_high
    return (
        f"{int((gaps == 0).all(1).sum())} of {len(mask)} rows have the same bits; a token differs by at most "
        f"{gaps.abs().max():.1e} and a row's mean by {(gaps.sum(1) / mask.sum(1)).abs().max():.1e}; "
        f"GSPO clips {clipped:.0%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--family", choices=get_args(Family), default="qwen2.5")
    model = random_model(torch.bfloat16, family := parser.parse_args().family)
    model.gradient_checkpointing_enable()
    for seed, (name, workload) in enumerate(SIZES.items()):
        step(model, make_batch(workload, 100 + seed))  # so that the allocator has the memory
        print(f"{name:26}{step(model, make_batch(workload, seed))}", flush=True)
    for count in (5, 50):
        step(model, with_turns(count, 100))
        print(f"{f'{count} turns':26}{step(model, with_turns(count, 0))}", flush=True)
    batches = {"reasoning": make_batch(REASONING, 0), "long prompt": make_batch(LONG_PROMPT, 0)}
    for name, batch in ({"images": with_images(batches["reasoning"])} if family == "qwen3-vl" else batches).items():
        for layout, rows_at_once in (("tree", 8), ("tree", 1), ("padded", 8)):
            found = bits(model, batch, rows_at_once, layout)
            print(f"{name}, {layout}, old from {rows_at_once} rows at a time: {found}", flush=True)


if __name__ == "__main__":
    main()
