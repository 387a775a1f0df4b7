"""`group_advantages`, and the rewards that break the usual formula."""

import itertools

import jax
import numpy as np
import pytest
import torch
from twins import numpy
from xla_options import fully_optimised

import grpo_jax
from grpo_jax.semantics import reference
from grpo_jax.semantics.formulas.advantages import DEFAULT_SCALING

GROUPINGS = [
    {"samples_per_prompt": 3},
    {"group_boundaries": [0, 1, 5, 9]},
    {"group_ids": np.array([7, -2, 7, 3, -2, 7, 3, 3, 9])},
]
OPTIONS = [
    {},
    {"ddof": 1, "eps": 1e-4, "eps_mode": "add"},
    {"std": "batch", "ddof": 1, "nan_policy": "omit"},
    {"std": None, "leave_one_out": True, "nan_policy": "omit"},
]


def advantages(twin, rewards, **groups):
    result = twin.call("grpo_loss_from_logps", logps=np.zeros((len(rewards), 1), np.float32), rewards=rewards, **groups)
    return np.array(result.advantages.tolist())


@pytest.mark.parametrize(("grouping", "options"), list(itertools.product(GROUPINGS, OPTIONS)))
def test_options(portable, grouping, options):
    rewards = np.random.default_rng(0).standard_normal(9, np.float32)
    rewards[2] = np.nan
    wanted = reference.group_advantages(rewards, **grouping, **options)
    assert np.isnan(wanted).any() == ("nan_policy" not in options) and np.nanmax(wanted) > 0.1
    actual = portable.values("group_advantages", rewards=rewards, **grouping, **options)
    np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-6)


def test_labels_may_be_strings(portable):
    actual = portable.values("group_advantages", rewards=np.array([1.0, 5.0, 3.0, 4.0]), group_ids=["b", "a", "b", "a"])
    assert actual.tolist() == [-1, 1, 1, -1]


def test_equal_rewards_give_exactly_zero(twin):
    assert not advantages(twin, np.full(8, 10.1, np.float32), samples_per_prompt=8).any()


@pytest.mark.parametrize("rewards", [np.float32([1e4, 1e4 + 1] * 4), np.int64([3, 4] * 4), np.array([False, True] * 4)])
def test_large_integer_and_boolean_rewards(twin, rewards):
    assert advantages(twin, rewards, samples_per_prompt=8).tolist() == [-1, 1] * 4


def test_a_group_of_5000_and_a_group_of_one(twin):
    """On the backend itself: Triton's interpreter would take minutes over 5,001 sequences of the objective."""
    rewards = 100 + np.random.default_rng(0).standard_normal(5001, np.float32)
    given = twin.array(rewards), 0, twin.array(np.array([0, 5000, 5001])), DEFAULT_SCALING
    actual = numpy(twin.kernels.advantages(*given))
    np.testing.assert_allclose(actual, reference.group_advantages(rewards, group_boundaries=[0, 5000, 5001]), atol=2e-6)
    assert actual[-1] == 0


@pytest.mark.parametrize("boundaries", [[0, 1, 4], [0, 3, 2, 4], [1, 4], [0, 2, 9], [0, 2]])
def test_boundaries_that_are_not_read_give_nan_if_they_are_wrong(twin, boundaries):
    rewards = np.float32([0, 1, 2, 5])
    actual = advantages(twin, rewards, group_boundaries=np.array(boundaries), check=False)
    wanted = reference.group_advantages(rewards, group_boundaries=[0, 1, 4]) if boundaries == [0, 1, 4] else np.nan
    np.testing.assert_allclose(actual, wanted, rtol=1e-6)


def test_xla_does_not_overwrite_a_group_that_it_is_still_summing():
    """With constant boundaries, its CPU compiler would fuse the scan into the subtraction, in place."""
    rewards, groups = np.random.default_rng(0).standard_normal(8, np.float32), {"group_boundaries": (0, 3, 8)}
    actual = jax.jit(lambda x: grpo_jax.group_advantages(x, **groups), compiler_options=fully_optimised())(rewards)
    np.testing.assert_allclose(actual, reference.group_advantages(rewards, **groups), atol=1e-6)


WIDE = {
    "int64 past float32": np.int64([0, 1] * 2) + 2**24,
    "int64 past int32": np.int64([0, 1] * 2) - 2**45,
    "int32": np.int32([0, 1] * 2) + (2**31 - 2),
    "uint32": np.uint32([0, 1] * 2) + np.uint32(2**32 - 2),
    "float64": np.float64([0, 1] * 2) + 1e9,
    "float64 across a power of two": np.float64([-0.5, 0.5] * 2) + 2.0**40,
}


@pytest.mark.parametrize("rewards", WIDE.values(), ids=WIDE)
def test_rewards_keep_the_digits_that_float32_lacks(twin, rewards):
    given = twin.array(rewards) if twin.is_torch or rewards.itemsize == 4 else rewards  # jnp.asarray would round
    logps = twin.array(np.zeros((4, 1), np.float32))
    result = twin.package.grpo_loss_from_logps(logps, rewards=given, samples_per_prompt=4, backend=twin.backend)
    assert result.advantages.tolist() == [-1, 1] * 2
    for options in ({"group_ids": [5, 5, 3, 3]}, {"group_boundaries": [0, 2, 4], "std": "batch", "nan_policy": "omit"}):
        assert twin.package.group_advantages(given, **options).tolist() == [-1, 1] * 2


@pytest.mark.parametrize(
    "labels",
    [
        [1, "1", 1, "1"],
        [("a", 0), ("a", 1), ("a", 0), ("a", 1)],
        [(1,), 1, (1,), 1],
        [2**70, 2**70 + 1, 2**70, 2**70 + 1],
        np.array([2**32, 0, 2**32, 0]),
        np.array([1, "1", 1, "1"], object),
        list(torch.tensor([7, 8, 7, 8])),
    ],
    ids=["1 and '1'", "tuples", "a tuple and its item", "huge", "int64", "objects", "scalar tensors"],
)
def test_labels_that_differ_make_different_groups(portable, labels):
    rewards = portable.array(np.float32([1, 5, 3, 4]))
    assert portable.package.group_advantages(rewards, group_ids=labels).tolist() == [-1, 1, 1, -1]
