"""The functions under torch.compile."""

import functools
import types

import numpy as np
import pytest
import torch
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
from heads import HEAD, chain, logits_of, make_case, make_head, second_head
from surrogates import damped
from twins import DEVICE, Twin, numpy, step, tensor

import grpo_torch
from grpo_jax.semantics.reference import Distribution

# Inductor needs a C++ compiler and many seconds on a CPU; the tracing that can fail comes before it.
COMPILER = "inductor" if DEVICE.type == "cuda" else "aot_eager"


@pytest.fixture
def compiled():
    torch.compiler.reset()
    return lambda function: torch.compile(function, fullgraph=True, dynamic=True, backend=COMPILER)


@pytest.mark.parametrize(
    ("torch_twin", "layout"), [("native", packed), ("triton", dict)], indirect=["torch_twin"], ids=["packed", "padded"]
)
def test_compile_gives_the_eager_bits_for_new_shapes_and_coefficients(torch_twin, compiled, layout):
    function = compiled(grpo_torch.grpo_loss)
    for index, (sequences, length, beta) in enumerate([(4, 3, 0.1), (6, 5, 0.2), (8, 7, 0.3)]):
        case = layout(
            batch((sequences, length, 37), beta=beta, entropy_coef=beta, temperature=beta, clip_eps=(0.2, 0.3))
        )
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_same_bits(step(torch_twin, torch_twin.convert(case), function), torch_twin.loss(**case))


def test_compile_takes_every_function(compiled):
    """On the default backend: the trace is the same for both."""
    case = {name: tensor(value) for name, value in with_ref_logps(batch()).items()}
    ids, mask, rest = case["action_ids"], case["completion_mask"], without(case, "policy_logits", "action_ids")
    weight = torch.randn(37, 37, device=DEVICE, generator=torch.Generator(DEVICE).manual_seed(0)) / 6

    def everything(logits, weight):
        logps, entropy = grpo_torch.token_logps_and_entropy(logits, ids, mask, inplace_backward=False)
        loss, _, _ = grpo_torch.grpo_loss_from_logps(logps, entropy=entropy, entropy_coef=0.1, **rest)
        ratio, kl = grpo_torch.ratio_kl(logits, logits.flip(0), ids, mask, case["old_logps"])
        advantages = grpo_torch.group_advantages(case["rewards"], group_boundaries=[0, 1, 4], ddof=1)
        wide = torch.nn.functional.pad(logits, (0, 0, 1, 0))
        hinted = grpo_torch.grpo_loss(wide, None, ids, advantages=advantages, logits_offset=1, single_pass=True)
        fused = grpo_torch.linear_grpo_loss(logits, weight, action_ids=ids, **rest)
        return loss + (ratio + kl).mean() + hinted.loss + 3 * fused.loss

    leaves = (case["policy_logits"].requires_grad_(), weight.requires_grad_())
    eager, traced = (torch.autograd.grad(f(*leaves), leaves) for f in (everything, compiled(everything)))
    for actual, wanted in zip(traced, eager, strict=True):
        assert relative_error(numpy(actual), numpy(wanted)) < 1e-6


def test_compile_carries_what_a_head_s_forward_pass_prepares(torch_twin, compiled):
    head = make_head(hidden_size=8, vocab=37)
    case = torch_twin.convert({**make_case(logits_of(head), ratio_level="sequence"), "backend": torch_twin.backend})
    rows = {"action_ids": case["action_ids"], "mask": case["completion_mask"], "backend": torch_twin.backend}

    def routes(hidden, weight):
        held = grpo_torch.linear_grpo_loss(hidden, weight, **case).loss
        frozen, logged = grpo_torch.linear_token_logps_and_entropy(hidden, weight.detach(), **rows, chunk_tokens=8)
        logps, entropy = grpo_torch.linear_token_logps_and_entropy(hidden, weight, **rows, logits_dtype=torch.float32)
        return held + frozen.mean() + (logps + entropy).mean(), logged.detach()

    leaves = [tensor(head[name]).requires_grad_() for name in ("hidden", "weight")]
    eager, traced = (torch.autograd.grad(f(*leaves)[0], leaves) for f in (routes, compiled(routes)))
    for actual, wanted in zip(traced, eager, strict=True):  # the compiler may add the three in float32
        assert relative_error(numpy(actual), numpy(wanted).astype(float)) < 2**-7


