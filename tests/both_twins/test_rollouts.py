"""The rollouts' weights and metrics, and `combine_metrics`. None has a kernel, so each twin is tested once."""

import doctest
import functools
import importlib
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import eight_devices, mesh_of
from twins import BFLOAT16, DEVICE, Twin, numpy, tensor

import grpo_jax
import grpo_torch

LEVELS, BOUNDS = ("token", "sequence", "sequence_mean"), (0.8, 1.25)
OFFSETS = [0, 5, 5, 12, 17, 21]  # of 24 tokens: one sequence is empty, and three tokens are spare


def right_weights(logps, sampler_logps, mask, *, bounds, level="token", mode="truncate", cu_seqlens=None):
    """In float64, a sequence at a time."""
    low, high = bounds[0] or 0, np.inf if bounds[1] is None else bounds[1]
    ours, theirs, weights = logps.astype(np.float64).ravel(), sampler_logps.ravel(), np.zeros(logps.size)
    for start, end in pairwise(range(0, logps.size + 1, logps.shape[-1]) if cu_seqlens is None else cu_seqlens):
        own = start + np.flatnonzero(mask.ravel()[start:end])
        ratios = np.where(np.isnan(theirs[own]), 1, np.exp(ours[own] - theirs[own]))
        if level != "token" and len(own):
            ratios[:] = ratios.prod() ** (1 if level == "sequence" else 1 / len(own))
        weights[own] = ratios.clip(low, high) if mode == "truncate" else ratios * (low <= ratios) * (ratios <= high)
    return weights.reshape(logps.shape)


def rollout(shape=(4, 6)):
    """Masked tokens hold junk, and the last six are all masked unless the tokens are packed."""
    rng = np.random.default_rng(9)
    logps, mask = -3 * rng.random(shape, np.float32), rng.random(shape) < 0.8
    sampler_logps = logps + 0.4 * rng.standard_normal(shape, np.float32)
    if len(shape) == 2:
        mask[-1] = False
    logps[~mask] = np.resize([np.nan, np.inf, -np.inf], (~mask).sum())
    return logps, sampler_logps, mask


def weights_of(twin, *arrays, **keywords):
    return numpy(twin.package.rollout_weights(*map(twin.array, arrays), **twin.convert(keywords)))


def assert_weights(actual, wanted):
    assert actual.dtype == np.float32 and actual.shape == wanted.shape and wanted.any()
    np.testing.assert_allclose(numpy(actual), wanted, rtol=2e-6)


@pytest.mark.parametrize("mode", ["truncate", "mask"])
@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("cu_seqlens", [None, OFFSETS], ids=["padded", "packed"])
def test_weights(cu_seqlens, level, mode):
    arrays = rollout((24,) if cu_seqlens else (4, 6))
    options = {"bounds": BOUNDS, "level": level, "mode": mode, "cu_seqlens": cu_seqlens}
    wanted = right_weights(*arrays, **options)
    assert not np.allclose(wanted, right_weights(*arrays, **{**options, "bounds": (None, None)}))
    assert_weights(weights_of(Twin("native"), *arrays, **options), wanted)
    if not cu_seqlens and mode == "mask":  # each choice is a compilation, and the tests below reach the others
        assert_weights(weights_of(Twin("xla"), *arrays, **options), wanted)


def test_other_forms_of_the_arguments(portable):
    logps, sampler_logps, mask = rollout((24,))
    options = {"bounds": BOUNDS, "level": "sequence", "mode": "mask", "cu_seqlens": np.array(OFFSETS, np.int32)}
    rounded = logps.astype(BFLOAT16)[None]
    wanted = right_weights(rounded, sampler_logps, mask, **options)
    assert_weights(weights_of(portable, rounded, sampler_logps, mask.astype(np.float32), **options), wanted)
    flat = (sampler_logps[::-1].copy(), sampler_logps)  # tokens alone need neither a mask nor sequences
    bounds = tuple(portable.array(np.array(bound, np.float32)) for bound in BOUNDS)
    assert_weights(weights_of(portable, *flat, bounds=bounds), right_weights(*flat, np.ones(24), bounds=BOUNDS))
    nothing = np.zeros(0, np.float32)
    assert weights_of(portable, nothing, nothing, **{**options, "cu_seqlens": [0, 0]}).shape == (0,)


