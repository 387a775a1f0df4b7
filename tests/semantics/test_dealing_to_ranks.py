"""Dealing the rows of all ranks so that groups meet, from their sketches."""

import numpy as np
import pytest

from grpo_jax.semantics.tree.builder import Branches
from grpo_jax.semantics.tree.ranks import Sketches, deal_to_ranks


def grouped(groups, prompts, median, rng):
    starts = [rng.integers(10**5, size=length) for length in rng.integers(*prompts, groups)]
    lengths = rng.lognormal(np.log(median), 0.6, 8 * groups).clip(2, 4 * median).astype(int)
    rows = [np.append(starts[row // 8], rng.integers(10**5, size=length)) for row, length in enumerate(lengths)]
    return [rows[row] for row in rng.permutation(len(rows))]


def dealt(rows, ranks, salts=None, silent=None):
    salts, silent = (np.zeros(len(rows), kind) if x is None else x for x, kind in ((salts, int), (silent, bool)))
    shares = np.array_split(np.arange(len(rows)), ranks)
    return deal_to_ranks([Sketches.of([rows[n] for n in own], salts[own], silent[own]) for own in shares], 18_000).ranks


def tokens_by_rank(rows, ranks):
    whole = Branches.of(rows)
    return np.array([whole.only(np.flatnonzero(ranks == rank)).own.sum() for rank in range(ranks.max() + 1)])


@pytest.mark.parametrize(("prompts", "median"), [((60, 200), 600), ((1500, 2500), 250)])
@pytest.mark.parametrize("ranks", [8, 32, 256])
def test_the_busiest_rank_has_little_more_than_its_share(prompts, median, ranks):
    rows = grouped(128, prompts, median, np.random.default_rng(0))
    busiest = tokens_by_rank(rows, dealt(rows, ranks)).max()
    assert busiest <= (1.15 if ranks <= 32 else 1.9) * Branches.of(rows).own.sum() / ranks
    assert busiest < sum(map(len, rows)) / ranks  # which is the best that whole rows could do


def test_rows_stay_where_nothing_is_gained():
    rows = list(np.random.default_rng(0).integers(10**5, size=(12, 100)))
    assert dealt(rows, 3).tolist() == [0] * 4 + [1] * 4 + [2] * 4


def test_rows_stay_where_less_work_would_take_more_passes():
    """Each long row alone would be less work than the first rank has, but leave the last one 23,000 tokens."""
    lengths = [16_000, 3000, 1000, 16_000, 3000, 1000, 5000, 5000, 5000]
    rows = [np.full(length, row) for row, length in enumerate(lengths)]
    assert dealt(rows, 3).tolist() == [0] * 3 + [1] * 3 + [2] * 3


def test_each_picture_s_rows_meet_although_all_have_the_same_prompt():
    rows, salts = [np.append(np.arange(500), [row] * 10) for row in range(16)], np.arange(16) % 4
    assert [len(set(dealt(rows, 4, salts)[salts == salt])) for salt in range(4)] == [1] * 4


def test_silent_rows_and_the_others_are_each_spread():
    rng = np.random.default_rng(0)
    rows, silent = [*grouped(8, (900, 1000), 50, rng), *grouped(8, (900, 1000), 50, rng)], np.arange(128) < 64
    ranks = dealt(rows, 4, silent=silent)
    assert np.bincount(ranks[silent]).tolist() == np.bincount(ranks[~silent]).tolist() == [16] * 4


def test_an_agent_s_turns_meet():
    contexts = np.random.default_rng(0).integers(10**5, size=(4, 2000))
    rows = [np.append(context[: 200 * turn], [turn] * 20) for turn in range(1, 11) for context in contexts]
    assert [len(set(own)) for own in dealt(rows, 4).reshape(10, 4).T] == [1] * 4


def test_any_rows_get_a_rank():
    rng = np.random.default_rng(0)
    for _ in range(200):
        rows, count = [rng.integers(2, size=rng.integers(70)) for _ in range(rng.integers(1, 20))], rng.integers(1, 7)
        ranks = dealt(rows, count, silent=rng.random(len(rows)) < rng.random())
        assert len(ranks) == len(rows) and set(ranks) <= set(range(count))
