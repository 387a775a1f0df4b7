"""The scheduler and its packers, without a model."""

import itertools

import numpy as np
import pytest

from grpo_jax.semantics.tree.builder import Branches, offsets_of
from grpo_jax.semantics.tree.packers import MixedPacker, PaddedPacker, TreePacker, _cuts, round_up
from grpo_jax.semantics.tree.rows import TextRows
from grpo_jax.semantics.tree.scheduler import Budget, Cost, schedule

GPU = Cost(least_tokens=4000)


def random_rows(seed, count=12):
    rng = np.random.default_rng(seed)
    return [rng.integers(2, size=rng.integers(8)) for _ in range(count)], rng


def distinct_prefixes(rows):
    return len({tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)})


def padded(widths, budget=None, cost=GPU):
    return PaddedPacker(np.array(widths), np.zeros(len(widths), int), budget or Budget(), cost)


@pytest.mark.parametrize("seed", range(30))
def test_the_tree_of_some_rows_follows_from_that_of_all(seed):
    rows, rng = random_rows(seed)
    chosen = np.flatnonzero(rng.random(len(rows)) < rng.random())
    assert Branches.of(rows).only(chosen).own.sum() == distinct_prefixes([rows[row] for row in chosen])


@pytest.mark.parametrize("seed", range(30))
def test_trees_hold_each_row_once_within_the_budget(seed):
    rows, _ = random_rows(seed, 30)
    offsets, none = offsets_of([len(row) for row in rows]), np.zeros(0, int)
    text = TextRows(np.concatenate(rows), offsets, none, none, np.zeros_like(offsets), none)
    packer = TreePacker(text, text.lengths, Budget(tokens=15), GPU)
    passes = packer.passes(np.arange(30), 2)
    assert sorted(np.concatenate(passes)) == list(range(30))
    assert all(packer.size(each) == distinct_prefixes([rows[row] for row in each]) <= 15 for each in passes)