@pytest.mark.parametrize(
    ("mode", "bounds", "wanted"),
    [
        ("truncate", (0.5, 2), [1, 2, 2, 0.5, np.nan, 1]),
        ("mask", (0.5, 2), [1, 0, 0, 0, np.nan, 1]),
        ("mask", (1, 1), [1, 0, 0, 0, np.nan, 1]),
        ("truncate", (None, None), [1, np.inf, np.inf, 0, np.nan, 1]),
        ("mask", (0, np.inf), [1, np.inf, np.inf, 0, np.nan, 1]),
    ],
)
def test_extreme_ratios(portable, mode, bounds, wanted):
    pairs = [(-np.inf, -np.inf), (0, -200), (0, -np.inf), (-np.inf, 0), (np.nan, 0), (-1, -1)]
    logps, sampler_logps = np.tile(np.array(pairs, np.float32).T[:, None], (1, 4, 1))
    actual = weights_of(portable, logps, sampler_logps, np.ones((4, 6), bool), bounds=bounds, mode=mode)
    np.testing.assert_array_equal(actual[0], wanted)


def test_a_trainers_nan_reaches_the_active_tokens_of_its_own_sequence(portable):
    logps, sampler_logps, mask = rollout((24,))
    options = {"bounds": BOUNDS, "level": "sequence", "mode": "mask", "cu_seqlens": OFFSETS}
    wanted = right_weights(logps, sampler_logps, mask, **options)
    wanted[5:12] = np.where(mask[5:12], np.nan, 0)
    logps[5 + mask[5:].argmax()] = sampler_logps[21:] = np.nan
    assert_weights(weights_of(portable, logps, sampler_logps, mask, **options), wanted)


def with_missing_values(shape):
    logps, sampler_logps, mask = rollout(shape)
    sampler_logps.flat[np.flatnonzero(mask)[::4]] = np.nan
    return logps, sampler_logps, mask


@pytest.mark.parametrize(("level", "mode"), list(zip(LEVELS, ["mask", "truncate", "mask"], strict=True)))
@pytest.mark.parametrize("cu_seqlens", [None, OFFSETS], ids=["padded", "packed"])
def test_a_token_without_a_sampler_value_has_a_ratio_of_one(portable, cu_seqlens, level, mode):
    arrays = with_missing_values((24,) if cu_seqlens else (4, 6))
    options = {"bounds": (0.5, 2.0), "level": level, "mode": mode, "cu_seqlens": cu_seqlens}
    wanted = right_weights(*arrays, **options)
    assert np.isfinite(wanted).all()
    assert_weights(weights_of(portable, *arrays, **options), wanted)


def right_rollout_metrics(logps, sampler_logps, mask, weights=None, cu_seqlens=None):
    active = mask if cu_seqlens is None else mask & (np.arange(mask.size) < cu_seqlens[-1])
    missing = np.isnan(sampler_logps[active])
    d = np.where(missing, 0, logps[active].astype(np.float64) - sampler_logps[active])
    w = np.exp(d) if weights is None else weights[active].astype(np.float64)
    return {
        "kl": (np.expm1(d) - d).mean(),
        "mean_abs_log_ratio": abs(d).mean(),
        "max_abs_log_ratio": abs(d).max(),
        "effective_sample_size": w.mean() ** 2 / (w**2).mean(),
        "dropped_fraction": (w == 0).mean(),
        "missing_fraction": missing.mean(),
    }


def rollout_metrics_of(twin, *arrays, **keywords):
    return scalars(twin.package.rollout_metrics(*map(twin.array, arrays), **twin.convert(keywords)))


def scalars(metrics):
    assert all(x.shape == () and numpy(x).dtype == np.float32 for x in metrics.values())
    return {name: x.item() for name, x in metrics.items()}


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("cu_seqlens", [None, OFFSETS], ids=["padded", "packed"])
def test_rollout_metrics(portable, cu_seqlens, weighted):
    arrays, options = with_missing_values((24,) if cu_seqlens else (4, 6)), {"cu_seqlens": cu_seqlens}
    if weighted:
        weights = right_weights(*arrays, bounds=BOUNDS, mode="mask", **options)
        options["weights"] = np.where(arrays[2], weights, np.nan).astype(np.float32)
    wanted = right_rollout_metrics(*arrays, **options)
    assert sum(value > 0 for value in wanted.values()) == 5 + weighted
    assert rollout_metrics_of(portable, *arrays, **options) == pytest.approx(wanted, rel=2e-6)


