"""Seeded random combinations of an exact KL and score ids with the other options, against the reference."""

import numpy as np
import pytest
from batches import batch, check, flat_supports, matching_score_ids, packed, random_supports, with_advantages, without
from heads import BFLOAT16, HEAD, check_head, logits_of, make_case, make_head, rounded_once, second_head


def picker(rng):
    return lambda *values: values[rng.integers(len(values))]


def random_options(rng, shape, vocab):
    """An exact KL, score ids, or both."""
    pick = picker(rng)

    def positive():
        return 0.5 + rng.random(pick(shape[:1], (shape[0], 1), shape), np.float32)

    exact, further = pick((True, False), (True, False), (False, True), (True, True))
    options = {
        "beta": pick(0.5, 2.0),
        "kl_estimator": pick("exact", "exact_forward") if exact else pick("k1", "k2", "k3+"),
        "kl_clamp": pick(None, 0.12, 5.0),
        "normalizer": pick("global_active_tokens", "per_sequence_then_mean"),
        "denominator": pick(None, 3.5),
        "entropy_coef": pick(0.0, 0.0, 0.05),
        "temperature": pick(1.0, 0.6, positive()),
        "logit_scale": pick(1.0, 0.25, 1.5),
        "softcap": pick(None, 3.0, 50.0),
        "vocab_size": pick(None, vocab - 2),
        "single_pass": pick(False, True),
        "token_weights": pick(None, positive(), np.float32(np.arange(shape[0]) % 2 == 0)),
    }
    if further:
        return options | matching_score_ids(shape, vocab - 2, pick(1, 4, 70))
    options |= {"surrogate": pick("clip", "cispo", "sapo"), "ratio_level": pick("token", "sequence", "sequence_token")}
    return options | pick({}, {}, {"support_ids": random_supports(shape, vocab - 2, pick(3, 40))})


def check_from_logits(twin, seed):
    pick = picker(rng := np.random.default_rng(seed))
    shape, vocab = (pick(2, 4), pick(1, 2, 3)), pick(5, 64, 129, 1000, 2056, 4099)
    case = batch((*shape, vocab), seed, pick(np.float32, np.float32, BFLOAT16), **random_options(rng, shape, vocab))
    case = pick(case, with_advantages(case), without(case, "rewards", "samples_per_prompt", "old_logps"))
    case |= pick({}, {"inplace_backward": True}) if twin.is_torch else {}
    case = pick(case, case, packed(case))
    check(twin, flat_supports(case) if "support_ids" in case and pick(False, True) else case)


def check_from_a_head(twin, seed):
    pick = picker(rng := np.random.default_rng(seed))
    shape, vocab = (pick(2, 4), pick(2, 3)), pick(40, 300)
    head = rounded_once(twin, make_head(shape, pick(16, 72), vocab, seed))
    case = make_case(logits_of(head), seed, **random_options(rng, shape, vocab), chunk_tokens=pick(None, 1, 5))
    case["advantages"][1:] *= pick(0, 1)
    case = without(case, "ref_logps") | rounded_once(twin, second_head(shape, vocab))
    trained = [name for name in pick(HEAD, HEAD[:2], HEAD[:1], HEAD[1:]) if name in head]
    check_head(twin, head, case, trained, float32_logits=pick(False, False, True))


@pytest.mark.parametrize("checked", [check_from_logits, check_from_a_head], ids=["logits", "head"])
def test_random_combinations(twin, checked):
    for seed in range(100 if twin.backend == "native" else 2):
        checked(twin, seed)
