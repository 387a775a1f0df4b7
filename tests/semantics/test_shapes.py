"""Dealing rows into trees of fixed sizes, and how few of those sizes a run needs."""

import numpy as np
import pytest

from grpo_jax.semantics import host
from grpo_jax.semantics.tree.builder import Branches
from grpo_jax.semantics.tree.dealing import Groups, Room
from grpo_jax.semantics.tree.rows import read_rows
from grpo_jax.semantics.tree.scheduler import Cost
from grpo_jax.semantics.tree.shapes import Job, Shapes, expected_width

WORKLOADS = {"reasoning": ((60, 200), 600, 2048), "long prompt": ((1500, 2500), 250, 1024)}


def packed(rows, scored):
    lengths = np.array([len(row) for row in rows])
    mask = np.concatenate([np.arange(length) >= length - count for length, count in zip(lengths, scored, strict=True)])
    return read_rows(host.xp, np.concatenate(rows)[None], None, mask[None], np.append(0, lengths.cumsum()))


def drawn(rng, prompts, median, limit, groups=4):
    starts = [rng.integers(10**5, size=length) for length in rng.integers(*prompts, groups)]
    lengths = rng.lognormal(np.log(median), 0.6, 8 * groups).clip(2, limit).astype(int)
    return packed([np.append(starts[row // 8], rng.integers(10**5, size=n)) for row, n in enumerate(lengths)], lengths)


def job_of(rows, silent=None, shards=1):
    return Job(rows, silent, shards, Cost(1024), expected_width(rows))


def assert_fits(rows, plan):
    passes = [*plan.silent, *plan.live]
    dealt = np.concatenate([chosen for one in passes for chosen in one.trees])
    np.testing.assert_array_equal(np.sort(dealt), np.flatnonzero(rows.scored_counts))
    for (room, width), chosen in ((one.shape, chosen) for one in passes for chosen in one.trees):
        lengths = rows.needed_lengths[chosen]
        taken = Room(Branches.of(rows.cut(chosen, lengths)).own.sum(), len(chosen), rows.scored_counts[chosen].sum())
        assert min(room.less(taken)) >= 0 and (lengths <= width).all()


@pytest.mark.parametrize("silent", [None, np.arange(32) // 8 % 2 == 1], ids=["live", "half silent"])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_a_run_needs_few_programs_and_little_padding(workload, silent):
    """Two more programs make the gradients' zeros and round them."""
    rng, shapes, programs, tokens = np.random.default_rng(0), Shapes(), set(), np.zeros(3)
    for _ in range(200):
        job = job_of(drawn(rng, *WORKLOADS[workload]), silent)
        plan = shapes.schedule(job, None)
        programs |= {(kind, one.shape) for kind, passes in enumerate(plan) for one in passes}
        tokens += *(sum(one.size for one in kind) for kind in plan), job.total.tokens
    scored, live, distinct = tokens
    assert len(programs) <= 6 and scored + live <= 1.15 * distinct
    assert scored == 0 if silent is None else live < 0.6 * distinct


def test_any_rows_fit_the_passes_that_they_get():
    """Few ids make rows share prefixes at every depth, and repeat whole."""
    rng, shapes = np.random.default_rng(0), {count: Shapes() for count in (1, 3)}
    for _ in range(150):
        lengths = rng.integers(2, rng.integers(3, 60), rng.integers(1, 40))
        stem, ids = rng.integers(9, size=rng.integers(30) * rng.integers(2)), rng.integers(1, 4)
        rows = packed([np.append(stem, rng.integers(ids, size=n)) for n in lengths], rng.integers(0, lengths))
        shards, limit = rng.choice([1, 3]), rng.choice([None, max(int(rows.needed_lengths.max()), 1), 100])
        silent = rng.random(len(lengths)) < rng.random()
        plan = shapes[shards].schedule(Job(rows, silent, shards, Cost(16), expected_width(rows)), limit)
        assert_fits(rows, plan)
        assert all(one.shape.room.tokens <= (limit or np.inf) for one in plan.silent + plan.live)
        assert all(silent[chosen].all() for one in plan.silent for chosen in one.trees)


def test_a_batch_that_comes_again_gets_the_same_passes():
    rng, shapes = np.random.default_rng(0), Shapes()
    for _ in range(40):
        rows = drawn(rng, *WORKLOADS["reasoning"], groups=rng.integers(1, 6))
        assert len({str(shapes.schedule(job_of(rows), None)) for _ in range(3)}) == 1
    assert len(shapes.known) > 1


def test_copies_of_one_row_do_not_escape_the_limit():
    rows = packed([np.arange(100)] * 500, [90] * 500)
    assert_fits(rows, plan := Shapes().schedule(job_of(rows), 128))
    assert max(one.shape.room.scored for one in plan.live) <= 8 * 128


def test_groups_are_split_only_where_they_overflow():
    lengths = [30, 30, 25, 25, 20, 20, 15, 15]
    rows = [np.array([7] * 5 + [row // 2] * 10 + [row] * length) for row, length in enumerate(lengths)]
    groups = Groups(Branches.of(rows), np.ones(8, int))
    assert [x.tolist() for x in groups.deal([Room(115, 8, 8)] * 2)] == [[0, 1, 6, 7], [2, 3, 4, 5]]
    assert groups.deal([Room(114, 8, 8)] * 2) is None and groups.deal([Room(999, 3, 8)] * 2) is None
    assert [x.tolist() for x in groups.deal([Room(80, 8, 8)] * 3 + [Room(30, 8, 8)])][:2] == [[0, 1], [2, 3]]
    assert sorted(map(len, groups.deal([Room(50, 8, 8)] * 7))) == [1] * 6 + [2]
