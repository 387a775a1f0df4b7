"""A temperature for each token, and a logit scale."""

import jax
import numpy as np
import pytest
from batches import assert_same_bits, batch, check, packed, with_ref_logps
from heads import HEAD, check_head, logits_of, make_case, make_head
from twins import Twin

EACH = np.linspace(0.5, 1.6, 12, dtype=np.float32).reshape(4, 3)


def with_junk_where_masked(case):
    junk = np.resize(np.float32([0, np.nan, -1]), (4, 3))
    return {**case, "temperature": np.where(case["completion_mask"], case["temperature"], junk)}


@pytest.mark.parametrize("single_pass", [False, True])
def test_each_token_s_own(twin, single_pass):
    case = batch(temperature=EACH, logit_scale=1.7, softcap=4.0, entropy_coef=0.1, single_pass=single_pass)
    check(twin, with_junk_where_masked(case))


# (options, the inputs that are trained)
ROUTES = {
    "single pass": ({"softcap": 8.0}, 2),
    "recomputed with an entropy bonus": ({"single_pass": False, "entropy_coef": 0.2}, 2),
    "frozen": ({"single_pass": False}, 1),
}


@pytest.mark.parametrize("route", ROUTES)
def test_through_the_head(twin, route):
    (options, trained), head = ROUTES[route], make_head(vocab=130)
    case = make_case(logits_of(head, False), temperature=EACH, logit_scale=0.6, chunk_tokens=8, **options)
    check_head(twin, head, with_junk_where_masked(case), HEAD[:trained], float32_logits=True)


def test_each_sequence_s_own_in_packed_rows(portable):
    check(portable, packed(batch(temperature=EACH[:, 0])))


def test_a_number_and_an_array_of_it_give_the_same_bits(twin):
    case = with_ref_logps(batch(temperature=0.7, logit_scale=1.3))
    number, *arrays = (twin.loss(**{**case, "temperature": t}) for t in (0.7, np.full((), 0.7), np.full(4, 0.7)))
    for result in arrays:
        assert_same_bits(result, number)


def test_a_schedule_compiles_nothing_in_eager_jax():
    twin, compiled = Twin("xla"), []

    def count(event, *arguments, **keywords):
        compiled.extend([event] * event.endswith("backend_compile_duration"))

    check(twin, batch((4, 3, 11), temperature=0.5))
    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        check(twin, batch((4, 3, 11), temperature=0.9))
        assert not compiled
        check(twin, batch((4, 3, 11), temperature=0.9, softcap=2.0))
        assert compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(count)


@pytest.mark.parametrize("value", [0.0, -1.0, np.nan, np.inf])
def test_an_active_one_must_be_positive(twin, value):
    case = {**batch(), "temperature": np.where(EACH[0, 0] == EACH, np.float32(value), EACH)}
    with pytest.raises(ValueError, match="temperature must be finite and above 0 at every active token"):
        twin.call("grpo_loss", **case, check=True)
    result = twin.loss(**case, check=False)
    assert np.isnan(result.loss) and np.isnan(result.grad[0, 0]).all() and np.isfinite(result.grad[1:]).all()


@pytest.mark.parametrize("more", [{}, {"support_ids": np.zeros((4, 3, 1), np.int32)}], ids=["dense", "supports"])
def test_an_unread_zero_reaches_a_head_s_loss(torch_twin, more):
    head = make_head(vocab=130)
    case = {**make_case(logits_of(head), check=False), "temperature": EACH * (EACH[0, 0] != EACH), **more}
    result = torch_twin.loss("linear_grpo_loss", HEAD[:1], **head, **case)
    assert np.isnan(result.loss) and np.isnan(result.grad.astype(float)).any(-1).sum() == 1


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"temperature": EACH[:, :2]}, r"temperature must have shape \[4, 3\]"),
        ({"logit_scale": 0.0}, "logit_scale must be a finite number above 0"),
    ],
)
def test_bad_options(portable, change, words):
    with pytest.raises(ValueError, match=words):
        portable.call("grpo_loss", **{**batch(), **change})
