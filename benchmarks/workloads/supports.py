"""Made-up sampling supports: for each token, the ids that its sampler could draw."""

from functools import cache
from typing import NamedTuple

import numpy as np

from workloads.cases import Shape, Spread

WIDEST = 5000


class Supports(NamedTuple):
    ids: np.ndarray  # flat
    offsets: np.ndarray  # token i owns ids[offsets[i] : offsets[i + 1]]
    actions: np.ndarray  # [B, T], each among its token's ids

    def places(self, shape: Shape) -> np.ndarray:
        """For each sequence, where its ids lie in its flattened `[T, V]` logits."""
        tokens = np.repeat(np.arange(shape.rows) % shape.tokens, np.diff(self.offsets))
        sequences = np.split(tokens * shape.vocab + self.ids, self.offsets[shape.tokens : -1 : shape.tokens])
        # Repeated up to a width that most kinds of support share, so that JAX compiles one check for them.
        width = max(64 * shape.tokens, *map(len, sequences))
        return np.stack([np.resize(places, width) for places in sequences])


def _skewed_sizes(rng: np.random.Generator, shape: Shape, mean: int) -> np.ndarray:
    """Mostly 1 to 3, and a few wide enough to make up the mean.

    The second half mirrors the first. So what a longer batch repeats from the start, a shorter one drops from the end.
    """
    half, widest = shape.rows // 2, min(WIDEST, shape.vocab // 4)
    wide = -(-(mean - 2) * half // widest)
    sizes = np.ones(half, int)
    sizes[:wide] = min(widest, (mean - 1) * half // wide)
    spare = rng.choice(2 * (half - wide), mean * half - sizes.sum(), replace=False)
    sizes[wide:] += np.bincount(spare // 2, minlength=half - wide)
    rng.shuffle(sizes)
    return np.concatenate([sizes, [mean] * (shape.rows % 2), sizes[::-1]]).astype(int)


@cache
def draw_supports(shape: Shape, mean: int, spread: Spread) -> Supports:
    """Distinct ids in random order, `mean` for each token. By Zipf's law, id i is drawn in proportion to 1/(i + 1)."""
    rng, tokens = np.random.default_rng(0), np.arange(shape.rows)
    sizes = _skewed_sizes(rng, shape, mean) if spread == "skewed" else np.full(shape.rows, mean)
    cumulative = np.cumsum(1 / np.arange(1, shape.vocab + 1))
    keys = tokens * shape.vocab if spread == "one id in all" else tokens[:0]  # each is token * V + id
    while (missing := sizes - np.bincount(keys // shape.vocab, minlength=shape.rows)).any():
        drawn = np.searchsorted(cumulative, rng.uniform(0, cumulative[-1], missing.sum()))
        keys = np.sort(np.concatenate([keys, np.repeat(tokens, missing) * shape.vocab + drawn]), kind="stable")
        keys = keys[np.diff(keys, prepend=-1) > 0]
    ids = keys[np.argsort(keys // shape.vocab + rng.uniform(0, 0.5, len(keys)))] % shape.vocab
    offsets = np.cumsum([0, *sizes])
    return Supports(ids, offsets, ids[offsets[:-1] + rng.integers(sizes)].reshape(shape.sequences, -1))
