"""The batches and models of the whole-update benchmarks, with new lengths at every step."""

from typing import NamedTuple

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
VOCABULARY = 151_936 if GPU else 1000
SHRINK = 1 if GPU else 32  # without a GPU, lengths and widths are divided by this


class Workload(NamedTuple):
    """Prompts are uniform in length, and completions lognormal."""

    prompts: tuple[int, int]
    median: int
    limit: int
    spread: float = 0.6
    rows: int = 32
    group: int = 8


REASONING = Workload((60, 200), 600, 2048)
LONG_PROMPT = Workload((1500, 2500), 250, 1024)


def draw(workload: Workload, rng: np.random.Generator) -> tuple[list[list[int]], list[list[int]]]:
    """One prompt for each group, and one completion for each row. Id 0 ends a text, and is not drawn."""
    prompts = rng.integers(*workload.prompts, workload.rows // workload.group, endpoint=True)
    completions = rng.lognormal(np.log(workload.median), workload.spread, workload.rows).round().clip(2, workload.limit)
    return tuple(
        [rng.integers(1, VOCABULARY, max(int(length) // SHRINK, 2)).tolist() for length in lengths]
        for lengths in (prompts, completions)
    )


def random_model(dtype: torch.dtype, experts: bool = False) -> PreTrainedModel:
    """Qwen2.5-1.5B's shape, or a Qwen3 mixture of experts of about its size. The weights are the same at each call."""
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 1536 // SHRINK, "tie_word_embeddings": True}
    sizes |= {"num_attention_heads": 12, "num_key_value_heads": 2, "num_hidden_layers": 28 if GPU else 2}
    if experts:
        sizes |= {"num_hidden_layers": 12 if GPU else 2, "num_experts": 32, "num_experts_per_tok": 4}
        config = AutoConfig.for_model("qwen3_moe", moe_intermediate_size=768 // SHRINK, **sizes)
    else:
        config = AutoConfig.for_model("qwen2", intermediate_size=8960 // SHRINK, **sizes)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(config, dtype=dtype).train()
