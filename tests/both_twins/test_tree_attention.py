"""`tree_attention` on all four backends, against each row alone in float64."""

import numpy as np
import pytest
from trees import assert_exact, attended, errors, exact, group, problem, random_rows
from twins import BFLOAT16, DEVICE

from grpo_torch.tree import schedule_of

ON_GPU = DEVICE.type == "cuda"
KERNELS = ("triton", "pallas")
pytestmark = pytest.mark.filterwarnings("error:Attention on the tree takes")

VARIANTS = {
    "plain": {"heads": (4, 2), "widths": (128, 128)},
    "six heads to a key": {"heads": (6, 1), "dtype": np.float16, "scale": 0.2},
    "window and sinks": {"heads": (8, 1), "window": 70, "sinks": True},
    "latent": {"heads": (2, 2), "widths": (192, 128)},
    "wide and capped": {"widths": (256, 256), "softcap": 2.0, "window": 200},
    "capped": {"heads": (3, 3), "widths": (128, 128), "softcap": 2.0},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_random_trees(twin, variant):
    """They have one shape, so each variant compiles once."""
    rows, longest, seeds = (12, 900, 6) if ON_GPU else (5, 280, 1 if twin.backend in KERNELS else 3)
    for seed in range(seeds):
        rng = np.random.default_rng([seed, len(variant)])
        shape = {"size": (rows - 1) * longest + 3, "width": longest}
        drawn = random_rows(rng, rows, longest)
        assert_exact(twin.backend, problem(rng, drawn, **shape, **VARIANTS[variant]))


def test_a_prompt_whose_queries_are_split_into_parts(twin):
    rng = np.random.default_rng(0)
    for window in (None, 150):
        given = problem(rng, group(rng, 140, [300, 1, 290, 33, 400]), heads=(1, 1), window=window)
        assert schedule_of(given.tree).parts[0, 2] == 4
        assert_exact(twin.backend, given)


def test_many_short_branches_and_nested_turns(twin):
    rng, count = np.random.default_rng(1), 512 if ON_GPU else 12
    turns = [list(rng.integers(1, 1 << 20, 30))]
    for _ in range(count // 10 + 4):
        turns.append(turns[-1][:-5] + list(rng.integers(1, 1 << 20, rng.integers(6, 60))))
    assert_exact(twin.backend, problem(rng, group(rng, 45, rng.integers(1, 20, count)) + turns, heads=(4, 2)))


@pytest.mark.parametrize("widths", [(8, 8), (20, 12), (80, 80), (96, 128)])
def test_other_widths(widths, torch_twin):
    rng = np.random.default_rng(2)
    assert_exact(torch_twin.backend, problem(rng, group(rng, 70, [80, 9]), heads=(4, 2), widths=widths))


@pytest.mark.parametrize("options", [{}, {"window": 9}, {"softcap": 1.5, "sinks": True, "window": 600}])
def test_float32_and_any_width(portable, options):
    rng = np.random.default_rng(3)
    rows = group(rng, 1200, [70, 9]) + random_rows(rng, 6, 90)
    assert_exact(portable.backend, problem(rng, rows, (4, 2), (5, 300), np.float32, **options))


def test_the_kernels_say_once_what_they_leave_to_the_portable_backend(tuned):
    from grpo_jax.semantics.kernels.backends import _warn_once

    rng = np.random.default_rng(4)
    for more, reason in (({"dtype": np.float32}, "query is .*float32"), ({"widths": (320, 320)}, "they take heads of")):
        _warn_once.cache_clear()
        with pytest.warns(RuntimeWarning, match=reason):
            assert_exact(tuned.backend, given := problem(rng, group(rng, 5, [3, 4]), **more))
        assert_exact(tuned.backend, given)


def outputs_by_row(backend, rows, table, **options):
    """A token's operands depend on its id alone."""
    given = problem(np.random.default_rng(0), rows, (4, 2), (128, 128), **options)
    ids = given.tree.ids.numpy()
    (output,) = attended(backend, given._replace(operands=tuple(x[ids % len(x)] for x in table)), gradient=False)
    return [output[index[index >= 0]].tobytes() for index in given.tree.index.numpy()]


def matmul_in_float64(a, b, dtype, matmul=np.matmul):
    """For Pallas's interpreter. Unlike a GPU's, a CPU's float32 matmul rounds a row by its place in the tile."""
    return matmul(a, b, dtype=np.float64).astype(dtype)


@pytest.mark.parametrize("window", [None, 100])
def test_a_row_has_the_same_bits_in_any_batch(tuned, window, monkeypatch):
    if tuned.backend == "pallas":
        monkeypatch.setattr(np, "matmul", matmul_in_float64)
    rng = np.random.default_rng(5)
    table = [rng.standard_normal((997, heads, 128), np.float32).astype(BFLOAT16) for heads in (4, 2, 2)]
    row = list(rng.integers(2, 1 << 20, 1500 if ON_GPU else 290))
    forks = [[*row[:at], 1, 1, 1] for at in (1, 37, 128, 129, 191, len(row) - 1)]
    options = {"window": window, "size": 2 * len(row), "width": len(row) + 2}
    others = [[1]] * (len(forks) + 1)
    (alone, *_), (among, *_, inside) = (
        outputs_by_row(tuned.backend, rows, table, **options) for rows in ([row, *others], [row, *forks, row[:200]])
    )
    assert alone == among
    assert alone.startswith(inside)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_nothing_comes_from_another_branch_or_a_spare_token(twin, poison):
    """The first row's own tokens follow the prompt in the tree, and the last row goes on where another ends."""
    rng = np.random.default_rng(6)
    rows = sorted(group(rng, 75, [70, 5, 40]))
    given = problem(rng, [*rows, rows[2] + [7] * 9], size=230)
    (clean,), index = attended(twin.backend, given, gradient=False), given.tree.index.numpy()
    for row in range(3):
        kept = np.isin(np.arange(230), index[row])
        spoilt = tuple(np.where(kept[:, None, None], x, poison).astype(BFLOAT16) for x in given.operands)
        (found,) = attended(twin.backend, given._replace(operands=spoilt), gradient=False)
        assert found[kept].tobytes() == clean[kept].tobytes()
        assert np.isnan(found[: index.max() + 1][~kept[: index.max() + 1]].astype(np.float32)).all()
        assert not found[index.max() + 1 :].any()


def test_a_nan_in_a_value_reaches_the_tokens_that_see_it(twin):
    rng = np.random.default_rng(7)
    given = problem(rng, group(rng, 9, [4, 4]))
    given.operands[2][8] = np.nan
    assert np.isnan(attended(twin.backend, given, gradient=False)[0][8:].astype(np.float32)).all()


def test_large_scores_and_sinks(twin):
    rng = np.random.default_rng(8)
    given = problem(rng, group(rng, 40, [30, 3]), heads=(4, 1), sinks=True, scale=30.0)
    given.operands[3][:] = -np.inf, -1e4, 500.0, 1e4
    found = attended(twin.backend, given)
    assert all(np.isfinite(x.astype(np.float32)).all() for x in found)
    worst = errors(found, exact(given))
    assert max(worst["output"], worst["value"]) < 1e-2


@pytest.mark.parametrize(("rows", "size"), [([[], []], None), ([[], []], 5), ([[3]], None), ([[], [3, 4], [3, 4]], 3)])
def test_trees_of_few_or_no_tokens(twin, rows, size):
    given = problem(np.random.default_rng(9), rows, size=size, width=2, sinks=True)
    if any(rows):
        assert_exact(twin.backend, given)
    else:
        found = attended(twin.backend, given)
        assert found[0].shape == given.upstream.shape
        assert not any(x.any() for x in found)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [(12, 2), (8, 8)])
def test_a_large_tree_is_right_and_has_the_same_bits_from_run_to_run(tuned, heads):
    rng = np.random.default_rng(10)
    rows = group(rng, 2500, rng.integers(1, 900, 8)) + group(rng, 130, rng.integers(1, 2000, 8))
    given = problem(rng, rows, heads, (128, 128), sinks=True)
    first = assert_exact(tuned.backend, given)
    for _ in range(3):
        assert [x.tobytes() for x in attended(tuned.backend, given)] == [x.tobytes() for x in first]