@pytest.mark.parametrize(
    ("log_ratios", "scale"),
    [([1e-5, -2e-5, 0], None), ([60, 59, 0], None), ([-200, -201, -203], None), ([1, 0, 2], 1e30), ([1, 0, 2], 1e-30)],
    ids=["close", "large", "small", "large_weights", "small_weights"],
)
def test_rollout_metrics_keep_their_digits(portable, log_ratios, scale):
    d = np.float32(log_ratios)
    arrays, weights = (np.minimum(d, 0), np.minimum(-d, 0), np.ones(3, bool)), scale and d * np.float32(scale)
    wanted = right_rollout_metrics(*arrays, weights)
    assert rollout_metrics_of(portable, *arrays, weights=weights) == pytest.approx(wanted, rel=2e-6, abs=0)


def test_rollout_metrics_at_their_limits(portable):
    zeros, ruled_out = np.zeros(4, np.float32), np.float32([-np.inf, 0, 0, 0])
    for arrays in [(zeros, ruled_out, zeros), (zeros[:0], zeros[:0])]:  # no token is active
        assert set(rollout_metrics_of(portable, *arrays).values()) == {0}
    for arrays, weights, wanted in [
        ((ruled_out, ruled_out), None, (0, 1, 0)),
        ((ruled_out, zeros), None, (np.inf, 0.75, 0.25)),
        ((zeros, ruled_out), None, (np.inf, 0.25, 0)),
        ((zeros, zeros), zeros, (0, 0, 1)),
    ]:
        metrics = rollout_metrics_of(portable, *arrays, weights=weights)
        assert (metrics["kl"], metrics["effective_sample_size"], metrics["dropped_fraction"]) == wanted
    with pytest.raises(ValueError, match=r"weights must have shape \[4\] \(like logps"):
        rollout_metrics_of(portable, zeros, zeros, weights=zeros[:2])


@eight_devices
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_rollout_metrics_on_a_mesh_with_traced_offsets(kind):
    arrays, offsets = with_missing_values((24,)), np.array(OFFSETS, np.int32)
    sharded = jax.device_put(arrays, NamedSharding(mesh_of(2, 2, 1, kind), P(("dp", "sp"))))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        actual, wrong = (jax.jit(grpo_jax.rollout_metrics)(*sharded, cu_seqlens=x) for x in (offsets, offsets[::-1]))
    assert scalars(actual) == pytest.approx(right_rollout_metrics(*arrays, cu_seqlens=OFFSETS), rel=2e-6)
    assert np.isnan(list(wrong.values())).all()


def test_weights_are_constants():
    logps, sampler_logps, mask = rollout()
    leaves = [tensor(x).requires_grad_() for x in (logps, sampler_logps)]
    assert not grpo_torch.rollout_weights(*leaves, tensor(mask), bounds=BOUNDS).requires_grad

    def product(x):
        return (x * grpo_jax.rollout_weights(logps + x, sampler_logps - x, mask, bounds=BOUNDS)).sum()

    gradient = jax.jit(jax.grad(product))(np.full(logps.shape, 0.0625, np.float32))
    assert_weights(gradient, right_weights(logps + 0.0625, sampler_logps - 0.0625, mask, bounds=BOUNDS))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"bounds": 2.0}, ValueError, "bounds must be a pair .* None for no bound"),
        ({"bounds": (2, 0.5)}, ValueError, "bounds .* Swap them"),
        ({"bounds": (-0.2, 2)}, ValueError, r"bounds\[0\].* at least 0"),
        ({"bounds": (0, np.nan)}, ValueError, r"bounds\[1\].* got nan"),
        ({"level": "seqence"}, ValueError, "Unknown level .* Did you mean 'sequence'"),
        ({"mode": "clip"}, ValueError, "Unknown mode .* 'truncate', 'mask'"),
        ({"logps": np.zeros((4, 6, 2), np.float32)}, ValueError, "logps must have shape .* token_logps"),
        ({"logps": np.zeros((4, 6), np.int32)}, TypeError, "logps must have a floating-point dtype"),
        ({"logps": np.zeros(6, np.float32), "level": "sequence"}, ValueError, "Pass cu_seqlens"),
        ({"sampler_logps": None}, TypeError, "sampler_logps is required"),
        ({"sampler_logps": np.zeros((4, 1), np.float32)}, ValueError, r"sampler_logps must have shape \[4, 6\]"),
        ({"mask": np.ones(6, bool)}, ValueError, r"mask must have shape \[4, 6\]"),
        ({"cu_seqlens": [0, 6]}, ValueError, "one packed row"),
    ],
)
def test_bad_arguments(portable, change, error, message):
    given = dict(zip(("logps", "sampler_logps", "mask"), rollout(), strict=True))
    with pytest.raises(error, match=message):
        weights_of(portable, **{**given, "bounds": BOUNDS, **change})


