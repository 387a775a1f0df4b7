"""The tables by which attention walks a tree. They are built once on the host, and serve any heads, window and tiles.

A **segment** is a run of tokens that belong to the same rows, and a **block** is up to 128 of its tokens. The forward
pass and the queries' gradient go block by block. They read a block's keys by position, along its row's **path**, so a
row's sums do not depend on its batch. They stop at the segment's end, so they read nothing of another branch.

The keys' gradient goes by tiles of 128 neighbours in the tree, because all their queries follow them in one run. A
prompt's tiles have far more queries than the rest, so such a run is split into **parts**, which are added in order.
"""

from typing import Generic, NamedTuple, TypeVar

import numpy as np

from grpo_jax.semantics.formulas.attention import TILE, Block, Branch, Part
from grpo_jax.semantics.tree.builder import Branches, Ints, offsets_of, ranges

ArrayT = TypeVar("ArrayT")

PAGE = 32  # keys that a copy engine fetches at once
_SHARES = 256  # no part is more than this share of one head's work, which is half of what a multiprocessor gets
_SHORTEST_SPLIT = 4  # tiles of queries
_MOST_SPLIT_PARTS = 2 * _SHARES


class Schedule(NamedTuple, Generic[ArrayT]):
    """The first three are tables with a column for each field of their record, and the costliest rows first."""

    blocks: ArrayT
    parts: ArrayT
    branches: ArrayT
    paths: ArrayT  # of each branch, end to end, and each padded to whole tiles
    runs: ArrayT  # for each page of `paths`: how many tokens from its first on are neighbours in the tree
    ends: ArrayT  # the tree's, padded to whole tiles, and 0 where no row has a token
    positions: ArrayT  # padded alike


def merged_parts(key_heads: int) -> int:
    """How many neighbouring parts one program takes."""
    return 1 << key_heads.bit_length() - 1


