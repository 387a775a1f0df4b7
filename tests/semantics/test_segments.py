"""A tree's segments, against running sums and short windows on each row."""

import numpy as np
import pytest

from grpo_jax.semantics.tree.builder import build_tree, offsets_of
from grpo_jax.semantics.tree.segments import BLANK, Leaves

LEAD = 3


def random_trees():
    """Rows fork from earlier ones anywhere, and some are their prefixes or copies."""
    rng = np.random.default_rng(0)
    for _ in range(200):
        rows = [rng.integers(1, 99, rng.integers(1, 40))]
        for _ in range(rng.integers(12)):
            parent = rows[rng.integers(len(rows))]
            rows.append(np.append(parent[: rng.integers(len(parent) + 1)], rng.integers(1, 99, rng.integers(20))))
        yield rows, (tree := build_tree(rows)), Leaves(tree.branches, tree.paths)


def values_of(tree, unrolled):
    return np.where(unrolled.sources == BLANK, 0, tree.ids[unrolled.sources])


def window(values):
    return np.convolve(values, [1, 100, 10**4, 10**6])[: len(values)] if len(values) else values


def assert_each_row(rows, tree, unrolled, found, function):
    np.testing.assert_array_equal(found.ravel()[unrolled.homes][tree.places], np.concatenate(list(map(function, rows))))


def test_whole_rows_and_leads():
    for rows, tree, leaves in random_trees():
        whole, led = leaves.as_rows(), leaves.after_leads(LEAD)
        assert_each_row(rows, tree, whole, values_of(tree, whole).cumsum(1), np.cumsum)
        assert_each_row(rows, tree, led, window(values_of(tree, led)[0]), window)
        assert 0 <= led.sources.size - len(tree.ids) - LEAD * len(whole.sources) < 8
        assert led.sources.shape[1] % 8 == whole.sources.shape[1] % 8 == 0


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize(("chunk", "call_tokens"), [(1, 0), (4, 0), (4, 30)])
def test_states_are_handed_on(packed, chunk, call_tokens):
    for rows, tree, leaves in random_trees():
        unrolled, calls = leaves.with_states(LEAD, chunk, packed, call_tokens)
        values, finals, start = window(values_of(tree, unrolled)[0]), [], 0
        assert not packed or unrolled.sources.size % 8 == 0
        for call in calls:
            starts, known = start + LEAD + offsets_of(call.widths + LEAD), len(finals)
            for first, length, parent in zip(starts, call.lengths, call.parents, strict=False):
                assert parent < known and tree.positions[unrolled.sources[0, first]] % chunk == 0
                own = values[first : first + length]
                own[:] = own.cumsum() + (0 if parent == BLANK else finals[parent])
                finals.append(own[-1] if call.hands_on else None)
            start = starts[-1] - LEAD
        assert_each_row(rows, tree, unrolled, values, lambda row: window(row).cumsum())


def turns(count, forks):
    context = np.arange(1, 300 * count + 1)
    tree = build_tree([np.append(context[: 300 * turn], [0] * 200 * forks) for turn in range(1, count + 1)])
    return len(tree.ids), Leaves(tree.branches, tree.paths)


def test_many_turns_trade_calls_for_repeated_tokens():
    size, leaves = turns(50, forks=True)
    (_, finest), (unrolled, calls) = (leaves.with_states(LEAD, 64, True, cost) for cost in (0, 2000))
    assert len(finest) == 50 and len(calls) < 30 and unrolled.sources.size < 1.6 * size
    assert len(turns(50, forks=False)[1].with_states(LEAD, 64, True, 0)[1]) == 1
