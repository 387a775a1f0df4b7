"""Run by `test_transformers.py` as each of two ranks: every wrapper gives the ranks' float64 gradients."""

import copy
import functools
import inspect
import itertools
import sys

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from own_logits import (
    DEVICE,
    assert_gradients,
    expected,
    falls_back,
    gradients_of,
    loss_of,
    make_batch,
    make_groups,
    our_logps,
    our_loss,
)
from tiny_models import assert_matches, expected_against, tiny_model
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers.distributed import DistributedConfig
from two_ranks import import_deepspeed, join, leave, shard

import grpo_torch
from grpo_torch.models import Model, Wrapping

MODELS = {
    "plain": lambda: tiny_model("phi"),
    "scaled": lambda: tiny_model("granite", logits_scaling=3.0),
    "tied and capped": lambda: tiny_model("gemma3_text", final_logit_softcapping=4.0),
    "lora": lambda: lora("q_proj"),
    "lora on the head": lambda: lora("q_proj", "lm_head"),
}
POLICIES = {
    "float32": MixedPrecisionPolicy(),
    "mixed": MixedPrecisionPolicy(torch.bfloat16, torch.float32, output_dtype=torch.bfloat16),
}


def lora(*targets):
    return peft.get_peft_model(tiny_model(), peft.LoraConfig(target_modules=list(targets), init_lora_weights=False))


def check(name, wrap, tolerance=1e-4):
    model, batches = MODELS[name]().to(DEVICE), [make_batch(seed) for seed in range(2)]
    both, batch = [expected(model, batch) for batch in batches], batches[dist.get_rank()]
    wanted = [(a + b) / 2 for a, b in zip(both[0][2], both[1][2], strict=True)]
    model = wrap(model)
    with falls_back("peft" if name == "lora on the head" else None):
        for _ in range(2):
            with torch.no_grad():
                old_logps = our_logps(model, batch)
            result = our_loss(model, batch, old_logps=old_logps, ratio_level="sequence", clip_eps=1e-5)
            assert result.logps.dtype == result.loss.dtype == torch.float32
            assert result.clip_fraction_low == result.clip_fraction_high == 0
            result.loss.backward()
            model.zero_grad()

            result = our_loss(model, batch)
            result.loss.backward()
            torch.testing.assert_close(result.logps.double(), both[dist.get_rank()][0], atol=2 * tolerance, rtol=0)
            assert_gradients(gradients_of(model), wanted, tolerance)

            loss_of(our_logps(model, batch, chunk_tokens=4), batch).backward()  # which needs the weight again
            assert_gradients(gradients_of(model), wanted, tolerance)

            kinds = [isinstance(parameter, DTensor) for parameter in model.parameters()]
            with pytest.raises(ValueError, match="advantages"):
                our_loss(model, {**batch, "advantages": torch.ones(7, device=DEVICE)})
            assert [isinstance(parameter, DTensor) for parameter in model.parameters()] == kinds


def uneven_batches():
    """Rank 1 has only silent rows, and fewer tokens."""
    batches = [make_groups(seed) for seed in range(2)]
    batches[1]["advantages"].zero_()
    batches[1]["completion_mask"][:4, 2:] = False
    return batches[dist.get_rank()], {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}


def check_global_batch(model, wrap, reason=None, layout="tree"):
    """With `dp_group`, the loss and its gradient are those of both ranks' sequences together."""
    own, both = uneven_batches()
    _, loss, wanted = expected(model, both)
    model = wrap(model)
    with falls_back(reason):
        for _ in range(3):
            result = our_loss(model, own, dp_group=dist.group.WORLD)
            result.loss.backward()
            assert result.loss.item() == pytest.approx(loss.item(), rel=1e-4)
            assert_gradients(gradients_of(model), wanted, 2e-4)
            assert result.provenance["layout"] == layout
            assert DEVICE != "cpu" or (result.provenance["backward_tokens"] == 0) == (dist.get_rank() == 1)
        our_loss(model, own).loss.backward()  # the ranks must agree on their passes without dp_group too
        share = both["completion_mask"].sum() / both["completion_mask"][:9].sum() / 2
        assert_gradients(gradients_of(model), [share * x for x in wanted], 2e-4)