def test_compile_takes_a_second_head_and_score_ids(compiled):
    twin, head = Twin("native"), {name: x.astype(np.float32) for name, x in make_head(hidden_size=8, vocab=37).items()}
    case = twin.convert({**without(make_case(logits_of(head)), "ref_logps"), **second_head(vocab=37), "beta": 0.5})
    further = twin.convert(matching_score_ids((4, 3), 37))

    def routes(hidden, weight):
        def traced(*token, **keywords):
            return further["surrogate"](*token, **keywords)

        exact = grpo_torch.linear_grpo_loss(hidden, weight, **case, **further, kl_estimator="exact", ref_softcap=4.0)
        again = grpo_torch.linear_grpo_loss(
            hidden, weight, **case, **{**further, "surrogate": traced}, kl_estimator="exact"
        )
        sampled = grpo_torch.linear_grpo_loss(hidden, weight, **case, ref_logit_scale=0.5)
        logps = grpo_torch.linear_token_logps(hidden, weight, further["score_ids"], case["completion_mask"])
        return exact.loss + 2 * again.loss + sampled.loss + logps.mean()

    leaves = [tensor(head[name]).requires_grad_() for name in ("hidden", "weight")]
    eager, traced = (torch.autograd.grad(f(*leaves), leaves) for f in (routes, compiled(routes)))
    for actual, wanted in zip(traced, eager, strict=True):
        assert relative_error(numpy(actual), numpy(wanted)) < 1e-5


EVERY_OPTION = [
    {"softcap": 3.0, "temperature": 0.7, "vocab_size": 35, "entropy_coef": 0.1, "dual_clip": 1.1, "kl_clamp": 0.1},
    {"surrogate": "sapo", "sapo_tau": (0.7, 2.0), "ratio_level": "sequence", "kl_times_ratio": True},
    {"surrogate": "cispo", "clip_eps": (0.1, 0.3), "kl_estimator": "k1+", "normalizer": "per_sequence_then_mean"},
    {"denominator": 3.5, "return_entropy": True, "token_weights": np.float32([1, 2, 3, 4])},
    {"support_ids": random_supports((4, 3), 37), "temperature": np.float32([1, 2, 3, 4]), "logit_scale": 0.5},
    {"kl_estimator": "exact_forward", "softcap": 3.0, "kl_clamp": 0.1, **matching_score_ids((4, 3), 37)},
]


@pytest.mark.parametrize("options", EVERY_OPTION, ids=lambda options: next(iter(options)))
def test_compile_drops_no_option(compiled, options):
    twin, case = Twin("native"), batch(**options)
    assert_matches(step(twin, twin.convert(case), compiled(grpo_torch.grpo_loss)), expected(case))


def test_compile_runs_a_module_s_function_between_the_matmuls_and_traces_any_other(compiled):
    twin, head = Twin("native"), {name: x.astype(np.float32) for name, x in make_head(hidden_size=8, vocab=37).items()}
    function, pull = compiled(grpo_torch.linear_grpo_loss), np.float32([1, 2, 3, 4])
    closures = [lambda *token, pull=x: damped(*token, pull) for x in (0.1, 0.2, 0.3)]  # of one code object
    supports = flat_supports({"support_ids": random_supports((4, 3), 37)})
    supports["support_offsets"] = supports["support_offsets"].tolist()
    for matmuls, options in [
        (3, {"surrogate": damped, "extras": {"pull": pull}}),
        (0, {"surrogate": damped, **supports}),
        *[(4, {"surrogate": closure}) for closure in closures],
    ]:
        case = {**make_case(logits_of(head, False), chunk_tokens=8), **options}
        leaves = [tensor(head[name]).requires_grad_() for name in HEAD]
        result = function(*leaves[:2], bias=leaves[2], **twin.convert(case), backend="native")
        wanted = expected({**case, "policy_logits": logits_of(head, False)})
        assert result.provenance["matmuls"] == matmuls and result.loss.item() == pytest.approx(wanted.loss, rel=1e-4)
        for actual, exact in zip(torch.autograd.grad(result.loss, leaves), chain(head, wanted.grad), strict=True):
            assert relative_error(numpy(actual), exact) < 2e-5


