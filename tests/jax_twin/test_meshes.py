"""Meshes of eight devices, and two real processes."""

import functools
import socket

import jax
import numpy as np
import pytest
from batches import (
    assert_logps,
    assert_matches,
    assert_same_bits,
    batch,
    expected,
    flat_supports,
    matching_score_ids,
    packed,
    random_supports,
    relative_error,
    with_ref_logps,
    without,
)
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import collectives, eight_devices, mesh_of
from processes import HELPERS, run_all
from surrogates import damped
from twins import fields, require
from xla_options import fully_optimised

import grpo_jax
from grpo_jax.semantics.reference import Distribution

NORMALIZERS = [{}, {"normalizer": "per_sequence_then_mean"}, {"normalizer": "fixed_constant", "denominator": 999.0}]
SPEC = P("dp", "sp", "tp")
GROUPS = {"samples_per_prompt": None, "group_boundaries": (0, 3, 8)}  # the second straddles every DP split


def compiled_step(case, mesh, spec=SPEC, variants=({},), plain=False, quick=False):
    """A program that gives (gradient, result) for each variant, and its arguments, sharded like the logits."""
    arrays = {k: v for k, v in case.items() if isinstance(v, np.ndarray)}
    rows = case["policy_logits"].shape[:-1]

    def place(name, x):
        own = spec if name.endswith("logits") else P(*spec[:-1]) if x.shape == rows else P()
        return jax.device_put(x, NamedSharding(mesh, own))

    function = (
        grpo_jax.grpo_loss if plain else functools.partial(grpo_jax.distributed_grpo_loss, mesh=mesh, logits_spec=spec)
    )

    def step(arrays):
        def loss(logits, variant):
            result = function(**{**case, **arrays, **variant, "policy_logits": logits})
            return result.loss, result

        return [jax.grad(loss, has_aux=True)(arrays["policy_logits"], variant) for variant in variants]

    placed = {name: place(name, x) for name, x in arrays.items()}
    with jax.set_mesh(mesh):
        return jax.jit(step).lower(placed).compile({} if quick else fully_optimised()), placed


def run(*arguments, **keywords):
    program, placed = compiled_step(*arguments, **keywords)
    return [fields(result, grad=np.asarray(grad)) for grad, result in program(placed)]


@functools.cache
def at_degree_one(length):
    case = batch((8, length, 112), vocab_size=104, entropy_coef=0.01, **GROUPS)  # the last tile is all padding
    case["completion_mask"][:2] = False
    results = run(case, mesh_of(1, 1, 1), variants=NORMALIZERS)
    for result, normalizer in zip(results, NORMALIZERS, strict=True):
        wanted = expected({**case, **normalizer})
        assert result.loss == pytest.approx(wanted.loss, abs=1e-6) and relative_error(result.grad, wanted.grad) < 2e-5
    return case, results