def test_bad_values_raise_where_they_can_be_read():
    logps, sampler_logps, mask = map(torch.tensor, rollout((24,)))
    for flags, offsets, message in [
        (mask, [0, 25], "cu_seqlens must start at 0"),
        (mask, torch.tensor([0, 9, 4]), "cu_seqlens must start at 0"),
        (mask, [0], "at least one sequence"),
        (mask / 2, OFFSETS, "mask must hold only 0 and 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            grpo_torch.rollout_weights(logps, sampler_logps, flags, bounds=BOUNDS, cu_seqlens=offsets)


def test_traced_offsets_and_bounds_under_strict_promotion():
    arrays, options = rollout((24,)), {"bounds": BOUNDS, "cu_seqlens": np.array(OFFSETS, np.int32)}
    function = jax.jit(functools.partial(grpo_jax.rollout_weights, level="sequence_mean"))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        actual = function(*arrays, **options)
        wrong = function(*arrays, bounds=BOUNDS, cu_seqlens=options["cu_seqlens"][::-1])
    assert_weights(actual, right_weights(*arrays, level="sequence_mean", **options))
    np.testing.assert_array_equal(np.isnan(wrong), arrays[2])


@eight_devices
@pytest.mark.parametrize(
    ("kind", "spec", "cu_seqlens"),
    [(AxisType.Auto, P("dp", "sp"), None), (AxisType.Explicit, P(("dp", "sp")), OFFSETS)],
    ids=["auto", "explicit"],
)
def test_weights_keep_the_sharding_of_logps(kind, spec, cu_seqlens):
    arrays, sharding = rollout((24,) if cu_seqlens else (4, 6)), NamedSharding(mesh_of(2, 2, 1, kind), spec)
    options = {"bounds": BOUNDS, "level": "sequence", "cu_seqlens": cu_seqlens}
    actual = jax.jit(functools.partial(grpo_jax.rollout_weights, **options))(*jax.device_put(arrays, sharding))
    assert_weights(actual, right_weights(*arrays, **options))
    assert actual.sharding.is_equivalent_to(sharding, actual.ndim)


def micro_batches():
    """Three of two sequences each. Their numbers of active tokens differ, and the second has none."""
    rng = np.random.default_rng(0)
    logps, noise = -3 * rng.random((3, 2, 6), np.float32), 0.4 * rng.standard_normal((2, 3, 2, 6), np.float32)
    mask = np.arange(6) < np.array([[6, 5], [0, 0], [1, 3]])[..., None]
    return {
        "logps": np.where(mask, logps, np.float32("nan")),
        "old_logps": logps + noise[0],
        "ref_logps": logps + noise[1],
        "entropy": rng.random(mask.shape, np.float32),
        "advantages": np.tile(np.float32([1, -1]), (3, 1)),
        "completion_mask": mask,
    }


def results_of(**options):
    given = micro_batches()
    for index in range(3):
        yield Twin("native").call("grpo_loss_from_logps", **{name: x[index] for name, x in given.items()}, **options)


def assert_metrics(actual):
    given = micro_batches()
    mask, advantages = given["completion_mask"], given["advantages"][..., None]
    gap, log_ratio = given["ref_logps"].astype(np.float64) - given["logps"], given["logps"] - given["old_logps"]
    per_token = {
        "kl": np.expm1(gap) - gap,
        "entropy": given["entropy"],
        "approx_kl": -log_ratio,
        "clip_fraction_low": (np.exp(log_ratio) < 0.8) & (advantages < 0),
        "clip_fraction_high": (np.exp(log_ratio) > 1.2) & (advantages > 0),
    }
    wanted = {name: values[mask].mean() for name, values in per_token.items()}
    assert all(wanted.values())
    assert {name: x.item() for name, x in actual.items()} == pytest.approx({**wanted, "active_tokens": 15}, rel=1e-5)
    assert all(numpy(x).dtype == (np.float32 if name in wanted else np.int32) for name, x in actual.items())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"denominator": 15},
        {"normalizer": "per_sequence_then_mean"},
        {"normalizer": "fixed_constant", "denominator": 99},
    ],
    ids=["tokens", "denominator", "sequences", "constant"],
)
def test_metrics_are_means_over_all_active_tokens(options):
    assert_metrics(grpo_torch.combine_metrics(results_of(**options)))