def partial_sums(parts: int, key_heads: int) -> int:
    """The most sums of merged parts that a table of this length leaves to be added."""
    return -(-min(parts, _MOST_SPLIT_PARTS) // merged_parts(key_heads))


class Paging(NamedTuple, Generic[ArrayT]):
    """For a kernel that can only copy neighbours. A **seam** is a page of keys that has to be gathered beforehand."""

    pages: ArrayT  # for each page of `paths`: its first token, or ~s if it is seam s
    seams: ArrayT  # their tokens. Seam s is the last page of segment s, and those that span a fork follow
    slots: ArrayT  # for each of `ends`: its block's number times TILE, plus its place in the block


class Tables(NamedTuple, Generic[ArrayT]):
    schedule: Schedule[ArrayT]
    paging: Paging[ArrayT]


def _tiles(tokens: Ints) -> Ints:
    return -(-tokens // TILE)


def _table(record: tuple[Ints, ...], rows: int | None, unused: int = 0) -> Ints:
    table = np.stack(record, axis=1)
    return np.pad(table, ((0, 0 if rows is None else rows - len(table)), (0, 0)), constant_values=unused)


class _Tree(NamedTuple):
    branches: Branch[Ints]
    positions: Ints  # padded as `ends` is
    ends: Ints
    size: int

    def branch_of(self, tokens: Ints) -> Ints:
        return np.searchsorted(self.branches.stop, tokens, "right")


def _blocks(tree: _Tree) -> Block[Ints]:
    """The tokens that no row has make a last segment, which has no keys."""
    forks = np.flatnonzero(np.diff(tree.ends)) + 1
    cuts = np.unique(np.concatenate([[0, tree.size], forks, tree.branches.stop]))
    lengths = np.diff(cuts)
    segment = np.repeat(np.arange(len(lengths)), _tiles(lengths))
    start = cuts[segment] + TILE * ranges(np.zeros_like(lengths), _tiles(lengths))
    after, position = cuts[segment + 1], tree.positions[start]
    stop = np.where(tree.ends[start] > 0, position + after - start, 0)
    path = np.append(tree.branches.path, 0)[tree.branch_of(start)]
    order = np.argsort(-position, stable=True)
    return Block(*(x[order] for x in (start, np.minimum(after - start, TILE), position, stop, path, segment)))


def _parts(tree: _Tree) -> Part[Ints]:
    """Each tile has a power of two of them, and those with most come first, so each tile's begin at a multiple."""
    ends, key = tree.ends.reshape(-1, TILE), np.arange(0, len(tree.ends), TILE)
    stops = ends.reshape(-1, 2, TILE // 2).max(2)
    costs = _tiles(np.maximum(stops.max(1) - key, 1))
    levels = np.ceil(np.log2(np.maximum(costs / max(costs.sum() / _SHARES, _SHORTEST_SPLIT), 1))).astype(np.int64)
    reach = np.where(ends > key[:, None] + TILE, tree.positions.reshape(-1, TILE), 0).max(1)
    branches = tree.branch_of(key), np.searchsorted(tree.branches.start, stops.max(1))
    order = np.argsort(-costs, stable=True)
    tiles, counts = np.repeat(order, 1 << levels[order]), 1 << levels[order]
    of_tiles = (x[tiles] for x in (key, 1 << levels, *stops.T, ends.min(1), reach, *branches))
    return Part(ranges(np.zeros_like(counts), counts), *of_tiles)


def schedule_of(branches: Branches, paths: list[Ints], size: int, width: int | None = None) -> Schedule[Ints]:
    """`size` counts the tokens that no row has too. With the rows' `width`, the shapes suit any tree of such rows."""
    stops, rows, tiles = branches.own.cumsum(), len(paths), -(-size // TILE)
    spans = TILE * _tiles(branches.lengths if width is None else np.full(rows, width))
    starts, flat, ends = offsets_of(spans), np.zeros(spans.sum(), np.int64), np.zeros(tiles * TILE, np.int64)
    for path, start, stop in zip(paths, starts, stops, strict=False):
        flat[start : start + len(path)], ends[path] = path, stop
    positions = ranges(branches.shared, branches.own)
    records = Branch(stops - branches.own, stops, branches.shared, starts[:-1])
    tree = _Tree(records, np.pad(positions, (0, len(ends) - len(positions))), ends, size)
    jumps, pages = np.append(np.flatnonzero(np.diff(flat) != 1) + 1, len(flat)), np.arange(0, len(flat), PAGE)
    most_blocks, most_parts = min(tiles + 2 * rows, size), tiles + min(_MOST_SPLIT_PARTS, tiles * tiles // 2)
    return Schedule(
        _table(_blocks(tree), None if width is None else most_blocks),
        _table(_parts(tree), None if width is None else most_parts, unused=-1),
        _table(records, None),
        flat,
        jumps[np.searchsorted(jumps, pages, "right")] - pages,
        ends,
        tree.positions,
    )


def paging_of(schedule: Schedule[Ints]) -> Paging[Ints]:
    """A tree of B rows has at most 2B segments, and B pages that span a fork."""
    blocks, rows = Block(*schedule.blocks.T), len(schedule.branches)
    seams, slots = np.zeros((3 * rows, PAGE), np.int64), np.zeros_like(schedule.ends)
    slots[ranges(blocks.start, blocks.count)] = ranges(TILE * np.arange(len(blocks.count)), blocks.count)
    real = Block(*schedule.blocks[blocks.stop > 0].T)
    positions = np.minimum(real.stop[:, None] // PAGE * PAGE + np.arange(PAGE), real.stop[:, None] - 1)
    seams[real.segment] = schedule.paths[real.path[:, None] + positions]
    pages = schedule.paths.reshape(-1, PAGE)
    entries, forked = pages[:, 0].copy(), pages[:, -1] - pages[:, 0] >= PAGE
    _, firsts, seam = np.unique(pages[forked, -1], return_index=True, return_inverse=True)
    seams[2 * rows : 2 * rows + len(firsts)], entries[forked] = pages[forked][firsts], ~(2 * rows + seam)
    return Paging(entries, seams.ravel(), slots)