def groups_of(prompt, completions, budget):
    """Of four rows each."""
    rows = [np.array([row // 4] * prompt + [row] * length) for row, length in enumerate(completions)]
    offsets, none = offsets_of([len(row) for row in rows]), np.zeros(0, int)
    text = TextRows(np.concatenate(rows), offsets, none, none, np.zeros_like(offsets), none)
    return TreePacker(text, text.lengths, budget, GPU, gathers_keys=False)


def test_long_rows_are_packed_by_length_unless_their_prompt_is_worth_more():
    completions, rows = [2000, 15000, 1000, 14000, 9000, 8000, 7000, 8000], np.arange(8)
    packer = groups_of(100, completions, Budget(tokens=16200))
    assert sorted(x.tolist() for x in packer.passes(rows, 1)) == [[0, 3], [1, 2], [4, 6], [5, 7]]
    packer = groups_of(4000, [1000, 2000, 3000, 4000] * 2, Budget(tokens=16200))
    assert [x.tolist() for x in packer.passes(rows, 1)] == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_a_pass_of_one_long_row_is_more_work_than_as_many_tokens_in_short_ones():
    packer = groups_of(1, [15000, 5300, 5300, 5300], Budget(tokens=16000))
    packer.cost = Cost(4000, attended_per_token=18_000)
    assert [x.tolist() for x in packer.passes(np.arange(4), 1)] == [[1, 2, 3], [0]]


@pytest.mark.parametrize("seed", range(30))
def test_long_rows_make_as_many_passes_as_were_agreed_in_ascending_size(seed):
    completions = np.random.default_rng(seed).lognormal(np.log(600), 0.6, 16).astype(int)
    packer, rows = groups_of(20, completions, Budget(tokens=1600)), np.arange(16)
    for least in range(len(packer.passes(rows, 1)), 19):
        passes = packer.passes(rows, least)
        sizes = [packer.size(each) for each in passes]
        assert len(passes) == least and sorted(np.concatenate(passes)) == list(rows) and sizes == sorted(sizes)
        assert all(size <= 1600 or len(each) == 1 for size, each in zip(sizes, passes, strict=True))


@pytest.mark.parametrize("seed", range(30))
def test_cuts_are_the_fewest_that_fit(seed):
    rng = np.random.default_rng(seed)
    sizes, room, least = rng.integers(1, 10, rng.integers(1, 20)), 20, rng.integers(4)
    parts = np.split(sizes, _cuts(lambda a, b: sizes[a:b].sum(), rng.integers(5, size=len(sizes)), room, least))
    fewest, filled = 1, 0
    for size in sizes:
        fewest, filled = (fewest, filled + size) if filled + size <= room else (fewest + 1, size)
    assert max(part.sum() for part in parts) <= room
    assert fewest <= len(parts) <= max(fewest, least)


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("rows", [6, 8])
def test_padded_passes_never_take_longer_than_sorted_micro_batches(seed, rows):
    widths = round_up(np.random.default_rng(seed).lognormal(np.log(700), 0.6, 4 * rows).astype(int), 4, 128, 128)
    packer = padded(widths, Budget(tokens=rows * widths.max(), rows=rows))
    passes = packer.passes(np.arange(4 * rows), 1)
    sizes = [packer.size(each) for each in passes]
    assert sorted(np.concatenate(passes)) == list(range(4 * rows)) and max(sizes) <= rows * widths.max()
    assert GPU.of(sizes).sum() <= GPU.of(rows * np.sort(widths)[rows - 1 :: rows]).sum()


def mixed(prompt, longest, seed, budget):
    """Four groups of eight, whose completions are of very different lengths."""
    rng = np.random.default_rng(seed)
    prompts = rng.integers(100, size=(4, prompt)).repeat(8, 0)
    rows = [np.append(own, rng.integers(100, size=1 + int(longest * rng.random() ** 3))) for own in prompts]
    offsets, none = offsets_of([len(row) for row in rows]), np.zeros(0, int)
    text = TextRows(np.concatenate(rows), offsets, none, none, np.zeros_like(offsets), none)
    return MixedPacker(TreePacker(text, text.lengths, budget, GPU, np.inf), padded(text.lengths, budget), GPU)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("tokens", [70_000, np.inf])
@pytest.mark.parametrize(("prompt", "longest", "winner"), [(50, 8000, "padded"), (8000, 200, "tree")])
def test_mixers_on_whole_rows_are_packed_by_length_unless_the_prompts_are_long(prompt, longest, winner, tokens, seed):
    packer, rows = mixed(prompt, longest, seed, Budget(tokens=tokens, rows=8)), np.arange(32)
    passes = packer.passes(rows, 1)
    assert [x.tolist() for x in passes] == [x.tolist() for x in getattr(packer, winner).passes(rows, 1)]
    without_a_tree = sum(packer.padded.time(each, GPU) for each in packer.padded.passes(rows, 1))
    assert sum(packer.time(each, GPU) for each in passes) < without_a_tree
    assert all(len(packer.passes(rows, least)) == least for least in range(len(passes), 40))


@pytest.mark.parametrize("seed", range(10))
def test_a_slow_host_gets_no_more_padded_passes_than_micro_batches(seed):
    widths = round_up(
        np.random.default_rng(seed).lognormal(np.log(700), 0.6, 32).clip(2, 2200).astype(int), 4, 128, 128
    )
    assert len(padded(widths, Budget(tokens=8 * widths.max(), rows=8), Cost(7600)).passes(np.arange(32), 1)) <= 4


def test_a_long_row_gets_a_pass_of_its_own_only_if_that_pays():
    assert [len(rows) for rows in padded([8000] + [500] * 16).passes(np.arange(17), 1)] == [1, 16]
    assert [len(rows) for rows in padded([200] + [50] * 15).passes(np.arange(16), 1)] == [16]


@pytest.mark.parametrize(("width", "splits"), [(100, False), (4000, True)])
def test_silent_rows_are_set_apart_only_if_that_pays(width, splits):
    silent = np.arange(8) < 4
    found = schedule(padded([width] * 8, cost=None), np.arange(8), silent, GPU, None)
    assert [np.concatenate([[], *kind]).tolist() for kind in found] == (
        [[0, 1, 2, 3], [4, 5, 6, 7]] if splits else [[], list(range(8))]
    )


def test_one_silent_row_is_not_worth_a_new_number_of_rows():
    packer, rows = padded([2500] * 32, Budget(tokens=8 * 2500, rows=8)), np.arange(32)
    assert [[len(each) for each in kind] for kind in schedule(packer, rows, rows < 1, GPU, None)] == [[], [8] * 4]
    assert [[len(each) for each in kind] for kind in schedule(packer, rows, rows < 8, GPU, None)] == [[8], [8] * 3]


@pytest.mark.parametrize("vetoes", [False, True])
def test_ranks_make_as_many_passes(vetoes):
    ranks = [(16, np.arange(16) < 8, True), (4, np.ones(4, bool), not vetoes), (0, np.zeros(0, bool), True)]

    def plan(count, silent, may_split, agree):
        return schedule(padded([4000] * count, Budget(tokens=16000)), np.arange(count), silent, GPU, agree, may_split)

    wishes = []
    for rank in ranks:
        plan(*rank, lambda values: wishes.append(values) or values)
    plans = [plan(*rank, lambda _: np.max(wishes, 0).tolist()) for rank in ranks]
    assert {tuple(map(len, found)) for found in plans} == {(0, 4) if vetoes else (2, 2)}
    for (count, *_), found in zip(ranks, plans, strict=True):
        assert sorted(itertools.chain(*found.silent, *found.live)) == list(range(count))
