"""Sampling supports, from logits and from the head, against the dense loss on logits at -inf outside them."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from batches import (
    assert_logps,
    assert_matches,
    assert_same_bits,
    batch,
    check,
    expected,
    flat_supports,
    packed,
    random_supports,
    relative_error,
    with_ref_logps,
    without,
)
from heads import HEAD, bound_of, chain, check_head, logits_of, make_case, make_head
from torch.utils._python_dispatch import TorchDispatchMode
from twins import BFLOAT16, DEVICE, numpy, step

from grpo_jax.semantics.kernels.support import RUN
from grpo_jax.semantics.reference import Distribution, supported_columns

SUPPORTS = random_supports((4, 3), 35)
OPTIONS = {"temperature": np.float32([0.7, 1, 1.2, 2]), "softcap": 8.0, "vocab_size": 35, "entropy_coef": 0.2}


def supported_case(**options):
    return batch(**{"support_ids": SUPPORTS, **OPTIONS, **options})


def test_only_the_listed_columns_count_or_are_read(twin):
    case = supported_case()
    inside = supported_columns(case["action_ids"], 37, SUPPORTS)
    dense = {name: np.where(inside, case[name], -np.inf) for name in ("policy_logits", "ref_logits")}
    junk = {name: np.where(inside, case[name], np.float32(np.nan)) for name in dense}
    junk["support_ids"] = np.where(case["completion_mask"][..., None], SUPPORTS, 999)
    assert_matches(twin.loss(**{**case, **junk}), expected({**without(case, "support_ids"), **dense}))


def test_order_repeats_padding_and_layout_change_no_bit(twin):
    case = supported_case()
    shuffled = np.random.default_rng(0).permuted(np.concatenate([SUPPORTS, case["action_ids"][..., None]], -1), axis=-1)
    other = flat_supports({**case, "support_ids": np.tile(shuffled, 2)})
    assert_same_bits(twin.loss(**other), twin.loss(**case))


def test_packed_rows_and_an_offset(portable):
    case = supported_case()
    check(portable, packed(case))
    check(portable, flat_supports(packed(case)))
    wide = {name: np.pad(case[name], [(0, 0), (2, 1), (0, 0)]) for name in ("policy_logits", "ref_logits")}
    check(portable, {**case, **wide, "logits_offset": 2})


def test_the_gradient_in_place_of_the_logits(torch_twin):
    given = torch_twin.convert(case := supported_case(inplace_backward=True))
    result = step(torch_twin, given)
    assert_matches(result, expected(case))
    np.testing.assert_array_equal(numpy(given["policy_logits"]), result.grad)


@pytest.mark.parametrize(("layout", "float32_logits"), [(dict, False), (flat_supports, True)], ids=["padded", "flat"])
def test_the_head_takes_no_matmul(twin, layout, float32_logits):
    head = make_head(vocab=37)
    case = make_case(logits_of(head), support_ids=SUPPORTS, beta=0.1, logit_scale=0.5, **OPTIONS)
    result = check_head(twin, head, layout(case), HEAD, float32_logits)
    assert result.provenance["matmuls"] == 0


def test_a_long_support_and_an_id_that_is_in_every_support(twin):
    """Both have more terms than a run, and start inside one."""
    size = RUN * 2 + 9
    head, rng = without(make_head((1, size), 8, size), "bias"), np.random.default_rng(0)
    ids, seeds = rng.integers(3, size=(1, size), dtype=np.int32), np.zeros((1, 1, size))
    supports = np.full((1, size, size), -1, np.int32)
    supports[..., 0], supports[0, 5], seeds[:] = 4, np.arange(size), rng.standard_normal(size)
    policy = Distribution(logits_of(head), support=supported_columns(ids, size, supports))
    given = flat_supports({**head, "action_ids": ids, "support_ids": supports})
    logps, grads = twin.pull("linear_token_logps", HEAD[:2], seeds, **given)
    assert_logps(numpy(logps), policy.logps(ids))
    of_hidden, of_weight, _ = chain(head, policy.pullback(ids, seeds[0]))
    for actual, exact in ((grads[0][0, 5], of_hidden[0, 5]), (grads[1][4], of_weight[4]), (grads[1], of_weight)):
        assert relative_error(actual, exact) < bound_of(twin)


def test_the_portable_loops_take_a_few_entries_at_a_time(portable, monkeypatch):
    kernels = portable.package.kernels
    loaded = kernels.BACKENDS.load(portable.backend, kernels.BACKENDS.default_device())
    if portable.is_torch:
        monkeypatch.setattr(kernels.native, "CPU_BLOCK_ELEMENTS", 7 * 9)
    else:
        monkeypatch.setattr(loaded, "block_elements", 7 * 9)
    head = make_head(hidden_size=9, vocab=38)
    check_head(portable, head, make_case(logits_of(head), support_ids=SUPPORTS))


def test_scoring_from_a_frozen_head_with_an_offset(portable):
    head, seeds = make_head(vocab=37), np.random.default_rng(0).random((2, 4, 3))
    ids = make_case(logits_of(head))["action_ids"]
    policy = Distribution(logits_of(head), support=supported_columns(ids, 37, SUPPORTS))
    master = {"weight": head["weight"].astype(np.float32), "hidden": np.pad(head["hidden"], [(0, 0), (1, 1), (0, 0)])}
    given = {**head, **master, "action_ids": ids, "support_ids": SUPPORTS, "logits_offset": 1}
    (logps, entropy), (grad,) = portable.pull("linear_token_logps_and_entropy", HEAD[:1], seeds, **given)
    assert_logps(numpy(logps), policy.logps(ids))
    assert_logps(numpy(entropy), policy.entropy)
    exact = np.pad(chain(head, policy.pullback(ids, *seeds))[0], [(0, 0), (1, 1), (0, 0)])
    assert grad.dtype == BFLOAT16 and relative_error(grad, exact) < bound_of(portable)


def test_a_token_that_could_only_be_itself_is_certain(portable):
    case = batch()
    given = {"logits": case["policy_logits"], "action_ids": case["action_ids"]}
    logps, (grad,) = portable.pull(
        "token_logps", ["logits"], [np.ones((4, 3))], **given, support_ids=given["action_ids"][..., None]
    )
    assert not numpy(logps).any() and not grad.any()


def test_no_tokens(portable):
    head, none = make_head((2, 0)), np.zeros((2, 0, 3), np.int32)
    given = {"action_ids": none[..., 0], "support_ids": none, "advantages": np.ones(2, np.float32)}
    result = portable.loss("linear_grpo_loss", HEAD, **head, **given)
    assert result.loss == 0 and [grad.shape for grad in result.grads] == [x.shape for x in head.values()]


def test_nothing_active_and_no_ids(portable):
    nothing = {
        "support_ids": np.zeros(0, np.int32),
        "support_offsets": [0] * 13,
        "completion_mask": np.zeros((4, 3), bool),
    }
    result = portable.loss(**{**with_ref_logps(batch()), **nothing})
    assert result.loss == 0 and not result.grad.any()


def test_the_values_that_trl_computed(portable):
    golden = dict(np.load(Path(__file__).parents[1] / "golden/functions/trl_supports.npz"))
    given = {name: golden[name] for name in (*HEAD, "action_ids", "support_ids")}
    options = json.loads(golden["meta"].item())["options"]
    logps, grads = portable.pull("linear_token_logps", HEAD, [golden["seeds"]], **given, **options)
    assert_logps(numpy(logps), golden["logps"])
    assert all(relative_error(grad, golden[f"{name}_grad"]) < 2e-5 for name, grad in zip(HEAD, grads, strict=True))


def with_bad_supports(case):
    case["support_ids"] = SUPPORTS.copy()
    case["support_ids"][0, 0], case["support_ids"][1, 0, 0], case["support_ids"][2, 0, 1] = -1, 35, -100
    return case


@pytest.mark.parametrize("layout", [dict, flat_supports], ids=["padded", "flat"])
def test_an_unread_bad_support_is_an_invalid_action(twin, layout):
    result = twin.loss(**layout(with_bad_supports(supported_case())), check=False)
    broken = np.isnan(result.grad[..., :35])
    assert result.invalid_actions == 3 and np.isnan(result.loss)
    assert broken[:3, 0].all() and broken.sum() == 3 * 35


def test_an_unread_bad_support_reaches_the_head_s_gradients(portable):
    head = make_head(vocab=37)
    case = with_bad_supports(make_case(logits_of(head), vocab_size=35, check=False))
    result = portable.loss("linear_grpo_loss", HEAD, **head, **case)
    of_hidden, of_weight, of_bias = (np.isnan(grad.astype(float)) for grad in result.grads)
    assert of_hidden[:3, 0].all() and of_hidden.sum() == 3 * 72 and of_weight.any() and of_bias.any()


def test_unread_offsets_that_fall_make_every_token_invalid(portable):
    case = flat_supports(supported_case())
    case["support_offsets"][5] = 0
    result = portable.loss(**case, check=False)
    assert np.isnan(result.loss) and result.invalid_actions == case["completion_mask"].sum()


FLAT = flat_supports({"support_ids": SUPPORTS})


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"support_ids": np.where(np.arange(4)[:, None, None] == 2, -1, SUPPORTS)}, ValueError, r"\[2, 0\].*no id"),
        ({"support_ids": SUPPORTS + 35}, ValueError, r"support_ids has an id outside the vocabulary \[0, 35\)"),
        ({"support_ids": SUPPORTS[:, :2]}, ValueError, r"support_ids must have shape \[4, 3, K\]"),
        ({"support_ids": FLAT["support_ids"]}, ValueError, "Flat ids need support_offsets"),
        ({"support_ids": SUPPORTS * 1.0}, TypeError, "support_ids must have an integer dtype"),
        ({"support_offsets": FLAT["support_offsets"]}, ValueError, "support_ids must be flat"),
        ({**FLAT, "support_ids": None}, ValueError, "Pass both"),
        ({**FLAT, "support_offsets": FLAT["support_offsets"][1:]}, ValueError, "must have 13 entries"),
        ({**FLAT, "support_offsets": (FLAT["support_offsets"] + 3).tolist()}, ValueError, "must never fall, and lie"),
    ],
)
def test_bad_supports(portable, change, error, words):
    with pytest.raises(error, match=words):
        portable.call("grpo_loss", **{**supported_case(), **change}, check=True)


def test_a_float32_weight_is_rounded_where_it_is_read(twin):
    head = make_head(vocab=1003)
    case = make_case(logits_of(head), support_ids=SUPPORTS)
    master = {**head, "weight": head["weight"].astype(np.float32) * np.float32(1 + 2**-10)}  # which rounds to it
    actual, wanted = (twin.loss("linear_grpo_loss", HEAD, **given, **case) for given in (master, head))
    assert_same_bits(actual, wanted, ("loss", "logps", "grad"))
    exact = chain(head, expected({**case, "policy_logits": logits_of(head)}).grad)[1]
    assert actual.grads[1].dtype == np.float32 and relative_error(actual.grads[1], exact) < 2e-5


def test_under_autocast_the_whole_weight_is_never_cast(torch_twin):
    head = make_head(vocab=1003)
    case, casts = make_case(logits_of(head), support_ids=SUPPORTS), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            out = function(*arguments, **keywords or {})
            if getattr(out, "dtype", None) == torch.bfloat16:
                casts.append(out.numel())
            return out

    with torch.autocast(DEVICE.type, torch.bfloat16), Watch():
        torch_twin.loss("linear_grpo_loss", HEAD, **{name: x.astype(np.float32) for name, x in head.items()}, **case)
    assert head["hidden"].size <= max(casts) < head["weight"].size / 10


def test_in_jax_the_whole_weight_is_never_cast(jax_twin):
    head = make_head(vocab=1003)
    case = make_case(logits_of(head), support_ids=SUPPORTS)
    step = jax.grad(lambda x, w: jax_twin.call("linear_grpo_loss", hidden=x, weight=w, **case).loss, (0, 1))
    program = str(jax.make_jaxpr(step)(head["hidden"], head["weight"].astype(np.float32)))
    assert "f32[1003," in program and "bf16[1003," not in program
