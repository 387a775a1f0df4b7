"""Tokens whose probability is within rounding of 1, from logits. Each row is held to its own size."""

import jax
import numpy as np
import pytest
from batches import expected, relative_error
from meshes import mesh_of
from twins import numpy

from grpo_jax.semantics.reference import Distribution

MARGINS = np.float32([[9, 13, 16], [20, 25, 45]])  # the action's logit, among normal ones


def confident(vocab):
    logits = np.random.default_rng(0).standard_normal((*MARGINS.shape, vocab), np.float32)
    ids = np.int32([[0, 1, vocab // 3], [vocab // 2, vocab - 2, vocab - 1]])
    np.put_along_axis(logits, ids[..., None], MARGINS[..., None], -1)
    return logits, ids


def assert_each_row(actual, wanted):
    assert max(map(relative_error, actual.reshape(MARGINS.size, -1), wanted.reshape(MARGINS.size, -1))) < 1e-4


@pytest.mark.parametrize("options", [{}, {"single_pass": True, "softcap": 60.0, "temperature": 0.9}], ids=str)
def test_the_loss(twin, options):
    logits, ids = confident(5000)
    case = {"policy_logits": logits, "action_ids": ids, "advantages": np.float32([1, -1]), **options}
    result, wanted = twin.loss(**case), expected(case)
    assert_each_row(result.logps, wanted.logps)
    assert_each_row(result.grad, wanted.grad)


def test_the_entropy(twin):
    (logits, ids), seeds = confident(1100), [np.zeros(MARGINS.shape), np.ones(MARGINS.shape)]
    (_, entropy), (grad,) = twin.pull("token_logps_and_entropy", ["logits"], seeds, logits=logits, action_ids=ids)
    assert_each_row(numpy(entropy), Distribution(logits).entropy)
    assert_each_row(grad, Distribution(logits).pullback(ids, *seeds))


def test_a_vocabulary_in_tiles(twin):
    logits, ids = confident(1024)
    layout = {} if twin.is_torch else {"mesh": mesh_of(1, 1, 1), "logits_spec": jax.P()}
    given = {"logits": logits, "action_ids": ids, "num_vocab_tiles": 4, **layout}
    logps, (grad,) = twin.pull("distributed_token_logps", ["logits"], [np.ones(MARGINS.shape)], **given)
    assert_each_row(numpy(logps), Distribution(logits).logps(ids))
    assert_each_row(grad, Distribution(logits).pullback(ids, 1.0))