def defined(source):
    """Gives a new function of one code object for each factor, as a cell does that is run again."""
    code = compile(source, "<cell>", "exec")

    def define(factor, last):
        exec(code, names := {"factor": factor, "torch": torch})
        return names["scaled"]

    return define


def with_a_default(logp, old_logp, advantage, k=1.0):
    return k * logp


def copied(factor, last):
    original = last or with_a_default
    copy = types.FunctionType(original.__code__, original.__globals__, argdefs=(factor,))
    return functools.update_wrapper(copy, original) if last else copy


def changed_in_place(factor, last):
    function = last or copied(factor, None)
    function.__defaults__ = (factor,)
    return function


REDEFINITIONS = {
    "default": defined("def scaled(logp, old, advantage, k=factor): return k * logp"),
    "keyword": defined("def scaled(logp, old, advantage, *, k=factor): return k * logp"),
    "tensor": defined("def scaled(logp, old, advantage, k=torch.tensor(factor)): return k * logp"),
    "global": defined("def scaled(logp, old, advantage): return factor * logp"),
    "copied": copied,
    "changed_in_place": changed_in_place,
}


@pytest.mark.parametrize("how", REDEFINITIONS)
def test_compile_runs_a_redefined_function_as_it_is_now(compiled, how):
    loss, logps, functions = compiled(grpo_torch.grpo_loss_from_logps), -torch.ones(1, 2, device=DEVICE), [None]

    def check(function, factor):
        result = loss(logps.requires_grad_(), advantages=torch.ones(1, device=DEVICE), surrogate=function)
        assert (result.loss.item(), torch.autograd.grad(result.loss, logps)[0].sum().item()) == (-factor, factor)

    for factor in (1.0, 3.0, 5.0):
        functions.append(REDEFINITIONS[how](factor, functions[-1]))
        check(functions[-1], factor)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(functions[1], 5.0 if how == "changed_in_place" else 1.0)


def test_compile_traces_a_lambda_once_for_all_lengths(compiled):
    twin = Twin("native")
    function = compiled(lambda **given: grpo_torch.grpo_loss(**given, surrogate=lambda *token: damped(*token)))
    for index, length in enumerate((3, 5)):
        sampling = {"support_ids": random_supports((4, length), 37), "temperature": np.float32([1, 2, 3, 4])}
        case = flat_supports(packed(batch((4, length, 37), **sampling)))
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_matches(step(twin, twin.convert(case), function), expected({**case, "surrogate": damped}))


def test_compile_drops_no_option_of_the_scoring_functions(compiled):
    softmax = {"softcap": 3.0, "temperature": 0.7, "vocab_size": 35}
    case, seeds = batch(**softmax), np.random.default_rng(0).standard_normal((2, 4, 2), np.float32)
    logits, ids = tensor(case["policy_logits"]).requires_grad_(), case["action_ids"][:, 1:]
    outputs = compiled(grpo_torch.token_logps_and_entropy)(logits, tensor(ids), logits_offset=1, **softmax)
    (grad,) = torch.autograd.grad(outputs, logits, tuple(tensor(seeds)))
    policy = Distribution(case["policy_logits"][:, 1:], **softmax)
    assert_logps(numpy(outputs[0]), policy.logps(ids))
    assert relative_error(numpy(grad[:, 1:]), policy.pullback(ids, *seeds)) < 2e-5 and not grad[:, 0].any()


def test_the_distributed_functions_break_the_graph_and_stay_right():
    twin, case = Twin("native"), batch((4, 3, 48))
    torch.compiler.reset()
    function = torch.compile(lambda **given: grpo_torch.distributed_grpo_loss(**given), backend=COMPILER)
    assert_matches(step(twin, twin.convert(case), function), expected(case))


def test_compile_says_what_it_declines(compiled):
    twin, case = Twin("native"), batch(single_pass=True, inplace_backward=True)
    result = step(twin, twin.convert(case), compiled(grpo_torch.grpo_loss))
    assert_matches(result, expected(case))
    assert "compiled" in result.provenance["reason"] and not result.provenance["inplace_backward"]
