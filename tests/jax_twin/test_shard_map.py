"""The functions inside a shard_map of the caller's, which may leave some axes to them."""

import jax
import numpy as np
import pytest
from batches import (
    batch,
    expected,
    matching_score_ids,
    random_supports,
    relative_error,
    with_advantages,
    with_ref_logps,
    without,
)
from heads import chain, logits_of, make_case, make_head, second_head, with_ref_logits
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import eight_devices, mesh_of
from surrogates import damped

import grpo_jax
from grpo_jax.semantics.reference import Distribution

pytestmark = eight_devices


@pytest.mark.parametrize("source", ["logps", "head"])
def test_inside_the_caller_s_shard_map(jax_twin, source):
    case, weight = with_ref_logps(batch((4, 3, 130), denominator=12.0)), np.eye(130, dtype=np.float32)
    arrays = {name: value for name, value in case.items() if isinstance(value, np.ndarray)}

    def local(weight, logits, arrays):
        given = without({**case, **arrays}, "policy_logits")
        if source == "head":
            return jax.lax.psum(jax_twin.call("linear_grpo_loss", hidden=logits, weight=weight, **given).loss, "dp")
        logps = jax_twin.call("token_logps", logits=logits @ weight.T, action_ids=given.pop("action_ids"))
        return jax.lax.psum(jax_twin.call("grpo_loss_from_logps", logps=logps, **given).loss, "dp")

    loss = jax.shard_map(local, mesh=mesh_of(2, 1, 1), in_specs=(P(), P("dp"), P("dp")), out_specs=P())
    of_weight, of_logits = jax.jit(jax.grad(loss, (0, 1)))(weight, case["policy_logits"], arrays)
    wanted = expected(case).grad
    assert relative_error(np.asarray(of_logits), wanted) < 2e-5
    assert relative_error(np.asarray(of_weight), np.einsum("btv,bth->vh", wanted, case["policy_logits"])) < 2e-5


SCORE_IDS = {
    "kl_estimator": "exact",
    "beta": 0.5,
    "ref_logps": None,
    **second_head(vocab=37),
    **matching_score_ids((4, 3), 37),
}


@pytest.mark.parametrize(
    "options",
    [{"support_ids": random_supports((4, 3), 37), "surrogate": damped}, SCORE_IDS],
    ids=["supports", "further"],
)
def test_a_function_inside_the_caller_s_shard_map(options):
    head = {name: x.astype(np.float32) for name, x in make_head(hidden_size=8, vocab=37).items()}
    case = make_case(logits_of(head, False), **options, denominator=9.0)
    arrays = {k: x for k, x in case.items() if k == "extras" or (isinstance(x, np.ndarray) and len(x) == 4)}

    def local(hidden, weight, bias, arrays):
        return jax.lax.psum(
            grpo_jax.linear_grpo_loss(hidden, weight, bias=bias, **{**case, **arrays}, logits_dtype="float32").loss,
            "dp",
        )

    loss = jax.shard_map(local, mesh=mesh_of(2, 1, 1), in_specs=(P("dp"), P(), P(), P("dp")), out_specs=P())
    exact = chain(head, expected({**with_ref_logits(case, False), "policy_logits": logits_of(head, False)}).grad)
    for actual, wanted in zip(jax.jit(jax.grad(loss, (0, 1, 2)))(*head.values(), arrays), exact, strict=True):
        assert relative_error(np.asarray(actual), wanted) < 2e-5


CASE = with_advantages(batch((4, 4, 32), denominator=12.0))


def by_sequence(function, kind, spec, check_vma=True, manual=("dp",)):
    """The loss and gradient of a sum over "dp", where `function` sees logits that are still split as `spec`."""
    mesh, arrays = mesh_of(2, 1, 2, kind), {k: v for k, v in CASE.items() if isinstance(v, np.ndarray)}
    specs = {name: P("dp", *spec) if name.endswith("logits") else P("dp") for name in arrays}
    placed = {name: jax.device_put(x, NamedSharding(mesh, specs[name])) for name, x in arrays.items()}

    def local(logits, arrays):
        return jax.lax.psum(function(**{**CASE, **arrays, "policy_logits": logits}).loss, "dp")

    with jax.set_mesh(mesh):
        loss = jax.shard_map(local, in_specs=P("dp"), out_specs=P(), axis_names=set(manual), check_vma=check_vma)
        return jax.jit(jax.value_and_grad(loss))(placed["policy_logits"], placed)


def assert_right(loss, grad):
    assert loss == pytest.approx(expected(CASE).loss, abs=1e-6)
    assert relative_error(np.asarray(grad), expected(CASE).grad) < 2e-5


def over_tp(**given):
    return grpo_jax.distributed_grpo_loss(
        **given, mesh=jax.sharding.get_abstract_mesh(), logits_spec=P(None, None, "tp")
    )


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_the_distributed_loss_takes_the_axes_that_are_left(kind, check_vma):
    assert_right(*by_sequence(over_tp, kind, (None, "tp"), check_vma))


def test_the_distributed_loss_refuses_an_axis_that_is_manual_already():
    with pytest.raises(grpo_jax.LossContractError, match="already made manual"):
        by_sequence(over_tp, AxisType.Auto, (None, "tp"), manual=("dp", "sp", "tp"))


@pytest.mark.parametrize("spec", [(None, "tp"), ("tp", None)], ids=["vocabulary", "tokens"])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_the_plain_loss_follows_an_axis_that_is_left(kind, spec):
    assert_right(*by_sequence(grpo_jax.grpo_loss, kind, spec))


@pytest.mark.parametrize("spec", [(None, "tp"), ("tp", None)], ids=["vocabulary", "tokens"])
def test_the_scoring_functions_follow_an_explicit_axis_that_is_left(spec):
    def composed(policy_logits, ref_logits, action_ids, **rest):
        logps, ref_logps = (grpo_jax.token_logps(x, action_ids) for x in (policy_logits, ref_logits))
        ratio, _ = grpo_jax.ratio_kl(policy_logits, ref_logits, action_ids, old_logps=logps)
        return grpo_jax.grpo_loss_from_logps(
            logps / 2 + jax.lax.stop_gradient(logps) / 2 + (ratio - 1) / 2, ref_logps=ref_logps, **rest
        )

    assert_right(*by_sequence(composed, AxisType.Explicit, spec))


@pytest.mark.parametrize("varying", ["old_logps", "ref_logits"])
def test_ratio_kl_where_only_a_constant_varies(jax_twin, varying):
    case = batch((2, 2, 130))
    given = {name: case[name] for name in ("ref_logits", "action_ids", "old_logps")}
    stack = np.stack([given[varying], 0.9 * given[varying]])

    def local(logits, own):
        ratio, kl = jax_twin.call("ratio_kl", policy_logits=logits, **{**given, varying: own[0]})
        return jax.lax.psum((ratio + 3 * kl).sum(), "dp")

    total = jax.shard_map(local, mesh=mesh_of(2, 1, 1), in_specs=(P(), P("dp")), out_specs=P())
    policy, ids, slope = Distribution(case["policy_logits"]), case["action_ids"], 0
    for own in ({**given, varying: x} for x in stack):
        gap = Distribution(own["ref_logits"]).logps(ids) - policy.logps(ids)
        slope += np.exp(policy.logps(ids) - own["old_logps"]) - 3 * np.expm1(gap)
    grad = jax.jit(jax.grad(total))(case["policy_logits"], stack)
    assert relative_error(np.asarray(grad), policy.pullback(ids, slope)) < 2e-5
