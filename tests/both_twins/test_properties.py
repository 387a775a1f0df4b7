"""Seeded random combinations of inputs and options, against the reference."""

import numpy as np
import pytest
import torch
from batches import batch, check, flat_supports, packed, random_supports, with_advantages, with_ref_logps, without
from surrogates import damped
from twins import BFLOAT16

from grpo_jax.semantics.formulas import terms


def random_case(seed):
    rng = np.random.default_rng(seed)

    def pick(*values):
        return values[rng.integers(len(values))]

    sequences, length, vocab = pick(2, 4), pick(1, 2, 3), pick(5, 64, 129, 1000, 2056, 4099)
    surrogate, normalizer = pick(*terms.SURROGATES, damped), pick("global_active_tokens", "per_sequence_then_mean")
    shapes = [(sequences,), (sequences, 1), (sequences, length)]
    more = pick({}, {}, {"support_ids": random_supports((sequences, length), vocab - 2, pick(3, 40), seed)})
    if surrogate is damped:
        more["extras"] = {"pull": pick(0.3, rng.random(pick(*shapes), np.float32))}
    case = batch(
        (sequences, length, vocab),
        seed,
        pick(np.float32, np.float32, np.float16, BFLOAT16),
        surrogate=surrogate,
        normalizer=normalizer,
        denominator=pick(None, 3.5),
        clip_eps=pick(0.2, (0.1, 0.3), (1.0, 4.0)),
        dual_clip=pick(None, 1.1) if surrogate == "clip" else None,
        sapo_tau=(0.7, 2.0) if surrogate == "sapo" else (1.0, 1.05),
        ratio_level="token" if surrogate is damped else pick("token", "token", "sequence", "sequence_token"),
        kl_estimator=pick(*terms.KL_ESTIMATORS) + pick("", "+"),
        kl_times_ratio=pick(False, True),
        kl_clamp=pick(None, 0.1),
        entropy_coef=pick(0.0, 0.05),
        return_entropy=pick(False, True),
        temperature=pick(1.0, 0.6, 1.7, 0.5 + rng.random(pick(*shapes), np.float32)),
        logit_scale=pick(1.0, 0.25, 1.5),
        softcap=pick(None, 3.0, 50.0),
        vocab_size=pick(None, vocab - 2),
        single_pass=pick(False, True),
        **more,
    )
    if pick(False, True):
        case["token_weights"] = 0.5 + rng.random(pick(*shapes), np.float32)
    if pick(False, True):
        case = with_advantages(case, rng.standard_normal(pick(*shapes), np.float32))
    if pick(False, False, True):
        del case["old_logps"]
    case = pick(
        case, with_ref_logps(case), without(case, "ref_logits", "beta", "kl_estimator", "kl_times_ratio", "kl_clamp")
    )
    case = packed(case) if pick(False, False, True) else case
    return flat_supports(case) if "support_ids" in case and pick(False, True) else case


@pytest.mark.parametrize("seed", range(8))
def test_random_combinations(twin, seed):
    check(twin, random_case(seed))


@pytest.mark.parametrize("first", [100, 300])
def test_many_more_where_nothing_compiles(torch_twin, first):
    compiles = torch_twin.backend == "triton" and torch.cuda.is_available()
    for seed in range(first, first + (100 if torch_twin.backend == "native" else 4 if compiles else 10)):
        check(torch_twin, random_case(seed))
