"""A bfloat16 linear head whose logits are exact in float32, so that every matmul rounds them alike."""

import contextlib
import importlib
from unittest import mock

import ml_dtypes
import numpy as np
import torch
from batches import assert_logps, expected, logps_of, matching_score_ids, random_supports, relative_error
from surrogates import damped

BFLOAT16 = ml_dtypes.bfloat16
HEAD = ("hidden", "weight", "bias")
GRADIENT_BOUND = 6e-3  # three roundings to bfloat16


def float32_of(twin):
    return torch.float32 if twin.is_torch else np.float32


def bound_of(twin):
    return GRADIENT_BOUND * twin.rounding(BFLOAT16) / 2**-8


def make_head(shape=(4, 3), hidden_size=72, vocab=300, seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"hidden": (*shape, hidden_size), "weight": (vocab, hidden_size), "bias": (vocab,)}
    spreads = {"hidden": 1.0, "weight": 3 / hidden_size**0.5, "bias": 1.0}
    return {k: (np.round(64 * spreads[k] * rng.standard_normal(shapes[k])) / 64).astype(BFLOAT16) for k in HEAD}


def rounded_once(twin, arguments):
    """Without biases for XLA, which rounds a product before it adds one, as `hidden @ weight.T + bias` does."""
    return {name: x for name, x in arguments.items() if twin.backend != "xla" or not name.endswith("bias")}


def second_head(shape=(4, 3), vocab=300):
    return {f"ref_{name}": x for name, x in make_head(shape, 40, vocab, seed=1).items()}


def with_ref_logits(case, rounded=True):
    """For the float64 reference: any second head as the logits that give its distribution under the call's scale."""
    if "ref_hidden" not in case:
        return case
    logits = logits_of({name: case[f"ref_{name}"] for name in HEAD if f"ref_{name}" in case}, rounded)
    if "ref_softcap" in case:
        logits = np.tanh(logits * case["ref_logit_scale"] / case["ref_softcap"]) * case["ref_softcap"]
        logits = np.pad(logits / case["logit_scale"], [(0, 0), (0, 0), (0, 12)])
    return {**{k: x for k, x in case.items() if not k.startswith("ref_")}, "ref_logits": logits}


def logits_of(head, rounded=True):
    hidden, weight = (head[name].astype(np.float64) for name in HEAD[:2])
    logits = hidden @ weight.T + np.float64(head.get("bias", 0))
    return logits.astype(BFLOAT16).astype(np.float64) if rounded else logits


def make_case(logits, seed=0, **options):
    """The loss's other arguments: ragged, with ratios on both sides of the clip bounds."""
    rng, shape = np.random.default_rng(seed), logits.shape[:2]
    ids = options.pop("action_ids", rng.integers(options.get("vocab_size") or logits.shape[2], size=shape))
    mask = rng.random(shape) < 0.8
    mask[:, :1] = True
    logps = logps_of(logits, ids, options)
    return {
        "action_ids": ids.astype(np.int32),
        "completion_mask": mask,
        "old_logps": logps + 0.15 * rng.standard_normal(shape, np.float32),
        "ref_logps": logps + 0.15 * rng.standard_normal(shape, np.float32),
        "advantages": rng.standard_normal(shape[0], np.float32),
        **options,
    }


def sharded_routes(shape, vocab):
    """By name: (options, how many of `HEAD` are trained). Together they take every way through a sharded head."""
    each = np.linspace(0.6, 1.5, np.prod(shape), dtype=np.float32).reshape(shape)
    gspo = {"ratio_level": "sequence", "surrogate": "sapo"}
    return {
        "single pass": ({"chunk_tokens": 5, "softcap": 8.0, "vocab_size": vocab - vocab // 3, "temperature": each}, 3),
        "entropy bonus": ({"entropy_coef": 0.3, "beta": 0.1, "normalizer": "per_sequence_then_mean"}, 3),
        "recomputed": ({**gspo, "chunk_tokens": 3, "softcap": 8.0, "return_entropy": True}, 2),
        "one chunk": ({**gspo, "softcap": 8.0}, 3),
        "one chunk, entropy bonus": ({"single_pass": False, "entropy_coef": 0.3}, 2),
        "frozen": ({**gspo, "chunk_tokens": 3}, 1),
        "function": ({"surrogate": damped, "extras": {"pull": each}}, 2),
        "supports": ({"support_ids": random_supports(shape, vocab, 12), "entropy_coef": 0.3}, 3),
    }


def score_id_routes(shape, hidden_size, vocab):
    """Like `sharded_routes`, with a second head or score ids."""
    second = {f"ref_{name}": x for name, x in make_head(shape, hidden_size // 2, vocab, seed=1).items()}
    second |= {"ref_logps": None, "beta": 0.5, "vocab_size": vocab - vocab // 3}
    exact, further = {**second, "kl_estimator": "exact"}, matching_score_ids(shape, second["vocab_size"])
    return {
        "exact KL and score ids": ({**exact, **further, "chunk_tokens": 5, "softcap": 8.0}, 3),
        "forward KL, recomputed": ({**second, "kl_estimator": "exact_forward", "single_pass": False}, 2),
        "score ids, held": ({**second, **further, "single_pass": False}, 2),
        "exact KL on supports": ({**exact, "support_ids": random_supports(shape, second["vocab_size"], 12)}, 3),
    }


@contextlib.contextmanager
def walking(package):
    """Makes a twin's head walk the vocabulary, where a small one would go by chunks of tokens."""
    loops = importlib.import_module(f"{package.__name__}.sources.head")
    with (
        mock.patch.object(loops, "walk_bytes", return_value=0),
        mock.patch.object(loops, "walk", wraps=loops.walk) as walk,
    ):
        yield
    assert walk.called


def chain(head, of_logits):
    """The gradients of `HEAD`, from that of the logits."""
    hidden, weight = head["hidden"].astype(np.float64), head["weight"].astype(np.float64)
    return of_logits @ weight, np.einsum("btv,bth->vh", of_logits, hidden, optimize=True), of_logits.sum((0, 1))


def check_head(twin, head, case, wrt=HEAD, float32_logits=False, upstream=-3.0):
    """Runs the loss against the reference, with NaN in the masked hidden states, and returns the result."""
    wanted = expected(
        {**with_ref_logits(case, not float32_logits), "policy_logits": logits_of(head, rounded=not float32_logits)}
    )
    dirty = {**head, "hidden": np.where(case["completion_mask"][..., None], head["hidden"], BFLOAT16(np.nan))}
    dtype = float32_of(twin) if float32_logits else None
    result = twin.loss("linear_grpo_loss", wrt, upstream, **dirty, **case, logits_dtype=dtype)
    assert_logps(result.logps, wanted.logps)
    for name in ("loss", "kl", "approx_kl", "clip_fraction_low") + ("entropy",) * (result.entropy is not None):
        np.testing.assert_allclose(getattr(result, name), getattr(wanted, name), rtol=3e-5, atol=1e-5, err_msg=name)
    exact = dict(zip(HEAD, chain(head, upstream * wanted.grad), strict=True))
    for name, actual in zip(wrt, result.grads, strict=True):
        assert actual.dtype == head[name].dtype
        assert (error := relative_error(actual, exact[name])) < bound_of(twin), (name, error)
    return result