def check_a_group_that_spans_the_ranks():
    (own, both), model = uneven_batches(), tiny_model().to(DEVICE)
    rewards = torch.tensor([1.0] * 6 + [2.0] * 3 + [5.0] * 3 + [3.0] * 6, device=DEVICE)
    wanted = expected(model, {**both, "advantages": grpo_torch.group_advantages(rewards, samples_per_prompt=6)})[2]
    model, given = DistributedDataParallel(model), {**own, "advantages": None, "samples_per_prompt": 6}
    our_loss(model, given, rewards=rewards.chunk(2)[dist.get_rank()], dp_group=dist.group.WORLD).loss.backward()
    assert_gradients(gradients_of(model), wanted, 2e-4)
    bad = {**own, "completion_mask": own["completion_mask"] | (dist.get_rank() == 1)}
    with pytest.raises(ValueError, match=r"DP rank 1 has bad input.*train on padding"):
        our_loss(model, bad, dp_group=dist.group.WORLD)


def check_token_types_on_one_rank():
    """They need a probe of their own, in which the other rank must take part."""
    model, batch = tiny_model().to(DEVICE), make_groups()
    wanted, model = expected(model, batch)[0], shard(model)
    our_logps(model, batch)
    inputs = {"token_type_ids": 0 * batch["input_ids"]} if dist.get_rank() else {}
    torch.testing.assert_close(our_logps(model, batch, model_inputs=inputs).double(), wanted, atol=1e-4, rtol=0)


def check_a_routers_loss():
    (own, both), sizes = uneven_batches(), {"num_experts_per_tok": 2, "num_local_experts": 4}
    model = tiny_model("mixtral", output_router_logits=True, router_aux_loss_coef=0.5, **sizes).to(DEVICE)
    halves = [{key: x[rows] for key, x in both.items()} for rows in (slice(9), slice(9, 18))]
    loss = sum(our_loss(model, half, denominator=float(both["completion_mask"].sum())).loss for half in halves)
    loss.backward()
    wanted, model = gradients_of(model), shard(model)
    result = our_loss(model, own, dp_group=dist.group.WORLD)
    result.loss.backward()
    assert result.loss.item() == pytest.approx(loss.item(), rel=1e-4)
    assert_gradients(gradients_of(model), wanted, 2e-4)


def check_reference_models(wrap, teachers_wrap):
    """The reference makes each wrapper's first pass. The adapter is partly frozen, and has its own copy of the head."""
    own, both = uneven_batches()
    base, teacher = tiny_model("phi").to(DEVICE), tiny_model("phi", hidden_size=48).to(DEVICE)
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"], init_lora_weights=False)
    model = peft.get_peft_model(copy.deepcopy(base), config)
    for name, parameter in model.named_parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
        parameter.requires_grad &= "lora_A" not in name
    calls = [{"beta": 0.5, "kl_estimator": name, "temperature": 0.8} for name in ("exact", "exact_forward", "k3")]
    wanted = [expected_against(x, model, both, **call) for x, call in zip((base, teacher, base), calls, strict=True)]
    trained, model = [x.requires_grad for x in model.parameters()], wrap(model)
    with falls_back(None):
        for ref_model, call, right in zip(("base", teachers_wrap(teacher), "base"), calls, wanted, strict=True):
            assert_matches(our_loss(model, own, ref_model=ref_model, dp_group=dist.group.WORLD, **call), model, right)
            assert [x.requires_grad for x in model.parameters()] == trained


def under_ddp():
    for name in MODELS:
        for options in ({}, {"find_unused_parameters": True}, {"static_graph": True}):
            print(name, options, flush=True)
            wrap = functools.partial(DistributedDataParallel, **options)
            check(name, wrap)
            check_global_batch(MODELS[name]().to(DEVICE), wrap, "peft" if name == "lora on the head" else None)
    check_a_group_that_spans_the_ranks()
    check_reference_models(DistributedDataParallel, lambda teacher: teacher)


