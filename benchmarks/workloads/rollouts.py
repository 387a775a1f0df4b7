"""Prompts and completions of the lengths that training meets."""

from typing import NamedTuple

import numpy as np
import torch

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
VOCABULARY = 151_936 if GPU else 1000
TEXT_IDS = VOCABULARY - 4  # the last ones mark images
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
LONG_REASONING = Workload((60, 200), 6000, 16_384, rows=8)
LONG_CONTEXT = Workload((16_000, 16_000), 500, 2048, rows=8)


def draw(workload: Workload, rng: np.random.Generator) -> tuple[list[list[int]], list[list[int]]]:
    """One prompt for each group, and one completion for each row. Id 0 ends a text, and is not drawn."""
    prompts = rng.integers(*workload.prompts, workload.rows // workload.group, endpoint=True)
    completions = rng.lognormal(np.log(workload.median), workload.spread, workload.rows).round().clip(2, workload.limit)
    return tuple(
        [rng.integers(1, TEXT_IDS, max(int(length) // SHRINK, 2)).tolist() for length in lengths]
        for lengths in (prompts, completions)
    )
