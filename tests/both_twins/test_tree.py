"""`token_tree` against a tree built from its definition."""

import jax
import numpy as np
import pytest
import torch

import grpo_jax
import grpo_torch

PACKAGES = {"jax": (grpo_jax, np.asarray), "torch": (grpo_torch, torch.as_tensor)}


@pytest.fixture(params=PACKAGES)
def token_tree(request):
    package, convert = PACKAGES[request.param]

    def call(*arrays, **keywords):
        tree = package.token_tree(*(convert(x) for x in arrays), **keywords)
        assert isinstance(tree, package.TokenTree)
        return tree._make(map(np.asarray, tree))

    return call


def prefixes_of(tree, count):
    """Each token with all that it attends to."""
    j, i = np.arange(count), np.arange(count)[:, None]
    return [tuple(tree.ids[:count][seen]) for seen in (j <= i) & (i < tree.ends[:count])]


@pytest.mark.parametrize("seed", range(20))
def test_each_distinct_prefix_stands_once(token_tree, seed):
    """Two ids make equal rows, and rows that start others, common."""
    rng = np.random.default_rng(seed)
    ids, mask = rng.choice([0, 300], (7, 6)), rng.random((7, 6)) < rng.choice([0.3, 0.8, 1.0])
    tree = token_tree(ids, mask)
    prefixes = prefixes_of(tree, len(tree.ids))
    wanted = {tuple(row[flags][: n + 1]) for row, flags in zip(ids, mask, strict=True) for n in range(flags.sum())}
    assert prefixes == sorted(wanted)  # which is a depth-first order
    assert tree.positions.tolist() == [len(prefix) - 1 for prefix in prefixes]
    assert ((tree.index == -1) == ~mask).all()
    for row, column in np.argwhere(mask):
        assert prefixes[tree.index[row, column]] == tuple(ids[row, : column + 1][mask[row, : column + 1]])


def test_a_size_adds_tokens_that_see_only_themselves(token_tree):
    ids = np.array([[5, 6, 7], [5, 6, 8]])
    tree, exact = token_tree(ids, size=6), token_tree(ids, size=4)
    assert prefixes_of(tree, 6) == [*prefixes_of(exact, 4), (0,), (0,)]
    assert (tree.index == exact.index).all()
    with pytest.raises(ValueError, match="size=3 is too small for the 4 tokens"):
        token_tree(ids, size=3)


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_no_tokens(token_tree, shape):
    tree = token_tree(np.zeros(shape, int))
    assert (tree.ids.shape, tree.index.shape) == ((0,), shape)


@pytest.mark.parametrize(
    ("arrays", "error", "message"),
    [
        ([[1, 2]], ValueError, r"input_ids must have shape \[B, L\]"),
        ([[[1.0]]], TypeError, "input_ids must have an integer dtype"),
        ([[[1, 2]], [[1]]], ValueError, "attention_mask must have shape"),
        ([[[1, 2]], [[1, 2]]], ValueError, "attention_mask must hold only 0 and 1"),
    ],
)
def test_bad_input(token_tree, arrays, error, message):
    with pytest.raises(error, match=message):
        token_tree(*arrays)


def test_it_cannot_be_traced():
    with pytest.raises(ValueError, match="outside compiled code"):
        jax.jit(grpo_jax.token_tree)(np.ones((2, 2), int))