def under_fsdp2():
    for name in MODELS:
        for policy, head_alone in itertools.product(POLICIES, [False] if "tied" in name else [False, True]):
            print(name, policy, head_alone, flush=True)
            wrap = functools.partial(shard, policy=POLICIES[policy], head_alone=head_alone)
            check(name, wrap, 1e-4 if policy == "float32" else 8e-2)
        check_global_batch(MODELS[name]().to(DEVICE), shard, "peft" if name == "lora on the head" else None)
    check_global_batch(tiny_model().to(DEVICE), functools.partial(shard, reshard=False))
    check_token_types_on_one_rank()
    check_reference_models(shard, shard)
    check_a_routers_loss()
    check_global_batch(tiny_model("doge").to(DEVICE), shard, layout="padded")  # whose probe raises halfway
    dynamic = {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 16}
    for wrap in (shard, DistributedDataParallel):  # a pass for each long row's length
        check_global_batch(tiny_model(**dynamic).to(DEVICE), wrap, layout="padded")


def engine_of(model, stage, micro_batches):
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": micro_batches, "gradient_clipping": 0}
    config |= {"zero_optimization": {"stage": stage}, "zero_allow_untested_optimizer": True}
    optimizer = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], 1.0)
    return import_deepspeed().initialize(model=model, optimizer=optimizer, config=config)[0]


def moves_since(before, model):
    """One step of SGD shows the gradient."""
    with import_deepspeed().zero.GatheredParameters(list(model.parameters())):
        return [
            (a - b).double() for a, b in zip(before.parameters(), model.parameters(), strict=True) if a.requires_grad
        ]


def check_the_base_under_zero3():
    (own, both), model, call = uneven_batches(), lora("q_proj").to(DEVICE), {"beta": 0.5, "kl_estimator": "exact"}
    wanted = expected_against(tiny_model().to(DEVICE), model, both, temperature=0.8, **call)[1]
    before, engine = copy.deepcopy(model), engine_of(model, 3, 1)
    engine.backward(our_loss(engine, own, ref_model="base", dp_group=dist.group.WORLD, **call).loss)
    engine.step()
    assert_gradients(moves_since(before, model), wanted, 1e-3)


def under_deepspeed():
    """DeepSpeed scales the gradient in `engine.backward`, or else in a hook."""
    own, both = uneven_batches()
    for stage, name, by_engine in itertools.product(range(4), ("scaled", "tied and capped"), (True, False)):
        if not (stage or by_engine):  # which DeepSpeed refuses
            continue
        print(stage, name, by_engine, flush=True)
        model = MODELS[name]().to(DEVICE)
        wanted, before = expected(model, both)[2], copy.deepcopy(model)
        engine = engine_of(model, stage, 2)
        with falls_back(None):
            for _ in range(2):
                result = our_loss(engine, own, dp_group=dist.group.WORLD)
                engine.backward(result.loss) if by_engine else result.loss.backward()
                engine.step()
        assert (result.provenance["layout"], result.provenance["matmuls"]) == ("tree", 3)
        assert_gradients(moves_since(before, model), wanted, 1e-3)
        if stage == 3:  # TRL scores old log-probabilities without the engine, in as many passes as each rank needs
            assert Wrapping(Model(model)).greatest([dist.get_rank()], torch.device(DEVICE)) == [1]
    check_the_base_under_zero3()


def under_tensor_parallelism(folder):
    model, batch = tiny_model(vocab_size=100).to(DEVICE), make_groups()
    wanted = expected(model, batch)[0]
    if dist.get_rank() == 0:
        model.save_pretrained(folder)
    dist.barrier()
    plan = {"tp_plan": "auto"}
    if "tp_size" in inspect.signature(DistributedConfig).parameters:  # where later releases take it
        plan = {"distributed_config": DistributedConfig(tp_size=2)}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **plan)
    for has_gradient in (False, True, False):
        with torch.set_grad_enabled(has_gradient):
            torch.testing.assert_close(our_loss(model, batch).logps.double(), wanted, atol=1e-4, rtol=0)


if __name__ == "__main__":
    rank, folder, wrapper = sys.argv[1:]
    join(int(rank), folder)
    cases = {"ddp": under_ddp, "fsdp2": under_fsdp2, "deepspeed": under_deepspeed}
    cases.get(wrapper, functools.partial(under_tensor_parallelism, folder))()
    leave()
