"""Run by `test_transformers.py` as each of two ranks: DDP and FSDP2 give the mean of the ranks' float64 gradients."""

import itertools
import sys

import peft
import pytest
import torch
import torch.distributed as dist
from own_logits import (
    DEVICE,
    assert_gradients,
    expected,
    falls_back,
    gradients_of,
    loss_of,
    make_batch,
    our_logps,
    our_loss,
)
from tiny_models import tiny_model
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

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


def shard(model, policy, head_alone):
    options = {"mesh": dist.init_device_mesh(DEVICE, (2,)), "mp_policy": policy, "reshard_after_forward": True}
    layers = [module for module in model.modules() if type(module).__name__.endswith("DecoderLayer")]
    for module in (*layers, *[model.get_output_embeddings()] * head_alone, model):
        fully_shard(module, **options)
    return model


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


def check_global_batch(name):
    """With `dp_group`, the loss is that of both ranks' sequences together."""
    model, batches = MODELS[name]().to(DEVICE), [make_batch(seed) for seed in range(2)]
    batches[1]["completion_mask"][0, 2:] = False
    _, loss, wanted = expected(model, {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]})
    model = DistributedDataParallel(model)
    with falls_back("peft" if name == "lora on the head" else None):
        result = our_loss(model, batches[dist.get_rank()], dp_group=dist.group.WORLD)
    (2 * result.loss).backward()
    assert result.loss.item() == pytest.approx(loss.item(), rel=1e-4)
    assert_gradients(gradients_of(model), wanted, 1e-4)


def main(rank, store):
    if DEVICE == "cuda":
        torch.cuda.init()  # or the mesh would give rank 1 a second GPU
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    for name in MODELS:
        for options in ({}, {"find_unused_parameters": True}, {"static_graph": True}):
            print(name, "DDP", options, flush=True)
            check(name, lambda model, options=options: DistributedDataParallel(model, **options))
        check_global_batch(name)
        for policy, head_alone in itertools.product(POLICIES, [False] if "tied" in name else [False, True]):
            print(name, "FSDP2", policy, head_alone, flush=True)
            tolerance = 1e-4 if policy == "float32" else 8e-2
            check(name, lambda model, p=policy, alone=head_alone: shard(model, POLICIES[p], alone), tolerance)
    dist.destroy_process_group()
    print("all cases passed")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
