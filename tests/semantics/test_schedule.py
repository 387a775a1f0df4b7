"""The tiles that attention visits: all that have a score, no others, and as many as the scores call for."""

import numpy as np
import pytest
from trees import group, random_rows

from grpo_jax.semantics.formulas import attention as att
from grpo_jax.semantics.formulas.attention import TILE, Block, Branch, Packing, Part
from grpo_jax.semantics.tree.builder import build_tree
from grpo_jax.semantics.tree.schedule import PAGE, merged_parts, paging_of, partial_sums, schedule_of


def built(rows, fixed=False):
    tree = build_tree([np.array(row, np.int64) for row in rows])
    return tree, schedule_of(tree.branches, tree.paths, len(tree.ids), max(map(len, rows)) if fixed else None)


def scores(tree, window):
    """[queries, keys]"""
    query, key = np.indices((len(tree.ids),) * 2)
    return (key <= query) & (query < tree.ends) & (tree.positions[:, None] - tree.positions < (window or np.inf))


def tiles_by_query(schedule, packing, keys, window):
    """Each one's queries, as (token, head), and its keys."""
    for block in map(Block._make, schedule.blocks):
        for tile in np.arange(att.query_tiles(block.count, packing)):
            offsets, heads = att.query_of(tile, np.arange(packing.rows), packing)
            for step in range(*att.key_tiles(np, block, tile, packing, keys, window)[:2]):
                path = schedule.paths[block.path :][: block.stop][step * keys :][:keys]
                yield block.start + offsets[offsets < block.count], heads[offsets < block.count], path


def tiles_by_key(schedule, merged, window):
    """Each one's first key and first query."""
    for part in map(Part._make, schedule.parts):
        if att.leads(part, merged):
            first, stop = att.queries_of(np, part, merged)
            runs, done = [] if window else [range(first // 64, -(-stop // 64))], first // 64
            for branch in schedule.branches[part.first_branch : part.stop_branch] if window else ():
                begin, done = att.queries_in_window(np, part, Branch(*branch), done, stop, window, 64)
                runs.append(range(begin, done))
            yield from ((part.key, 64 * tile) for run in runs for tile in run)


@pytest.mark.parametrize("window", [None, 1, 150])
@pytest.mark.parametrize("seed", range(6))
def test_each_score_is_in_one_tile_and_each_tile_has_a_score(seed, window):
    rng = np.random.default_rng(seed)
    tree, schedule = built(random_rows(rng, 6, 500) + group(rng, 260, [300, 200, 1, 350]), fixed=seed % 2)
    wanted, packing = scores(tree, window), Packing(128, (1, 16)[seed % 2], (1, 4, 6)[seed % 3])
    visits = np.zeros((packing.group, *wanted.shape), int)
    for tokens, heads, keys in tiles_by_query(schedule, packing, 64, window):
        assert wanted[tokens[:, None], keys].any()
        visits[heads[:, None], tokens[:, None], keys] += 1
    assert (visits[:, wanted] == 1).all()
    visits = np.zeros(wanted.shape, int)
    near = scores(tree, window and window + TILE)  # a window is measured from the tile's last key that has descendants
    for key, query in tiles_by_key(schedule, 1 << seed % 3, window):
        assert near[query : query + 64, key : key + TILE].any()
        visits[query : query + 64, key : key + TILE] += 1
    assert (visits[wanted] == 1).all()


@pytest.mark.parametrize("seed", range(20))
def test_pages_hold_each_segments_own_keys_and_shapes_suit_any_tree(seed):
    rng = np.random.default_rng(seed)
    _, schedule = built(random_rows(rng, rng.integers(1, 30), rng.choice([3, 70, 600])), fixed=True)
    paging = paging_of(schedule)
    for block in map(Block._make, schedule.blocks[Block(*schedule.blocks.T).count > 0]):
        for position in range(0, block.stop, PAGE):
            entry = paging.pages[(block.path + position) // PAGE] if position + PAGE <= block.stop else ~block.segment
            found = entry + np.arange(PAGE) if entry >= 0 else paging.seams[~entry * PAGE :][:PAGE]
            assert (found == schedule.paths[block.path + np.minimum(position + np.arange(PAGE), block.stop - 1)]).all()


def nested_turns(rng):
    rows = group(rng, 500, [400])
    for _ in range(49):
        rows += [rows[-1][:-200] + list(rng.integers(1, 1 << 20, 400))]
    return rows


@pytest.mark.parametrize(
    ("rows", "most_waste"),
    [
        (lambda rng: group(rng, 20_000, [250] * 8), 1.02),
        (lambda rng: group(rng, 2000, rng.integers(8, 48, 512)), 1.35),
        (nested_turns, 1.4),
    ],
)
def test_work_follows_the_scores_and_is_shared_out(rows, most_waste):
    tree, schedule = built(rows(np.random.default_rng(0)))
    count, heads = (tree.positions + 1).sum(), 4
    assert (
        sum(1 for _ in tiles_by_query(schedule, Packing(64, 1, heads), 64, None)) * 64 * 64 < most_waste * heads * count
    )
    assert sum(1 for _ in tiles_by_key(schedule, 1, None)) * 64 * TILE < most_waste * count
    parts = Part(*schedule.parts.T)
    for key_heads in (1, 2, 8, 32):
        leaders, merged = att.leads(parts, merged_parts(key_heads)), merged_parts(key_heads)
        first, stop = att.queries_of(np, parts, merged)
        assert (stop - first)[leaders].max() < 1.1 * (stop - first)[leaders].sum() * key_heads / 256 + 4 * TILE * merged
        assert (parts.parts > merged).sum() <= merged * partial_sums(len(parts.key), key_heads)