@eight_devices
@pytest.mark.parametrize(
    ("length", "shapes"),
    [(256, [(8, 1, 1), (4, 1, 2), (2, 1, 4), (1, 1, 8), (2, 2, 2)]), (1000, [(8, 1, 1), (2, 2, 2)])],
    ids=["256", "1000"],
)
def test_every_mesh_gives_the_bits_of_one_device(length, shapes):
    case, wanted = at_degree_one(length)
    for index, shape in enumerate(shapes):
        kind = (AxisType.Auto, AxisType.Explicit)[(index + length // 1000) % 2]
        for actual, whole in zip(run(case, mesh_of(*shape, kind), variants=NORMALIZERS), wanted, strict=True):
            assert_same_bits(actual, whole)


@eight_devices
def test_the_comparison_can_fail():
    case, (whole, *_) = at_degree_one(256)
    (other,) = run({**case, "num_vocab_tiles": 2}, mesh_of(1, 1, 2))
    assert (other.logps != whole.logps).any() and (other.per_sequence_kl != whole.per_sequence_kl).any()
    np.testing.assert_allclose(other.logps, whole.logps, atol=1e-5)


@eight_devices
def test_packed_and_offset_rows_may_be_split():
    case = batch((4, 5, 32), ratio_level="sequence")
    wide = {name: np.pad(case[name], [(0, 0), (2, 1), (0, 0)]) for name in ("policy_logits", "ref_logits")}
    flat = packed(case, spare=24 - case["completion_mask"].sum())
    for given, spec in (({**case, **wide, "logits_offset": 2}, SPEC), (flat, P(("dp", "sp"), "tp"))):
        (whole,), (split,) = (run(given, mesh_of(*shape, AxisType.Explicit), spec) for shape in ((1, 1, 1), (2, 2, 2)))
        assert_matches(whole, expected(given))
        assert_same_bits(split, whole)


@eight_devices
def test_supports_a_temperature_for_each_token_and_a_function():
    each = np.linspace(0.5, 2, 16, dtype=np.float32).reshape(4, 4)
    options = {
        "temperature": each,
        "surrogate": damped,
        "extras": {"pull": each},
        "support_ids": random_supports((4, 4), 32),
    }
    case = without(batch((4, 4, 32), **options), "ref_logits", "beta")
    (whole,) = run({**case, "num_vocab_tiles": 4}, mesh_of(1, 1, 1), quick=True)
    assert_matches(whole, expected(case))
    for layout, kind in ((dict, AxisType.Auto), (flat_supports, AxisType.Explicit)):
        assert_same_bits(run({**layout(case), "num_vocab_tiles": 4}, mesh_of(2, 2, 2, kind), quick=True)[0], whole)


@eight_devices
def test_an_exact_kl_and_score_ids(jax_twin):
    case = batch((2, 2, 32), kl_estimator="exact_forward", beta=2.0, vocab_size=23, **matching_score_ids((2, 2), 23))
    given = {**case, "num_vocab_tiles": 4, "backend": jax_twin.backend}
    (whole,) = run(given, mesh_of(1, 1, 1), quick=True)
    assert_matches(whole, expected(case))
    assert_same_bits(run(given, mesh_of(2, 1 + (jax_twin.backend == "xla"), 2), quick=True)[0], whole)


@eight_devices
def test_entropy_of_shards():
    case, seeds = batch((2, 2, 32)), np.ones((2, 2), np.float32)
    ids, policy = case["action_ids"], Distribution(case["policy_logits"])
    score = functools.partial(grpo_jax.distributed_token_logps_and_entropy, mesh=mesh_of(2, 1, 4), logits_spec=SPEC)
    (logps, entropy), pullback = jax.vjp(lambda logits: score(logits, ids), case["policy_logits"])
    assert_logps(logps, policy.logps(ids))
    assert_logps(entropy, policy.entropy)
    assert relative_error(np.asarray(pullback((seeds, 2 * seeds))[0]), policy.pullback(ids, 1.0, 2.0)) < 2e-5


@eight_devices
def test_the_pallas_kernels_on_a_mesh():
    require("pallas")
    case = batch((2, 2, 600), vocab_size=440, entropy_coef=0.1)
    given = {**case, "backend": "pallas", "num_vocab_tiles": 4}
    (whole,), (split,) = (run(given, mesh_of(*shape)) for shape in ((1, 1, 1), (2, 1, 2)))
    assert_matches(whole, expected(case))
    assert_same_bits(split, whole)


@eight_devices
def test_the_identity_is_exact_across_meshes():
    case = batch((8, 4, 64), clip_eps=0.0)
    old = grpo_jax.distributed_token_logps(
        case["policy_logits"], case["action_ids"], mesh=mesh_of(1, 1, 8), logits_spec=SPEC
    )
    program, placed = compiled_step(
        {**case, "ref_logits": case["policy_logits"], "old_logps": np.asarray(old)}, mesh_of(4, 1, 2)
    )
    ((grad, result),), ((again, _),) = program(placed), program(placed)
    assert result.kl == result.approx_kl == result.clip_fraction_low == result.clip_fraction_high == 0
    assert grad.any() and (grad == again).all()


@eight_devices
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("plain", [False, True], ids=["distributed", "plain"])
def test_only_small_arrays_cross_devices_and_only_by_gathering(kind, plain):
    case = batch((4, 4, 4096), single_pass=True)
    program, placed = compiled_step(case, mesh_of(2, 2, 2, kind), plain=plain, quick=True)  # no bits are compared
    ((grad, result),), found = program(placed), collectives(program)
    assert {operation for operation, _, _ in found} == {"all-gather"} and max(size for _, _, size in found) < 2048
    assert grad.sharding.is_equivalent_to(placed["policy_logits"].sharding, 3)
    assert_matches(fields(result, grad=np.asarray(grad)), expected(case))


@eight_devices
def test_a_vmapped_axis_is_not_gathered_either():
    case, mesh = without(batch((2, 2, 4096)), "ref_logits", "beta"), mesh_of(2, 1, 2)
    logits = case.pop("policy_logits")
    stack = jax.device_put(np.stack([logits, 2 * logits]), NamedSharding(mesh, P("dp", None, None, "tp")))
    program = jax.jit(jax.vmap(jax.grad(lambda x: grpo_jax.grpo_loss(x, **case).loss))).lower(stack).compile()
    assert max(size for _, _, size in collectives(program)) < 2048
    assert relative_error(np.asarray(program(stack))[1], expected({**case, "policy_logits": 2 * logits}).grad) < 2e-5


@eight_devices
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_the_linear_head_is_data_parallel(kind):
    case, mesh = with_ref_logps(batch((4, 4, 24))), mesh_of(2, 2, 2, kind)
    wanted, states = expected(case).grad, case.pop("policy_logits")
    step = jax.jit(jax.grad(lambda h, w: grpo_jax.linear_grpo_loss(h, w, **case).loss, (0, 1)))

    def placed(weight_spec):
        return jax.device_put(
            (states, np.eye(24, dtype=np.float32)),
            (NamedSharding(mesh, P("dp", "sp")), NamedSharding(mesh, weight_spec)),
        )

    with jax.set_mesh(mesh):
        program = step.lower(*placed(P())).compile()
        of_hidden, of_weight = program(*placed(P()))
    assert all(size < states.size // 4 for operation, _, size in collectives(program) if operation != "all-reduce")
    assert ("all-reduce", "f32", 24 * 24) in collectives(program)
    assert relative_error(np.asarray(of_hidden), wanted) < 2e-5
    assert relative_error(np.asarray(of_weight), np.einsum("btv,bth->vh", wanted, states)) < 2e-5


@eight_devices
@pytest.mark.parametrize(("kind", "trained"), [(AxisType.Auto, 1), (AxisType.Auto, 2), (AxisType.Explicit, 2)])
def test_what_a_head_s_forward_pass_carries_stays_on_its_device(kind, trained):
    case, mesh = with_ref_logps(batch((4, 4, 24), ratio_level="sequence", surrogate="sapo")), mesh_of(2, 2, 1, kind)
    wanted, states = expected(case).grad, case.pop("policy_logits")
    step = jax.jit(jax.grad(lambda h, w: grpo_jax.linear_grpo_loss(h, w, **case).loss, tuple(range(trained))))
    placed = jax.device_put(states, NamedSharding(mesh, P("dp", "sp"))), np.eye(24, dtype=np.float32)
    with jax.set_mesh(mesh):
        program = step.lower(*placed).compile()
    assert all(size < states.size // 4 for operation, _, size in collectives(program) if operation != "all-reduce")
    for actual, exact in zip(program(*placed), (wanted, np.einsum("btv,bth->vh", wanted, states)), strict=False):
        assert relative_error(np.asarray(actual), exact) < 2e-5


@eight_devices
@pytest.mark.parametrize(
    ("words", "change"),
    [
        ("whole tiles", {"num_vocab_tiles": 2}),
        ("Pad them to 8", {"logits_spec": P(("dp", "tp"))}),
        ("at most once", {"logits_spec": P("data")}),
        ("singleton", {"samples_per_prompt": None, "group_boundaries": [0, 1, 4]}),
    ],
)
def test_loud_failures(words, change):
    with pytest.raises(grpo_jax.LossContractError, match=words):
        grpo_jax.distributed_grpo_loss(**{**batch((4, 2, 64)), "mesh": mesh_of(2, 1, 4), "logits_spec": SPEC, **change})


@eight_devices
def test_the_contract_route_on_a_mesh():
    case, mesh = batch((8, 2, 64), **GROUPS), mesh_of(2, 1, 2)
    contract = grpo_jax.GRPOLossContract(
        logprob=grpo_jax.LogprobContract(grpo_jax.ShardingSpec(64, ((0, 32), (32, 64))), 8),
        sequence_shard_bounds=((0, 4), (4, 8)),
        padded_seq_len=2,
        group_boundaries=(0, 3, 8),
        objective=grpo_jax.Objective(beta=0.1),
    )
    flat = {k: v.reshape(16, *v.shape[2:]) for k, v in case.items() if np.ndim(v) > 1}
    apply = functools.partial(
        grpo_jax.kernel_registry.get_loss_op(contract).op.apply,
        *(flat["policy_logits"], flat["action_ids"], flat["old_logps"], case["rewards"]),
        contract=contract,
        ref_local_logits=flat["ref_logits"],
        completion_mask=flat["completion_mask"],
    )
    (whole,) = run(case, mesh_of(1, 1, 1))
    assert_same_bits(fields(apply(mesh=mesh, logits_spec=P("dp", "tp"))), whole, ("loss", "per_sequence_policy"))
    with pytest.raises(grpo_jax.LossContractError, match="vocab_shard_bounds"):
        apply(mesh=mesh, logits_spec=P("dp"))


def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    outputs = run_all([[HELPERS / "jax_processes.py", address, index] for index in (0, 1)], JAX_PLATFORMS="cpu")
    assert all("all scenarios passed" in output for output in outputs)


@pytest.mark.multi_gpu
def test_several_gpus():
    case = batch((8, 256, 4096), **GROUPS)
    (whole,) = run(case, mesh_of(1, 1, 1))
    for shape in ((2, 1, 1), (1, 1, 2)):
        assert_same_bits(run(case, mesh_of(*shape))[0], whole)