def test_metrics_without_an_active_token_are_zero():
    metrics = grpo_torch.combine_metrics(list(results_of())[1])
    assert [x.item() for x in metrics.values()] == [0] * 6


def test_metrics_of_results_that_scan_stacked():
    @jax.jit
    def metrics(given):
        _, results = jax.lax.scan(lambda _, x: (None, grpo_jax.grpo_loss_from_logps(**x, backend="xla")), None, given)
        return grpo_jax.combine_metrics(results)

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert_metrics(metrics(jax.tree.map(jnp.asarray, micro_batches())))


def test_which_results_can_be_combined():
    with_entropy = next(results_of())
    plain = grpo_torch.grpo_loss_from_logps(with_entropy.logps, advantages=with_entropy.advantages)
    assert set(grpo_torch.combine_metrics([with_entropy])) - set(grpo_torch.combine_metrics([plain])) == {"entropy"}
    for results, error, message in [
        (iter([]), ValueError, "results is empty"),
        (None, TypeError, "results must be an iterable"),
        ([plain, plain.loss], TypeError, r"results\[1\] must be a GRPOLossResult"),
        ([plain, with_entropy], ValueError, "return_entropy=True for every micro-batch"),
    ]:
        with pytest.raises(error, match=message):
            grpo_torch.combine_metrics(results)


def test_one_compiled_graph_serves_every_length_and_bound():
    torch.compiler.reset()
    options = {"fullgraph": True, "dynamic": True, "backend": "inductor" if DEVICE.type == "cuda" else "aot_eager"}
    function = torch.compile(grpo_torch.rollout_weights, **options)
    measure = torch.compile(grpo_torch.rollout_metrics, **options)
    for index, (tokens, high) in enumerate([(24, 1.25), (41, 1.5)]):
        arrays, keywords = rollout((tokens,)), {"bounds": (None, high), "level": "sequence"}
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            actual = function(*map(tensor, arrays), cu_seqlens=tensor(np.array(OFFSETS)), **keywords)
            metrics = measure(*map(tensor, arrays), weights=actual)
        assert scalars(metrics) == pytest.approx(right_rollout_metrics(*arrays, numpy(actual)), rel=1e-5)
        assert_weights(numpy(actual), right_weights(*arrays, cu_seqlens=OFFSETS, **keywords))
    assert_metrics(torch.compile(grpo_torch.combine_metrics, **options)(list(results_of())))


def test_no_value_is_read():
    """A meta tensor has no values, so whatever would wait for a GPU raises."""
    logps, sampler_logps, mask, offsets = (torch.tensor(x).to("meta") for x in (*rollout((24,)), OFFSETS))
    weights = grpo_torch.rollout_weights(
        logps, sampler_logps, mask, bounds=BOUNDS, level="sequence", cu_seqlens=offsets
    )
    assert grpo_torch.rollout_metrics(logps, sampler_logps, mask, weights=weights, cu_seqlens=offsets)["kl"].is_meta
    results = torch.utils._pytree.tree_map(lambda x: x.to("meta"), list(results_of()))
    assert weights.is_meta and all(x.is_meta for x in grpo_torch.combine_metrics(results).values())


@pytest.mark.parametrize("package", ["grpo_jax", "grpo_torch"])
@pytest.mark.parametrize("module", ["rollouts", "metrics"])
def test_docstrings(package, module):
    outcome = doctest.testmod(importlib.import_module(f"{package}.{module}"))
    assert outcome.attempted and not outcome.failed
