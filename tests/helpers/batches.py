"""Seeded inputs, and comparisons with the float64 reference that a zero gradient would fail."""

import numpy as np
from surrogates import matching

from grpo_jax.semantics import reference

SOFTMAX = ("temperature", "softcap", "vocab_size", "logit_scale")
PER_TOKEN = ("policy_logits", "ref_logits", "action_ids", "old_logps", "completion_mask", "ref_logps", "support_ids")
FIGURES = (
    *("loss", "policy_loss", "kl", "approx_kl", "clip_fraction_low", "clip_fraction_high", "advantages"),
    *("per_sequence_policy", "per_sequence_kl", "per_sequence_active_tokens"),
)


def logps_of(logits, ids, options):
    softmax = {name: options[name] for name in SOFTMAX if name in options}
    if np.ndim(softmax.get("temperature")) == 1:
        softmax["temperature"] = softmax["temperature"][:, None]
    if "support_ids" in options:
        softmax["support"] = reference.supported_columns(ids, logits.shape[-1], options["support_ids"])
    return reference.Distribution(logits, **softmax).logps(ids).astype(np.float32)


def random_supports(shape, vocab, slots=6, seed=0):
    """Padded anywhere, with repeats, and never empty. The action may or may not be listed."""
    rng = np.random.default_rng(seed)
    ids = np.minimum(rng.zipf(1.3, (*shape, slots)) - 1, rng.integers(vocab, size=(*shape, slots)))
    return np.where((rng.random(ids.shape) < 0.3) & (np.arange(slots) != slots // 2), -1, ids).astype(np.int32)


def random_score_ids(shape, vocab, count, seed=0):
    """With repeats, and with -1 anywhere."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(vocab, size=(*shape, count), dtype=np.int32)
    return np.where(rng.random(ids.shape) < 0.2, -1, np.where(rng.random(ids.shape) < 0.3, ids[..., -1:], ids))


def matching_score_ids(shape, vocab, count=5):
    """The keywords of a loss whose surrogate function reads score ids."""
    target = np.random.default_rng(1).standard_normal((*shape, count), np.float32) - 5
    return {"surrogate": matching, "score_ids": random_score_ids(shape, vocab, count), "extras": {"target": target}}


def flat_supports(case):
    """The padding is dropped, and a few ids lie before the first token's and after the last one's."""
    listed = case["support_ids"] != -1
    offsets = 2 + np.concatenate([[0], listed.sum(-1).cumsum()]).astype(np.int32)
    return {
        **case,
        "support_ids": np.pad(case["support_ids"][listed], 2, constant_values=-7),
        "support_offsets": offsets,
    }


def batch(shape=(4, 3, 37), seed=0, dtype=np.float32, **options):
    """`grpo_loss`'s arguments: ragged with holes, with ratios on both sides of both clip bounds."""
    rng = np.random.default_rng(seed)
    logits = (2 * rng.standard_normal(shape, np.float32)).astype(dtype)
    ids = rng.integers(options.get("vocab_size") or shape[2], size=shape[:2], dtype=np.int32)
    mask = rng.random(shape[:2]) < 0.75
    mask[:, :1] = True
    return {
        "policy_logits": logits,
        "ref_logits": (logits + 0.5 * rng.standard_normal(shape, np.float32)).astype(dtype),
        "action_ids": ids,
        "old_logps": logps_of(logits, ids, options) + 0.3 * rng.standard_normal(shape[:2], np.float32),
        "rewards": rng.standard_normal(shape[0], np.float32),
        "completion_mask": mask,
        "samples_per_prompt": 2,
        "beta": 0.1,
        **options,
    }


def without(case, *names):
    return {name: value for name, value in case.items() if name not in names}


def with_advantages(case, advantages=None):
    if advantages is None:
        advantages = reference.group_advantages(case["rewards"], samples_per_prompt=2).astype(np.float32)
    return {**without(case, "rewards", "samples_per_prompt"), "advantages": advantages}


def with_ref_logps(case):
    return {**without(case, "ref_logits"), "ref_logps": logps_of(case["ref_logits"], case["action_ids"], case)}


def packed(case, spare=2):
    """The active tokens end to end, then `spare` rows of junk that no sequence owns."""
    mask = case["completion_mask"] != 0

    def pack(x):
        junk = np.full((spare, *x.shape[2:]), -100 if x.dtype.kind == "i" else np.nan, x.dtype)
        return np.concatenate([x[mask], junk])

    def packed_value(x):
        return x if np.ndim(x) == 0 else pack(x) if x.shape[:2] == mask.shape else x.reshape(-1, 1)

    out = without(case, "completion_mask")
    for name, value in out.items():
        if name in PER_TOKEN or name in ("advantages", "token_weights", "temperature", "score_ids"):
            out[name] = packed_value(value)
        elif name == "extras":
            out[name] = {key: packed_value(x) for key, x in value.items()}
    return {**out, "cu_seqlens": np.concatenate([[0], mask.sum(1).cumsum()]).astype(np.int32)}


def expected(case):
    return reference.grpo_loss(**without(case, "single_pass", "inplace_backward", "check", "chunk_tokens"))


def relative_error(actual, wanted):
    assert actual.shape == wanted.shape
    assert np.linalg.norm(wanted) > 0, "nothing to compare with"
    return np.linalg.norm(actual.astype(np.float64) - wanted) / np.linalg.norm(wanted)


def assert_logps(actual, wanted):
    np.testing.assert_allclose(actual, wanted, rtol=1e-6, atol=2e-5)


def assert_matches(actual, wanted, rounding=2e-5):
    assert_logps(actual.logps, wanted.logps)
    for name in FIGURES + ("entropy",) * (actual.entropy is not None):
        np.testing.assert_allclose(getattr(actual, name), getattr(wanted, name), rtol=3e-5, atol=1e-5, err_msg=name)
    assert relative_error(actual.grad, wanted.grad) <= rounding


def check(twin, case):
    """Runs a case against the reference, and returns the result."""
    actual, logits = twin.loss(**case), case["policy_logits"]
    assert actual.grad.dtype == logits.dtype and actual.provenance["backend"] == twin.backend
    assert_matches(actual, expected(case), twin.rounding(logits.dtype))
    return actual


def assert_same_bits(actual, wanted, names=("loss", "logps", "per_sequence_policy", "per_sequence_kl", "grad")):
    for name in names:
        assert not np.isnan(getattr(wanted, name).astype(np.float32)).any(), name
        np.testing.assert_array_equal(getattr(actual, name), getattr(wanted, name), err_msg=name)
